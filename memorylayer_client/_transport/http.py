"""The transport that speaks HTTP itself."""

import base64
import functools
import os
import ssl
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Self

import anyio
import httpx

from .._errors import ReplyTooLargeError, TransportError
from .credentials import ApiKey, Credentials, checked_headers, redacted
from .lanes import Lanes
from .protocol import DEFAULT_MAX_REPLY_BYTES, Authority, Request, Response

_DEFAULT_TIMEOUT = 30.0
# By name, because a caller's client may come from a fork of httpx with its own classes.
_BEFORE_SENDING = {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"}


class HttpTransport:
    """Reaches the server at `base_url`, which may have a path prefix.

    Make one per process and close it. Requests past `max_connections` wait their turn. Redirects
    are never followed, so credentials go to `base_url` only.

    `timeout` is 30 s for each phase of a request unless given; None lifts it.
    A `client` of your own brings its own TLS settings, proxies and timeout, and is left open.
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
        if max_connections < 1 or max_reply_bytes < 1:
            raise ValueError("max_connections and max_reply_bytes must be at least 1")
        url = _parse(base_url)
        self._base = str(url.copy_with(userinfo=b"")).rstrip("/")
        self._credentials = Credentials(api_key, _basic_auth(url) | dict(headers or {}))
        self._default_headers = {
            "host": url.netloc.decode(),
            "user-agent": "memorylayer-async-client",
            "accept-encoding": "gzip",
        }
        if timeout is ... and client is None:
            timeout = _DEFAULT_TIMEOUT
        self._extensions = {} if timeout is ... else {"timeout": httpx.Timeout(timeout).as_dict()}
        self._max_reply_bytes = max_reply_bytes
        self._slots = anyio.Semaphore(max_connections, fast_acquire=True)
        self._via = client or Lanes(url, verify=verify, trust_env=trust_env)
        # A conversation asks for the same few URLs again and again.
        self._parse_url = functools.lru_cache(256)(httpx.URL)
        self._closed = False

    @classmethod
    def from_env(cls, **options: Any) -> Self:
        """Return a transport for `MEMORYLAYER_URL` and, if set, `MEMORYLAYER_API_KEY`."""
        url = os.environ.get("MEMORYLAYER_URL")
        if not url:
            raise ValueError("set MEMORYLAYER_URL to the server's address")
        return cls(url, **{"api_key": os.environ.get("MEMORYLAYER_API_KEY"), **options})

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`."""
        async with self._slots:
            if self._closed:
                raise TransportError(f"{self!r} is closed", maybe_delivered=False, permanent=True)
            headers = await self._credentials.headers() | checked_headers(request.headers)
            if request.authority is not None:
                headers |= _on_behalf_of(request.authority)
            try:
                return redacted(await self._exchange(request, headers), headers)
            except TransportError:
                raise
            except Exception as error:
                raise self._failure(request, error) from error

    async def _exchange(self, request: Request, headers: dict[str, str]) -> Response:
        method, url, extensions = request.method, self._base + request.path, self._extensions
        if not isinstance(self._via, Lanes):
            # In the URL, the query would be replaced by the client's own parameters.
            built = self._via.build_request(
                method,
                url,
                params=request.query,
                headers=headers,
                content=request.body,
                extensions=extensions or None,
            )
            return await self._read(
                await self._via.send(built, stream=True, follow_redirects=False)
            )
        # Given a stream, httpx skips its own preparation of the headers.
        headers = self._default_headers | headers
        if request.body or method != "GET":
            headers["content-length"] = str(len(request.body))
        built = httpx.Request(
            method,
            self._parse_url(self._base + request.target),
            headers=[(name.encode(), value.encode()) for name, value in headers.items()],
            stream=httpx.ByteStream(request.body),
            extensions=extensions,
        )
        lane, response = self._via.take(), None
        try:
            response = await self._read(await lane.handle_async_request(built))
        finally:
            await self._via.release(lane, reusable=response is not None)
        return response

    async def _read(self, reply: httpx.Response) -> Response:
        headers = {k.decode("latin-1").lower(): v.decode("latin-1") for k, v in reply.headers.raw}
        # httpx's decoding layers cost as much as the read, and the server never compresses.
        is_plain = "content-encoding" not in headers and not reply.is_stream_consumed
        source: Any = reply.stream if is_plain else reply.aiter_bytes()
        chunks, size = [], 0
        try:
            async for chunk in source:
                size += len(chunk)
                if size > self._max_reply_bytes:
                    raise ReplyTooLargeError(self._max_reply_bytes)
                chunks.append(chunk)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await source.aclose()
                await reply.aclose()
            raise
        await reply.aclose()
        return Response(reply.status_code, headers, b"".join(chunks))

    def _failure(self, request: Request, error: Exception) -> TransportError:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        # Other errors may quote a header or come from the caller's own auth flow.
        reason = str(error) if kinds & {"NetworkError", "RemoteProtocolError"} else ""
        return TransportError(
            f"{request.method} {self._base}{request.path}: {type(error).__name__} {reason}".strip(),
            maybe_delivered=not kinds & _BEFORE_SENDING,
            permanent="RequestError" not in kinds or "CERTIFICATE_VERIFY_FAILED" in reason,
        )

    async def aclose(self) -> None:
        """Close this transport's connections. Requests in flight finish first."""
        self._closed = True
        if isinstance(self._via, Lanes):
            await self._via.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"HttpTransport({self._base!r})"


def _parse(base_url: str) -> httpx.URL:
    # The URL may hold a password, so no message repeats it.
    advice = "base_url must look like http://host:port or https://host/prefix, with no query"
    try:
        url = httpx.URL(str(base_url).strip())
    except httpx.InvalidURL:
        raise ValueError(advice) from None
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ValueError(advice)
    return url


def _basic_auth(url: httpx.URL) -> dict[str, str]:
    if not url.userinfo:
        return {}
    token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"authorization": f"Basic {token}"}


def _on_behalf_of(authority: Authority) -> dict[str, str]:
    return checked_headers(
        {
            "X-Aether-Authority-Mode": "on_behalf_of",
            "X-Aether-Grant-ID": authority.grant_id,
            "X-Aether-Subject-Type": authority.subject_type,
            "X-Aether-Subject-ID": authority.subject_id,
        }
    )
