"""The marks that take messages out, and the rows that keep them.

A mark is never dropped, short of a clear. It goes on a message's row where one can take it, so that
other clients see only messages, and otherwise on a tombstone.
"""

from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter

from ..._core.ids import digest
from ..._messages.message import ChatMessage
from ..._messages.parts import ControlPart
from ..read.copy import OVERLAP_ROWS
from ..rows.late_rows import is_cleared, was_sent_before
from ..rows.marks import Mark, Seen
from ..rows.ordering import Transcript
from ..rows.roles import covered_id
from ..rows.row import Row
from .situation import Situation
from .steps import NewRow
from .versions import next_version

Retires = Mapping[str, tuple[int, int]]

# For one row's marks, and for a message that is written again just to carry some.
MARK_BYTES = 200_000
_BYTES_BESIDE_AN_ID = 16


def clearing(situation: Situation) -> list[NewRow]:
    """Return a clear's tombstone, unless the thread shows that it has taken effect."""
    thread, through = situation.thread, _all_seen(situation)
    if (
        thread.cleared
        and situation.progress.cleared
        and thread.cleared >= situation.progress.cleared
    ):
        return []
    marks = (retirement.by for retirement in thread.retired.values())
    if any(is_cleared(row, through) for row in thread.rows) or any(
        was_sent_before(row, through) for row in marks
    ):
        name = ["clear", through.time.isoformat(), through.next_index]
        return [_tombstone("cleared", name, Mark(seen=through, cleared=through))]
    return []


def _all_seen(situation: Situation) -> Seen:
    """Return what includes every row of a whole copy, and all that their writers had seen."""
    points = [situation.copy.seen]
    for row in situation.copy.rows:
        points += [Seen(max(row.time, row.place.time), row.index + 1), row.mark.seen or points[0]]
    if earlier := situation.thread.cleared:
        points.append(Seen(earlier.time, earlier.next_index + 1))
    return Seen(max(point.time for point in points), max(point.next_index for point in points))


def stale_summaries(situation: Situation) -> list[Row]:
    """Return the summaries that cover a message which the call changes or takes out."""
    if (first := situation.first_change) is None:
        return []
    progress, live = situation.progress, situation.thread.live
    written = progress.appended.union(
        progress.updated, (message.id for message, _ in situation.updates)
    )
    found = []
    for row in situation.thread.rows:
        if row.message and (name := covered_id(row.message)) and row.message_id not in written:
            if name in live:
                found += [row] if live[name].place >= first else []
            elif name in situation.thread.retired and row.place > first:
                found.append(row)
    return found


def retiring(situation: Situation, found: list[NewRow], to_retire: list[Row]) -> list[NewRow]:
    """Return the new rows with a mark for the victims, and for those that the victims had marked.

    It is on the last row if the call replaces, so that old messages go only once all new ones are
    stored. Otherwise it is on the first, so that no summary outlives a change.
    """
    retires = {row.message_id: (row.mark.life, row.position) for row in to_retire}
    retires = {**retires, **unkept(situation.thread, to_retire)}
    if not found:
        last = to_retire[-1]
        return _carrying(
            situation, None, retires, to_retire, ["retires", last.id, last.time.isoformat()]
        )
    at = len(found) - 1 if situation.to_retire else 0
    rows = _carrying(situation, found[at], retires, to_retire, None)
    return found[:at] + rows + found[at + 1 :]


def keeping_marks(situation: Situation, going: Collection[Row] = ()) -> list[NewRow]:
    """Return rows for the marks that only dead rows have, or `going` ones, or small tombstones."""
    if not situation.thread.retired:
        return []
    if retires := unkept(situation.thread, going):
        return _carrying(situation, None, retires, going, None)
    if (
        going
        or not situation.thread.tombstones
        or (survivor := _survivor(situation, going)) is None
    ):
        return []
    kept = keepers(situation.thread)
    for tombstone in situation.thread.tombstones:
        if survivor.over and not _stays_in_spite_of(situation, survivor.over, tombstone):
            continue
        retires = {name: one for name, one in tombstone.mark.retires.items() if name in kept}
        retires = {name: one for name, one in retires.items() if kept[name] is tombstone}
        if retires and _size(retires) + _size(survivor.mark.retires) <= MARK_BYTES:
            return _carrying(situation, survivor, retires, going, None)
    return []


