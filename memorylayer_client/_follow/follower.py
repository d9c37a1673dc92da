"""Watching a thread by polling, on a server with no push channel and no safe cursor.

A poll asks for the rows from the position of the last known one. If that row is still there and
the new ones take exactly the indexes that the count went through, nothing else has changed.
Anything else means a delete or overlapping writers, and the thread's end is read and compared.
"""

from collections import deque
from collections.abc import AsyncIterator
from datetime import datetime
from itertools import islice

import anyio
import attrs

from .._core.retry import is_transient, logger, summary
from .._errors import MemoryLayerError
from .._messages.message import ChatMessage
from .._transcript.reading import messages_of, newest, read_window
from .._transcript.rows import Row
from .._transcript.table import MAX_PAGE, Listing, Table

_WATCHED_ROWS = 500  # A change among this many of the newest rows, or the window, shows.
_WATCHED_INDEXES = 128  # So does one this far below the count: more than a batch in flight.
_REMEMBERED_ROWS = 10_000
_MAX_OUTAGE_DELAY = 2.0

_Key = tuple[str, datetime]


@attrs.frozen
class MessageAdded:
    """A message is in the thread."""

    message: ChatMessage


@attrs.frozen
class MessageRemoved:
    """A message that was reported earlier has left the thread."""

    message_id: str


@attrs.define
class _Mark:
    index: int
    message_id: str
    time: datetime
    reported: bool = False


def _key(row: Row) -> _Key:
    # A message that is removed and saved again has the same row id, but a new time.
    return row.key


class _Memory:
    """The rows seen so far, as many as fit. Older ones are recognised by index and time."""

    def __init__(self) -> None:
        self.marks: dict[_Key, _Mark] = {}
        self._copies: dict[str, int] = {}
        self._horizon: tuple[int, datetime] | None = None

    def begin(self, found: Listing) -> None:
        if found.floor:
            self._horizon = found.rows[0].index, max(row.time for row in found.rows)

    def is_new(self, row: Row) -> bool:
        if _key(row) in self.marks:
            return False
        return not self._horizon or row.index > self._horizon[0] or row.time > self._horizon[1]

    def holds(self, message_id: str) -> bool:
        return message_id in self._copies

    def add(self, row: Row, *, reported: bool) -> None:
        self.marks[_key(row)] = _Mark(row.index, row.message_id, row.time, reported)
        if row.message_id:
            self._copies[row.message_id] = self._copies.get(row.message_id, 0) + 1

    def remove(self, key: _Key) -> _Mark:
        mark = self.marks.pop(key)
        if self._copies.get(mark.message_id, 0) > 1:
            self._copies[mark.message_id] -= 1
        else:
            self._copies.pop(mark.message_id, None)
        return mark

    def trim(self) -> None:
        for key in list(islice(self.marks, max(len(self.marks) - _REMEMBERED_ROWS, 0))):
            mark = self.remove(key)
            index, time = self._horizon or (mark.index, mark.time)
            self._horizon = max(index, mark.index), max(time, mark.time)

    def missing_from(self, found: Listing, floor: int) -> list[_Key]:
        present = {_key(row) for row in found.rows}
        return [k for k, mark in self.marks.items() if mark.index >= floor and k not in present]


