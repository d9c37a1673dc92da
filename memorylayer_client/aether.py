"""Reaching MemoryLayer through an Aether gateway. Needs the `[aether]` extra, and asyncio."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import anyio
import sniffio

from ._core.quirks import is_unparsed_body
from ._errors import PayloadTooLargeError, TransportError
from ._extras import needs_extra
from ._transport.credentials import ApiKey
from ._transport.protocol import DEFAULT_MAX_REPLY_BYTES, Request, Response
from ._transport.proxy import ProxyRequest, ProxyTransport

with needs_extra("aether"):
    from scitrera_aether_client.proxy import PROXY_BODY_CHUNK_SIZE, ProxyError, proxy_http_async

__all__ = ["AetherTransport"]

# Every other kind, SIDECAR_UNAVAILABLE and DIAL_FAILED included, can also come after delivery.
_NEVER_RUN = {"ACL_DENIED", "DECODE_FAILED"}
_CONNECT_GRACE = 0.5
# A large body travels in chunks. A busy gateway may drop one, and the server checks no length.
# Without its first chunk a body is not JSON, and without its last it never arrives. Without one
# from the middle it can still be JSON, and would be stored cut short, so a body may have only two.
_MAX_BODY_BYTES = 2 * PROXY_BODY_CHUNK_SIZE


class AetherTransport(ProxyTransport):
    """Sends requests with `proxy_http` on a connected async Aether client, which it borrows.

    By default, `target` reaches any instance of the service, so all instances must share one
    database. Add `::<specifier>` to pick one. The other options are those of `ProxyTransport`.

    A request that is over 512 KiB raises `PayloadTooLargeError`, because the gateway could damage
    it unnoticed. An id with anything but ASCII letters, digits and `-._~:@` raises `ValueError`,
    because it would name something else than it does over HTTP. Neither request is sent.

    A request with no `authority` runs as the client's own address, so the workers `sv::chat::1`
    and `sv::chat::2` are two users. Give workers that share threads a grant for one subject.

    If requests over 256 KiB time out, set `AETHER_PROXY_LOCAL_BYPASS_DISABLED=1` on the gateway,
    so that a request's chunks cannot overtake it.
    """

    def __init__(
        self,
        client: Any,
        *,
        target: str = "sv::memorylayer",
        timeout: float = 30.0,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        super().__init__(
            self._proxy_http,
            target=target,
            timeout=timeout,
            api_key=api_key,
            headers=headers,
            max_reply_bytes=max_reply_bytes,
        )
        self._client = client

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`."""
        # The server's bridge does not undo escapes, so "a b" would be stored as "a%20b".
        if escaped := [unquote(part) for part in request.path.split("/") if "%" in part]:
            raise ValueError(
                f"the id {escaped[0]!r:.80} would name something else over Aether than over HTTP; "
                "use only ASCII letters, digits and -._~:@"
            )
        if len(request.body) > _MAX_BODY_BYTES:
            detail = (
                f"its {len(request.body)} bytes are over the {_MAX_BODY_BYTES} that Aether carries "
                "safely; store a reference to the content, or send it over HTTP"
            )
            raise PayloadTooLargeError(None, detail, request.method, request.path)
        if sniffio.current_async_library() != "asyncio":
            raise TransportError("Aether needs asyncio", maybe_delivered=False, permanent=True)
        # Without a connection the client raises nothing, and waits out the whole timeout. It also
        # says that it has none for a moment after connect() returns.
        with anyio.move_on_after(_CONNECT_GRACE):
            while self._client.is_running and not self._client.is_connected:
                await anyio.sleep(0.01)
        if not (self._client.is_running and self._client.is_connected):
            raise TransportError(
                "the Aether client is not connected",
                maybe_delivered=False,
                permanent=not self._client.is_running,
            )
        return await super().send(request)

    async def _proxy_http(self, request: ProxyRequest) -> Response:
        on_behalf_of: dict[str, Any] = {}
        if authority := request.authority:
            on_behalf_of = {
                "authority_mode": "on_behalf_of",
                "grant_id": authority.grant_id,
                "subject_type": authority.subject_type,
                "subject_id": authority.subject_id,
            }
        try:
            reply = await proxy_http_async(
                self._client,
                request.target,
                request.method,
                request.path,
                request.headers,
                request.body,
                timeout=request.timeout,
                app_workspace=request.workspace,
                **on_behalf_of,
            )
        except ProxyError as error:
            if error.kind_name == "PAYLOAD_TOO_LARGE":
                detail, path = "Aether answered PAYLOAD_TOO_LARGE", request.path.partition("?")[0]
                raise PayloadTooLargeError(None, detail, request.method, path) from None
            # The gateway's own text is left out, since it may quote the grant.
            refused = error.kind_name in _NEVER_RUN
            raise TransportError(
                f"Aether answered {error.kind_name} for {request.target}",
                maybe_delivered=not refused,
                permanent=refused,
            ) from None
        response = Response(reply.status_code, reply.headers, reply.body)
        was_chunked = len(request.body) > PROXY_BODY_CHUNK_SIZE
        if was_chunked and is_unparsed_body(response.status, response.body):
            raise TransportError("Aether lost a part of the request", maybe_delivered=False)
        if _is_incomplete(response):
            raise TransportError("Aether lost a part of the reply")
        return response


def _is_incomplete(response: Response) -> bool:
    # The length also shows a gap inside one string, after which the JSON is still valid.
    if (length := response.headers.get("content-length", "")).isdecimal():
        return len(response.body) < int(length)
    if response.body and "application/json" in response.headers.get("content-type", ""):
        try:
            json.loads(response.body)
        except ValueError:
            return True
    return False
