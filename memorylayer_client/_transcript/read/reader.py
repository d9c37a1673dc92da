"""The one reader: it extends a copy, and brings one up to date.

Appends and deletes shift the server's offsets, and a delete changes nothing else. So each page must
overlap what is known, and a copy is current if its far end is still at the same depth.
"""

from collections.abc import Callable

import attrs

from ..._core.api import Api
from ..._errors import PageLimitError, TransportError
from ..rows.marks import Place
from ..rows.row import Row, RowKey
from . import joining
from .copy import (
    BATCH_ROWS,
    NO_THREAD,
    OVERLAP_ROWS,
    SPARE_ROWS,
    UNREAD,
    Copy,
    cut_after,
    cut_before,
)
from .listing import MAX_PAGE, PAST_THE_END, Listed, Listing

Need = Callable[[Copy], int]
"""Says how many more rows an answer needs, or 0."""

# A larger row is not read again just to see that it is there, where a smaller one will do.
LIGHT_BYTES = 8_000

_TURN_ROWS = 2
_MAX_CATCH_UPS = 3
_MAX_FRUITLESS_READS = 8
_MAX_STRETCHES_REREAD = 4


def everything(_copy: Copy) -> int:
    return MAX_PAGE


class Reader:
    """Reads one thread. It keeps no state: each method takes a copy and returns a new one."""

    def __init__(self, api: Api, thread_id: str) -> None:
        self.api, self.thread_id = api, thread_id
        self._listings = {way: Listing(api, thread_id, newest_first=way) for way in (True, False)}

    async def satisfy(self, copy: Copy, need: Need) -> Copy:
        """Extend a copy until it is whole, or `need` asks for no more."""
        longest = setbacks = 0
        while not copy.is_whole and (more := need(copy)) > 0:
            copy = await self.extend(copy, more)
            longest, setbacks = max(longest, len(copy.rows)), setbacks + (len(copy.rows) <= longest)
            if setbacks > _MAX_FRUITLESS_READS:
                raise TransportError(f"thread {self.thread_id!r} keeps changing under this read")
        return copy

    async def extend(self, copy: Copy, size: int) -> Copy:
        """Return the copy with about `size` more rows, and at least a batch, or else whole."""
        size = max(size, BATCH_ROWS) if len(copy.fringe) >= min(size, SPARE_ROWS) else size
        depth = copy.skipped + len(copy.rows)
        offset, limit = max(depth - 1, 0), min(size + 2, MAX_PAGE)
        seen: set[RowKey] = set()
        fruitless = 0
        while fruitless < _MAX_FRUITLESS_READS:
            page = await self._page(copy, offset, limit)
            if not page.exists:
                return attrs.evolve(NO_THREAD, newest_first=copy.newest_first)
            start = max(
                (n for n, row in enumerate(page.rows, 1) if copy.has_passed(row)), default=0
            )
            wider = min(max(2 * limit, BATCH_ROWS + 2), MAX_PAGE)
            if offset and not start:  # Rows before the cut have been deleted.
                offset, limit = max(offset - max(wider - limit, offset // 8, 1), 0), wider
                continue
            if longer := joining.continued(
                copy, page, offset, start, is_last=len(page.rows) < limit
            ):
                is_at_the_end = copy.newest_first and copy.rows and not copy.skipped
                if is_at_the_end and (offset + start, page.next_index) != (depth, copy.next_index):
                    # An update made meanwhile has left the older rows, and is at the end.
                    return await self.catch_up(
                        longer, next_index=page.next_index, only_the_end=True
                    )
                return longer
            known = len(seen)
            seen.update(row.key for row in page.rows)
            if len(seen) == known and limit >= MAX_PAGE:
                fruitless += 1
            elif limit >= MAX_PAGE and start <= 1:
                wider = 2 * limit  # One batch fills the page.
            offset, limit = offset + max(start - 1, 0), wider
        raise PageLimitError(f"thread {self.thread_id!r}: the server keeps repeating a page")

    async def catch_up(
        self,
        copy: Copy,
        *,
        next_index: int | None = None,
        only_the_end: bool = False,
        trusts_if_busy: bool = False,
    ) -> Copy:
        """Return a copy of the end as it is now: `copy` itself if nothing has changed.

        Rows that cannot be shown to be unchanged are left out, for the caller to read again.
        `next_index` is the thread's, if the caller has just seen it. `only_the_end` takes the older
        rows on trust, and so does `trusts_if_busy` if appends never leave a moment to check them.
        """
        for _ in range(_MAX_CATCH_UPS):
            end, joined = await self._read_the_end(copy, next_index)
            if joined is None or len(joined.rows) == len(end.rows):
                return joined or end
            if only_the_end and not joining.has_lost_rows(copy, joined):
                return joined
            holds, next_index = await self.probe(joined)
            if not holds and next_index == joined.next_index:
                untidied, joined = joined, await self._without_tidied_rows(joined)
                if joined is not untidied:
                    holds, next_index = await self.probe(joined)
            if holds and next_index == joined.next_index:
                return joined
            # An append that is under way shifts the depth too. A long copy is worth another look.
            if next_index == joined.next_index and (len(joined.rows) <= MAX_PAGE or joined is copy):
                return end
            copy, only_the_end = joined, False
        return copy if trusts_if_busy else end

    async def catch_up_if_changed(self, copy: Copy) -> Copy:
        """Like `catch_up`, but one small request if nothing has changed, and one more if it has."""
        if _is_light(copy.rows):
            return await self.catch_up(copy)
        holds, next_index = await self.probe(copy)
        return (
            copy
            if holds and next_index == copy.next_index
            else await self.catch_up(copy, next_index=next_index)
        )

    async def probe(self, copy: Copy, size: int | None = None) -> tuple[bool, int]:
        """Return whether the copy's first `size` rows, or all, end at the depth that they did.

        Then none of them has been deleted, and none has come among them. The second result is the
        thread's next index.
        """
        copy, size = _lighter_way(copy, len(copy.rows) if size is None else size)
        page = await self._listings[copy.newest_first].page(size - 1 if size else PAST_THE_END, 2)
        holds = joining.shows_the_cut(copy, size, page) if size else page.exists == copy.exists
        return holds, page.next_index

    async def _page(self, copy: Copy, offset: int, limit: int) -> Listed:
        """Beside a rollback, SQLite can end a page early or miss the thread, so ask again."""
        listing = self._listings[copy.newest_first]
        page = await listing.page(offset, limit)
        if len(page.rows) >= limit or joining.ends_as_expected(copy, page):
            return page
        rest = await listing.page(offset + len(page.rows), 1)
        if (rest.rows, rest.exists) == ([], page.exists):
            return page
        return await listing.page(offset, limit)

    async def _read_the_end(self, copy: Copy, next_index: int | None) -> tuple[Copy, Copy | None]:
        """Return the thread's end, and the copy with that end if one page reaches down to it."""
        new = _TURN_ROWS if next_index is None else max(next_index - copy.next_index, 0)
        overlap = copy.unverified + _TURN_ROWS
        if _is_light(copy.rows):
            overlap = len(copy.rows) + _TURN_ROWS
        elif any(row.size > LIGHT_BYTES for row in copy.rows[copy.unverified : overlap + new]):
            # Large rows are not read again just for the overlap, if the next index can tell.
            next_index = (await self.probe(copy, 0))[1] if next_index is None else next_index
            new, overlap = max(next_index - copy.next_index, 0), copy.unverified + 1
            if next_index == copy.next_index and not copy.unverified:
                return Copy(next_index=next_index), copy
            if 0 < (size := new + copy.unverified) <= SPARE_ROWS:
                page = await self._listings[True].page(0, size)
                if longer := joining.with_next_rows(copy, page):
                    return Copy(next_index=page.next_index), longer
        # Past this, it is cheaper to read what an answer needs than all that has come.
        most = min(2 * len(copy.rows) + 2 * OVERLAP_ROWS, MAX_PAGE)
        limit = new + overlap if new + overlap <= most else SPARE_ROWS
        while True:
            page = await self._page(copy, 0, limit)
            if not page.exists:
                return NO_THREAD, None
            end = joining.continued(UNREAD, page, 0, 0, is_last=len(page.rows) < limit)
            end = end or Copy(next_index=page.next_index, fringe=page.rows)
            joined = joining.joined(end, copy)
            if not (more := joining.margin_wanted(end, copy) if joined else limit):
                return end, joined
            least = page.next_index - copy.next_index + overlap
            if limit >= most or least > most:
                return end, None
            limit = min(max(limit + more, least), most)

    async def _without_tidied_rows(self, copy: Copy) -> Copy:
        """Look again at the rows that marks have superseded, since those are deleted next."""
        dead = {row for row, _ in copy.transcript.dead}
        stretches = joining.stretches_with(copy, dead)
        deleted: list[Row] = []
        size = sum(stop - start for start, stop in stretches)
        is_worth_it = len(stretches) <= _MAX_STRETCHES_REREAD and size <= MAX_PAGE // 2
        for start, stop in stretches if is_worth_it else ():
            stretch = copy.rows[start:stop]
            suspects = [row for row in stretch if row in dead]
            is_costly = not _is_light(copy.rows[max(start - 1, 0) : stop + 1])
            if is_costly and len(suspects) == 1 and await self._is_passed_over(copy, *suspects):
                deleted += suspects
                continue
            offset, limit = max(start - 1 - len(deleted), 0), stop - start + 2
            page = await self._listings[True].page(offset, limit)
            listed = {row.key for row in page.rows}
            reaches_up = not offset or any(row.key in listed for row in copy.rows[:start])
            reaches_down = len(page.rows) < limit or all(
                copy.is_past(page.rows[-1], Place(row.time, row.index)) for row in stretch
            )
            if reaches_up and reaches_down:
                deleted += [row for row in suspects if row.key not in listed]
        return copy.without(deleted) if deleted else copy

    async def _is_passed_over(self, copy: Copy, row: Row) -> bool:
        """Whether one request shows that a row is gone: the first from its index on is a later one.

        PostgreSQL ignores the index, and gives a row of the thread's first batch.
        """
        first = await self._listings[False].first_from(row.index)
        if first is None or first.index <= row.index:
            return False
        return first.time > row.time or first.time == row.time > copy.rows[-1].time


def _is_light(rows: list[Row]) -> bool:
    return len(rows) <= SPARE_ROWS // 2 and sum(row.size for row in rows) <= LIGHT_BYTES


def probe_bytes(copy: Copy, size: int) -> int:
    """The server shows that a row is there only by sending it. This is the most that it sends."""
    return _bytes_at(*_lighter_way(copy, size))


def _bytes_at(copy: Copy, size: int) -> int:
    if not size:
        return 0
    rows = copy.rows
    after = rows[size : cut_after(rows, size)] if size < len(rows) else copy.fringe
    return max(row.size for row in [*rows[cut_before(rows, size - 1) : size], *after])


def _lighter_way(copy: Copy, size: int) -> tuple[Copy, int]:
    """A whole thread can be counted from either end, so a large first message need not be sent."""
    if copy.is_whole and size == len(copy.rows) and _bytes_at(copy, size) > LIGHT_BYTES:
        return min(copy, copy.reversed(), key=lambda way: _bytes_at(way, size)), size
    return copy, size
