"""What a write does next. Every decision of a save, an update or a removal is made from here.

`next_step` is a pure function of what the call wants and what is known. `loop.py` carries out the
step, records the outcome and asks again, so recovery is no separate path: a failure only leaves
knowledge in doubt, and the same rules then lead to a read.

The invariants:

1. `Done` needs a reply from this call, and every wanted message held in order or else reported.
2. Nothing is decided on doubtful knowledge. An unknown outcome or an unexpected reply is followed
   by a read, and rows that have vanished are believed gone only when a second read agrees.
3. A request with an unknown outcome may land at any later time. Row ids are derived, so the server
   refuses a late append. A doubtful DELETE spends its row id, and nothing may depend on that id.
4. Nothing is deleted to make room. A row goes only if the caller asked for that, or once this call
   has seen both it and a successor that no rollback can take.
5. A repair never changes the order of the messages that are stored.
6. Reads go backward from the thread's end, and stop when they have the answer.
"""

from collections.abc import Iterable

from .._core.ids import is_addressable
from .drafts import SUSPICIOUS_REFUSALS, drafts
from .exclusive import later_rows, verdict
from .reading import OVERLAP_ROWS, SPARE_ROWS, is_older
from .result import SaveResult
from .rows.row import Row
from .situation import Situation
from .steps import Append, Commit, Delete, Done, Draft, Read, ReadEarlier, Stale, Step
from .table import BATCH_ROWS

# Go sends a whole transcript again, so an earlier copy of its row can be far down.
_ROWS_SEARCHED_FOR_COPIES = 4 * BATCH_ROWS
_MAX_SINGLE_READS = 4
_OPENING_ROWS = 8


def next_step(now: Situation) -> Step:
    return _ordinary_turn(now) or step_by_the_rules(now)


def step_by_the_rules(now: Situation) -> Step:
    return _catch_up(now) or _search(now) or _append(now) or _delete(now) or _finish(now)


def _ordinary_turn(now: Situation) -> Step | None:
    """The rules' answer, for less CPU, when new messages follow the last save and all goes well."""
    call, view, memory = now.call, now.view, now.memory
    follows_last_save = now.skipped and now.messages and now.known.due is None
    met_trouble = call.careful or call.read_ranges or memory.spent or view.dead
    if not follows_last_save or met_trouble or memory.plain_ids_are_taken or view.has_owned_ids:
        return None
    if len(now.absent) == len(now.messages):
        return Append([Draft(message, message.id) for message in now.absent])
    if len(call.acknowledged) == len(now.messages):
        return Done(SaveResult(tuple(call.acknowledged)), [])
    return None


def _catch_up(now: Situation) -> Step | None:
    wanted, known, call = now.wanted, now.known, now.call
    if not call.reads:
        return None
    if known.floor is None:
        size = min(len(wanted.messages), BATCH_ROWS) if wanted.unread else len(wanted.messages)
        return ReadEarlier(size + len(wanted.named) + SPARE_ROWS)
    if known.due is not None:
        return Read(known.due)
    if wanted.exclusive or wanted.named or wanted.clears or wanted.unread:
        return _read_the_end(now)
    return _see(now, [row.index for _, row in now.held if now.is_forgotten(row)])


def _search(now: Situation) -> Step | None:
    """Read further back while a message that matters may be among the unread rows."""
    wanted, known, call, view = now.wanted, now.known, now.call, now.view
    if not known.floor or not call.reads:
        return None
    further = _further(now)
    unknown = [message for message in now.absent if not view.knows(message.id)]
    if any(call.refusals[message.id] >= SUSPICIOUS_REFUSALS for message in unknown[:1]):
        return further
    if wanted.clears:
        return further
    for name in wanted.named:
        row, retirement = view.live.get(name), view.retired.get(name)
        lowest = row.index if row else retirement.position if retirement else -1
        if lowest < known.floor and (row or retirement or name not in call.gone):
            return further
    if wanted.replaces and known.depth:
        # A message that is brought back, or updated, was stored no earlier than it was made.
        oldest = known.rows[-known.depth].time
        return further if any(is_older(message, oldest) for message in unknown) else None
    if not unknown or wanted.unread or wanted.replaces or now.skipped:
        return None
    # Only what follows a known message is sure to be new.
    first = next(n for n, message in enumerate(now.messages) if message is unknown[0])
    if any(map(now.anchors, now.messages[:first])):
        return None
    if unknown[0].role == "system" and not call.has_read(0) and any(map(now.anchors, now.messages)):
        return Read(0, _OPENING_ROWS)  # A model's context opens with the thread's first messages.
    return further


def _append(now: Situation) -> Step | None:
    wanted, call = now.wanted, now.call
    if call.reads and wanted.unread:
        # An append stores again what others have removed, so it takes nothing on trust.
        carriers = [now.view.retired[m.id].by for m in now.messages if m.id in now.view.retired]
        rows = [row for message, row in now.held if message.id not in call.acknowledged]
        if step := _see(now, [row.index for row in rows + carriers]):
            return step
    if wanted.exclusive or wanted.update:
        rows = [row for _, row in now.held] + (later_rows(now) if wanted.exclusive else [])
        if step := _see(now, [row.index for row in rows if now.is_forgotten(row)]):
            return step
    if wanted.must_exist and not now.held:
        return Stale(f"it has no message {wanted.messages[0].id!r}")
    if wanted.exclusive and (objection := verdict(now)):
        return objection
    planned = drafts(now)
    superseded = [draft.over for draft in planned if draft.over] + now.victims
    if superseded and (step := _see_every_version(now, superseded)):
        return step
    if not planned:
        return None
    suspicious = call.refusals[planned[0].message.id] >= SUSPICIOUS_REFUSALS
    needs_owner = now.memory.owner is None and now.view.has_owned_ids
    if (suspicious or needs_owner) and not call.described:
        return Commit(describe=True)
    return Append(planned)


