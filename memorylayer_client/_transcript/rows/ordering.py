"""From rows as the server lists them to a transcript. Every reader and the writer use this.

Overlapping appends share indexes, and a slow one sets the thread's count back, so the order is by
time. It depends on each row alone: removing one never makes the others change places.
"""

import functools
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import attrs

from .row import Row

# Overlapping appends begin closer together than this, and replicas' clocks differ by less. So a
# longer fall in time means that the clock was set back.
CLOCK_SLACK = timedelta(seconds=2)

by_index = attrgetter("index")
_by_time = attrgetter("time", "index")


class Retirement(NamedTuple):
    """A message was replaced: in which life, where it stood, and the row that says so."""

    life: int
    position: int
    by: Row


@attrs.frozen(slots=False, eq=False, repr=False)
class Transcript:
    """One live row for each message, in order. `dead` pairs each other row with its successor."""

    rows: list[Row]
    dead: list[tuple[Row, Row]] = attrs.Factory(list)
    retired: dict[str, Retirement] = attrs.Factory(dict)
    live: dict[str, Row] = attrs.field()  # By message id.
    is_in_turn: bool = False  # No row changes another, and their indexes rise with their times.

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
        """Return it with these rows at its end, or None unless that is all that they do."""
        new = {row.message_id: row for row in rows if row.id and row.mark.changes_nothing}
        if len(new) < len(rows) or any(map(self.knows, new)):
            return None
        if self.rows and rows and self.rows[-1].place >= rows[0].place:
            return None
        return Transcript(
            self.rows + rows, self.dead, self.retired, self.live | new, self.is_in_turn
        )


def is_regular(rows: Sequence[Row], count: int) -> bool:
    """Whether the rows show no sign of overlap: indexes rise with time, and none will be reused."""
    for a, b in pairwise(rows):
        if a.index >= b.index or a.time > b.time:
            return False
    return not rows or rows[-1].index < count


def is_steady(rows: Sequence[Row]) -> bool:
    """Whether time never falls far from one row to the next, so the clock was not set back."""
    return not any(a.time > b.time and a.time - b.time > CLOCK_SLACK for a, b in pairwise(rows))


def by_place(row: Row) -> tuple[object, ...]:
    """The order of live rows on a steady clock. It spells out `row.place`, which is slower."""
    return row.mark.place or (row.time, row.index, 0.0), not row.message_id, row.message_id


def resolve(listed: Iterable[Row], count: int) -> Transcript:
    """Return the transcript of these rows. `count` is the index that the server gives out next."""
    rows = sorted(listed, key=by_index)
    plain = {row.message_id: row for row in rows if row.mark.changes_nothing}
    if len(plain) == len(rows) and is_regular(rows, count):
        return Transcript(rows, live=plain, is_in_turn=True)
    steps = [] if is_steady(rows) else _clock_steps(rows, count)
    written = sorted(rows, key=_by_time)
    if steps:
        written.sort(key=lambda row: bisect_right(steps, row.index))
    retired: dict[str, Retirement] = {}
    best: dict[object, Row] = {}
    for row in written:
        for name, (life, position) in row.mark.retires.items():
            if name not in retired or life >= retired[name].life:
                retired[name] = Retirement(life, position, row)
        # Of equal rows the first counts, so that two writers never both give way.
        if row.rank > best.setdefault(row.message_id or object(), row).rank:
            best[row.message_id] = row
    for name, retirement in list(retired.items()):
        if name in best and best[name].mark.life > retirement.life:
            del retired[name]
        else:
            best.pop(name, None)
    live = sorted(best.values(), key=by_place)
    if steps:
        live.sort(key=lambda row: bisect_right(steps, row.position))
    dead = []
    for row in written if len(live) < len(rows) else ():
        if row.message_id in retired:
            dead.append((row, retired[row.message_id].by))
        # A row that is listed twice is no second copy.
        elif row.message_id and best[row.message_id].id != row.id:
            dead.append((row, best[row.message_id]))
    return Transcript(live, dead, retired)


def _clock_steps(rows: list[Row], count: int) -> list[int]:
    """Return the indexes at which the server's clock was set back."""
    times = [(index, [row.time for row in group]) for index, group in groupby(rows, by_index)]
    return [
        index
        for (_, below), (index, above) in pairwise(times)
        if index < count and min(below) - max(above) > CLOCK_SLACK
    ]
