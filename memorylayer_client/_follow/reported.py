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
        held = self._versions
        unequal = [one for one in versions if held.get(one.id) != one]
        return [one for one in unequal if one.id in held or not self.start.excludes(one.place)]

    def maybe_duplicated(self, differing: list[MessageVersion]) -> list[MessageVersion]:
        """Return the reported messages whose differing version may be only a duplicate row."""
        pairs = [(self._versions[new.id], new) for new in differing if self.has(new.id)]
        return [old for old, new in pairs if new.place != old.place or new.rank <= old.rank]

    def events_to_reach(
        self, state: ThreadState, differing: list[MessageVersion]
    ) -> list[PendingEvent]:
        """Return the removals, then the updates in the order written, then the additions.

        A caller can only add at the end of its list. So a message that has moved, or that a new one
        must come before, is removed and added again.
        """
        held = self._versions
        moved = {one.id for one in differing if one.id in held and held[one.id].place != one.place}
        arrived = {one.id for one in differing if one.id in moved or one.id not in held}
        arrived -= {name for name in moved if self.start.excludes(state.versions[name].place)}
        if arrived.issuperset(islice(reversed(state.versions), len(arrived))):
            in_order = [one for one in differing if one.id in arrived]  # All are at the end.
        else:
            listed = arrived | (held.keys() - moved)
            in_order = [one for name, one in state.versions.items() if name in listed]
        displaced = _displaced(in_order, arrived, state)

        gone = moved | {one.id for one in self.missing_from(state) if state.shows_gone(one)}
        removed = [one for name, one in held.items() if name in gone] if gone else []
        # From the end backward, so that the list stays one that a cursor can describe.
        removed += [held[one.id] for one in reversed(in_order) if one.id in displaced]
        events = [PendingEvent(one, None, self._as_of) for one in removed]

        added_again = moved | displaced
        rewritten = [one for one in differing if one.id in held and one.id not in added_again]
        events += self._updates(rewritten, state)
        if events:
            events[-1] = events[-1]._replace(as_of=state.newest)
        else:
            self._as_of = state.newest

        added = [one for one in in_order if one.id in arrived or one.id in displaced]
        return events + [PendingEvent(one, state.rows[one.id], state.newest) for one in added]

    def _updates(self, rewritten: list[MessageVersion], state: ThreadState) -> list[PendingEvent]:
        """A message that was rewritten unchanged, to carry a mark, is recorded with no event."""
        events, as_of = [], self._as_of
        for version in sorted(rewritten, key=lambda one: one.stamp[::-1]):
            if version.content == self._versions[version.id].content:
                self._versions[version.id] = version
            else:
                as_of = latest(as_of, version.stamp)
                events.append(PendingEvent(version, state.rows[version.id], as_of))
        return events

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


def _displaced(in_order: list[MessageVersion], arrived: set[str], state: ThreadState) -> set[str]:
    """Return the reported messages that a new one must come before.

    Overlapping appends have no true order, so a message that is late for that reason moves none.
    """
    last = max((at for at, one in enumerate(in_order) if one.id not in arrived), default=0)
    if not any(one.id in arrived for one in in_order[:last]):
        return set()
    lowest_after = [*accumulate((one.place.position for one in reversed(in_order)), min)][::-1]
    for at, one in enumerate(in_order[:last]):
        if one.id in arrived:
            is_placed = state.rows[one.id].mark.place is not None
            if is_placed or not state.has_overlap_from(lowest_after[at]):
                return {one.id for one in in_order[at:]} - arrived
    return set()
