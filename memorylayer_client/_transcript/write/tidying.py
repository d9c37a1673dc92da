"""Deleting the rows that marks have killed. Any write finishes what an earlier one has left."""

from ..._core.ids import is_addressable
from ..read.listing import MAX_PAGE
from ..rows.row import Row
from .removals import keepers
from .searching import further, see_every_version
from .situation import Situation
from .steps import CatchUp, Commit, Delete, DropThread, Extend, Pause, Step


def remove_orphans(situation: Situation) -> Step | None:
    """Rows for a deleted thread go before anything is written, and with them a thread they made.

    Only their own writer deletes the thread, and only if it holds nothing else. Anyone else who
    sees them waits for that, since it would take their messages too.
    """
    orphans, progress = situation.thread.orphans, situation.progress
    if not orphans:
        return None
    if not situation.copy.is_whole:
        return further(situation)
    if not progress.is_current:
        return CatchUp.IN_FULL
    others = [row for row in situation.copy.rows if row.key not in progress.dead_on_arrival]
    if not others and progress.may_drop_the_thread:
        return DropThread(orphans[0])
    first = [row for row in orphans if row.index == row.mark.number]
    if any(row.key not in progress.waited_for and (row in others or not others) for row in first):
        return Pause(first)
    return Delete(sorted(orphans, key=lambda row: -row.index))  # The first row shows the rest up.


def tidy(situation: Situation) -> Step | None:
    wanted, progress, thread = situation.wanted, situation.progress, situation.thread
    if step := _see_what_was_left(situation):
        return step
    if not (thread.dead or thread.tombstones or wanted.named):
        return None
    named = [
        thread.live[name] for name in {*wanted.named, *progress.updated} if name in thread.live
    ]
    if step := see_every_version(situation, named):
        return step
    # Another client's second copy is its own affair, unless the message has changed or is to go.
    dead = [
        (row, successor)
        for row, successor in thread.dead
        if row.has_derived_id
        or (row.message_id, row.rank) != (successor.message_id, successor.rank)
    ]
    kept = {*keepers(thread).values(), *_keeper_of_the_clear(situation)}
    # The oldest version goes first, and a mark last: an interruption must bring nothing back.
    to_delete = [row for row, _ in sorted(dead, key=lambda pair: bool(pair[0].mark.retires))]
    to_delete += [row for row in thread.tombstones if row not in kept]
    if not (to_delete := [row for row in to_delete if is_addressable(row.id)]):
        return None
    if not progress.is_current:
        return CatchUp.IN_FULL
    successors = kept.union(successor for _, successor in dead)
    return Delete(to_delete) if all(map(situation.is_durable, successors)) else Commit()


def stuck_rows(situation: Situation) -> list[Row]:
    """Return the rows that the call should have deleted, but that no request can name."""
    wanted, thread = situation.wanted, situation.thread
    if wanted.clears:
        return [row for row in thread.rows if not row.id] + [row for row, _ in thread.dead]
    named = {*wanted.removes, *(wanted.replaces or ())} - thread.live.keys() if thread.dead else ()
    return [row for row, _ in thread.dead if row.message_id in named]


def _keeper_of_the_clear(situation: Situation) -> list[Row]:
    """Every later row repeats the mark, so the tombstone is needed only until there is one."""
    thread = situation.thread
    if thread.cleared is None:
        return []
    clears = [row for row in thread.tombstones if row.mark.is_a_clear]
    return [row for row in clears + thread.rows if row.mark.cleared == thread.cleared][-1:]


def _see_what_was_left(situation: Situation) -> Step | None:
    """A write may have been killed before it tidied."""
    copy, own = situation.copy, situation.progress.row_ids
    if copy.is_whole:
        return None
    marks = {successor for row, successor in situation.thread.dead if is_addressable(row.id)}
    unfinished = [row.mark for row in marks if row.id not in own]
    unfinished += [row.mark for row in situation.thread.tombstones if row.mark.is_a_clear]
    if any(at < copy.floor for mark in unfinished for at in mark.changed_positions):
        return further(situation)
    # With no sign of that, a look is worth one page at most. Older marks were only handed on.
    changed = []
    for row in copy.rows[: len(own) + 1]:
        if row.id not in own:
            changed += sorted(position for _, position in row.mark.retires.values())[-1:]
            changed += [] if row.mark.over is None else [row.mark.over]
    distance = copy.floor - min(changed, default=copy.floor)
    return Extend(distance) if 0 < distance <= MAX_PAGE - len(copy.rows) else None
