"""One page of a thread's rows, as the server listed them at one moment.

Both editions honour `offset`, `limit` and `order`. SQLite sorts by index, and PostgreSQL by time.
Rows that tie, as those of a batch do on PostgreSQL, can come in another order in each reply.
"""

import marshal
from collections import Counter
from datetime import datetime
from typing import Any

import attrs

from ..._core.api import Api
from ..._core.quirks import is_failed_page, is_missing_thread
from ..._core.retry import is_transient
from ..._errors import APIError, ReplyTooLargeError, ServerError, TransportError
from ..._threads.records import check_thread_id
from ..._transport.protocol import Request
from ..rows.codec import decode_row
from ..rows.marks import EPOCH
from ..rows.row import Row, RowKey

MAX_PAGE = 1000
PAST_THE_END = 2**31 - 1
MESSAGES_ROUTE = "/v1/threads/{thread_id}/messages"

_MAX_FRUITLESS_PASSES = 12
_MIRRORED_PASSES = 4
# A single row fails this often, with the server otherwise well, before it is blamed.
_FAILURES_TO_BLAME_A_ROW = 5
# A row that the server cannot return costs as much as the ten requests that it takes to pass it.
_FAILING_ROW_BYTES = 100_000
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly, however many are taken.

_Places = list[Row | None]  # None stands for a row that the server fails to return.


@attrs.frozen
class Listed:
    """One page of rows, with the index that the server will give out next."""

    rows: list[Row]
    next_index: int
    exists: bool = True


@attrs.define
class _Pass:
    """Places that were read in pieces, with each piece's next index and the seams between."""

    places: _Places = attrs.Factory(list)
    next_indexes: set[int] = attrs.Factory(set)
    seams: list[int] = attrs.Factory(list)

    def add(self, piece: "_Pass") -> None:
        start = len(self.places)
        self.seams += [start + seam for seam in (0, *piece.seams) if start + seam]
        self.places += piece.places
        self.next_indexes |= piece.next_indexes


def parse_rows(raw_rows: Any) -> list[Row]:
    if type(raw_rows) is not list:
        raise ValueError("its messages are not a list")
    # Each raw row is freed as its message is made, which keeps the garbage collector from starting.
    for number, raw in enumerate(raw_rows):
        size = len(marshal.dumps(raw))  # The quickest measure of a JSON value.
        row = raw_rows[number] = decode_row(raw)
        row.size = size
    return raw_rows


def _parse_page(reply: Any) -> tuple[list[Row], int]:
    return parse_rows(reply["messages"]), int(reply["total_count"])


def _is_bad_page(error: BaseException) -> bool:
    return isinstance(error, ReplyTooLargeError) or is_failed_page(error)


def _is_worth_repeating(error: BaseException) -> bool:
    return is_transient(error) and not _is_bad_page(error)


