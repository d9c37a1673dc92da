"""State, kept as a log in a thread. This is a stored format.

A record is a system message with no parts, whose `meta["google_adk_state"]` has either the changes
or the whole state. It is stored in one request with the event that made the change. As in ADK's own
services, the state does not depend on the events, so people can remove or edit those.

Every so often the whole state is written, so that a reader needs only the thread's end. A write
therefore goes through only if the thread has not changed since it was read.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
from google.adk.events import Event

from ..._errors import DecodeError, StaleHistoryError
from ..._messages.message import ChatMessage
from .._conversation import Conversation, History, was_loaded
from ._events import HEADER

_RECORD = "google_adk_state"
_FORMAT = 1
_MESSAGES_BETWEEN_WHOLE_STATES = 16
# About what a message takes. A large state is written whole once as much has been stored since.
_MESSAGE_BYTES = 1000

Values = dict[str, Any]


@attrs.frozen
class StateLog:
    """A thread's last messages, oldest first, from the latest record of the whole state on."""

    messages: Sequence[ChatMessage]

    @classmethod
    def of(cls, messages: Sequence[ChatMessage]) -> Self:
        start = max((n for n, message in enumerate(messages) if _is_whole(message)), default=0)
        return cls(messages[start:])

    @classmethod
    async def read(cls, conversation: Conversation[Event]) -> Self:
        pager = conversation.store.messages(
            conversation.thread_id, newest_first=True, page_size=_MESSAGES_BETWEEN_WHOLE_STATES + 2
        )
        found = []
        async for message in pager:
            found.append(message)
            if _is_whole(message):
                break
        return cls(found[::-1])

    @property
    def has_whole_state(self) -> bool:
        return bool(self.messages) and _is_whole(self.messages[0])

    @property
    def latest(self) -> ChatMessage | None:
        """The last message that ADK wrote. Without one there is no session."""
        return next((m for m in reversed(self.messages) if {HEADER, _RECORD} & m.meta.keys()), None)

    @property
    def version(self) -> str | None:
        return self.latest.id if self.latest else None

    @property
    def time(self) -> float:
        meta = self.latest.meta if self.latest else {}
        return float(meta.get(HEADER, meta.get(_RECORD, {})).get("timestamp", 0))

    @property
    def state(self) -> Values:
        state: Values = {}
        for record in filter(None, map(_record_in, self.messages)):
            state |= json.loads(record["json"])
        return state

    @property
    def shared_changes(self) -> Values:
        """What the latest record notes for the user's and the app's state: see `_shared.py`."""
        records = filter(None, map(_record_in, reversed(self.messages)))
        noted: Values = json.loads(next(records, {}).get("shared", "{}"))
        return noted

    def records(
        self, record_id: str, changes: Values, time: float, shared: Values | None = None
    ) -> list[ChatMessage]:
        """Return the record to append for these changes, or none if none is needed."""
        is_whole = self._is_whole_state_due()
        if not (changes or shared or is_whole):
            return []
        text = json.dumps(self.state | changes if is_whole else changes)
        record = {"format": _FORMAT, "is_whole": is_whole, "json": text, "timestamp": time}
        if shared:
            record["shared"] = json.dumps(shared)
        return [ChatMessage.system(id=record_id, meta={_RECORD: record})]

    def _is_whole_state_due(self) -> bool:
        if not self.has_whole_state:
            return True
        whole, *changes = (len(one["json"]) for one in map(_record_in, self.messages) if one)
        count = len(self.messages)
        is_outgrown = sum(changes) + count * _MESSAGE_BYTES >= whole
        return count >= _MESSAGES_BETWEEN_WHOLE_STATES and is_outgrown


async def extend(
    conversation: Conversation[Event],
    plan: Callable[[StateLog], list[ChatMessage]],
    known: StateLog | None = None,
) -> StateLog:
    """Append what `plan` makes of the thread's end, asking again if another writer comes first.

    `known` is what an earlier read or call gave, and saves a read.
    """
    # Only a message that was read shows for certain that its thread has been deleted since.
    is_usable = known is not None and any(map(was_loaded, known.messages))
    tail = known if known and is_usable else await StateLog.read(conversation)
    while new := plan(tail):
        read = [message for message in tail.messages if was_loaded(message)]
        unread = tail.messages[len(read) :]
        after = History([], read).last
        try:
            appended = await conversation.append([*unread, *new], after=after, exclusive=True)
        except StaleHistoryError:
            appended = []
        if new[-1].id in appended:
            return StateLog.of([*tail.messages, *new])
        earlier, tail = tail, await StateLog.read(conversation)
        if tail == earlier:
            raise ValueError(f"an event with the id {new[-1].id!r:.80} has been stored before")
    return tail


def _record_in(message: ChatMessage) -> Values | None:
    record: Values | None = message.meta.get(_RECORD) if message.role == "system" else None
    if record is not None and (not isinstance(record, dict) or record.get("format") != _FORMAT):
        raise DecodeError(f"message {message.id!r} holds state that this version cannot read")
    return record


def _is_whole(message: ChatMessage) -> bool:
    return bool((_record_in(message) or {}).get("is_whole"))
