"""When each followed thread is polled.

A few threads are each polled. With more, one poll of the thread list says which were written to.
A plain delete does not show in that list, so every thread is still polled now and then: the sweep.
"""

import math
import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from .._threads.records import get_thread
from .list_watch import ListWatch
from .polling import Pace, Poller, PollingApi

F = TypeVar("F", bound="ThreadPoller")

_FEW_THREADS = 6
_SWEEPS_A_SECOND = 8
_LONGEST_SWEEP = 25.0
_SWEEPS_SHARE = 1 / 8  # Of the requests that a rate limit leaves to polls.
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly, however many are taken.


class Hub:
    """The threads that one circle follows, and the lists that they are in."""

    def __init__(self, api: PollingApi) -> None:
        self.api = api
        self._feeds: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lists: weakref.WeakValueDictionary[str, ListWatch] = weakref.WeakValueDictionary()
        self._made = 0

    def feed(self, thread_id: str, make: Callable[["Hub"], F]) -> F:
        """Return the thread's one feed, which lasts for as long as a follower holds it."""
        feed: F | None = self._feeds.get(thread_id)
        if feed is None:
            feed = self._feeds[thread_id] = make(self)
        return feed

    def list_under(self, parent_id: str | None) -> ListWatch:
        key = parent_id or ""
        return self._lists.get(key) or self._lists.setdefault(key, ListWatch(self.api, parent_id))

    @property
    def is_crowded(self) -> bool:
        return len(self._feeds) > _FEW_THREADS

    def new_phase(self) -> float:
        """Each feed has a phase of its own, so those that began together are not swept together."""
        self._made += 1
        return self._made * _GOLDEN_RATIO % 1

    def next_sweep(self, phase: float) -> float:
        period, now = min(len(self._feeds) / _SWEEPS_A_SECOND, _LONGEST_SWEEP), anyio.current_time()
        return now + period - (now - phase * period) % period

    def affordable_sweep(self, phase: float) -> float:
        """The least time between a feed's sweeps, under the rate limit as it is now."""
        return len(self._feeds) * self.api.allowance.spacing / _SWEEPS_SHARE * (0.5 + phase)


class ThreadPoller(Poller):
    """Decides when one thread is polled. A subclass says what a poll reads."""

    def __init__(self, hub: Hub, thread_id: str) -> None:
        super().__init__(hub.api, f"thread {thread_id!r}")
        self._hub, self._thread_id, self._phase = hub, thread_id, hub.new_phase()
        self._list: ListWatch | None = None
        self._own_writes_read = 0
        self._sweep_at = -math.inf

    @abstractmethod
    async def _read(self) -> bool:
        """Return whether anything changed. It must leave a sound state wherever it is cancelled."""

    @property
    @abstractmethod
    def exists(self) -> bool:
        """Whether the last read found the thread."""

    @property
    @abstractmethod
    def own_writes(self) -> int:
        """A number that changes whenever this Store writes to the thread."""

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
        if not ((watch := self._list_to_go_by) and watch.covers(self._thread_id, self.exists)):
            return super()._routinely_due(pace)
        if self.own_writes != self._own_writes_read:
            return self._polled_at + pace.interval
        if self._changed_at == self._polled_at and self.has_made(2):
            return self._polled_at + pace.max_interval  # What was seen may yet be rolled back.
        rest = max(pace.max_interval, self._hub.affordable_sweep(self._phase))
        return max(self._sweep_at, self._polled_at + rest)

    async def _poll(self) -> bool:
        if self._list is None and self._hub.is_crowded:
            await self._join_its_list()
        own_writes, existed = self.own_writes, self.exists
        changed = await self._read()
        if existed and not self.exists and self._list:
            del self._list.feeds[self._thread_id]  # Made anew, it would be top-level.
            self._list = None
            self.ask()
        self._own_writes_read, self._sweep_at = own_writes, self._hub.next_sweep(self._phase)
        return changed

    async def _join_its_list(self) -> None:
        thread = await get_thread(self._api, self._thread_id)
        watch = self._hub.list_under(thread.parent_id if thread else None)
        # The list's first poll comes before the thread is read, so nothing falls between the two.
        if not watch.has_made(1):
            await watch.poll_if_due(Pace(1, 1))
        watch.feeds[self._thread_id], self._list = self, watch
