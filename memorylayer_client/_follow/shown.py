"""What one follower has reported, and the events that would bring that up to a view. No I/O."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from .._messages.message import ChatMessage
from .._transcript.rows.marks import EPOCH, Place
from .._transcript.rows.row import Row
from .cursors import RECENT_MESSAGES, Cursor, Edge, fingerprint, write_cursor
from .events import MessageAdded, MessageRemoved, MessageUpdated
from .view import Note, Stamp, View, latest

_NOWHERE = Place(EPOCH, -1)


class Change(NamedTuple):
    """An event to come. With no `row` it is a removal. `as_of` is for its cursor."""

    note: Note
    row: Row | None
    as_of: Stamp


class Shown:
    """The client's list, as notes. It changes only as events are handed over."""

    def __init__(
        self,
        scope: str,
        capacity: int,
        edge: Edge,
        as_of: Stamp,
        notes: Iterable[Note] = (),
        recent: Sequence[bytes] = (),
    ) -> None:
        self.edge = edge
        self._scope, self._capacity, self._as_of, self._recent = scope, capacity, as_of, recent
        self._notes: dict[str, Note] = {}
        self._end, self._tags = _NOWHERE, 0
        for note in notes:
            self._add(note)

    @property
    def cursor(self) -> str:
        cursor = Cursor(self.edge, self._end, self._as_of, self._tags, self._recent)
        return write_cursor(cursor, self._scope)

    def has(self, message_id: str) -> bool:
        return message_id in self._notes

    def missing_from(self, view: View) -> list[Note]:
        return [self._notes[name] for name in self._notes.keys() - view.notes.keys()]

    def differing(self, notes: Iterable[Note]) -> list[Note]:
        held, hides = self._notes, self.edge.hides
        unequal = [note for note in notes if held.get(note.id) != note]
        return [note for note in unequal if note.id in held or not hides(note.place)]

    def maybe_copied(self, differing: list[Note]) -> list[Note]:
        """Return the reported messages of which one of these may be just a second copy."""
        pairs = [(self._notes[note.id], note) for note in differing if note.id in self._notes]
        return [old for old, new in pairs if new.place != old.place or new.rank <= old.rank]

    def changes_to(self, view: View, differing: list[Note]) -> list[Change]:
        """Return the removals, then the updates in the order written, then the additions."""
        held = self._notes
        moved = {n.id for n in differing if n.id in held and held[n.id].place != n.place}
        arrived = {n.id for n in differing if n.id in moved or n.id not in held}
        arrived -= {name for name in moved if self.edge.hides(view.notes[name].place)}
        gone = moved | {note.id for note in self.missing_from(view) if view.rules_out(note)}
        removed = [note for name, note in held.items() if name in gone] if gone else []
        if arrived.issuperset(islice(reversed(view.notes), len(arrived))):
            line = [note for note in differing if note.id in arrived]
        else:
            listed = arrived | (held.keys() - moved)
            line = [note for name, note in view.notes.items() if name in listed]
        displaced = _displaced(line, arrived, view)
        # From the end backward, so that the list stays one that a cursor can describe.
        removed += [held[note.id] for note in reversed(line) if note.id in displaced]
        updated = []
        for note in differing:
            if note.id in held and note.id not in moved and note.id not in displaced:
                if note.content == held[note.id].content:
                    held[note.id] = note
                else:
                    updated.append(note)
        changes = [Change(note, None, self._as_of) for note in removed]
        as_of = self._as_of
        for note in sorted(updated, key=lambda note: note.stamp[::-1]):
            as_of = latest(as_of, note.stamp)
            changes.append(Change(note, view.rows[note.id], as_of))
        if changes:
            changes[-1] = changes[-1]._replace(as_of=view.newest)
        else:
            self._as_of = view.newest
        added = [note for note in line if note.id in arrived or note.id in displaced]
        return changes + [Change(note, view.rows[note.id], view.newest) for note in added]

    def apply(self, change: Change, message: ChatMessage | None) -> MessageAdded | MessageRemoved:
        """`message` is the caller's own copy of the row's."""
        note, _, self._as_of = change
        own = fingerprint(note)
        self._recent = [other for other in self._recent if other[:2] != own[:2]]
        if message is None:
            self._remove(note.id)
            return MessageRemoved(note.id, cursor=self.cursor)
        self._recent = [*self._recent, own][-RECENT_MESSAGES:]
        if note.id in self._notes:
            self._notes[note.id] = note
            return MessageUpdated(message, cursor=self.cursor)
        self._add(note)
        return MessageAdded(message, cursor=self.cursor)

    def _add(self, note: Note) -> None:
        self._notes[note.id] = note
        self._end, self._tags = max(self._end, note.place), self._tags ^ note.tag
        if len(self._notes) > self._capacity:
            self.edge = self.edge.past(self._remove(next(iter(self._notes))).place)

    def _remove(self, message_id: str) -> Note:
        note = self._notes.pop(message_id)
        self._tags ^= note.tag
        if note.place == self._end:
            self._end = max((other.place for other in self._notes.values()), default=_NOWHERE)
        return note


def _displaced(line: list[Note], arrived: set[str], view: View) -> set[str]:
    """Return the reported messages that a new one must come before.

    Overlapping appends have no true order, so a message that is late for that reason moves none.
    """
    last = max((at for at, note in enumerate(line) if note.id not in arrived), default=0)
    if not any(note.id in arrived for note in line[:last]):
        return set()
    lowest_after = [*accumulate((note.place.position for note in reversed(line)), min)][::-1]
    for at, note in enumerate(line[:last]):
        if note.id in arrived:
            is_placed = view.rows[note.id].mark.place is not None
            if is_placed or not view.has_overlap_from(lowest_after[at]):
                return {note.id for note in line[at:]} - arrived
    return set()
