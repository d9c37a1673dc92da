"""What a Store keeps of its threads between calls, shared by every loop and thread.

A copy never changes, so each call works on its own and hands the result back. No loop ever waits
for a lock that another loop holds.
"""

import contextlib
from collections.abc import AsyncIterator, Hashable
from typing import NamedTuple

import anyio

from ..._core.cache import LruCache, shared_state
from ..._core.per_loop import one_per_loop
from ..rows.row import Owner, Row
from .copy import UNREAD, Copy
from .saved_versions import SavedVersions

CACHE_BYTES = 64 * 1024 * 1024

_LEAST_BYTES = CACHE_BYTES // 1000  # So at most 1,000 threads.
_BYTES_OF_A_ROWS_OBJECTS = 1000
_BYTES_OF_A_REVISION = 200
_MAX_REVISIONS = 50_000
_SURPLUS_ROWS = 500
_MAX_DOUBTFUL_DELETES = 1000


class LastList(NamedTuple):
    """The list that was saved or loaded last, and the live rows from its first message to its last.

    While those rows stay, a save of a list that begins with the same messages can skip them.
    """

    fields: list[
        object
    ]  # Each message's `compared_fields`, in a copy that the caller cannot change.
    rows: list[Row]


class CachedThread:
    """One user's thread: its copies, and what writes have learnt of its row ids."""

    def __init__(self) -> None:
        self.end: Copy = UNREAD
        self.start: Copy | None = None  # The first rows, for a context's opening.
        self.start_is_current = False  # `start` was checked when `end` was last read.
        self.needs_full_read = False  # A write has ended without learning what it did.
        self.writes = 0  # It rises as each write begins and ends, which shows a read an overlap.
        self.last_list: LastList | None = None
        self.last_load: dict[str, str | None] = {}  # Its messages' revisions, by id and in order.
        self.saved_versions = SavedVersions()  # It outlasts the thread's deletion.
        self.owner: Owner | None = None  # The tenant and user, once a write has had to ask.
        self.plain_ids_are_taken = False  # Another user's thread of this name has our row ids.
        self.doubtful_deletes: dict[str, None] = {}  # Row ids that a DELETE may still reach.
        self._rows_needed = self._writers = 0

    def note_doubtful_delete(self, row_id: str) -> None:
        with shared_state:
            self.doubtful_deletes[row_id] = None
            if len(self.doubtful_deletes) > _MAX_DOUBTFUL_DELETES:
                del self.doubtful_deletes[next(iter(self.doubtful_deletes))]

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Admit one writer at a time on this loop, in the order that they came."""
        async with one_per_loop(self, lambda: anyio.Lock(fast_acquire=True)):
            with shared_state:
                self.needs_full_read |= self._writers > 0
                self._writers, self.writes = self._writers + 1, self.writes + 1
                mine = self.writes
            try:
                yield
            finally:
                with shared_state:
                    self.needs_full_read |= self.writes != mine  # Another loop has written too.
                    self._writers, self.writes = self._writers - 1, self.writes + 1

    def keep_read(self, end: Copy, writes: int, rows_needed: int) -> None:
        """Keep a current copy, unless a write has begun or ended since `writes`."""
        with shared_state:
            if writes == self.writes and not self._writers:
                self.keep(end, rows_needed)
                self.needs_full_read = self.start_is_current = False

    def keep(self, end: Copy, rows_needed: int) -> None:
        """Keep little more of a growing thread than any call has needed."""
        self._rows_needed = max(self._rows_needed, rows_needed)
        if len(end.rows) > self._rows_needed + _SURPLUS_ROWS:
            end = end.trimmed(self._rows_needed + _SURPLUS_ROWS // 2)
        self.end = end

    def forget(self) -> None:
        with shared_state:
            self.writes, self.start_is_current = self.writes + 1, False
            self.end, self.start, self.last_list, self.last_load = UNREAD, None, None, {}

    def weigh(self) -> int:
        """Return about how many bytes it holds, after letting go of what could never fit."""
        with shared_state:
            if len(self.last_load) > _MAX_REVISIONS:
                self.last_load = dict(list(self.last_load.items())[-_MAX_REVISIONS:])
            remembered = self.saved_versions.size + len(self.last_load) * _BYTES_OF_A_REVISION
            room = CACHE_BYTES - remembered
            while (weight := self._weight()) > room:
                size = len(self.end.rows) * room // weight * 9 // 10
                self.end, self.start, self.last_list = self.end.trimmed(size), None, None
            return max(weight + remembered, _LEAST_BYTES)

    def _weight(self) -> int:
        copies = [self.end, self.start] if self.start else [self.end]
        rows = sum(len(copy.rows) + len(copy.fringe) for copy in copies)
        weight = sum(copy.size for copy in copies) + _BYTES_OF_A_ROWS_OBJECTS * rows
        # The list that was saved last holds as much again for each of its rows.
        last_list = len(self.last_list.rows) if self.last_list else 0
        return weight + (weight * last_list // rows if rows else 0)


class Cache:
    """The threads used last, up to `CACHE_BYTES` in all."""

    def __init__(self) -> None:
        self._threads: LruCache[CachedThread] = LruCache(CACHE_BYTES)

    def get(self, key: Hashable) -> CachedThread:
        return self._threads.get(key, CachedThread)

    def keep(self, key: Hashable, thread: CachedThread) -> None:
        self._threads.keep(key, thread, thread.weigh())

    def forget(self) -> None:
        for _, thread in self._threads.items():
            thread.forget()
