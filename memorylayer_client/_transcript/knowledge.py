"""What a Store knows of one thread. It changes only by taking in the outcome of a request."""

import weakref
from bisect import bisect_left, bisect_right

from .._core.ids import digest
from .._messages.message import ChatMessage
from .reading import OVERLAP_ROWS, SPARE_ROWS
from .rows.marks import UNMARKED
from .rows.ordering import Transcript, by_index, by_place, is_regular, is_steady, resolve
from .rows.row import Row
from .table import Listing

_MAX_FINGERPRINTS = 1000


def _fingerprint(message: ChatMessage) -> str:
    data = message.to_dict()
    return digest([data.get(key) for key in ("role", "content", "meta", "ref")])


class View:
    """The known transcript. `live` finds each message's row, and `order` its number in `rows`."""

    def __init__(self, transcript: Transcript, is_steady: bool) -> None:
        self.dead, self.retired, self.is_steady = transcript.dead, transcript.retired, is_steady
        self.rows: list[Row] = []
        self.live: dict[str, Row] = {}
        self.order: dict[str, int] = {}
        self.has_owned_ids = False
        self.extend(transcript.rows)

    def extend(self, rows: list[Row]) -> None:
        for number, row in enumerate(rows, len(self.rows)):
            self.order[row.message_id], self.live[row.message_id] = number, row
        self.rows += rows
        self.has_owned_ids |= any(row.has_owned_id for row in rows[-SPARE_ROWS:])

    def insert(self, rows: list[Row]) -> list[Row]:
        """Put new messages in their places, and return the rows that had to move up."""
        at = bisect_right(self.rows, min(map(by_place, rows)), key=by_place)
        moved = self.rows[at:]
        del self.rows[at:]
        self.extend(sorted(moved + rows, key=by_place))
        return moved

    def knows(self, message_id: str) -> bool:
        return message_id in self.live or message_id in self.retired


