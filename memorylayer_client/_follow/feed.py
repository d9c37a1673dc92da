"""What a poll of one thread reads, shared by all who follow it."""

import math

import anyio
import attrs

from .._errors import MemoryLayerError
from .._transcript.memory import ThreadMemory
from .._transcript.table import Listing, Table
from .hub import Hub, ThreadPoller
from .polling import Pace
from .tail import OVERLAP_INDEXES, catch_up, first_read, read_between
from .view import View

REMEMBERED_MESSAGES = 10_000

_WATCHED_ROWS = 500
_KEEP_EXTRA_ROWS_FOR = 5.0
_IDLE_BYTES_A_SECOND = 25_000


class Feed(ThreadPoller):
    """One thread's latest `view`. It keeps no events: each follower compares at its own speed."""

    def __init__(self, hub: Hub, thread_id: str, window: int | None, memory: ThreadMemory) -> None:
        super().__init__(hub, thread_id)
        self.table, self.view = Table(hub.api, thread_id), View.of(Listing([], 0, exists=False))
        self._window, self._memory = window, memory
        self._checked_at = self._keep_until = -math.inf
        self._reaching = anyio.Lock(fast_acquire=True)
        self._older: Listing | None = None

    @property
    def exists(self) -> bool:
        return self.view.listing.exists

    @property
    def own_writes(self) -> int:
        return self._memory.changes

    async def reach(self, floor: int, pace: Pace) -> None:
        """Extend the view down to an index. Polls go on while the older rows are read."""
        async with self._reaching:
            while floor < self.view.floor:
                self._keep_until = math.inf
                try:
                    self._older = await read_between(self.table, floor, self.view.floor)
                except MemoryLayerError as error:
                    self.wait_out(error)
                finally:
                    self._keep_until = anyio.current_time() + _KEEP_EXTRA_ROWS_FOR
                number = self.ask()
                while not self.has_made(number):
                    await self.turn(pace)

    async def _read(self) -> bool:
        before, older = self.view, self._older
        if not self.has_made(1):
            self.view = View.of(await first_read(self.table, self._window))
            self._checked_at, changed = anyio.current_time(), True
        else:
            known = self._resized(before.listing)
            found = await self._catch_up(known)
            changed = found is not known
            if found is not before.listing:
                view = View.of(found, before)
                self.view = view if await self._is_confirmed(view, known) else before
        self._older = None if self._older is older else self._older
        return changed

    def _resized(self, known: Listing) -> Listing:
        """Return the listing with the older rows that were asked for, or without surplus ones."""
        if (older := self._older) and older.floor < known.floor <= (older.ceiling or 0):
            return attrs.evolve(older.overlaid(known), exists=known.exists)
        keep = max(self._window or REMEMBERED_MESSAGES, _WATCHED_ROWS) + OVERLAP_INDEXES
        if len(known.rows) < keep + OVERLAP_INDEXES or anyio.current_time() < self._keep_until:
            return known
        floor = min(known.rows[-keep].index, known.count - OVERLAP_INDEXES)
        if floor <= known.floor:
            return known
        return Listing([row for row in known.rows if row.index >= floor], known.count, floor)

    async def _catch_up(self, known: Listing) -> Listing:
        if glance := self.view.glance if known is self.view.listing else None:
            allowance = (anyio.current_time() - self._checked_at) * _IDLE_BYTES_A_SECOND
            will_do = glance.position == 0 or allowance < glance.bytes_saved
            if will_do and await glance.sees_no_change(self.table, known):
                return known
        found = await catch_up(self.table, known)
        self._checked_at = anyio.current_time()
        return found

    async def _is_confirmed(self, view: View, known: Listing) -> bool:
        """Beside a rollback rows can seem to be gone, so that takes a second read to agree."""
        if view.losses == self.view.losses:
            return True
        again = await catch_up(self.table, view.listing if view.listing.exists else known)
        return view.lost_since(self.view).isdisjoint(row.key for row in again.rows)
