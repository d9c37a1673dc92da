"""The transport that speaks HTTP with httpx."""

import ssl
from collections.abc import Mapping
from types import EllipsisType

import httpx

from .credentials import ApiKey
from .direct import DEFAULT_TIMEOUT, DirectTransport, Failure, refused_by_proxy
from .endpoint import Endpoint
from .httpx_connections import BorrowedClient, ConnectionStack
from .pools import Connections
from .protocol import DEFAULT_MAX_REPLY_BYTES

_BEFORE_SENDING = {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"}


class HttpTransport(DirectTransport):
    """Reaches the server at `base_url`, which may have a path prefix.

    One transport serves any number of event loops, threads and forked processes. Each loop gets up
    to `max_connections` of its own, and further requests wait their turn. Redirects are never
    followed, so credentials go to `base_url` only.

    `api_key` is sent as a bearer token. If it is an async function, that is called for each
    request, and once more after a 401. It must always give the same caller's token: clients keep
    what they have read, so callers with tokens of their own need their own transports and clients.

    `timeout` is 30 s for each phase of a request unless given, and for the `api_key` function. The
    whole request may take four times as long. None lifts these limits.

    `headers` go with every request. `verify` and `trust_env` are as in httpx, and `NO_PROXY` may
    also hold networks such as `10.0.0.0/8`. `max_reply_bytes` bounds a reply both before and after
    decompression. Cookies are not kept, and idle connections are dropped after 3 s.

    A `client` of your own, from httpx or httpx2, brings its own TLS settings, proxies, timeout and
    pool, and is left open. It works only on the loop and in the process where it was first used.
    Anywhere else, a request raises `TransportError` before it is sent.
    """

    def __init__(
        self,
        base_url: str,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | EllipsisType | None = ...,
        verify: ssl.SSLContext | bool = True,
        trust_env: bool = True,
        max_connections: int = 32,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
        client: httpx.AsyncClient | None = None,
    ) -> None:
        if client is not None and (verify is not True or (client.trust_env and not trust_env)):
            raise ValueError("verify and trust_env have no effect with client=; set them on it")
        if timeout is ... and client is not None:
            phases, self._extensions = client.timeout.as_dict(), {}
        else:
            phases = httpx.Timeout(DEFAULT_TIMEOUT if timeout is ... else timeout).as_dict()
            self._extensions = {"timeout": phases}
        longest = max(seconds or 0 for seconds in phases.values())
        super().__init__(
            Endpoint(base_url, verify=verify, trust_env=trust_env and client is None),
            api_key=api_key,
            headers=headers,
            timeout=None if phases["read"] is None else longest,
            max_connections=max_connections,
            max_reply_bytes=max_reply_bytes,
        )
        self._borrowed = client and BorrowedClient(
            client, self.base_url, self._extensions, max_reply_bytes
        )

    def _connect(self) -> Connections:
        return self._borrowed or ConnectionStack(
            self._endpoint, self._extensions, self._max_reply_bytes
        )

    def _classify(self, error: Exception) -> Failure:
        # By name, because a caller's client may come from a fork of httpx with its own classes.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "ProxyError" in kinds and str(error)[:3].isdecimal():
            return refused_by_proxy(int(str(error)[:3]))
        return Failure(
            # Other errors may quote a header or come from the caller's own auth flow.
            reason=str(error) if kinds & {"NetworkError", "RemoteProtocolError"} else "",
            maybe_delivered=not kinds & _BEFORE_SENDING,
            permanent="RequestError" not in kinds,
        )
