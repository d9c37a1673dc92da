"""A copy of a thread's end as its followers compare it, worked out once for all of them."""

import functools
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import attrs

from .._core.ids import digest
from .._messages.message import ChatMessage
from .._transcript.read.copy import Copy
from .._transcript.rows.marks import CLOCK_SLACK, EPOCH, Place
from .._transcript.rows.ordering import by_index, is_regular
from .._transcript.rows.row import Row, RowKey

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


def latest(*stamps: Stamp) -> Stamp:
    """Return the latest time and the highest index. With two clocks, two rows may have them."""
    return max(time for time, _ in stamps), max(index for _, index in stamps)


def tag(message_id: str, position: int, life: int) -> int:
    """Return 128 bits that stand for a message in a cursor. A new life may have a new place."""
    return int(digest(message_id, position, *[life] * bool(life)), 16)


def _content_hash(message: ChatMessage) -> bytes:
    def fields(model: attrs.AttrsInstance) -> object:  # Unlike `to_dict`, it refuses no message.
        return type(model).__name__, attrs.asdict(model, recurse=False)

    return hashlib.sha256(json.dumps(message, sort_keys=True, default=fields).encode()).digest()[
        :16
    ]


@attrs.frozen(slots=False, eq=False)
class View:
    """`notes` has the readable messages in order, and `changed` those that the last view lacked.

    `outranked` has the dead rows, each with when and where its successor was written. They stay
    dead once the copy has let go of that.
    """

    copy: Copy
    notes: dict[str, Note]
    changed: list[Note]
    outranked: Mapping[RowKey, Stamp]
    number: int

    @classmethod
    def of(cls, copy: Copy, before: "View | None" = None) -> "View":
        earlier = before.outranked if before else {}
        keys = [row.key for row in copy.rows if row.key in earlier] if earlier else []
        outranked = {key: earlier[key] for key in keys if not reaches(copy, earlier[key])}
        notes, changed = {}, []
        for row in copy.transcript.rows:
            if row.message is not None and row.key not in outranked:
                name, stamp = row.message_id, (row.time, row.index)
                note = before.notes.get(name) if before else None
                if note is None or note.stamp != stamp:
                    content = _content_hash(row.message)
                    own_tag = tag(name, row.position, row.mark.life)
                    note = Note(name, row.place, stamp, row.rank, content, own_tag)
                    changed.append(note)
                notes[name] = note
        outranked |= {row.key: (by.time, by.index) for row, by in copy.transcript.dead}
        return cls(copy, notes, changed, outranked, before.number + 1 if before else 1)

    @property
    def rows(self) -> Mapping[str, Row]:
        return self.copy.transcript.live

    @functools.cached_property
    def newest(self) -> Stamp:
        return latest((EPOCH, -1), *((row.time, row.index) for row in self.copy.rows))

    @functools.cached_property
    def contested(self) -> set[int]:
        """The indexes that overlapping appends have given to more than one message."""
        rows = self.copy.rows
        uses = {(row.index, row.message_id) for row in rows}
        uses |= {(row.place.position, row.message_id) for row in rows}
        uses |= {(row.mark.over, row.message_id) for row in rows if row.mark.over is not None}
        uses |= {(at, name) for row in rows for name, (_, at) in row.mark.retires.items()}
        shared = {at for at, number in Counter(at for at, _ in uses).items() if number > 1}
        # An update that missed the index it expected has raced, though its rival may be gone.
        updates = ((row, row.mark.seen) for row in rows if row.mark.version)
        return shared | {
            r.index for r, seen in updates if seen and seen.count + r.mark.number != r.index
        }

    @functools.cached_property
    def unreadable(self) -> list[Row]:
        return [row for row in self.copy.transcript.rows if row.message is None]

    def has_overlap_from(self, index: int) -> bool:
        rows = sorted((row for row in self.copy.rows if row.index >= index), key=by_index)
        return not is_regular(rows, sys.maxsize)

    def is_retired(self, note: Note) -> bool:
        cleared, retirement = (
            self.copy.transcript.cleared,
            self.copy.transcript.retired.get(note.id),
        )
        if cleared and cleared.includes(note.place.time, note.place.position + 1):
            return True
        return retirement is not None and retirement.life >= note.rank[0]

    def rules_out(self, note: Note) -> bool:
        """Whether it shows that a message which it lacks is gone, and not merely further down."""
        return (
            reaches(self.copy, note.stamp)
            or self.is_retired(note)
            or any(row.message_id == note.id for row in self.unreadable)
        )


def reaches(copy: Copy, stamp: Stamp) -> bool:
    """Whether the copy would have the row that was written then and there, if that were left."""
    if copy.is_whole or copy.cut is None:
        return copy.is_whole
    time, index = stamp
    return index >= copy.floor and not copy.cut.time - CLOCK_SLACK <= time < copy.cut.time
