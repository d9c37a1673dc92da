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


class LogVersion(NamedTuple):
    """What a thread's record says of its log. It changes whenever rows may have come or gone."""

    created_at: datetime
    era: int
    appended: int  # Removing a row does not lower it.
    takeover: str | None


@attrs.define
class Segment:
    """The last segment of a log, as one writer has read and extended it.

    `version` is what the log has if no one else has touched it, or None if there was no log.
    `stored` names the chunks that a new row may borrow.
    """

    version: LogVersion | None
    namespaces: int = 0
    stored: set[bytes] = attrs.Factory(set)
    checkpoints: set[Address] = attrs.Factory(set)
    rows: int = 0
    cost: int = 0
    largest_record: int = 0
    last_row_id: str | None = None

    @property
    def era(self) -> int:
        return self.version.era if self.version else 0

    def is_full(self, new_bytes: int) -> bool:
        """Whether the segment costs a reader several times what starting the next would copy."""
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

    def add_written(self, rows: dict[str, LogRow]) -> None:
        for row_id, row in rows.items():
            self.add(row)
            self.last_row_id = row_id
        if self.version:
            self.version = self.version._replace(appended=self.version.appended + len(rows))


def last_segment(window: LogWindow, version: LogVersion | None) -> Segment:
    segment = Segment(version, len(window.mark.highest) if window.mark else 0)
    segment.last_row_id = next(reversed(window.rows), None)
    start = list(window.rows).index(window.mark.through) + 1 if window.mark else 0
    for row in list(window.rows.values())[start:]:
        segment.add(row)
    return segment
