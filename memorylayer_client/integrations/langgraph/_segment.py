"""What a writer knows of the end of a log, and when it starts a new segment. No I/O."""

from datetime import datetime
from typing import NamedTuple

import attrs

from ._chunks import name_of
from ._rows import Address, LogRow
from ._window import LogWindow

# What a row costs a reader beside its chunks, and what a namespace costs a mark, in bytes.
_ROW_COST, _NAMESPACE_COST = 1000, 100
_SMALLEST_SEGMENT = 64_000
_SEGMENT_TO_STATE = 3


class Stamp(NamedTuple):
    """Changes whenever rows may have come or gone. `appended` counts all that ever came."""

    created_at: datetime
    era: int
    appended: int


@attrs.define
class Segment:
    """`stamp` is what the log has if no one else has touched it, or None if there was no log."""

    stamp: Stamp | None
    namespaces: int = 0
    stored: set[bytes] = attrs.Factory(set)
    checkpoints: set[Address] = attrs.Factory(set)
    rows: int = 0
    cost: int = 0
    largest_record: int = 0

    @property
    def era(self) -> int:
        return self.stamp.era if self.stamp else 0

    def is_full(self, new_bytes: int) -> bool:
        """Whether a write should start the next, which copies what is not new anyway."""
        copied = max(self.largest_record - new_bytes, 0) + self.namespaces * _NAMESPACE_COST
        return self.cost > _SMALLEST_SEGMENT + _SEGMENT_TO_STATE * copied

    def add(self, row: LogRow) -> None:
        self.rows += 1
        self.cost += _ROW_COST + sum(map(len, row.chunks))
        if row.era == self.era:
            self.stored.update(map(name_of, row.chunks))
        if row.record:
            self.largest_record = max(self.largest_record, row.record.size)
            if row.record.task_id is None:
                self.checkpoints.add(row.record.address)

    def add_written(self, rows: list[LogRow]) -> None:
        for row in rows:
            self.add(row)
        if self.stamp:
            self.stamp = self.stamp._replace(appended=self.stamp.appended + len(rows))


def last_segment(window: LogWindow, stamp: Stamp | None) -> Segment:
    segment = Segment(stamp, len(window.mark.highest) if window.mark else 0)
    start = list(window.rows).index(window.mark.through) + 1 if window.mark else 0
    for row in list(window.rows.values())[start:]:
        segment.add(row)
    return segment
