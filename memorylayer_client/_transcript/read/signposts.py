"""What the rows before a copy can do to an answer, without reading them.

A mark lies after what it changes, but it may be anywhere after it, and the server cannot be asked
for one. So about one row in a hundred says what its writer knew of all the rows before.
"""

from ..rows.marks import EPOCH, Place, Signpost
from ..rows.roles import edited_id, is_summary
from .copy import SPARE_ROWS, Copy

SIGNPOST_SPACING = 100

_NOTHING = Signpost(EPOCH)
_ANYTHING = Signpost(_NOTHING.through, lowest_change=0, has_summary=True, is_plain=False)


def unread_part(copy: Copy) -> Signpost:
    """Return the most that is known of the rows before a copy of the end."""
    return _NOTHING if copy.is_whole else _oldest_signpost(copy) or _ANYTHING


def leaves_alone(copy: Copy, position: int) -> bool:
    """Whether no row before the copy changes a message at this position, or an earlier one."""
    lowest = unread_part(copy).lowest_change
    return lowest is None or lowest > position


def _oldest_signpost(copy: Copy) -> Signpost | None:
    # One counts only with the batch that it runs through, which shows that it is this thread's,
    # and with all that was written after that.
    for signpost in (row.mark.signpost for row in reversed(copy.rows) if row.mark.signpost):
        indexes = [row.index for row in copy.rows if row.time == signpost.through]
        if indexes and not copy.shortfall([Place(signpost.through, min(indexes))]):
            return signpost
    return None


def new_signpost(copy: Copy) -> Signpost | None:
    """Return the signpost for the next row, or None if the copy cannot tell what to put on it."""
    earlier = _NOTHING if copy.is_whole else _oldest_signpost(copy)
    if earlier is None or copy.unverified or not copy.rows:
        return None
    changes = [] if earlier.lowest_change is None else [earlier.lowest_change]
    has_summary, is_plain = earlier.has_summary, earlier.is_plain
    for row in copy.rows:
        changes += row.mark.changed_positions
        if name := edited_id(row.message):
            target = copy.transcript.live.get(name)
            changes.append(target.position if target else 0)
        has_summary |= is_summary(row.message)
        is_plain &= row.is_plain
    # Where appends have overlapped, a place comes before rows that have lower indexes than its own.
    if first := min((row.mark.place for row in copy.rows if row.mark.place), default=None):
        changes += [row.position for row in copy.rows if row.id and row.place > first]
    # An append that is still under way can be listed among the last rows, so a reader needs those.
    through = [row for row in copy.rows[: SPARE_ROWS + 1] if row.id][-1:]
    if not through:
        return None
    return Signpost(through[0].time, min(changes, default=None), has_summary, is_plain)
