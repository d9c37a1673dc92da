"""The share of a rate limit that one user's polls may spend, so that writes find room.

The limiter is a token bucket that earns one token every `seconds_per_request`. A poll takes a
numbered ticket and waits until that many tokens have been earned. Its further requests borrow
tokens, which delays the polls behind it, so that a poll is seldom held up halfway. The rate is
learned from the `X-RateLimit` headers, or else from 429s. If there is no limit, nothing waits.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

import anyio

from .._core.api import Api
from .._core.per_loop import one_per_loop
from .._core.replies import refusal
from .._core.retry import ROUNDED_OFF
from .._transport.protocol import Request, Response, Transport

_BURST = _CREDIT = 5
# Until the first reply has told of any limit, many new followers must not use it up.
_FIRST_SPACING = 0.02
_LONGEST_SLEEP = 1.0  # The rate can change during a wait.
_LONGEST_WINDOW = 3600.0

_KEPT_FOR_WRITES = 1 / 3
_FEWEST_POLLS_A_WINDOW = 4
_REQUESTS_A_POLL = 3  # For one that finds a change.

# For a limit that only its refusals show.
_SHORTEST_WINDOW = 5.0
_WINDOWS_TO_DOUBLE = 10
_REMEMBERED_REQUESTS = 1000
# A busy proxy sheds a request now and then. A limit asks for a wait, or soon refuses again.
_SHEDDING_DELAY = 1.0
_REQUESTS_THAT_SHOW_NO_LIMIT = 5


class RateLimiter:
    """The transport that polls go through. It learns the limit from their replies."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.seconds_per_request = _FIRST_SPACING
        self._issued = self._admitted = 0  # The last ticket that was issued, and that was let in.
        self._prepaid = 0  # Polls that have been let in, and have not sent their first request.
        self._earned = float(_BURST)  # The tickets up to this number are paid for.
        self._earned_at = self._paused_until = anyio.current_time()
        self._limit = self._window = 0.0
        self._sent: deque[float] = deque(maxlen=_REMEMBERED_REQUESTS)
        self._refused_at, self._gap_after_refusal = -math.inf, 0.0
        self._accepted_in_a_row = _REQUESTS_THAT_SHOW_NO_LIMIT

    def take_ticket(self) -> int:
        self._earn()
        self._issued += 1
        return self._issued

    async def admit(self, ticket: int) -> None:
        """Wait until a poll may begin. That pays for its first request."""
        await self._until_earned(ticket)
        self._admitted, self._prepaid = max(self._admitted, ticket), self._prepaid + 1

    async def send(self, request: Request) -> Response:
        if self._prepaid:
            self._prepaid -= 1
        else:
            await self._until_earned(self._admitted - _CREDIT)
            self._earned -= 1
        self._sent.append(anyio.current_time())
        response = await self._transport.send(request)
        self._earn()
        self._learn(request, response)
        return response

    def _earn(self) -> None:
        now = anyio.current_time()
        if now >= self._paused_until:
            elapsed = now - max(self._earned_at, self._paused_until)
            gain = elapsed / self.seconds_per_request if self.seconds_per_request else math.inf
            self._earned, self._earned_at = min(self._earned + gain, self._issued + _BURST), now

    async def _until_earned(self, ticket: int) -> None:
        while True:
            self._earn()
            pause = self._paused_until - anyio.current_time()
            wait = max(pause, (ticket - self._earned) * self.seconds_per_request)
            if wait < 0.001:
                return
            await anyio.sleep(min(wait, _LONGEST_SLEEP))

    def _learn(self, request: Request, response: Response) -> None:
        now, stated = anyio.current_time(), _stated_limit(response.headers)
        if stated:
            limit, remaining, resets_in = stated
            self._window = max(resets_in, self._window if limit == self._limit else 1.0)
            self._limit = limit
            # What remains counts the user's writes and other processes too, so polls yield to both.
            spare = remaining - limit * _KEPT_FOR_WRITES
            fewest = min(_FEWEST_POLLS_A_WINDOW * _REQUESTS_A_POLL, limit / 5)
            self.seconds_per_request = self._window / fewest
            if spare > 0:
                self.seconds_per_request = min(
                    max(resets_in, 1.0) / spare, self.seconds_per_request
                )
        if response.status == 429:
            delay = min(refusal(request, response).retry_after or 0.0, _LONGEST_WINDOW)
            is_soon = self._accepted_in_a_row < _REQUESTS_THAT_SHOW_NO_LIMIT
            self._accepted_in_a_row = 0
            if not stated and now >= self._paused_until and (is_soon or delay > _SHEDDING_DELAY):
                self._halve_the_rate(max(delay, _SHORTEST_WINDOW))
            self._paused_until = max(self._paused_until, now + delay + ROUNDED_OFF)
        elif not stated and response.status < 500:  # A proxy's error page says nothing of a limit.
            self._accepted_in_a_row += 1
            doublings = (now - self._refused_at) / (_WINDOWS_TO_DOUBLE * max(self._window, 1.0))
            self.seconds_per_request = self._gap_after_refusal * 0.5**doublings

    def _halve_the_rate(self, window: float) -> None:
        """Slow to half of what was sent in the last window. `_learn` then speeds up by degrees."""
        now = anyio.current_time()
        sent = sum(at > now - window for at in self._sent)
        self._window, self._refused_at = window, now
        self._gap_after_refusal = window / max(sent / 2, _FEWEST_POLLS_A_WINDOW)
        self.seconds_per_request = self._gap_after_refusal


def rate_limiter_for(api: Api) -> RateLimiter:
    """The server counts a user's requests together, whatever their Store, workspace or grant."""
    return one_per_loop((id(api.transport), api.user_id), lambda: RateLimiter(api.transport))


def _stated_limit(headers: Mapping[str, str]) -> tuple[float, float, float] | None:
    """Return the limit, the requests that remain of it, and the seconds until it starts afresh."""
    try:
        limit, remaining, reset = (
            int(headers[f"x-ratelimit-{name}"][:20]) for name in ("limit", "remaining", "reset")
        )
    except (KeyError, ValueError):
        return None
    now = time.time()
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        now = parsedate_to_datetime(headers["date"]).timestamp()  # The clock that `reset` is by.
    return (limit, remaining, min(reset - now, _LONGEST_WINDOW)) if limit > 0 else None
