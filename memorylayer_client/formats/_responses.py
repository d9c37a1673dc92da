"""The items of OpenAI's Responses API."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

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

_NAME = "responses"
_MAX_CALL_ID = 64
_SCREENSHOT = "computer_screenshot"
# The calls that the caller runs. Each is answered by an item of its type plus "_output".
_TEXT_CALLS = ("function_call", "custom_tool_call")
_BUILT_IN_CALLS = ("computer_call", "shell_call", "apply_patch_call")
_CALLS = _TEXT_CALLS + _BUILT_IN_CALLS


def to_responses(messages: Iterable[ChatMessage]) -> list[Any]:
    """Return the `input` of a Responses request, shaped as by `for_model`."""
    history = shape(messages, id_fits=lambda call: len(call.id) <= _MAX_CALL_ID)
    parts = [part for message in history for part in message.content]
    results = {part.call_id: part for part in parts if isinstance(part, ToolResultPart)}
    kinds = {p.id: _call_kind(p, results[p.id]) for p in parts if isinstance(p, ToolCallPart)}
    items: list[Json] = []
    for role, run in itertools.groupby(history, lambda message: message.role):
        if role == "assistant":
            items += _write_output([part for message in run for part in message.content], kinds)
        elif role == "tool":
            items += [_write_result(message, kinds) for message in run]
        else:
            items += filter(None, map(_write_input, run))
    return items


def from_responses(items: Iterable[Any]) -> list[ChatMessage]:
    """Return Responses items, such as `response.output`, as messages with new ids.

    The items that the model gave in a row become one assistant message.
    """
    messages: list[ChatMessage] = []
    for message in read_each(items, "a Responses item", _read):
        if messages and messages[-1].role == message.role == "assistant":
            messages[-1] = attrs.evolve(
                messages[-1], content=messages[-1].content + message.content
            )
        else:
            messages.append(message)
    return messages


def _call_kind(call: ToolCallPart, result: ToolResultPart) -> str:
    kind: str = own(_NAME, call).get("type", "function_call")
    # A built-in tool's output has a shape of its own, which no other result can take.
    if kind in _BUILT_IN_CALLS and own(_NAME, result).get("type") != f"{kind}_output":
        return "function_call"
    return kind


def _write_input(message: ChatMessage) -> Json | None:
    kept = message.meta.get(_NAME)
    is_developer = message.role == "system" and kept == {"role": "developer"}
    content = _parts.compact(_write_blocks(message.content), "input_text")
    role = "developer" if is_developer else message.role
    return {"role": role, "content": content} if content else None


def _write_blocks(parts: Sequence[Part]) -> list[Json]:
    blocks = []
    for part in parts:
        if isinstance(part, TextPart):
            blocks.append({"type": "input_text", "text": part.text} | own(_NAME, part))
        elif isinstance(part, ImagePart | FilePart):
            blocks.append(_write_media(part))
        elif isinstance(part, UnknownPart) and part.type == _NAME:
            blocks.append(own(_NAME, part))
    return blocks


def _write_media(part: ImagePart | FilePart) -> Json:
    media, kept = Media(part), own(_NAME, part)
    if media.is_image and (media.url or "file_id" in kept):
        return others({"type": "input_image", "image_url": media.url, "detail": "auto"}) | kept
    is_document = isinstance(part, FilePart) and (media.mime == "application/pdf" or kept)
    if is_document and media.base64:
        source = {"file_data": media.url, "filename": media.name or "document.pdf"}
    elif is_document and (media.link or "file_id" in kept):
        source = others({"file_url": media.link})
    else:
        return {"type": "input_text", "text": media.as_text()}
    return {"type": "input_file"} | source | kept


def _write_output(parts: list[Part], kinds: dict[str, str]) -> list[Json]:
    items: list[Json] = []
    for part in parts:
        kept = own(_NAME, part)
        if isinstance(part, ToolCallPart):
            items.append(_write_call(part, kinds[part.id]))
        elif isinstance(part, ReasoningPart) and kept:
            items.append(_write_reasoning(part, kept))
        elif isinstance(part, UnknownPart) and kept:
            items.append(kept)
        elif isinstance(part, TextPart) and "item" in kept:
            item = kept.pop("item")
            if not (kept.pop("continues", False) and items and items[-1].get("id") == item["id"]):
                items.append({"type": "message", "status": "completed", **item, "content": []})
            items[-1]["content"].append(_write_output_text(part, kept))
        elif text := _parts.as_text(part):
            items.append({"role": "assistant", "content": text} | kept)
    # The API refuses reasoning without the item that it led to.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


def _write_output_text(part: TextPart, kept: Json) -> Json:
    if kept.get("type") == "refusal":
        return kept | {"refusal": part.text}
    annotations = list(part.annotations or ())
    return {"type": "output_text", "text": part.text, "annotations": annotations} | kept


def _write_reasoning(part: ReasoningPart, kept: Json) -> Json:
    summary, start = [], 0
    for length in kept.pop("summary_lengths", ()):
        summary.append({"type": "summary_text", "text": part.text[start : start + length]})
        start += length + 2
    return kept | {"type": "reasoning", "summary": summary}


def _write_call(call: ToolCallPart, kind: str) -> Json:
    kept = own(_NAME, call)
    item = (kept if kept.get("type") == kind else {}) | {"type": kind, "call_id": call.id}
    if kind in _BUILT_IN_CALLS:
        return call.args | item
    item["name"] = _parts.tool_name(_NAME, call)
    if kind == "custom_tool_call":
        return item | {"input": call.args.get("input", "")}
    return item | {"arguments": _parts.arguments_of(call)}


def _write_result(message: ChatMessage, kinds: dict[str, str]) -> Json:
    result, *rest = message.content
    assert isinstance(result, ToolResultPart)
    kind, kept = kinds[result.call_id], own(_NAME, result)
    item = kept if kept.get("type") == f"{kind}_output" else {"type": f"{kind}_output"}
    if kind in _BUILT_IN_CALLS:
        output = result.output
        if output is None and rest and isinstance(image := rest[0], ImagePart):
            output = others({"type": _SCREENSHOT, "image_url": Media(image).url}) | own(
                _NAME, image
            )
        return item | others({"call_id": result.call_id, "output": output})
    blocks = blocks_of(result.output_text, "input_text") + _write_blocks(rest)
    return item | {"call_id": result.call_id, "output": _parts.compact(blocks, "input_text")}


def _read(item: Json) -> Iterator[ChatMessage]:
    if item.get("object") == "response":
        raise ValueError("pass the response's output")
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        yield _read_message(item)
    elif kind == "reasoning":
        texts = [summary["text"] for summary in item.get("summary") or ()]
        kept = others(item, "type", "summary") | {"summary_lengths": list(map(len, texts))}
        yield new_message("assistant", [ReasoningPart("\n\n".join(texts), extra={_NAME: kept})])
    elif kind in _CALLS:
        yield new_message("assistant", [_read_call(item)])
    elif kind.removesuffix("_output") in _CALLS:
        yield new_message("tool", _read_result(item))
    elif kind == "item_reference" and "id" not in item:
        raise KeyError("type")
    else:
        kept = {key: value for key, value in item.items() if key != "created_by"}
        yield new_message("assistant", [_parts.opaque(_NAME, kept)])


def _read_message(item: Json) -> ChatMessage:
    role = item["role"]
    if role not in ("user", "assistant", "system", "developer") or item.get("tool_calls"):
        raise ValueError("a tool message, or one with tool_calls, is for from_openai")
    blocks = blocks_of(item["content"], "input_text")
    if role == "assistant":
        return new_message(role, [_read_output(item, b, n > 0) for n, b in enumerate(blocks)])
    parts = map(_read_block, blocks)
    if role == "developer":
        return new_message("system", parts, {_NAME: {"role": role}})
    return new_message(role, parts)


def _read_output(item: Json, block: Json, continues: bool) -> Part:
    text = block["refusal"] if block["type"] == "refusal" else block["text"]
    if not item.get("id"):
        return TextPart(text, extra=leftovers(_NAME, {"phase": item.get("phase")}))
    kept = others(block, "text", "refusal", "annotations") | {"item": others(item, "content")}
    if block["type"] != "refusal":
        del kept["type"]
    extra = {_NAME: kept | ({"continues": True} if continues else {})}
    return TextPart(text, annotations=block.get("annotations") or None, extra=extra)


def _read_block(block: Json) -> Part:
    kind = block["type"]
    if kind in ("input_text", "output_text", "text"):
        return TextPart(block["text"], extra=leftovers(_NAME, block, "type", "text"))
    if kind in ("input_image", _SCREENSHOT):
        extra = leftovers(_NAME, block, "type", "image_url")
        return _parts.image_part(block.get("image_url"), extra)
    if kind != "input_file":
        return _parts.opaque(_NAME, block)
    data = block.get("file_data")
    url = _parts.data_url("application/pdf", data) if data else block.get("file_url")
    extra = {_NAME: others(block, "file_data", "file_url", "filename")}
    return _parts.file_part(url, block.get("filename"), extra)


def _read_call(item: Json) -> ToolCallPart:
    kind, call_id = item["type"], item["call_id"]
    if kind in _BUILT_IN_CALLS:
        args = {key: item[key] for key in ("action", "actions", "operation") if item.get(key)}
        extra = leftovers(_NAME, item, "call_id", *args)
        return ToolCallPart(id=call_id, name=kind, args=args, extra=extra)
    extra = leftovers(_NAME, item, "call_id", "name", "arguments", "input")
    if kind == "function_call":
        return _parts.call_part(call_id, item["name"], item["arguments"], extra)
    return ToolCallPart(id=call_id, name=item["name"], args={"input": item["input"]}, extra=extra)


def _read_result(item: Json) -> list[Part]:
    output, rest = item.get("output"), list[Part]()
    if isinstance(output, list) and item["type"].removesuffix("_output") in _TEXT_CALLS:
        output, rest = _parts.split_output([_read_block(block) for block in output])
    elif isinstance(output, dict) and output.get("type") == _SCREENSHOT:
        rest, output = [_read_block(output)], None
    extra = leftovers(_NAME, item, "call_id", "output")
    return [ToolResultPart(call_id=item["call_id"], output=output, extra=extra), *rest]
