"""Fitting a page to a copy, for the reader. No I/O."""

import sys
from itertools import pairwise

import attrs

from ..rows.marks import CLOCK_SLACK, Place
from ..rows.ordering import by_index, is_regular
from ..rows.row import Row
from .copy import OVERLAP_ROWS, SPARE_ROWS, Copy, cut_after, cut_before, may_tie
from .listing import Listed


def _name(row: Row) -> object:
    return row.id and row.key  # A row that the server cannot return has only a guess for its time.


def ends_as_expected(copy: Copy, page: Listed) -> bool:
    """Whether there is a reason to believe that a short page has reached the other end."""
    if not page.rows:
        return not copy.rows and (copy.is_whole or not page.next_index)
    last_index = 0 if copy.newest_first else page.next_index - 1
    last = [_name(row) for row in copy.rows[-1:] if copy.is_whole]
    return any(row.index == last_index or _name(row) in last for row in page.rows)


def shows_the_cut(copy: Copy, size: int, page: Listed) -> bool:
    """Whether a page of two rows is the last of the copy's first `size`, and one past those."""
    last = {_name(row) for row in copy.rows[cut_before(copy.rows, size - 1) : size]}
    if not page.rows or _name(page.rows[0]) not in last:
        return False
    if len(page.rows) == 1:
        return True
    is_the_other_end = copy.is_whole and size == len(copy.rows)
    return not (is_the_other_end or page.rows[1].key in last or may_tie(*page.rows[:2]))


def continued(copy: Copy, page: Listed, offset: int, start: int, *, is_last: bool) -> Copy | None:
    """Return the copy with the page's whole batches from `start` on, or None if it has none."""
    stop = len(page.rows) if is_last else cut_before(page.rows, len(page.rows) - 1)
    held = {row.key for row in copy.rows[-len(page.rows) - OVERLAP_ROWS :]}
    # Beside a rollback, SQLite can list one row twice.
    listed = {row.key if row.id else id(row): row for row in page.rows[start:stop]}
    rows = [row for row in listed.values() if row.key not in held]
    if not rows and not is_last:
        return None
    if not copy.rows:
        copy = attrs.evolve(copy, next_index=page.next_index, skipped=offset + start)
    longer = copy.up_to(copy.rows + rows, page.rows[max(start, stop) :])
    return attrs.evolve(longer, is_whole=is_last)


def joined(end: Copy, copy: Copy) -> Copy | None:
    """Return the copy with a newer end, or None if that does not reach down to verified rows."""
    near = copy.rows[: copy.unverified + len(end.rows) + len(end.fringe) + OVERLAP_ROWS]
    depths = {row.key: depth for depth, row in enumerate(near) if row.id}
    # The same rows stay the same objects, so that what was worked out from them still holds.
    rows = [near[depths[row.key]] if row.key in depths else row for row in end.rows]
    if end.is_whole and copy.is_whole:
        return copy.with_end(rows, len(copy.rows), end.next_index)
    fringe = [depths.get(row.key, -1) for row in end.fringe if row.id]
    if min(fringe, default=-1) < 0:
        covers = end.is_whole or (end.rows and (copy.is_unread or end.floor <= copy.floor))
        return attrs.evolve(end, rows=rows) if covers else None
    replaced = cut_before(near, min(fringe))
    if replaced < copy.unverified:
        return None
    # Ties may have come in another order, so a row that was listed can lie further down.
    listed = {row.key for row in rows}
    last = max((depths[key] + 1 for key in listed if key in depths), default=0)
    kept = [row for row in near[replaced:last] if row.key not in listed]
    return copy.with_end(rows + kept, max(replaced, last), end.next_index)


def with_next_rows(copy: Copy, page: Listed) -> Copy | None:
    """Return the copy with a page on its verified rows, if that has just the indexes since."""
    last, first_index = copy.rows[copy.unverified], copy.next_index - copy.unverified
    indexes = sorted(row.index for row in page.rows if row.id and row.time > last.time)
    if last.index >= first_index or indexes != list(range(first_index, page.next_index)):
        return None
    if not indexes or len(indexes) < len(page.rows):
        return None
    return copy.with_end(page.rows, copy.unverified, page.next_index)


def margin_wanted(end: Copy, copy: Copy) -> int:
    """Return how much further to read, if appends have lately been out of turn.

    A batch may then have been listed among the known rows. With a delete, it would move no depth.
    """
    known = {row.key for row in copy.rows[: len(end.rows) + OVERLAP_ROWS]}
    new = [
        row for row in end.rows if row.id and (row.key not in known or row.index >= copy.next_index)
    ]
    indexes = {row.index for row in new}
    explained = indexes.union(*(row.mark.changed_positions for row in new))
    unreadable = sum(not row.id for row in end.rows)
    missing = sum(index not in explained for index in range(copy.next_index, end.next_index))
    is_sequential = len(indexes) == len(new) and min([end.next_index, *indexes]) >= copy.next_index
    if not copy.rows or (is_sequential and missing <= unreadable and not _is_unsettled(copy)):
        return 0
    return end.shortfall(
        [Place(copy.rows[0].time, min(copy.rows[0].index, copy.next_index))], with_margin=True
    )


def _is_unsettled(copy: Copy) -> bool:
    """Whether its last appends overlapped, or show that a replica's clock is behind."""
    if copy.transcript.is_sequential:
        return False
    rows = [row for row in copy.rows[:OVERLAP_ROWS] if row.id]
    if not is_regular(sorted(rows[:SPARE_ROWS], key=by_index), sys.maxsize):
        return True
    recent = [row for row in rows if rows[0].time - row.time < CLOCK_SLACK]
    if any(row.mark.place and row.mark.place.time > row.time for row in recent):
        return True
    return any(a.time > b.time and a.index < b.index for a, b in pairwise(recent))


def has_lost_rows(before: Copy, after: Copy) -> bool:
    """Whether a message at the end has gone with no mark to say why, so that others may have."""
    size = before.unverified + SPARE_ROWS
    kept = set(after.rows[: size + max(len(after.rows) - len(before.rows), 0) + OVERLAP_ROWS])
    missing = [row for row in before.rows[:size] if row not in kept and row.id]
    return any(not after.transcript.knows(row.message_id) for row in missing)


def stretches_with(copy: Copy, rows: set[Row]) -> list[tuple[int, int]]:
    """Return where the batches that hold these rows start and stop, with near ones joined."""
    stretches: list[tuple[int, int]] = []
    for at, row in enumerate(copy.rows):
        if row in rows and not (stretches and at < stretches[-1][1]):
            is_near = stretches and at - stretches[-1][1] < SPARE_ROWS
            start = stretches.pop()[0] if is_near else cut_before(copy.rows, at)
            stretches.append((start, cut_after(copy.rows, at)))
    return stretches
