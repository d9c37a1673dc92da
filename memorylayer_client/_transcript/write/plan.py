"""What a write does next. Every decision of a save, an update or a removal is made from here.

`next_step` is a pure function of what the call wants and the copy of the thread. `loop.py` carries
out the step, records the outcome and asks again, so recovery is no separate path: a failure only
leaves a read owed, and the same rules then go on from what that shows.

The invariants:

1. `Done` needs a reply from this call, and every wanted message held in order or else reported.
2. Only plain new rows are sent on the word of a cached copy. All else waits until this call has
   checked the copy, and an unknown outcome or an unexpected reply is followed by a read.
3. A request with an unknown outcome may land at any later time. Row ids are derived, so the server
   refuses a late append. A doubtful DELETE spends its row id, and nothing may depend on that id.
4. Nothing is deleted to make room. A row goes only if the caller asked for that, or once this call
   has seen both it and a successor that no rollback can take.
5. A repair never changes the order in which a call has said that messages are stored.
6. The copy is extended only while an answer may depend on older rows.
"""

from ..._core.ids import is_addressable
from ..read.copy import BATCH_ROWS, OVERLAP_ROWS, SPARE_ROWS
from ..read.listing import MAX_PAGE
from ..read.signposts import SIGNPOST_SPACING, new_signpost
from ..read.window import is_older, originals_need
from ..rows.marks import Place
from ..rows.ordering import by_index, is_regular
from ..rows.row import Row
from .drafts import SUSPICIOUS_REFUSALS, drafts
from .exclusive import verdict
from .result import SaveResult
from .situation import Situation
from .steps import Append, CatchUp, Commit, Delete, Done, Draft, Extend, ReadStart, Stale, Step

# Go sends a whole transcript again, so an earlier copy of its row can be far down.
_ROWS_SEARCHED_FOR_COPIES = 4 * BATCH_ROWS


def next_step(now: Situation) -> Step:
    for decide in (_read, _search, _append, _delete):
        if (step := decide(now)) is not None:
            return step
    return _finish(now)


def _read(now: Situation) -> Step | None:
    wanted, call = now.wanted, now.call
    if now.copy.is_unread:
        if wanted.only_appends and not (call.owed or call.confirms or call.answered):
            return None
        size = min(len(wanted.messages), BATCH_ROWS if wanted.only_appends else MAX_PAGE)
        return Extend(min(size + len(wanted.named) + SPARE_ROWS, MAX_PAGE))
    return call.owed


def _search(now: Situation) -> Step | None:
    """Read further back while a row that matters may be among the unread ones."""
    wanted, copy, call, thread = now.wanted, now.copy, now.call, now.thread
    if copy.is_whole or copy.is_unread:
        return None
    further = _further(now)
    unknown = [message for message in now.absent if not thread.knows(message.id)]
    if wanted.clears or any(call.refusals[m.id] >= SUSPICIOUS_REFUSALS for m in unknown[:1]):
        return further
    own = [row for name, row in call.acknowledged.items() if not _shows(thread.live.get(name), row)]
    own += call.deleted.values() if call.verify else ()
    if any(row.index < copy.floor for row in own):
        return further
    # Overlapping appends, or a slow replica's, may be listed further down than the copy goes.
    if call.is_current and not is_regular(sorted(copy.rows[:SPARE_ROWS], key=by_index), copy.count):
        own += copy.rows[:1]
    written = [Place(row.time, row.index) for row in own if row.key not in call.deleted]
    if more := copy.shortfall(written, wary=True):
        return Extend(more)
    if call.confirms and (more := originals_need(copy, [row for _, row in now.held])):
        return Extend(more)
    if (
        call.is_current
        and now.misplaced
        and (more := copy.shortfall(row.place for _, row in now.held))
    ):
        return Extend(more)  # The report must name all that are out of order.
    for name in wanted.named:
        row, retirement = thread.live.get(name), thread.retired.get(name)
        lowest = row.index if row else retirement.position if retirement else -1
        if lowest < copy.floor and (row or retirement or name not in call.gone):
            return further
    if wanted.replaces:
        # A message that is brought back, or updated, was stored no earlier than it was made.
        return further if any(is_older(m, copy.rows[-1].time) for m in unknown) else None
    if not unknown or wanted.only_appends or now.skipped:
        return None
    # Only what follows a known message is sure to be new.
    first = next(n for n, message in enumerate(now.messages) if message is unknown[0])
    if any(map(now.anchors, now.messages[:first])):
        return None
    if unknown[0].role == "system" and not call.has_start and any(map(now.anchors, now.messages)):
        return ReadStart()
    return further


def _shows(live: Row | None, own: Row) -> bool:
    return live is not None and live.rank >= own.rank


def _append(now: Situation) -> Step | None:
    wanted, call = now.wanted, now.call
    if wanted.must_exist and not now.held:
        return Stale(f"it has no message {wanted.messages[0].id!r}")
    if wanted.exclusive and (objection := verdict(now)):
        return objection
    if not (planned := drafts(now)):
        return None
    if not call.is_current and not all(draft.mark.changes_nothing for draft in planned):
        return CatchUp.IN_FULL
    if step := _see_every_version(now, [d.over for d in planned if d.over] + now.victims):
        return step
    suspicious = call.refusals[planned[0].message.id] >= SUSPICIOUS_REFUSALS
    needs_owner = now.cached.owner is None and now.has_owned_ids
    if (suspicious or needs_owner) and not call.described:
        return Commit(describe=True)
    if len(planned) > BATCH_ROWS and not wanted.exclusive:
        return Append(planned, held_back=(len(planned) - 1) % BATCH_ROWS + 1)  # For a signpost.
    return _with_a_signpost_if_due(now, planned)


