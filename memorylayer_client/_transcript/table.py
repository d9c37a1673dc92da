"""One thread's rows on the server: the requests that read, add and delete them."""

from collections.abc import Iterable
from typing import Any

import attrs

from .._core.api import Api, ignore
from .._core.retry import is_transient, logger
from .._errors import (
    APIError,
    NotFoundError,
    ReplyTooLargeError,
    ServerError,
    UnreadableMessageError,
)
from .._messages.message import ChatMessage
from .._threads.records import change_thread, check_thread_id, is_missing_thread
from .ordering import first_copies, in_order, is_regular, newest
from .rows import Row, decode_row

MAX_PAGE = 1000

_ROUTE = "/v1/threads/{thread_id}/messages"
_PAST_THE_END = 2**31 - 1
_BEGINNING = "1970-01-01T00:00:00Z"


@attrs.frozen
class Listing:
    """Rows by rising index, and the index that the server will give out next.

    `whole` says that no row is missing below them; `exists`, that the thread does.
    """

    rows: list[Row]
    count: int
    whole: bool
    exists: bool = True

    def transcript(self) -> list[Row]:
        return first_copies(in_order(self.rows, self.count))

    def window(self, size: int | None) -> list[Row]:
        return newest(self.transcript(), size, more_before=not self.whole)


@attrs.frozen
class Receipt:
    """What an append's reply says: where the batch went, and the thread's count afterwards."""

    first: int
    last: int
    count: int
    created_at: str


def _is_bad_page(error: BaseException) -> bool:
    return isinstance(error, ReplyTooLargeError) or (
        isinstance(error, ServerError) and error.detail == "Failed to get messages"
    )


def _parse_page(reply: Any) -> tuple[list[Row], int]:
    # Freeing each raw row as its message is made keeps the garbage collector from starting, which
    # would otherwise make a long thread's load grow faster than its length.
    raws = reply["messages"]
    raws.reverse()
    return [decode_row(raws.pop()) for _ in range(len(raws))], int(reply["total_count"])


def _parse_receipt(reply: Any) -> Receipt:
    first, last = reply["messages"][0], reply["messages"][-1]
    count = int(reply["new_message_count"])
    return Receipt(first["message_index"], last["message_index"], count, last["created_at"])


