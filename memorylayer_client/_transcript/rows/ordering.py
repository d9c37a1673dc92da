"""From rows as the server lists them to a transcript. Every reader and the writer use this.

Overlapping appends share indexes, and a slow one sets the next index back, so the order is by
time. It depends on each row alone: removing one never makes the others change places.
"""

import functools
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import attrs

from .late_rows import is_cleared, orphans, was_sent_before
from .marks import CLOCK_SLACK, Seen
from .row import Row, is_older

by_index = attrgetter("index")
_by_time = attrgetter("time", "index")


class Retirement(NamedTuple):
    """A message was taken out: in which life, where it stood, and the row that says so."""

    life: int
    position: int
    by: Row
    is_removal: bool  # Or else another message has replaced it.

    @property
    def strength(self) -> tuple[int, Seen]:
        return self.life, self.by.mark.seen or Seen(self.by.time, self.by.index)

    def kills(self, row: Row) -> bool:
        """Whether this retirement covers the row, which is one of its message's.

        It spares a row that was appended on purpose, by a writer that had not read this far back.
        """
        (life, knew), seen = self.strength, row.mark.seen
        is_later = seen is not None and seen.time > knew.time and seen.next_index > knew.next_index
        is_meant = is_later and (self.is_removal or not is_older(row.message, knew.time))
        return row.mark.life <= life and not (is_meant and row.position != self.position)


@attrs.frozen(slots=False, eq=False, repr=False)
class Transcript:
    """One live row for each message, in order. `dead` pairs each other row with its successor."""

    rows: list[Row]
    dead: list[tuple[Row, Row]] = attrs.Factory(list)
    retired: dict[str, Retirement] = attrs.Factory(dict)
    live: dict[str, Row] = attrs.field()  # By message id.
    is_sequential: bool = False  # No row changes another, and their indexes rise with their times.
    cleared: Seen | None = None  # What the latest clear had seen.
    tombstones: list[Row] = attrs.Factory(list)
    orphans: list[Row] = attrs.Factory(list)  # They are also dead, each as its own successor.

    @live.default
    def _by_message_id(self) -> dict[str, Row]:
        return {row.message_id: row for row in self.rows}

    @functools.cached_property
    def order(self) -> dict[str, int]:
        """Each message's number in `rows`."""
        return {row.message_id: number for number, row in enumerate(self.rows)}

    def knows(self, message_id: str) -> bool:
        return message_id in self.live or message_id in self.retired

    def followed_by(self, rows: list[Row]) -> "Transcript | None":
        """Return the transcript with these rows at its end, or None if they change any other."""
        new = {row.message_id: row for row in rows if row.id and row.mark.changes_nothing}
        if len(new) < len(rows) or any(map(self.knows, new)):
            return None
        if not self.rows or (rows and self.rows[-1].place >= rows[0].place):
            return None
        for mark in (row.mark for row in rows):
            if mark.cleared != self.cleared or (mark.seen and mark.seen.time < self.rows[0].time):
                return None
        return attrs.evolve(self, rows=self.rows + rows, live=self.live | new)


def is_regular(rows: Sequence[Row], next_index: int) -> bool:
    """Whether the rows show no sign of overlap: indexes rise with time, and none will be reused."""
    for a, b in pairwise(rows):
        if a.index >= b.index or a.time > b.time:
            return False
    return not rows or rows[-1].index < next_index


def is_steady(rows: Sequence[Row]) -> bool:
    """Whether time never falls far from one row to the next, so the clock was not set back."""
    return not any(a.time > b.time and a.time - b.time > CLOCK_SLACK for a, b in pairwise(rows))


def by_place(row: Row) -> tuple[object, ...]:
    """The order of live rows on a steady clock. It spells out `row.place`, which is slower."""
    return row.mark.place or (row.time, row.index, 0.0), not row.message_id, row.message_id


def resolve(listed: Iterable[Row], next_index: int, *, is_whole: bool = False) -> Transcript:
    """Return the transcript of these rows. `is_whole` says that they are all of the thread."""
    rows = sorted(listed, key=by_index)
    orphaned = orphans(rows, is_whole=is_whole)
    dead = [(row, row) for row in orphaned]
    rows = _without(rows, dead)
    witnesses, cleared = rows, None
    if clears := {row.mark.cleared: row for row in reversed(rows) if row.mark.cleared}:
        cleared = max(clears)
        witnesses = [row for row in rows if not was_sent_before(row, cleared)]
        dead += [(row, clears[cleared]) for row in rows if is_cleared(row, cleared)]
        rows = _without(rows, dead)
    plain = {row.message_id: row for row in rows if row.mark.changes_nothing}
    if not dead and len(plain) == len(rows) and is_regular(rows, next_index):
        return Transcript(rows, live=plain, is_sequential=True, cleared=cleared)
    steps = [] if is_steady(rows) else _clock_steps(rows, next_index)
    written = sorted((row for row in rows if not row.mark.is_tombstone), key=_by_time)
    if steps:
        written.sort(key=lambda row: bisect_right(steps, row.index))
    retired = _retirements(witnesses)
    best: dict[object, Row] = {}
    for row in written:
        if row.message_id in retired and retired[row.message_id].kills(row):
            continue
        # Of equal rows the first counts, so that two writers never both give way.
        if row.rank > best.setdefault(row.message_id or object(), row).rank:
            best[row.message_id] = row
    retired = {name: one for name, one in retired.items() if name not in best}
    live = sorted(best.values(), key=by_place)
    if steps:
        live.sort(key=lambda row: bisect_right(steps, row.position))
    for row in written if len(live) < len(written) else ():
        if row.message_id in retired:
            dead.append((row, retired[row.message_id].by))
        # A row that is listed twice is no second copy.
        elif row.message_id and best[row.message_id].id != row.id:
            dead.append((row, best[row.message_id]))
    tombstones = [row for row in rows if row.mark.is_tombstone]
    return Transcript(live, dead, retired, cleared=cleared, tombstones=tombstones, orphans=orphaned)


def _without(rows: list[Row], dead: list[tuple[Row, Row]]) -> list[Row]:
    dead_rows = {row for row, _ in dead}
    return [row for row in rows if row not in dead_rows] if dead_rows else rows


def _retirements(rows: list[Row]) -> dict[str, Retirement]:
    retired: dict[str, Retirement] = {}
    for row in rows:
        for name, (life, position) in row.mark.retires.items():
            one = Retirement(life, position, row, name in row.mark.removed)
            if name not in retired or one.strength >= retired[name].strength:
                retired[name] = one
    return retired


def _clock_steps(rows: list[Row], next_index: int) -> list[int]:
    """Return the indexes at which the server's clock was set back."""
    times = [(index, [row.time for row in group]) for index, group in groupby(rows, by_index)]
    return [
        index
        for (_, below), (index, above) in pairwise(times)
        if index < next_index and min(below) - max(above) > CLOCK_SLACK
    ]
