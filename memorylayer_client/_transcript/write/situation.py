"""How the wanted messages stand against the copy of the thread."""

import functools
from collections import Counter
from itertools import takewhile

import attrs

from ..._messages.message import ChatMessage
from ..read.cache import CachedThread
from ..read.copy import OVERLAP_ROWS, SPARE_ROWS, Copy
from ..read.signposts import leaves_alone
from ..rows.marks import Place
from ..rows.ordering import Transcript
from ..rows.roles import covered_id, edited_id, is_summary, keeps_its_place
from ..rows.row import Row
from .standing import Standing, all_that_it_says, is_same, standing_of
from .steps import Progress, Wanted


def is_still_saved(cached: CachedThread, copy: Copy) -> bool:
    """Whether nothing has happened to the rows of the list that was saved last."""
    if not cached.saved:
        return False
    thread, rows = copy.transcript, cached.saved.rows
    if thread.live.get(rows[0].message_id) is not rows[0]:
        return False
    first = thread.rows.index(rows[0])
    return thread.rows[first : first + len(rows)] == rows


@attrs.define(slots=False, eq=False, repr=False)
class Situation:
    """The plan's input. `messages` leaves out an opening that is known to be stored as it is.

    Each of those is `held` by the copy, `absent` and to be stored, or `gone` and to be left out.
    """

    wanted: Wanted
    copy: Copy
    call: Progress
    cached: CachedThread
    thread: Transcript = attrs.field(init=False)
    skipped: int = attrs.field(init=False)
    messages: list[ChatMessage] = attrs.field(init=False)
    held: list[tuple[ChatMessage, Row]] = attrs.field(init=False)
    absent: list[ChatMessage] = attrs.field(init=False)
    gone: list[ChatMessage] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.thread, repeated = self.copy.transcript, self.wanted.repeated
        self.skipped = repeated if repeated and self._follows_the_last_save(repeated) else 0
        self.messages = self.wanted.messages[self.skipped :]
        live = self.thread.live
        if self.wanted.exclusive and not self.copy.is_whole:
            # An exclusive save answers for the thread's end, and takes the rest as stored.
            first = next((n for n, m in enumerate(self.messages) if self.anchors(m)), 0)
            self.messages[:first] = filter(self._needs_a_look, self.messages[:first])
        elif not self.copy.is_whole and self.call.has_start:
            self.messages = self.messages[len(list(takewhile(self._opens_it, self.messages))) :]
        self.held = [(m, live[m.id]) for m in self.messages if m.id in live]
        missing = [m for m in self.messages if m.id not in live]
        self.gone = list(filter(self._was_stored, missing))
        if self.gone and self.wanted.is_a_list and not self.has_a_foothold:
            self.gone = [message for message in self.gone if not self._opens_it_again(message)]
        gone = {message.id for message in self.gone}
        self.absent = [message for message in missing if message.id not in gone]

    def _follows_the_last_save(self, length: int) -> bool:
        saved, live = self.cached.saved, self.thread.live
        if not (saved and is_still_saved(self.cached, self.copy)):
            return False
        rows = (live[m.id] for m in self.wanted.messages[length:] if m.id in live)
        return all(row.place > saved.rows[-1].place for row in rows)

    def _needs_a_look(self, message: ChatMessage) -> bool:
        basis = self.wanted.basis_of(message)
        return self.thread.knows(message.id) or bool(basis and basis.is_changed(message))

    def _opens_it(self, message: ChatMessage) -> bool:
        """Whether the thread's start has it as it is. A model's context begins with such."""
        row = self.cached.start.transcript.live.get(message.id) if self.cached.start else None
        if not (row and row.message and self.wanted.is_a_list) or self._needs_a_look(message):
            return False
        if self.wanted.update and not leaves_alone(self.copy, row.index):
            return False
        return is_same(row.message, message, exactly=bool(self.wanted.update))

    def _was_stored(self, message: ChatMessage) -> bool:
        """A list leaves out what was ever stored. Other calls store it anew, but only once."""
        name, call = message.id, self.call
        own, retirement = call.acknowledged.get(name), self.thread.retired.get(name)
        if own and self.thread.cleared and self.thread.cleared.includes(own.time, own.index + 1):
            return own.mark.cleared != self.thread.cleared
        if self.wanted.is_a_list and name not in call.appended:
            return bool(retirement or self.wanted.basis_of(message))
        if retirement is None:
            return False
        if self.wanted.only_appends and not retirement.is_removal:
            return True  # A job that is delivered twice must not undo a regenerate.
        if sent := own.mark if own else call.unanswered.get(name):
            is_earlier = own and retirement.position != own.position and not self.wanted.is_a_list
            return sent.life <= retirement.life and not is_earlier
        return bool(self.wanted.replaces and not self.victims and not call.appended)

    @functools.cached_property
    def _opening(self) -> set[str]:
        """The ids before the list's first user message, such as a prompt's and a greeting's."""
        return {m.id for m in takewhile(lambda m: m.role != "user", self.wanted.messages)}

    @property
    def has_a_foothold(self) -> bool:
        """Whether the thread still has part of the conversation that the list continues."""
        stored = [row for message, row in self.held if message.id not in self.call.appended]
        if self.skipped or any(row.message_id not in self._opening for row in stored):
            return True
        if len(self._opening) == len(self.messages):
            return bool(stored)
        # Another worker may have opened an emptied thread with the same prompt.
        is_original = any(not row.mark.life for row in stored)
        return is_original and all(message.id in self.thread.retired for message in self.gone)

    def _opens_it_again(self, message: ChatMessage) -> bool:
        basis = self.wanted.basis_of(message)
        if message.id not in self._opening or (basis and basis.is_loaded):
            return False
        is_empty = self.copy.is_whole and self.thread.live.keys() <= self.call.appended
        has_a_question = len(self._opening) < len(self.wanted.messages)
        if message.id in self.thread.retired:
            return is_empty and has_a_question and message.id not in self.call.appended
        return is_empty or (has_a_question and self.copy.is_whole)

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
        """The live rows that the call names and has yet to take out, in the thread's order."""
        names = {*self.wanted.removes, *(self.wanted.replaces or ())}
        names = (
            (names & self.thread.live.keys()) - {m.id for m in self.messages} if names else names
        )
        return [self.thread.live[name] for name in sorted(names, key=self._number)]

    def _number(self, name: str) -> int:
        return self.thread.order[name]

    @functools.cached_property
    def differing(self) -> list[tuple[ChatMessage, Row, Standing]]:
        """The held messages that the thread has in another form, unless written after ours."""
        found, standings, same = [], self.call.standings, Standing.SAME
        for message, row in self.held:
            if (how := standings.get(row)) is None:
                is_equal = row.message and all_that_it_says(message) == all_that_it_says(
                    row.message
                )
                how = standings[row] = same if is_equal else self._standing(message, row)
            if how is not same:
                own = self.call.acknowledged.get(message.id)
                if not (own and row.rank > own.rank and row.time > own.time):
                    found.append((message, row, how))
        return found

    def _standing(self, message: ChatMessage, row: Row) -> Standing:
        own = self.call.acknowledged.get(message.id)
        is_ours = message.id in self.call.appended or (own and own.key == row.key)
        return standing_of(message, row.message, None if is_ours else self.wanted.basis_of(message))

    @functools.cached_property
    def updates(self) -> list[tuple[ChatMessage, Row]]:
        """The held messages whose changes the call has yet to store."""
        left = Standing.OUTDATED, Standing.CONFLICT
        return [
            (m, row) for m, row, how in self.differing if self.wanted.update and how not in left
        ]

    @functools.cached_property
    def rewritten(self) -> list[Row]:
        """The rows whose text the call is about to take out of the conversation."""
        rows = [row for m, row in self.updates if not (row.message and is_same(m, row.message))]
        return [row for row in self.victims + rows if not is_summary(row.message)]

    @property
    def first_change(self) -> Place | None:
        """The earliest place of such a row, also of one that the call has dealt with."""
        places = [row.place for row in self.rewritten]
        return min(filter(None, [self.call.first_change, *places]), default=None)

    @functools.cached_property
    def own_rows(self) -> list[Row]:
        """The live rows of the messages that this call is sure to have added."""
        call, found = self.call, []
        for message, row in self.held if call.appended else ():
            own, sent = call.acknowledged.get(message.id), call.unanswered.get(message.id)
            is_acknowledged = own is not None and own.place == row.place
            has_landed = sent and row.id in call.row_ids and sent.seen == row.mark.seen
            if message.id in call.appended and (is_acknowledged or has_landed):
                found.append(row)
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
    def only_mends(self) -> bool:
        """Whether all that is absent is the start of a batch, which a rollback has torn off."""
        first = self.messages.index(self.absent[0]) if self.absent else len(self.messages)
        following = self.messages[first + len(self.absent) :][:1]
        row = self.thread.live.get(following[0].id) if following else None
        if row is None or row.mark.version or row.mark.number < len(self.absent):
            return False
        if self.messages[first : first + len(self.absent)] != self.absent:
            return False
        explained = {row.index for row in self.copy.rows}
        explained.update(*(row.mark.changed_positions for row in self.copy.marked))
        return row.index > self.copy.floor and row.index - 1 not in explained

    @functools.cached_property
    def shared_indexes(self) -> set[int]:
        """Those near the end that overlapping appends have given to more than one row."""
        uses = Counter(row.index for row in self.copy.rows[:OVERLAP_ROWS] if row.id)
        return {index for index, number in uses.items() if number > 1}

    def is_durable(self, row: Row) -> bool:
        """Whether a rollback can no longer take the row.

        An append raises the count as it commits, so a row below that is safe unless another did.
        """
        is_counted = row.index < self.copy.next_index and row.index not in self.shared_indexes
        return is_counted or row.key in self.call.durable

    def is_removal(self, name: str) -> bool:
        """For a message that has been taken out or is about to be, whether none takes its place."""
        retirement = self.thread.retired.get(name)
        return retirement.is_removal if retirement else name not in (self.wanted.replaces or ())

    @functools.cached_property
    def dead_ids(self) -> set[str]:
        return {row.id for row, _ in self.thread.dead}

    @property
    def has_owned_ids(self) -> bool:
        return any(row.has_owned_id for row in self.thread.rows[-SPARE_ROWS:])
