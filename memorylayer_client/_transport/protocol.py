"""What a transport is given and what it returns."""

import functools
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import urlencode

import attrs

DEFAULT_MAX_REPLY_BYTES = 128 * 1024 * 1024
ADVICE_HEADER = "x-memorylayer-client-advice"


def plain_text(value: object) -> str:
    """Like `str`, except that a member of a text enum gives its value, which it is equal to."""
    return str.__str__(value) if isinstance(value, str) else str(value)


@functools.lru_cache(256)
def _encode_cached_query(query: tuple[tuple[str, str], ...]) -> str:
    return urlencode([(name, plain_text(value)) for name, value in query])


def _encode_query(query: tuple[tuple[str, str], ...]) -> str:
    return _encode_cached_query(query) if type(query) is tuple else urlencode(query)


def _printable(_instance: object, field: "attrs.Attribute[str]", value: str) -> None:
    if not isinstance(value, str) or not value or not value.isprintable() or value != value.strip():
        raise ValueError(f"{field.name} must be printable text with no space around it")


@attrs.frozen(kw_only=True)
class Authority:
    """A grant that lets the caller act on behalf of a subject, usually a user.

    Over HTTP it travels in `X-Aether-*` headers, for your proxy to check. Over a `ProxyTransport`
    or Aether it travels in the envelope.

    A grant that is scoped to some workspaces must list each one that the clients use:

    | For | Workspace |
    |---|---|
    | Threads, memories, the catalog and views | The client's workspace |
    | Named memory | `<workspace>.named-memory` |
    | LangGraph's checkpoints, and ADK's `user:` state | `<workspace>.checkpoints` |
    | Recalling distilled memories, and deleting text that was distilled | `<workspace>.deletions` |
    | `ownership="user"` | `_user_chat` |
    | `include_global=True` | `_global` and `_global_user` |

    On the PostgreSQL edition, a scoped grant can create a workspace only if it covers `_default`.
    Otherwise call `Store.ensure_workspace()` beforehand, as a caller who may.
    """

    grant_id: str = attrs.field(repr=False, validator=_printable)
    """The grant, for the proxy or gateway to check. It is kept out of reprs and errors."""
    subject_id: str = attrs.field(validator=_printable)
    """Whom the calls are for. The server takes this as the user id."""
    subject_type: str = attrs.field(default="user", validator=_printable)
    """The kind of subject, such as `user` or `agent`. Owners are told apart by their id alone."""


@attrs.frozen
class Request:
    """One HTTP request to the server."""

    method: str
    """The HTTP method, in capitals."""
    path: str
    """Starts with `/v1`, and is percent-encoded already."""
    query: tuple[tuple[str, str], ...] = attrs.field(default=(), kw_only=True, repr=False)
    """Names and values, not yet encoded."""
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    """The request's own headers. Credentials are the transport's to add."""
    body: bytes = attrs.field(default=b"", kw_only=True, repr=False)
    """JSON, or empty."""
    authority: Authority | None = attrs.field(default=None, kw_only=True)
    """Whom the request is for. A transport that drops it mixes users' data."""
    route: str | None = attrs.field(default=None, kw_only=True)
    """The path's template, such as `/v1/threads/{thread_id}`, for traces and metrics."""
    workspace: str | None = attrs.field(default=None, kw_only=True)
    """The workspace that it is about, for a gateway that grants access by workspace."""

    @property
    def target(self) -> str:
        """The path and the encoded query, as they stand in a request line."""
        return f"{self.path}?{_encode_query(self.query)}" if self.query else self.path


def _lower_names(headers: Mapping[str, str]) -> Mapping[str, str]:
    return {name.lower(): value for name, value in headers.items()}


@attrs.frozen
class Response:
    """The server's reply, whatever its status."""

    status: int
    """The HTTP status."""
    headers: Mapping[str, str] = attrs.field(factory=dict, converter=_lower_names, repr=False)
    """The reply's headers. Their names are put in lower case."""
    body: bytes = attrs.field(default=b"", repr=False)
    """The whole body, decompressed."""


def with_advice(response: Response, advice: str) -> Response:
    """Attach a likely cause that only the transport knows, for the error to mention."""
    return attrs.evolve(response, headers={**response.headers, ADVICE_HEADER: advice})


class Transport(Protocol):
    """Anything that can carry a request to MemoryLayer."""

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`.

        Send the request once: the clients decide what is safe to repeat.
        """
        ...
