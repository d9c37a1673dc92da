"""A whole thread a page at a time, from either end. A token is enough to go on in any process.

A page is cut from the Store's copy where that reaches. Further away it comes from a stretch of
rows that is read for it, together with the marked rows from elsewhere that change those.
"""

import functools

import attrs

from ..._core.paging import Page, Pager, Tokens, check_count
from ..._messages.message import ChatMessage
from ..rows.marks import Place
from ..rows.ordering import resolve
from ..rows.row import Row, RowKey
from .copy import BATCH_ROWS, OVERLAP_ROWS, SPARE_ROWS, Copy, cut_before
from .listing import MAX_PAGE
from .page_tokens import PageToken
from .reader import Need
from .signposts import leaves_alone, unread_part
from .source import Source
from .window import originals_need

# A walk has the Store keep no more of a thread than this, so that its memory stays level.
_MOST_ROWS_KEPT = 5000


def message_pager(
    source: Source, *, newest_first: bool, page_size: int, max_items: int | None, skip: bool
) -> Pager[ChatMessage]:
    check_count("page_size", page_size, MAX_PAGE)
    tokens = Tokens(source.api, "messages", source.thread_id, newest_first)
    previous: _PageRead | None = None

    async def fetch(token: str | None) -> Page[ChatMessage]:
        nonlocal previous
        at = None if token is None else tokens.read(token, PageToken)
        read = _PageRead(source, newest_first, page_size, at)
        if at and previous and previous.at == at:
            read.marks, read.searched = dict(previous.marks), previous.searched
        stretch = await (read.backward() if newest_first else read.forward())
        rows, read.at = read.page_of(stretch)
        messages = await source.messages_of(stretch, rows, skip_unreadable=skip)
        previous = read
        return Page(tuple(messages), tokens.write(read.at) if read.at else None)

    label = f"messages of thread {source.thread_id!r}"
    return Pager(fetch, key=lambda message: message.id, label=label, max_items=max_items)


