"""Chat Completions messages, as hosts and the SDKs' stream accumulators give them."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..._messages.message import ChatMessage
from ..._messages.parts import (
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from .. import _parts
from .._parts import leftovers, others
from .._reading import Json, blocks_of, new_message, one_or_many, read_each, reply_meta
from . import NAME

_REASONING_KEYS = ("reasoning_content", "reasoning")
_SAID_KEYS = ("content", "refusal", "tool_calls", "images")
_READ_KEYS = (*_SAID_KEYS, "role", "annotations", "tool_call_id", "function_call")


def from_openai(messages: Iterable[Any]) -> list[ChatMessage]:
    """Return a completion, or a list of Chat Completions messages, as messages with new ids.

    It takes dicts or the SDK's objects. A completion's `model`, `usage` and `stop_reason` go in
    `meta`. A completion with several choices raises `ValueError`, as does the deprecated
    `function_call`. Arguments that are not valid JSON become `args={"input": text}`.
    """
    return read_each(one_or_many(messages, "choices"), "a Chat Completions message", _read)


def _read(data: Json) -> Iterator[ChatMessage]:
    if "choices" not in data:
        yield _read_message(data, {})
        return
    if (count := len(data["choices"] or ())) != 1:
        raise ValueError(f"it has {count} choices; pass the one to keep, as choices[0].message")
    [choice] = data["choices"]
    message = choice["message"] | {"role": "assistant"}
    yield _read_message(message, reply_meta(data, choice.get("finish_reason")))


def _read_message(data: Json, meta: Json) -> ChatMessage:
    role = _read_role(data)
    if "content" not in data and role != "assistant":
        raise KeyError("content")
    parts = [_read_block(block) for block in blocks_of(data.get("content"))]
    if role == "tool":
        output, rest = _parts.split_output(parts)
        result = ToolResultPart(call_id=data["tool_call_id"], name=data.get("name"), output=output)
        return new_message(role, [result, *rest])
    if data.get("annotations") and isinstance(data.get("content"), str):
        parts = [TextPart(data["content"], annotations=data["annotations"])]
    if data.get("refusal"):
        parts.append(_read_block({"type": "refusal", "refusal": data["refusal"]}))
    if transcript := (data.get("audio") or {}).get("transcript"):
        parts.append(TextPart(transcript))
    for image in data.get("images") or ():
        parts.append(_read_block(image | {"key": "images"}))
    thoughts = [key for key in _REASONING_KEYS if isinstance(data.get(key), str)]
    parts[:0] = [ReasoningPart(data[key], extra={NAME: {"key": key}}) for key in thoughts]
    parts += map(_read_call, data.get("tool_calls") or ())
    kept = others(data, *_READ_KEYS, *thoughts)
    if isinstance(details := kept.get("reasoning_details"), list):
        kept["reasoning_details"] = [_said_once(one, "format", "id") for one in details]
    if role == "developer":
        role, kept["role"] = "system", role
    return new_message(role, parts, meta | ({NAME: kept} if kept else {}))


def _read_role(data: Json) -> str:
    role = data.get("role")
    if not role and data.keys() & {"role", *_SAID_KEYS, *_REASONING_KEYS}:
        role = "assistant"  # Some hosts' streams never name it.
    elif not (role := data["role"]).replace("assistant", ""):
        role = "assistant"  # Others name it in every chunk, which accumulators add up.
    # Some hosts fill every field in, if only with empty text.
    if role == "function" or (data.get("function_call") or {}).get("name"):
        raise ValueError("function_call has no id to pair by; use tools and tool_calls")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"its role is {role!r}")
    if data.get("type") == "message" and "stop_reason" in data:
        raise ValueError("a reply of Anthropic's is for from_anthropic")
    return str(role)


def _said_once(data: Json, *keys: str) -> Json:
    """Undo an accumulator's adding up of the labels that a host repeats in every chunk.

    It takes all of them repeating alike, since one name may well be made of two equal halves.
    """
    labels = {key: text for key in keys if isinstance(text := data.get(key), str) and text}
    units = {key: text[: (text * 2).find(text, 1)] for key, text in labels.items()}
    repeats = {len(labels[key]) // len(unit) for key, unit in units.items()}
    return data | units if len(repeats) == 1 else data


def _read_block(block: Json) -> Part:
    kind = block["type"]
    if kind == "text":
        return TextPart(block["text"], extra=leftovers(NAME, block, "type", "text"))
    if kind == "refusal":
        return TextPart(block["refusal"], extra={NAME: {"type": kind}})
    if kind == "thinking":
        return _read_thinking(block)
    if kind in ("image_url", "document_url", "video_url", "input_audio", "file"):
        return _read_media(block, kind)
    return _parts.opaque(NAME, block)


def _read_thinking(block: Json) -> Part:
    thinking, kept = block["thinking"], others(block, "thinking")
    if isinstance(thinking, str):
        return ReasoningPart(thinking, extra={NAME: kept})
    if any(chunk["type"] != "text" for chunk in thinking):
        return UnknownPart(NAME, extra={NAME: block})
    texts = [chunk["text"] for chunk in thinking]
    kept["lengths"] = list(map(len, texts))
    return ReasoningPart("\n\n".join(texts), extra={NAME: kept})


def _read_media(block: Json, kind: str) -> Part:
    inner = {"url": block[kind]} if isinstance(block[kind], str) else block[kind]
    rest = others(inner, "url", "data", "format", "file_data", "filename")
    block = block | {"inner": rest or None}
    extra = leftovers(NAME, block, "type", kind)
    if kind == "image_url":
        return _parts.image_part(inner["url"], extra)
    if kind == "input_audio":
        mime = "audio/mpeg" if inner["format"] == "mp3" else f"audio/{inner['format']}"
        return _parts.file_part(_parts.data_url(mime, inner["data"]), None, extra)
    name = inner.get("filename")
    url = inner.get("file_data") if kind == "file" else inner["url"]
    url = url and _parts.file_url(url, name)
    if kind != "file" or (url and not url.startswith("data:")):
        # OpenAI itself takes none of these, so only a block that came so is sent so.
        extra = leftovers(NAME, block, kind)
    return _parts.file_part(url, name, extra)


def _read_call(call: Json) -> ToolCallPart:
    kept, call_id = others(call, "id", "function", "custom"), call.get("id") or ""
    if call.get("type") == "custom" or (call.get("custom") and not call.get("function")):
        custom, extra = call["custom"], {NAME: kept | {"type": "custom"}}
        args = {"input": custom.get("input") or ""}
        return ToolCallPart(id=call_id, name=custom["name"], args=args, extra=extra)
    function = call["function"]
    labels = {"id": call_id, "name": function.get("name") or ""}
    if all(labels.values()):
        labels = _said_once(labels, *labels)
    return _parts.call_part(labels["id"], labels["name"], function.get("arguments"), {NAME: kept})
