"""What a message holds beside its parts that repeats them, and so must go when they are edited.

Both kinds are stored formats: a framework's own JSON in `meta`, which `integrations/` writes, and
the model's spelling of a call's arguments in the part's `extra`, which `formats/` writes.
"""

from collections.abc import Iterator
from typing import Any

import attrs

from .._core.ids import digest
from .._core.jsonable import json_or_text, jsonable
from .message import ChatMessage
from .parts import Part, TextPart, ToolCallPart

NATIVE_FORMAT = 2
_NATIVE_KEYS = {"format", "json", "refs", "parts"}
_FRAMEWORKS_OF_0_1 = ("langchain", "openai_agents", "pydantic_ai")

Path = list[str | int]


def without_outdated_copies(message: ChatMessage) -> ChatMessage:
    """Return the message itself, or one without the copies that its parts no longer match."""
    content = tuple(map(_without_outdated_spelling, message.content))
    meta = message.meta if isinstance(message.meta, dict) else {}  # A save reports what is not.
    # What is left fits no parts, and still says which framework the message came from.
    emptied: dict[str, Any] = {
        name: {"format": NATIVE_FORMAT, "parts": None}
        for name, stored in meta.items()
        if _is_outdated_native(name, stored, message)
    }
    if not emptied and content == message.content:
        return message
    return attrs.evolve(message, content=content, meta=meta | emptied)


def is_native_of(native: Any, message: ChatMessage) -> bool:
    """For what 0.1 stored. It has no digest, but an edited text is not among its strings."""
    strings = {jsonable(value, "") for _, value in strings_in(native, [])}
    return {part.text for part in message.content if isinstance(part, TextPart)} <= strings


def strings_in(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(item, [*path, key])


def _is_outdated_native(name: str, stored: Any, message: ChatMessage) -> bool:
    if isinstance(stored, str) and name in _FRAMEWORKS_OF_0_1:
        native = json_or_text(stored)
        return isinstance(native, dict | list) and not is_native_of(native, message)
    if not isinstance(stored, dict) or stored.keys() != _NATIVE_KEYS:
        return False
    if stored["format"] != NATIVE_FORMAT:
        return False
    return bool(stored["parts"] != digest(message.role, message.to_dict()["content"]))


def _without_outdated_spelling(part: Part) -> Part:
    if not isinstance(part, ToolCallPart) or not isinstance(part.extra.get("arguments"), str):
        return part
    text = part.extra["arguments"]
    value = json_or_text(text) if text.strip() else None
    # What is no JSON object is held as no arguments, or as one named `input`.
    if part.args in (value, {} if value is None else {"input": value}):
        return part
    return attrs.evolve(part, extra={k: v for k, v in part.extra.items() if k != "arguments"})
