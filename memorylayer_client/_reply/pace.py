"""How often a draft is written, and how often its writer looks for a stop. Times are in seconds."""

import math

import anyio
import attrs

from .._core.api import Api
from .._follow.rate_limit import rate_limiter_for
from .._transport.protocol import Request, Response

_REQUESTS_A_SECOND = 4.5
_REQUESTS_AN_UPDATE = 5
_LOOK_INTERVAL = 1.0
_RENEWAL_INTERVAL = 3.0
# Each update sends all the text, so the time between two grows with it, up to a limit.
_CHARACTERS_A_SECOND = 16_000
_LONGEST_INTERVAL = 10.0
_INTERVALS_A_LEASE = 4
LONGEST_LEASE = 120.0


class Throttle:
    """The transport of a draft's updates, whose `api` gives up early: the next update is a retry.

    Under a rate limit they share the allowance of the user's followers, which leaves room for
    other writes, such as the reply's last.
    """

    def __init__(self, api: Api) -> None:
        self._allowance = rate_limiter_for(api)
        retry = attrs.evolve(api.retry, attempts=min(api.retry.attempts, 2), max_retry_after=0)
        self.api = attrs.evolve(api, transport=self, retry=retry)
        self._looked_at = self._updated_at = self._free_at = anyio.current_time()

    async def send(self, request: Request) -> Response:
        self._free_at += 1 / _REQUESTS_A_SECOND
        return await self._allowance.send(request)

    def start(self) -> None:
        """The empty draft has just been stored. The first words wait less than later ones."""
        self._looked_at = self._free_at = anyio.current_time()
        self._updated_at = self._looked_at - _LOOK_INTERVAL / 4

    def update_due(self, length: int, has_news: bool) -> float:
        """Return when a draft with so many characters is to be written next."""
        return self._updated_at + _interval(length, has_news)

    def next_due(self, length: int, has_news: bool) -> float:
        """Return when it is to be written or else looked at."""
        update = self.update_due(length, has_news)
        look = self._looked_at + _LOOK_INTERVAL
        if update < look + _LOOK_INTERVAL / 2:  # An update begins with a look.
            look = math.inf
        return max(min(update, look), self._free_at)

    async def admit(self) -> None:
        await self._allowance.admit(self._allowance.take_ticket())
        self._looked_at = self._free_at = anyio.current_time()

    def note_update(self) -> None:
        self._updated_at = self._looked_at

    def lease(self, length: int) -> float:
        """Return how long others should wait for the next update before they give the draft up."""
        allowed = self._allowance.seconds_per_request * _REQUESTS_AN_UPDATE
        return min(max(_interval(length, False), allowed) * _INTERVALS_A_LEASE, LONGEST_LEASE)


def _interval(length: int, has_news: bool) -> float:
    least = _LOOK_INTERVAL if has_news else _RENEWAL_INTERVAL
    return max(min(length / _CHARACTERS_A_SECOND, _LONGEST_INTERVAL), least)
