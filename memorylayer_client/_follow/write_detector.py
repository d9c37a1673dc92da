"""One poll of a thread list, which says which of many followed threads were written to."""

import weakref
from datetime import UTC, datetime, timedelta
from typing import Protocol

import anyio

from .._core.retry import is_transient
from .._errors import MemoryLayerError
from .._threads.listing import MAX_PAGE, SAMPLE, Entry, Order, ThreadList
from .._threads.records import Thread
from .poller import Poller
from .sharing import PollingApi

_EPOCH = datetime.fromtimestamp(0, UTC)
_SMALL_PAGE = 8
# A thread gets the time at which its append began, so it can enter the list below the top.
_LONGEST_APPEND = 2.0
# Reading this many records of a list costs about as much as polling one thread.
_RECORDS_A_POLL = 20


class WatchedPoller(Protocol):
    """What a detector needs of a `ThreadPoller`."""

    @property
    def exists(self) -> bool: ...

    def request_poll(self) -> int: ...


class WriteDetector(Poller):
    """Polls one list of threads, and requests a poll of each followed thread that has changed.

    SQLite lists threads by last update, so only the top of its list is read. PostgreSQL's is read
    down to the last thread that is followed, or as far as is cheaper than a poll of each.
    """

    def __init__(self, api: PollingApi, parent_id: str | None) -> None:
        super().__init__(api, f"the threads of workspace {api.workspace!r}")
        self.pollers: weakref.WeakValueDictionary[str, WatchedPoller] = (
            weakref.WeakValueDictionary()
        )
        self._list = ThreadList(api, parent_id)
        self._seen: list[Thread] | None = None
        self._reached: set[str] | None = None  # The ids read, if the list was read only in part.
        self._size = MAX_PAGE
        # The time of the newest update, and when that was first seen. Every update from before
        # the horizon has been seen.
        self._top, self._top_seen_at, self._horizon = _EPOCH, 0.0, _EPOCH

    def covers(self, thread_id: str, exists: bool) -> bool:
        """Whether a write to this thread would be noticed. A new thread is at the top."""
        if self._seen is None:
            return False
        return self._reached is None or thread_id in self._reached or not exists

    @property
    def _records_per_poll(self) -> int:
        return 0 if self._list.order is Order.BY_UPDATE else len(self._seen or ())

    async def _poll(self) -> bool:
        started = anyio.current_time()
        try:
            by_update = self._list.order is Order.BY_UPDATE
            threads, changed = await (self._read_top() if by_update else self._read_down())
        except MemoryLayerError as error:
            if is_transient(error):
                raise
            self._seen = None  # Each thread is then polled by itself, and so meets any refusal.
            return False
        pollers = [poller for name in changed if (poller := self.pollers.get(name))]
        for poller in pollers:
            poller.request_poll()
        if threads and threads[0].updated_at != self._top:
            self._top, self._top_seen_at = threads[0].updated_at, anyio.current_time()
        doubt = max(_LONGEST_APPEND - max(started - self._top_seen_at, 0), 0)
        self._seen, self._horizon = threads, self._top - timedelta(seconds=doubt)
        recent = sum(thread.updated_at > self._horizon for thread in threads)
        self._size = min(recent + _SMALL_PAGE, MAX_PAGE)
        return bool(pollers)

    async def _read_top(self) -> tuple[list[Thread], list[str]]:
        """Return the top of the list, and the threads that may have changed since the last poll."""
        for size in dict.fromkeys([self._size, MAX_PAGE]):
            threads = await self._list.slice(0, size)
            self._reached = None
            if self._seen is None:
                break
            if len(threads) < size or threads[-1].updated_at <= self._horizon:
                oldest = min([self._horizon, *(thread.updated_at for thread in self._seen)])
                changed = self._changed_since_last_poll(threads)
                return threads, [name for name, time, _ in changed if time >= oldest]
        return threads, list(self.pollers)

    async def _read_down(self) -> tuple[list[Thread], list[str]]:
        """Like `_read_top`, for a list in which a write moves nothing."""
        followed = {name for name, poller in self.pollers.items() if poller.exists}

        def is_enough(entries: list[Entry]) -> bool:
            return (
                self._list.order is Order.BY_UPDATE
                or len(entries) >= _RECORDS_A_POLL * len(followed)
                or followed <= {entry.thread.id for entry in entries}
            )

        entries, is_whole = await self._list.scan(is_enough)
        threads = [entry.thread for entry in entries]
        if self._list.order is None and len(threads) >= SAMPLE:
            await self._list.guess_order()
        sees_all = is_whole or self._list.order is Order.BY_UPDATE
        self._reached = None if sees_all else {one.id for one in await self._list.own(threads)}
        return threads, [name for name, _, _ in self._changed_since_last_poll(threads)]

    def _changed_since_last_poll(self, threads: list[Thread]) -> set[tuple[str, datetime, int]]:
        return set(map(_state, threads)).difference(map(_state, self._seen or ()))


def _state(thread: Thread) -> tuple[str, datetime, int]:
    return thread.id, thread.updated_at, thread.message_count
