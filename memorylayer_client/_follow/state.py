"""What a poll found, in the form that followers compare. It is worked out once for all of them."""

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


class MessageVersion(NamedTuple):
    """All that a follower keeps of a message: enough to tell whether it has changed or moved."""

    id: str
    place: Place
    stamp: Stamp
    rank: tuple[int, int]
    """The `life` and `version` of its row's mark."""
    content: bytes
    """A hash, or empty if the content is not known."""
    tag: int
    """What stands for the message in a cursor."""


def latest(*stamps: Stamp) -> Stamp:
    """Return the latest time and the highest index. They need not be the same row's."""
    return max(time for time, _ in stamps), max(index for _, index in stamps)


def tag(message_id: str, position: int, life: int) -> int:
    """Return 128 bits that stand for a message in a cursor. One brought back gets others."""
    return int(digest(message_id, position, *[life] * bool(life)), 16)


def _content_hash(message: ChatMessage) -> bytes:
    def fields(model: attrs.AttrsInstance) -> object:  # Unlike `to_dict`, it refuses no message.
        return type(model).__name__, attrs.asdict(model, recurse=False)

    text = json.dumps(message, sort_keys=True, default=fields)
    return hashlib.sha256(text.encode()).digest()[:16]


@attrs.frozen(slots=False, eq=False)
class ThreadState:
    """The end of a thread as one poll found it."""

    copy: Copy
    versions: dict[str, MessageVersion]
    """The readable messages by id, in order."""
    changed: list[MessageVersion]
    """Those of them that the state before this one lacked."""
    superseded: Mapping[RowKey, Stamp]
    """The dead rows, each with its successor's stamp. They stay dead when that is trimmed away."""
    number: int
    """It is one more than that of the state before."""

    @classmethod
    def of(cls, copy: Copy, before: "ThreadState | None" = None) -> "ThreadState":
        earlier = before.superseded if before else {}
        keys = [row.key for row in copy.rows if row.key in earlier] if earlier else []
        superseded = {key: earlier[key] for key in keys if not reaches(copy, earlier[key])}
        versions, changed = {}, []
        for row in copy.transcript.rows:
            if row.message is not None and row.key not in superseded:
                name, stamp = row.message_id, (row.time, row.index)
                version = before.versions.get(name) if before else None
                if version is None or version.stamp != stamp:
                    content = _content_hash(row.message)
                    own_tag = tag(name, row.position, row.mark.life)
                    version = MessageVersion(name, row.place, stamp, row.rank, content, own_tag)
                    changed.append(version)
                versions[name] = version
        superseded |= {row.key: (by.time, by.index) for row, by in copy.transcript.dead}
        return cls(copy, versions, changed, superseded, before.number + 1 if before else 1)

    @property
    def rows(self) -> Mapping[str, Row]:
        return self.copy.transcript.live

    @functools.cached_property
    def newest(self) -> Stamp:
        return latest((EPOCH, -1), *((row.time, row.index) for row in self.copy.rows))

    @functools.cached_property
    def shared_indexes(self) -> set[int]:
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
            r.index for r, seen in updates if seen and seen.next_index + r.mark.number != r.index
        }

    @functools.cached_property
    def unreadable(self) -> list[Row]:
        return [row for row in self.copy.transcript.rows if row.message is None]

    def has_overlap_from(self, index: int) -> bool:
        """Whether any appends overlapped, from that index on."""
        rows = sorted((row for row in self.copy.rows if row.index >= index), key=by_index)
        return not is_regular(rows, sys.maxsize)

    def is_retired(self, version: MessageVersion) -> bool:
        """Whether a clear or another mark has taken the message out."""
        thread = self.copy.transcript
        cleared, retirement = thread.cleared, thread.retired.get(version.id)
        if cleared and cleared.includes(version.place.time, version.place.position + 1):
            return True
        return retirement is not None and retirement.life >= version.rank[0]

    def shows_gone(self, version: MessageVersion) -> bool:
        """Whether a message that the copy lacks is certainly gone, and not merely further back."""
        return (
            reaches(self.copy, version.stamp)
            or self.is_retired(version)
            or any(row.message_id == version.id for row in self.unreadable)
        )


def reaches(copy: Copy, stamp: Stamp) -> bool:
    """Whether the copy goes back far enough to have a row with that stamp, if there is one."""
    if copy.is_whole or copy.cut is None:
        return copy.is_whole
    time, index = stamp
    return index >= copy.floor and not copy.cut.time - CLOCK_SLACK <= time < copy.cut.time
