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


def search(situation: Situation) -> Step | None:
    """Read further back while a row that matters may be among the unread ones."""
    if situation.copy.is_whole:
        return None
    if situation.wanted.clears:
        return further(situation)
    return _for_own_rows(situation) or _for_named_rows(situation) or _for_listed_messages(situation)


def further(situation: Situation) -> Step:
    return Extend(max(len(situation.copy.rows), BATCH_ROWS))


def see_every_version(situation: Situation, rows: list[Row]) -> Step | None:
    """Reach any earlier versions of these live rows that their writers did not tidy away."""
    names = {row.message_id for row in rows}
    versions = rows + [row for row, _ in situation.thread.dead if row.message_id in names]
    earlier = [row.mark.over for row in versions if row.mark.over is not None]
    return (
        further(situation)
        if min(earlier, default=situation.copy.floor) < situation.copy.floor
        else None
    )


def _for_own_rows(situation: Situation) -> Step | None:
    copy, progress, live = situation.copy, situation.progress, situation.thread.live
    tombstones = {row.key for row in situation.thread.tombstones}
    own = [row for name, row in progress.acknowledged.items() if not _shows(live.get(name), row)]
    own = [row for row in own if row.key not in tombstones] + list(progress.deleted_rows.values())
    if any(row.index < copy.floor for row in own):
        return further(situation)
    # Overlapping appends, or a slow replica's, may be listed further down than the copy goes.
    if progress.is_current and not is_regular(
        sorted(copy.rows[:SPARE_ROWS], key=by_index), copy.next_index
    ):
        own += copy.rows[:1]
    written = [Place(row.time, row.index) for row in own if row.key not in progress.deleted_rows]
    more = copy.shortfall(written, with_margin=True)
    more = more or originals_need(copy, [live[name] for name in progress.appended if name in live])
    if not more and progress.is_current and situation.misplaced:
        more = copy.shortfall(
            row.place for _, row in situation.present
        )  # The report must name them all.
    return Extend(more) if more else None


def _shows(live: Row | None, own: Row) -> bool:
    return live is not None and live.rank >= own.rank


def _for_named_rows(situation: Situation) -> Step | None:
    copy, thread = situation.copy, situation.thread
    for name in situation.wanted.named:
        row, retirement = thread.live.get(name), thread.retired.get(name)
        if (row.index if row else retirement.position if retirement else -1) < copy.floor:
            return further(situation)
    # A summary of them, or the neighbour of their replacement, can stand anywhere after them.
    is_placed_below = any(row.position < copy.floor for row in situation.rewritten)
    if is_placed_below and (situation.wanted.replaces or unread_part(copy).has_summary):
        return further(situation)
    if any(
        row and row.position < copy.floor for row in map(thread.live.get, situation.wanted.behind)
    ):
        return further(situation)
    return _for_copies(situation, situation.to_retire) if situation.to_retire else None


def _for_copies(situation: Situation, to_retire: list[Row]) -> Step | None:
    order = situation.thread.order
    foreign = [row for row in to_retire if not row.has_derived_id and row.id != row.message_id]
    if not foreign:
        # An append that was repeated under another row id stands just behind its first copy.
        return Extend(SPARE_ROWS) if order[to_retire[0].message_id] < SPARE_ROWS // 2 else None
    has_copies = any(row.rank == other.rank for row, other in situation.thread.dead)
    lacking = _ROWS_SEARCHED_FOR_COPIES - order[foreign[0].message_id]
    if has_copies or lacking > 0:
        return Extend(len(situation.copy.rows) if has_copies else lacking)
    return None


def _is_listed_out_of_turn(situation: Situation) -> bool:
    """Then what follows a message can be listed further down than that is."""
    if situation.thread.is_sequential:
        return False
    return not is_regular(
        sorted(situation.copy.rows[:OVERLAP_ROWS], key=by_index), situation.copy.next_index
    )


def _for_listed_messages(situation: Situation) -> Step | None:
    wanted, copy, progress = situation.wanted, situation.copy, situation.progress
    unknown = [
        message for message in situation.to_append if message.id not in situation.thread.retired
    ]
    if any(progress.refusals[message.id] >= SUSPICIOUS_REFUSALS for message in unknown[:1]):
        return further(situation)
    if wanted.replaces:
        # A message that is brought back, or updated, was stored no earlier than it was made.
        return further(situation) if any(is_older(m, copy.rows[-1].time) for m in unknown) else None
    if wanted.only_appends or wanted.behind:
        return None
    unseen = [
        message for message in situation.left_out if message.id not in situation.thread.retired
    ]
    bases = filter(None, map(wanted.basis_of, unseen))
    more = copy.shortfall(basis.revision.place for basis in bases)
    if not more and unknown and not situation.skipped:
        # Only what follows a known message is sure to be new.
        first = next(n for n, message in enumerate(situation.messages) if message is unknown[0])
        anchor = next(filter(situation.anchors, reversed(situation.messages[:first])), None)
        if anchor is None:
            more = max(len(copy.rows), BATCH_ROWS)
        elif (row := situation.thread.live.get(anchor.id)) and _is_listed_out_of_turn(situation):
            more = copy.shortfall([row.place], with_margin=True)
    if not more:
        return None
    first_unseen = next(m for m in situation.messages if not situation.thread.knows(m.id))
    if (
        first_unseen.role == "system"
        and not progress.has_start
        and any(map(situation.anchors, situation.messages))
    ):
        return ReadStart()
    return Extend(more)
