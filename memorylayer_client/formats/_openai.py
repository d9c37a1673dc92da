"""OpenAI Chat Completions, and the many servers that copy it."""

import itertools
from collections.abc import Iterable, Iterator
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

_NAME = "openai"
_MAX_CALL_ID = 40
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_REASONING_KEYS = ("reasoning_content", "reasoning")
_READ_KEYS = ("role", "content", "refusal", "annotations", "tool_calls", "tool_call_id")


def to_openai(messages: Iterable[ChatMessage]) -> list[Any]:
    """Return the `messages` of a Chat Completions request, shaped as by `for_model`."""
    history = shape(messages, id_fits=lambda c: _NAME in c.extra or len(c.id) <= _MAX_CALL_ID)
    converted: list[Json] = []
    for are_results, run in itertools.groupby(history, lambda message: message.role == "tool"):
        write = _write_results if are_results else _write_said
        converted += write(run)
    return converted


def from_openai(messages: Iterable[Any]) -> list[ChatMessage]:
    """Return Chat Completions messages, dicts or the SDK's objects, each with a new id."""
    return read_each(messages, "a Chat Completions message", _read)


def _write_said(messages: Iterable[ChatMessage]) -> Iterator[Json]:
    return filter(None, map(_write, messages))


def _write(message: ChatMessage) -> Json | None:
    kept = message.meta.get(_NAME)
    data: Json = jsonable(kept, _NAME) if isinstance(kept, dict) else {}
    data.pop("audio", None)  # Its id expires, and the transcript is among the parts.
    if message.role != "system" or data.get("role") != "developer":
        data["role"] = message.role
    blocks = [block for part in message.content if (block := _write_block(part, message.role))]
    for part in message.content:
        if isinstance(part, ToolCallPart):
            data.setdefault("tool_calls", []).append(_write_call(part))
        elif isinstance(part, ReasoningPart) and (key := own(_NAME, part).get("key")):
            data[key] = part.text
    if not blocks and "tool_calls" not in data:
        return None
    return {"role": data["role"], "content": _parts.compact(blocks) or None} | data


def _write_results(messages: Iterable[ChatMessage]) -> Iterator[Json]:
    attachments: list[Json] = []
    for message in messages:
        result, *rest = message.content
        assert isinstance(result, ToolResultPart)
        blocks = [block for part in rest if (block := _write_block(part, "user"))]
        texts = blocks_of(result.output_text) + [b for b in blocks if b["type"] == "text"]
        yield {"role": "tool", "tool_call_id": result.call_id, "content": _parts.compact(texts)}
        if media := [block for block in blocks if block["type"] != "text"]:
            attachments += [*blocks_of(f"Attached by tool call {result.call_id}:"), *media]
    if attachments:
        # A tool message takes only text, and nothing may come between two of them.
        yield {"role": "user", "content": attachments}


def _write_block(part: Part, role: str) -> Json | None:
    kept = own(_NAME, part)
    if isinstance(part, TextPart):
        if kept.pop("type", None) == "refusal" and role == "assistant":
            return {"type": "refusal", "refusal": part.text}
        return {"type": "text", "text": part.text} | kept
    if isinstance(part, UnknownPart):
        return kept
    if not isinstance(part, ImagePart | FilePart):
        return None
    media = Media(part)
    block = _write_media(media, kept) if role == "user" else None
    return block or {"type": "text", "text": media.as_text()}


def _write_media(media: Media, kept: Json) -> Json | None:
    inner = kept.pop("inner", {})
    if media.is_image and media.url:
        return {"type": "image_url", "image_url": {"url": media.url} | inner} | kept
    if media.base64 and media.mime in _AUDIO_FORMATS:
        audio = {"data": media.base64, "format": _AUDIO_FORMATS[media.mime]}
        return {"type": "input_audio", "input_audio": audio} | kept
    if media.base64 and media.mime == "application/pdf":
        inner |= {"file_data": media.url, "filename": media.name or "document.pdf"}
    elif "file_id" not in inner:
        return None
    return {"type": "file", "file": inner | others({"filename": media.name})} | kept


def _write_call(call: ToolCallPart) -> Json:
    kept, name = own(_NAME, call), _parts.tool_name(_NAME, call)
    if kept.get("type") == "custom":
        return kept | {"id": call.id, "custom": {"name": name, "input": call.args.get("input", "")}}
    function = {"name": name, "arguments": _parts.arguments_of(call)}
    return kept | {"id": call.id, "type": "function", "function": function}


def _read(data: Json) -> Iterator[ChatMessage]:
    if "choices" in data:
        raise ValueError("pass the completion's choices[0].message")
    role = data["role"]
    if role == "function" or data.get("function_call"):
        raise ValueError("function_call has no id to pair by; use tools and tool_calls")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"its role is {role!r}")
    if "content" not in data and role != "assistant":
        raise KeyError("content")
    parts = [_read_block(block) for block in blocks_of(data.get("content"))]
    if role == "tool":
        output, rest = _parts.split_output(parts)
        result = ToolResultPart(call_id=data["tool_call_id"], name=data.get("name"), output=output)
        yield new_message(role, [result, *rest])
        return
    if data.get("annotations") and isinstance(data.get("content"), str):
        parts = [TextPart(data["content"], annotations=data["annotations"])]
    if data.get("refusal"):
        parts.append(_read_block({"type": "refusal", "refusal": data["refusal"]}))
    if transcript := (data.get("audio") or {}).get("transcript"):
        parts.append(TextPart(transcript))
    thoughts = [key for key in _REASONING_KEYS if isinstance(data.get(key), str)]
    parts[:0] = [ReasoningPart(data[key], extra={_NAME: {"key": key}}) for key in thoughts]
    parts += map(_read_call, data.get("tool_calls") or ())
    meta = leftovers(_NAME, data, *_READ_KEYS, *thoughts)
    if role == "developer":
        role, meta = "system", {_NAME: meta.get(_NAME, {}) | {"role": role}}
    yield new_message(role, parts, meta)


def _read_block(block: Json) -> Part:
    kind = block["type"]
    if kind == "text":
        return TextPart(block["text"], extra=leftovers(_NAME, block, "type", "text"))
    if kind == "refusal":
        return TextPart(block["refusal"], extra={_NAME: {"type": kind}})
    if kind not in ("image_url", "input_audio", "file"):
        return _parts.opaque(_NAME, block)
    inner = block[kind]
    rest = others(inner, "url", "data", "format", "file_data", "filename")
    extra = leftovers(_NAME, block | {"inner": rest or None}, "type", kind)
    if kind == "image_url":
        return _parts.image_part(inner["url"], extra)
    if kind == "input_audio":
        mime = "audio/mpeg" if inner["format"] == "mp3" else f"audio/{inner['format']}"
        return _parts.file_part(_parts.data_url(mime, inner["data"]), None, extra)
    url = inner.get("file_data") and _parts.data_url("application/pdf", inner["file_data"])
    return _parts.file_part(url, inner.get("filename"), extra)


def _read_call(call: Json) -> ToolCallPart:
    extra = {_NAME: others(call, "id", "function", "custom")}
    if custom := call.get("custom"):
        args = {"input": custom["input"]}
        return ToolCallPart(id=call["id"], name=custom["name"], args=args, extra=extra)
    function = call["function"]
    return _parts.call_part(call["id"], function["name"], function["arguments"], extra)
