"""The `input` of a Responses request."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..._messages.message import ChatMessage
from ..._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from .. import _parts
from .._parts import Media, others, own
from .._reading import Json, blocks_of
from .._shaping import shape
from . import BUILT_IN_CALLS, CALLS, NAME, SCREENSHOT
from .rules import valid_items

_MAX_CALL_ID = 64


def to_responses(messages: Iterable[ChatMessage]) -> list[Any]:
    """Return the `input` of a Responses request, shaped as by `for_model`.

    Reasoning is sent only with the item that it led to. An item that lacks its other half is left
    out, such as an MCP approval request with no response. An item whose id has been sent before
    goes without it, or is left out if it needs one. An `async` call stays open.
    """
    history = shape(
        messages,
        id_fits=lambda call: len(call.id) <= _MAX_CALL_ID,
        can_wait=lambda part: own(NAME, part).get("async") is True,
    )
    kinds = _call_kinds(history)
    items: list[Json] = []
    follows_whole_reply = False
    for message in history:
        if message.role == "assistant":
            written = _write_output(message.content, kinds)
        elif message.role == "tool":
            written = [_write_result(message, kinds)]
        else:
            written = _write_input(message)
        # A reply that ended in reasoning led to nothing, whichever reply comes next.
        if follows_whole_reply or (written and written[0].get("type") == "reasoning"):
            while items and items[-1].get("type") == "reasoning":
                items.pop()
        items += written
        follows_whole_reply = "stop_reason" in message.meta
    return valid_items(items)


def _call_kinds(history: list[ChatMessage]) -> dict[str, str]:
    """Return each call's type.

    A built-in tool's call goes as a function's if its result does not fit its kind of output, or if
    its item's id, which it cannot do without, has been used.
    """
    kinds: dict[str, str] = {}
    holders: dict[str, str] = {}
    for message in history:
        for part in message.content:
            if isinstance(part, ToolCallPart):
                kept = own(NAME, part)
                kind = kinds[part.id] = kept.get("type", "function_call")
                is_repeat = "id" in kept and holders.setdefault(kept["id"], part.id) != part.id
                if kind in BUILT_IN_CALLS and is_repeat:
                    kinds[part.id] = "function_call"
            elif isinstance(part, ToolResultPart):
                kind = kinds[part.call_id]
                if kind in BUILT_IN_CALLS and not _built_in_output(kind, message):
                    kinds[part.call_id] = "function_call"
    return kinds


def _write_input(message: ChatMessage) -> list[Json]:
    is_developer = message.role == "system" and message.meta.get(NAME) == {"role": "developer"}
    content = _parts.compact(_write_blocks(message.content), "input_text")
    role = "developer" if is_developer else message.role
    return [{"role": role, "content": content}] if content else []


def _write_blocks(parts: Sequence[Part]) -> list[Json]:
    return [block for part in parts if (block := _write_block(part))]


def _write_block(part: Part) -> Json | None:
    kept = own(NAME, part)
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text} | kept
    if isinstance(part, UnknownPart) and kept:
        return kept
    if isinstance(part, ImagePart | FilePart) and (block := _write_media(Media(part), kept)):
        return block
    text = _parts.as_text(part)
    return {"type": "input_text", "text": text} if text else None


def _write_media(media: Media, kept: Json) -> Json | None:
    kind = kept.get("type")
    if kind == "image_generation_call":
        kept = {}  # Someone has attached the model's image to a message of their own.
    if kind == "input_audio":
        return kept | others({"audio_url": media.url})
    if kind != "input_file" and media.is_image and (media.url or "file_id" in kept):
        return others({"type": "input_image", "image_url": media.url, "detail": "auto"}) | kept
    is_document = media.mime == "application/pdf" or kind == "input_file"
    if not is_document or media.mime.startswith(("audio/", "video/")):
        return None
    if media.base64:
        source = {"file_data": media.url, "filename": media.name or "document.pdf"}
    elif media.link or "file_id" in kept:
        source = others({"file_url": media.link})
    else:
        return None
    return {"type": "input_file"} | source | kept


def _write_output(parts: Sequence[Part], kinds: dict[str, str]) -> list[Json]:
    items: list[Json] = []
    # Reasoning and opaque parts go back only to the format that they came from.
    given = [p for p in parts if own(NAME, p) or not isinstance(p, ReasoningPart | UnknownPart)]
    for labels, run in itertools.groupby(given, _labels_of_bare_text):
        if labels is not None:
            texts = _parts.passages(run)
            items += [{"role": "assistant", "content": text} | labels for text in texts]
            continue
        for part in run:
            kept = own(NAME, part)
            if not isinstance(part, TextPart):
                items.append(_write_item(part, kept, kinds))
                continue
            item = kept.pop("item")
            if not (kept.pop("continues", False) and items and items[-1].get("id") == item["id"]):
                items.append({"type": "message", "status": "completed", **item, "content": []})
            items[-1]["content"].append(_write_output_text(part, kept))
    return items


def _labels_of_bare_text(part: Part) -> Json | None:
    """Return the other keys of the id-less message that says it, or None if it has an item."""
    kept = own(NAME, part)
    if isinstance(part, TextPart):
        return None if "item" in kept else others({"phase": kept.get("phase")})
    is_generated = kept.get("type") == "image_generation_call"
    return {} if isinstance(part, ImagePart | FilePart) and not is_generated else None


def _write_item(part: Part, kept: Json, kinds: dict[str, str]) -> Json:
    if isinstance(part, ToolCallPart):
        return _write_call(part, kinds[part.id])
    if isinstance(part, ReasoningPart):
        texts = _parts.paragraphs(part.text, kept.pop("summary_lengths", ()))
        summary = [{"type": "summary_text", "text": text} for text in texts]
        return kept | {"type": "reasoning", "summary": summary}
    if isinstance(part, ImagePart):
        # Requests have been refused for `action`, though the SDK's type has it.
        return others(kept | {"revised_prompt": part.alt_text}, "action") | {
            "result": Media(part).base64
        }
    return kept


def _write_output_text(part: TextPart, kept: Json) -> Json:
    if kept.get("type") == "refusal":
        return kept | {"refusal": part.text}
    annotations = list(part.annotations or ())
    return {"type": "output_text", "text": part.text, "annotations": annotations} | kept


def _write_call(call: ToolCallPart, kind: str) -> Json:
    kept = own(NAME, call)
    item = (kept if kept.get("type") == kind else {}) | {"type": kind, "call_id": call.id}
    if kind in BUILT_IN_CALLS:
        return call.args | item
    item["name"] = _parts.tool_name(NAME, call)
    if kind == "custom_tool_call":
        return item | {"input": call.args.get("input", "")}
    return item | {"arguments": _parts.arguments_of(call)}


def _write_result(message: ChatMessage, kinds: dict[str, str]) -> Json:
    result, *rest = message.content
    assert isinstance(result, ToolResultPart)
    kind, kept = kinds[result.call_id], own(NAME, result)
    item = {"type": CALLS[kind], "call_id": result.call_id}
    if kind in BUILT_IN_CALLS:
        return _built_in_output(kind, message) | item
    blocks = blocks_of(result.output_text, "input_text") + _write_blocks(rest)
    output = _parts.compact(blocks, "input_text") or (_parts.FAILED if result.is_error else "")
    return (kept if kept.get("type") == CALLS[kind] else {}) | item | {"output": output}


def _built_in_output(kind: str, message: ChatMessage) -> Json:
    """Return a result in the shape of that tool's output, or nothing if it does not fit."""
    result, *rest = message.content
    assert isinstance(result, ToolResultPart)
    kept, text, failed = own(NAME, result), result.output_text or "", result.is_error
    if kept.get("type") == CALLS[kind]:
        output = result.output
        if output is None and rest and isinstance(image := rest[0], ImagePart):
            output = others({"type": SCREENSHOT, "image_url": Media(image).url}) | own(NAME, image)
        return kept | others({"tools" if kind == "tool_search_call" else "output": output})
    if rest:
        return {}
    if kind == "local_shell_call":
        return {"id": result.call_id, "output": text}
    if kind == "apply_patch_call":
        return {"status": "failed" if failed else "completed", "output": text}
    if kind == "shell_call":
        streams = {"stdout": "", "stderr": "", "stderr" if failed else "stdout": text}
        return {"output": [streams | {"outcome": {"type": "exit", "exit_code": int(failed)}}]}
    return {"execution": "client", "tools": []} if kind == "tool_search_call" and failed else {}
