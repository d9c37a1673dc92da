"""Anthropic's messages and replies, as messages."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..._messages.message import ChatMessage
from ..._messages.parts import (
    FilePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolResultPart,
)
from .. import _parts
from .._parts import leftovers, others
from .._reading import (
    Json,
    blocks_of,
    new_message,
    one_or_many,
    read_each,
    reply_meta,
)
from . import NAME, OPTIONS, THINKING


def from_anthropic(messages: Iterable[Any] | Mapping[str, Any]) -> list[ChatMessage]:
    """Return a reply, or a list of Anthropic messages, as messages with new ids.

    It takes dicts or the SDK's objects, and also a mapping of `system` and `messages`. Each tool
    result becomes a `tool` message. A reply's `model`, `usage` and `stop_reason` go in `meta`.
    """
    if isinstance(messages, Mapping) and "messages" in messages:
        system = messages.get("system")
        opening = [{"role": "system", "content": system}] if system else []
        return from_anthropic(opening) + from_anthropic(messages["messages"])
    return read_each(one_or_many(messages, "stop_reason"), "an Anthropic message", _read)


def _read(data: Json) -> Iterator[ChatMessage]:
    role = data["role"]
    if role not in ("user", "assistant", "system") or data.get("tool_calls"):
        raise ValueError(f"its role is {role!r}, or it has tool_calls as from_openai takes them")
    options = others({key: data.get(key) for key in ("clear_at", "output_config")})
    if role == "system" and options:
        blocks = [*blocks_of(data.get("content")), {"type": OPTIONS} | options]
    else:
        blocks = blocks_of(data["content"])
    results = [block for block in blocks if block["type"] == "tool_result"]
    yield from map(_read_result, results)
    parts = [_read_block(block) for block in blocks if block["type"] != "tool_result"]
    if parts or not results:
        yield new_message(role, parts, reply_meta(data, data.get("stop_reason")))


def _read_result(block: Json) -> ChatMessage:
    output, rest = _parts.split_output(list(map(_read_block, blocks_of(block.get("content")))))
    result = ToolResultPart(
        call_id=block["tool_use_id"],
        output=output,
        is_error=bool(block.get("is_error")) or block.get("status") == "failed",
        extra=leftovers(NAME, block, "type", "tool_use_id", "content", "is_error"),
    )
    return new_message("tool", [result, *rest])


def _read_block(block: Json) -> Part:
    kind = block["type"]
    if kind == "text":
        return TextPart(block["text"], extra=leftovers(NAME, block, "type", "text"))
    if kind in THINKING:
        extra = leftovers(NAME, block, "type", "thinking")
        return ReasoningPart(block.get("thinking") or "", redacted=kind != "thinking", extra=extra)
    if kind == "tool_use":
        extra = {NAME: others(block, "type", "id", "name", "input")}
        return _parts.call_part(block["id"], block["name"], block.get("input"), extra)
    if kind not in ("image", "document"):
        return _parts.opaque(NAME, block)
    url = _read_source(block["source"])
    extra = leftovers(NAME, block, "type", "title", *(["source"] if url else []))
    if kind == "image":
        return _parts.image_part(url, extra)
    if block["source"]["type"] == "url":
        return FilePart(uri=url, mime="application/pdf", file_name=block.get("title"), extra=extra)
    return _parts.file_part(url, block.get("title"), extra)


def _read_source(source: Json) -> str | None:
    if source["type"] == "base64":
        return _parts.data_url(source["media_type"], source["data"])
    if source["type"] == "text":
        return _parts.data_url("text/plain", base64.b64encode(source["data"].encode()).decode())
    return source.get("url")
