"""What a poll of one thread reads, shared by all who follow it."""

import math

import anyio

from .._transcript.read.copy import OVERLAP_ROWS, UNREAD, Copy, cut_before
from .._transcript.read.listing import MAX_PAGE
from .._transcript.read.reader import LIGHT_BYTES, probe_bytes
from .._transcript.read.source import Source
from .._transcript.read.window import need_for_window
from .._transcript.rows.marks import CLOCK_SLACK
from .hub import Hub, ThreadPoller
from .polling import Pace
from .view import View

REMEMBERED_MESSAGES = 10_000

_WATCHED_ROWS = 500
_KEEP_EXTRA_ROWS_FOR = 5.0
_IDLE_BYTES_A_SECOND = 25_000
# On a thread that is never still, only reading the rows again shows a plain delete.
_LONGEST_TRUST = 20.0


class Feed(ThreadPoller):
    """One thread's latest `view`. It keeps no events: each follower compares at its own speed."""

    def __init__(self, hub: Hub, source: Source, window: int | None) -> None:
        super().__init__(hub, source.thread_id)
        self.source, self.view, self._window = source, View.of(UNREAD), window
        # How many of the newest rows it checks for plain deletes.
        self.watched_rows = max(window or REMEMBERED_MESSAGES, _WATCHED_ROWS)
        self._rows_wanted = 0
        self._newcomers_poll = 0
        self._keep_until = self._probed_at = self._checked_at = -math.inf
        self._second_look_at = math.inf

    @property
    def exists(self) -> bool:
        return self.view.copy.exists and not self.view.copy.is_unread

    @property
    def own_writes(self) -> int:
        return self.source.cached.writes

    def join(self) -> int:
        """Return the number of a poll that will have all that was written before now."""
        self._newcomers_poll = self.ask()
        return self._newcomers_poll

    async def extend(self, size: int, pace: Pace) -> None:
        """Have a poll read older rows too: at most a page, so as to hold up no other follower."""
        self._rows_wanted = max(self._rows_wanted, len(self.view.copy.rows) + min(size, MAX_PAGE))
        number = self.ask()
        while not self.has_made(number):
            await self.turn(pace)

    async def _read(self) -> bool:
        source, before, writes = self.source, self.view.copy, self.own_writes
        wanted, now = self._rows_wanted, anyio.current_time()
        if not self.has_made(1):
            copy = await source.read(need_for_window(self._window))
            # Beside a rollback, SQLite can miss a thread for a moment.
            copy = copy if copy.exists else await source.reader.catch_up(copy)
            changed, self._probed_at, self._checked_at = True, now, now
        else:
            known = self._trimmed(before) if now > self._keep_until and not wanted else before
            copy = await self._refreshed(known)
            changed = copy is not known
        if wanted > len(copy.rows) and not copy.is_whole:
            copy = await source.reader.extend(copy, wanted - len(copy.rows))
            self._keep_until = anyio.current_time() + _KEEP_EXTRA_ROWS_FOR
        if changed or now >= self._second_look_at:
            self._second_look_at = now + CLOCK_SLACK.total_seconds() if changed else math.inf
        self._rows_wanted = 0 if self._rows_wanted == wanted else self._rows_wanted
        if copy is not before:
            self.view = View.of(copy, self.view)
            if len(copy.rows) >= len(source.cached.end.rows):
                source.offer(copy, writes, 0)
        return changed

    def _trimmed(self, copy: Copy) -> Copy:
        keep = self.watched_rows + OVERLAP_ROWS
        shorter = copy.trimmed(keep) if len(copy.rows) > keep + OVERLAP_ROWS else copy
        return shorter if len(shorter.rows) >= self.watched_rows else copy

    async def _refreshed(self, copy: Copy) -> Copy:
        reader, now, depth = self.source.reader, anyio.current_time(), len(copy.rows)
        if probe_bytes(copy, depth) <= max(
            (now - self._probed_at) * _IDLE_BYTES_A_SECOND, LIGHT_BYTES
        ):
            self._probed_at = now
        else:  # Until there is an allowance for a large row, those behind it are taken on trust.
            while probe_bytes(copy, depth) > LIGHT_BYTES:
                depth = cut_before(copy.rows, depth - 1)
        is_partial = depth < len(copy.rows)
        count, only_the_end = None, False
        # An update that overlapped with the last change can leave the count and the depth as
        # they were, so the end is read once more after each.
        if now < self._second_look_at or is_partial:
            holds, count = await reader.probe(copy, depth)
            if holds and count == copy.count:
                self._checked_at = now
                return copy
            only_the_end = is_partial and count > copy.count
        # A follower that is reading further back would never get there if each poll began afresh.
        is_recent = self._rows_wanted > 0 or now < self._checked_at + _LONGEST_TRUST
        trusts = is_recent and self.has_made(self._newcomers_poll)
        copy = await reader.catch_up(
            copy, count=count, only_the_end=only_the_end, trusts_if_busy=trusts
        )
        self._checked_at = self._checked_at if trusts else now
        return copy
