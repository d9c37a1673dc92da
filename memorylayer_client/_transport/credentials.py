"""The headers that say who is calling, kept out of every message."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

import anyio
import attrs

from .._errors import TransportError
from .protocol import Response, with_advice

ApiKey: TypeAlias = str | Callable[[], Awaitable[str]] | None
"""A bearer token, an async function that returns the current one, or None."""

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SHORTEST_SECRET = 8
_QUOTED_KEY = r"""Bearer (["']).*\1"""


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with lower-case names, refusing any that HTTP cannot carry.

    The HTTP library would refuse them too, but it quotes the value when it does.
    """
    checked = {}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header name holds a character that HTTP does not allow")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ValueError(f"the {name} header must be printable ASCII text")
        checked[name.lower()] = value.strip()
    return checked


def _bearer(key: str) -> dict[str, str]:
    # A key read from a file often ends in a newline.
    key = key.strip()
    return checked_headers({"authorization": f"Bearer {key}"}) if key else {}


class Credentials:
    """A transport's fixed headers, and an API key that may rotate."""

    def __init__(
        self, api_key: ApiKey, headers: Mapping[str, str] | None, timeout: float | None
    ) -> None:
        self._fixed = checked_headers(headers or {})
        self._fetch_key = api_key if callable(api_key) else None
        self._timeout = timeout
        if isinstance(api_key, str):
            self._fixed |= _bearer(api_key)
        elif api_key is not None and self._fetch_key is None:
            raise ValueError("api_key must be text, or an async function that returns text")

    async def send(
        self, headers: dict[str, str], exchange: Callable[[dict[str, str]], Awaitable[Response]]
    ) -> Response:
        """Return the reply that `exchange` gets with the credentials added to `headers`."""
        sent = await self._headers() | headers
        response = await exchange(sent)
        # A token can expire on its way. A request that got a 401 has not run, so it can go again.
        if response.status == 401 and (renewed := await self._headers() | headers) != sent:
            sent = renewed
            response = await exchange(sent)
        is_refused = response.status in (401, 403)
        if is_refused and re.fullmatch(_QUOTED_KEY, sent.get("authorization", "")):
            response = with_advice(response, "the API key has quotes around it; remove them")
        return _redacted(response, sent)

    async def _headers(self) -> dict[str, str]:
        if self._fetch_key is None:
            return self._fixed
        with anyio.move_on_after(self._timeout) as wait:
            try:
                pending = self._fetch_key()
                key = await pending if isinstance(pending, Awaitable) else None
            except Exception as error:
                message = f"the api_key function raised {type(error).__name__}"
                raise TransportError(message, maybe_delivered=False) from error
        if wait.cancelled_caught:
            message = f"the api_key function gave no key within {self._timeout:g} s"
            raise TransportError(message, maybe_delivered=False)
        if not isinstance(key, str) or not key.strip():
            raise ValueError(
                "the api_key function must be async, and return text that is not empty"
            )
        return self._fixed | _bearer(key)


def _redacted(response: Response, sent: Mapping[str, str]) -> Response:
    """Blank out credentials that an error page echoes, since errors quote such pages."""
    if response.status < 300 and response.body.startswith(b"{"):
        return response
    body = response.body
    for name, value in sent.items():
        secret = value.rpartition(" ")[2]
        if len(secret) >= _SHORTEST_SECRET and re.search("authoriz|key|token|secret|grant", name):
            body = body.replace(secret.encode(), b"***")
    return attrs.evolve(response, body=body)
