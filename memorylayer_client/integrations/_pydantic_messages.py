"""Pydantic AI's messages to and from chat messages."""

import json
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import messages as pai

from .._messages.message import ChatMessage
from .._messages.parts import Part, ReasoningPart, TextPart, ToolResultPart
from . import _native

FRAMEWORK = "pydantic_ai"


def to_message(entry_id: str, message: pai.ModelMessage) -> ChatMessage:
    text = pai.ModelMessagesTypeAdapter.dump_json([message]).decode()
    [data] = json.loads(text)
    parts = [shown for part in data["parts"] for shown in _show(part)]
    role = "assistant"
    if isinstance(message, pai.ModelRequest):
        role = "tool" if any(isinstance(part, ToolResultPart) for part in parts) else "user"
        role = role if parts else "system"
    return _native.wrap(FRAMEWORK, text, role, parts, entry_id)


def _show(part: dict[str, Any]) -> list[Part]:
    kind, content = part["part_kind"], part.get("content", "")
    if kind == "text":
        return [TextPart(part["content"])]
    if kind == "thinking":
        return [ReasoningPart(part["content"])]
    if kind == "tool-call":
        return [_native.call_part(part["tool_call_id"], part["tool_name"], part["args"])]
    if kind in ("tool-return", "retry-prompt") and part.get("tool_name"):
        failed = kind == "retry-prompt" or part.get("outcome", "success") != "success"
        call_id, name, output = part["tool_call_id"], part["tool_name"], _native.showable(content)
        return [ToolResultPart(call_id=call_id, name=name, output=output, is_error=failed)]
    shown: list[Part] = []
    if kind == "user-prompt":
        for item in content if isinstance(content, list) else [content]:
            if isinstance(item, str):
                shown.append(TextPart(item))
            elif item.get("kind") == "image-url":
                shown.append(_native.image_part(item["url"]))
    return shown


def from_message(message: ChatMessage) -> pai.ModelMessage | None:
    """Return what the model should see of a message, or None if that is nothing."""
    if _native.unwrap(FRAMEWORK, message) is not None:
        return pai.ModelMessagesTypeAdapter.validate_json(message.meta[FRAMEWORK])[0]
    # The store compares messages, so the same row must always give the same time.
    try:
        time = datetime.fromisoformat(message.created_at or "")
    except ValueError:
        time = datetime.fromtimestamp(0, UTC)
    if message.role == "assistant":
        said: list[Any] = [pai.TextPart(message.text)] if message.text else []
        said += [pai.ToolCallPart(c.name, c.args, c.id) for c in _native.calls_in(message)]
        return pai.ModelResponse(said, timestamp=time) if said else None
    parts: list[Any] = [
        pai.ToolReturnPart(r.name or "", _native.result_text(r), r.call_id, timestamp=time)
        for r in _native.results_in(message)
    ]
    if images := [pai.ImageUrl(url) for url in _native.images_in(message)]:
        parts.append(pai.UserPromptPart([message.text, *images], timestamp=time))
    elif message.text:
        kind = pai.SystemPromptPart if message.role == "system" else pai.UserPromptPart
        parts.append(kind(message.text, timestamp=time))
    return pai.ModelRequest(parts, timestamp=time) if parts else None