def _delete(now: Situation) -> Step | None:
    """Delete what the caller asked for, and finish the tidying of any change that is in sight."""
    wanted, known, call, view = now.wanted, now.known, now.call, now.view
    if not call.reads or not (view.dead or wanted.named or wanted.clears or call.deleted):
        return None
    asked = _asked_to_go(now)
    going = {row.message_id for row in asked}
    # Another client's second copy is its own affair, unless the message has changed or is to go.
    dead = [
        (row, successor)
        for row, successor in view.dead
        if row.has_derived_id
        or row.message_id in going
        or (row.message_id, row.rank) != (successor.message_id, successor.rank)
    ]
    named = set(wanted.named) | call.updated
    if step := _see_every_version(now, [view.live[name] for name in named if name in view.live]):
        return step
    if step := _search_for_copies(now, asked):
        return step
    # The oldest version goes first, and a mark last: an interruption must bring nothing back.
    # Live rows go newest first, so that it leaves the start of the conversation.
    doomed = [row for row, _ in sorted(dead, key=lambda pair: bool(pair[0].mark.retires))]
    doomed = [row for row in doomed + asked[::-1] if is_addressable(row.id)]
    if not doomed:
        return _see(now, [row.index for row in call.deleted.values()] if call.verify else [])
    last_marks = set(doomed)
    for retirement in view.retired.values():
        if retirement.by in last_marks and retirement.position < (known.floor or 0):
            return _further(now)
    successors = [successor for row, successor in dead if row.message_id not in going]
    if step := _see(now, [row.index for row in doomed + successors]):
        return step
    return Delete(doomed) if all(map(known.is_sure, successors)) else Commit()


def _asked_to_go(now: Situation) -> list[Row]:
    wanted, rows = now.wanted, now.view.rows
    if wanted.clears:
        # What is appended while a clear is under way stays.
        begun = now.call.deleting
        return [row for row in rows if not begun or not row.id or row.message_id in begun]
    if wanted.removes:
        found = [now.view.live[name] for name in wanted.removes if name in now.view.live]
        return sorted(found, key=lambda row: now.view.order[row.message_id])
    return now.victims  # With no message left to carry a mark, a replacement is a removal.


def _search_for_copies(now: Situation, asked: list[Row]) -> Step | None:
    if not asked or not now.known.floor:
        return None
    order = now.view.order
    foreign = [row for row in asked if not row.has_derived_id and row.id != row.message_id]
    if not foreign:
        # An append that was repeated under another row id stands just behind its first copy.
        return ReadEarlier(SPARE_ROWS) if order[asked[0].message_id] < SPARE_ROWS // 2 else None
    has_copies = any(row.rank == other.rank for row, other in now.view.dead)
    lacking = _ROWS_SEARCHED_FOR_COPIES - order[foreign[0].message_id]
    if has_copies or lacking > 0:
        return ReadEarlier(now.known.depth if has_copies else lacking)
    return None


def _finish(now: Situation) -> Step:
    wanted, known, call, view = now.wanted, now.known, now.call, now.view
    if not call.answered:
        return Read(known.end())
    # A row at or above the count belongs to an append that is unfinished, or was refused part-way.
    at_risk = (row for _, row in now.held if call.careful or row.index >= known.count)
    if call.reads and not all(map(known.is_sure, at_risk)):
        return Commit()
    changed = [] if wanted.update else [message.id for message, _ in now.differing]
    differs = set(changed)
    appended = [
        message.id
        for message, row in now.held
        if message.id in call.appended
        and message.id not in differs
        and (row.id in call.row_ids or row.mark.version)
    ]
    result = SaveResult(
        tuple(appended),
        tuple(changed),
        tuple(m.id for m, _ in now.held if m.id in call.updated and m.id not in call.appended),
        tuple(now.misplaced),
        tuple(message.id for message in now.messages if message.id in view.retired),
    )
    return Done(result, _asked_to_go(now))


def _further(now: Situation) -> Step:
    return ReadEarlier(max(now.known.depth, BATCH_ROWS))


def _read_the_end(now: Situation) -> Step | None:
    known, call = now.known, now.call
    if not call.has_read_the_end:
        return Read(known.end(wide=True))
    if known.ends_regularly:
        return None
    if known.floor and known.floor == known.end(wide=True):
        return ReadEarlier(OVERLAP_ROWS)
    return None if call.has_read(known.end(wide=True)) else Read(known.end(wide=True))


def _see_every_version(now: Situation, rows: list[Row]) -> Step | None:
    """See these live rows afresh, and any earlier versions that their writers did not tidy away."""
    if any(row.index < (now.known.floor or 0) for row in rows):
        return _further(now)  # A later version may be in between.
    names = {row.message_id for row in rows}
    versions = rows + [row for row, _ in now.view.dead if row.message_id in names]
    earlier = [row.mark.over for row in versions if row.mark.over is not None]
    return _see(now, [row.index for row in rows] + earlier)


def _see(now: Situation, indexes: Iterable[int]) -> Step | None:
    """Make sure that this call has read these indexes, and the end, where marks would be."""
    unseen = sorted({index for index in indexes if not now.call.has_read(index)})
    if not unseen:
        return None
    end = now.known.end()
    if len(unseen) > _MAX_SINGLE_READS or unseen[0] >= end - SPARE_ROWS:
        return Read(min(unseen[0], end))
    return Read(unseen[0], 2) if now.call.has_read_the_end else Read(end)
