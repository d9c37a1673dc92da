"""A follower's events as changes to a list of `UIMessage`s."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from typing import Any

import anyio
import attrs

from ..._core.ids import text_list
from ..._follow.events import EventStream, FollowReset, MessageAdded, MessageRemoved, MessageUpdated
from ..._follow.follower import Follower
from ..._messages.message import ChatMessage
from ..._messages.parts import ApprovalRequestPart, ControlPart, ToolCallPart, ToolResultPart
from .._reading import Json
from .turns import turns_of
from .writing import write_turn

# Events that come together, as a window's do, are converted together. Otherwise a reply of many
# steps would be sent once for each.
_GATHERING_TIME = 0.03


async def to_ui_events(
    events: AsyncIterable[MessageAdded | MessageRemoved | FollowReset], *, meta: Iterable[str] = ()
) -> AsyncGenerator[dict[str, Any], None]:
    """Yield the changes that keep a list equal to `to_ui_messages` of a followed thread.

    Pass `store.follow(id)`. Each change is JSON with a `type`. A "reset" empties the list. A "put"
    takes out any message with the id of its `message`, and puts that behind the id `after`, or
    first if that is null. A "remove" takes out the message with its `id`.

    One `UIMessage` can stand for several stored messages, which must all be at hand to change it.
    So the changes always begin with a "reset" and the window, even if `follow` has a cursor.
    """
    if isinstance(events, Follower):
        events.ignore_cursor()
    shown, events = _ShownThread(text_list("meta", meta)), aiter(events)
    yield {"type": "reset"}
    async for event in events:
        shown.apply(event)
        if isinstance(events, EventStream):  # Another iterator may not outlive a cancelled wait.
            with anyio.move_on_after(_GATHERING_TIME):
                async for later in events:
                    shown.apply(later)
        for change in shown.changes():
            yield change


@attrs.define(eq=False)
class _Slot:
    message: ChatMessage | None = None
    """None once it has been removed."""
    answers: set[str] = attrs.Factory(set)
    """The calls and approvals that any version of it has answered."""
    sent: Json | None = None
    """The `UIMessage` that begins with it, as the browser has that."""


class _ShownThread:
    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        self._slots: list[_Slot] = []
        self._by_id: dict[str, _Slot] = {}
        self._touched: set[_Slot] = set()

    def apply(self, event: MessageAdded | MessageRemoved | FollowReset) -> None:
        match event:
            case FollowReset():
                for name in list(self._by_id):
                    self._set(name, None)
            case MessageRemoved(name):
                self._set(name, None)
            case MessageUpdated(message):
                self._set(message.id, message)
            case MessageAdded(message):
                self._by_id[message.id] = slot = _Slot()
                self._slots.append(slot)
                self._set(message.id, message)

    def _set(self, name: str, message: ChatMessage | None) -> None:
        if name not in self._by_id:
            raise ValueError("to_ui_events needs whole turns; follow the thread with no cursor")
        slot = self._by_id[name] if message else self._by_id.pop(name)
        slot.message = message
        slot.answers.update(_answered_by(message) if message else ())
        self._touched.add(slot)

    def changes(self) -> Iterator[Json]:
        start = self._first_affected()
        slots = self._slots[start:]
        self._slots[start:] = [slot for slot in slots if slot.message]
        turns = turns_of(slot.message for slot in slots if slot.message)
        written = {self._by_id[t.members[0].message.id]: write_turn(t, self._keys) for t in turns}
        for slot in slots:
            if slot.sent and slot not in written:
                yield {"type": "remove", "id": slot.sent["id"]}
                slot.sent = None
        after = None
        for slot, message in written.items():
            if message != slot.sent:
                yield {"type": "put", "message": message, "after": after}
            slot.sent, after = message, message["id"]

    def _first_affected(self) -> int:
        """Look back to a user's message that is before every change and every call it answers."""
        touched, self._touched = self._touched, set()
        unmatched: set[str] = set()
        for number in reversed(range(len(self._slots))):
            slot = self._slots[number]
            unmatched |= slot.answers
            if not (touched or unmatched) and slot.sent and slot.sent["role"] == "user":
                return number
            touched.discard(slot)
            unmatched.difference_update(_asked_by(slot.message) if slot.message else ())
        return 0


def _asked_by(message: ChatMessage) -> list[str]:
    parts = message.content if message.role == "assistant" else ()
    return [part.id for part in parts if isinstance(part, ToolCallPart | ApprovalRequestPart)]


def _answered_by(message: ChatMessage) -> Iterator[str]:
    for part in message.content:
        if isinstance(part, ToolResultPart):
            yield part.call_id
        elif isinstance(part, ControlPart) and part.request_id:
            yield part.request_id
