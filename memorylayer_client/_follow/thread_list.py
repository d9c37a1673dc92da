"""Following the list of threads.

SQLite lists threads by last update. A new or updated thread comes to the top, so most polls read
only a small first page. Deleting, archiving or restoring a thread further down shifts the list's
end, so every sixth poll reads the last page instead. A delete and a restore can cancel out, so
another poll in six reads a page that moves through the list. If either page has changed, the whole
list is read again.

PostgreSQL lists threads by creation, so a change can be anywhere. Each poll reads the newest
threads, and every so often one reads them all.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from .._threads.listing import MAX_PAGE, SAMPLE, Order, ThreadList, by_last_update, thread_key
from .._threads.records import Thread
from .._threads.snapshot import Snapshot
from .._transcript.home import Home
from .events import EventStream, ThreadRemoved, ThreadUpdated
from .poller import Poller, PollInterval
from .sharing import PollingApi, shared

_PAGE = SAMPLE

ThreadEvent = ThreadUpdated | ThreadRemoved


def _merged(fresh: Iterable[Thread], old: Iterable[Thread]) -> list[Thread]:
    found = {thread_key(thread): thread for thread in fresh}
    rest = [thread for thread in old if thread_key(thread) not in found]
    return by_last_update([*found.values(), *rest])


class ThreadListPoller(Poller):
    """Polls the top-level threads, and keeps the Store's `snapshot` current.

    `latest` has the threads by id, newest first. It is replaced whenever they change.
    """

    def __init__(self, api: PollingApi) -> None:
        super().__init__(api, f"the threads of workspace {api.workspace!r}")
        self.snapshot = Snapshot()
        self.latest: dict[str, Thread] = {}
        self._list = ThreadList(api)
        self._threads: list[Thread] = []
        # If the snapshot differs from this, the Store itself has changed a thread since.
        self._snapshot_as_read: tuple[Thread, ...] | None = None

    @property
    def _records_per_poll(self) -> int:
        return 0 if self._list.order is Order.BY_UPDATE else len(self._threads)

    async def _poll(self) -> bool:
        visible = self.snapshot.visible()
        with self.snapshot.journal() as own_changes:
            threads = await self._read(visible)
            changed = threads != self._threads or not self.has_polled
            if changed:
                own = await self._list.own(threads)
                self._threads, self.latest = threads, {thread.id: thread for thread in own}
            if changed or visible != self._snapshot_as_read:
                self.snapshot.replace(self.latest.values(), own_changes)
                self._snapshot_as_read = None if own_changes else self.snapshot.visible()
        return changed

    async def _read(self, visible: tuple[Thread, ...]) -> list[Thread]:
        if not self.has_polled:
            return await self._all()
        if self._list.order is None and len(self._threads) >= SAMPLE:
            await self._list.guess_order()
        if self._list.order is Order.BY_UPDATE:
            return await self._read_by_update(visible)
        if self._polls_begun % max(len(self._threads) // MAX_PAGE, 1) == 0:
            return await self._with_losses_confirmed(self._all)
        # What this Store has done itself need not wait to be found.
        known = self._threads if visible == self._snapshot_as_read else visible
        return await self._with_losses_confirmed(lambda: self._with_newest_made(known))

    async def _with_newest_made(self, known: Iterable[Thread]) -> list[Thread]:
        entries, is_whole = await self._list.scan(lambda entries: len(entries) >= MAX_PAGE // 2)
        if is_whole or self._list.order is Order.BY_UPDATE:
            return by_last_update(self._list.unexpired(entries)) if is_whole else await self._all()
        oldest = min(entry.thread.created_at for entry in entries)
        return _merged(self._list.unexpired(entries), (t for t in known if t.created_at < oldest))

    async def _read_by_update(self, visible: tuple[Thread, ...]) -> list[Thread]:
        threads, offset = self._threads, self._deep_offset()
        if (
            offset
            and visible == self._snapshot_as_read
            and await self._is_unchanged(threads, offset)
        ):
            return threads
        threads = await self._with_losses_confirmed(self._with_new_top)
        # What this Store has done itself need not wait to be found.
        differs = visible != self._snapshot_as_read and _ids(visible) != _ids(threads)
        if len(threads) >= _PAGE and (differs or offset):
            offset = len(threads) - 1 if differs else self._deep_offset(len(threads))
            if not await self._is_unchanged(threads, offset):
                return await self._with_losses_confirmed(self._all)
        return threads

    def _deep_offset(self, length: int | None = None) -> int:
        """Return where this poll looks: 0, the list's end, or a place that moves through it."""
        length = len(self._threads) if length is None else length
        rounds, step = divmod(self._polls_begun, 6)
        if length < _PAGE or step % 3:
            return 0
        return length - 1 if step else rounds * _PAGE % (length - 1) + 1

    async def _is_unchanged(self, threads: list[Thread], offset: int) -> bool:
        page = await self._list.slice(offset, _PAGE)
        return page == threads[offset : offset + _PAGE]

    async def _with_new_top(self) -> list[Thread]:
        for size in (_PAGE, MAX_PAGE):
            top = await self._list.slice(0, size)
            if len(top) < size:
                return top
            if top == self._threads[:size]:
                return self._threads
            if top[-1] in self._threads:
                return _merged(top, self._threads[self._threads.index(top[-1]) :])
        return await self._all()

    async def _all(self) -> list[Thread]:
        entries, _ = await self._list.scan()
        return by_last_update(self._list.unexpired(entries))

    async def _with_losses_confirmed(
        self, read: Callable[[], Awaitable[list[Thread]]]
    ) -> list[Thread]:
        """Beside a rollback a page can be short, so a thread is gone only if two reads agree."""
        threads = await read()
        if threads is self._threads or _keys(self._threads) <= _keys(threads):
            return threads
        return _merged(await read(), threads)


def _keys(threads: Iterable[Thread]) -> set[object]:
    return set(map(thread_key, threads))


def _ids(threads: Iterable[Thread]) -> set[str]:
    return {thread.id for thread in threads}


class ThreadListFollower(EventStream[ThreadEvent]):
    """The iterator that `Store.follow_threads` returns."""

    def __init__(self, home: Home, *, interval: float, max_interval: float) -> None:
        self._home, self._interval = home, PollInterval(interval, max_interval)
        self._poller: ThreadListPoller | None = None
        self._first_poll = 0
        self._reported: dict[str, Thread] = {}
        self._events: deque[ThreadEvent] = deque()

    def _release(self) -> None:
        self._poller = None

    async def _next(self) -> ThreadEvent | None:
        if self._events:
            return self._events.popleft()
        poller = shared(ThreadListPoller, self._home)
        if poller is not self._poller:
            self._poller, self._first_poll, poller.snapshot = (
                poller,
                poller.request_poll(),
                self._home.snapshot,
            )
        if poller.latest is self._reported or not poller.has_finished(self._first_poll):
            await poller.wait_and_poll(self._interval)
        else:
            old, self._reported = self._reported, poller.latest
            self._events.extend(ThreadRemoved(name) for name in old if name not in poller.latest)
            self._events.extend(
                ThreadUpdated(t) for t in poller.latest.values() if old.get(t.id) != t
            )
        return None
