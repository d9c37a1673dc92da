"""The Agents SDK's items as they lie in a thread. A stored format.

An item is a message. A compaction is a system message with no parts, which names the messages
that it hides from the model and holds the items that stand for them. Being one message, it is
stored whole or not at all, and people go on seeing what was said.
"""

import json
from collections.abc import Iterable
from typing import Any

import attrs

from .._core.ids import digest
from .._errors import DecodeError
from .._messages.message import ChatMessage
from .._messages.parts import Part, ToolCallPart, ToolResultPart
from ..formats import from_responses, to_responses
from . import _native
from ._native import Reading

_FRAMEWORK = "openai_agents"
_COMPACTION = "openai_agents_compaction"
_FORMAT = 1
# What the SDK writes where a Chat Completions provider gave no id.
_NO_ID = "__fake_id__"


@attrs.frozen
class Item:
    """An item, and the id of the message that it comes from, if any."""

    value: Any
    source: str | None


def to_message(item: Any) -> ChatMessage:
    role, parts = _shown(item)
    return _native.wrap(_FRAMEWORK, item, role, parts)


def _shown(item: Any) -> tuple[str, tuple[Part, ...]]:
    plain = {k: v for k, v in item.items() if k != "provider_data" and (k, v) != ("id", _NO_ID)}
    try:
        [message] = from_responses([plain])
    except ValueError:
        return "system", ()  # A session takes any JSON, such as an encrypted item.
    return message.role, message.content


@attrs.frozen
class Compaction:
    """`is_whole` says that it stands for everything up to the last message that it hides."""

    hides: list[str]
    is_whole: bool
    items: list[Any]

    @classmethod
    def of(cls, message: ChatMessage) -> "Compaction | None":
        if (stored := message.meta.get(_COMPACTION)) is None:
            return None
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise DecodeError(f"message {message.id!r} has a format that this version cannot read")
        return cls(stored["hides"], stored["is_whole"], json.loads(stored["items"]))

    def to_message(self) -> ChatMessage:
        """Its id comes from what it hides, so of two compactions of one history only one lands."""
        stored = {"format": _FORMAT, **attrs.asdict(self), "items": _native.to_json(self.items)}
        name = f"{_COMPACTION}.{digest(self.hides[-1])}"
        return ChatMessage.system(id=name, meta={_COMPACTION: stored})


def apply_compactions(messages: Iterable[ChatMessage]) -> tuple[list[ChatMessage], bool]:
    """Return the messages that count, and whether a compaction stands for all that precede them."""
    live: list[ChatMessage] = []
    is_closed = False
    for message in messages:
        if (compaction := Compaction.of(message)) is None:
            live.append(message)
            continue
        # It takes the place of what it hides. What others wrote meanwhile comes after it.
        hidden = set(compaction.hides)
        end = max((at + 1 for at, one in enumerate(live) if one.id in hidden), default=0)
        before = [one for one in live[:end] if one.id not in hidden and not compaction.is_whole]
        live = [*before, message, *live[end:]]
        is_closed = is_closed or (compaction.is_whole and end > 0)
    return live, is_closed


def to_items(messages: Iterable[ChatMessage]) -> list[Item]:
    history = _native.shape(reading for message in messages for reading in _readings(message))
    calls, results = {}, {}
    for piece in (reading.message for reading in history):
        for part in piece.content:
            if isinstance(part, ToolCallPart):
                calls[part.id] = ChatMessage.assistant(part)
            elif isinstance(part, ToolResultPart):
                results[part.call_id] = piece

    def convert(piece: ChatMessage) -> list[Any]:
        # Calls and results convert only in pairs, and the other half may be the SDK's own.
        if isinstance(result := piece.content[0], ToolResultPart):
            return to_responses([calls[result.call_id], piece])[-1:]
        made = [part.id for part in piece.content if isinstance(part, ToolCallPart)]
        answers = [results[call_id] for call_id in made if call_id in results]
        return to_responses([piece, *answers])[: -len(made) or None]

    return [
        Item(value, one.source)
        for one in history
        for value in (convert(one.message) if one.native is None else [one.native])
    ]


def _readings(message: ChatMessage) -> list[Reading]:
    if (compaction := Compaction.of(message)) is None:
        return [_native.read(_FRAMEWORK, message)]
    return [Reading(message.id, item, to_message(item)) for item in compaction.items]


def without_last_item(message: ChatMessage) -> ChatMessage | None:
    """Return what is left of a message, or None if that is nothing."""
    if compaction := Compaction.of(message):
        shorter = attrs.evolve(compaction, items=compaction.items[:-1])
        return attrs.evolve(message, meta=message.meta | shorter.to_message().meta)
    if _native.unwrap(_FRAMEWORK, message) is not None:
        return None
    # In another writer's message, find the parts at which an item starts.
    starts, previous = [], None
    for at, part in enumerate(message.content):
        if part.type in ("text", "image", "file", "tool_call", "tool_result"):
            stands_alone = message.role == "assistant" or part.type.startswith("tool_")
            follows_result = previous == "tool_result" and message.role != "tool"
            if previous is None or stands_alone or follows_result:
                starts.append(at)
            previous = part.type
    return attrs.evolve(message, content=message.content[: starts[-1]]) if starts[1:] else None
