"""A copy of the rows at one end of a thread. It never changes, and does no I/O.

Which edition listed the rows is not known, so a copy relies only on what holds whether they were
sorted by index or by time. It ends at a cut: between two rows that tie under neither order.
"""

import functools
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice, takewhile
from operator import attrgetter
from typing import NamedTuple, Self

import attrs

from ..._messages.message import ChatMessage
from ..._messages.unfinished import is_draft
from ..rows.marks import CLOCK_SLACK, EPOCH, Place, Seen
from ..rows.ordering import Transcript, by_index, is_regular, resolve
from ..rows.row import Row

# The server is fastest at about 100 rows an append.
BATCH_ROWS = 100
# An append that overlaps another gets that one's first index, and can hand it on to the next. So
# this is how far from its place a row can be listed.
OVERLAP_ROWS = 2 * BATCH_ROWS
# Enough to get past three ordinary turns, so that most reads are one request.
SPARE_ROWS = 12

_time, _size = attrgetter("time"), attrgetter("size")


class Cut(NamedTuple):
    """Where a copy ends: its last batch's time, and the furthest index that it has of that."""

    time: datetime
    position: int


def may_tie(a: Row, b: Row) -> bool:
    """Whether two rows may be listed in either order, as one that is unreadable always may."""
    return a.time == b.time or a.index == b.index or not (a.id and b.id)


def cut_before(rows: Sequence[Row], at: int) -> int:
    """Return the last number up to `at` at which these rows can be cut, or 0."""
    while at and may_tie(rows[at - 1], rows[at]):
        at -= 1
    return at


def cut_after(rows: Sequence[Row], at: int) -> int:
    """Return the first number above `at` at which these rows can be cut, or their length."""
    while at + 1 < len(rows) and may_tie(rows[at], rows[at + 1]):
        at += 1
    return at + 1


