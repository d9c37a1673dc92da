"""The transport that tunnels requests through a function."""

import functools
from collections.abc import Awaitable, Callable, Mapping

import anyio
import attrs

from .._errors import PayloadTooLargeError, ReplyTooLargeError, TransportError
from .credentials import ApiKey, Credentials, checked_headers
from .protocol import DEFAULT_MAX_REPLY_BYTES, Authority, Request, Response


@attrs.frozen(kw_only=True)
class ProxyRequest:
    """A request in an envelope, for a tunnel to deliver."""

    target: str
    """The name of the service at the other end."""
    method: str
    """The HTTP method, in capitals."""
    path: str = attrs.field(repr=False)
    """The path and the query, encoded."""
    headers: Mapping[str, str] = attrs.field(repr=False)
    """The headers to send, credentials included."""
    body: bytes = attrs.field(repr=False)
    """JSON, or empty."""
    timeout: float
    """The seconds after which the call is cancelled."""
    authority: Authority | None
    """Whom the request is for. It is not among the headers: the tunnel must carry it."""
    workspace: str | None = None
    """The workspace that it is about, for a gateway that grants access by workspace."""


class ProxyTransport:
    """Hands each request to `call`, which delivers it to `target` and returns the reply.

    `call` must carry the request's `authority`, send the request only once, and return error
    statuses with their bodies unchanged. `memorylayer_client.testing.check_transport` tests that.

    A call that raises, or outlasts `timeout`, counts as perhaps delivered. If it knows that nothing
    was sent, it can raise `TransportError("why", maybe_delivered=False)`, which saves a read.

    The tunnel is yours to close, and is no safer on another event loop or after a fork than its
    connection is. `api_key`, `headers` and `max_reply_bytes` are as for `HttpTransport`.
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
        self._credentials = Credentials(api_key, headers, timeout)
        self._max_reply_bytes = max_reply_bytes

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`."""
        exchange = functools.partial(self._exchange, request)
        return await self._credentials.send(checked_headers(request.headers), exchange)

    async def _exchange(self, request: Request, headers: dict[str, str]) -> Response:
        envelope = ProxyRequest(
            target=self._target,
            method=request.method,
            path=request.target,
            headers=headers,
            body=request.body,
            timeout=self._timeout,
            authority=request.authority,
            workspace=request.workspace,
        )
        name = f"{request.method} {request.path} through {self._target}"
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.move_on_after(self._timeout) as deadline:
            try:
                response = await self._call(envelope)
            except (TransportError, PayloadTooLargeError):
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
        return response

    def __repr__(self) -> str:
        return f"{type(self).__name__}(target={self._target!r})"
