"""The `system` and `messages` of a Messages request."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from ..._core.jsonable import jsonable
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
from ..._messages.unfinished import STATUS_KEY
from ..._transcript.rows.roles import SUMMARY_KEY
from .. import _parts
from .._parts import Media, others, own
from .._reading import Json, blocks_of, chat_messages
from .._shaping import shape
from . import NAME, OPTIONS
from .rules import GO_ON, limit_cache_marks, valid_turns

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


def to_anthropic(
    messages: Iterable[ChatMessage], *, system_in_place: bool = False
) -> dict[str, Any]:
    """Return the `system` and `messages` of a Messages request, shaped as by `for_model`.

    System messages go into `system`, and a summary becomes a user's turn. Newer models also take a
    system message among the `messages`, which keeps the cached start of the request the same.
    `system_in_place` leaves later ones there. One that has `clear_at` or `output_config` always
    stays there, since those mean nothing in `system`.

    A one-line user's turn is added where the API needs one: before an assistant that would speak
    first, and after a last reply that was cut short. A complete reply at the end is sent as it is,
    which asks the model to continue it. Of cache marks, those of `system` and the newest are sent,
    four in all. A signed `compaction` block is sent in place of every turn before it.
    """
    history = shape(
        map(_without_declined, chat_messages(messages)),
        id_fits=lambda call: bool(_CALL_ID.fullmatch(call.id)),
        can_wait=_parts.is_interim,
    )
    system: list[Json] = []
    written: list[Json] = []
    is_opening = True
    for message in history:
        turn = _write(message)
        is_opening = is_opening and message.role == "system"
        if (is_opening or not system_in_place) and _is_prompt(turn):
            system += turn["content"]
        else:
            written.append(turn)
    if _ends_in_a_reply_that_was_cut_short(history):
        written.append({"role": "user", "content": blocks_of(GO_ON)})
    turns = valid_turns(written)
    limit_cache_marks(system, turns)
    turns = [others(turn | {"content": _parts.compact(turn["content"]) or None}) for turn in turns]
    return {"system": _parts.compact(system), "messages": turns}


def _ends_in_a_reply_that_was_cut_short(history: list[ChatMessage]) -> bool:
    """Newer models refuse to continue the assistant's text, so they must be asked to go on."""
    last = next((message for message in reversed(history) if message.role != "system"), None)
    return last is not None and last.role == "assistant" and STATUS_KEY in last.meta


def _is_prompt(turn: Json) -> bool:
    """Whether `system` can hold it, which takes text alone."""
    is_text = all(block["type"] == "text" for block in turn["content"])
    return turn["role"] == "system" and is_text and turn.keys() == {"role", "content"}


def _without_declined(message: ChatMessage) -> ChatMessage:
    """Of a model that declined and was replaced in mid-reply, thinking and calls are refused."""
    kinds = [own(NAME, p).get("type") if p.type == NAME else p.type for p in message.content]
    if "fallback" not in kinds:
        return message
    last = max(at for at, kind in enumerate(kinds) if kind == "fallback")
    declined = ("reasoning", "tool_call", "connector_text")
    parts = [p for at, p in enumerate(message.content) if at > last or kinds[at] not in declined]
    return attrs.evolve(message, content=parts)


def _write(message: ChatMessage) -> Json:
    if message.role == "tool":
        return {"role": "user", "content": [_write_result(message)]}
    is_summary = message.role == "system" and SUMMARY_KEY in message.meta
    turn: Json = {"role": "user" if is_summary else message.role, "content": []}
    for block in _write_blocks(message.content, turn["role"]):
        if block["type"] != OPTIONS:
            turn["content"].append(block)
        elif turn["role"] == "system":
            turn |= others(block, "type")
    return turn


def _write_result(message: ChatMessage) -> Json:
    result, *rest = message.content
    assert isinstance(result, ToolResultPart)
    text = result.output_text or ""
    content = _parts.compact(
        (blocks_of(text) if text.strip() else []) + _write_blocks(rest, "user")
    )
    block = {"type": "tool_result", "tool_use_id": result.call_id} | own(NAME, result)
    if not result.is_error:
        return block | {"content": content}
    # The API refuses an error that has no content, and `is_error` beside `status`.
    flag = {"status": "failed"} if "status" in block else {"is_error": True}
    return block | {"content": content or _parts.FAILED} | flag


def _write_blocks(parts: Sequence[Part], role: str) -> list[Json]:
    return [block for part in parts if (block := _write_block(part, role))]


def _write_block(part: Part, role: str) -> Json | None:
    kept = own(NAME, part)
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text} | kept
    if isinstance(part, ImagePart | FilePart):
        media = Media(part)
        block = _write_media(media, kept) if role == "user" else None
        return block or {"type": "text", "text": media.as_text()}
    if isinstance(part, ToolCallPart):
        name, args = _parts.tool_name(NAME, part), jsonable(part.args, "args")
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
