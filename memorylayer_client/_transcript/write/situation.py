"""How the wanted messages stand against the copy of the thread."""

import functools
from collections import Counter
from itertools import takewhile
from operator import attrgetter

import attrs

from ..._messages.message import ChatMessage
from ..read.cache import CachedThread
from ..read.copy import OVERLAP_ROWS, SPARE_ROWS, Copy
from ..read.signposts import leaves_alone
from ..rows.codec import as_stored
from ..rows.ordering import Transcript
from ..rows.roles import covered_id, edited_id, keeps_its_place
from ..rows.row import Row
from .steps import Progress, Wanted

_role_and_content = attrgetter("role", "content")
_all_that_it_says = attrgetter("role", "content", "meta", "ref")


def is_same(a: ChatMessage, b: ChatMessage, *, exactly: bool = False) -> bool:
    """Whether both have the same role and content, and with `exactly` also `meta` and `ref`."""
    compared = _all_that_it_says if exactly else _role_and_content
    return bool(compared(a) == compared(b) or compared(as_stored(a)) == compared(as_stored(b)))


def still_saved(cached: CachedThread, copy: Copy) -> list[ChatMessage]:
    """Return the list that was saved last, if nothing has happened to its rows."""
    if not cached.saved:
        return []
    live, rows = copy.transcript.rows, cached.saved.rows
    first = next((n for n, row in enumerate(live) if row is rows[0]), 0)
    return cached.saved.messages if live[first : first + len(rows)] == rows else []


@attrs.define(slots=False, eq=False, repr=False)
class Situation:
    """The plan's input. `messages` leaves out an opening that is known to be stored as it is."""

    wanted: Wanted
    copy: Copy
    call: Progress
    cached: CachedThread
    thread: Transcript = attrs.field(init=False)
    skipped: int = attrs.field(init=False)
    messages: list[ChatMessage] = attrs.field(init=False)
    absent: list[ChatMessage] = attrs.field(init=False)
    held: list[tuple[ChatMessage, Row]] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.thread, repeated = self.copy.transcript, self.wanted.repeated
        self.skipped = repeated if repeated and self._follows_the_last_save(repeated) else 0
        self.messages = self.wanted.messages[self.skipped :]
        live = self.thread.live
        if self.wanted.exclusive and not self.copy.is_whole:
            # An exclusive save answers for the thread's end, and takes the rest as stored.
            first = next((n for n, m in enumerate(self.messages) if self.anchors(m)), 0)
            earlier = [m for m in self.messages[:first] if self.thread.knows(m.id)]
            self.messages = earlier + self.messages[first:]
        elif not self.copy.is_whole and self.call.has_start:
            self.messages = self.messages[len(list(takewhile(self._opens_it, self.messages))) :]
        self.held = [(m, live[m.id]) for m in self.messages if m.id in live]
        self.absent = [m for m in self.messages if m.id not in live]
        if self.thread.retired:
            self.absent = [message for message in self.absent if self._is_welcome(message.id)]

    def _follows_the_last_save(self, length: int) -> bool:
        saved, live = self.cached.saved, self.thread.live
        if not (saved and still_saved(self.cached, self.copy)):
            return False
        rows = (live[m.id] for m in self.wanted.messages[length:] if m.id in live)
        return all(row.place > saved.rows[-1].place for row in rows)

    def _opens_it(self, message: ChatMessage) -> bool:
        """Whether the thread's start has it as it is. A model's context begins with such."""
        row = self.cached.start.transcript.live.get(message.id) if self.cached.start else None
        if not (row and row.message) or self.thread.knows(message.id) or self.wanted.named:
            return False
        if self.wanted.only_appends or (
            self.wanted.update and not leaves_alone(self.copy, row.index)
        ):
            return False
        return is_same(row.message, message, exactly=self.wanted.update)

    def _is_welcome(self, message_id: str) -> bool:
        """Only a replacement brings a replaced message back, and not one that is being repeated."""
        retired, old = self.thread.retired, self.wanted.replaces
        if message_id not in retired:
            return True
        if old is None:
            return False
        if own := self.call.acknowledged.get(message_id):
            return own.mark.life > retired[message_id].life
        return bool(self.victims or self.call.appended) or retired.keys().isdisjoint(old)

    def anchors(self, message: ChatMessage) -> bool:
        """Whether all that follows this message in the thread is known."""
        if row := self.thread.live.get(edited_id(message) or covered_id(message) or message.id):
            # A row that this call has added may stand after messages that follow it.
            was_held = message.id in self.thread.live and message.id not in self.call.appended
            return was_held and row.position >= self.copy.floor
        retirement = self.thread.retired.get(message.id)
        return retirement is not None and retirement.position >= self.copy.floor

    @functools.cached_property
    def victims(self) -> list[Row]:
        """The live rows that a replacement has yet to retire."""
        if not self.wanted.replaces:
            return []
        kept = {message.id for message in self.messages}
        names = [name for name in self.wanted.replaces if name not in kept]
        return [self.thread.live[name] for name in names if name in self.thread.live]

    @functools.cached_property
    def differing(self) -> list[tuple[ChatMessage, Row]]:
        """The held messages that the thread has in another form, unless written after ours."""
        found, update, alike = [], self.wanted.update, self.call.alike
        for message, row in self.held:
            if row in alike:
                continue
            if is_same(row.message, message, exactly=update) if row.message else not update:
                alike.add(row)
                continue
            own = self.call.acknowledged.get(message.id)
            if not (own and row.rank > own.rank and row.time > own.time):
                found.append((message, row))
        return found

    @property
    def misplaced(self) -> list[str]:
        """The ids of the held messages that stand after one that they should precede."""
        found: list[str] = []
        if self.thread.rows[-len(self.held) :] == [row for _, row in self.held]:
            return found
        next_number = len(self.thread.rows)
        for message, _ in reversed(self.held):
            number = self.thread.order[message.id]
            if keeps_its_place(message):
                if number > next_number:
                    found.append(message.id)
                next_number = min(number, next_number)
        return found[::-1]

    @functools.cached_property
    def shared_indexes(self) -> set[int]:
        """Those near the end that overlapping appends have given to more than one row."""
        uses = Counter(row.index for row in self.copy.rows[:OVERLAP_ROWS] if row.id)
        return {index for index, number in uses.items() if number > 1}

    def is_durable(self, row: Row) -> bool:
        """Whether a rollback can no longer take the row.

        An append raises the count as it commits, so a row below that is safe unless another did.
        """
        is_counted = row.index < self.copy.count and row.index not in self.shared_indexes
        return is_counted or row.key in self.call.durable

    @property
    def has_owned_ids(self) -> bool:
        return any(row.has_owned_id for row in self.thread.rows[-SPARE_ROWS:])
