"""One thread's rows on the server: the requests that read, add and delete them."""

import contextlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

import attrs

from .._core.api import Api, ignore
from .._core.quirks import is_failed_page, is_missing_row, is_missing_thread
from .._core.retry import is_transient
from .._errors import APIError, NotFoundError, ReplyTooLargeError, ServerError, TransportError
from .._threads.records import check_thread_id
from .._transport.protocol import Request
from .rows.codec import decode_row
from .rows.marks import parse_time
from .rows.ordering import Transcript, by_index, resolve
from .rows.row import Row

MAX_PAGE = 1000
# The server is fastest at about 100 rows an append, and a stock nginx refuses bodies over 1 MiB.
BATCH_ROWS = 100
BATCH_BYTES = 900_000

_ROUTE = "/v1/threads/{thread_id}/messages"
_ATTEMPTS_IN_PIECES = 8
_LARGE_PAGE_BYTES = 64_000
_PAST_THE_END = 2**31 - 1
_BEGINNING = datetime.fromtimestamp(0, UTC)


@attrs.define(eq=False, repr=False)
class Listing:
    """Every row whose index is from `floor` up to `ceiling`, or the end, by rising index.

    `count` is the index that the server will give out next. `depth` is how many rows the thread
    has from `floor` on, where the read could tell.
    """

    rows: list[Row]
    count: int
    floor: int = 0
    ceiling: int | None = None
    depth: int = 0
    exists: bool = True

    def transcript(self) -> Transcript:
        return resolve(self.rows, self.count)

    def overlaid(self, newer: "Listing") -> "Listing":
        """Return this listing with what a later read found in a range that touches its own."""
        if not newer.exists:
            return newer
        below = self.rows[: bisect_left(self.rows, newer.floor, key=by_index)]
        depth = newer.depth if newer.floor < self.floor else self.depth
        floor = min(self.floor, newer.floor)
        if newer.ceiling is None:
            return Listing(below + newer.rows, newer.count, floor, None, depth)
        above = self.rows[bisect_left(self.rows, newer.ceiling, key=by_index) :]
        ceiling = None if self.ceiling is None else max(self.ceiling, newer.ceiling)
        return Listing(below + newer.rows + above, self.count, floor, ceiling, depth)


_NO_THREAD = Listing([], 0, exists=False)


class Receipt(NamedTuple):
    """What an append's reply says: the batch's first index and time, and the count afterwards."""

    first: int
    time: datetime
    total: int


class _Shifted(Exception):
    """The pieces of a page do not fit together."""


def _is_bad_page(error: BaseException) -> bool:
    return isinstance(error, ReplyTooLargeError) or is_failed_page(error)


def _is_worth_repeating(error: BaseException) -> bool:
    return is_transient(error) and not _is_bad_page(error)


def _load_page(body: bytes) -> Any:
    """Parse a page. A large one is faster if each row is decoded at once, and its memory reused."""
    if len(body) < _LARGE_PAGE_BYTES:
        return json.loads(body)
    rows = []

    def decode_if_row(data: dict[str, Any]) -> Any:
        if "message_index" not in data:
            return data
        rows.append(row := decode_row(data))
        return row

    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        reply = json.loads(body, object_hook=decode_if_row)
        if reply["messages"] == rows:
            return reply
    # Something inside a message looks like a row, or the page is at fault.
    return json.loads(body)


def _parse_page(reply: Any) -> tuple[list[Row], int]:
    rows = reply["messages"]
    if type(rows) is not list:
        raise ValueError("its messages are not a list")
    # Freeing each raw row as its message is made keeps the garbage collector from starting.
    for number, row in enumerate(rows):
        if type(row) is not Row:
            rows[number] = decode_row(row)
    return rows, int(reply["total_count"])


def _parse_receipt(reply: Any) -> Receipt:
    first = reply["messages"][0]
    time = parse_time(first["created_at"])
    return Receipt(int(first["message_index"]), time, int(reply["new_message_count"]))


