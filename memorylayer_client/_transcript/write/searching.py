"""How far back a write has to read.

The copy holds only the thread's end, so a message that it lacks may be new or may be further back.
Each function here returns the read that would settle one such doubt, or None if there is none.
"""

from ..read.copy import BATCH_ROWS, OVERLAP_ROWS, SPARE_ROWS
from ..read.signposts import unread_part
from ..read.window import originals_need
from ..rows.marks import Place
from ..rows.ordering import by_index, is_regular
from ..rows.row import Row, is_older
from .situation import Situation
from .steps import SUSPICIOUS_REFUSALS, Extend, ReadStart, Step

# Go sends a whole transcript again, so an earlier copy of its row can be far down.
_ROWS_SEARCHED_FOR_COPIES = 4 * BATCH_ROWS


def search(now: Situation) -> Step | None:
    """Read further back while a row that matters may be among the unread ones."""
    if now.copy.is_whole:
        return None
    if now.wanted.clears:
        return further(now)
    return _for_own_rows(now) or _for_named_rows(now) or _for_listed_messages(now)


def further(now: Situation) -> Step:
    return Extend(max(len(now.copy.rows), BATCH_ROWS))


def see_every_version(now: Situation, rows: list[Row]) -> Step | None:
    """Reach any earlier versions of these live rows that their writers did not tidy away."""
    names = {row.message_id for row in rows}
    versions = rows + [row for row, _ in now.thread.dead if row.message_id in names]
    earlier = [row.mark.over for row in versions if row.mark.over is not None]
    return further(now) if min(earlier, default=now.copy.floor) < now.copy.floor else None


def _for_own_rows(now: Situation) -> Step | None:
    copy, call, live = now.copy, now.call, now.thread.live
    tombstones = {row.key for row in now.thread.tombstones}
    own = [row for name, row in call.acknowledged.items() if not _shows(live.get(name), row)]
    own = [row for row in own if row.key not in tombstones] + list(call.deleted_rows.values())
    if any(row.index < copy.floor for row in own):
        return further(now)
    # Overlapping appends, or a slow replica's, may be listed further down than the copy goes.
    if call.is_current and not is_regular(
        sorted(copy.rows[:SPARE_ROWS], key=by_index), copy.next_index
    ):
        own += copy.rows[:1]
    written = [Place(row.time, row.index) for row in own if row.key not in call.deleted_rows]
    more = copy.shortfall(written, with_margin=True)
    more = more or originals_need(copy, [live[name] for name in call.appended if name in live])
    if not more and call.is_current and now.misplaced:
        more = copy.shortfall(row.place for _, row in now.present)  # The report must name them all.
    return Extend(more) if more else None


def _shows(live: Row | None, own: Row) -> bool:
    return live is not None and live.rank >= own.rank


def _for_named_rows(now: Situation) -> Step | None:
    copy, thread = now.copy, now.thread
    for name in now.wanted.named:
        row, retirement = thread.live.get(name), thread.retired.get(name)
        if (row.index if row else retirement.position if retirement else -1) < copy.floor:
            return further(now)
    # A summary of them, or the neighbour of their replacement, can stand anywhere after them.
    is_placed_below = any(row.position < copy.floor for row in now.rewritten)
    if is_placed_below and (now.wanted.replaces or unread_part(copy).has_summary):
        return further(now)
    if any(row and row.position < copy.floor for row in map(thread.live.get, now.wanted.behind)):
        return further(now)
    return _for_copies(now, now.to_retire) if now.to_retire else None


def _for_copies(now: Situation, to_retire: list[Row]) -> Step | None:
    order = now.thread.order
    foreign = [row for row in to_retire if not row.has_derived_id and row.id != row.message_id]
    if not foreign:
        # An append that was repeated under another row id stands just behind its first copy.
        return Extend(SPARE_ROWS) if order[to_retire[0].message_id] < SPARE_ROWS // 2 else None
    has_copies = any(row.rank == other.rank for row, other in now.thread.dead)
    lacking = _ROWS_SEARCHED_FOR_COPIES - order[foreign[0].message_id]
    if has_copies or lacking > 0:
        return Extend(len(now.copy.rows) if has_copies else lacking)
    return None


def _is_listed_out_of_turn(now: Situation) -> bool:
    """Then what follows a message can be listed further down than that is."""
    if now.thread.is_sequential:
        return False
    return not is_regular(sorted(now.copy.rows[:OVERLAP_ROWS], key=by_index), now.copy.next_index)


def _for_listed_messages(now: Situation) -> Step | None:
    wanted, copy, call = now.wanted, now.copy, now.call
    unknown = [message for message in now.to_append if message.id not in now.thread.retired]
    if any(call.refusals[message.id] >= SUSPICIOUS_REFUSALS for message in unknown[:1]):
        return further(now)
    if wanted.replaces:
        # A message that is brought back, or updated, was stored no earlier than it was made.
        return further(now) if any(is_older(m, copy.rows[-1].time) for m in unknown) else None
    if wanted.only_appends or wanted.behind:
        return None
    unseen = [message for message in now.left_out if message.id not in now.thread.retired]
    bases = filter(None, map(wanted.basis_of, unseen))
    more = copy.shortfall(basis.revision.place for basis in bases)
    if not more and unknown and not now.skipped:
        # Only what follows a known message is sure to be new.
        first = next(n for n, message in enumerate(now.messages) if message is unknown[0])
        anchor = next(filter(now.anchors, reversed(now.messages[:first])), None)
        if anchor is None:
            more = max(len(copy.rows), BATCH_ROWS)
        elif (row := now.thread.live.get(anchor.id)) and _is_listed_out_of_turn(now):
            more = copy.shortfall([row.place], with_margin=True)
    if not more:
        return None
    first_unseen = next(m for m in now.messages if not now.thread.knows(m.id))
    if first_unseen.role == "system" and not call.has_start and any(map(now.anchors, now.messages)):
        return ReadStart()
    return Extend(more)