@attrs.define(eq=False)
class _PageRead:
    """`marks` has marked rows from outside the page's stretch, which the next page takes over."""

    source: Source
    newest_first: bool
    size: int
    at: PageToken | None
    marks: dict[RowKey, Row] = attrs.Factory(dict)
    searched: Copy | None = None  # The oldest part of the search for those, back from the end.

    async def backward(self) -> Copy:
        source, at = self.source, self.at
        if at is None or at.depth <= min(len(source.cached.end.rows) + self.size, _MOST_ROWS_KEPT):
            self.marks = {}
            self.searched = await source.read(self._need, expects_no_change=at is not None)
            return self.searched
        stretch = self._resumed()
        while True:
            stretch = await source.reader.satisfy(stretch, self._need)
            end = await self._read_new_marks(at.next_index)
            if self.searched is None and self._meets_a_change(stretch, at):
                await self._search(
                    end, lambda copy: copy.shortfall([at.last, Place(*(at.cut or at.last[:2]))])
                )
            if stretch.is_whole or not self._need(stretch):
                return stretch

    async def forward(self) -> Copy:
        at, stretch = self.at, self._resumed()
        reach = (at.furthest if at else 0) + self.size
        end = await self.source.read(
            functools.partial(self._end_need, reach), expects_no_change=at is not None
        )
        next_index = min(end.next_index, at.next_index) if at else end.next_index
        while not end.is_whole:
            self._note(end, end.marked)
            stretch = await self.source.reader.satisfy(stretch, self._need)
            if not stretch.next_index == end.next_index == next_index:
                end = await self._read_new_marks(next_index)
            await self._search(
                end,
                functools.partial(
                    _need_to_vouch, self._furthest(stretch, default=stretch.next_index)
                ),
            )
            if stretch.is_whole or not self._need(stretch):
                return stretch
        self.marks, self.searched = {}, None
        return end.reversed()

    def _meets_a_change(self, stretch: Copy, at: PageToken) -> bool:
        times = [row.place.time for row in self._ahead(stretch)[: self.size + 1]]
        if at.changed_time and at.changed_time >= min(times, default=at.changed_time):
            return True
        return at.changed >= self._furthest(stretch, default=0)

    def _end_need(self, reach: int, end: Copy) -> int:
        """Going forward: all of a short thread, or else what shows the marks for this page."""
        if not end.next_index:
            return min(self.size, OVERLAP_ROWS) + SPARE_ROWS
        if end.next_index <= 2 * self.size:
            return end.floor + SPARE_ROWS
        if self.searched or len(end.rows) >= _MOST_ROWS_KEPT or leaves_alone(end, reach):
            return 0
        return max(len(end.rows), OVERLAP_ROWS)

    def _resumed(self) -> Copy:
        if self.at and self.at.cut:
            return Copy(newest_first=self.newest_first, cut=self.at.cut, skipped=self.at.depth)
        return Copy(newest_first=self.newest_first)

    async def _read_new_marks(self, next_index: int) -> Copy:
        """Read the rows from that index on, since an update moves its row to the end."""

        def need(copy: Copy) -> int:
            if copy.is_unread:
                return SPARE_ROWS
            return 0 if copy.floor <= next_index else copy.floor - next_index + SPARE_ROWS

        end = await self.source.read(need, expects_no_change=True)
        self._note(end, end.marked)
        return end

    async def _search(self, end: Copy, need: Need) -> None:
        """Collect the marked rows back from the end, as far as `need` asks."""
        copy, writes = self.searched or end, self.source.cached.writes
        is_current = copy is end
        while not copy.is_whole and need(copy):
            if len(copy.rows) > _MOST_ROWS_KEPT or copy.skipped:
                copy = copy.without_first(max(len(copy.rows) - OVERLAP_ROWS, 0))
            copy = await self.source.reader.extend(copy, MAX_PAGE)
            self._note(copy, copy.marked)
            if is_current and not copy.skipped:
                self.source.offer(copy, writes, len(copy.rows))
        self.searched = copy

    def _note(self, copy: Copy, marked: list[Row]) -> None:
        """A second copy that has a place would seem live without the row that outranks it."""
        successors = [by for row, by in copy.transcript.dead if row.mark.place]
        self.marks.update((row.key, row) for row in marked + successors)

    def _ahead(self, stretch: Copy) -> list[Row]:
        """Return the live rows that no page has given, in the walk's order."""
        if self.marks:
            known = self.marks | {row.key if row.id else id(row): row for row in stretch.rows}
            has_the_start = stretch.is_whole and self.newest_first
            rows = resolve(known.values(), stretch.next_index, is_whole=has_the_start).rows
        else:
            rows = stretch.transcript.rows
        rows = rows[::-1] if self.newest_first else rows
        if self.at is None:
            return rows
        last, furthest = self.at.last, self.at.furthest
        # A clock that was set back misleads a comparison, so the message itself is looked for.
        given = max((n for n, row in enumerate(rows) if row.place == last), default=None)

        def is_ahead(number: int, place: Place) -> bool:
            if self.newest_first:
                return place.position < furthest or (
                    place < last if given is None else number > given
                )
            return place.position > furthest or (place > last if given is None else number > given)

        return [row for number, row in enumerate(rows) if is_ahead(number, row.place)]

    def _furthest(self, stretch: Copy, default: int) -> int:
        """Return the furthest position of this page, or `default` if it runs to the other end."""
        positions = [row.position for row in self._ahead(stretch)[: self.size + 1]]
        if stretch.is_whole and len(positions) <= self.size:
            return default
        return (min if self.newest_first else max)(positions, default=default)

    def _need(self, stretch: Copy) -> int:
        rows, at = self._ahead(stretch)[: self.size], self.at
        if len(rows) < self.size:
            known = min(at.span, MAX_PAGE) if at and not stretch.rows else 0
            lacking = self.size - len(rows) + min(self.size, SPARE_ROWS)
            return max(lacking, known, len(stretch.marked))  # Updates fill other pages.
        needs_margin = bool(at and not at.was_gapless) or self._skips_indexes(stretch)
        more = stretch.shortfall((row.place for row in rows), with_margin=needs_margin)
        if more or not self.newest_first or (at and at.is_plain):
            return more
        if stretch.skipped:  # It is read again for each page, so it gets a smaller margin.
            return originals_need(stretch, rows, OVERLAP_ROWS)
        return originals_need(stretch, rows)

    def _skips_indexes(self, stretch: Copy) -> bool:
        """Whether some lie between the last page's rows and these. Theirs may be further on."""
        if not (self.at and self.at.cut and stretch.skipped and stretch.rows):
            return False
        return all(abs(row.index - self.at.cut.position) != 1 for row in stretch.rows)

    def page_of(self, stretch: Copy) -> tuple[list[Row], PageToken | None]:
        """Return the page's rows, and where the next one goes on."""
        rows, size = self._ahead(stretch), self.size
        # Racing repairs can give two messages one place, and a token could not tell those apart.
        while size < len(rows) and rows[size].place == rows[size - 1].place:
            size += 1
        if len(rows) <= size and stretch.is_whole:
            return rows, None
        return rows[:size], self._token_after(stretch, rows[:size], rows[size:])

    def _token_after(self, stretch: Copy, given: list[Row], left: list[Row]) -> PageToken:
        at, listed = self.at, stretch.rows
        waiting = {row for row in left if not row.mark.place}  # The others come from `marks`.
        first = next((n for n, row in enumerate(listed) if row in waiting), None)
        done = len(listed) if first is None else cut_before(listed, first)
        if done:
            cut = stretch.up_to(listed[:done], []).cut
        else:
            cut = at.cut if at and stretch.skipped else None
        self._note(stretch, [row for row in listed[:done] if not row.mark.changes_nothing])
        # A slow replica's rows lie past the cut with high indexes, and some may be dead already.
        past = [*(row.position for row in left), *(row.index for row in listed[done:])]
        to_come = max([cut.position - 1 if cut else -1, *past])
        changed = [p for row in self.marks.values() for p in row.mark.changed_positions]
        changed = [position for position in changed if position <= to_come]
        times = [row.place.time for row in left if row.mark.place]
        if at and self.searched is None:
            changed.append(at.changed)
            times += filter(None, [at.changed_time])
        positions = [row.position for row in given] + ([at.furthest] if at else [])
        is_plain = unread_part(stretch).is_plain and all(row.is_plain for row in listed[done:])
        return PageToken(
            cut_time=cut.time if cut else None,
            cut_position=cut.position if cut else 0,
            depth=stretch.skipped + done,
            span=min(len(listed) - done or BATCH_ROWS * (len(stretch.fringe) > 2), BATCH_ROWS),
            time=given[-1].place.time,
            position=given[-1].place.position,
            tie=given[-1].place.tie,
            furthest=min(positions) if self.newest_first else max(positions),
            next_index=stretch.next_index,
            was_gapless=stretch.is_gapless and not self._skips_indexes(stretch),
            changed_time=max(times, default=None),
            changed=max(changed, default=-1),
            is_plain=self.newest_first and (is_plain or bool(at and at.is_plain)),
        )


def _need_to_vouch(position: int, end: Copy) -> int:
    return 0 if leaves_alone(end, position) else MAX_PAGE