class Table:
    def __init__(self, api: Api, thread_id: str) -> None:
        self.api, self.thread_id = api, check_thread_id(thread_id)

    def without_retries(self) -> Self:
        """Return the table for a caller that does its own waiting and repeating."""
        once = attrs.evolve(self.api.retry, attempts=1)
        return type(self)(attrs.evolve(self.api, retry=once), self.thread_id)

    async def append(self, rows: Iterable[bytes]) -> Receipt:
        """Send rows once. Repeating that safely is the save loop's job."""
        body = b'{"messages":[%s]}' % b",".join(rows)
        request = self.api.request("POST", _ROUTE, self.thread_id, body=body)
        return await self.api.once(request, _parse_receipt)

    async def delete(self, row_id: str) -> bool:
        """Delete a row with one request, and say whether it was there."""
        request = self.api.request("DELETE", _ROUTE + "/{message_id}", self.thread_id, row_id)
        try:
            await self.api.once(request, ignore)
        except NotFoundError as error:
            if not is_missing_row(error):
                raise
            return False
        return True

    async def span(self, floor: int, limit: int = MAX_PAGE) -> Listing:
        """Return about `limit` rows from index `floor` up, or all that there are."""
        rows: list[Row] = []
        while True:
            page = await self.page(limit, floor=floor, offset=len(rows))
            if page is None:
                return _NO_THREAD
            rows += page[0]
            if len(page[0]) < limit:
                return Listing(rows, page[1], floor, depth=len(rows))
            # More rows may share the last index, so it is left to the next read.
            if end := bisect_left(rows, rows[-1].index, key=by_index):
                return Listing(rows[:end], page[1], floor, rows[-1].index)
            if limit < MAX_PAGE:  # Going on by offset would skip a row after a delete.
                rows, limit = [], min(2 * limit, MAX_PAGE)

    async def since(self, floor: int) -> Listing:
        """Return every row from index `floor` up, going on by index: a delete shifts offsets."""
        found = await self.span(max(floor, 0))
        while found.ceiling is not None:
            found = found.overlaid(await self.span(found.ceiling))
        return found

    async def before(self, ceiling: int | None, depth: int, limit: int) -> Listing:
        """Return up to about `limit` rows below index `ceiling`, or at the thread's end.

        The server can only skip a number of rows from the end. `depth` is a guess at that number,
        which the page corrects by overlapping the rows above it.
        """
        limit, offset = min(limit + 2, MAX_PAGE), max(depth - 1, 0)
        lower: list[Row] = []
        while True:
            page = await self.page(limit, offset=offset, order="desc")
            if page is None:
                return _NO_THREAD
            rows, count = page
            wider = min(2 * limit, MAX_PAGE)
            top = len(rows) if ceiling is None else bisect_left(rows, ceiling, key=by_index)
            if offset and not lower and top == len(rows):
                limit, offset = wider, max(offset - wider + 1, 0)  # Rows above were deleted.
                continue
            known = {row.key for row in lower}
            lower = (
                [row for row in rows[:top] if row.key not in known] + lower if known else rows[:top]
            )
            if len(rows) < limit:
                return Listing(lower, count, 0, ceiling, offset + len(rows))
            # More rows may share the lowest index, so it is left to the next read.
            start = bisect_right(lower, rows[0].index, key=by_index)
            if start < len(lower):
                depth = offset + limit - start
                return Listing(lower[start:], count, rows[0].index + 1, ceiling, depth)
            limit, offset = wider, offset + limit - 1

    async def page(
        self, limit: int, *, floor: int = 0, offset: int = 0, order: str = "asc"
    ) -> tuple[list[Row], int] | None:
        """Return a page by rising index and the thread's count, or None if there is no thread."""
        query = {"after_index": floor - 1 if floor > 0 else None, "order": order}
        for _ in range(_ATTEMPTS_IN_PIECES):
            try:
                found, count = await self._bisect(query, offset, limit)
                break
            except _Shifted:
                continue
            except APIError as error:
                if is_missing_thread(error):
                    return None
                raise
        else:
            raise TransportError(f"thread {self.thread_id!r} keeps changing under this read")
        rows: list[Row] = []
        for row in reversed(found) if order == "desc" else found:
            if row is None:
                # All that is known of it is which row it stands beside.
                beside = rows[-1] if rows else None
                lowest = min((one.index for one in found if one), default=floor + 1)
                index, time = (beside.index, beside.time) if beside else (lowest - 1, _BEGINNING)
                row = Row("", max(index, floor), time, "", None, "the server fails to return it")
            rows.append(row)
        return rows, count

    def _page_request(self, query: dict[str, Any], offset: int, limit: int) -> Request:
        paged = {**query, "offset": offset, "limit": limit}
        return self.api.request("GET", _ROUTE, self.thread_id, query=paged)

    async def _bisect(
        self, query: dict[str, Any], offset: int, limit: int
    ) -> tuple[list[Row | None], int]:
        """Fetch a page, in pieces if it is too large or one of its rows makes the server fail."""
        # Decoding while parsing wakes the garbage collector often. Over many pages that would
        # make a long thread's load grow faster than its length.
        loads = _load_page if query["order"] == "desc" and not offset else json.loads
        # A single row fails five times, with the server otherwise well, before it is blamed.
        for _ in range(5 if limit == 1 else 1):
            try:
                request = self._page_request(query, offset, limit)
                rows, count = await self.api.call(request, _parse_page, _is_worth_repeating, loads)
                return list(rows), count
            except (ServerError, ReplyTooLargeError) as error:
                if not _is_bad_page(error) or (limit == 1 and not isinstance(error, ServerError)):
                    raise
            if limit == 1:
                request = self._page_request(query, _PAST_THE_END, limit)
                _, count = await self.api.call(request, _parse_page)
        if limit == 1:
            return [None], count
        half = limit // 2
        first, first_count = await self._bisect(query, offset, half)
        if len(first) < half:
            return first, first_count
        second, count = await self._bisect(query, offset + half, limit - half)
        # A write between the two pieces shifts the second, which then skips or repeats rows.
        for at, row in [(at, row) for at, row in enumerate(first, offset) if row][-1:]:
            again, last_count = await self._bisect(query, at, 1)
            has_grown = query["order"] == "desc" and last_count != first_count
            if has_grown or [one and one.key for one in again] != [row.key]:
                raise _Shifted
        return first + second, count
