"""The newest messages of a thread, as a function of a copy of its end."""

import functools
from collections.abc import Iterator, Sequence
from operator import attrgetter

from ..._messages.parts import ToolCallPart, ToolResultPart
from ..rows.marks import Place
from ..rows.row import Row, is_older
from .copy import BATCH_ROWS, SPARE_ROWS, Copy
from .reader import Need, everything
from .signposts import unread_part

# How far before a row that was appended again a reader looks for the row that outranks it.
ROWS_SEARCHED_FOR_ORIGINALS = 5000


def window_of(copy: Copy, size: int | None) -> list[Row]:
    """Return the last `size` live rows, or fewer, so that no tool result has its call cut off.

    Model providers reject a result without its call.
    """
    rows = copy.transcript.rows
    if size is None or len(rows) <= size:
        return rows
    start = len(rows) - size
    if not _cut_results(rows, start):
        return rows[start:]
    never_called = set(_cut_results(rows, 0))
    while cut := [at for at in _cut_results(rows, start) if at == start or at not in never_called]:
        start = cut[-1] + 1
    return rows[start:]


def need_for_window(size: int | None) -> Need:
    return everything if size is None else functools.partial(_window_need, size)


def _window_need(size: int, copy: Copy) -> int:
    rows = copy.transcript.rows
    if len(rows) <= size:
        return max(size - len(rows) + SPARE_ROWS, len(copy.transcript.dead))
    if _cut_results(rows, len(rows) - size):
        unmatched = _cut_results(rows, 0)
        if unmatched and unmatched[-1] > len(rows) - size:
            return len(copy.rows)  # Its call may be further back.
    return certainty_need(copy, rows[-size:])


def certainty_need(copy: Copy, rows: Sequence[Row]) -> int:
    """Return how many more rows to read, to be sure that these are live and none is missing."""
    outermost = [*rows[:1], min(rows, key=attrgetter("position"))] if rows else []
    return copy.shortfall(row.place for row in outermost) or originals_need(copy, rows)


def originals_need(copy: Copy, rows: Sequence[Row], most: int = ROWS_SEARCHED_FOR_ORIGINALS) -> int:
    """An append that comes late, or is repeated, can store a message that an earlier row outranks.

    That row is no older than the message, so there is nothing to look for in a live conversation.
    Near the thread's start it may also be an orphan, which only the whole thread shows.
    """
    if copy.rows and copy.floor < BATCH_ROWS and not copy.is_whole:
        oldest = min(row.time for row in [copy.rows[-1], *copy.fringe])
        if any(row.saw_only_before(oldest) for row in rows):
            return max(len(copy.rows), SPARE_ROWS)
    if more := copy.shortfall(_late_places(copy, rows), with_margin=True):
        return more
    if not copy.fringe or len(copy.rows) >= len(rows) + most or unread_part(copy).is_plain:
        return 0
    newest_unread = max(row.time for row in copy.fringe)
    old = (row for row in rows if is_older(row.message, newest_unread))
    if any(row.has_derived_id and not row.mark.place for row in old):
        return max(len(copy.rows) // 2, BATCH_ROWS)
    return 0


def _late_places(copy: Copy, rows: Sequence[Row]) -> Iterator[Place]:
    """Yield where rows landed that came after others which the copy may lack, such as a mark."""
    for row in rows:
        seen = row.mark.seen
        is_late = seen is not None and seen.next_index < row.index - row.mark.number
        if seen and is_late and (seen.next_index < copy.floor or not copy.is_gapless):
            yield Place(row.time, row.index)


def _cut_results(rows: list[Row], start: int) -> list[int]:
    """Return the positions, from `start` on, of the results whose calls are not before them."""
    calls: set[str] = set()
    cut = []
    for position, row in enumerate(rows[start:], start):
        for part in row.message.content if row.message else ():
            if type(part) is ToolCallPart:
                calls.add(part.id)
            elif type(part) is ToolResultPart and part.call_id not in calls:
                cut.append(position)
    return cut
