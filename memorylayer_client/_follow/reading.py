"""The requests of one poll of a thread.

The first poll loads the window. A later one begins with a probe: one small request, which gives the
thread's next index and the two rows at the depth where the copy ends. If both are as before, then
nothing has changed and the poll is over. Otherwise the copy is caught up, as it is for any load.
About two seconds after a change, one poll skips the probe and reads the end again: see `read`.

A plain delete is another client's delete of a row. It leaves no mark and does not use up an index,
so it shows only in that older rows are found at a lesser depth. That is what the probe is for.
"""

import math

import anyio

from .._transcript.read.copy import OVERLAP_ROWS, UNREAD, Copy, cut_before
from .._transcript.read.listing import MAX_PAGE
from .._transcript.read.reader import LIGHT_BYTES, probe_bytes
from .._transcript.read.source import Source
from .._transcript.read.window import need_for_window
from .._transcript.rows.marks import CLOCK_SLACK
from .state import ThreadState

REMEMBERED_MESSAGES = 10_000

_WATCHED_ROWS = 500
_KEEP_EXTRA_ROWS_FOR = 5.0
_IDLE_BYTES_A_SECOND = 25_000
# Each append shifts every depth. So in a thread that is never still, only reading the watched rows
# again shows a plain delete, and that is done after this many seconds.
_LONGEST_TRUST = 20.0


class PollReader:
    """Keeps one thread's `state` current. It queues no events: each follower works out its own."""

    def __init__(self, source: Source, window: int | None) -> None:
        self.source, self._window = source, window
        self.state = ThreadState.of(UNREAD)
        self.watched_rows = max(window or REMEMBERED_MESSAGES, _WATCHED_ROWS)
        """How many of the newest rows are checked for plain deletes."""
        self._rows_wanted = 0
        self._keep_extra_rows_until = self._fully_probed_at = self._verified_at = -math.inf
        self._reread_at = math.inf

    @property
    def own_writes(self) -> int:
        """A number that changes whenever this Store writes to the thread."""
        return self.source.cached.writes

    def want_older_rows(self, rows: int) -> None:
        """Have the next poll read further back, by at most a page so as to hold up no follower."""
        depth = len(self.state.copy.rows) + min(rows, MAX_PAGE)
        self._rows_wanted = max(self._rows_wanted, depth)

    async def read(self, *, is_first: bool, has_new_follower: bool) -> bool:
        """Replace `state` with the thread as it is now, and return whether that has changed.

        Rows that are only read further back, for a follower, do not count as a change.
        """
        source, before, writes = self.source, self.state.copy, self.own_writes
        wanted, now = self._rows_wanted, anyio.current_time()
        if is_first:
            copy, changed = await self._load_the_window(), True
            self._fully_probed_at = self._verified_at = now
        else:
            keeps_all = wanted or now <= self._keep_extra_rows_until
            known = before if keeps_all else self._trimmed(before)
            copy = await self._refreshed(known, has_new_follower)
            changed = copy is not known
        if wanted > len(copy.rows) and not copy.is_whole:
            copy = await source.reader.extend(copy, wanted - len(copy.rows))
            self._keep_extra_rows_until = anyio.current_time() + _KEEP_EXTRA_ROWS_FOR
        if self._rows_wanted == wanted:
            self._rows_wanted = 0
        # An update that overlapped with this change can leave the next index and the depths as they
        # are, which no probe would notice. So the thread's end is read once more, a little later.
        if changed:
            self._reread_at = now + CLOCK_SLACK.total_seconds()
        elif now >= self._reread_at:
            self._reread_at = math.inf
        if copy is not before:
            self.state = ThreadState.of(copy, self.state)
            if len(copy.rows) >= len(source.cached.end.rows):
                source.offer(copy, writes, 0)
        return changed

    async def _load_the_window(self) -> Copy:
        copy = await self.source.read(need_for_window(self._window))
        # Beside a rollback, SQLite can miss a thread for a moment.
        return copy if copy.exists else await self.source.reader.catch_up(copy)

    def _trimmed(self, copy: Copy) -> Copy:
        """Return the copy without the rows that are too old to be watched."""
        keep = self.watched_rows + OVERLAP_ROWS
        shorter = copy.trimmed(keep) if len(copy.rows) > keep + OVERLAP_ROWS else copy
        return shorter if len(shorter.rows) >= self.watched_rows else copy

    async def _refreshed(self, copy: Copy, has_new_follower: bool) -> Copy:
        """Return the copy brought up to date, which is the same object if nothing has changed."""
        reader, now = self.source.reader, anyio.current_time()
        depth = self._depth_to_probe(copy, now)
        is_shallow = depth < len(copy.rows)
        next_index, only_the_end = None, False
        if now < self._reread_at or is_shallow:
            is_in_place, next_index = await reader.probe(copy, depth)
            if is_in_place and next_index == copy.next_index:
                self._verified_at = now
                return copy
            only_the_end = is_shallow and next_index > copy.next_index
        # A follower that is reading further back would never get there if each poll began afresh.
        can_wait = self._rows_wanted > 0 or now < self._verified_at + _LONGEST_TRUST
        trusts_old_rows = can_wait and not has_new_follower
        copy = await reader.catch_up(
            copy, next_index=next_index, only_the_end=only_the_end, trusts_if_busy=trusts_old_rows
        )
        if not trusts_old_rows:
            self._verified_at = now
        return copy

    def _depth_to_probe(self, copy: Copy, now: float) -> int:
        """Return the copy's whole depth, or less if the rows there are too large to fetch so often.

        The server can show that a row is there only by sending all of it.
        """
        depth = len(copy.rows)
        budget = max((now - self._fully_probed_at) * _IDLE_BYTES_A_SECOND, LIGHT_BYTES)
        if probe_bytes(copy, depth) <= budget:
            self._fully_probed_at = now
            return depth
        while probe_bytes(copy, depth) > LIGHT_BYTES:
            depth = cut_before(copy.rows, depth - 1)
        return depth
