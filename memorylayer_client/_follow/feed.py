"""The polling of threads for their messages, shared by all who follow them.

A few threads are each polled. With more, one poll of the thread list says which were written to.
A plain delete does not show in that list, so every thread is still polled now and then: the sweep.
"""

import math
import weakref
from datetime import datetime, timedelta

import anyio
import attrs

from .._core.api import Api
from .._core.retry import is_transient
from .._errors import MemoryLayerError
from .._threads.records import Thread, get_thread, thread_slice
from .._transcript.memory import ThreadMemory
from .._transcript.table import Listing, Table
from .polling import Pace, Poller
from .tail import OVERLAP_INDEXES, catch_up, first_read, read_between
from .view import EPOCH, View

REMEMBERED_MESSAGES = 10_000

_WATCHED_ROWS = 500
_KEEP_EXTRA_ROWS_FOR = 5.0
_IDLE_BYTES_A_SECOND = 25_000

_FEW_THREADS = 6
_SWEEPS_A_SECOND = 8
_LONGEST_SWEEP = 25.0
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly, however many are taken.

_LIST_PAGE, _LONGEST_LIST_PAGE = 8, 200
# A thread gets the time at which its append began, so it can enter the list below the top.
_LONGEST_APPEND = 2.0


class Hub:
    """The threads that one circle follows, and the lists that they are in."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._feeds: weakref.WeakValueDictionary[str, Feed] = weakref.WeakValueDictionary()
        self._lists: weakref.WeakValueDictionary[str, ListWatch] = weakref.WeakValueDictionary()
        self._made = 0

    def feed(self, thread_id: str, window: int | None, memory: ThreadMemory) -> "Feed":
        if (feed := self._feeds.get(thread_id)) is None:
            self._made += 1
            table, phase = Table(self._api, thread_id), self._made * _GOLDEN_RATIO % 1
            feed = self._feeds[thread_id] = Feed(self, table, window, memory, phase)
        return feed

    def list_under(self, parent_id: str | None) -> "ListWatch":
        key = parent_id or ""
        return self._lists.get(key) or self._lists.setdefault(key, ListWatch(self._api, parent_id))

    @property
    def is_crowded(self) -> bool:
        return len(self._feeds) > _FEW_THREADS

    def next_sweep(self, phase: float) -> float:
        """Each feed has a phase of its own, so those that began together are not swept together."""
        period, now = min(len(self._feeds) / _SWEEPS_A_SECOND, _LONGEST_SWEEP), anyio.current_time()
        return now + period - (now - phase * period) % period


class ListWatch(Poller):
    """Reads the top of a thread list, and makes the feeds of the threads that have changed due."""

    def __init__(self, api: Api, parent_id: str | None) -> None:
        super().__init__(api, f"the threads of workspace {api.workspace!r}")
        self.feeds: weakref.WeakValueDictionary[str, Feed] = weakref.WeakValueDictionary()
        self._parent_id = parent_id
        self._seen: list[Thread] | None = None
        self._size = _LONGEST_LIST_PAGE
        # The newest update, and when it was first seen. No unseen one can be before the horizon.
        self._top, self._top_seen_at, self._horizon = EPOCH, 0.0, EPOCH

    @property
    def is_trusted(self) -> bool:
        return self._seen is not None

    async def _poll(self) -> bool:
        started = anyio.current_time()
        try:
            threads, changed = await self._read()
        except MemoryLayerError as error:
            if is_transient(error):
                raise
            self._seen = None  # Each feed now polls for itself, and so meets any refusal.
            return False
        feeds = [feed for name in changed if (feed := self.feeds.get(name))]
        for feed in feeds:
            feed.ask()
        if threads and threads[0].updated_at != self._top:
            self._top, self._top_seen_at = threads[0].updated_at, anyio.current_time()
        doubt = max(_LONGEST_APPEND - max(started - self._top_seen_at, 0), 0)
        self._seen, self._horizon = threads, self._top - timedelta(seconds=doubt)
        recent = sum(thread.updated_at > self._horizon for thread in threads)
        self._size = min(recent + _LIST_PAGE, _LONGEST_LIST_PAGE)
        return bool(feeds)

    async def _read(self) -> tuple[list[Thread], list[str]]:
        """Return the top of the list, and the threads that may have changed since the last poll."""
        for size in dict.fromkeys([self._size, _LONGEST_LIST_PAGE]):
            threads = await thread_slice(self._api, 0, size, parent_id=self._parent_id)
            if self._seen is None:
                break
            if len(threads) < size or threads[-1].updated_at <= self._horizon:
                oldest = min([self._horizon, *(thread.updated_at for thread in self._seen)])
                new = set(map(_state, threads)).difference(map(_state, self._seen))
                return threads, [name for name, time, _ in new if time >= oldest]
        return threads, list(self.feeds)


def _state(thread: Thread) -> tuple[str, datetime, int]:
    return thread.id, thread.updated_at, thread.message_count


class Feed(Poller):
    """One thread's latest `view`. It keeps no events: each follower compares at its own speed."""

    def __init__(
        self, hub: Hub, table: Table, window: int | None, memory: ThreadMemory, phase: float
    ) -> None:
        super().__init__(table.api, f"thread {table.thread_id!r}")
        self.table, self.view = table, View.of(Listing([], 0, exists=False))
        self._hub, self._window, self._phase = hub, window, phase
        self._list: ListWatch | None = None
        self._memory, self._own_writes = memory, memory.changes
        self._checked_at = self._keep_until = self._sweep_at = -math.inf
        self._reaching = anyio.Lock(fast_acquire=True)
        self._older: Listing | None = None

    @property
    def _list_to_go_by(self) -> ListWatch | None:
        saves_polls = self._list and self._hub.is_crowded and len(self._list.feeds) > 1
        return self._list if saves_polls else None

    async def turn(self, pace: Pace) -> None:
        if watch := self._list_to_go_by:
            await anyio.sleep_until(min(self.due(pace), watch.due(pace)))
            if self.due(pace) > anyio.current_time():
                await watch.poll_if_due(pace)
            await self.poll_if_due(pace)
        else:
            await super().turn(pace)

    def _routinely_due(self, pace: Pace) -> float:
        if not ((watch := self._list_to_go_by) and watch.is_trusted):
            return super()._routinely_due(pace)
        if self._memory.changes != self._own_writes:
            return self._polled_at + pace.interval
        if self._changed_at == self._polled_at and self.has_made(2):
            return self._polled_at + pace.max_interval  # What was seen may yet be rolled back.
        return max(self._sweep_at, self._polled_at + pace.max_interval)

    async def reach(self, floor: int, pace: Pace) -> None:
        """Extend the view down to an index. Polls go on while the older rows are read."""
        async with self._reaching:
            while floor < self.view.floor:
                self._keep_until = math.inf
                try:
                    self._older = await read_between(self.table, floor, self.view.floor)
                except MemoryLayerError as error:
                    self.wait_out(error)
                finally:
                    self._keep_until = anyio.current_time() + _KEEP_EXTRA_ROWS_FOR
                number = self.ask()
                while not self.has_made(number):
                    await self.turn(pace)

    async def _poll(self) -> bool:
        if self._list is None and self._hub.is_crowded:
            await self._join_its_list()
        own_writes, before, older = self._memory.changes, self.view, self._older
        if not self.has_made(1):
            self.view = View.of(await first_read(self.table, self._window))
            self._checked_at, changed = anyio.current_time(), True
        else:
            known = self._resized(before.listing)
            found = await self._catch_up(known)
            changed = found is not known
            if found is not before.listing:
                view = View.of(found, before)
                self.view = view if await self._is_confirmed(view, known) else before
        if before.listing.exists and not self.view.listing.exists and self._list:
            del self._list.feeds[self.table.thread_id]  # Made anew, it would be top-level.
            self._list = None
            self.ask()
        self._own_writes, self._sweep_at = own_writes, self._hub.next_sweep(self._phase)
        self._older = None if self._older is older else self._older
        return changed

    async def _join_its_list(self) -> None:
        thread = await get_thread(self._api, self.table.thread_id)
        watch = self._hub.list_under(thread.parent_id if thread else None)
        # The list's first poll comes before the thread is read, so nothing falls between the two.
        if not watch.has_made(1):
            await watch.poll_if_due(Pace(1, 1))
        watch.feeds[self.table.thread_id], self._list = self, watch

    def _resized(self, known: Listing) -> Listing:
        """Return the listing with the older rows that were asked for, or without surplus ones."""
        if (older := self._older) and older.floor < known.floor <= (older.ceiling or 0):
            return attrs.evolve(older.overlaid(known), exists=known.exists)
        keep = max(self._window or REMEMBERED_MESSAGES, _WATCHED_ROWS) + OVERLAP_INDEXES
        if len(known.rows) < keep + OVERLAP_INDEXES or anyio.current_time() < self._keep_until:
            return known
        floor = min(known.rows[-keep].index, known.count - OVERLAP_INDEXES)
        if floor <= known.floor:
            return known
        return Listing([row for row in known.rows if row.index >= floor], known.count, floor)

    async def _catch_up(self, known: Listing) -> Listing:
        if glance := self.view.glance if known is self.view.listing else None:
            allowance = (anyio.current_time() - self._checked_at) * _IDLE_BYTES_A_SECOND
            will_do = glance.position == 0 or allowance < glance.bytes_saved
            if will_do and await glance.sees_no_change(self.table, known):
                return known
        found = await catch_up(self.table, known)
        self._checked_at = anyio.current_time()
        return found

    async def _is_confirmed(self, view: View, known: Listing) -> bool:
        """Beside a rollback rows can seem to be gone, so that takes a second read to agree."""
        if view.losses == self.view.losses:
            return True
        again = await catch_up(self.table, view.listing if view.listing.exists else known)
        return view.lost_since(self.view).isdisjoint(row.key for row in again.rows)
