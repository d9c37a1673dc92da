"""One caller's following of a thread: where it starts, and how it keeps up with the shared feed."""

import math
from collections import deque
from collections.abc import Callable

from .._core.api import Api
from .._errors import MemoryLayerError
from .._transcript.read.copy import BATCH_ROWS
from .._transcript.read.source import Source, own_copy, scope_of
from .._transcript.read.window import need_for_window, originals_need, window_of
from .._transcript.rows.marks import Place
from .cursors import Edge, read_cursor, recover
from .events import Events, FollowReset, MessageAdded, MessageRemoved
from .feed import REMEMBERED_MESSAGES, Feed
from .hub import Hub
from .polling import Circle, Pace
from .shown import Change, Shown
from .view import Note, View, reaches

MessageEvent = MessageAdded | MessageRemoved | FollowReset

# The most that a cursor, which anyone can make up, may cause to be read.
_MAX_RESUMED_INDEXES = 2 * REMEMBERED_MESSAGES


class Follower(Events[MessageEvent]):
    """Its state changes only after a step's last await, so cancelling a wait loses no event."""

    def __init__(
        self,
        circle: Circle,
        thread_id: str,
        source_on: Callable[[Api], Source],
        pace: Pace,
        *,
        window: int | None,
        cursor: str | None,
        skip_unreadable: bool,
    ) -> None:
        if cursor is not None and not isinstance(cursor, str):
            raise ValueError(f"cursor must be text, not {type(cursor).__name__}")
        self._circle, self._thread_id = circle, thread_id
        self._source_on, self._pace, self._window = source_on, pace, window
        self._skip_unreadable = skip_unreadable
        self._scope = scope_of(circle.api, thread_id)
        self._cursor = None if cursor is None else read_cursor(cursor, self._scope)
        self._owes_reset = cursor is not None
        self._feed: Feed | None = None
        self._first_poll = 0
        self._shown: Shown | None = None
        self._changes: deque[Change] = deque()
        # Of the view compared last. The view itself would keep its messages in memory.
        self._compared = 0
        self._newest: Place | None = None
        self._skipped = 0

    def _let_go(self) -> None:
        self._feed = self._shown = None
        self._changes.clear()

    async def _next(self) -> MessageEvent | None:
        if self._shown and self._owes_reset:
            self._owes_reset = False
            return FollowReset(cursor=self._shown.cursor)
        if self._shown and self._changes:
            change = self._changes.popleft()
            message = own_copy(change.row, self._scope) if change.row else None
            return self._shown.apply(change, message)
        await self._step(self._current_feed())
        return None

    def _current_feed(self) -> Feed:
        """Return the feed on this event loop, which need not be the loop of the last call."""
        feed = self._circle.shared(Hub).feed(
            self._thread_id, lambda hub: Feed(hub, self._source_on(hub.api), self._window)
        )
        if feed is not self._feed:
            # What the feed holds may be from before this caller's last write.
            self._feed, self._first_poll = feed, feed.join()
            self._compared = 0
        return feed

    async def _step(self, feed: Feed) -> None:
        view = feed.view
        if not feed.has_made(self._first_poll) or view.number == self._compared:
            await feed.turn(self._pace)
        elif not view.copy.is_whole and (more := self._need(feed, view)):
            await feed.extend(more, self._pace)
        elif self._shown is None:
            self._shown = self._start(view)
            self._newest = _start_of(self._shown.edge) if self._shown else None
        else:
            await self._compare(feed, view, self._shown)

    def _differing(self, view: View, shown: Shown) -> list[Note]:
        is_next = view.number == self._compared + 1
        return shown.differing(view.changed if is_next else view.notes.values())

    def _need(self, feed: Feed, view: View) -> int:
        """Return how many more rows it takes to tell what has changed for this follower."""
        copy, shown = view.copy, self._shown
        if shown is None:
            if self._cursor and copy.count - self._cursor.edge.floor > _MAX_RESUMED_INDEXES:
                self._cursor = None
            if self._cursor:
                return copy.shortfall([_start_of(self._cursor.edge)])
            return 0 if copy.reaches_a_clear else need_for_window(self._window)(copy)
        if copy.reaches_a_clear:
            return 0
        further = max(len(copy.rows), BATCH_ROWS)
        if self._newest is None:
            return further
        differing, missing = self._differing(view, shown), shown.missing_from(view)
        unjudged = [note for note in missing if not view.rules_out(note)]
        # One plain removal may be the first of many.
        is_removing = any(view.rules_out(n) and not view.is_retired(n) for n in missing)
        if unjudged and (is_removing or len(copy.rows) < feed.watched_rows):
            return min(max(len(unjudged), BATCH_ROWS), further * 4)
        if not all(reaches(copy, old.stamp) for old in shown.maybe_copied(differing)):
            return further
        new = [view.rows[note.id] for note in differing if not shown.has(note.id)]
        places = [self._newest, *(row.place for row in new)]
        return copy.shortfall(places) or originals_need(copy, new)

    def _start(self, view: View) -> Shown | None:
        """Return what the caller has already, or None to try again without the cursor."""
        capacity = max(self._window or 0, REMEMBERED_MESSAGES)
        if cursor := self._cursor:
            notes, self._cursor = recover(cursor, view), None
            if notes is None:
                return None
            self._owes_reset = False
            return Shown(self._scope, capacity, cursor.edge, cursor.as_of, notes, cursor.recent)
        start = len(view.copy.transcript.rows) - len(window_of(view.copy, self._window))
        return Shown(self._scope, capacity, _edge_before(start, view), view.newest)

    async def _compare(self, feed: Feed, view: View, shown: Shown) -> None:
        bad = [row for row in view.unreadable if not shown.edge.hides(row.place)]
        if len(bad) > self._skipped:
            try:
                await feed.source.messages_of(view.copy, bad, skip_unreadable=self._skip_unreadable)
            except MemoryLayerError as error:
                feed.wait_out(error)
                await feed.turn(self._pace)
                return
        self._changes.extend(shown.changes_to(view, self._differing(view, shown)))
        self._compared, self._skipped = view.number, len(bad)
        top = [row for row in view.copy.rows[:BATCH_ROWS] if row.id][:1]
        self._newest = Place(top[0].time, min(top[0].index, view.copy.count)) if top else None


def _start_of(edge: Edge) -> Place:
    return Place(edge.place.time, edge.floor)


def _edge_before(start: int, view: View) -> Edge:
    rows, edge = view.copy.transcript.rows, Edge(top=view.copy.floor - 1)
    for row in rows[:start]:
        edge = edge.past(row.place)
    if rows[start:] and edge.top >= 0:
        return edge._replace(place=max(edge.place, rows[start].place._replace(tie=-math.inf)))
    return edge
