"""A whole thread a page at a time, from either end. A token is enough to go on in any process."""

from bisect import bisect_left
from datetime import datetime
from functools import partial

import attrs

from .._core.paging import Page, Pager, Tokens, check_count
from .._messages.message import ChatMessage
from .reading import OVERLAP_ROWS, SPARE_ROWS, messages_of, read_back, shortfall
from .rows.marks import UNMARKED
from .rows.ordering import Transcript, by_index, is_regular, resolve
from .rows.row import Row, RowKey
from .table import MAX_PAGE, Listing, Table

_LOOKAHEAD = 50
_Place = tuple[datetime, int, float]


def message_pager(
    table: Table, *, newest_first: bool, page_size: int, max_items: int | None, skip: bool
) -> Pager[ChatMessage]:
    check_count("page_size", page_size, MAX_PAGE)
    tokens = Tokens(table.api, "messages", table.thread_id, newest_first)
    reader = (_Backward if newest_first else _Forward)(table, page_size, tokens)

    async def fetch(token: str | None) -> Page[ChatMessage]:
        rows, next_token = await reader.page(token)
        return Page(tuple(await messages_of(table, rows, skip_unreadable=skip)), next_token)

    label = f"messages of thread {table.thread_id!r}"
    return Pager(fetch, key=lambda message: message.id, label=label, max_items=max_items)


def _keeping_ties(rows: list[Row], size: int) -> int:
    """Racing repairs can give two messages one place, and a token could not tell those apart."""
    while 0 < size < len(rows) and rows[size].place == rows[size - 1].place:
        size += 1
    return size


@attrs.frozen
class _After:
    """Reading resumes at index `floor`, less the places up to `high` that sort up to `last`."""

    floor: int = 0
    high: int = -1
    last: tuple[datetime, int] | None = None
    tie: float = 0.0

    def is_ahead(self, row: Row) -> bool:
        if row.position > self.high or self.last is None:
            return True
        return row.position >= self.floor and row.place > (*self.last, self.tie)


@attrs.define
class _Ahead:
    """The marked rows that a walk has met or looked ahead for, and how far it has looked."""

    marked: dict[RowKey, Row] = attrs.Factory(dict)
    scanned: int = 0
    first_count: int | None = None


@attrs.define
class _Forward:
    """Oldest first. An update stands later than its place, so a hole in the indexes means looking
    ahead to the end. Otherwise a look at the last rows finds the changes that are not tidied yet.
    """

    table: Table
    size: int
    tokens: Tokens
    _last_walk: tuple[str | None, _Ahead] | None = None

    async def page(self, token: str | None) -> tuple[list[Row], str | None]:
        at = _After() if token is None else self.tokens.read(token, _After)
        resumed = self._last_walk if token else None
        ahead = resumed[1] if resumed and resumed[0] == token else _Ahead()
        limit = min(self.size + _LOOKAHEAD, MAX_PAGE)
        found = await self.table.span(at.floor, limit)
        while True:
            unforeseen = await self._look_ahead(found, ahead)
            rows = {row.key: row for row in [*ahead.marked.values(), *found.rows]}
            live = resolve(sorted(rows.values(), key=by_index), found.count).rows
            waiting = [row for row in live if at.is_ahead(row)]
            settled = _settled(found, waiting)
            if settled or found.ceiling is None:
                break
            found = found.overlaid(await self.table.span(found.ceiling, limit))
        # An update of a row that shared its index leaves no hole. It comes late, but it comes.
        late = [row for row in live if row.key in unforeseen and not at.is_ahead(row)]
        size = _keeping_ties(waiting, min(settled, self.size))
        taken, left = waiting[:size], waiting[size:]
        if not left and found.ceiling is None:
            return late + taken, None
        floors = [row.position for row in left]
        high = max(at.high, *(row.position for row in taken))
        time, position, tie = taken[-1].place
        floor = min(floors if found.ceiling is None else [*floors, found.ceiling])
        token = self.tokens.write(_After(floor, high, (time, position), tie))
        self._last_walk = token, ahead
        return late + taken, token

    async def _look_ahead(self, found: Listing, ahead: _Ahead) -> set[RowKey]:
        """Collect marked rows. Return those of this page that an earlier one should have seen."""
        began = ahead.first_count or 0
        unforeseen = {r.key for r in found.rows if r.index < began and r.key not in ahead.marked}
        floor, scans = found.ceiling, False
        if floor is not None:
            if [row.index for row in found.rows] != list(range(found.floor, floor)):
                floor = max(floor, ahead.scanned)
                scans = True
            elif ahead.first_count is None:
                floor = max(floor, found.count - _LOOKAHEAD)
            else:
                floor = None
        ahead.first_count = ahead.first_count or found.count
        marked = [row for row in found.rows if row.mark is not UNMARKED]
        while floor is not None:
            later = await self.table.span(floor)
            marked += [row for row in later.rows if row.mark is not UNMARKED]
            floor = later.ceiling
            if scans and later.rows:
                ahead.scanned = later.rows[-1].index + 1
        ahead.marked.update((row.key, row) for row in marked)
        return unforeseen & ahead.marked.keys()


