"""Drafts as the bodies of append requests, each of a size that the server and any proxy takes."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from ..read.copy import BATCH_ROWS
from ..rows.codec import encode_row, with_id
from ..rows.marks import UNMARKED
from .drafts import id_for
from .situation import Situation
from .steps import Draft

# Aether sends a body over 256 KiB in chunks, which it can lose. A stock nginx allows 1 MiB.
BATCH_BYTES = 240_000
# On PostgreSQL, a batch is easy to read only if it fits in a page.
_MOST_ROWS_IN_ONE_PIECE = 900


class Outgoing(NamedTuple):
    draft: Draft
    row_id: str
    body: bytes


Batch = list[Outgoing]


@attrs.define(eq=False, repr=False)
class Batcher:
    """For one call. `home` is its workspace and thread, and the rest is as for `encode_row`."""

    home: tuple[str, str]
    origin: str | None
    strict: bool
    _row_limit: int = _MOST_ROWS_IN_ONE_PIECE
    _bodies: dict[str, bytes] = attrs.Factory(dict)

    def check(self, drafts: list[Draft]) -> None:
        """Raise `ValueError` for any of the caller's messages that cannot be stored."""
        for draft in drafts:
            if not draft.is_copy and draft.message.id not in self._bodies:
                body = encode_row(draft.message, "", origin=self.origin, strict=self.strict)
                self._bodies[draft.message.id] = body

    def halve(self, rows: int) -> bool:
        """Send half that many rows at a time from now on. False says that it was one already."""
        rows = min(rows, self._row_limit)
        self._row_limit = max(rows // 2, 1)
        return rows > 1

    def batches(self, drafts: list[Draft], now: Situation) -> Iterator[Batch]:
        """Yield the batches of drafts that have been checked."""
        # An exclusive save goes in one piece where it can, so that no turn can come in between.
        limit = self._row_limit if now.wanted.exclusive else min(self._row_limit, BATCH_ROWS)
        batch: Batch = []
        size = 0
        for draft in drafts:
            row_id = id_for(draft, self.home, now)
            body = self._body(draft, row_id)
            if batch and (len(batch) == limit or size + len(body) > BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(Outgoing(draft, row_id, body))
            size += len(body)
        yield batch

    def _body(self, draft: Draft, row_id: str) -> bytes:
        if draft.mark is UNMARKED and not draft.is_copy:
            return with_id(self._bodies[draft.message.id], row_id)
        strict = self.strict and not draft.is_copy
        return encode_row(draft.message, row_id, draft.mark, origin=self.origin, strict=strict)
