"""Which followers share their polls, and the `Api` that those polls are sent through."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from .._core.api import Api
from .._core.per_loop import one_per_loop
from .._core.retry import Retry, is_transient, retrying
from .._errors import MemoryLayerError
from .._transcript.home import Home
from .._transport.protocol import Request
from .rate_limit import RateLimiter, rate_limiter_for

T = TypeVar("T")

_ATTEMPTS = 4


@attrs.frozen
class PollingApi(Api):
    """Sends a poll's requests through the user's `RateLimiter`.

    A poll can take dozens of requests, so one that fails is retried by itself. Otherwise a poll
    might never finish on a bad network. Once a path has used up its retries the server is taken to
    be down, and requests to that path are sent only once, since the `Poller` backs off for them.
    """

    _failing_paths: set[str] = attrs.field(factory=set, init=False, eq=False)

    @property
    def rate_limiter(self) -> RateLimiter:
        assert isinstance(self.transport, RateLimiter)
        return self.transport

    async def call(
        self,
        request: Request,
        parse: Callable[[Any], T],
        when: Callable[[BaseException], bool] = is_transient,
    ) -> T:
        attempts = 1 if request.path in self._failing_paths else _ATTEMPTS
        policy = Retry(attempts=attempts, max_retry_after=self.retry.max_retry_after)
        label = f"{request.method} {request.path}"
        attempt = functools.partial(self.without_retries, request, parse)
        try:
            result = await retrying(policy, label, attempt, when, logging.INFO)
        except MemoryLayerError as error:
            if when(error):
                self._failing_paths.add(request.path)
            raise
        self._failing_paths.discard(request.path)
        return result


def shared(kind: Callable[[PollingApi], T], home: Home) -> T:
    """Return the one `kind` that the followers of a Store, workspace and authority share.

    It belongs to the running event loop, and lasts while a follower holds it. A user's followers
    with different grants share nothing, since only the server can tell whether a grant is valid.
    """
    api = home.api

    def make() -> T:
        transport = rate_limiter_for(api)
        return kind(PollingApi(transport, api.workspace, api.authority, api.retry, api.caller))

    # A Store and its `using` copies have one cache.
    return one_per_loop((kind, home.cache, api.workspace, api.authority), make)