def _settled(found: Listing, waiting: list[Row]) -> int:
    """Return how many of the waiting rows no unread row can precede.

    An index is first used no earlier than the one below it, so nothing unread is older than the
    oldest of the last rows read.
    """
    if found.ceiling is None:
        return len(waiting)
    last = found.rows[-_LOOKAHEAD + 1 :]
    if is_regular(last, found.count):
        horizon = last[0].index
        return next((n for n, r in enumerate(waiting) if r.position >= horizon), len(waiting))
    oldest = min((row.time, row.index) for row in last)
    return next((n for n, row in enumerate(waiting) if row.place >= oldest), len(waiting))


@attrs.frozen
class _Before:
    """Reading resumes below index `ceiling`, less the places from `low` that sort from `first`.

    `depth` rows stood above it when the count was `count`. `marked` has the index of each of them
    that changes an older message, with the highest place that it still has to change.
    """

    ceiling: int
    depth: int
    count: int
    low: int
    first: _Place
    marked: tuple[tuple[int, int], ...]

    def is_ahead(self, row: Row) -> bool:
        return row.position < self.low or (row.position < self.ceiling and row.place < self.first)


@attrs.frozen
class _Backward:
    """Newest first. An update is met before its place, so the token remembers where it is."""

    table: Table
    size: int
    tokens: Tokens

    async def page(self, token: str | None) -> tuple[list[Row], str | None]:
        at = None if token is None else self.tokens.read(token, _Before)
        first = self.size + min(self.size, SPARE_ROWS)
        found = await self.table.before(at.ceiling if at else None, at.depth if at else 0, first)
        notes = set(at.marked if at else ())
        above: list[Row] = []
        count = at.count if at else found.count
        while True:
            found, _ = await read_back(self.table, 0, partial(self._need, at), found)
            if found.count != count:
                above += (await self.table.since(min(count, found.count))).rows
                count = found.count
            for index in sorted({index for index, position in notes if position >= found.floor}):
                above += (await self.table.span(index, 2)).rows
            notes = {note for note in notes if note[1] < found.floor}
            rows = {row.key: row for row in [*above, *found.rows]}
            live = resolve(sorted(rows.values(), key=by_index), count).rows
            waiting = [r for r in live if r.position >= found.floor]
            waiting = [row for row in waiting if at is None or at.is_ahead(row)]
            if waiting or not found.floor:
                break
            found = found.overlaid(await self.table.before(found.floor, found.depth, first))
        size = _keeping_ties(waiting[::-1], self.size)
        left, taken = waiting[:-size], waiting[-size:]
        if not left and not found.floor:
            return taken[::-1], None
        ceiling = max([found.floor, *(row.position + 1 for row in left)])
        for row in rows.values():
            reached = [row.position, *(place for _, place in row.mark.retires.values())]
            if row.index >= ceiling and min(reached) < ceiling:
                notes.add((row.index, max(place for place in reached if place < ceiling)))
        depth = found.depth - bisect_left(found.rows, ceiling, key=by_index)
        low = min([row.position for row in taken] + ([at.low] if at else []))
        after = _Before(ceiling, depth, count, low, taken[0].place, tuple(sorted(notes)))
        return taken[::-1], self.tokens.write(after)

    def _need(self, at: _Before | None, found: Listing, transcript: Transcript) -> int:
        rows = [row for row in transcript.rows if row.position >= found.floor]
        rows = [row for row in rows if at is None or at.is_ahead(row)]
        if len(rows) < self.size:
            return self.size - len(rows) + min(self.size, SPARE_ROWS)
        more = shortfall(found, rows[-self.size :])
        if is_regular(found.rows, found.count):
            # A row that an overlap hid further down still comes, on a later page.
            margin = max(self.size, 0 if at else OVERLAP_ROWS // 8)
            return min(more, self.size + margin - len(found.rows))
        return more
