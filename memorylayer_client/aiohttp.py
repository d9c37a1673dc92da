"""A transport that takes less CPU than `HttpTransport`. Needs the `[aiohttp]` extra."""

import socket
import ssl
import weakref
from collections.abc import Mapping
from typing import Any

import sniffio

from ._errors import ReplyTooLargeError, TransportError
from ._extras import needs_extra
from ._transport.credentials import ApiKey
from ._transport.direct import DEFAULT_TIMEOUT, DirectTransport, Failure, refused_by_proxy
from ._transport.pools import KEEP_ALIVE, Connections
from ._transport.protocol import DEFAULT_MAX_REPLY_BYTES, Request, Response
from ._transport.route import Route

with needs_extra("aiohttp"):
    import aiohttp
    from yarl import URL

__all__ = ["AiohttpTransport"]


class AiohttpTransport(DirectTransport):
    """Reaches the server at `base_url` with aiohttp, on asyncio only.

    The options, the errors and the safety across loops, threads and forks are `HttpTransport`'s,
    except that it takes no client of your own and no SOCKS proxy.
    """

    _exceptions_hold_credentials = True

    def __init__(
        self,
        base_url: str,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        verify: ssl.SSLContext | bool = True,
        trust_env: bool = True,
        max_connections: int = 32,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        route = Route(base_url, verify=verify, trust_env=trust_env)
        if route.proxy and not route.proxy.lower().startswith(("http://", "https://")):
            raise ValueError(f"aiohttp cannot use the kind of proxy in {route.proxy_setting}")
        super().__init__(
            route,
            api_key=api_key,
            headers=headers,
            timeout=timeout,
            max_connections=max_connections,
            max_reply_bytes=max_reply_bytes,
        )
        self._timeout = aiohttp.ClientTimeout(connect=timeout, sock_read=timeout)

    def _connect(self) -> Connections:
        if sniffio.current_async_library() != "asyncio":
            message = "aiohttp needs asyncio; use HttpTransport"
            raise TransportError(message, maybe_delivered=False, permanent=True)
        return _Session(self._route, self._timeout, self._max_reply_bytes)

    def _judge(self, error: Exception) -> Failure:
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return refused_by_proxy(error.status)
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        passing = isinstance(error, aiohttp.ClientError | OSError)
        return Failure(
            maybe_delivered=not unsent,
            permanent=not passing or isinstance(error, aiohttp.InvalidURL),
        )


class _Connector(aiohttp.TCPConnector):
    def __del__(self, *_: object) -> None:
        """Unlike aiohttp's, does not log an error when a program ends with its loop open."""


class _Disconnected(aiohttp.ClientError):
    pass


async def _send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    # After these two errors aiohttp would repeat a PUT or DELETE that may have run, and not say so.
    try:
        return await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _Disconnected from error


class _Session:
    def __init__(self, route: Route, timeout: aiohttp.ClientTimeout, max_reply_bytes: int) -> None:
        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            opened.add(sock := socket.socket(*address[:3]))
            return sock

        opened = self._sockets = weakref.WeakSet[socket.socket]()
        # On plain HTTP, only a proxy can need TLS, and it gets the default settings.
        tls = route.tls if route.base.startswith("https") else True
        self._route = route
        self._max_reply_bytes = max_reply_bytes
        self._session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0, keepalive_timeout=KEEP_ALIVE, ssl=tls, socket_factory=open_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_send_once],
            proxy=route.proxy,
            timeout=timeout,
        )
        # For the same reason as the connector's finaliser.
        weakref.finalize(self, self._session.detach)

    async def exchange(self, request: Request, headers: dict[str, str]) -> Response:
        async with self._session.request(
            request.method,
            URL(self._route.base + request.target, encoded=True),
            headers=self._route.default_headers | headers,
            data=request.body or None,
            allow_redirects=False,
        ) as reply:
            chunks, size = [], 0
            while chunk := await reply.content.readany():
                size += len(chunk)
                if size > self._max_reply_bytes:
                    reply.close()
                    raise ReplyTooLargeError(self._max_reply_bytes)
                chunks.append(chunk)
        return Response(reply.status, reply.headers, b"".join(chunks))

    def sockets(self) -> list[Any]:
        return [sock for sock in self._sockets if sock.fileno() >= 0]

    async def aclose(self) -> None:
        await self._session.close()
