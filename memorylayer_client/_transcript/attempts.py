"""Batches of rows, and what the failures of one batch have shown so far."""

from collections.abc import Iterator

import attrs

from .._core.retry import is_transient, never_ran
from .._errors import MemoryLayerError, ServerError, TransportError
from .._threads.records import is_missing_thread
from .rows import Outgoing

# The server is fastest at about 100 rows, and a stock nginx refuses bodies over 1 MiB.
_BATCH_ROWS = 100
BATCH_BYTES = 900_000

REFUSAL = "Failed to append messages"


class DroppedError(TransportError):
    """The server acknowledged rows and then rolled them back."""


def batches(rows: list[Outgoing]) -> Iterator[list[Outgoing]]:
    batch: list[Outgoing] = []
    size = 0
    for row in rows:
        if batch and (len(batch) == _BATCH_ROWS or size + len(row.body) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += len(row.body)
    if batch:
        yield batch


def is_refusal(error: BaseException) -> bool:
    """Whether the server itself failed the append, as it does for a row id that is taken."""
    return isinstance(error, ServerError) and error.detail == REFUSAL


@attrs.define
class Attempts:
    batch: list[Outgoing]
    in_doubt: bool = False
    thread_exists: bool = False
    # Finding out that an id is taken needs a few refusals in a row. They are not charged to the
    # retry policy, or a small one would lock a user out for good.
    free_refusals: int = 6
    _refused_id: str = ""
    _refusals: int = 0
    _failure: BaseException | None = None

    def note_failure(self, error: MemoryLayerError, first_id: str) -> None:
        self._failure = error
        self.in_doubt = not never_ran(error)
        # Racing first appends to a thread are refused too, so those do not count.
        if is_refusal(error) and self.thread_exists:
            self._refusals = self._refusals + 1 if first_id == self._refused_id else 1
            self._refused_id = first_id

    @property
    def was_refused(self) -> bool:
        return self._failure is not None and is_refusal(self._failure)

    def worth_repeating(self, error: BaseException) -> bool:
        if isinstance(error, DroppedError):
            return len(self.batch) == 1
        # A read that fails has had its own retries. An append finds its thread missing only if
        # that was deleted or rolled back in mid-request.
        return error is self._failure and (is_transient(error) or is_missing_thread(error))

    def stubborn_id(self) -> str | None:
        """The message whose row id seems to be taken."""
        # A rollback fails an append in the same words, but seldom this often in a row.
        return self._refused_id if self._refusals >= 3 else None
