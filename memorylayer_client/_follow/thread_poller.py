"""When each followed thread is polled.

While only a few threads are followed, each is polled on `Poller`'s own schedule. With more, a
`WriteDetector` polls the thread list instead, and requests a poll of each thread that was written
to. Another client's delete of a row does not show in that list, so every thread is still polled
now and then. That is called its sweep.
"""

import math
import weakref

import anyio

from .._threads.records import get_thread
from .._transcript.home import Home
from .poller import Poller, PollInterval
from .reading import PollReader
from .sharing import PollingApi
from .write_detector import WriteDetector

_FEW_THREADS = 6
_SWEEPS_A_SECOND = 8
_LONGEST_SWEEP = 25.0
_SWEEPS_SHARE = 1 / 8  # Of the requests that a rate limit leaves to polls.
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly, however many are taken.


class FollowedThreads:
    """The pollers that a Store's followers share. Each lasts while a follower holds it."""

    def __init__(self, api: PollingApi) -> None:
        self.api = api
        self._pollers = weakref.WeakValueDictionary[str, ThreadPoller]()
        self._detectors = weakref.WeakValueDictionary[str | None, WriteDetector]()
        self._pollers_made = 0

    def poller_for(self, home: Home, thread_id: str, window: int | None) -> "ThreadPoller":
        if (poller := self._pollers.get(thread_id)) is None:
            self._pollers_made += 1
            phase = self._pollers_made * _GOLDEN_RATIO % 1
            reader = PollReader(home.source(thread_id, self.api), window)
            poller = self._pollers[thread_id] = ThreadPoller(self, reader, phase)
        return poller

    def detector_for(self, parent_id: str | None) -> WriteDetector:
        """The server lists top-level threads, and each thread's sub-threads, separately."""
        if (detector := self._detectors.get(parent_id)) is None:
            detector = self._detectors[parent_id] = WriteDetector(self.api, parent_id)
        return detector

    @property
    def are_many(self) -> bool:
        return len(self._pollers) > _FEW_THREADS

    def next_sweep_at(self, phase: float) -> float:
        period = min(len(self._pollers) / _SWEEPS_A_SECOND, _LONGEST_SWEEP)
        now = anyio.current_time()
        return now + period - (now - phase * period) % period

    def least_gap_between_sweeps(self, phase: float) -> float:
        """Return how seldom a thread must be swept to stay within the present rate limit."""
        one_round = len(self._pollers) * self.api.rate_limiter.seconds_per_request
        return one_round / _SWEEPS_SHARE * (0.5 + phase)


class ThreadPoller(Poller):
    """Polls one thread for all its followers, who find the result in `reader.state`.

    `phase` is between 0 and 1, and keeps threads that were opened together from being swept
    together.
    """

    def __init__(self, threads: FollowedThreads, reader: PollReader, phase: float) -> None:
        self.reader, self._thread_id = reader, reader.source.thread_id
        super().__init__(threads.api, f"thread {self._thread_id!r}")
        self._threads, self._phase = threads, phase
        self._detector: WriteDetector | None = None
        self._own_writes_read = 0
        self._newest_followers_poll = 0
        self._sweep_at = -math.inf

    @property
    def exists(self) -> bool:
        """Whether the last poll found the thread."""
        copy = self.reader.state.copy
        return copy.exists and not copy.is_unread

    def add_follower(self) -> int:
        """Return the number of a poll that will show every change that was made before now."""
        self._newest_followers_poll = self.request_poll()
        return self._newest_followers_poll

    async def read_further_back(self, rows: int, interval: PollInterval) -> None:
        """Wait for a poll that also reads older rows."""
        self.reader.want_older_rows(rows)
        poll_number = self.request_poll()
        while not self.has_finished(poll_number):
            await self.wait_and_poll(interval)

    async def wait_and_poll(self, interval: PollInterval) -> None:
        if (detector := self._useful_detector) is None:
            await super().wait_and_poll(interval)
            return
        await anyio.sleep_until(min(self.next_poll_at(interval), detector.next_poll_at(interval)))
        if self.next_poll_at(interval) > anyio.current_time():
            await detector.poll_if_it_is_time(interval)
        await self.poll_if_it_is_time(interval)

    @property
    def _useful_detector(self) -> WriteDetector | None:
        """The detector of this thread's list, if going by it saves requests."""
        detector = self._detector
        return (
            detector if detector and self._threads.are_many and len(detector.pollers) > 1 else None
        )

    def _next_routine_poll_at(self, interval: PollInterval) -> float:
        detector = self._useful_detector
        if not (detector and detector.covers(self._thread_id, self.exists)):
            return super()._next_routine_poll_at(interval)
        if self.reader.own_writes != self._own_writes_read:
            return self._polled_at + interval.shortest
        if self._changed_at == self._polled_at and self.has_finished(2):
            # The server may yet roll back the change that the last poll saw.
            return self._polled_at + interval.longest
        gap = max(interval.longest, self._threads.least_gap_between_sweeps(self._phase))
        return max(self._sweep_at, self._polled_at + gap)

    async def _poll(self) -> bool:
        if self._detector is None and self._threads.are_many:
            await self._register_with_a_detector()
        own_writes, existed = self.reader.own_writes, self.exists
        changed = await self.reader.read(
            is_first=not self.has_polled,
            has_new_follower=not self.has_finished(self._newest_followers_poll),
        )
        if existed and not self.exists and self._detector:
            # If a deleted sub-thread is written to again, it comes back in the top-level list.
            del self._detector.pollers[self._thread_id]
            self._detector = None
            self.request_poll()
        self._own_writes_read = own_writes
        self._sweep_at = self._threads.next_sweep_at(self._phase)
        return changed

    async def _register_with_a_detector(self) -> None:
        thread = await get_thread(self._api, self._thread_id)
        detector = self._threads.detector_for(thread.parent_id if thread else None)
        # The list's first poll comes before the thread is read, so no write falls between the two.
        if not detector.has_polled:
            await detector.poll_if_it_is_time(PollInterval(1, 1))
        detector.pollers[self._thread_id], self._detector = self, detector
