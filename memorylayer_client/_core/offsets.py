"""Offset paging over a newest-first list that changes while it is read."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

import attrs

from .api import Api
from .paging import DEFAULT_MAX_ITEMS, Page, Pager, Tokens, check_count

T = TypeVar("T")


@attrs.frozen
class _Cursor:
    offset: int = 0
    last_key: str | None = None
    last_time: datetime | None = None
    newest: datetime | None = None  # The top of the list when this pass began.
    since: datetime | None = None  # On a catch-up pass, the top when the pass before it began.


def offset_pager(
    fetch: Callable[[int, int], Awaitable[list[T]]],
    *,
    key: Callable[[T], str],
    time: Callable[[T], datetime],
    tokens: Tokens,
    label: str,
    page_size: int,
    server_limit: int,
    max_items: int | None,
) -> Pager[T]:
    """Return a pager over `fetch(offset, limit)` that misses nothing when items move.

    A deletion shifts the rest up, so each page overlaps the one before and steps back if it finds
    a gap. An update moves an item to the top, so a last pass picks up whatever arrived there.
    """
    check_count("page_size", page_size, server_limit)

    async def fetch_page(token: str | None) -> Page[T]:
        at = _Cursor() if token is None else tokens.read(token, _Cursor)
        size = page_size if at.since is None else server_limit
        limit = min(size + bool(at.offset), server_limit)
        offset = max(at.offset - 1, 0)
        found = await fetch(offset, limit)
        while offset and at.last_time and (not found or time(found[0]) < at.last_time):
            offset = max(offset - limit + 1, 0)
            found = await fetch(offset, limit)
        recent = [item for item in found if at.since is None or time(item) > at.since]
        items = tuple(
            item
            for item in recent
            if at.last_time is None or (time(item) <= at.last_time and key(item) != at.last_key)
        )
        newest = at.newest or (time(found[0]) if found else None)
        if len(recent) >= limit:
            at = attrs.evolve(at, offset=offset + len(found), newest=newest)
            if items:
                at = attrs.evolve(at, last_key=key(items[-1]), last_time=time(items[-1]))
            return Page(items, tokens.write(at))
        return Page(items, tokens.write(_Cursor(since=newest)) if at.offset else None)

    return Pager(fetch_page, key=key, label=label, max_items=max_items)


def json_pager(
    api: Api,
    route: str,
    field: str,
    query: Mapping[str, object],
    page_size: int,
    server_limit: int,
) -> Pager[dict[str, Any]]:
    """Return a pager over a route that lists `field` by creation time, newest first."""

    def created(raw: dict[str, Any]) -> datetime:
        return datetime.fromisoformat(raw["created_at"])

    def parse(reply: Any) -> list[dict[str, Any]]:
        return [raw for raw in reply[field] if raw["id"] and created(raw)]

    async def fetch(offset: int, limit: int) -> list[dict[str, Any]]:
        paged = {**query, "offset": offset, "limit": limit}
        return await api.call(api.request("GET", route, query=paged), parse)

    return offset_pager(
        fetch,
        key=lambda raw: str(raw["id"]),
        time=created,
        tokens=Tokens(api, route),
        label=f"{field} of workspace {api.workspace}",
        page_size=page_size,
        server_limit=server_limit,
        max_items=DEFAULT_MAX_ITEMS,
    )
