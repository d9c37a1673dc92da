"""Anthropic's Messages API."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._core.jsonable import jsonable
from .._messages.message import ChatMessage
from .._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from . import _parts
from ._parts import Media, leftovers, others, own
from ._reading import Json, blocks_of, new_message, read_each
from ._shaping import shape

_NAME = "anthropic"
_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_MAX_CACHE_MARKS = 4
_OPENING = "(The conversation so far follows.)"


def to_anthropic(messages: Iterable[ChatMessage]) -> dict[str, Any]:
    """Return the `system` and `messages` of a Messages request, shaped as by `for_model`.

    System messages go into `system`, except for a summary, which is a user's turn.
    """
    system: list[Json] = []
    turns: list[Json] = []
    history = shape(messages, id_fits=lambda call: bool(_CALL_ID.fullmatch(call.id)))
    abandoned = _abandoned_server_calls(history)
    for message in history:
        if _is_instruction(message):
            system += _write_blocks(message.content, "system")
            continue
        role = "assistant" if message.role == "assistant" else "user"
        is_result = message.role == "tool"
        blocks = [_write_result(message)] if is_result else _write_blocks(message.content, role)
        blocks = [b for b in blocks if b["type"] not in _SERVER_CALLS or b["id"] not in abandoned]
        # The API refuses a message that ends in thinking, as one that was cut short does.
        while blocks and blocks[-1]["type"] in _THINKING:
            blocks.pop()
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if turns and turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": blocks_of(_OPENING)})
    if turns and turns[-1]["role"] == "assistant" and "text" in (last := turns[-1]["content"][-1]):
        last["text"] = last["text"].rstrip()  # The model goes on from it, but not from a space.
    _drop_old_cache_marks(system, turns)
    turns = [turn | {"content": _parts.compact(turn["content"])} for turn in turns]
    return {"system": _parts.compact(system), "messages": turns}


def from_anthropic(messages: Iterable[Any] | Mapping[str, Any]) -> list[ChatMessage]:
    """Return Anthropic messages, dicts or the SDK's objects, as messages with new ids.

    It also takes a mapping of `system` and `messages`. Each tool result becomes a `tool` message.
    """
    if isinstance(messages, Mapping) and "messages" in messages:
        system = messages.get("system")
        opening = [{"role": "system", "content": system}] if system else []
        return from_anthropic(opening) + from_anthropic(messages["messages"])
    return read_each(messages, "an Anthropic message", _read)


def _is_instruction(message: ChatMessage) -> bool:
    return message.role == "system" and "summary_through" not in message.meta


def _abandoned_server_calls(history: list[ChatMessage]) -> set[str]:
    """The API goes on with an open call of one of its own tools, but not once a user has spoken."""
    waiting, abandoned = set[str](), set[str]()
    for message in history:
        if message.role in ("user", "system") and not _is_instruction(message):
            abandoned |= waiting
        for block in (own(_NAME, p) for p in message.content if isinstance(p, UnknownPart)):
            if block.get("type") in _SERVER_CALLS:
                waiting.add(block["id"])
            waiting.discard(block.get("tool_use_id", ""))
            abandoned.discard(block.get("tool_use_id", ""))
    return abandoned


def _drop_old_cache_marks(system: list[Json], turns: list[Json]) -> None:
    """Leave as many as a request may have: those of `system`, and then the newest."""
    blocks: list[Json] = []
    for block in (block for turn in turns for block in turn["content"]):
        inner = block["content"] if block["type"] == "tool_result" else None
        blocks += [*inner, block] if isinstance(inner, list) else [block]
    for block in [one for one in blocks + system if "cache_control" in one][:-_MAX_CACHE_MARKS]:
        del block["cache_control"]


def _write_result(message: ChatMessage) -> Json:
    result, *rest = message.content
    assert isinstance(result, ToolResultPart)
    text = result.output_text or ""
    blocks = (blocks_of(text) if text.strip() else []) + _write_blocks(rest, "user")
    block = {"type": "tool_result", "tool_use_id": result.call_id} | own(_NAME, result)
    if result.is_error:
        # The API refuses an error that has no content.
        return block | {"content": _parts.compact(blocks) or "The tool failed.", "is_error": True}
    return block | {"content": _parts.compact(blocks)}


def _write_blocks(parts: Sequence[Part], role: str) -> list[Json]:
    return [block for part in parts if (block := _write_block(part, role))]


def _write_block(part: Part, role: str) -> Json | None:
    kept = own(_NAME, part)
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text} | kept
    if isinstance(part, ImagePart | FilePart):
        media = Media(part)
        block = _write_media(media, kept) if role == "user" else None
        return block or {"type": "text", "text": media.as_text()}
    if isinstance(part, ToolCallPart):
        name, args = _parts.tool_name(_NAME, part), jsonable(part.args, "args")
        return {"type": "tool_use", "id": part.id, "name": name, "input": args} | kept
    if isinstance(part, ReasoningPart) and "signature" in kept:
        return {"type": "thinking", "thinking": part.text} | kept
    if isinstance(part, ReasoningPart) and "data" in kept:
        return {"type": "redacted_thinking"} | kept
    return kept if isinstance(part, UnknownPart) else None


def _write_media(media: Media, kept: Json) -> Json | None:
    can_take = media.is_image or media.mime == "application/pdf"
    if "source" in kept:
        source = kept["source"]
    elif can_take and media.base64:
        source = {"type": "base64", "media_type": media.mime, "data": media.base64}
    elif can_take and media.link:
        source = {"type": "url", "url": media.link}
    elif text := media.text():
        source = {"type": "text", "media_type": "text/plain", "data": text}
    else:
        return None
    if media.is_image:
        return {"type": "image", "source": source} | kept
    return others({"type": "document", "source": source, "title": media.name or None}) | kept


def _read(data: Json) -> Iterator[ChatMessage]:
    role = data["role"]
    if role not in ("user", "assistant", "system") or data.get("tool_calls"):
        raise ValueError(f"its role is {role!r}, or it has tool_calls as from_openai takes them")
    blocks = blocks_of(data["content"])
    results = [block for block in blocks if block["type"] == "tool_result"]
    for block in results:
        output, rest = _parts.split_output(list(map(_read_block, blocks_of(block.get("content")))))
        result = ToolResultPart(
            call_id=block["tool_use_id"],
            output=output,
            is_error=bool(block.get("is_error")),
            extra=leftovers(_NAME, block, "type", "tool_use_id", "content", "is_error"),
        )
        yield new_message("tool", [result, *rest])
    parts = [_read_block(block) for block in blocks if block["type"] != "tool_result"]
    if parts or not results:
        yield new_message(role, parts)


def _read_block(block: Json) -> Part:
    kind = block["type"]
    if kind == "text":
        return TextPart(block["text"], extra=leftovers(_NAME, block, "type", "text"))
    if kind in _THINKING:
        extra = leftovers(_NAME, block, "type", "thinking")
        return ReasoningPart(block.get("thinking", ""), redacted=kind != "thinking", extra=extra)
    if kind == "tool_use":
        extra = {_NAME: others(block, "type", "id", "name", "input")}
        return ToolCallPart(id=block["id"], name=block["name"], args=block["input"], extra=extra)
    if kind not in ("image", "document"):
        return _parts.opaque(_NAME, block)
    url = _read_source(block["source"])
    extra = leftovers(_NAME, block, "type", "title", *(["source"] if url else []))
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
