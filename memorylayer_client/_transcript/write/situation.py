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
from .standing import Standing, compared_fields, is_same, standing_of
from .steps import Progress, Wanted


def last_list_is_intact(cached: CachedThread, copy: Copy) -> bool:
    """Whether nothing has happened to the rows of the list that was saved last."""
    if not cached.last_list:
        return False
    thread, rows = copy.transcript, cached.last_list.rows
    if thread.live.get(rows[0].message_id) is not rows[0]:
        return False
    first = thread.rows.index(rows[0])
    return thread.rows[first : first + len(rows)] == rows


@attrs.define(slots=False, eq=False, repr=False)
class Situation:
    """The plan's input, which is built afresh for each step.

    Each of `messages` is in just one of `present`, `to_append` and `left_out`.
    """

    wanted: Wanted
    copy: Copy
    progress: Progress
    cached: CachedThread
    thread: Transcript = attrs.field(init=False)  # The copy's rows, as messages in order.
    skipped: int = attrs.field(init=False)  # How many wanted messages are the intact `LastList`.
    # The wanted messages, without a first part that is known to be stored as it is.
    messages: list[ChatMessage] = attrs.field(init=False)
    present: list[tuple[ChatMessage, Row]] = attrs.field(init=False)  # Each with its live row.
    to_append: list[ChatMessage] = attrs.field(init=False)  # The thread lacks them.
    left_out: list[ChatMessage] = attrs.field(init=False)  # They were stored and then taken out.

    def __attrs_post_init__(self) -> None:
        self.thread, repeated = self.copy.transcript, self.wanted.repeated
        self.skipped = repeated if repeated and self._follows_the_last_save(repeated) else 0
        self.messages = self.wanted.messages[self.skipped :]
        live = self.thread.live
        if self.wanted.exclusive and not self.copy.is_whole:
            # An exclusive save answers for the thread's end, and takes the rest as stored.
            first = next((n for n, m in enumerate(self.messages) if self.anchors(m)), 0)
            self.messages[:first] = filter(self._needs_comparing, self.messages[:first])
        elif not self.copy.is_whole and self.progress.has_start:
            self.messages = self.messages[
                len(list(takewhile(self._is_in_the_opening, self.messages))) :
            ]
        self.present = [(m, live[m.id]) for m in self.messages if m.id in live]
        missing = [m for m in self.messages if m.id not in live]
        self.left_out = list(filter(self._was_stored, missing))
        if self.left_out and self.wanted.is_a_list and not self.continues_the_thread:
            self.left_out = [
                message for message in self.left_out if not self._may_reopen_the_thread(message)
            ]
        left_out = {message.id for message in self.left_out}
        self.to_append = [message for message in missing if message.id not in left_out]

    def _follows_the_last_save(self, length: int) -> bool:
        """Whether the first `length` messages are still stored, and before all the others."""
        last_list, live = self.cached.last_list, self.thread.live
        if not (last_list and last_list_is_intact(self.cached, self.copy)):
            return False
        rows = (live[m.id] for m in self.wanted.messages[length:] if m.id in live)
        return all(row.place > last_list.rows[-1].place for row in rows)

    def _needs_comparing(self, message: ChatMessage) -> bool:
        basis = self.wanted.basis_of(message)
        return self.thread.knows(message.id) or bool(basis and basis.is_changed(message))

    def _is_in_the_opening(self, message: ChatMessage) -> bool:
        """Whether the message is stored unchanged at the thread's start, as a system prompt is."""
        row = self.cached.start.transcript.live.get(message.id) if self.cached.start else None
        if not (row and row.message and self.wanted.is_a_list) or self._needs_comparing(message):
            return False
        if self.wanted.update and not leaves_alone(self.copy, row.index):
            return False
        return is_same(row.message, message, exactly=bool(self.wanted.update))

    def _was_stored(self, message: ChatMessage) -> bool:
        """Whether a message that the thread lacks must stay out, since it has been taken out.

        A list leaves out every message that was ever stored. Any other call stores it anew, unless
        it was this call's own row that was taken out.
        """
        name, progress = message.id, self.progress
        own, retirement = progress.acknowledged.get(name), self.thread.retired.get(name)
        if own and self.thread.cleared and self.thread.cleared.includes(own.time, own.index + 1):
            return own.mark.cleared != self.thread.cleared
        if self.wanted.is_a_list and name not in progress.appended:
            return bool(retirement or self.wanted.basis_of(message))
        if retirement is None:
            return False
        if self.wanted.only_appends and not retirement.is_removal:
            return True  # A job that is delivered twice must not undo a regenerate.
        if sent := own.mark if own else progress.unanswered.get(name):
            is_earlier = own and retirement.position != own.position and not self.wanted.is_a_list
            return sent.life <= retirement.life and not is_earlier
        return bool(self.wanted.replaces and not self.to_retire and not progress.appended)

    @functools.cached_property
    def _opening(self) -> set[str]:
        """The ids before the list's first user message, such as a prompt's and a greeting's."""
        return {m.id for m in takewhile(lambda m: m.role != "user", self.wanted.messages)}

    @property
    def continues_the_thread(self) -> bool:
        """Whether the thread still has part of the conversation that the list continues."""
        stored = [row for message, row in self.present if message.id not in self.progress.appended]
        if self.skipped or any(row.message_id not in self._opening for row in stored):
            return True
        if len(self._opening) == len(self.messages):
            return bool(stored)
        # Another worker may have opened an emptied thread with the same prompt.
        is_original = any(not row.mark.life for row in stored)
        return is_original and all(message.id in self.thread.retired for message in self.left_out)

    def _may_reopen_the_thread(self, message: ChatMessage) -> bool:
        """Whether it is a prompt or a greeting that the caller made, for an emptied thread."""
        basis = self.wanted.basis_of(message)
        if message.id not in self._opening or (basis and basis.is_loaded):
            return False
        is_empty = self.copy.is_whole and self.thread.live.keys() <= self.progress.appended
        has_a_question = len(self._opening) < len(self.wanted.messages)
        if message.id in self.thread.retired:
            return is_empty and has_a_question and message.id not in self.progress.appended
        return is_empty or (has_a_question and self.copy.is_whole)

    def anchors(self, message: ChatMessage) -> bool:
        """Whether all that follows this message in the thread is known."""
        if row := self.thread.live.get(edited_id(message) or covered_id(message) or message.id):
            # A row that this call has added may stand after messages that follow it.
            was_held = message.id in self.thread.live and message.id not in self.progress.appended
            return was_held and row.position >= self.copy.floor
        retirement = self.thread.retired.get(message.id)
        return retirement is not None and retirement.position >= self.copy.floor

    @functools.cached_property
    def to_retire(self) -> list[Row]:
        """The live rows that the call names and has yet to take out, in the thread's order."""
        if self.wanted.clears:
            return self._missed_by_the_clear()
        names = {*self.wanted.removes, *(self.wanted.replaces or ())}
        names = (
            (names & self.thread.live.keys()) - {m.id for m in self.messages} if names else names
        )
        return [self.thread.live[name] for name in sorted(names, key=self._number)]

    def _missed_by_the_clear(self) -> list[Row]:
        """Return the messages that came between the clear's read and its tombstone.

        The tombstone kills only rows whose writers had seen no more than that read. Of several
        messages in a row that is just the first, so the others are removed by name.
        """
        cleared = self.thread.cleared
        rows = [*self.progress.acknowledged.values(), *self.thread.tombstones]
        own = next((r for r in rows if r.mark.is_a_clear and r.mark.cleared == cleared), None)
        if own is None or cleared != self.progress.cleared:
            return []
        earlier = (row for row in self.thread.rows if row.index < own.index and row.time < own.time)
        return [row for row in earlier if row.id and row.mark.cleared != cleared]

    def _number(self, name: str) -> int:
        return self.thread.order[name]

    @functools.cached_property
    def differing(self) -> list[tuple[ChatMessage, Row, Standing]]:
        """The present messages that the thread has in another form, unless written after ours."""
        found, standings, same = [], self.progress.standings, Standing.SAME
        for message, row in self.present:
            if (how := standings.get(row)) is None:
                is_equal = row.message and compared_fields(message) == compared_fields(row.message)
                how = standings[row] = same if is_equal else self._standing(message, row)
            if how is not same:
                own = self.progress.acknowledged.get(message.id)
                if not (own and row.rank > own.rank and row.time > own.time):
                    found.append((message, row, how))
        return found

    def _standing(self, message: ChatMessage, row: Row) -> Standing:
        own = self.progress.acknowledged.get(message.id)
        is_ours = message.id in self.progress.appended or (own and own.key == row.key)
        return standing_of(message, row.message, None if is_ours else self.wanted.basis_of(message))

    @functools.cached_property
    def updates(self) -> list[tuple[ChatMessage, Row]]:
        """The present messages whose changes the call has yet to store."""
        left = Standing.OUTDATED, Standing.CONFLICT
        return [
            (m, row) for m, row, how in self.differing if self.wanted.update and how not in left
        ]

    @functools.cached_property
    def rewritten(self) -> list[Row]:
        """The rows whose text the call is about to take out of the conversation."""
        rows = [row for m, row in self.updates if not (row.message and is_same(m, row.message))]
        return [row for row in self.to_retire + rows if not is_summary(row.message)]

    @property
    def first_change(self) -> Place | None:
        """The earliest place of a row that is in `rewritten`, or was at an earlier step."""
        places = [row.place for row in self.rewritten]
        return min(filter(None, [self.progress.first_change, *places]), default=None)

    @functools.cached_property
    def own_rows(self) -> list[Row]:
        """The live rows of the messages that this call is sure to have added."""
        progress, found = self.progress, []
        for message, row in self.present if progress.appended else ():
            own, sent = progress.acknowledged.get(message.id), progress.unanswered.get(message.id)
            is_acknowledged = own is not None and own.place == row.place
            has_landed = sent and row.id in progress.row_ids and sent.seen == row.mark.seen
            if message.id in progress.appended and (is_acknowledged or has_landed):
                found.append(row)
        return found

    @property
    def misplaced(self) -> list[str]:
        """The ids of the present messages that stand after one that they should precede."""
        found: list[str] = []
        if self.thread.rows[-len(self.present) :] == [row for _, row in self.present]:
            return found
        next_number = len(self.thread.rows)
        for message, _ in reversed(self.present):
            number = self.thread.order[message.id]
            if keeps_its_place(message):
                if number > next_number:
                    found.append(message.id)
                next_number = min(number, next_number)
        return found[::-1]

    @functools.cached_property
    def lacks_only_a_torn_start(self) -> bool:
        """Whether the thread lacks only the start of a batch, which a rollback has torn off."""
        first = self.messages.index(self.to_append[0]) if self.to_append else len(self.messages)
        following = self.messages[first + len(self.to_append) :][:1]
        row = self.thread.live.get(following[0].id) if following else None
        if row is None or row.mark.version or row.mark.number < len(self.to_append):
            return False
        if self.messages[first : first + len(self.to_append)] != self.to_append:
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

        An append raises the next index as it commits. So a row below that index is safe, unless
        it was another, overlapping append that raised it.
        """
        is_counted = row.index < self.copy.next_index and row.index not in self.shared_indexes
        return is_counted or row.key in self.progress.durable

    def is_removal(self, name: str) -> bool:
        """Whether a message that is retired, or about to be, is removed and not replaced."""
        retirement = self.thread.retired.get(name)
        return retirement.is_removal if retirement else name not in (self.wanted.replaces or ())

    @functools.cached_property
    def dead_ids(self) -> set[str]:
        return {row.id for row, _ in self.thread.dead}

    @property
    def has_owned_ids(self) -> bool:
        return any(row.has_owned_id for row in self.thread.rows[-SPARE_ROWS:])
