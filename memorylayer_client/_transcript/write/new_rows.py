"""Which rows to append, with which marks, and under which ids."""

from ..read.copy import OVERLAP_ROWS
from ..rows.roles import is_summary
from ..rows.row import Row, row_id
from .removals import clearing, keeping_marks, retiring, stale_summaries
from .repairs import repairs
from .replacing import name_behind, places_of_the_new, race_name, unfinished_rival
from .situation import Situation
from .standing import Standing
from .steps import SUSPICIOUS_REFUSALS, NewRow
from .versions import first_version, name_over, next_version

_MAX_RESENDS = 3


def new_rows(situation: Situation) -> list[NewRow]:
    """Return the rows that the thread lacks, in the order to send them."""
    if probe := _probe_of_plain_id(situation):
        return [probe]
    owned = situation.cached.plain_ids_are_taken or situation.has_owned_ids
    found = clearing(situation) if situation.wanted.clears else _versions(situation, owned)
    if situation.wanted.exclusive and (
        moves := [d for d in found if d.is_copy and _changes_place(d)]
    ):
        return moves  # Whose turn it is shows only once the thread is in order.
    to_retire = situation.to_retire + [
        row for row in unfinished_rival(situation) if not row.mark.version
    ]
    if (
        situation.wanted.exclusive
        and situation.to_append
        and not (situation.lacks_only_a_torn_start or situation.own_rows)
    ):
        first = found.pop(next(n for n, new_row in enumerate(found) if new_row.over is None))
        found.insert(0, _named_for_the_race(situation, first))
    elif situation.wanted.behind and situation.to_append:
        found[0] = found[0]._replace(name=name_behind(situation), owned=False)
    elif expected := situation.wanted.expects:
        # Its first row has an update's name, for which it races with other changes to that version.
        if found and not situation.present and (row := situation.thread.live.get(expected.id)):
            found[0] = found[0]._replace(name=name_over(row), owned=False)
    elif situation.wanted.replaces and to_retire and found and (name := race_name(situation)):
        found[0] = found[0]._replace(name=name, owned=False)
    if to_retire := list(dict.fromkeys(to_retire + stale_summaries(situation))):
        found = retiring(situation, found, to_retire)
    found = found or keeping_marks(situation)
    refusals = situation.progress.refusals[found[0].message.id] if found else 0
    if refusals and refusals % SUSPICIOUS_REFUSALS == 0 and _can_collide(found[0]) and not owned:
        return [found[0]._replace(owned=True, is_trial=True)] if situation.cached.owner else found
    return found


def id_for(new_row: NewRow, situation: Situation) -> str:
    """Return the row's id: the first of its series that is safe from deletes and not taken."""
    address, cleared = situation.wanted.address, situation.thread.cleared
    owner = situation.cached.owner if new_row.owned else None
    chosen, number = row_id(*address, new_row.name, owner, cleared), 0
    # A replacement that failed half-way can have left its first row under an update's name.
    taken = (
        {row.id for row in situation.thread.rows[-OVERLAP_ROWS:]}
        if new_row.over and not new_row.is_copy
        else ()
    )
    while (
        chosen in situation.cached.doubtful_deletes
        or chosen in situation.dead_ids
        or chosen in taken
    ):
        number += 1
        chosen = row_id(*address, ["again", new_row.name, number], owner, cleared)
    return chosen


def _versions(situation: Situation, owned: bool) -> list[NewRow]:
    places, moved = repairs(situation) if situation.present else ({}, set())
    places |= places_of_the_new(situation)
    updates = {message.id for message, _ in situation.updates}
    differing = (row for _, row, how in situation.differing if how is Standing.DIFFERENT)
    updates.update(row.message_id for row in differing if _was_damaged(situation, row))
    to_append = {message.id for message in situation.to_append}
    found = []
    rewrites = updates or moved or places or situation.cached.doubtful_deletes
    for message in situation.messages if rewrites else situation.to_append:
        if message.id in to_append:
            found.append(first_version(situation, message, places.get(message.id), owned))
        elif row := situation.thread.live.get(message.id):
            if message.id in updates:
                found.append(next_version(situation, row, message))
            elif (
                row.key in moved
                or row.id in situation.cached.doubtful_deletes
                or message.id in places
            ):
                copy = row.message or message
                new_row = next_version(situation, row, copy, places.get(message.id), is_copy=True)
                found.append(new_row._replace(is_moved=row.key in moved))
    return found


def _changes_place(new_row: NewRow) -> bool:
    return new_row.over is not None and new_row.mark.place != new_row.over.place


def _was_damaged(situation: Situation, row: Row) -> bool:
    """Whether a row that differs is this call's own. Aether can lose a piece of a large request."""
    own = situation.progress.acknowledged.get(row.message_id)
    is_ours = (
        own is not None and own.key == row.key and row.message_id in situation.progress.appended
    )
    is_a_true_copy = situation.progress.copied.get(row.id) == row.message  # Of another's update.
    return is_ours and not is_a_true_copy and row.mark.version < _MAX_RESENDS


def _can_collide(new_row: NewRow) -> bool:
    """Whether the row's id could be taken by another user's thread of the same name."""
    return isinstance(new_row.name, str) or new_row.name[0] == "first"


def _probe_of_plain_id(situation: Situation) -> NewRow | None:
    """After an owned id was accepted, the plain one is tried again, and is kept if it is free."""
    trial = situation.progress.trial
    row = situation.thread.live.get(trial.message.id) if trial else None
    if trial is None or row is None or not row.has_owned_id:
        return None
    return next_version(situation, row, trial.message, is_copy=True)._replace(name=trial.name)


def _named_for_the_race(situation: Situation, new_row: NewRow) -> NewRow:
    """Name the row after the one that it follows, so that the server takes one racer's only."""
    rows = (row for row in reversed(situation.thread.rows) if not is_summary(row.message))
    last = next(rows, None)
    # Where an earlier winner was removed, its id must not come round again.
    start = last.position + 1 if last else 0
    used = {row.index for row in situation.thread.rows}
    hole = next(
        (n for n in reversed(range(start, situation.copy.next_index)) if n not in used), None
    )
    if last is None:
        return new_row._replace(name=["first", hole])
    name: list[object] = ["after", last.message_id, last.time.isoformat(), hole]
    return new_row._replace(name=name, owned=False)
