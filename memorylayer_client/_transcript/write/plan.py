"""What a write does next. Every decision of a save, an update or a removal is made from here.

`next_step` is a pure function of what the call wants and the copy of the thread. `loop.py` carries
out the step, records the outcome and asks again. So recovery is no separate path: a failure only
makes the next step a read, and the same rules then go on from what that shows.

The invariants:

1. A call is `Done` only after the server has answered it at least once, and each wanted message is
   stored in order or else named in the result. Each write is read back first, because the server
   can roll back what it has acknowledged.
2. Only plain new rows are sent without first checking the cached copy. Each says what its writer
   had seen, so it is dead on arrival in a thread that was cleared or deleted since.
3. A request whose outcome is unknown may land at any later time. Row ids are derived, so the server
   refuses a late append. An id whose DELETE may still be on its way is not used again.
4. A message is taken out by a mark, never by a delete. A row is deleted only when this call has
   seen a successor that no rollback can take, or when it added the row and is about to raise.
5. A repair never changes the order in which a call has said that messages are stored.
6. The copy is extended only while an answer may depend on older rows.
"""

from ..read.copy import BATCH_ROWS, OVERLAP_ROWS, SPARE_ROWS
from ..read.listing import MAX_PAGE
from ..read.signposts import SIGNPOST_SPACING, new_signpost
from .new_rows import new_rows
from .removals import keepers, keeping_marks
from .replacing import unfinished_rival
from .result import SaveResult
from .searching import search, see_every_version
from .situation import Situation
from .standing import Standing
from .steps import (
    SUSPICIOUS_REFUSALS,
    Append,
    CatchUp,
    Commit,
    Delete,
    Done,
    Extend,
    NewRow,
    Pause,
    Refuse,
    Step,
)
from .tidying import remove_orphans, stuck_rows, tidy
from .verdicts import objection


def next_step(situation: Situation) -> Step:
    """Ask each rule in turn, and return the first step that one of them calls for."""
    for decide in (_read, remove_orphans, search, _refuse, _append, tidy):
        if (step := decide(situation)) is not None:
            return step
    return _finish(situation)


def _read(situation: Situation) -> Step | None:
    """Read a thread that the Store does not know, or make the read that the last step needs."""
    wanted, progress = situation.wanted, situation.progress
    if situation.copy.is_unread:
        size = len(progress.acknowledged) if wanted.only_appends else len(wanted.messages)
        return Extend(min(size + len(wanted.named) + SPARE_ROWS, MAX_PAGE))
    return progress.pending_read


def _refuse(situation: Situation) -> Step | None:
    """Raise if the call has been overtaken, after deleting any rows that it has added."""
    if (error := situation.progress.error or objection(situation)) is None:
        return None
    if not situation.progress.is_current:
        return CatchUp.IN_FULL
    progress, live = situation.progress, situation.own_rows
    written = progress.appended | progress.updated
    dead = [
        row
        for row, _ in situation.thread.dead
        if row.key in progress.dead_on_arrival
        or (row.id in progress.row_ids and row.message_id in written)
    ]
    if live or dead:
        if rescue := keeping_marks(situation, live):
            return Append(rescue)
        is_safe = all(map(situation.is_durable, keepers(situation.thread, live).values()))
        return Delete(dead + live[::-1], error) if is_safe else Commit()
    return Refuse(error)


def _append(situation: Situation) -> Step | None:
    """Send the rows that the thread lacks, once all that they depend on has been read."""
    rival = unfinished_rival(situation)
    if rival and rival[0].key not in situation.progress.waited_for:
        return Pause(rival)
    progress, planned = situation.progress, new_rows(situation)
    if not planned:
        return None
    if not progress.is_current and not all(new_row.mark.changes_nothing for new_row in planned):
        return CatchUp.IN_FULL
    if step := see_every_version(
        situation, [d.over for d in planned if d.over] + situation.to_retire
    ):
        return step
    suspicious = progress.refusals[planned[0].message.id] >= SUSPICIOUS_REFUSALS
    needs_owner = situation.cached.owner is None and situation.has_owned_ids
    if (suspicious or needs_owner) and not progress.has_read_the_record:
        return Commit(reads_the_record=True)
    if len(planned) > BATCH_ROWS and not situation.wanted.races:
        return Append(planned, held_back=(len(planned) - 1) % BATCH_ROWS + 1)  # For a signpost.
    return _with_a_signpost_if_needed(situation, planned)


def _with_a_signpost_if_needed(situation: Situation, planned: list[NewRow]) -> Step:
    """Put a signpost on the last row if the recent rows have none.

    If the copy is too short to work one out, the call reads more, but only when the thread passes
    a multiple of `SIGNPOST_SPACING`.
    """
    copy, next_index = situation.copy, situation.copy.next_index + len(planned)
    recent = copy.rows[: SIGNPOST_SPACING - len(planned)]
    going = {*situation.to_retire, *(new_row.over for new_row in planned)}
    if next_index < SIGNPOST_SPACING or any(
        row.mark.signpost and row not in going for row in recent
    ):
        return Append(planned)
    if signpost := new_signpost(copy):
        last = planned[-1]
        return Append([*planned[:-1], last._replace(mark=last.mark._replace(signpost=signpost))])
    sent = len(situation.progress.acknowledged) + len(planned)
    if sent < SIGNPOST_SPACING and next_index % SIGNPOST_SPACING >= len(planned):
        return Append(planned)
    if copy.unverified:
        return CatchUp.IN_FULL
    margin = OVERLAP_ROWS if any(row.mark.signpost for row in copy.rows) else 0
    more = sent - len(planned) + 2 * SIGNPOST_SPACING + margin - len(copy.rows)
    return Extend(more) if more > 0 and not copy.is_whole else Append(planned)


def _finish(situation: Situation) -> Step:
    """Make sure that no rollback can take what the call relies on, and report what it did."""
    wanted, copy, progress = situation.wanted, situation.copy, situation.progress
    if not progress.has_had_a_reply:
        return CatchUp.IN_FULL
    # A row from the next index on is of an append that is unfinished, or was refused part-way.
    shared = (
        situation.shared_indexes if progress.verifies and not situation.thread.is_sequential else ()
    )
    at_risk = [
        row for _, row in situation.present if row.index >= copy.next_index or row.index in shared
    ]
    at_risk += (
        [*keepers(situation.thread).values(), *situation.thread.tombstones]
        if progress.verifies
        else []
    )
    if not all(map(situation.is_durable, at_risk)):
        return Commit()
    unstored = Standing.DIFFERENT, Standing.CHANGED, Standing.CONFLICT
    changed = [m.id for m, _, how in situation.differing if how in unstored and not wanted.update]
    differs = set(changed)
    appended = [
        message.id
        for message, row in situation.present
        if message.id in progress.appended
        and message.id not in differs
        and (row.id in progress.row_ids or row.mark.version)
    ]
    result = SaveResult(
        tuple(appended),
        tuple(changed),
        tuple(
            m.id
            for m, _ in situation.present
            if m.id in progress.updated and m.id not in progress.appended
        ),
        tuple(situation.misplaced),
        tuple(message.id for message in situation.left_out),
    )
    return Done(result, situation.present, stuck_rows(situation))
