"""How one row supersedes others, on a server that only appends and deletes. A stored format.

Appending a marked row is the moment of a change. Deleting the rows that it supersedes is tidying,
which any later writer can finish, so readers must never depend on it.
"""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

EPOCH = datetime.fromtimestamp(0, UTC)
# Overlapping appends begin closer together than this, and replicas' clocks differ by less. So a
# longer fall in time means that the clock was set back.
CLOCK_SLACK = timedelta(seconds=2)


class Place(NamedTuple):
    """Where a message stands: the time and index of its first row. `tie` fits others in beside."""

    time: datetime
    position: int
    tie: float = 0.0


class Seen(NamedTuple):
    """How far a writer had seen a thread: its latest row's time, and its next index."""

    time: datetime
    next_index: int

    def includes(self, time: datetime, next_index: int) -> bool:
        """Both must agree, since a slow clock sets the time back and a slow append the index."""
        return time <= self.time and next_index <= self.next_index


class Signpost(NamedTuple):
    """What a writer found in the thread, from its start up to the batch of the time `through`.

    It spares a reader the search through all of that. `lowest_change` is the lowest position that
    any of those rows changes, if one does. `is_plain` says that each is its message's only row.
    """

    through: datetime
    lowest_change: int | None = None
    has_summary: bool = False
    is_plain: bool = True


class Mark(NamedTuple):
    """What a row says of earlier ones. Of a message's rows, the highest (life, version) counts."""

    life: int = 0  # It rises when a retired message is brought back on purpose.
    version: int = 0  # It rises with each later row of the message.
    place: Place | None = None  # The message's place, unless that is the row's own.
    over: int | None = None  # The index of the row that this one updates.
    # The (life, position) of each message that the row takes out. All versions of that life are
    # dead, even one that lands late.
    retires: Mapping[str, tuple[int, int]] = {}
    signpost: Signpost | None = None
    seen: Seen | None = None  # What the row's writer had seen of the thread.
    number: int = 0  # The row's number in its batch.
    cleared: Seen | None = None  # What had been seen by the latest clear that the writer knew of.
    is_tombstone: bool = False  # The row holds no message.
    # The retired messages that nothing has replaced, which an append may bring back.
    removed: frozenset[str] = frozenset()
    unedited: int = 0  # How many of the versions have left the role and the parts as they were.

    @property
    def changes_nothing(self) -> bool:
        return not (self.life or self.version or self.place or self.retires or self.is_tombstone)

    @property
    def is_a_clear(self) -> bool:
        return self.is_tombstone and not self.retires

    @property
    def changed_positions(self) -> list[int]:
        """Where the messages and rows stand that it takes the place of."""
        positions = [position for _, position in self.retires.values()]
        positions += [] if self.over is None else [self.over]
        positions += [0, self.cleared.next_index - 1] if self.is_a_clear and self.cleared else []
        return [*positions, self.place.position] if self.place else positions


UNMARKED = Mark()


@functools.lru_cache(256)  # The rows of a batch share one time.
def parse_time(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def encode_mark(mark: Mark, row_id: str) -> dict[str, Any]:
    data: dict[str, Any] = {"format": 1, "row": row_id, "life": mark.life, "version": mark.version}
    if mark.place:
        data["place"] = [mark.place.time.isoformat(), mark.place.position, mark.place.tie]
    if mark.over is not None:
        data["over"] = mark.over
    if mark.unedited:
        data["unedited"] = mark.unedited
    if mark.retires:
        data["retires"] = dict(mark.retires)
    if mark.removed:
        data["removed"] = sorted(mark.removed)
    if mark.signpost:
        data["signpost"] = [mark.signpost.through.isoformat(), *mark.signpost[1:]]
    if mark.seen:
        data["seen"] = [mark.seen.time.isoformat(), mark.seen.next_index, mark.number]
    if mark.cleared:
        data["cleared"] = [mark.cleared.time.isoformat(), mark.cleared.next_index]
    if mark.is_tombstone:
        data["tombstone"] = True
    return data


def decode_mark(data: Any, row_id: str) -> Mark:
    # Other clients take the mark for the caller's metadata, and copy it with the message.
    if data["row"] != row_id:
        return UNMARKED
    if data["format"] != 1:
        raise ValueError("a later release wrote it; upgrade this package")
    place, over, post = data.get("place"), data.get("over"), data.get("signpost")
    retires, seen, cleared = data.get("retires"), data.get("seen"), data.get("cleared")
    return Mark(
        int(data["life"]),
        int(data["version"]),
        place and Place(parse_time(place[0]), int(place[1]), float(place[2])),
        over and int(over),
        {name: (int(life), int(at)) for name, (life, at) in retires.items()}
        if retires
        else UNMARKED.retires,
        post and Signpost(parse_time(post[0]), post[1] and int(post[1]), *map(bool, post[2:4])),
        seen and Seen(parse_time(seen[0]), int(seen[1])),
        int(seen[2]) if seen else 0,
        cleared and Seen(parse_time(cleared[0]), int(cleared[1])),
        "tombstone" in data,
        frozenset(data["removed"]) if "removed" in data else UNMARKED.removed,
        int(data.get("unedited", 0)),
    )
