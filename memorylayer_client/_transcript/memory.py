"""What a Store remembers of its threads between calls, shared by every loop and thread.

A call borrows a thread's `Knowledge` whole. One on another loop that finds it lent out starts with
none, as another Store would, so no loop ever waits for a lock that another loop holds.
"""

import contextlib
from collections.abc import AsyncIterator, Hashable

import anyio

from .._core.cache import Recent, shared_state
from .._transport.pools import here
from .knowledge import Knowledge
from .rows.row import Owner
from .table import Listing

_HOT_THREADS = 32
_MAX_ROWS = 200_000
_LEAST_WEIGHT = 200  # So at most 1,000 threads.
_SPARE_ROWS = 5000
_MAX_SPENT_IDS = 1000


class ThreadMemory:
    """One thread's knowledge, and the facts about its row ids that outlast forgetting that."""

    def __init__(self) -> None:
        self.owner: Owner | None = None
        self.plain_ids_are_taken = False
        self.spent: dict[str, None] = {}  # Row ids that a DELETE may still be on its way to.
        self.changes = 0
        self.size = 0
        self._knowledge: Knowledge | None = None
        self._borrowers = 0
        self._turns: tuple[object, anyio.Lock] | None = None
        self._longest_transcript = 0

    def spend(self, row_id: str) -> None:
        with shared_state:
            self.spent[row_id] = None
            if len(self.spent) > _MAX_SPENT_IDS:
                del self.spent[next(iter(self.spent))]

    @contextlib.asynccontextmanager
    async def changing(self, transcript_length: int = 0) -> AsyncIterator[Knowledge]:
        """Lend the knowledge to one writer at a time on this loop, in the order that they came."""
        loop, turns = here(), self._turns
        if turns is None or turns[0] != loop:
            turns = self._turns = loop, anyio.Lock(fast_acquire=True)
        async with turns[1]:
            with shared_state:
                known, self._knowledge = self._knowledge or Knowledge(), None
                self._borrowers += 1
                self.changes += 1
                mine = self.changes
            try:
                yield known
            finally:
                with shared_state:
                    self._borrowers -= 1
                    self._put_back(known if self.changes == mine else None, transcript_length)
                    self.changes += 1

    def took_load(self, found: Listing, changes: int, opening: Listing | None = None) -> None:
        """Take in a read of the thread's end, unless it began before the last of `changes`."""
        with shared_state:
            if changes != self.changes or self._borrowers:
                return
            known = self._knowledge or Knowledge()
            leaves_gap = found.floor > (known.end() if known.due is None else known.due)
            if leaves_gap or not known.took_listing(found):
                known = Knowledge()
                known.took_listing(found)
            if opening is not None:
                known.took_listing(opening)
            self._put_back(known, len(found.rows))

    def _put_back(self, known: Knowledge | None, transcript_length: int) -> None:
        longest = self._longest_transcript = max(self._longest_transcript, transcript_length)
        if known and len(known.rows) > longest + 2 * _SPARE_ROWS:
            known.trim(longest + _SPARE_ROWS)
        self._knowledge, self.size = known, len(known.rows) if known else 0

    def opening(self, size: int) -> tuple[list[int], int] | None:
        """Return the indexes of the first messages' rows, and the index up to which that holds."""
        with shared_state:
            known = self._knowledge
            if known is None or known.floor != 0 or known.due is not None:
                return None
            return [row.index for row in known.view.rows[:size]], known.count

    def forget(self) -> None:
        with shared_state:
            self.changes += 1
            self._put_back(None, 0)

    def cool(self) -> None:
        with shared_state:
            if self._knowledge:
                self._knowledge.cool()


class Memories:
    """The threads used last. Only the very last hold on to their messages."""

    def __init__(self) -> None:
        self._all: Recent[ThreadMemory] = Recent(_MAX_ROWS)
        self._hot: Recent[ThreadMemory] = Recent(_HOT_THREADS)

    def get(self, key: Hashable) -> ThreadMemory:
        return self._all.get(key, ThreadMemory)

    def keep(self, key: Hashable, memory: ThreadMemory) -> None:
        self._all.keep(key, memory, min(max(memory.size, _LEAST_WEIGHT), _MAX_ROWS))
        for cooled in self._hot.keep(key, memory):
            cooled.cool()

    def forget(self) -> None:
        for _, memory in self._all.items():
            memory.forget()
