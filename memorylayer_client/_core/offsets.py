"""Offset paging over a newest-first list that changes while it is read.

A deletion shifts the rest up, so each read overlaps the page before and steps back if it finds a
gap. An update moves an item to the top, so a last pass picks up whatever arrived there. Items of
one time come in no set order, so a page holds all of them or none.
"""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

import attrs

from .._errors import PageLimitError
from .api import Api
from .paging import DEFAULT_MAX_ITEMS, Page, Pager, Tokens, check_count

T = TypeVar("T")

_MAX_OFFSET = 10_000_000
_FIRST_CATCH_UP = 20
_MAX_READS_A_PAGE = 5000
_READINGS_OF_A_TIE = 200
_STRIDE = 77  # Its multiples fall on every place of a page, well spread.


def with_zone(time: datetime) -> datetime:
    """The server leaves the zone off some of its times, all of which are in UTC."""
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _zoned(time: datetime | None) -> datetime | None:
    return time and with_zone(time)


@attrs.frozen
class _OffsetCursor:
    """How far a listing has come. A pass is one walk down the list from its top."""

    offset: int = attrs.field(
        default=0, validator=[attrs.validators.ge(0), attrs.validators.le(_MAX_OFFSET)]
    )
    # This pass has given everything from this time on.
    before: datetime | None = attrs.field(default=None, converter=_zoned)
    # The top of the list when this pass began.
    newest: datetime | None = attrs.field(default=None, converter=_zoned)
    # On a catch-up pass, the top when the pass before it began.
    since: datetime | None = attrs.field(default=None, converter=_zoned)

    def wants(self, time: datetime) -> bool:
        return (self.before is None or time < self.before) and not self.ends_at(time)

    def ends_at(self, time: datetime) -> bool:
        return self.since is not None and time <= self.since

    def following_pass(self) -> "_OffsetCursor | None":
        """Nothing can have moved past a pass that took a single read."""
        return _OffsetCursor(since=self.newest) if self.offset and self.newest else None


@attrs.define
class _PageReader(Generic[T]):
    """The reads that make one page."""

    fetch: Callable[[int, int], Awaitable[list[T]]]
    key: Callable[[T], Hashable]
    time: Callable[[T], datetime]
    label: str
    server_limit: int
    _reads: int = 0
    _offsets: dict[tuple[Hashable, ...], int] = attrs.Factory(dict)

    async def page(self, at: _OffsetCursor, size: int) -> tuple[list[T], _OffsetCursor | None]:
        # One item more on each side shows where the page begins and ends.
        offset, limit = max(at.offset - 1, 0), min(size + 1 + bool(at.offset), self.server_limit)
        step_back = limit
        while True:
            found = await self._read(offset, limit)
            times = [self.time(item) for item in found]
            if offset and at.before and (not found or times[0] < at.before):
                offset, limit = max(offset - step_back, 0), self.server_limit
                step_back *= 2
                continue
            at = attrs.evolve(at, newest=at.newest or max(times, default=None))
            places = [place for place, time in enumerate(times) if at.wants(time)]
            is_last = len(found) < limit or at.ends_at(times[-1])
            if is_last and len(places) <= size:
                return [found[place] for place in places], at.following_pass()
            ends = [n for n in places if times[n + 1 : n + 2] and times[n + 1] < times[n]]
            if ends:
                end = max((n for n in ends if n < places[0] + size), default=ends[0])
                following = attrs.evolve(at, offset=offset + end + 1, before=times[end])
                return [found[place] for place in places if place <= end], following
            if is_last:
                return [found[place] for place in places], at.following_pass()
            if limit < self.server_limit:
                limit = self.server_limit
            elif not places or places[0] > 1:
                offset += (places[0] if places else len(found)) - 1
            else:
                tied, end = await self._long_tie(offset, times[-1], found)
                return tied, attrs.evolve(at, offset=end, before=times[-1])

    async def _long_tie(self, start: int, time: datetime, first: list[T]) -> tuple[list[T], int]:
        """Return the items of a time that fills more than one read, and the offset after them.

        Each read may sort them anew, so they are read until there are as many as they take places.
        """
        tied = {self.key(item): item for item in first if self.time(item) == time}
        for reading in range(_READINGS_OF_A_TIE):
            # PostgreSQL's order of a tie depends on where a read ends, so each reading ends its
            # reads elsewhere.
            limit = self.server_limit - reading * _STRIDE % self.server_limit
            offset, places = start, 0
            while True:
                found = await self._read(offset, limit)
                here = [item for item in found if self.time(item) == time]
                tied.update((self.key(item), item) for item in here)
                places += len(here)
                offset += sum(self.time(item) >= time for item in found)
                if len(found) < limit or self.time(found[-1]) < time:
                    break
                limit = self.server_limit
            # In a single reading, an item that was deleted could stand in for one that was skipped.
            if reading and len(tied) >= places:
                return list(tied.values()), offset
        raise PageLimitError(
            f"{self.label}: {places} items have the same time, and the server's pages of them "
            f"held only {len(tied)}"
        )

    async def _read(self, offset: int, limit: int) -> list[T]:
        self._reads += 1
        if self._reads > _MAX_READS_A_PAGE:
            raise PageLimitError(f"{self.label}: the server's pages lead nowhere")
        found = await self.fetch(offset, limit)
        if len(found) >= self.server_limit:
            # A few new items can shift a page by as many places, but not by half its length.
            first_at = self._offsets.setdefault(tuple(map(self.key, found)), offset)
            if abs(offset - first_at) > self.server_limit // 2:
                raise PageLimitError(f"{self.label}: the server repeats one page at every offset")
        return found


def offset_pager(
    fetch: Callable[[int, int], Awaitable[list[T]]],
    *,
    key: Callable[[T], Hashable],
    time: Callable[[T], datetime],
    tokens: Tokens,
    label: str,
    page_size: int,
    server_limit: int,
    max_items: int | None,
) -> Pager[T]:
    """Return a pager over `fetch(offset, limit)`, a list sorted by `time`, that misses nothing.

    A page is longer than `page_size` only if all its items have the same time.
    """
    check_count("page_size", page_size, server_limit)

    async def fetch_page(token: str | None) -> Page[T]:
        at = _OffsetCursor() if token is None else tokens.read(token, _OffsetCursor)
        size = page_size if at.since is None else server_limit if at.offset else _FIRST_CATCH_UP
        reader = _PageReader(fetch, key, lambda item: with_zone(time(item)), label, server_limit)
        items, following = await reader.page(at, size)
        return Page(tuple(items), tokens.write(following) if following else None)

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
