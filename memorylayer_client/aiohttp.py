"""A transport that takes less CPU than `HttpTransport`. Needs the `[aiohttp]` extra."""

import asyncio
import contextlib
import functools
import io
import math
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
from ._transport.watchdog import Watchdog

with needs_extra("aiohttp"):
    import aiohttp
    from yarl import URL

__all__ = ["AiohttpTransport"]

# A larger body may still be on its way out when the timeout has passed.
_SENT_AT_ONCE = 64 * 1024
_parse_url = functools.lru_cache(1024)(functools.partial(URL, encoded=True))


class AiohttpTransport(DirectTransport):
    """Reaches the server at `base_url` with aiohttp, on asyncio only.

    The options, the errors and the safety across loops, threads and forks are `HttpTransport`'s,
    except that it takes no client of your own and no SOCKS proxy, and that connecting counts
    toward the `timeout` for a reply to begin.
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
        max_connections: int = 100,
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
        self._timeout = timeout or math.inf

    def _time_limit(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # The session keeps to the deadline itself.

    def _connect(self) -> Connections:
        if sniffio.current_async_library() != "asyncio":
            message = "aiohttp needs asyncio; use HttpTransport"
            raise TransportError(message, maybe_delivered=False, permanent=True)
        return _Session(self._route, self._timeout, self._deadline, self._max_reply_bytes)

    def _judge(self, error: Exception) -> Failure:
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return refused_by_proxy(error.status)
        if isinstance(error, _ReplyTimeout | _Disconnected):
            return Failure(reason=str(error))
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        passing = isinstance(error, aiohttp.ClientError | OSError)
        return Failure(
            maybe_delivered=not unsent,
            permanent=not passing or isinstance(error, aiohttp.InvalidURL),
        )


class _Connector(aiohttp.TCPConnector):
    def __del__(self, *_: object) -> None:
        """Unlike aiohttp's, does not log an error when a program ends with its loop open."""

    def _release(self, key: Any, protocol: Any, *, should_close: bool = False) -> None:
        # A plain close would keep the socket for as long as a stalled server leaves bytes unread.
        if (should_close or protocol.should_close) and protocol.transport:
            if protocol.writing_paused:
                protocol.resume_writing()  # Or aiohttp 3.12 logs an error for the stopped upload.
            protocol.transport.abort()
        super()._release(key, protocol, should_close=should_close)


class _ReplyTimeout(TimeoutError):
    pass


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
        raise _Disconnected("the connection ended without a reply") from error


class _Session:
    def __init__(self, route: Route, timeout: float, deadline: float, max_reply_bytes: int) -> None:
        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            opened.add(sock := socket.socket(*address[:3]))
            return sock

        opened = self._sockets = weakref.WeakSet[socket.socket]()
        # On plain HTTP, only a proxy can need TLS, and it gets the default settings.
        tls = route.tls if route.base.startswith("https") else True
        self._route = route
        self._timeout = timeout
        self._deadline = deadline
        self._max_reply_bytes = max_reply_bytes
        self._watchdog = Watchdog()
        # A little sooner than the watchdog, which cannot tell that nothing was sent.
        connect = None if timeout == math.inf else 0.9 * timeout
        self._session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0, keepalive_timeout=KEEP_ALIVE, ssl=tls, socket_factory=open_socket
            ),
            # A proxy gets these too, so the host is left for aiohttp to write.
            headers={name: text for name, text in route.default_headers.items() if name != "host"},
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_send_once],
            proxy=route.proxy,
            timeout=aiohttp.ClientTimeout(total=None, connect=connect, ceil_threshold=math.inf),
        )
        # For the same reason as the connector's finaliser.
        weakref.finalize(self, self._session.detach)

    async def exchange(self, request: Request, headers: dict[str, str]) -> Response:
        # aiohttp's own timeouts would set three timers for each request.
        watchdog, now = self._watchdog, self._watchdog.loop.time
        latest, is_upload = now() + self._deadline, len(request.body) > _SENT_AT_ONCE
        chunks, size, reply = [], 0, None
        block = asyncio.timeout(None)
        try:
            watchdog.watch(block, latest if is_upload else now() + self._timeout)
            async with block, self._send(request, headers) as reply:
                watchdog.watch(block, min(now() + self._timeout, latest))
                while chunk := await reply.content.readany():
                    watchdog.watch(block, min(now() + self._timeout, latest))
                    size += len(chunk)
                    if size > self._max_reply_bytes:
                        reply.close()
                        raise ReplyTooLargeError(self._max_reply_bytes)
                    chunks.append(chunk)
        except TimeoutError:
            if not block.expired():
                raise
            if block.when() == latest:
                raise _ReplyTimeout(f"no whole reply within {self._deadline:g} s") from None
            silence = "no reply began within" if reply is None else "the reply paused for"
            raise _ReplyTimeout(f"{silence} {self._timeout:g} s") from None
        finally:
            watchdog.forget(block)
        return Response(reply.status, reply.headers, b"".join(chunks))

    def _send(
        self, request: Request, headers: dict[str, str]
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body = request.body
        return self._session.request(
            request.method,
            _parse_url(self._route.base + request.target),
            headers=headers,
            data=io.BytesIO(body) if len(body) > _SENT_AT_ONCE else body or None,
            allow_redirects=False,
        )

    def sockets(self) -> list[Any]:
        return [sock for sock in self._sockets if sock.fileno() >= 0]

    async def aclose(self) -> None:
        await self._session.close()
