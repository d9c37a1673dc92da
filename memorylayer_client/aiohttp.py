"""A transport that takes less CPU than `HttpTransport`. Needs the `[aiohttp]` extra."""

import asyncio
import contextlib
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
from ._transport.endpoint import Endpoint
from ._transport.inflating import inflated
from ._transport.pools import KEEP_ALIVE, Connections
from ._transport.protocol import DEFAULT_MAX_REPLY_BYTES, Request, Response

with needs_extra("aiohttp"):
    import aiohttp
    from yarl import URL

__all__ = ["AiohttpTransport"]

# aiohttp warns of a large body unless it is given as a stream.
_SENT_AT_ONCE = 64 * 1024


class AiohttpTransport(DirectTransport):
    """Reaches the server at `base_url` with aiohttp, on asyncio only.

    It has the same options and errors as `HttpTransport`, and is as safe across loops, threads and
    forks. It takes no client of your own and no SOCKS proxy. `timeout` limits connecting, and each
    silence after the request has been sent. The whole request may take four times as long.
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
        endpoint = Endpoint(base_url, verify=verify, trust_env=trust_env)
        if endpoint.proxy and not endpoint.proxy.lower().startswith(("http://", "https://")):
            raise ValueError(f"aiohttp cannot use the kind of proxy in {endpoint.proxy_setting}")
        super().__init__(
            endpoint,
            api_key=api_key,
            headers=headers,
            timeout=timeout,
            max_connections=max_connections,
            max_reply_bytes=max_reply_bytes,
        )
        self._timeout = timeout

    def _connect(self) -> Connections:
        if sniffio.current_async_library() != "asyncio":
            message = "aiohttp needs asyncio; use HttpTransport"
            raise TransportError(message, maybe_delivered=False, permanent=True)
        return _AiohttpConnections(self._endpoint, self._timeout, self._max_reply_bytes)

    def _classify(self, error: Exception) -> Failure:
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

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **options)
        loop = asyncio.get_running_loop()
        transport, protocol = connection.transport, connection.protocol

        def abort_if_closing() -> None:
            # A plain close keeps the socket for as long as a stalled server leaves bytes unread.
            if transport and transport.is_closing():
                if protocol is not None and protocol.writing_paused:
                    protocol.resume_writing()  # Or aiohttp 3.12 logs an error for the upload.
                transport.abort()

        def on_release() -> None:
            loop.call_soon(abort_if_closing)

        connection.add_callback(on_release)
        return connection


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


class _AiohttpConnections:
    def __init__(self, endpoint: Endpoint, timeout: float | None, max_reply_bytes: int) -> None:
        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            opened.add(sock := socket.socket(*address[:3]))
            return sock

        opened = self._sockets = weakref.WeakSet[socket.socket]()
        # On plain HTTP, only a proxy can need TLS, and it gets the default settings.
        tls = endpoint.tls if endpoint.base.startswith("https") else True
        self._endpoint = endpoint
        self._timeout = timeout
        self._max_reply_bytes = max_reply_bytes
        self._session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0, keepalive_timeout=KEEP_ALIVE, ssl=tls, socket_factory=open_socket
            ),
            # A proxy gets these too, so the host is left for aiohttp to write.
            headers={
                name: text for name, text in endpoint.default_headers.items() if name != "host"
            },
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            middlewares=[_send_once],
            proxy=endpoint.proxy,
            timeout=aiohttp.ClientTimeout(
                total=None, connect=timeout, sock_read=timeout, ceil_threshold=math.inf
            ),
        )
        # For the same reason as the connector's finaliser.
        weakref.finalize(self, self._session.detach)

    async def exchange(self, request: Request, headers: dict[str, str]) -> Response:
        chunks, size, reply = [], 0, None
        try:
            async with self._send(request, headers) as reply:
                while chunk := await reply.content.readany():
                    size += len(chunk)
                    if size > self._max_reply_bytes:
                        reply.close()
                        raise ReplyTooLargeError(self._max_reply_bytes)
                    chunks.append(chunk)
        except aiohttp.SocketTimeoutError:
            silence = "no reply began within" if reply is None else "the reply paused for"
            raise _ReplyTimeout(f"{silence} {self._timeout:g} s") from None
        response = Response(reply.status, reply.headers, b"".join(chunks))
        return inflated(response, self._max_reply_bytes)

    def _send(
        self, request: Request, headers: dict[str, str]
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body = request.body
        return self._session.request(
            request.method,
            URL(self._endpoint.base + request.target, encoded=True),
            headers=headers,
            data=io.BytesIO(body) if len(body) > _SENT_AT_ONCE else body or None,
            allow_redirects=False,
        )

    def sockets(self) -> list[Any]:
        return [sock for sock in self._sockets if sock.fileno() >= 0]

    async def aclose(self) -> None:
        await self._session.close()
