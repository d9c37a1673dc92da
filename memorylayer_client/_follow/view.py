"""A thread's end at one moment, worked out once for all of its followers."""

import functools
import hashlib
import sys
from bisect import bisect_left
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import attrs

from .._core.ids import digest
from .._transcript.rows.marks import Place
from .._transcript.rows.ordering import Transcript, by_index, is_regular
from .._transcript.rows.row import Row, RowKey
from .._transcript.table import Listing
from .tail import OVERLAP_INDEXES, Glance, canonical

EPOCH = datetime.fromtimestamp(0, UTC)

Stamp = tuple[datetime, int]
"""When a row was written, and its index."""


class Note(NamedTuple):
    """All that a follower keeps of a message. `content` is a hash, or empty if it is not known."""

    id: str
    place: Place
    stamp: Stamp
    rank: tuple[int, int]
    content: bytes
    tag: int

    @property
    def row_index(self) -> int:
        return self.stamp[1]


def tag(message_id: str, position: int) -> int:
    """Return 128 bits that stand for a message in a cursor."""
    return int(digest(message_id, position), 16)


@attrs.frozen(slots=False, eq=False)
class View:
    """`rows` and `notes` have the readable messages in order, and `changed` those just written.

    A follower may skip any number of views. So that it can still tell when to look below the
    floor, `losses` counts the times that a message went without a mark, and `falls` the times that
    the count fell far back. `buried` has the index of what supersedes a row from below the floor.
    """

    listing: Listing
    transcript: Transcript
    rows: dict[str, Row]
    notes: dict[str, Note]
    changed: list[Note]
    buried: Mapping[RowKey, int]
    number: int = 1
    losses: int = 0
    falls: int = 0

    @classmethod
    def of(cls, listing: Listing, before: "View | None" = None) -> "View":
        buried = before._buried_in(listing) if before else {}
        transcript = listing.transcript()
        transcript.rows = [row for row in transcript.rows if row.key not in buried]
        rows, notes, changed = {}, {}, []
        for row in transcript.rows:
            if row.message is not None:
                name, stamp = row.message_id, (row.time, row.index)
                note = before.notes.get(name) if before else None
                if note is None or note.stamp != stamp:
                    content = hashlib.sha256(canonical(row.message)).digest()[:16]
                    note = Note(name, row.place, stamp, row.rank, content, tag(name, row.place[1]))
                    changed.append(note)
                rows[name], notes[name] = row, note
        view = cls(listing, transcript, rows, notes, changed, buried)
        if before is None:
            return view
        old = before.listing
        fell = listing.count < old.count - OVERLAP_INDEXES or listing.count < old.floor
        fell = fell or (listing.floor == 0 < old.floor and listing.count != old.count)
        losses = before.losses + bool(view.lost_since(before))
        return attrs.evolve(
            view, number=before.number + 1, losses=losses, falls=before.falls + fell
        )

    def _buried_in(self, listing: Listing) -> dict[RowKey, int]:
        if listing.floor <= self.floor and not self.buried:
            return {}
        successors = {**self.buried, **{row.key: by.index for row, by in self.transcript.dead}}
        keys = (row.key for row in listing.rows if row.key in successors)
        return {key: successors[key] for key in keys if successors[key] < listing.floor}

    def lost_since(self, before: "View") -> set[RowKey]:
        """Return the messages' rows that are gone with no mark to say why."""
        keys = {row.key for row in self.listing.rows}
        return {
            row.key
            for name, row in before.rows.items()
            if row.key not in keys
            and row.index >= self.floor
            and name not in self.transcript.retired
            and not (name in self.rows and self.rows[name].rank > row.rank)
        }

    @property
    def floor(self) -> int:
        return self.listing.floor

    @functools.cached_property
    def newest(self) -> Stamp:
        return max(((row.time, row.index) for row in self.listing.rows), default=(EPOCH, -1))

    @functools.cached_property
    def unreadable(self) -> list[Row]:
        return [row for row in self.transcript.rows if row.message is None]

    @functools.cached_property
    def glance(self) -> Glance | None:
        return Glance.of(self.listing)

    def has_overlap_from(self, index: int) -> bool:
        rows = self.listing.rows
        return not is_regular(rows[bisect_left(rows, index, key=by_index) :], sys.maxsize)

    def rules_out(self, note: Note) -> bool:
        """Whether it shows that a message which it lacks is gone, and not merely further down."""
        retirement = self.transcript.retired.get(note.id)
        return (
            note.row_index >= self.floor
            or (retirement is not None and retirement.life >= note.rank[0])
            or any(row.message_id == note.id for row in self.unreadable)
        )
