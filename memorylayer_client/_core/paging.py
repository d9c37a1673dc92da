"""Listings that take more than one request."""

import contextlib
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from datetime import datetime
from typing import Any, Generic, TypeVar

import attrs

from .._errors import PageLimitError
from .api import Api
from .converter import structure
from .ids import digest

T = TypeVar("T")

DEFAULT_MAX_ITEMS = 100_000
# A filtered listing may have many empty pages, but not endlessly many.
_MAX_EMPTY_PAGES = 1000
_MAX_TOKEN_LENGTH = 16_384


@attrs.frozen
class Page(Generic[T]):
    """Part of a listing. It may be empty and still have a `next_token`."""

    items: tuple[T, ...]
    """This page's items, in the listing's order."""
    next_token: str | None
    """What `Pager.page` takes to give the next page, or None after the last."""


class Pager(Generic[T]):
    """A listing, fetched as it is used. Clients make these.

    Iterating gives each item once. It raises `PageLimitError` instead of going past the bound or
    following a token for the second time.
    """

    def __init__(
        self,
        fetch: Callable[[str | None], Awaitable[Page[T]]],
        *,
        key: Callable[[T], Hashable],
        label: str,
        max_items: int | None,
    ) -> None:
        if max_items is not None:
            check_count("max_items", max_items)
        self._fetch = fetch
        self._key = key
        self._label = label
        self._max_items = max_items

    async def page(self, token: str | None = None) -> Page[T]:
        """Return the first page, or the one that an earlier page's `next_token` names."""
        return await self._fetch(token)

    async def collect(self) -> list[T]:
        """Return every item."""
        return [item async for item in self]

    def __aiter__(self) -> AsyncIterator[T]:
        return _PagerIterator(self, self._key, self._label, self._max_items)


class _PagerIterator(AsyncIterator[T]):
    # A class, because trio warns about an async generator that a loop breaks out of.
    def __init__(
        self, pager: Pager[T], key: Callable[[T], Hashable], label: str, max_items: int | None
    ) -> None:
        self._pager = pager
        self._key = key
        self._label = label
        self._max_items = max_items
        self._ready: deque[T] = deque()
        self._keys: set[Hashable] = set()
        self._tokens: set[str | None] = set()
        self._token: str | None = None
        self._empty_pages = 0

    async def __anext__(self) -> T:
        while True:
            while self._ready:
                item = self._ready.popleft()
                if self._key(item) not in self._keys:
                    self._keys.add(self._key(item))
                    self._empty_pages = 0
                    check_bound(self._label, len(self._keys), self._max_items)
                    return item
            if self._tokens and self._token is None:
                raise StopAsyncIteration
            if self._token in self._tokens:
                raise PageLimitError(f"{self._label}: the server repeated a page token")
            if self._empty_pages >= _MAX_EMPTY_PAGES:
                raise PageLimitError(
                    f"{self._label}: {self._empty_pages} pages in a row held nothing new"
                )
            page = await self._pager.page(self._token)
            self._tokens.add(self._token)
            self._token = page.next_token
            self._empty_pages += 1
            self._ready.extend(page.items)


def check_bound(label: str, count: int, max_items: int | None) -> None:
    if max_items is not None and count > max_items:
        raise PageLimitError(f"{label}: there are more than {max_items}; raise max_items")


def check_count(name: str, value: int, most: int | None = None) -> int:
    if type(value) is not int or value < 1 or (most is not None and value > most):
        allowed = "at least 1" if most is None else f"from 1 to {most}"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}")
    return value


class Tokens:
    """Page tokens that name their listing, since a place in another one would skip items."""

    def __init__(self, api: Api, *listing: object) -> None:
        self._listing = digest(api.workspace, api.user_id, *listing)[:12]

    def write(self, cursor: Any) -> str:
        fields = attrs.asdict(cursor) | {"listing": self._listing}
        return json.dumps(fields, default=datetime.isoformat, separators=(",", ":"))

    def read(self, token: str, kind: type[T]) -> T:
        """Return the cursor in a token. Anyone can make one up, so `kind` must bound its fields."""
        if isinstance(token, str) and len(token) <= _MAX_TOKEN_LENGTH:
            with contextlib.suppress(ValueError, RecursionError):
                fields = json.loads(token)
                if isinstance(fields, dict) and fields.pop("listing", None) == self._listing:
                    return structure(fields, kind)
        raise ValueError("the page token did not come from this listing")
