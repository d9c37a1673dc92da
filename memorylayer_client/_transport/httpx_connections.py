"""The two ways to send with httpx: on connections of our own, or on a caller's client."""

import functools
import os
import weakref
from typing import Any, NamedTuple

import anyio
import httpx

from .._errors import ReplyTooLargeError, TransportError
from .endpoint import Endpoint
from .inflating import ACCEPT_ENCODING, inflated
from .pools import KEEP_ALIVE, here
from .protocol import Request, Response

_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE)
# Parsing takes a tenth of a request's time, and turns and polls repeat their URLs.
_parse_url = functools.lru_cache(256)(httpx.URL)


class _Socket(NamedTuple):
    stream: object
    raw: Any


class ConnectionStack:
    """A pool in which each connection is an httpx transport of its own.

    httpx's own pool spends more CPU on each request the longer its queue is, and after a storm of
    asyncio cancellations it can keep every slot taken for good. Here a connection has no queue, and
    is thrown away after any failure. The one used last goes out first, so light traffic needs one.
    """

    def __init__(
        self, endpoint: Endpoint, extensions: dict[str, Any], max_reply_bytes: int
    ) -> None:
        self._endpoint = endpoint
        self._extensions = extensions
        self._max_reply_bytes = max_reply_bytes
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._sockets: dict[httpx.AsyncHTTPTransport, _Socket] = {}

    async def exchange(self, request: Request, headers: dict[str, str]) -> Response:
        built = httpx.Request(
            request.method,
            _parse_url(self._endpoint.base + request.target),
            headers=self._endpoint.default_headers | headers,
            content=request.body,
            extensions=self._extensions,
        )
        connection = self._idle.pop() if self._idle else self._new_connection()
        try:
            reply = await connection.handle_async_request(built)
            # A test library that patches httpx gives no stream.
            stream, known = reply.extensions.get("network_stream"), self._sockets.get(connection)
            if stream and not (known and known.stream is stream):
                self._sockets[connection] = _Socket(stream, stream.get_extra_info("socket"))
            response = await _read(reply, self._max_reply_bytes)
        except BaseException:
            await self._discard(connection)
            raise
        self._idle.append(connection)
        return response

    def _new_connection(self) -> httpx.AsyncHTTPTransport:
        endpoint = self._endpoint
        return httpx.AsyncHTTPTransport(
            verify=endpoint.tls, limits=_ONE_CONNECTION, proxy=endpoint.proxy
        )

    async def _discard(self, connection: httpx.AsyncHTTPTransport) -> None:
        self._sockets.pop(connection, None)
        with anyio.CancelScope(shield=True):
            await connection.aclose()

    def sockets(self) -> list[Any]:
        return [sock for _, sock in self._sockets.values() if sock and sock.fileno() >= 0]

    async def aclose(self) -> None:
        while self._idle:
            await self._discard(self._idle.pop())


_first_used_on: weakref.WeakKeyDictionary[httpx.AsyncClient, object] = weakref.WeakKeyDictionary()


class BorrowedClient:
    """A borrowed httpx client, which is held to the loop and process where it was first used."""

    def __init__(
        self, client: httpx.AsyncClient, base: str, extensions: dict[str, Any], max_reply_bytes: int
    ) -> None:
        self._client = client
        self._base = base
        self._extensions = extensions
        self._max_reply_bytes = max_reply_bytes
        self._given_in = os.getpid()

    async def _is_usable_here(self) -> bool:
        if self._client not in _first_used_on and self._given_in != os.getpid():
            # The caller may have used it before the fork. Only an unused client can be opened.
            try:
                await self._client.__aenter__()
            except RuntimeError:
                return False
        return _first_used_on.setdefault(self._client, here()) == here()

    async def exchange(self, request: Request, headers: dict[str, str]) -> Response:
        if not await self._is_usable_here():
            raise TransportError(
                "the httpx client given as client= was used on another event loop or in another "
                "process, and its connections there could deliver someone else's reply. Leave "
                "client= out, or make a client and a transport for each loop and process",
                maybe_delivered=False,
                permanent=True,
            )
        # In the URL, the query would be replaced by the client's own parameters.
        built = self._client.build_request(
            request.method,
            self._base + request.path,
            params=request.query,
            headers=ACCEPT_ENCODING | headers,
            content=request.body,
            extensions=self._extensions or None,
        )
        reply = await self._client.send(built, stream=True, follow_redirects=False)
        return await _read(reply, self._max_reply_bytes)

    def sockets(self) -> list[Any]:
        return []

    async def aclose(self) -> None:
        """The client is the caller's to close."""


async def _read(reply: httpx.Response, limit: int) -> Response:
    headers = {k.decode("latin-1").lower(): v.decode("latin-1") for k, v in reply.headers.raw}
    # A mock, or a hook on the caller's client, may have read and decoded it already.
    is_decoded = reply.is_stream_consumed
    source: Any = reply.aiter_bytes() if is_decoded else reply.aiter_raw()
    chunks, size = [], 0
    try:
        async for chunk in source:
            size += len(chunk)
            if size > limit:
                raise ReplyTooLargeError(limit)
            chunks.append(chunk)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await source.aclose()
            await reply.aclose()
        raise
    response = Response(reply.status_code, headers, b"".join(chunks))
    return response if is_decoded else inflated(response, limit)
