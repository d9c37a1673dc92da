"""When a draft is next updated, or only checked for a stop. Times are in seconds."""

import math

import anyio
import attrs

from .._core.api import Api
from .._follow.rate_limit import rate_limiter_for
from .._transport.protocol import Request, Response

_REQUESTS_A_SECOND = 4.5
_REQUESTS_AN_UPDATE = 5
_CHECK_INTERVAL = 1.0
# A draft with no new text is still written this often, to put off its expiry.
_RENEWAL_INTERVAL = 3.0
# Each update sends all the text, so the time between two grows with it, up to a limit.
_CHARACTERS_A_SECOND = 16_000
_LONGEST_INTERVAL = 10.0
_INTERVALS_A_LEASE = 4
LONGEST_LEASE = 120.0


class DraftSchedule:
    """Times one draft's updates and checks, which are sent through its `api` to be counted.

    They share the rate limiter of the user's followers, which leaves room for other writes, such as
    the reply's last. The `api` gives up early, since the next update is as good as a retry.
    """

    def __init__(self, api: Api) -> None:
        self._rate_limiter = rate_limiter_for(api)
        retry = attrs.evolve(api.retry, attempts=min(api.retry.attempts, 2), max_retry_after=0)
        self.api = attrs.evolve(api, transport=self, retry=retry)
        self._checked_at = self._updated_at = self._not_before = anyio.current_time()

    async def send(self, request: Request) -> Response:
        self._not_before += 1 / _REQUESTS_A_SECOND
        return await self._rate_limiter.send(request)

    def restart(self) -> None:
        """Count from an empty draft that has just been stored. Its first words are sent sooner."""
        self._checked_at = self._not_before = anyio.current_time()
        self._updated_at = self._checked_at - _CHECK_INTERVAL / 4

    def next_update_at(self, length: int, has_unsent_text: bool) -> float:
        """Return when a draft with so many characters is to be written next."""
        return self._updated_at + _update_interval(length, has_unsent_text)

    def next_request_at(self, length: int, has_unsent_text: bool) -> float:
        """Return the time of the next update or the next check, whichever is first."""
        update = self.next_update_at(length, has_unsent_text)
        check = self._checked_at + _CHECK_INTERVAL
        if update < check + _CHECK_INTERVAL / 2:  # An update begins with a check of its own.
            check = math.inf
        return max(min(update, check), self._not_before)

    async def wait_for_the_rate_limit(self) -> None:
        await self._rate_limiter.admit(self._rate_limiter.take_ticket())
        self._checked_at = self._not_before = anyio.current_time()

    def note_update(self) -> None:
        self._updated_at = self._checked_at

    def lease(self, length: int) -> float:
        """Return how long others should wait for the next update before they give the draft up."""
        under_the_limit = self._rate_limiter.seconds_per_request * _REQUESTS_AN_UPDATE
        interval = max(_update_interval(length, False), under_the_limit)
        return min(interval * _INTERVALS_A_LEASE, LONGEST_LEASE)


def _update_interval(length: int, has_unsent_text: bool) -> float:
    least = _CHECK_INTERVAL if has_unsent_text else _RENEWAL_INTERVAL
    return max(min(length / _CHARACTERS_A_SECOND, _LONGEST_INTERVAL), least)