def keepers(thread: Transcript, going: Collection[Row] = ()) -> dict[str, Row]:
    """Return for each retired message the last row with its mark, other than those going.

    A tombstone before a going row will not do: another writer may be deleting it for that row.
    """
    rows = thread.tombstones + thread.rows if thread.retired else []
    kept: dict[str, Row] = {}
    leaving = set(going)
    for row in sorted((row for row in rows if row.mark.retires), key=attrgetter("index", "time")):
        for name, retirement in row.mark.retires.items():
            if name in thread.retired and retirement == thread.retired[name][:2]:
                if row not in leaving:
                    kept[name] = row
                elif name in kept and kept[name].mark.is_tombstone:
                    del kept[name]
    return kept


def unkept(thread: Transcript, going: Collection[Row]) -> Retires:
    """Return the retirements that no row would record once the rows `going` have been deleted."""
    kept = keepers(thread, going)
    return {n: (one.life, one.position) for n, one in thread.retired.items() if n not in kept}


def _survivor(situation: Situation, going: Collection[Row]) -> NewRow | None:
    """Return the last message that stays, written again. The others' order then does not change."""
    leaving = set(going)
    row = next((row for row in reversed(situation.thread.rows) if row not in leaving), None)
    # A row that was not written through the spec is known to its writer by the row's own id.
    if row is None or row.message is None or row.size > MARK_BYTES or row.id == row.message_id:
        return None
    return (
        None
        if _may_be_taken_back(situation, row)
        else next_version(situation, row, row.message, is_copy=True)
    )


def _may_be_taken_back(situation: Situation, row: Row) -> bool:
    """Whether it is an exclusive save's or a replacement's, and another append slipped in first."""
    seen, first_index = row.mark.seen, row.index - row.mark.number
    if seen is None or seen.next_index == first_index or row.mark.version:
        return False
    batch = (one for one in situation.copy.rows[:OVERLAP_ROWS] if one.time == row.time)
    return any(one.id.startswith(("mlr2_", "mlo2_")) for one in batch)


def _stays_in_spite_of(situation: Situation, row: Row, tombstone: Row) -> bool:
    """Whether the row's writer knows of the tombstone. If not, it may yet find its list stale."""
    seen = row.mark.seen
    is_ours = row.id in situation.progress.row_ids and row.message_id in situation.progress.appended
    return is_ours or seen is None or seen.includes(tombstone.time, tombstone.index + 1)


def _carrying(
    situation: Situation,
    carrier: NewRow | None,
    retires: Retires,
    going: Collection[Row],
    name: list[object] | None,
) -> list[NewRow]:
    """Return the carrier, or else a survivor, with the marks, and tombstones for what is left."""
    pieces, found = list(_pieces(retires)), [carrier] if carrier else []
    carrier = carrier or _survivor(situation, going)
    if carrier and _size(carrier.mark.retires) + _size(pieces[0]) <= MARK_BYTES:
        mark = carrier.mark._replace(retires={**carrier.mark.retires, **pieces.pop(0)})
        found = [carrier._replace(mark=mark)]
    name = name or ["keeps", situation.copy.seen.time.isoformat()]
    return found + [
        _tombstone("removed", [*name, digest(*piece)], Mark(retires=piece)) for piece in pieces
    ]


def _size(retires: Retires) -> int:
    return sum(2 * len(name.encode()) + _BYTES_BESIDE_AN_ID for name in retires)


def _pieces(retires: Retires) -> Iterator[Retires]:
    piece: dict[str, tuple[int, int]] = {}
    size = 0
    for name, retirement in retires.items():
        if (size := size + _size({name: retirement})) > MARK_BYTES and piece:
            yield piece
            piece, size = {}, _size({name: retirement})
        piece[name] = retirement
    yield piece


def _tombstone(kind: str, name: list[object], mark: Mark) -> NewRow:
    """The spec tells other clients to ignore a control part of a kind that they do not know."""
    part = ControlPart(kind=f"memorylayer_client.{kind}")
    message = ChatMessage(id=f"tombstone_{digest(*name)}", role="system", content=[part])
    return NewRow(message, name, mark._replace(is_tombstone=True), is_copy=True)
