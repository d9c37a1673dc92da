"""New rows as the bodies of appends, each of a size that the server and any proxy takes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs

from ..._messages.unfinished import WRITER_KEY
from ..read.copy import BATCH_ROWS, Copy
from ..rows.codec import encode_row, filled_in
from ..rows.marks import Mark, Seen
from .new_rows import id_for
from .situation import Situation
from .steps import NewRow

# Aether sends a body over 256 KiB in chunks, which it can lose. A stock nginx allows 1 MiB.
BATCH_BYTES = 240_000
# On PostgreSQL, a batch is easy to read only if it fits in a page.
_MOST_ROWS_IN_ONE_PIECE = 900


class Outgoing(NamedTuple):
    new_row: NewRow
    row_id: str
    body: bytes


Batch = list[Outgoing]


@attrs.define(eq=False, repr=False)
class Batcher:
    """For one call. Its options are as for `encode_row`."""

    origin: str | None
    strict: bool
    exposed: bool
    _row_limit: int = _MOST_ROWS_IN_ONE_PIECE
    _bodies: dict[str, bytes] = attrs.Factory(dict)

    def check(self, new_rows: list[NewRow]) -> None:
        """Raise `ValueError` for any of the caller's messages that cannot be stored."""
        for new_row in new_rows:
            if not new_row.is_copy and new_row.message.id not in self._bodies:
                self._bodies[new_row.message.id] = self._encoded(new_row, "", None)

    def halve(self, rows: int) -> bool:
        """Send half that many rows at a time from now on. False says that it was one already."""
        rows = min(rows, self._row_limit)
        self._row_limit = max(rows // 2, 1)
        return rows > 1

    def batches(
        self, new_rows: list[NewRow], situation: Situation, latest: Callable[[], Copy]
    ) -> Iterator[Batch]:
        """Yield the batches of checked rows. Each says what `latest` shows when it is made."""
        # A racer goes in one piece where it can, so that no other can come in between.
        limit = self._row_limit if situation.wanted.races else min(self._row_limit, BATCH_ROWS)
        batch: Batch = []
        size, seen = 0, latest().seen
        for new_row in new_rows:
            row = self._outgoing(new_row, situation, seen, len(batch))
            if batch and (len(batch) == limit or size + len(row.body) > BATCH_BYTES):
                yield batch
                batch, size, seen = [], 0, latest().seen
                row = self._outgoing(new_row, situation, seen, 0)
            batch.append(row)
            size += len(row.body)
        yield batch

    def _outgoing(self, new_row: NewRow, situation: Situation, seen: Seen, number: int) -> Outgoing:
        mark, row_id = new_row.mark, id_for(new_row, situation)
        cleared = mark.cleared or situation.thread.cleared
        mark = mark._replace(seen=mark.seen or seen, number=number, cleared=cleared)
        if mark.retires:
            mark = mark._replace(removed=frozenset(filter(situation.is_removal, mark.retires)))
        if mark.changes_nothing and not (new_row.is_copy or mark.signpost):
            body = filled_in(self._bodies[new_row.message.id], row_id, mark)
        else:
            body = self._encoded(new_row, row_id, mark)
        return Outgoing(new_row._replace(mark=mark), row_id, body)

    def _encoded(self, new_row: NewRow, row_id: str, mark: Mark | None) -> bytes:
        strict, exposed = self.strict and not new_row.is_copy, self.exposed
        exposed &= WRITER_KEY not in new_row.message.meta  # The LLM gets a reply when it ends.
        if new_row.is_copy and new_row.over and new_row.message.role != "system":
            exposed &= new_row.over.is_exposed  # Its writer may have kept it from the LLM.
        return encode_row(
            new_row.message, row_id, mark, origin=self.origin, strict=strict, exposed=exposed
        )
