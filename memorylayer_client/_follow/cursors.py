"""A client's list of messages in 124 characters, and the way back from those to the list.

A cursor is too short for ids. It has the bounds of the list and the XOR of its messages' tags. The
thread's rows and marks give a good guess at the list, with some messages in doubt, and the XOR then
says exactly which of those the client has, or else that the list cannot be found.
"""

import base64
import functools
import hashlib
import operator
import struct
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from .._transcript.rows.marks import CLOCK_SLACK, EPOCH, Place
from .view import Note, Stamp, View, tag

RECENT_MESSAGES = 4

_FORMAT = b"cursor 1"
_LAYOUT = struct.Struct(f">qidi qi qi 16s {6 * RECENT_MESSAGES}s")
_CHECK_BYTES = 5
_LENGTH = (_LAYOUT.size + _CHECK_BYTES) * 4 // 3
_MICROSECOND = timedelta(microseconds=1)
# Each doubt uses up one of the XOR's 128 bits. What is left keeps a wrong list from passing.
_MAX_DOUBTS = 80


class Edge(NamedTuple):
    """The end of what came before a follower's window. `top` is the highest position in that."""

    place: Place = Place(EPOCH, -1)
    top: int = -1

    def hides(self, place: Place) -> bool:
        # By time alone, a clock that is set back would hide new messages.
        return place <= self.place and place.position <= self.top

    def past(self, place: Place) -> "Edge":
        return Edge(max(self.place, place), max(self.top, place.position))

    @property
    def floor(self) -> int:
        return max(min(self.place.position, self.top + 1), 0)


class Cursor(NamedTuple):
    """The list runs from `edge` to `end`, and has the changes of the rows up to `as_of`.

    `recent` has the fingerprints of the messages reported last. Those are the ones that may be
    rolled back, or be rewritten unchanged to carry a mark.
    """

    edge: Edge
    end: Place
    as_of: Stamp
    tags: int
    recent: Sequence[bytes]


def fingerprint(note: Note) -> bytes:
    """Return two bytes for which message it is, and four for its content."""
    return note.tag.to_bytes(16)[:2] + note.content[:4]


def _check(body: bytes, scope: str) -> bytes:
    return hashlib.sha256(_FORMAT + scope.encode() + body).digest()[:_CHECK_BYTES]


def _number(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


def write_cursor(cursor: Cursor, scope: str) -> str:
    (edge, top), end, (time, index) = cursor.edge, cursor.end, cursor.as_of
    body = _LAYOUT.pack(
        *(_number(edge.time), edge.position, edge.tie, top),
        *(_number(end.time), end.position, _number(time), index),
        *(cursor.tags.to_bytes(16), b"".join(cursor.recent)),
    )
    return base64.urlsafe_b64encode(body + _check(body, scope)).decode()


def read_cursor(text: str, scope: str) -> Cursor | None:
    """Return None for text that is not a cursor of this scope: this thread, for this user."""
    try:
        data = base64.urlsafe_b64decode(text) if len(text) == _LENGTH else b""
        body = data[:-_CHECK_BYTES]
        if data != body + _check(body, scope):
            return None
        edge, position, tie, top, end, last, time, index, tags, recent = _LAYOUT.unpack(body)
        edge, end, time = (EPOCH + number * _MICROSECOND for number in (edge, end, time))
    except (ValueError, OverflowError, struct.error):
        return None
    prints = [recent[at : at + 6] for at in range(0, len(recent), 6)]
    bounds = Edge(Place(edge, position, tie), top), Place(end, last)
    return Cursor(*bounds, (time, index), int.from_bytes(tags), list(filter(any, prints)))


def recover(cursor: Cursor, view: View) -> list[Note] | None:
    """Return the list that the cursor stands for, or None if the view cannot account for it."""
    end = cursor.end._replace(tie=float("inf"))
    live = [note for note in view.notes.values() if note.place <= end]
    live = [note for note in live if not cursor.edge.hides(note.place)]
    replaced = _replaced_since(cursor, view, {note.tag for note in live})
    # A batch's rows have one time, and come late together.
    times = {note.stamp[0] for note in live if _may_be_unseen(note.stamp, cursor, view)}
    late = [note for note in live if note.place[:2] == end[:2] or note.stamp[0] in times]
    within = [note for note in replaced if note.place.position <= end.position]
    # Regenerated answers all have one position, so that cannot tell which of them the client has.
    recent = {one[:2] for one in cursor.recent}
    reported = [note for note in replaced if fingerprint(note)[:2] in recent]
    doubts = [*reported, *late[: -_MAX_DOUBTS // 2 - 1 : -1], *within, *replaced, *late[::-1]]
    tags = list(dict.fromkeys(note.tag for note in doubts))[:_MAX_DOUBTS]
    # The client has all of a long stretch that was replaced, and none of a long line of answers.
    for guess in ({note.tag for note in live + within}, {note.tag for note in live}):
        wrong = _subset_with_xor(tags, functools.reduce(operator.xor, guess, cursor.tags))
        if wrong is not None:
            held, live = guess ^ wrong, [_as_the_client_has_it(n, cursor, view) for n in live]
            return [note for note in live + replaced[::-1] if note.tag in held]
    return None


def _may_be_unseen(stamp: Stamp, cursor: Cursor, view: View) -> bool:
    """Whether a row came after the cursor, or its append overlapped with one that came before."""
    (time, index), (last_time, last_index) = stamp, cursor.as_of
    if time > last_time or index > last_index:
        return True
    return last_time - time < CLOCK_SLACK and index in view.contested


def _replaced_since(cursor: Cursor, view: View, live: set[int]) -> list[Note]:
    """Marks are handed on, so these include messages that the client has never had, or not now."""
    found = {}
    for row in view.copy.rows:
        if row.mark.retires and _may_be_unseen((row.time, row.index), cursor, view):
            for name, (life, position) in row.mark.retires.items():
                place, one = Place(cursor.end.time, position), tag(name, position, life)
                if position >= view.copy.floor and one not in live:
                    note = Note(
                        name, min(place, cursor.end), (EPOCH, position), (life, 0), b"", one
                    )
                    found[name, position] = note
    return sorted(found.values(), key=lambda note: note.stamp, reverse=True)


def _as_the_client_has_it(note: Note, cursor: Cursor, view: View) -> Note:
    own = fingerprint(note)
    if any(other[:2] == own[:2] for other in cursor.recent):
        is_current = own in cursor.recent
    else:
        is_rewritten = note.stamp != note.place[:2]
        is_current = not (is_rewritten and _may_be_unseen(note.stamp, cursor, view))
    return note if is_current else note._replace(content=b"")


def _subset_with_xor(values: list[int], target: int) -> set[int] | None:
    """Return those of the values whose XOR is the target, by Gaussian elimination."""
    basis: list[tuple[int, set[int]]] = []

    def reduce(value: int, parts: set[int]) -> tuple[int, set[int]]:
        for other, its_parts in basis:
            if value ^ other < value:
                value, parts = value ^ other, parts ^ its_parts
        return value, parts

    for value in values:
        basis.append(reduce(value, {value}))
    rest, parts = reduce(target, set())
    return None if rest else parts
