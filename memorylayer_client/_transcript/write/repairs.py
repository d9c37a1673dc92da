"""Places for messages that a failure, a rollback or a clock would leave out of order."""

from datetime import timedelta
from itertools import groupby, pairwise

from ..._messages.message import ChatMessage
from ..read.copy import BATCH_ROWS, OVERLAP_ROWS
from ..rows.marks import Place
from ..rows.ordering import by_index
from ..rows.roles import keeps_its_place
from ..rows.row import Row
from .situation import Situation


def repairs(situation: Situation) -> tuple[dict[str, Place], set[object]]:
    """Return places for messages that would be out of order, and the rows to rewrite behind them.

    A place puts a message in order for this package's readers at once, and moves no other.
    Rewriting what follows it does the same for clients that know nothing of marks.
    """
    moved: set[object] = set(situation.progress.moving)
    if places := _after_a_slow_clock(situation):
        return places, moved
    to_append = {message.id for message in situation.to_append}
    if situation.progress.appended:
        # An append that did not search, or that was refused part-way beside a rollback, may have
        # put a row behind those that it precedes.
        own = [name for name in situation.misplaced if name in situation.progress.appended]
        to_append.update(name for name in own if situation.thread.live[name].mark.changes_nothing)
    if to_append.isdisjoint(message.id for message in situation.messages[: -len(to_append)]):
        return places, moved  # They all come last, as on an ordinary turn.
    placed = to_append.union(
        message.id for message, _ in situation.present if keeps_its_place(message)
    )
    line = [message for message in situation.messages if message.id in placed]
    runs = [list(run) for _, run in groupby(line, lambda message: message.id in to_append)]
    opening = [] if runs[0][0].id in to_append else runs.pop(0)
    gaps = list(zip(runs[::2], runs[1::2], strict=False))
    behind = [situation.thread.live[message.id] for _, run in gaps for message in run]
    order = situation.thread.order
    if not behind or any(order[message.id] > order[behind[0].message_id] for message in opening):
        return places, moved  # A place there would also be before messages that come first.
    may_rewrite = _may_rewrite(situation, behind, [message for run, _ in gaps for message in run])
    if may_rewrite or situation.lacks_only_a_torn_start:
        moved.update(row.key for row in behind if may_rewrite)
        for missing, following in gaps:
            places |= _places_before(situation, situation.thread.live[following[0].id], missing)
    return places, moved


def _may_rewrite(situation: Situation, rows: list[Row], missing: list[ChatMessage]) -> bool:
    """Whether the rows are this call's own, or look like what a failed call left at the end."""
    if any(row.problem for row in rows):
        return False
    if situation.wanted.replaces is not None or all(
        row.message_id in situation.progress.appended for row in rows
    ):
        return True
    others = [row for row in rows if row.message_id not in situation.progress.appended]
    moving = {message.id for message in missing}
    indexes = {-1, *(row.index for row in situation.copy.rows)}
    end = situation.thread.rows[situation.thread.order[rows[0].message_id] :]
    end = [row for row in end if row.message_id not in moving]
    listed, unlisted = end[: len(rows)], end[len(rows) :]
    follows_a_hole = rows[0].index - 1 not in indexes
    return (
        listed == rows
        # Without the hole that a rollback leaves, it takes a transcript that reaches the end.
        and (follows_a_hole or not (unlisted or situation.wanted.only_appends))
        and len(others) <= BATCH_ROWS
        and len({row.time for row in others + unlisted}) == 1
        and all(row.has_derived_id for row in rows)
        # A prompt that is put in front on every turn must not have the thread rewritten each time.
        and any(message.role != "system" for message in missing)
    )


def _places_before(situation: Situation, row: Row, messages: list[ChatMessage]) -> dict[str, Place]:
    place, number = row.place, situation.thread.order[row.message_id]
    previous = situation.thread.rows[number - 1].place if number else None
    room = place.tie - previous.tie if previous and previous[:2] == place[:2] else 1.0
    step = room / (len(messages) + 1)
    return {
        message.id: place._replace(tie=place.tie - step * (len(messages) - n))
        for n, message in enumerate(messages)
    }


def _after_a_slow_clock(situation: Situation) -> dict[str, Place]:
    """Return places for rows that a clock, a little behind, has sorted before earlier ones."""
    last = situation.thread.rows[-OVERLAP_ROWS:]
    if situation.thread.is_sequential or all(a.position < b.position for a, b in pairwise(last)):
        return {}
    listed = {m.id: n for n, m in enumerate(situation.wanted.messages)}
    in_line = {m.id for m in situation.wanted.messages if keeps_its_place(m)}

    newest, preceding = max(last, key=by_index), {row.key for row in situation.progress.preceding}
    acknowledged = {row.key for row in situation.progress.acknowledged.values()}

    def came_first(other: Row, row: Row) -> bool:
        progress, is_ours = situation.progress, row.id in situation.progress.row_ids
        is_listed = {other.message_id, row.message_id} <= in_line
        precedes = is_listed and listed[other.message_id] < listed[row.message_id]
        # With no receipt, a row under one of this call's ids may be an earlier writer's.
        if row.key in acknowledged and other.key in preceding:
            return True
        if is_ours and precedes and other.id in progress.row_ids:
            return True
        # Where appends have overlapped or failed part-way, a lower index can also be a later one.
        if other.position >= row.index or situation.shared_indexes or other.place.tie > 0:
            return False
        if row.index >= situation.copy.next_index and not precedes:
            return False
        # A row that is not this call's must look like what a failed one left at the end.
        is_left_over = row.time == newest.time and (precedes or situation.wanted.exclusive)
        return (is_ours and (precedes or not is_listed)) or is_left_over

    # What a rollback has left of a batch can look the same. The rest is put back in front of it.
    dropped = (
        listed[message.id]
        for message in situation.to_append
        if message.id in situation.progress.appended
    )
    first_dropped = min(dropped, default=len(listed))
    places: dict[str, Place] = {}
    for number, row in enumerate(last):
        is_whole = listed.get(row.message_id, first_dropped) < first_dropped
        if (
            is_whole
            and row.has_derived_id
            and not (row.mark.place or row.key in situation.progress.moving)
        ):
            earlier = [other.place for other in last[number + 1 :] if came_first(other, row)]
            if earlier and listed[row.message_id] >= situation.skipped:
                places[row.message_id] = _place_after(earlier[-1], row)
    return places


def _place_after(place: Place, row: Row) -> Place:
    """A `tie` above 0 tells other writers that no slow clock made it stand after higher indexes."""
    if place.position < row.index:
        return Place(place.time, row.index, max(place.tie, 0.0))
    # Of rows with one time, the index says which is the later.
    return Place(place.time + timedelta(microseconds=1), row.index, 1.0)