def _with_a_signpost_if_due(now: Situation, planned: list[Draft]) -> Step:
    """One takes reads only if the thread passes a round count, and only of the last few rows."""
    copy, count = now.copy, now.copy.count + len(planned)
    if count < SIGNPOST_SPACING or copy.is_unread or planned[0].is_trial:
        return Append(planned)
    if any(row.mark.signpost for row in copy.rows[: SIGNPOST_SPACING - len(planned)]):
        return Append(planned)
    if signpost := new_signpost(copy):
        last = planned[-1]
        return Append([*planned[:-1], last._replace(mark=last.mark._replace(signpost=signpost))])
    sent = len(now.call.acknowledged) + len(planned)
    if sent < SIGNPOST_SPACING and count % SIGNPOST_SPACING >= len(planned):
        return Append(planned)
    if copy.unverified:
        return CatchUp.IN_FULL
    margin = OVERLAP_ROWS if any(row.mark.signpost for row in copy.rows) else 0
    more = sent - len(planned) + 2 * SIGNPOST_SPACING + margin - len(copy.rows)
    return Extend(more) if more > 0 and not copy.is_whole else Append(planned)


def _delete(now: Situation) -> Step | None:
    """Delete what the caller asked for, and finish the tidying that earlier writes have left."""
    wanted, copy, call, thread = now.wanted, now.copy, now.call, now.thread
    if step := _see_what_the_last_write_changed(now):
        return step
    if not (thread.dead or wanted.named or wanted.clears):
        return None
    asked = _asked_to_go(now)
    going = {row.message_id for row in asked}
    # Another client's second copy is its own affair, unless the message has changed or is to go.
    dead = [
        (row, successor)
        for row, successor in thread.dead
        if row.has_derived_id
        or row.message_id in going
        or (row.message_id, row.rank) != (successor.message_id, successor.rank)
    ]
    named = [thread.live[name] for name in {*wanted.named, *call.updated} if name in thread.live]
    if step := _see_every_version(now, named) or _search_for_copies(now, asked):
        return step
    # The oldest version goes first, and a mark last: an interruption must bring nothing back.
    # Live rows go newest first, so that it leaves the start of the conversation.
    doomed = [row for row, _ in sorted(dead, key=lambda pair: bool(pair[0].mark.retires))]
    doomed = [row for row in doomed + asked[::-1] if is_addressable(row.id)]
    if not doomed:
        return None
    if not call.is_current:
        return CatchUp.IN_FULL
    # A mark may go only once nothing that it hides is left.
    going_rows = set(doomed)
    if any(r.by in going_rows and r.position < copy.floor for r in thread.retired.values()):
        return _further(now)
    successors = [successor for row, successor in dead if row.message_id not in going]
    return Delete(doomed) if all(map(now.is_durable, successors)) else Commit()


def _see_what_the_last_write_changed(now: Situation) -> Step | None:
    """It may have been killed before it tidied. What lies further away waits for a longer copy."""
    copy, own = now.copy, now.call.row_ids
    earlier = (row for row in copy.rows[: len(own) + 1] if row.id not in own)
    changed = []
    for row in earlier:  # Of what a mark retires, all but the last were handed on to it.
        changed += [position for _, position in row.mark.retires.values()][-1:]
        changed += [] if row.mark.over is None else [row.mark.over]
    distance = copy.floor - min(changed, default=copy.floor)
    return Extend(distance) if 0 < distance <= MAX_PAGE - len(copy.rows) else None


def _asked_to_go(now: Situation) -> list[Row]:
    wanted, rows = now.wanted, now.thread.rows
    if wanted.clears:
        # What is appended while a clear is under way stays.
        begun = now.call.deleting
        return [row for row in rows if not begun or not row.id or row.message_id in begun]
    if wanted.removes:
        found = [now.thread.live[name] for name in wanted.removes if name in now.thread.live]
        return sorted(found, key=lambda row: now.thread.order[row.message_id])
    return now.victims  # With no message left to carry a mark, a replacement is a removal.


def _search_for_copies(now: Situation, asked: list[Row]) -> Step | None:
    if not asked or now.copy.is_whole:
        return None
    order = now.thread.order
    foreign = [row for row in asked if not row.has_derived_id and row.id != row.message_id]
    if not foreign:
        # An append that was repeated under another row id stands just behind its first copy.
        return Extend(SPARE_ROWS) if order[asked[0].message_id] < SPARE_ROWS // 2 else None
    has_copies = any(row.rank == other.rank for row, other in now.thread.dead)
    lacking = _ROWS_SEARCHED_FOR_COPIES - order[foreign[0].message_id]
    if has_copies or lacking > 0:
        return Extend(len(now.copy.rows) if has_copies else lacking)
    return None


def _finish(now: Situation) -> Step:
    wanted, copy, call = now.wanted, now.copy, now.call
    if not call.answered:
        return CatchUp.IN_FULL
    # A row at or above the count belongs to an append that is unfinished, or was refused part-way.
    at_risk = (row for _, row in now.held if call.confirms or row.index >= copy.count)
    if not all(map(now.is_durable, at_risk)):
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
        tuple(message.id for message in now.messages if message.id in now.thread.retired),
    )
    return Done(result, _asked_to_go(now))


def _further(now: Situation) -> Step:
    return Extend(max(len(now.copy.rows), BATCH_ROWS))


def _see_every_version(now: Situation, rows: list[Row]) -> Step | None:
    """Reach any earlier versions of these live rows that their writers did not tidy away."""
    names = {row.message_id for row in rows}
    versions = rows + [row for row, _ in now.thread.dead if row.message_id in names]
    earlier = [row.mark.over for row in versions if row.mark.over is not None]
    return _further(now) if min(earlier, default=now.copy.floor) < now.copy.floor else None
