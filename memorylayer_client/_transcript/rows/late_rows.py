"""The rows that a clear or a thread's delete has killed, however late they land.

Neither can name its messages. So each row says what its writer had seen of the thread, and that
decides. A writer that finds its own row dead on arrival sends it again, or raises.
"""

from collections.abc import Sequence

from .marks import CLOCK_SLACK, Seen
from .row import Row


def orphans(rows: Sequence[Row], *, is_whole: bool) -> list[Row]:
    """Return the rows that were written for a thread of this id that has since been deleted."""
    found = [row for row in rows if row.index == row.mark.number and row.continues]
    if not is_whole or not rows or rows[0].index:
        return found
    # Others may have begun the thread again first. Then all of it is newer than what the row saw.
    earliest, began = min(row.time for row in rows), rows[0].time
    late = [row for row in rows if began <= row.time and row.saw_only_before(earliest)]
    marks = (row.mark for row in rows if row not in found and not row.mark.is_a_clear)
    if late and any(0 in mark.changed_positions for mark in marks):
        # Two first appends may have raced, and the one that the row saw has been deleted since.
        late = [row for row in late if row.saw_only_before(earliest - CLOCK_SLACK)]
    return list(dict.fromkeys(found + late))


def is_cleared(row: Row, cleared: Seen) -> bool:
    """Whether the row belongs to what a clear that had seen that much took away."""
    mark = row.mark
    if mark.cleared == cleared or not row.id:
        return False
    return was_sent_before(row, cleared) or cleared.includes(row.place.time, row.position + 1)


def was_sent_before(row: Row, cleared: Seen) -> bool:
    """Whether the row's writer knew of nothing after what was cleared."""
    seen = row.mark.seen
    if row.mark.cleared == cleared:
        return False
    if seen is None or (not seen.next_index and row.index < cleared.next_index):
        # It does not say, or it opened the thread, perhaps after a delete. So its place decides.
        return cleared.includes(row.time, row.index + 1)
    return cleared.includes(*seen)
