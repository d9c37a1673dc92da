"""The base of the httpx and aiohttp transports: credentials, pools, deadlines and errors."""

import abc
import functools
import math
import os
import ssl
from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec, Self, TypeVar

import anyio
import attrs

from .._errors import TransportError
from .credentials import ApiKey, Credentials, checked_headers
from .endpoint import Endpoint
from .pools import Connections, Pools
from .protocol import Authority, Request, Response, with_advice

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 30.0
# A reply that trickles never runs into the timeout, so a request gets this many timeouts in all.
_TIMEOUTS_PER_EXCHANGE = 4


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Failure:
    """What a library's exception means. `reason` never quotes a header."""

    reason: str = ""
    maybe_delivered: bool = True
    permanent: bool = False


def refused_by_proxy(status: int) -> Failure:
    """The failure for a proxy's answer to CONNECT."""
    return Failure(
        reason=f"the proxy answered {status}{', asking for credentials' * (status == 407)}",
        maybe_delivered=False,
        permanent=status < 500 and status not in (408, 429),
    )


class DirectTransport(abc.ABC):
    """A subclass supplies the connections, and says what its library's exceptions mean."""

    _exceptions_hold_credentials = False

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        api_key: ApiKey,
        headers: Mapping[str, str] | None,
        timeout: float | None,
        max_connections: int,
        max_reply_bytes: int,
    ) -> None:
        if max_connections < 1 or max_reply_bytes < 1:
            raise ValueError("max_connections and max_reply_bytes must be at least 1")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError("timeout must be a number of seconds above 0, or None")
        self._endpoint = endpoint
        self._credentials = Credentials(api_key, endpoint.basic_auth | dict(headers or {}), timeout)
        self._deadline = _TIMEOUTS_PER_EXCHANGE * (timeout or math.inf)
        self._max_reply_bytes = max_reply_bytes
        self._pools = Pools(self._connect, max_connections)
        self._closed = False

    @abc.abstractmethod
    def _connect(self) -> Connections: ...

    @abc.abstractmethod
    def _classify(self, error: Exception) -> Failure: ...

    @classmethod
    def from_env(cls: Callable[Concatenate[str, P], T], /, *args: P.args, **options: P.kwargs) -> T:
        """Return a transport for `MEMORYLAYER_URL` and, if set, `MEMORYLAYER_API_KEY`.

        The options are the constructor's.
        """
        url = os.environ.get("MEMORYLAYER_URL")
        if not url:
            raise ValueError("set MEMORYLAYER_URL to the server's address")
        options.setdefault("api_key", os.environ.get("MEMORYLAYER_API_KEY"))
        return cls(url, *args, **options)

    @property
    def base_url(self) -> str:
        """The server's address, without any user name or password."""
        return self._endpoint.base

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`."""
        headers = checked_headers(request.headers)
        if request.authority is not None:
            headers |= _on_behalf_of(request.authority)
        async with await self._pools.current() as connections:
            if self._closed:
                await self._pools.aclose()
                raise TransportError(f"{self!r} is closed", maybe_delivered=False, permanent=True)
            exchange = functools.partial(self._exchange, connections, request)
            return await self._credentials.send(headers, exchange)

    async def _exchange(
        self, connections: Connections, request: Request, headers: dict[str, str]
    ) -> Response:
        with anyio.move_on_after(self._deadline):
            try:
                response = await connections.exchange(request, headers)
            except TransportError:
                raise
            except Exception as error:
                cause = _system_error(error) if self._exceptions_hold_credentials else error
                raise self._error(request, self._explain(error)) from cause
            if response.status == 407 and self._endpoint.proxy_setting:
                return with_advice(response, f"check the proxy in {self._endpoint.proxy_setting}")
            return response
        raise self._error(request, Failure(reason=f"no whole reply within {self._deadline:g} s"))

    def _explain(self, error: Exception) -> Failure:
        failure, root = self._classify(error), _system_error(error)
        kind, reason = type(error).__name__.lstrip("_"), failure.reason
        if isinstance(root, ConnectionError):
            reason = os.strerror(root.errno or 0)  # asyncio says only "Connect call failed".
        elif root is not None:
            reason = root.strerror or reason
        return attrs.evolve(
            failure,
            reason=f"{kind}: {reason}" if reason else kind,
            permanent=failure.permanent or isinstance(root, ssl.SSLCertVerificationError),
        )

    def _error(self, request: Request, failure: Failure) -> TransportError:
        setting = self._endpoint.proxy_setting
        through = f", through the proxy in {setting}" if setting else ""
        return TransportError(
            f"{request.method} {self.base_url}{request.path}{through}: {failure.reason}",
            maybe_delivered=failure.maybe_delivered,
            permanent=failure.permanent,
        )

    async def aclose(self) -> None:
        """Refuse further requests, and close the connections once those in flight have finished.

        Connections that other event loops opened are closed when those loops end.
        """
        self._closed = True
        await self._pools.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_url!r})"


def _system_error(error: BaseException | None) -> OSError | None:
    """The operating system's or TLS's own error, which the libraries wrap several times."""
    found = None
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            found = error
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            # httpcore keeps the error that it wraps as an argument, and cuts the chain.
            wrapped = [value for value in error.args if isinstance(value, BaseException)]
            error = error.__cause__ or next(iter(wrapped), None)
    return found


def _on_behalf_of(authority: Authority) -> dict[str, str]:
    return checked_headers(
        {
            "X-Aether-Authority-Mode": "on_behalf_of",
            "X-Aether-Grant-ID": authority.grant_id,
            "X-Aether-Subject-Type": authority.subject_type,
            "X-Aether-Subject-ID": authority.subject_id,
        }
    )
