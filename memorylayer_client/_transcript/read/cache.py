"""What a Store keeps of its threads between calls, shared by every loop and thread.

A copy never changes, so each call works on its own and hands the result back. No loop ever waits
for a lock that another loop holds.
"""

import contextlib
from collections.abc import AsyncIterator, Hashable
from typing import NamedTuple

import anyio

from ..._core.cache import Recent, shared_state
from ..._transport.pools import here
from ..rows.row import Owner, Row
from .copy import UNREAD, Copy
from .origins import Origins

CACHE_BYTES = 64 * 1024 * 1024

_LEAST_BYTES = CACHE_BYTES // 1000  # So at most 1,000 threads.
_BYTES_OF_A_ROWS_OBJECTS = 1000
_BYTES_OF_A_REVISION = 200
_MAX_REVISIONS = 50_000
_SURPLUS_ROWS = 500
_MAX_SPENT_IDS = 1000


class Saved(NamedTuple):
    """The list that was saved or loaded last, and the live rows from its first message to its last.

    While those rows stay, a list that begins with the same messages needs no comparing.
    """

    said: list[object]  # All that each message said then, out of the caller's reach.
    rows: list[Row]


class CachedThread:
    """One user's thread: its copies, and what writes have learnt of its row ids."""

    def __init__(self) -> None:
        self.end: Copy = UNREAD
        self.start: Copy | None = None  # For a context's opening.
        self.start_is_as_new = False  # Or else the end has been read since, and it has not.
        self.is_doubtful = False  # A write has ended without learning what it did.
        self.writes = 0  # Rises as each begins and ends.
        self.saved: Saved | None = None
        self.last_load: dict[str, str | None] = {}  # Its messages' revisions, by id and in order.
        self.origins = Origins()  # It outlasts the thread's deletion.
        self.owner: Owner | None = None
        self.plain_ids_are_taken = False
        self.spent: dict[str, None] = {}  # Row ids that a DELETE may still be on its way to.
        self._rows_needed = self._writers = 0
        self._turns: tuple[object, anyio.Lock] | None = None

    def spend(self, row_id: str) -> None:
        with shared_state:
            self.spent[row_id] = None
            if len(self.spent) > _MAX_SPENT_IDS:
                del self.spent[next(iter(self.spent))]

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Admit one writer at a time on this loop, in the order that they came."""
        loop, turns = here(), self._turns
        if turns is None or turns[0] != loop:
            turns = self._turns = loop, anyio.Lock(fast_acquire=True)
        async with turns[1]:
            with shared_state:
                self.is_doubtful |= self._writers > 0
                self._writers, self.writes = self._writers + 1, self.writes + 1
                mine = self.writes
            try:
                yield
            finally:
                with shared_state:
                    self.is_doubtful |= self.writes != mine  # Another loop has written too.
                    self._writers, self.writes = self._writers - 1, self.writes + 1

    def took_read(self, end: Copy, writes: int, rows_needed: int) -> None:
        """Keep a current copy, unless a write has begun or ended since `writes`."""
        with shared_state:
            if writes == self.writes and not self._writers:
                self.keep(end, rows_needed)
                self.is_doubtful = self.start_is_as_new = False

    def keep(self, end: Copy, rows_needed: int) -> None:
        """Keep little more of a growing thread than any call has needed."""
        self._rows_needed = max(self._rows_needed, rows_needed)
        if len(end.rows) > self._rows_needed + _SURPLUS_ROWS:
            end = end.trimmed(self._rows_needed + _SURPLUS_ROWS // 2)
        self.end = end

    def forget(self) -> None:
        with shared_state:
            self.writes, self.start_is_as_new = self.writes + 1, False
            self.end, self.start, self.saved, self.last_load = UNREAD, None, None, {}

    def weigh(self) -> int:
        """Return about how many bytes it holds, after letting go of what could never fit."""
        with shared_state:
            if len(self.last_load) > _MAX_REVISIONS:
                self.last_load = dict(list(self.last_load.items())[-_MAX_REVISIONS:])
            remembered = self.origins.size + len(self.last_load) * _BYTES_OF_A_REVISION
            room = CACHE_BYTES - remembered
            while (weight := self._weight()) > room:
                size = len(self.end.rows) * room // weight * 9 // 10
                self.end, self.start, self.saved = self.end.trimmed(size), None, None
            return max(weight + remembered, _LEAST_BYTES)

    def _weight(self) -> int:
        copies = [self.end, self.start] if self.start else [self.end]
        rows = sum(len(copy.rows) + len(copy.fringe) for copy in copies)
        weight = sum(copy.size for copy in copies) + _BYTES_OF_A_ROWS_OBJECTS * rows
        # The list that was saved last holds as much again for each of its rows.
        saved = len(self.saved.rows) if self.saved else 0
        return weight + (weight * saved // rows if rows else 0)


class Cache:
    """The threads used last, up to `CACHE_BYTES` in all."""

    def __init__(self) -> None:
        self._threads: Recent[CachedThread] = Recent(CACHE_BYTES)

    def get(self, key: Hashable) -> CachedThread:
        return self._threads.get(key, CachedThread)

    def keep(self, key: Hashable, thread: CachedThread) -> None:
        self._threads.keep(key, thread, thread.weigh())

    def forget(self) -> None:
        for _, thread in self._threads.items():
            thread.forget()