class Knowledge:
    """The rows from index `floor` up, and a few below it, as they were when last seen.

    `floor` is None while nothing is known. `due` is the index from which the thread has to be read
    again, because a request's outcome is unknown or a reply showed that others have written.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.floor: int | None = None
        self.count = 0
        self.due: int | None = None
        self.settled: list[ChatMessage] = []  # A transcript known to be stored just as it is.
        self.settled_exactly = False  # Whether that includes its `meta`.
        self._rows: list[Row] = []
        self._deleted: set[Row] = set()
        self._view: View | None = None
        self._fingerprints: dict[Row, str] = {}
        self._is_saved_to = False
        self._cooled: dict[Row, weakref.ref[ChatMessage]] = {}
        # A read also shows rows that are not committed. One is sure once it is seen after a commit
        # that came after it was first seen, so commits are counted.
        self._commits = self._commits_at_last_read = 0
        self._first_seen: dict[Row, int] = {}

    @property
    def rows(self) -> list[Row]:
        if self._deleted:
            self._rows = [row for row in self._rows if row not in self._deleted]
            self._deleted.clear()
        return self._rows

    @property
    def view(self) -> View:
        if self._view is None:
            self._view = View(resolve(self.rows, self.count), is_steady(self.rows))
        return self._view

    @property
    def depth(self) -> int:
        return len(self.rows) - bisect_left(self.rows, self.floor or 0, key=by_index)

    @property
    def ends_regularly(self) -> bool:
        return is_regular(self.rows[-SPARE_ROWS:], self.count)

    def end(self, *, wide: bool = False) -> int:
        """Return the index to read from, to see what is new and that the last row is still there.

        `wide` also covers the rows that overlapping writers may have put further down.
        """
        index = min(self.count, self.rows[-1].index) if self.rows else 0
        if wide and not self.ends_regularly:
            index -= OVERLAP_ROWS
        return max(index, self.floor or 0)

    def message_of(self, row: Row) -> ChatMessage | None:
        return row.message or (self._cooled[row]() if row in self._cooled else None)

    def is_sure(self, row: Row) -> bool:
        """Whether a rollback can no longer take the row."""
        return self._first_seen.get(row, 0) < self._commits_at_last_read

    def doubt_from(self, index: int) -> None:
        if self.floor is not None:
            self.due = index if self.due is None else min(self.due, index)

    def took_commit(self) -> None:
        self._commits += 1

    def took_delete(self, row: Row) -> None:
        self._deleted.add(row)
        self._changed()

    def took_append(self, rows: list[Row], count: int) -> None:
        self.took_commit()
        if self.floor is None:
            self.floor = rows[0].index
        self.count = count
        self._add(rows)

    def took_listing(self, found: Listing) -> bool:
        """Take in a read. If rows have gone that no mark accounts for, forget all and say False.

        The thread was then cleared, deleted or rolled back, or else the read itself was spoiled.
        """
        if self.floor is None:
            self.floor, self.count, self._rows = found.floor, found.count, list(found.rows)
            self._changed()
            return True
        rows = self.rows
        start = bisect_left(rows, found.floor, key=by_index)
        stop = (
            len(rows) if found.ceiling is None else bisect_left(rows, found.ceiling, key=by_index)
        )
        same = 0
        for mine, row in zip(rows[start:stop], found.rows, strict=False):
            if mine.id != row.id or mine.time != row.time:
                break
            mine.message, same = row.message, same + 1
        unseen = {row.key: row for row in rows[start + same : stop]}
        new = []
        for row in found.rows[same:]:
            if known := unseen.pop(row.key, None):
                known.message = row.message
            else:
                new.append(row)
        missed = [row for row in unseen.values() if self.view.live.get(row.message_id) is row]
        for row in unseen.values():
            self.took_delete(row)
        if found.ceiling is None:
            # A slower writer may have set the count back below where this read began.
            self.due = found.count if found.count < found.floor else None
            self.count, self._commits_at_last_read = found.count, self._commits
            self._first_seen = {r: n for r, n in self._first_seen.items() if n == self._commits}
        elif self.due == found.floor:
            self.due = found.ceiling
        elif self.due is None and found.count != self.count:
            self.due = self.end()
        if found.ceiling is None or found.ceiling >= self.floor:
            self.floor = min(self.floor, found.floor)
        self._first_seen.update(dict.fromkeys(new[-OVERLAP_ROWS:], self._commits))
        self._add(new)
        if found.count < self.floor or not all(map(self._was_superseded, missed)):
            self.forget()
        return self.floor is not None

    def _was_superseded(self, row: Row) -> bool:
        successor = self.view.live.get(row.message_id)
        return successor.rank > row.rank if successor else row.message_id in self.view.retired

    def _add(self, rows: list[Row]) -> None:
        known, view = self.rows, self._view
        if not rows:
            return
        follows = is_regular(known[-1:] + rows, self.count)
        at = len(known) if follows else bisect_right(known, min(map(by_index, rows)), key=by_index)
        known[at:] = sorted(known[at:] + rows, key=by_index)
        are_new = (
            view is not None
            and all(row.mark is UNMARKED and not view.knows(row.message_id) for row in rows)
            and len({row.message_id for row in rows}) == len(rows)
        )
        # Nearly always they are new messages near the end, so a turn costs the same on any thread.
        if view is None or not are_new:
            self._changed()
        elif follows and (not view.rows or view.rows[-1].place < rows[0].place):
            view.extend(rows)
        elif view.is_steady and is_steady(known[max(at - 1, 0) :]):
            moved = {row.message_id for row in view.insert(rows)}
            if moved and not moved.isdisjoint(message.id for message in self.settled):
                self.settled = []
        else:
            self._changed()

    def _changed(self) -> None:
        self._view, self.settled = None, []

    def cool(self, rows: list[Row] | None = None) -> None:
        """Hold messages weakly: those of `rows`, or all. One that is then freed is read again."""
        if rows is None:
            rows, self.settled = self.rows, []
            for row in rows[-_MAX_FINGERPRINTS:] if self._is_saved_to else ():
                if row.message is not None and row not in self._fingerprints:
                    self._fingerprints[row] = _fingerprint(row.message)
        for row in rows:
            if row.message is not None:
                self._cooled[row], row.message = weakref.ref(row.message), None

    def recognise(self, transcript: list[ChatMessage]) -> None:
        """Take back freed messages from a transcript that was built anew, which saves a read."""
        self._is_saved_to = True
        for message in transcript if self._fingerprints else ():
            row = self.view.live.get(message.id)
            is_freed = row is not None and self.message_of(row) is None
            if row and is_freed and self._fingerprints.get(row) == _fingerprint(message):
                row.message = message

    def trim(self, keep: int) -> None:
        """Forget all but about the last `keep` rows."""
        self.floor = self.rows[-keep].index
        self._rows = self.rows[bisect_left(self.rows, self.floor, key=by_index) :]
        self._cooled = {row: self._cooled[row] for row in self._rows if row in self._cooled}
        self._fingerprints.clear()
        self._changed()
