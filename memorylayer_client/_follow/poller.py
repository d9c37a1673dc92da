"""When to poll, and how many followers share one poll without a background task.

Every follower that waits for an event sleeps until `next_poll_at`. The first to wake takes the lock
and polls, and the others wait for its result. If that follower is cancelled, the next one takes
over. A follower that is busy with an event is not waiting, so it holds up nobody.
"""

import math
from abc import ABC, abstractmethod

import anyio
import attrs

from .._core.retry import is_transient, logger, summary
from .._errors import MemoryLayerError
from .sharing import PollingApi

# The gap between polls grows by this many seconds for each second in which nothing changes.
_SLOWDOWN = 0.5
_MAX_OUTAGE_DELAY = 2.0
# A poll that reads this many records of a thread list is followed by the longest interval.
_RECORDS_PER_INTERVAL = 150
_MAX_INTERVALS_AFTER_A_LIST = 1.5


@attrs.frozen
class PollInterval:
    """The seconds between polls: `shortest` just after a change, and `longest` when idle."""

    shortest: float
    longest: float

    def __attrs_post_init__(self) -> None:
        if not 0 < self.shortest <= self.longest:
            raise ValueError("interval must be above 0, and no more than max_interval")

    def after_quiet(self, seconds: float) -> float:
        """Return the gap once nothing has changed for so many seconds."""
        return min(self.shortest + seconds * _SLOWDOWN, self.longest)

    def after_failures(self, count: int) -> float:
        """Return the gap once so many polls in a row have failed."""
        return min(self.shortest * 2.0 ** min(count, 20), max(_MAX_OUTAGE_DELAY, self.longest))

    def after_reading(self, records: int) -> float:
        """Return the least gap between polls that each read so many records of a thread list."""
        return self.longest * min(records / _RECORDS_PER_INTERVAL, _MAX_INTERVALS_AFTER_A_LIST)


class Poller(ABC):
    """Schedules the polls of one thing. A subclass's `_poll` says what is read.

    Polls are numbered from 1 as they begin, so that a follower can wait for one that began after
    it asked. Each follower passes its own `PollInterval`, and all profit from the quickest.
    """

    def __init__(self, api: PollingApi, label: str) -> None:
        self._api, self._label = api, label
        self._lock = anyio.Lock(fast_acquire=True)
        self._polled_at = self._changed_at = -math.inf
        self._polls_begun = self._polls_ended = 0
        self._last_successful_poll, self._requested_poll = 0, 1
        self._ticket: int | None = None
        self._failures, self._retry_after = 0, 0.0

    @abstractmethod
    async def _poll(self) -> bool:
        """Read, and return whether anything changed. It may be cancelled at any await."""

    @property
    def _records_per_poll(self) -> int:
        """How many records each poll reads, for a poller that must go through a whole list."""
        return 0

    @property
    def has_polled(self) -> bool:
        return self.has_finished(1)

    def has_finished(self, poll_number: int) -> bool:
        """Whether that poll, or a later one, has succeeded."""
        return self._last_successful_poll >= poll_number

    def request_poll(self) -> int:
        """Have the next poll made without delay, and return its number."""
        self._requested_poll = self._polls_begun + 1
        return self._requested_poll

    def next_poll_at(self, interval: PollInterval) -> float:
        """Return the time of the next poll, by the event loop's clock."""
        if self._failures:
            return self._polled_at + max(interval.after_failures(self._failures), self._retry_after)
        if not self.has_finished(self._requested_poll):
            return -math.inf
        return self._next_routine_poll_at(interval)

    def _next_routine_poll_at(self, interval: PollInterval) -> float:
        gap = interval.after_quiet(self._polled_at - self._changed_at)
        return self._polled_at + max(gap, interval.after_reading(self._records_per_poll))

    async def wait_and_poll(self, interval: PollInterval) -> None:
        await anyio.sleep_until(self.next_poll_at(interval))
        await self.poll_if_it_is_time(interval)

    async def poll_if_it_is_time(self, interval: PollInterval) -> None:
        if self.next_poll_at(interval) > anyio.current_time():
            return
        polls_ended = self._polls_ended
        async with self._lock:
            if self._polls_ended != polls_ended:
                return  # Another follower polled while this one waited for the lock.
            # The ticket outlasts a cancelled wait, so a caller with a short timeout is not starved.
            self._ticket = self._ticket or self._api.rate_limiter.take_ticket()
            await self._api.rate_limiter.admit(self._ticket)
            self._ticket = None
            self._polls_begun += 1
            try:
                changed = await self._poll()
            except MemoryLayerError as error:
                self.back_off(error)
            else:
                self._polled_at = anyio.current_time()
                self._last_successful_poll, self._failures = self._polls_begun, 0
                if changed:
                    self._changed_at = self._polled_at
            self._polls_ended += 1

    def back_off(self, error: MemoryLayerError) -> None:
        """Delay the next poll after a transient error. Any other error is raised."""
        if not is_transient(error):
            raise error
        if not self._failures:
            logger.warning("following %s: %s; will keep trying", self._label, summary(error))
        self._polled_at, self._failures = anyio.current_time(), self._failures + 1
        asked = getattr(error, "retry_after", None) or 0.0
        self._retry_after = min(asked, self._api.retry.max_retry_after)