class Listing:
    """A thread's rows, counted from its end or from its start."""

    def __init__(self, api: Api, thread_id: str, *, newest_first: bool) -> None:
        self._api, self._thread_id = api, check_thread_id(thread_id)
        self._order = "desc" if newest_first else "asc"

    async def page(self, offset: int, limit: int) -> Listed:
        """Return `limit` rows, however many requests that takes, or fewer at the other end."""
        try:
            if limit <= MAX_PAGE and (page := await self._try(offset, limit)):
                return Listed(*page)
            return await self._assembled(offset, limit)
        except APIError as error:
            if is_missing_thread(error):
                return Listed([], 0, exists=False)
            raise

    async def first_from(self, index: int) -> Row | None:
        """Return the first row with that index or a higher one, or else the thread's first.

        Only SQLite honours `after_index`.
        """
        try:
            page = await self._try(0, 1, after_index=index - 1 if index > 0 else None)
        except APIError as error:
            if is_missing_thread(error):
                return None
            raise
        return page[0][0] if page and page[0] else None

    async def _try(
        self, offset: int, limit: int, after_index: int | None = None
    ) -> tuple[list[Row], int] | None:
        """Return None for a page that is too large, or has a row that makes the server fail."""
        try:
            return await self._api.call(
                self._request(offset, limit, after_index), _parse_page, _is_worth_repeating
            )
        except (ServerError, ReplyTooLargeError) as error:
            if not _is_bad_page(error) or (limit == 1 and isinstance(error, ReplyTooLargeError)):
                raise
            return None

    def _request(self, offset: int, limit: int, after_index: int | None = None) -> Request:
        query = {"order": self._order, "offset": offset, "limit": limit, "after_index": after_index}
        return self._api.request("GET", MESSAGES_ROUTE, self._thread_id, query=query)

    async def _assembled(self, offset: int, limit: int) -> Listed:
        """Read a page in pieces, until as many distinct rows were seen as places were covered.

        A write between two pieces, or a batch that lies in both, makes them skip and repeat rows.
        Unless indexes and seams show that none is missing, two passes must agree on each time.
        """
        seen: dict[RowKey, Row] = {}
        layout: object = None
        passes = fruitless = 0
        while fruitless < _MAX_FRUITLESS_PASSES:
            read = await self._pass(offset, limit, passes)
            places, next_indexes = read.places, read.next_indexes
            if (
                len(next_indexes) == 1
                and _is_gapless(places)
                and await self._seams_hold(offset, read)
            ):
                return Listed(self._with_stand_ins(places), min(next_indexes))
            previous, layout = layout, (next_indexes, [row and row.time for row in places])
            is_steady, known = len(next_indexes) == 1 and layout == previous, len(seen)
            seen = (seen if is_steady else {}) | {row.key: row for row in places if row}
            if is_steady and (filled := _without_repeats(places, seen)) is not None:
                return Listed(self._with_stand_ins(filled), min(next_indexes))
            if is_steady and fruitless < _MIRRORED_PASSES:
                seen |= {
                    row.key: row for row in await self._mirrored(offset, len(places), passes) if row
                }
            passes, fruitless = passes + 1, 0 if is_steady and len(seen) > known else fruitless + 1
        raise TransportError(
            f"thread {self._thread_id!r} keeps changing under this read, or its pages repeat"
        )

    async def _seams_hold(self, offset: int, read: _Pass) -> bool:
        """Whether no delete made a piece skip a row. Its index leaves no gap if another has it."""
        for seam in read.seams:
            if row := read.places[seam - 1]:
                page = await self._try(offset + seam - 1, 1)
                if page is None or [one.key for one in page[0]] != [row.key]:
                    return False
        return True

    async def _mirrored(self, offset: int, limit: int, number: int) -> _Places:
        """Read the same places from the other end. PostgreSQL keeps some ties from either alone."""
        other = Listing(self._api, self._thread_id, newest_first=self._order != "desc")
        total, too_many = offset + limit, PAST_THE_END
        while too_many - total > 1:  # The server does not say how many rows there are.
            guess = min(2 * total, (total + too_many) // 2)
            is_there = (await self._piece(guess - 1, 1, 0)).places
            total, too_many = (guess, too_many) if is_there else (total, guess)
        return (await other._pass(total - offset - limit, limit, number)).places

    async def _pass(self, offset: int, limit: int, number: int) -> _Pass:
        size = min(MAX_PAGE, (limit + 1) // 2)
        # Ties come in the same order for the same request, so each pass is cut in other places.
        wanted = size - int(number * _GOLDEN_RATIO % 1 * size)
        read = _Pass()
        while wanted:
            piece = await self._piece(offset + len(read.places), wanted, number)
            read.add(piece)
            wanted = min(size, limit - len(read.places)) if len(piece.places) == wanted else 0
        return read

    async def _piece(self, offset: int, limit: int, number: int) -> _Pass:
        for _ in range(_FAILURES_TO_BLAME_A_ROW if limit == 1 else 1):
            if page := await self._try(offset, limit):
                return _Pass(list(page[0]), {page[1]})
            if limit == 1:
                _, next_index = await self._api.call(self._request(PAST_THE_END, 1), _parse_page)
        return (
            _Pass([None], {next_index}) if limit == 1 else await self._pass(offset, limit, number)
        )

    def _with_stand_ins(self, places: _Places) -> list[Row]:
        """All that is known of a row that the server fails to return is which row it follows."""
        step = -1 if self._order == "desc" else 1
        index, time = min((row.index for row in places if row), default=1) - 1, EPOCH
        rows = []
        for row in places[::step]:
            problem = "the server fails to return it"
            rows.append(row or Row("", index, time, "", None, problem, size=_FAILING_ROW_BYTES))
            index, time = rows[-1].index, rows[-1].time
        return rows[::step]


def _is_gapless(places: _Places) -> bool:
    rows = [(at, row) for at, row in enumerate(places) if row]
    indexes = {row.index for _, row in rows}
    spans = not rows or max(indexes) - min(indexes) == rows[-1][0] - rows[0][0]
    return spans and len(indexes) == len(rows)


def _without_repeats(places: _Places, seen: dict[RowKey, Row]) -> _Places | None:
    """Put another row of its batch in the place of each repeat. None says that some are unseen."""
    listed = {row.key for row in places if row}
    spare: dict[datetime, list[Row]] = {}
    for row in seen.values():
        if row.key not in listed:
            spare.setdefault(row.time, []).append(row)
    uses: Counter[RowKey] = Counter()
    filled = list(places)
    for at, one in enumerate(places):
        if one:
            uses[one.key] += 1
            if uses[one.key] > 1:
                if not spare.get(one.time):
                    return None
                filled[at] = spare[one.time].pop()
    return filled
