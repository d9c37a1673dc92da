"""One caller's following of a thread: where it starts, and how it keeps up with the shared feed."""

import math
from collections import deque

from .._core.ids import digest
from .._errors import MemoryLayerError
from .._transcript.memory import ThreadMemory
from .._transcript.reading import SPARE_ROWS, messages_of, newest, shortfall
from .._transcript.rows.row import Row
from .cursors import Cursor, Edge, read_cursor, recover
from .events import Events, FollowReset, MessageAdded, MessageRemoved
from .feed import REMEMBERED_MESSAGES, Feed
from .hub import Hub
from .polling import Circle, Pace
from .shown import Change, Shown
from .tail import OVERLAP_INDEXES
from .view import Note, View

MessageEvent = MessageAdded | MessageRemoved | FollowReset

# The most that a cursor, which anyone can make up, may cause to be read.
_MAX_RESUMED_INDEXES = 2 * REMEMBERED_MESSAGES


class Follower(Events[MessageEvent]):
    """Its state changes only after a step's last await, so cancelling a wait loses no event."""

    def __init__(
        self,
        circle: Circle,
        thread_id: str,
        memory: ThreadMemory,
        pace: Pace,
        *,
        window: int | None,
        after: str | None,
        cursor: str | None,
        skip_unreadable: bool,
    ) -> None:
        if cursor is not None and not isinstance(cursor, str):
            raise ValueError(f"cursor must be text, not {type(cursor).__name__}")
        if cursor is not None and after is not None:
            raise ValueError("pass either after or cursor, not both")
        self._circle, self._thread_id = circle, thread_id
        self._memory, self._pace, self._window = memory, pace, window
        self._after, self._skip_unreadable = after, skip_unreadable
        self._scope = digest(circle.api.workspace, circle.api.user_id, thread_id)
        self._cursor = None if cursor is None else read_cursor(cursor, self._scope)
        self._owes_reset = cursor is not None
        self._feed: Feed | None = None
        self._first_poll = 0
        self._shown: Shown | None = None
        self._changes: deque[Change] = deque()
        # Of the view compared last. The view itself would keep its messages in memory.
        self._compared = 0
        self._upsets: tuple[int, int] | None = None
        self._unseen_from = self._skipped = 0

    def _let_go(self) -> None:
        self._feed = self._shown = None
        self._changes.clear()

    async def _next(self) -> MessageEvent | None:
        if self._shown and self._owes_reset:
            self._owes_reset = False
            return FollowReset(cursor=self._shown.cursor)
        if self._shown and self._changes:
            return self._shown.apply(self._changes.popleft())
        await self._step(self._current_feed())
        return None

    def _current_feed(self) -> Feed:
        """Return the feed on this event loop, which need not be the loop of the last call."""
        feed = self._circle.shared(Hub).feed(
            self._thread_id, lambda hub: Feed(hub, self._thread_id, self._window, self._memory)
        )
        if feed is not self._feed:
            # What the feed holds may be from before this caller's last write.
            self._feed, self._first_poll = feed, feed.ask()
            self._compared, self._upsets = 0, None
        return feed

    async def _step(self, feed: Feed) -> None:
        view = feed.view
        if not feed.has_made(self._first_poll) or view.number == self._compared:
            await feed.turn(self._pace)
        elif (floor := max(self._floor_needed(view), 0)) < view.floor:
            await feed.reach(floor, self._pace)
        elif self._shown is None:
            self._shown = self._start(view)
            self._upsets, self._unseen_from = (view.losses, view.falls), view.floor
        else:
            await self._compare(feed, view, self._shown)

    def _differing(self, view: View, shown: Shown) -> list[Note]:
        is_next = view.number == self._compared + 1
        return shown.differing(view.changed if is_next else view.notes.values())

    def _floor_needed(self, view: View) -> int:
        if self._shown is None:
            return self._floor_to_start(view)
        floor = min(self._unseen_from, view.floor)
        floor = self._shown.floor_to_judge(self._differing(view, self._shown), floor)
        if self._upsets and view.falls != self._upsets[1]:
            return 0
        if self._upsets is None or view.losses != self._upsets[0]:
            return min(floor, self._shown.lowest(floor))  # One removal may be the first of many.
        return floor

    def _floor_to_start(self, view: View) -> int:
        rows, count = view.transcript.rows, view.listing.count
        if self._cursor and count - self._cursor.edge.floor > _MAX_RESUMED_INDEXES:
            self._cursor = None
        if self._cursor:
            if self._cursor.edge.floor < view.floor:
                return self._cursor.edge.floor - SPARE_ROWS
            rows = [row for row in rows if not self._cursor.edge.hides(row.place)]
        elif self._after is not None:
            row = next((row for row in rows if row.message_id == self._after), None)
            if row is None or row.place.position < view.floor:
                return view.floor - max(count - view.floor, OVERLAP_INDEXES)
            return view.floor
        elif self._window is None:
            return 0
        elif len(rows) < self._window:
            return view.floor - max(count - view.floor, self._window)
        else:
            rows = rows[-self._window :]
        return view.floor - max(shortfall(view.listing, rows), 0)

    def _start(self, view: View) -> Shown | None:
        """Return what the caller has already, or None to try again without the cursor."""
        capacity, rows = max(self._window or 0, REMEMBERED_MESSAGES), view.transcript.rows
        if self._cursor:
            return self._resumed(self._cursor, view, capacity)
        if self._after is None:
            start = held = len(rows) - len(newest(rows, self._window, more_before=view.floor > 0))
        else:
            held = next((n for n, row in enumerate(rows, 1) if row.message_id == self._after), 0)
            unfit = (n for n, row in enumerate(rows[:held], 1) if _is_unfit(row, view))
            start = max(unfit, default=0)
        notes = [view.notes[row.message_id] for row in rows[start:held]]
        return Shown(self._scope, capacity, _edge_before(start, view), view.newest, notes)

    def _resumed(self, cursor: Cursor, view: View, capacity: int) -> Shown | None:
        notes, self._cursor = recover(cursor, view), None
        if notes is None:
            return None
        self._owes_reset = False
        return Shown(self._scope, capacity, cursor.edge, cursor.as_of, notes, cursor.recent)

    async def _compare(self, feed: Feed, view: View, shown: Shown) -> None:
        bad = [row for row in view.unreadable if not shown.edge.hides(row.place)]
        if len(bad) > self._skipped:
            try:
                await messages_of(feed.table, bad, skip_unreadable=self._skip_unreadable)
            except MemoryLayerError as error:
                feed.wait_out(error)
                await feed.turn(self._pace)
                return
        self._changes.extend(shown.changes_to(view, self._differing(view, shown)))
        self._compared, self._upsets = view.number, (view.losses, view.falls)
        self._unseen_from = max(view.floor, view.listing.count - OVERLAP_INDEXES)
        self._skipped = len(bad)


def _is_unfit(row: Row, view: View) -> bool:
    """Whether a row before `after` cannot be taken for one that the caller has."""
    return row.message is None or row.place.position < view.floor


def _edge_before(start: int, view: View) -> Edge:
    rows, edge = view.transcript.rows, Edge(top=view.floor - 1)
    for row in rows[:start]:
        edge = edge.past(row.place)
    if rows[start:] and edge.top >= 0:
        return edge._replace(place=max(edge.place, rows[start].place._replace(tie=-math.inf)))
    return edge
