"""One caller's following of a thread: where it starts, and how it keeps up with the polls."""

import math
from collections import deque

from .._errors import MemoryLayerError
from .._transcript.home import Home
from .._transcript.read.copy import BATCH_ROWS
from .._transcript.read.source import own_copy, scope_of
from .._transcript.read.window import need_for_window, originals_need, window_of
from .._transcript.rows.marks import Place
from .cursors import WindowStart, read_cursor, recover
from .events import EventStream, FollowReset, MessageAdded, MessageRemoved
from .poller import PollInterval
from .reading import REMEMBERED_MESSAGES
from .reported import PendingEvent, ReportedMessages
from .sharing import shared
from .state import MessageVersion, ThreadState, reaches
from .thread_poller import FollowedThreads, ThreadPoller

MessageEvent = MessageAdded | MessageRemoved | FollowReset

# The most that a cursor, which anyone can make up, may cause to be read.
_MAX_RESUMED_INDEXES = 2 * REMEMBERED_MESSAGES


class Follower(EventStream[MessageEvent]):
    """The iterator that `Store.follow` returns.

    Its state changes only after a step's last await, so cancelling a wait loses no event.
    """

    def __init__(
        self,
        home: Home,
        thread_id: str,
        *,
        window: int | None,
        cursor: str | None,
        interval: float,
        max_interval: float,
        skip_unreadable: bool,
    ) -> None:
        if cursor is not None and not isinstance(cursor, str):
            raise ValueError(f"cursor must be text, not {type(cursor).__name__}")
        self._home, self._thread_id, self._window = home, thread_id, window
        self._interval = PollInterval(interval, max_interval)
        self._skip_unreadable = skip_unreadable
        self._scope = scope_of(home.api, thread_id)
        self._cursor = None if cursor is None else read_cursor(cursor, self._scope)
        self._must_send_reset = cursor is not None  # Until the cursor has proved usable.
        self._poller: ThreadPoller | None = None
        self._first_poll = 0
        self._reported: ReportedMessages | None = None
        self._pending: deque[PendingEvent] = deque()
        # These describe the state that was compared last. Holding it would keep its messages alive.
        self._compared_number = 0
        self._newest_compared: Place | None = None
        self._unreadable_rows = 0

    def ignore_cursor(self) -> None:
        """Begin with `FollowReset` and the window, if a cursor was given and is not yet in use."""
        self._cursor = None

    def _release(self) -> None:
        self._poller = self._reported = None
        self._pending.clear()

    async def _next(self) -> MessageEvent | None:
        if self._reported and self._must_send_reset:
            self._must_send_reset = False
            return FollowReset(cursor=self._reported.cursor)
        if self._reported and self._pending:
            pending = self._pending.popleft()
            message = own_copy(pending.row, self._scope) if pending.row else None
            return self._reported.report(pending, message)
        await self._step(self._current_poller())
        return None

    def _current_poller(self) -> ThreadPoller:
        """Return the poller on this event loop, which need not be the loop of the last call."""
        threads = shared(FollowedThreads, self._home)
        poller = threads.poller_for(self._home, self._thread_id, self._window)
        if poller is not self._poller:
            # What the poller has read so far may be from before this caller's last write.
            self._poller, self._first_poll = poller, poller.add_follower()
            self._compared_number = 0
        return poller

    async def _step(self, poller: ThreadPoller) -> None:
        """Take one step toward the next event: poll, read further back, start or compare."""
        state = poller.reader.state
        if not poller.has_finished(self._first_poll) or state.number == self._compared_number:
            await poller.wait_and_poll(self._interval)
        elif not state.copy.is_whole and (rows := self._rows_needed(poller, state)):
            await poller.read_further_back(rows, self._interval)
        elif self._reported is None:
            self._reported = self._already_reported(state)
            self._newest_compared = self._reported.start.first_place if self._reported else None
        else:
            await self._compare(poller, state, self._reported)

    def _rows_needed(self, poller: ThreadPoller, state: ThreadState) -> int:
        """Return how many older rows it takes to tell what has changed for this follower."""
        copy, reported = state.copy, self._reported
        if reported is None:
            return self._rows_needed_to_start(state)
        if copy.reaches_a_clear:
            return 0
        as_many_again = max(len(copy.rows), BATCH_ROWS)
        if self._newest_compared is None:
            return as_many_again
        differing, missing = self._differing(state, reported), reported.missing_from(state)
        # A message that the copy lacks may have been deleted, or may only be further back. If one
        # has gone by a plain delete, it may be the first of many, so all of them are looked for.
        unknown = [one for one in missing if not state.shows_gone(one)]
        has_plain_delete = any(state.shows_gone(m) and not state.is_retired(m) for m in missing)
        if unknown and (has_plain_delete or len(copy.rows) < poller.reader.watched_rows):
            return min(max(len(unknown), BATCH_ROWS), as_many_again * 4)
        if not all(reaches(copy, old.stamp) for old in reported.maybe_duplicated(differing)):
            return as_many_again
        new = [state.rows[one.id] for one in differing if not reported.has(one.id)]
        places = [self._newest_compared, *(row.place for row in new)]
        return copy.shortfall(places) or originals_need(copy, new)

    def _rows_needed_to_start(self, state: ThreadState) -> int:
        copy = state.copy
        if self._cursor and copy.next_index - self._cursor.start.floor > _MAX_RESUMED_INDEXES:
            self._cursor = None
        if self._cursor:
            return copy.shortfall([self._cursor.start.first_place])
        return 0 if copy.reaches_a_clear else need_for_window(self._window)(copy)

    def _already_reported(self, state: ThreadState) -> ReportedMessages | None:
        """Return what the caller has at the start, or None to try again without the cursor."""
        capacity = max(self._window or 0, REMEMBERED_MESSAGES)
        if cursor := self._cursor:
            versions, self._cursor = recover(cursor, state), None
            if versions is None:
                return None
            self._must_send_reset = False
            return ReportedMessages(
                self._scope, capacity, cursor.start, cursor.as_of, versions, cursor.recent
            )
        start = _start_of_window(state, self._window)
        return ReportedMessages(self._scope, capacity, start, state.newest)

    def _differing(self, state: ThreadState, reported: ReportedMessages) -> list[MessageVersion]:
        has_missed_none = state.number == self._compared_number + 1
        return reported.differing(state.changed if has_missed_none else state.versions.values())

    async def _compare(
        self, poller: ThreadPoller, state: ThreadState, reported: ReportedMessages
    ) -> None:
        """Queue the events that bring the caller's list up to this state."""
        unreadable = [row for row in state.unreadable if not reported.start.excludes(row.place)]
        if len(unreadable) > self._unreadable_rows:
            try:  # This raises for them, or logs that they are skipped.
                await poller.reader.source.messages_of(
                    state.copy, unreadable, skip_unreadable=self._skip_unreadable
                )
            except MemoryLayerError as error:
                poller.back_off(error)
                await poller.wait_and_poll(self._interval)
                return
        self._pending.extend(reported.events_to_reach(state, self._differing(state, reported)))
        self._compared_number, self._unreadable_rows = state.number, len(unreadable)
        self._newest_compared = _newest_place(state)


def _newest_place(state: ThreadState) -> Place | None:
    newest = next((row for row in state.copy.rows[:BATCH_ROWS] if row.id), None)
    return Place(newest.time, min(newest.index, state.copy.next_index)) if newest else None


def _start_of_window(state: ThreadState, window: int | None) -> WindowStart:
    rows = state.copy.transcript.rows
    first = len(rows) - len(window_of(state.copy, window))
    start = WindowStart(position=state.copy.floor - 1)
    for row in rows[:first]:
        start = start.moved_past(row.place)
    if rows[first:] and start.position >= 0:
        return start._replace(place=max(start.place, rows[first].place._replace(tie=-math.inf)))
    return start
