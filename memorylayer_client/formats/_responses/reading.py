"""Responses items, and whole responses, as messages."""

from collections.abc import Iterable
from typing import Any

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import (
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from .. import _parts
from .._parts import leftovers, others, own
from .._reading import Json, blocks_of, new_message, one_or_many, read_each, reply_meta
from . import BUILT_IN_CALLS, CALLS, NAME, SCREENSHOT, TEXT_CALLS


def from_responses(items: Iterable[Any]) -> list[ChatMessage]:
    """Return a response, or a list of Responses items, as messages with new ids.

    The items that the model gave in a row become one assistant message. A response's `model`,
    `usage` and `stop_reason` go in the `meta` of its last one.

    A call that your program runs is a `ToolCallPart`. For a built-in tool its name is the item's
    type, such as `shell_call`. Answer it with the API's own item or with `ChatMessage.tool`.
    """
    return _joined(read_each(one_or_many(items, "output"), "a Responses item", _read))


def _joined(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    runs: list[list[ChatMessage]] = []
    for message in messages:
        if runs and _goes_on(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        attrs.evolve(run[-1], content=[part for one in run for part in one.content]) for run in runs
    ]


def _goes_on(earlier: ChatMessage, later: ChatMessage) -> bool:
    # Only a whole response has `meta`. Two texts without ids would go back as one.
    seam = [*earlier.content[-1:], *later.content[:1]]
    are_bare = all(isinstance(part, TextPart) and "item" not in own(NAME, part) for part in seam)
    is_whole = bool(earlier.meta or later.meta)
    return earlier.role == later.role == "assistant" and not (is_whole or are_bare)


def _read(data: Json) -> list[ChatMessage]:
    if data.get("object") != "response" and ("type" in data or "output" not in data):
        return [_read_item(data)]
    messages = _joined(map(_read_item, data.get("output") or ()))
    if not any(message.role == "assistant" for message in messages):
        messages.append(new_message("assistant", []))
    last = max(at for at, message in enumerate(messages) if message.role == "assistant")
    reason = (data.get("incomplete_details") or {}).get("reason") or data.get("status")
    messages[last] = attrs.evolve(messages[last], meta=reply_meta(data, reason))
    return messages


def _read_item(item: Json) -> ChatMessage:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        return _read_message(item)
    if kind == "item_reference" and "id" not in item:
        raise KeyError("type")
    if kind == "local_shell_call_output":
        item = item | {"call_id": item.get("call_id") or item["id"]}
    # A search that the provider ran, or an output that names no call, is only handed back.
    is_callers = item.get("execution") != "server"
    if kind in CALLS.values() and is_callers and item.get("call_id") is not None:
        return new_message("tool", _read_result(item))
    if kind in CALLS and is_callers and (kind != "tool_search_call" or item.get("call_id")):
        part: Part = _read_call(item)
    elif kind == "reasoning":
        texts = [summary["text"] for summary in item.get("summary") or ()]
        kept = others(item, "type", "summary") | {"summary_lengths": list(map(len, texts))}
        part = ReasoningPart("\n\n".join(texts), extra={NAME: kept})
    elif kind == "image_generation_call" and item.get("result"):
        part = _read_generated_image(item)
    else:
        part = _parts.opaque(NAME, {k: v for k, v in item.items() if k != "created_by"})
    return new_message("assistant", [part])


def _read_generated_image(item: Json) -> ImagePart:
    kind = item.get("output_format") or "png"
    url = _parts.data_url("image/svg+xml" if kind == "svg" else f"image/{kind}", item["result"])
    image = _parts.image_part(url, leftovers(NAME, item, "result", "revised_prompt"))
    return attrs.evolve(image, alt_text=item.get("revised_prompt"))


def _read_message(item: Json) -> ChatMessage:
    role = item["role"]
    if role not in ("user", "assistant", "system", "developer") or item.get("tool_calls"):
        raise ValueError("a tool message, or one with tool_calls, is for from_openai")
    blocks = blocks_of(item["content"], "input_text")
    if role == "developer":
        return new_message("system", map(_read_block, blocks), {NAME: {"role": role}})
    if role != "assistant":
        return new_message(role, map(_read_block, blocks))
    if item.get("id") and blocks and all(block.get("text") == "" for block in blocks):
        # It says nothing, but the reasoning before it is refused without it.
        kept = others(item) | {"type": "message", "content": list(map(others, blocks))}
        return new_message(role, [_parts.opaque(NAME, kept)])
    return new_message(role, [_read_output(item, b, n > 0) for n, b in enumerate(blocks)])


def _read_output(item: Json, block: Json, continues: bool) -> Part:
    text = block["refusal"] if block["type"] == "refusal" else block["text"]
    annotations = block.get("annotations") or None
    if not item.get("id"):
        extra = leftovers(NAME, {"phase": item.get("phase")})
        return TextPart(text, annotations=annotations, extra=extra)
    kept = others(block, "text", "refusal", "annotations") | {"item": others(item, "content")}
    if block["type"] != "refusal":
        del kept["type"]
    extra = {NAME: kept | ({"continues": True} if continues else {})}
    return TextPart(text, annotations=annotations, extra=extra)


def _read_block(block: Json) -> Part:
    kind = block["type"]
    if kind in ("input_text", "output_text", "text"):
        return TextPart(block["text"], extra=leftovers(NAME, block, "type", "text"))
    if kind in ("input_image", SCREENSHOT):
        extra = leftovers(NAME, block, "type", "image_url")
        return _parts.image_part(block.get("image_url"), extra)
    if kind == "input_audio":
        return _parts.file_part(block.get("audio_url"), None, leftovers(NAME, block, "audio_url"))
    if kind != "input_file":
        return _parts.opaque(NAME, block)
    data, name = block.get("file_data"), block.get("filename")
    url = _parts.file_url(data, name) if data else block.get("file_url")
    return _parts.file_part(url, name, leftovers(NAME, block, "file_data", "file_url", "filename"))


def _read_call(item: Json) -> ToolCallPart:
    kind, call_id = item["type"], item["call_id"]
    if kind in BUILT_IN_CALLS:
        keys = ("action", "actions", "operation", "arguments")
        args = {key: item[key] for key in keys if item.get(key)}
        extra = leftovers(NAME, item, "call_id", *args)
        return ToolCallPart(id=call_id, name=kind, args=args, extra=extra)
    extra = leftovers(NAME, item, "call_id", "name", "arguments", "input")
    if kind == "function_call":
        return _parts.call_part(call_id, item["name"], item.get("arguments"), extra)
    args = {"input": item.get("input") or ""}
    return ToolCallPart(id=call_id, name=item["name"], args=args, extra=extra)


def _read_result(item: Json) -> list[Part]:
    key = "tools" if item["type"] == "tool_search_output" else "output"
    output, rest = item.get(key), list[Part]()
    if isinstance(output, list) and item["type"] in TEXT_CALLS.values():
        output, rest = _parts.split_output([_read_block(block) for block in output])
    elif isinstance(output, dict) and output.get("type") == SCREENSHOT:
        rest, output = [_read_block(output)], None
    result = ToolResultPart(
        call_id=item["call_id"],
        output=output,
        is_error=item.get("status") == "failed",
        extra=leftovers(NAME, item, "call_id", key),
    )
    return [result, *rest]
