"""Reading a thread backward from its end, only as far as an answer needs."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime

from .._core.retry import logger
from .._errors import UnreadableMessageError
from .._messages.message import ChatMessage
from .._messages.parts import ToolCallPart, ToolResultPart
from .rows.marks import parse_time
from .rows.ordering import Transcript, by_index, is_regular
from .rows.row import Row
from .table import BATCH_ROWS, Listing, Table

# How many rows below its place a message can land: see `shortfall`.
OVERLAP_ROWS = 2 * BATCH_ROWS
# Enough to get past three ordinary turns, so that most reads are one request.
SPARE_ROWS = 12

Need = Callable[[Listing, Transcript], int]


async def read_back(
    table: Table, size: int, need: Need, start: Listing | None = None
) -> tuple[Listing, Transcript]:
    """Read `size` rows at the end, or go on from `start`, until `need` asks for no more of them."""
    found = start or await table.before(None, 0, size)
    while True:
        more = size - len(found.rows)
        if not found.floor or more <= SPARE_ROWS:  # Or else it takes another page in any case.
            transcript = found.transcript()
            if not found.floor or (more := need(found, transcript)) <= 0:
                return found, transcript
        older = await table.before(found.floor, found.depth, more)
        found = found.overlaid(older)
        if older.count != found.count:
            # An update made meanwhile has left the older rows, and is at the end.
            found = found.overlaid(await table.since(min(older.count, found.count)))


def shortfall(found: Listing, rows: list[Row]) -> int:
    """Return how many more rows to read, to be sure that no unread one stands among `rows`.

    An append that overlaps another gets that one's first index, and can hand it on to the next.
    So it takes a whole batch below theirs with no sign of overlap, or else two batches' worth.
    The same margin serves to find the mark that a late append's message was superseded by.
    """
    if not found.floor:
        return 0
    lowest = min([found.count, *(row.position for row in rows)])
    below = found.rows[: bisect_left(found.rows, lowest, key=by_index)]
    if lowest < found.floor:
        return min(found.floor - lowest + SPARE_ROWS, max(len(found.rows), BATCH_ROWS))
    is_calm = len({row.time for row in below}) >= 3 and is_regular(found.rows, found.count)
    if is_calm and not any(_may_be_late(row, found.rows[0].time) for row in rows):
        return 0
    return OVERLAP_ROWS - len(below)


def _may_be_late(row: Row, oldest_read: datetime) -> bool:
    """Whether its message is old enough to have been stored, and superseded, among unread rows."""
    return row.has_derived_id and is_older(row.message, oldest_read)


def is_older(message: ChatMessage | None, time: datetime) -> bool:
    try:
        return bool(message and message.created_at and parse_time(message.created_at) < time)
    except (ValueError, TypeError):
        return False


async def read_window(table: Table, size: int | None) -> tuple[Listing, list[Row]]:
    """Return what was read, and the live rows of the newest `size` messages, or of all."""
    if size is None:
        found = await table.since(0)
        return found, found.transcript().rows

    def need(found: Listing, transcript: Transcript) -> int:
        rows = transcript.rows
        if len(rows) < size:
            return size - len(rows) + SPARE_ROWS
        unmatched = _cut_results(rows, 0)
        lost_call = any(at > len(rows) - size for at in unmatched)
        return shortfall(found, rows[-size:]) if not lost_call else len(found.rows)

    found, transcript = await read_back(table, size + SPARE_ROWS, need)
    return found, newest(transcript.rows, size, more_before=found.floor > 0)


def newest(rows: list[Row], size: int | None, *, more_before: bool) -> list[Row]:
    """Return the last `size` rows, or fewer, so that no tool result has its call cut off.

    Model providers reject a result without its call.
    """
    if size is None or (len(rows) <= size and not more_before):
        return rows
    start, never_called = max(len(rows) - size, 0), set(_cut_results(rows, 0))
    while cut := [at for at in _cut_results(rows, start) if at == start or at not in never_called]:
        start = cut[-1] + 1
    return rows[start:]


def _cut_results(rows: list[Row], start: int) -> list[int]:
    """Return the positions, from `start` on, of the results whose calls are not before them."""
    calls: set[str] = set()
    cut = []
    for position in range(start, len(rows)):
        message = rows[position].message
        for part in message.content if message else ():
            if type(part) is ToolCallPart:
                calls.add(part.id)
            elif type(part) is ToolResultPart and part.call_id not in calls:
                cut.append(position)
    return cut


async def messages_of(table: Table, rows: list[Row], *, skip_unreadable: bool) -> list[ChatMessage]:
    """Return the rows' messages, and account for any that cannot be read."""
    messages = [row.message for row in rows if row.message is not None]
    if len(messages) < len(rows):
        if not skip_unreadable:
            bad = next(row for row in rows if row.message is None)
            raise await unreadable(table, bad, "pass skip_unreadable=True to get the rest")
        skipped = len(rows) - len(messages)
        logger.warning("thread %r: skipped %d unreadable rows", table.thread_id, skipped)
    return messages


async def unreadable(table: Table, bad: Row, advice: str) -> UnreadableMessageError:
    position, page = 0, await table.span(0)
    while page.ceiling is not None and page.ceiling <= bad.index:
        position, page = position + len(page.rows), await table.span(page.ceiling)
    alike = [at for at, row in enumerate(page.rows) if row.message is None and row.id == bad.id]
    position += min(alike, key=lambda at: abs(page.rows[at].index - bad.index), default=0)
    return UnreadableMessageError(
        f"thread {table.thread_id!r}: the row at position {position} is unreadable "
        f"({bad.problem}); {advice}",
        thread_id=table.thread_id,
        position=position,
    )