@attrs.frozen(slots=False, eq=False, repr=False)
class Copy:
    """`rows` are all that the server listed up to `cut`, in its order: newest first, as a rule."""

    rows: list[Row] = attrs.Factory(list)
    next_index: int = 0  # The index that the server will give out next.
    newest_first: bool = True
    is_whole: bool = False  # It runs to the thread's other end.
    exists: bool = True  # The server has the thread.
    ends_at_a_clear: bool = False  # It counts as whole only because a clear has killed the rest.
    cut: Cut | None = None
    fringe: list[Row] = attrs.Factory(list)  # What was seen past the cut: part of a batch.
    skipped: int = 0  # For a pager, how many rows the server lists before these.
    unverified: int = 0  # How many of the newest are known only from replies to appends.
    # The transcript of all but that many of the newest rows, if it has been worked out.
    _earlier: tuple[Transcript, int] | None = None

    @property
    def is_unread(self) -> bool:
        return not self.rows and not self.is_whole

    @property
    def floor(self) -> int:
        """For a copy of the end, the index from which it has the thread's rows."""
        return 0 if self.is_whole else self.cut.position if self.cut else self.next_index + 1

    @functools.cached_property
    def transcript(self) -> Transcript:
        """The messages of these rows alone. `shortfall` says if unread rows could change them."""
        if self._earlier:
            transcript, added = self._earlier
            new = sorted(self.rows[:added], key=by_index)
            if is_regular(sorted(self.rows[: added + 1], key=by_index), self.next_index) and (
                longer := transcript.followed_by(new)
            ):
                return longer
        listed = reversed(self.rows) if self.newest_first else self.rows
        return resolve(listed, self.next_index, is_whole=self.is_whole)

    @property
    def seen(self) -> Seen:
        """For a copy of the end, how far it shows the thread."""
        return Seen(max(map(_time, self.rows[:OVERLAP_ROWS]), default=EPOCH), self.next_index)

    @functools.cached_property
    def marked(self) -> list[Row]:
        """The rows that change others, or stand elsewhere than they are listed."""
        orphans = self.transcript.orphans if self.is_whole else []
        return [row for row in self.rows if not row.mark.changes_nothing and row not in orphans]

    @property
    def drafts(self) -> list[ChatMessage]:
        """The unfinished replies among the rows written last, where each that is renewed stays."""
        live = self.transcript.live
        recent = (row for row in self.rows[:OVERLAP_ROWS] if live.get(row.message_id) is row)
        return [row.message for row in recent if row.message and is_draft(row.message)]

    def is_past(self, row: Row, place: Place | Cut) -> bool:
        """Whether either edition lists the row further on than what stands at that place."""
        if self.newest_first:
            return row.time < place.time and row.index < place.position
        return row.time > place.time and row.index > place.position

    def has_passed(self, row: Row) -> bool:
        """Whether either edition lists the row before the cut."""
        if self.cut is None or not row.id:
            return False
        if self.newest_first:
            return row.time >= self.cut.time and row.index >= self.cut.position
        return row.time <= self.cut.time and row.index <= self.cut.position

    def shortfall(self, places: Iterable[Place], *, with_margin: bool = False) -> int:
        """Return how many more rows to read, to be sure that no unread one stands among these.

        `with_margin` asks for a margin even if these rows give no cause for one.
        """
        places = list(places)
        if self.is_whole or not places:
            return 0
        furthest = min if self.newest_first else max
        position = furthest(place.position for place in places)
        # Once a slow writer has set the next index back, the next rows are listed down there.
        position = min(position, self.next_index) if self.newest_first else position
        place = Place(furthest(place.time for place in places), position)
        last = [*self.rows[-OVERLAP_ROWS:], *self.fringe][::-1]
        past = takewhile(lambda row: self.is_past(row, place), last)
        margin = len(list(islice(past, len(self.fringe) + 3)))  # The rest are seldom needed.
        if margin < max(len(self.fringe), 1):
            distance = abs(position - self.cut.position) if self.cut else 0
            return min(distance + SPARE_ROWS, max(len(self.rows), BATCH_ROWS))
        # The indexes between such a place and the copy may be on rows that are listed further down.
        with_margin |= self.newest_first and position < self.floor
        is_long_ago = margin > 2 and abs(last[0].time - place.time) > CLOCK_SLACK
        if is_long_ago or (not with_margin and self.is_gapless):
            return 0
        margin += len(list(past))
        return 0 if margin >= OVERLAP_ROWS else OVERLAP_ROWS - margin + len(self.fringe)

    @functools.cached_property
    def size(self) -> int:
        """About how many bytes its rows take in a reply."""
        return sum(map(_size, self.rows)) + sum(map(_size, self.fringe))

    @property
    def reaches_a_clear(self) -> bool:
        """Whether all of the unread rows are dead, and only wait to be deleted."""
        cleared = self.transcript.cleared if self.newest_first and not self.skipped else None
        return cleared is not None and not self.shortfall([Place(*cleared)])

    @functools.cached_property
    def is_gapless(self) -> bool:
        """Whether the rows have every index once, in order, so that none can be hiding."""
        rows = sorted(self.rows, key=by_index)
        if not rows or rows[-1].index - rows[0].index != len(rows) - 1:
            return False
        is_at_the_end = self.newest_first and not self.skipped
        if is_at_the_end and rows[-1].index != self.next_index - 1:
            return False
        return is_regular(sorted(rows + self.fringe, key=by_index), self.next_index)

    def up_to(self, rows: list[Row], fringe: list[Row]) -> Self:
        """Return the copy with other rows, which end at a cut."""
        cut = self.cut
        if rows:
            batch = takewhile(lambda row: row.time == rows[-1].time, reversed(rows))
            cut = Cut(rows[-1].time, (min if self.newest_first else max)(map(by_index, batch)))
        unverified = min(self.unverified, len(rows))
        return attrs.evolve(
            self,
            rows=rows,
            is_whole=False,
            cut=cut,
            fringe=fringe,
            unverified=unverified,
            earlier=None,
        )

    def as_whole(self) -> "Copy":
        return Copy(self.rows, self.next_index, is_whole=True, ends_at_a_clear=True)

    def trimmed(self, size: int) -> "Copy":
        """Return the copy with no more rows than that."""
        if size >= len(self.rows):
            return self
        end = cut_before(self.rows, size)
        return self.up_to(self.rows[:end], self.rows[end : end + 1]) if end else UNREAD

    def without_first(self, size: int) -> Self:
        rows, skipped = self.rows[size:], self.skipped + size
        return attrs.evolve(self, rows=rows, skipped=skipped, unverified=0, earlier=None)

    def without(self, deleted: Iterable[Row]) -> "Copy":
        """Return the copy without rows that have been deleted."""
        keys = {row.key for row in deleted}
        unverified = sum(row.key not in keys for row in self.rows[: self.unverified])
        rows = [row for row in self.rows if row.key not in keys]
        less = attrs.evolve(self, rows=rows, unverified=unverified, earlier=None)
        return Copy(next_index=self.next_index) if less.is_unread else less

    def with_end(
        self, newest: list[Row], replaced: int, next_index: int, unverified: int = 0
    ) -> Self:
        """Return the copy with `newest` in the place of that many of its first rows."""
        added, earlier = len(newest) - replaced, None
        if added >= 0 and set(newest[added:]) == set(self.rows[:replaced]):
            if not added and (next_index, unverified) == (self.next_index, self.unverified):
                return self
            if "transcript" in vars(self):
                earlier = self.transcript, added
        rows = newest + self.rows[replaced:]
        return attrs.evolve(
            self,
            rows=rows,
            next_index=next_index,
            exists=True,
            unverified=unverified,
            earlier=earlier,
        )

    def reversed(self) -> "Copy":
        """Return a whole thread as it is listed from its other end."""
        return Copy(self.rows[::-1], self.next_index, not self.newest_first, True, self.exists)


UNREAD = Copy()
NO_THREAD = Copy(is_whole=True, exists=False)