@attrs.frozen
class Table:
    api: Api
    thread_id: str = attrs.field(converter=check_thread_id)

    async def append(self, rows: Iterable[bytes]) -> Receipt:
        """Send rows once. Repeating that safely is the writer's job."""
        body = b'{"messages":[%s]}' % b",".join(rows)
        request = self.api.request("POST", _ROUTE, self.thread_id, body=body)
        return await self.api.once(request, _parse_receipt)

    async def commit(self) -> None:
        """Make the rows that a read shows permanent.

        A failed append leaves its first rows visible but uncommitted, until any other write
        commits them. Restoring the thread is such a write, and one that an append makes anyway.
        """
        try:
            await change_thread(self.api, "POST", self.thread_id, "/restore")
        except NotFoundError as error:
            if not is_missing_thread(error):
                raise

    async def delete(self, row_id: str) -> None:
        request = self.api.request("DELETE", _ROUTE + "/{message_id}", self.thread_id, row_id)
        try:
            await self.api.call(request, ignore)
        except NotFoundError as error:
            if not error.detail.startswith("Message "):
                raise

    async def page(
        self, limit: int, *, floor: int = 0, offset: int = 0, order: str = "asc"
    ) -> Listing:
        """Return one page of the rows whose index is at least `floor`."""
        query = {"after_index": floor - 1 if floor > 0 else None, "order": order}
        try:
            found, count = await self._bisect(query, offset, limit)
        except APIError as error:
            if is_missing_thread(error):
                return Listing([], 0, whole=True, exists=False)
            raise
        rows: list[Row] = []
        for row in reversed(found) if order == "desc" else found:
            if row is None:
                # All that is known of it is the row that it follows.
                index, time = (rows[-1].index, rows[-1].created_at) if rows else (floor, _BEGINNING)
                row = Row("", index, time, "", None, "the server fails to return it")
            rows.append(row)
        return Listing(rows, count, whole=len(rows) < limit and floor <= 0 and offset == 0)

    async def _bisect(
        self, query: dict[str, Any], offset: int, limit: int
    ) -> tuple[list[Row | None], int]:
        """Fetch a page, in pieces if it is too large or one of its rows makes the server fail."""

        def request(offset: int) -> Any:
            paged = {**query, "offset": offset, "limit": limit}
            return self.api.request("GET", _ROUTE, self.thread_id, query=paged)

        # A single row fails five times, with the server otherwise well, before it is blamed.
        for _ in range(5 if limit == 1 else 1):
            try:
                rows, count = await self.api.call(
                    request(offset), _parse_page, lambda e: is_transient(e) and not _is_bad_page(e)
                )
                return list(rows), count
            except (ServerError, ReplyTooLargeError) as error:
                if not _is_bad_page(error) or (limit == 1 and not isinstance(error, ServerError)):
                    raise
            if limit == 1:
                _, count = await self.api.call(request(_PAST_THE_END), _parse_page)
        if limit == 1:
            return [None], count
        half = limit // 2
        first, count = await self._bisect(query, offset, half)
        if len(first) < half:
            return first, count
        second, count = await self._bisect(query, offset + half, limit - half)
        return first + second, count

    async def since(self, floor: int) -> Listing:
        """Return every row whose index is at least `floor`."""
        floor = max(floor, 0)
        whole, offset = floor == 0, 0
        rows: list[Row] = []
        while True:
            page = await self.page(MAX_PAGE, floor=floor, offset=offset)
            if not page.exists:
                return page
            rows += page.rows
            if len(page.rows) < MAX_PAGE:
                return Listing(rows, page.count, whole)
            # Go on by index, since a delete shifts offsets. Several rows may share the last one.
            last = rows[-1].index
            if last <= floor:
                offset += MAX_PAGE
                continue
            floor, offset = last, 0
            while rows and rows[-1].index >= last:
                rows.pop()

    async def tail(self, window: int | None) -> Listing:
        """Return enough rows to be sure of the newest `window` messages."""
        if window is None:
            return await self.since(0)
        found = await self.page(min(window + 1, MAX_PAGE), order="desc")
        reach = window + MAX_PAGE
        while not found.whole:
            rows = found.rows
            if len({row.message_id for row in rows}) >= window and (
                is_regular(rows, found.count) or reach > window + MAX_PAGE
            ):
                return attrs.evolve(found, whole=rows[0].index == 0)
            # After writers overlap, the newest rows may sit well below the highest index.
            found = await self.since(min(rows[0].index if rows else 0, found.count) - reach)
            reach *= 2
        return found

    async def messages_of(self, rows: list[Row], *, skip_unreadable: bool) -> list[ChatMessage]:
        """Return the rows' messages, and account for any that cannot be read."""
        messages = [row.message for row in rows if row.message is not None]
        if len(messages) < len(rows):
            if not skip_unreadable:
                bad = next(row for row in rows if row.message is None)
                raise await self.unreadable(bad, "pass skip_unreadable=True to get the rest")
            skipped = len(rows) - len(messages)
            logger.warning("thread %r: skipped %d unreadable rows", self.thread_id, skipped)
        return messages

    async def unreadable(self, bad: Row, advice: str) -> UnreadableMessageError:
        rows = (await self.since(0)).rows
        alike = [at for at, row in enumerate(rows) if row.message is None and row.id == bad.id]
        position = min(alike, key=lambda at: abs(rows[at].index - bad.index), default=bad.index)
        return UnreadableMessageError(
            f"thread {self.thread_id!r}: the row at position {position} is unreadable "
            f"({bad.problem}); {advice}",
            thread_id=self.thread_id,
            position=position,
        )
