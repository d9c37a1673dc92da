"""The transport that tunnels requests through a function."""

from collections.abc import Awaitable, Callable, Mapping

import anyio
import attrs

from .._errors import ReplyTooLargeError, TransportError
from .credentials import ApiKey, Credentials, checked_headers, redacted
from .protocol import DEFAULT_MAX_REPLY_BYTES, Authority, Request, Response


@attrs.frozen(kw_only=True)
class ProxyRequest:
    """A request in an envelope. `path` is encoded and includes the query.

    `authority` is not among the headers: the tunnel carries it in fields of its own.
    """

    target: str
    method: str
    path: str = attrs.field(repr=False)
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)
    timeout: float
    authority: Authority | None


class ProxyTransport:
    """Hands each request to `call`, which delivers it to `target` and returns the reply.

    A call that raises, or outlasts `timeout`, counts as perhaps delivered. One that knows better
    raises `TransportError` itself. The tunnel stays the caller's to close.
    """

    def __init__(
        self,
        call: Callable[[ProxyRequest], Awaitable[Response]],
        *,
        target: str = "memorylayer",
        timeout: float = 30.0,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        # A tunnel that drops a request may never say so.
        if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise ValueError("timeout must be a finite number of seconds above 0")
        self._call = call
        self._target = target
        self._timeout = timeout
        self._credentials = Credentials(api_key, headers)
        self._max_reply_bytes = max_reply_bytes

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`."""
        envelope = ProxyRequest(
            target=self._target,
            method=request.method,
            path=request.target,
            headers=await self._credentials.headers() | checked_headers(request.headers),
            body=request.body,
            timeout=self._timeout,
            authority=request.authority,
        )
        name = f"{request.method} {request.path} through {self._target}"
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.move_on_after(self._timeout) as deadline:
            try:
                response = await self._call(envelope)
            except TransportError:
                raise
            except Exception as error:
                raise TransportError(f"{name}: {type(error).__name__}") from error
        if deadline.cancelled_caught:
            raise TransportError(f"{name}: no reply within {self._timeout:g} s")
        if not isinstance(response, Response):
            kind = type(response).__name__
            raise TransportError(
                f"{name}: the call returned {kind}, not a Response", permanent=True
            )
        if len(response.body) > self._max_reply_bytes:
            raise ReplyTooLargeError(self._max_reply_bytes)
        return redacted(response, envelope.headers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(target={self._target!r})"
