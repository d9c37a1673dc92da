"""A whole thread in order, a page at a time."""

from datetime import datetime

import attrs

from .._core.paging import Page, Pager, check_count, read_token, write_token
from .._messages.message import ChatMessage
from .ordering import first_copies, is_regular
from .rows import Row
from .table import MAX_PAGE, Table

_LOOKAHEAD = 50


@attrs.frozen
class _Cursor:
    """Reading resumes at index `floor`, less the rows up to `high` that sort up to `last`."""

    floor: int = 0
    high: int = -1
    last: tuple[datetime, int] | None = None


def _settle(rows: list[Row], count: int, at: _Cursor, *, more: bool) -> tuple[list[Row], int]:
    """Return the rows still to give, in order, and how many of them no unread row can precede.

    An index is first used no earlier than the one below it, so nothing unread is older than the
    oldest of the last rows read.
    """
    if at.high < at.floor and is_regular(rows, count):
        return rows, len(rows) - _LOOKAHEAD if more else len(rows)
    waiting = [row for row in rows if not at.last or row.index > at.high or row.order > at.last]
    waiting.sort(key=lambda row: row.order)
    if not more:
        return waiting, len(waiting)
    horizon = min(row.order for row in rows[-_LOOKAHEAD:])
    return waiting, sum(row.order < horizon for row in waiting)


def message_pager(
    table: Table, *, page_size: int, max_items: int | None, skip_unreadable: bool
) -> Pager[ChatMessage]:
    check_count("page_size", page_size, MAX_PAGE)

    async def fetch(token: str | None) -> Page[ChatMessage]:
        at = _Cursor() if token is None else read_token(token, _Cursor)
        rows: list[Row] = []
        limit = min(page_size + _LOOKAHEAD, MAX_PAGE)
        while True:
            # Rows at the last index are read again, since more may share it.
            floor = rows[-1].index if rows else at.floor
            rows = [row for row in rows if row.index < floor]
            found = await table.page(limit, floor=floor)
            more = len(found.rows) == limit
            if more and found.rows[-1].index <= floor:
                found, more = await table.since(floor), False
            rows += found.rows
            waiting, settled = _settle(rows, found.count, at, more=more)
            if settled or not more:
                break
        size = min(page_size, settled)
        taken, left = waiting[:size], waiting[size:]
        messages = await table.messages_of(first_copies(taken), skip_unreadable=skip_unreadable)
        if not left:
            return Page(tuple(messages), None)
        high = max(at.high, *(row.index for row in taken))
        after = _Cursor(min(row.index for row in left), high, taken[-1].order)
        return Page(tuple(messages), write_token(after))

    label = f"messages of thread {table.thread_id!r}"
    return Pager(fetch, key=lambda message: message.id, label=label, max_items=max_items)
