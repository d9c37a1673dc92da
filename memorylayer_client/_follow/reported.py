"""What one follower has reported, and the events that bring that up to a state. There is no I/O."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from .._messages.message import ChatMessage
from .._transcript.rows.marks import EPOCH, Place
from .._transcript.rows.row import Row
from .cursors import RECENT_MESSAGES, Cursor, WindowStart, fingerprint, write_cursor
from .events import MessageAdded, MessageRemoved, MessageUpdated
from .state import MessageVersion, Stamp, ThreadState, latest

_NOWHERE = Place(EPOCH, -1)


class PendingEvent(NamedTuple):
    """An event to come. With no `row` it is a removal. `as_of` is for its cursor."""

    version: MessageVersion
    row: Row | None
    as_of: Stamp


class ReportedMessages:
    """The messages that the caller has been told of, which change as each event is handed over.

    Past `capacity` the oldest are forgotten, and later changes to those give no event.
    """

    def __init__(
        self,
        scope: str,
        capacity: int,
        start: WindowStart,
        as_of: Stamp,
        versions: Iterable[MessageVersion] = (),
        recent: Sequence[bytes] = (),
    ) -> None:
        self.start = start
        self._scope, self._capacity, self._as_of, self._recent = scope, capacity, as_of, recent
        self._versions: dict[str, MessageVersion] = {}
        self._end, self._tags = _NOWHERE, 0
        for version in versions:
            self._add(version)

    @property
    def cursor(self) -> str:
        cursor = Cursor(self.start, self._end, self._as_of, self._tags, self._recent)
        return write_cursor(cursor, self._scope)

    def has(self, message_id: str) -> bool:
        return message_id in self._versions

    def missing_from(self, state: ThreadState) -> list[MessageVersion]:
        return [self._versions[name] for name in self._versions.keys() - state.versions.keys()]

    def differing(self, versions: Iterable[MessageVersion]) -> list[MessageVersion]:
        """Return those that were reported otherwise, or that are new and within the window."""
        held, excludes = self._versions, self.start.excludes
        unequal = [version for version in versions if held.get(version.id) != version]
        return [version for version in unequal if version.id in held or not excludes(version.place)]

    def maybe_duplicated(self, differing: list[MessageVersion]) -> list[MessageVersion]:
        """Return the reported messages whose differing version may be only a duplicate row."""
        pairs = [
            (self._versions[version.id], version)
            for version in differing
            if version.id in self._versions
        ]
        return [old for old, new in pairs if new.place != old.place or new.rank <= old.rank]

    def events_to_reach(
        self, state: ThreadState, differing: list[MessageVersion]
    ) -> list[PendingEvent]:
        """Return the removals, then the updates in the order written, then the additions."""
        held = self._versions
        moved = {n.id for n in differing if n.id in held and held[n.id].place != n.place}
        arrived = {n.id for n in differing if n.id in moved or n.id not in held}
        arrived -= {name for name in moved if self.start.excludes(state.versions[name].place)}
        gone = moved | {
            version.id for version in self.missing_from(state) if state.shows_gone(version)
        }
        removed = [version for name, version in held.items() if name in gone] if gone else []
        # `line` is the part of the caller's list, in its new order, that the arrivals stand in.
        if arrived.issuperset(islice(reversed(state.versions), len(arrived))):
            line = [version for version in differing if version.id in arrived]
        else:
            listed = arrived | (held.keys() - moved)
            line = [version for name, version in state.versions.items() if name in listed]
        displaced = _displaced(line, arrived, state)
        # From the end backward, so that the list stays one that a cursor can describe.
        removed += [held[version.id] for version in reversed(line) if version.id in displaced]
        updated = []
        for version in differing:
            if version.id in held and version.id not in moved and version.id not in displaced:
                if version.content == held[version.id].content:
                    held[version.id] = version
                else:
                    updated.append(version)
        changes = [PendingEvent(version, None, self._as_of) for version in removed]
        as_of = self._as_of
        for version in sorted(updated, key=lambda version: version.stamp[::-1]):
            as_of = latest(as_of, version.stamp)
            changes.append(PendingEvent(version, state.rows[version.id], as_of))
        if changes:
            changes[-1] = changes[-1]._replace(as_of=state.newest)
        else:
            self._as_of = state.newest
        added = [version for version in line if version.id in arrived or version.id in displaced]
        return changes + [
            PendingEvent(version, state.rows[version.id], state.newest) for version in added
        ]

    def report(
        self, pending: PendingEvent, message: ChatMessage | None
    ) -> MessageAdded | MessageRemoved:
        """Record an event as handed over, and return it. `message` is the caller's own copy."""
        version, _, self._as_of = pending
        own = fingerprint(version)
        self._recent = [other for other in self._recent if other[:2] != own[:2]]
        if message is None:
            self._remove(version.id)
            return MessageRemoved(version.id, cursor=self.cursor)
        self._recent = [*self._recent, own][-RECENT_MESSAGES:]
        if version.id in self._versions:
            self._versions[version.id] = version
            return MessageUpdated(message, cursor=self.cursor)
        self._add(version)
        return MessageAdded(message, cursor=self.cursor)

    def _add(self, version: MessageVersion) -> None:
        self._versions[version.id] = version
        self._end, self._tags = max(self._end, version.place), self._tags ^ version.tag
        if len(self._versions) > self._capacity:
            self.start = self.start.moved_past(self._remove(next(iter(self._versions))).place)

    def _remove(self, message_id: str) -> MessageVersion:
        version = self._versions.pop(message_id)
        self._tags ^= version.tag
        if version.place == self._end:
            self._end = max((other.place for other in self._versions.values()), default=_NOWHERE)
        return version


def _displaced(line: list[MessageVersion], arrived: set[str], state: ThreadState) -> set[str]:
    """Return the reported messages that a new one must come before.

    Overlapping appends have no true order, so a message that is late for that reason moves none.
    """
    last = max((at for at, version in enumerate(line) if version.id not in arrived), default=0)
    if not any(version.id in arrived for version in line[:last]):
        return set()
    lowest_after = [*accumulate((version.place.position for version in reversed(line)), min)][::-1]
    for at, version in enumerate(line[:last]):
        if version.id in arrived:
            is_placed = state.rows[version.id].mark.place is not None
            if is_placed or not state.has_overlap_from(lowest_after[at]):
                return {version.id for version in line[at:]} - arrived
    return set()
