"""One poll for many waiters, with no task of its own.

Whoever finds the poll due makes it, and the others wait for that result. If that one is cancelled
the next in line takes over. A follower that is busy with an event is not in the line at all.
"""

import functools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import attrs

from .._core.api import Api
from .._core.per_loop import one_per_loop
from .._core.retry import Retry, is_transient, logger, retrying, summary
from .._errors import MemoryLayerError
from .._transport.protocol import Request
from .allowance import Allowance

T = TypeVar("T")

_MAX_OUTAGE_DELAY = 2.0
_ATTEMPTS = 4
_RECORDS_AN_INTERVAL, _MOST_INTERVALS = 150, 1.5


@attrs.frozen
class Pace:
    """The time between polls: just after a change, and once nothing has happened for a while."""

    interval: float
    max_interval: float

    def __attrs_post_init__(self) -> None:
        if not 0 < self.interval <= self.max_interval:
            raise ValueError("interval must be above 0, and no more than max_interval")

    def after_reading(self, records: int) -> float:
        """The least time between polls that each read so many records of a list."""
        return self.max_interval * min(records / _RECORDS_AN_INTERVAL, _MOST_INTERVALS)


@attrs.frozen
class PollingApi(Api):
    """Repeats a request only if its path has been answering. The poller waits out an outage.

    Catching up can take dozens of requests. If each fault began it again, it might never end.
    """

    _failing: set[str] = attrs.field(factory=set, init=False, eq=False)

    @property
    def allowance(self) -> Allowance:
        assert isinstance(self.transport, Allowance)
        return self.transport

    async def call(
        self,
        request: Request,
        parse: Callable[[Any], T],
        when: Callable[[BaseException], bool] = is_transient,
    ) -> T:
        attempts = 1 if request.path in self._failing else _ATTEMPTS
        policy = Retry(attempts=attempts, max_retry_after=self.retry.max_retry_after)
        label = f"{request.method} {request.path}"
        attempt = functools.partial(self.once, request, parse)
        try:
            result = await retrying(policy, label, attempt, when, logging.INFO)
        except MemoryLayerError as error:
            if when(error):
                self._failing.add(request.path)
            raise
        self._failing.discard(request.path)
        return result


@attrs.frozen
class Circle:
    """The followers that may share what they read: those of one Store, workspace and authority.

    The grant counts too, as only the server can tell whether it is still good.
    """

    store: object
    api: Api

    def shared(self, kind: Callable[[PollingApi], T]) -> T:
        """Return the one `kind` that they have on this event loop, for as long as one holds it."""
        key = kind, self.store, self.api.workspace, self.api.authority
        return one_per_loop(key, lambda: kind(self._polling_api()))

    def _polling_api(self) -> PollingApi:
        api = self.api
        return PollingApi(allowance_of(api), api.workspace, api.authority, api.retry, api.caller)


def allowance_of(api: Api) -> Allowance:
    """The server counts a user's requests together, whatever their Store, workspace or grant."""
    return one_per_loop((id(api.transport), api.user_id), lambda: Allowance(api.transport))


class Poller(ABC):
    def __init__(self, api: PollingApi, label: str) -> None:
        self._api, self._label = api, label
        self._lock = anyio.Lock(fast_acquire=True)
        self._polled_at = self._changed_at = -math.inf
        # Polls are numbered as they begin.
        self._begun = self._ended = self._succeeded = 0
        self._wanted = 1
        self._ticket: int | None = None
        self._failures, self._retry_after = 0, 0.0

    @abstractmethod
    async def _poll(self) -> bool:
        """Return whether anything changed. It must leave a sound state wherever it is cancelled."""

    def ask(self) -> int:
        """Make a new poll due at once, and return its number."""
        self._wanted = self._begun + 1
        return self._wanted

    def has_made(self, number: int) -> bool:
        return self._succeeded >= number

    def due(self, pace: Pace) -> float:
        if self._failures:
            delay = pace.interval * 2 ** min(self._failures, 20)
            longest = max(_MAX_OUTAGE_DELAY, pace.max_interval)
            return self._polled_at + max(min(delay, longest), self._retry_after)
        return self._routinely_due(pace) if self.has_made(self._wanted) else -math.inf

    def _routinely_due(self, pace: Pace) -> float:
        quiet_for = self._polled_at - self._changed_at
        return self._polled_at + min(pace.interval + quiet_for / 2, pace.max_interval)

    async def turn(self, pace: Pace) -> None:
        """Wait until a poll is due, and see it made."""
        await anyio.sleep_until(self.due(pace))
        await self.poll_if_due(pace)

    async def poll_if_due(self, pace: Pace) -> None:
        if self.due(pace) > anyio.current_time():
            return
        ended = self._ended
        async with self._lock:
            if self._ended != ended:
                return
            # The ticket outlasts a cancelled wait, so a caller with a short timeout gets its turn.
            self._ticket = self._ticket or self._api.allowance.take_ticket()
            await self._api.allowance.admit(self._ticket)
            self._ticket = None
            self._begun += 1
            try:
                changed = await self._poll()
            except MemoryLayerError as error:
                self.wait_out(error)
            else:
                self._polled_at = anyio.current_time()
                self._succeeded, self._failures = self._begun, 0
                self._changed_at = self._polled_at if changed else self._changed_at
            self._ended += 1

    def wait_out(self, error: MemoryLayerError) -> None:
        """Put off the next poll, or raise an error that will not pass."""
        if not is_transient(error):
            raise error
        if not self._failures:
            logger.warning("following %s: %s; will keep trying", self._label, summary(error))
        self._polled_at, self._failures = anyio.current_time(), self._failures + 1
        asked = getattr(error, "retry_after", None) or 0.0
        self._retry_after = min(asked, self._api.retry.max_retry_after)
