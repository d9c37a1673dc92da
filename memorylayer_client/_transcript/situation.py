"""How the wanted messages stand against what is known of the thread."""

import functools

import attrs

from .._messages.message import ChatMessage
from .knowledge import Knowledge, View
from .memory import ThreadMemory
from .rows.codec import as_stored
from .rows.row import Row
from .steps import Progress, Wanted

SUMMARY_KEY = "summary_through"


def is_summary(message: ChatMessage | None) -> bool:
    return bool(message and message.role == "system" and type(message.meta.get(SUMMARY_KEY)) is str)


def covered_id(message: ChatMessage) -> str | None:
    """For a summary, the id of the last message that it covers."""
    return message.meta[SUMMARY_KEY] if is_summary(message) else None


def edited_id(message: ChatMessage | None) -> str | None:
    return message.ref.edits_id if message and message.ref else None


def keeps_its_place(message: ChatMessage) -> bool:
    """False for what a model's context shows earlier than it is stored: summaries and edits."""
    return not edited_id(message) and not is_summary(message)


def is_same(a: ChatMessage, b: ChatMessage, *, exactly: bool = False) -> bool:
    """Whether both have the same role and content, and with `exactly` also `meta` and `ref`."""

    def said(message: ChatMessage) -> tuple[object, ...]:
        return message.role, message.content, *((message.meta, message.ref) if exactly else ())

    return a is b or said(a) == said(b) or said(as_stored(a)) == said(as_stored(b))


@attrs.define(slots=False, eq=False, repr=False)
class Situation:
    """The plan's input. `messages` leaves out an opening that is known to be stored as it is."""

    wanted: Wanted
    known: Knowledge
    call: Progress
    memory: ThreadMemory
    view: View = attrs.field(init=False)
    skipped: int = attrs.field(init=False)
    messages: list[ChatMessage] = attrs.field(init=False)
    absent: list[ChatMessage] = attrs.field(init=False)
    held: list[tuple[ChatMessage, Row]] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.view = self.known.view
        self.skipped = self.wanted.settled if self.known.settled else 0
        self.messages = self.wanted.messages[self.skipped :]
        live = self.view.live
        if self.wanted.exclusive and self.known.floor:
            # An exclusive save answers for the thread's end, and takes the rest as stored.
            first = next((n for n, m in enumerate(self.messages) if self.anchors(m)), 0)
            earlier = [m for m in self.messages[:first] if self.view.knows(m.id)]
            self.messages = earlier + self.messages[first:]
        self.held = [(m, live[m.id]) for m in self.messages if m.id in live]
        self.absent = [m for m in self.messages if m.id not in live]
        if self.view.retired:
            self.absent = [message for message in self.absent if self._is_welcome(message.id)]

    def _is_welcome(self, message_id: str) -> bool:
        """Only a replacement brings a replaced message back, and not one that is being repeated."""
        retired, old = self.view.retired, self.wanted.replaces
        if message_id not in retired:
            return True
        if old is None:
            return False
        if own := self.call.acknowledged.get(message_id):
            return own.mark.life > retired[message_id].life
        return bool(self.victims or self.call.appended) or retired.keys().isdisjoint(old)

    def anchors(self, message: ChatMessage) -> bool:
        """Whether all that follows this message in the thread is known."""
        if row := self.view.live.get(edited_id(message) or covered_id(message) or message.id):
            # A row that this call has added may stand after messages that follow it.
            was_held = message.id in self.view.live and message.id not in self.call.appended
            return was_held and row.place.position >= (self.known.floor or 0)
        retirement = self.view.retired.get(message.id)
        return retirement is not None and retirement.position >= (self.known.floor or 0)

    @functools.cached_property
    def victims(self) -> list[Row]:
        """The live rows that a replacement has yet to retire."""
        if not self.wanted.replaces:
            return []
        kept = {message.id for message in self.messages}
        names = [name for name in self.wanted.replaces if name not in kept]
        return [self.view.live[name] for name in names if name in self.view.live]

    @functools.cached_property
    def differing(self) -> list[tuple[ChatMessage, Row]]:
        """The held messages that the thread has in another form, unless written after ours."""
        found = []
        for message, row in self.held:
            stored = self.known.message_of(row)
            if stored is message or (stored is None and not (row.problem and self.wanted.update)):
                continue
            own = self.call.acknowledged.get(message.id)
            if own and row.rank > own.rank and row.time > own.time:
                continue
            if stored is None or not is_same(stored, message, exactly=self.wanted.update):
                found.append((message, row))
        return found

    @property
    def misplaced(self) -> list[str]:
        """The ids of the held messages that stand after one that they should precede."""
        found, next_number = [], len(self.view.rows)
        for message, _ in reversed(self.held):
            number = self.view.order[message.id]
            if keeps_its_place(message):
                if number > next_number:
                    found.append(message.id)
                next_number = min(number, next_number)
        return found[::-1]

    def is_forgotten(self, row: Row) -> bool:
        return not row.problem and self.known.message_of(row) is None
