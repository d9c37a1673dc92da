"""What a transport is given and what it returns."""

from collections.abc import Mapping
from typing import Protocol
from urllib.parse import urlencode

import attrs

DEFAULT_MAX_REPLY_BYTES = 128 * 1024 * 1024


def _printable(_instance: object, field: "attrs.Attribute[str]", value: str) -> None:
    if not isinstance(value, str) or not value or not value.isprintable() or value != value.strip():
        raise ValueError(f"{field.name} must be printable text with no space around it")


@attrs.frozen(kw_only=True)
class Authority:
    """A grant that lets the caller act on behalf of a subject, usually a user."""

    grant_id: str = attrs.field(repr=False, validator=_printable)
    subject_id: str = attrs.field(validator=_printable)
    subject_type: str = attrs.field(default="user", validator=_printable)


@attrs.frozen
class Request:
    """One HTTP request to the server.

    `path` starts with `/v1` and is percent-encoded already; `query` is not. `route` is the
    path's template, such as `/v1/threads/{thread_id}`, for traces and metrics.
    """

    method: str
    path: str
    query: tuple[tuple[str, str], ...] = attrs.field(default=(), kw_only=True, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    body: bytes = attrs.field(default=b"", kw_only=True, repr=False)
    authority: Authority | None = attrs.field(default=None, kw_only=True)
    route: str | None = attrs.field(default=None, kw_only=True)

    @property
    def target(self) -> str:
        """The path and the encoded query, as they stand in a request line."""
        return f"{self.path}?{urlencode(self.query)}" if self.query else self.path


def _lower_names(headers: Mapping[str, str]) -> Mapping[str, str]:
    return {name.lower(): value for name, value in headers.items()}


@attrs.frozen
class Response:
    """The server's reply, whatever its status. Header names are put in lower case."""

    status: int
    headers: Mapping[str, str] = attrs.field(factory=dict, converter=_lower_names, repr=False)
    body: bytes = attrs.field(default=b"", repr=False)


class Transport(Protocol):
    """Anything that can carry a request to MemoryLayer."""

    async def send(self, request: Request) -> Response:
        """Return the reply, error statuses included, or raise `TransportError`.

        Send the request once: the clients decide what is safe to repeat.
        """
        ...
