"""Cursors, which say in 124 characters which messages a client has.

A cursor is too short to list ids. It holds where the client's list starts and ends, and the XOR of
a 128-bit hash of each message, called its tag. To resume, `recover` guesses the list from the rows
between those bounds and from the marks of later removals. A few messages are in doubt, such as
those whose append overlapped with the cursor's. It then solves for the subset of those that makes
the XOR come out right. If there is none, the follower sends `FollowReset`.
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
from .state import MessageVersion, Stamp, ThreadState, tag

RECENT_MESSAGES = 4

_FORMAT = b"cursor 1"
_LAYOUT = struct.Struct(f">qidi qi qi 16s {6 * RECENT_MESSAGES}s")
_CHECK_BYTES = 5
_LENGTH = (_LAYOUT.size + _CHECK_BYTES) * 4 // 3
_MICROSECOND = timedelta(microseconds=1)
# Each doubt uses up one of the XOR's 128 bits. What is left keeps a wrong list from passing.
_MAX_DOUBTS = 80


class WindowStart(NamedTuple):
    """The last place, and the highest position, of the messages before a follower's window."""

    place: Place = Place(EPOCH, -1)
    position: int = -1

    def excludes(self, place: Place) -> bool:
        # By time alone, a clock that is set back would hide new messages.
        return place <= self.place and place.position <= self.position

    def moved_past(self, place: Place) -> "WindowStart":
        return WindowStart(max(self.place, place), max(self.position, place.position))

    @property
    def floor(self) -> int:
        """The lowest position that a message in the window can have."""
        return max(min(self.place.position, self.position + 1), 0)

    @property
    def first_place(self) -> Place:
        return Place(self.place.time, self.floor)


class Cursor(NamedTuple):
    """The list runs from `start` to `end`, and has the changes of the rows up to `as_of`.

    `recent` has the fingerprints of the messages reported last. Those are the ones that may be
    rolled back, or be rewritten unchanged to carry a mark.
    """

    start: WindowStart
    end: Place
    as_of: Stamp
    tags: int
    recent: Sequence[bytes]


def fingerprint(version: MessageVersion) -> bytes:
    """Return two bytes for which message it is, and four for its content."""
    return version.tag.to_bytes(16)[:2] + version.content[:4]


def _check(body: bytes, scope: str) -> bytes:
    return hashlib.sha256(_FORMAT + scope.encode() + body).digest()[:_CHECK_BYTES]


def _number(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


def write_cursor(cursor: Cursor, scope: str) -> str:
    (start, top), end, (time, index) = cursor.start, cursor.end, cursor.as_of
    body = _LAYOUT.pack(
        *(_number(start.time), start.position, start.tie, top),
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
        start, position, tie, top, end, last, time, index, tags, recent = _LAYOUT.unpack(body)
        start, end, time = (EPOCH + number * _MICROSECOND for number in (start, end, time))
    except (ValueError, OverflowError, struct.error):
        return None
    prints = [recent[at : at + 6] for at in range(0, len(recent), 6)]
    bounds = WindowStart(Place(start, position, tie), top), Place(end, last)
    return Cursor(*bounds, (time, index), int.from_bytes(tags), list(filter(any, prints)))


def recover(cursor: Cursor, state: ThreadState) -> list[MessageVersion] | None:
    """Return the list that the cursor stands for, or None if the state cannot account for it."""
    end = cursor.end._replace(tie=float("inf"))
    live = [one for one in state.versions.values() if one.place <= end]
    live = [one for one in live if not cursor.start.excludes(one.place)]
    replaced = _replaced_since(cursor, state, {one.tag for one in live})
    within = [one for one in replaced if one.place.position <= end.position]
    # A batch's rows have one time, and come late together.
    times = {one.stamp[0] for one in live if _may_be_unseen(one.stamp, cursor, state)}
    late = [one for one in live if one.place[:2] == end[:2] or one.stamp[0] in times]
    # Regenerated answers all have one position, so that cannot tell which of them the client has.
    recent = {one[:2] for one in cursor.recent}
    reported = [one for one in replaced if fingerprint(one)[:2] in recent]
    # Only so many doubts can be solved for, so the likeliest come first.
    doubts = [*reported, *late[::-1][: _MAX_DOUBTS // 2], *within, *replaced, *late[::-1]]
    tags = list(dict.fromkeys(one.tag for one in doubts))[:_MAX_DOUBTS]
    # The rest are guessed. The client probably has all of a long stretch that was replaced at once,
    # and none of a long series of regenerated answers, so both are tried.
    for guess in ({one.tag for one in live + within}, {one.tag for one in live}):
        wrong = _subset_with_xor(tags, functools.reduce(operator.xor, guess, cursor.tags))
        if wrong is not None:
            held, live = guess ^ wrong, [_as_the_client_has_it(one, cursor, state) for one in live]
            return [one for one in live + replaced[::-1] if one.tag in held]
    return None


def _may_be_unseen(stamp: Stamp, cursor: Cursor, state: ThreadState) -> bool:
    """Whether a row came after the cursor, or its append overlapped with one that came before."""
    (time, index), (last_time, last_index) = stamp, cursor.as_of
    if time > last_time or index > last_index:
        return True
    return last_time - time < CLOCK_SLACK and index in state.shared_indexes


def _replaced_since(cursor: Cursor, state: ThreadState, live: set[int]) -> list[MessageVersion]:
    """Return the messages that marks may have taken out since the cursor, newest first.

    A row takes over the marks of the one that it supersedes, so some were gone before the cursor.
    """
    found = {}
    for row in state.copy.rows:
        if row.mark.retires and _may_be_unseen((row.time, row.index), cursor, state):
            for name, (life, position) in row.mark.retires.items():
                place, one = Place(cursor.end.time, position), tag(name, position, life)
                if position >= state.copy.floor and one not in live:
                    version = MessageVersion(
                        name, min(place, cursor.end), (EPOCH, position), (life, 0), b"", one
                    )
                    found[name, position] = version
    return sorted(found.values(), key=lambda version: version.stamp, reverse=True)


def _as_the_client_has_it(
    version: MessageVersion, cursor: Cursor, state: ThreadState
) -> MessageVersion:
    """Blank the content of a message that may have changed since, so that an update is sent."""
    own = fingerprint(version)
    if any(other[:2] == own[:2] for other in cursor.recent):
        is_current = own in cursor.recent
    else:
        is_rewritten = version.stamp != version.place[:2]
        is_current = not (is_rewritten and _may_be_unseen(version.stamp, cursor, state))
    return version if is_current else version._replace(content=b"")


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
