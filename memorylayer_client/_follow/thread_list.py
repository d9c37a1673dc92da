"""Following the list of threads.

In a list by last update, a new or updated thread comes to the top, so most polls read a small first
page. Deleting, archiving and restoring move nothing. In a longer list they show as a shift of its
end, and the rare pair that cancels out is found by a page that roves through it. Either has the
list read again.

In any other list a change can be anywhere. Each poll reads the newest threads, and every so often
one reads them all.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from .._threads.listing import MAX_PAGE, SAMPLE, Order, ThreadList, by_last_update, thread_key
from .._threads.records import Thread
from .._threads.snapshot import Snapshot
from .events import Events, ThreadRemoved, ThreadUpdated
from .polling import Circle, Pace, Poller, PollingApi

_PAGE = SAMPLE

ThreadEvent = ThreadUpdated | ThreadRemoved


def _merged(fresh: Iterable[Thread], old: Iterable[Thread]) -> list[Thread]:
    found = {thread_key(thread): thread for thread in fresh}
    rest = [thread for thread in old if thread_key(thread) not in found]
    return by_last_update([*found.values(), *rest])


class ThreadFeed(Poller):
    """`latest` has the threads by id, newest first. It is replaced whenever they change."""

    def __init__(self, api: PollingApi) -> None:
        super().__init__(api, f"the threads of workspace {api.workspace!r}")
        self.snapshot = Snapshot()
        self.latest: dict[str, Thread] = {}
        self._list = ThreadList(api)
        self._threads: list[Thread] = []
        self._agreed: tuple[Thread, ...] | None = None

    def _routinely_due(self, pace: Pace) -> float:
        if self._list.order is Order.BY_UPDATE:
            return super()._routinely_due(pace)
        rest = pace.after_reading(len(self._threads))
        return max(super()._routinely_due(pace), self._polled_at + rest)

    async def _poll(self) -> bool:
        visible = self.snapshot.visible()
        with self.snapshot.journal() as own_changes:
            threads = await self._read(visible)
            changed = threads != self._threads or not self.has_made(1)
            if changed:
                own = await self._list.own(threads)
                self._threads, self.latest = threads, {thread.id: thread for thread in own}
            if changed or visible != self._agreed:
                self.snapshot.replace(self.latest.values(), own_changes)
                self._agreed = None if own_changes else self.snapshot.visible()
        return changed

    async def _read(self, visible: tuple[Thread, ...]) -> list[Thread]:
        if not self.has_made(1):
            return await self._all()
        if self._list.order is None and len(self._threads) >= SAMPLE:
            await self._list.guess_order()
        if self._list.order is Order.BY_UPDATE:
            return await self._read_by_update(visible)
        if self._begun % max(len(self._threads) // MAX_PAGE, 1) == 0:
            return await self._confirmed(self._all)
        # What this Store has done itself need not wait to be found.
        known = self._threads if visible == self._agreed else visible
        return await self._confirmed(lambda: self._with_newest_made(known))

    async def _with_newest_made(self, known: Iterable[Thread]) -> list[Thread]:
        entries, is_whole = await self._list.scan(lambda entries: len(entries) >= MAX_PAGE // 2)
        if is_whole or self._list.order is Order.BY_UPDATE:
            return by_last_update(self._list.unexpired(entries)) if is_whole else await self._all()
        oldest = min(entry.thread.created_at for entry in entries)
        return _merged(self._list.unexpired(entries), (t for t in known if t.created_at < oldest))

    async def _read_by_update(self, visible: tuple[Thread, ...]) -> list[Thread]:
        threads, offset = self._threads, self._deep_offset()
        if offset and visible == self._agreed and await self._is_unchanged(threads, offset):
            return threads
        threads = await self._confirmed(self._with_new_top)
        # What this Store has done itself need not wait to be found.
        differs = visible != self._agreed and _ids(visible) != _ids(threads)
        if len(threads) >= _PAGE and (differs or offset):
            offset = len(threads) - 1 if differs else self._deep_offset(len(threads))
            if not await self._is_unchanged(threads, offset):
                return await self._confirmed(self._all)
        return threads

    def _deep_offset(self, length: int | None = None) -> int:
        """Return where this poll looks. Of every six, one is at the end and one roves."""
        length = len(self._threads) if length is None else length
        rounds, step = divmod(self._begun, 6)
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

    async def _confirmed(self, read: Callable[[], Awaitable[list[Thread]]]) -> list[Thread]:
        """Beside a rollback a page can be short, so a thread is gone only if two reads agree."""
        threads = await read()
        if threads is self._threads or set(map(thread_key, self._threads)) <= set(
            map(thread_key, threads)
        ):
            return threads
        return _merged(await read(), threads)


def _ids(threads: Iterable[Thread]) -> set[str]:
    return {thread.id for thread in threads}


class ThreadFollower(Events[ThreadEvent]):
    def __init__(self, circle: Circle, snapshot: Snapshot, pace: Pace) -> None:
        self._circle, self._snapshot, self._pace = circle, snapshot, pace
        self._feed: ThreadFeed | None = None
        self._first_poll = 0
        self._shown: dict[str, Thread] = {}
        self._events: deque[ThreadEvent] = deque()

    def _let_go(self) -> None:
        self._feed = None

    async def _next(self) -> ThreadEvent | None:
        if self._events:
            return self._events.popleft()
        feed = self._circle.shared(ThreadFeed)
        if feed is not self._feed:
            self._feed, self._first_poll, feed.snapshot = feed, feed.ask(), self._snapshot
        if feed.latest is self._shown or not feed.has_made(self._first_poll):
            await feed.turn(self._pace)
        else:
            old, self._shown = self._shown, feed.latest
            self._events.extend(ThreadRemoved(name) for name in old if name not in feed.latest)
            self._events.extend(
                ThreadUpdated(t) for t in feed.latest.values() if old.get(t.id) != t
            )
        return None
