"""Keeping a listing of a thread's end true, with the smallest reads that can prove it.

A delete changes nothing but the number of rows. So a poll skips as many rows as are known, less
one, and expects to find that one, the anchor. If it does and the count has not fallen, all before
the anchor is as it was. Otherwise the likely places are read, and only then the whole listing.
"""

import json
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

import attrs

from .._messages.message import ChatMessage
from .._transcript.reading import SPARE_ROWS, read_window
from .._transcript.rows.ordering import by_index
from .._transcript.rows.row import Row
from .._transcript.table import MAX_PAGE, Listing, Table

# How far below the count an overlapping append can land: more than a batch in flight.
OVERLAP_INDEXES = 128

_LIGHT_BYTES = 8_000
_FAILING_ROW_BYTES = 100_000  # The worth of the ten requests that it takes to get past one.
_MAX_SINGLE_READS = 4
_NO_THREAD = Listing([], 0, exists=False)


def canonical(message: ChatMessage) -> bytes:
    """Return bytes that are equal for equal messages. Unlike `to_dict`, it refuses none."""

    def fields(model: attrs.AttrsInstance) -> object:
        return type(model).__name__, attrs.asdict(model, recurse=False)

    return json.dumps(message, sort_keys=True, default=fields).encode()


def _size(row: Row) -> int:
    return len(canonical(row.message)) if row.message else 0 if row.id else _FAILING_ROW_BYTES


def _keys(rows: list[Row]) -> list[object]:
    # A row that the server cannot return has only a guess for its time.
    return [row.id and row.key for row in rows]


def _settled(known: Listing) -> int:
    """Return how many rows are below the count. The others' appends may not have ended."""
    return bisect_left(known.rows, known.count, key=by_index)


async def first_read(table: Table, window: int | None) -> Listing:
    found, _ = await read_window(table, window)
    if found.floor or (found.rows and (found.rows[0].index == 0 or window is None)):
        return found
    # Beside a rollback, a page can end early and a thread can seem to be missing.
    again, _ = await read_window(table, window)
    return max(found, again, key=lambda listing: len(listing.rows))


async def read_between(table: Table, floor: int, ceiling: int) -> Listing:
    found = Listing([], 0, floor, floor)
    while found.ceiling is not None and found.ceiling < ceiling:
        limit = min(ceiling - found.ceiling + 1, MAX_PAGE)
        found = found.overlaid(await table.span(found.ceiling, limit))
    return Listing([row for row in found.rows if row.index < ceiling], 0, floor, ceiling)


class Glance(NamedTuple):
    """A way to poll without fetching a large anchor: count back from the end to a small row.

    `position` is that row's, or None if all are large. The rows before it go unchecked.
    """

    position: int | None
    bytes_saved: int

    @classmethod
    def of(cls, known: Listing) -> "Glance | None":
        sizes = accumulate(map(_size, known.rows[max(_settled(known) - 1, 0) :]))
        if (cost := max(sizes, default=0)) <= _LIGHT_BYTES:
            return None
        small = (n for n, row in enumerate(known.rows) if _size(row) <= _LIGHT_BYTES)
        return cls(next(small, None), cost)

    async def sees_no_change(self, table: Table, known: Listing) -> bool:
        at = -1 if self.position is None else self.position
        page = await table.page(1, floor=known.floor, offset=len(known.rows) - 1 - at, order="desc")
        expected = [] if self.position is None else [known.rows[at]]
        return page is not None and (_keys(page[0]), page[1]) == (_keys(expected), known.count)


async def catch_up(table: Table, known: Listing) -> Listing:
    """Return the listing as it is now: `known` itself if nothing has changed."""
    if found := await _read_on(table, known):
        return found
    found = known
    for _ in range(3):  # Each time, the next update may have come.
        start = min([found.count, *(row.index for row in found.rows[: _settled(found)][-1:])])
        end = await table.since(max(start, found.floor))
        if not end.exists:
            return end
        if _shows_overlap(found, end):
            return await _read_again(table, known, _floor_after_overlap(known, end.count))
        count, found = found.count, found.overlaid(end)
        dead = {row.index for row, _ in found.transcript().dead if row.index < start}
        for index in sorted(dead)[-_MAX_SINGLE_READS:]:
            found = found.overlaid(await table.span(index, 2))
        if proven := await _read_on(table, _provable(known, found, end)):
            return await _with_an_anchor(table, known, proven)
        if found.count == count:
            break
    return await _read_again(table, known, known.floor)


async def _read_on(table: Table, known: Listing) -> Listing | None:
    """Return the listing with what follows its anchor, or None if something before that changed."""
    settled = _settled(known)
    anchor = known.rows[max(settled - 1, 0) : settled]
    page = await table.page(MAX_PAGE, floor=known.floor, offset=settled - len(anchor))
    if page is None:
        return _NO_THREAD if known.exists else known
    rows, count = page
    new = rows[len(anchor) :]
    if (
        _keys(rows[: len(anchor)]) != _keys(anchor)
        or count < known.count
        or any(row.index < known.count for row in new)
    ):
        return None
    if known.exists and count == known.count and _keys(new) == _keys(known.rows[settled:]):
        return known
    found = Listing(known.rows[:settled] + new, count, known.floor)
    return found if len(rows) < MAX_PAGE else found.overlaid(await table.since(rows[-1].index))


def _provable(known: Listing, found: Listing, end: Listing) -> Listing:
    """Return `found`, less its new rows unless they show that the thread was not made anew.

    A new row as the anchor would prove only how many rows there are before it, and not which.
    """
    places, keys = {row.place for row in known.rows}, {row.key for row in known.rows}
    if any(row.place in places for row in end.rows):
        return found
    return Listing([row for row in found.rows if row.key in keys], known.count, known.floor)


def _shows_overlap(known: Listing, end: Listing) -> bool:
    keys = set(_keys(known.rows))
    below_the_count = _keys([row for row in end.rows if row.index < known.count])
    return end.count < known.count or not keys.issuperset(below_the_count)


def _floor_after_overlap(known: Listing, count: int) -> int:
    # A count that has fallen out of sight may have climbed back by any amount since.
    lowest = min(known.count, count) if count >= known.floor else 0
    return max(min(known.floor, lowest - OVERLAP_INDEXES), 0)


async def _read_again(table: Table, known: Listing, floor: int) -> Listing:
    return await _with_an_anchor(table, known, await table.since(floor))


async def _with_an_anchor(table: Table, known: Listing, found: Listing) -> Listing:
    """If every known row is gone, look further down: the thread may have been made anew."""
    if not found.floor or not set(_keys(known.rows)).isdisjoint(_keys(found.rows)):
        return found
    older = await table.before(found.floor, len(found.rows), SPARE_ROWS)
    if any(row.time > known.rows[-1].time for row in older.rows if known.rows):
        return await table.since(0)
    return found.overlaid(older)