class Follower(AsyncIterator[MessageAdded | MessageRemoved]):
    """Holds nothing open between events, so a loop can simply break.

    Its state changes only after a poll's last await, so cancelling a wait loses no event.
    """

    def __init__(
        self,
        table: Table,
        *,
        window: int | None,
        after: str | None,
        interval: float,
        max_interval: float,
        skip_unreadable: bool,
    ) -> None:
        if not 0 < interval <= max_interval:
            raise ValueError("interval must be above 0, and no more than max_interval")
        # This loop does the waiting, for as long as an outage lasts.
        once = attrs.evolve(table.api.retry, attempts=1)
        self._table = Table(attrs.evolve(table.api, retry=once), table.thread_id)
        self._window, self._after, self._skip_unreadable = window, after, skip_unreadable
        self._span = max(window or 0, _WATCHED_ROWS)
        self._interval, self._max_interval = interval, max_interval
        self._delay, self._due = interval, float("-inf")
        self._events: deque[MessageAdded | MessageRemoved] = deque()
        self._memory = _Memory()
        self._started = self._failing = self._closed = False
        # The rows from index `_floor` on, as the server lists them.
        self._watched: list[tuple[int, _Key]] = []
        self._floor = self._count = 0

    async def aclose(self) -> None:
        """End the iteration. It is optional, and here for `contextlib.aclosing`."""
        self._closed = True

    async def __anext__(self) -> MessageAdded | MessageRemoved:
        while not self._closed:
            if self._events:
                return self._events.popleft()
            await anyio.sleep_until(self._due)
            self._due = await self._poll_and_plan() + anyio.current_time()
        raise StopAsyncIteration

    async def _poll_and_plan(self) -> float:
        """Poll once, and return how long to wait."""
        try:
            await (self._poll() if self._started else self._start())
        except MemoryLayerError as error:
            if not is_transient(error):
                raise
            if not self._failing:
                name = self._table.thread_id
                logger.warning("following thread %r: %s; will keep trying", name, summary(error))
            self._failing = True
            self._delay = min(self._delay * 2, max(_MAX_OUTAGE_DELAY, self._max_interval))
            asked = getattr(error, "retry_after", None) or 0.0
            return max(self._delay, min(asked, self._table.api.retry.max_retry_after))
        self._failing = False
        self._delay = self._interval if self._events else min(self._delay * 1.5, self._max_interval)
        return self._delay

    async def _start(self) -> None:
        found = (await read_window(self._table, self._window and self._span))[0]
        if self._after is None:
            shown = known = newest(
                found.transcript().rows, self._window, more_before=found.floor > 0
            )
        else:
            if found.floor and all(row.message_id != self._after for row in found.rows):
                found = await self._table.since(0)
            known = found.transcript().rows
            ids = [row.message_id for row in known]
            shown = known[ids.index(self._after) + 1 :] if self._after in ids else known
        messages = await messages_of(self._table, shown, skip_unreadable=self._skip_unreadable)
        self._events.extend(map(MessageAdded, messages))
        reported = {row.message_id for row in known}
        for row in sorted(found.rows, key=lambda row: row.place):
            self._memory.add(row, reported=row.message_id in reported)
        self._memory.begin(found)
        # The read may have stopped among rows that share its lowest index.
        self._floor = found.floor
        self._watch([row for row in found.rows if row.index >= self._floor], found.count)
        self._started = True

    async def _poll(self) -> None:
        anchor = [key for _, key in self._watched[-1:]]
        offset = len(self._watched) - len(anchor)
        found = Listing(
            *await self._table.page(MAX_PAGE, floor=self._floor, offset=offset) or ([], 0)
        )
        new = found.rows[len(anchor) :]
        if (
            [_key(row) for row in found.rows[: len(anchor)]] == anchor
            and self._count + len(new) == found.count
            and all(row.index == index for index, row in enumerate(new, self._count))
            and all(map(self._memory.is_new, new))
            and not (new and self._watched and self._watched[-1][0] >= self._count)
        ):
            await self._report([], new)
            self._watch(new, found.count)
        else:
            # A count that has fallen out of sight may have climbed back by any amount since.
            lowest = min(self._count, found.count) if found.count >= self._floor else 0
            await self._compare(max(min(self._floor, lowest - _WATCHED_INDEXES), 0))

    async def _compare(self, floor: int) -> None:
        found = await self._table.since(floor)
        if floor and self._memory.missing_from(found, floor):
            # One removal may be the visible end of many.
            floor = min(floor, *(mark.index for mark in self._memory.marks.values()))
            found = await self._table.since(floor)
        floor = floor if found.exists else 0
        new = [
            row for row in sorted(found.rows, key=lambda row: row.place) if self._memory.is_new(row)
        ]
        await self._report(self._memory.missing_from(found, floor), new)
        self._watched, self._floor = [], floor
        self._watch(found.rows, found.count)

    async def _report(self, gone: list[_Key], new: list[Row]) -> None:
        memory = self._memory
        await messages_of(self._table, new, skip_unreadable=self._skip_unreadable)
        for mark in map(memory.remove, gone):
            if mark.reported and mark.message_id and not memory.holds(mark.message_id):
                self._events.append(MessageRemoved(mark.message_id))
        for row in {row.message_id: row for row in new}.values():
            if row.message is not None and not memory.holds(row.message_id):
                self._events.append(MessageAdded(row.message))
        for row in new:
            memory.add(row, reported=True)

    def _watch(self, rows: list[Row], count: int) -> None:
        self._watched += [(row.index, _key(row)) for row in rows]
        self._count = count
        if len(self._watched) > self._span:
            floor = min(self._watched[-self._span][0], count - _WATCHED_INDEXES)
            self._floor = max(self._floor, floor)
            self._watched = [entry for entry in self._watched if entry[0] >= self._floor]
        self._memory.trim()
