"""The messages of a Chat Completions request."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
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
from .. import _parts
from .._parts import Media, others, own
from .._reading import Json, blocks_of, chat_messages
from .._shaping import shape
from . import NAME

_MAX_CALL_ID = 40
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
# An audio's id expires, and its transcript is among the parts. Hosts add the rest to their replies.
_REPLY_ONLY = ("audio", "channel", "executed_tools", "function_call", "token_id")


def to_openai(messages: Iterable[ChatMessage], *, model: str | None = None) -> list[Any]:
    """Return the `messages` of a Chat Completions request, shaped as by `for_model`.

    Hosts add fields of their own to a reply, such as `reasoning_content`, which they need back and
    other hosts may refuse. Given the request's `model`, those are left out of the replies of other
    families of models: those whose `meta["model"]` begins with another word.

    Images and files that a tool returned follow the results as a user's message, since this API
    takes them from no other role. An attachment that it cannot take is named in a line of text.
    """
    if model is not None:
        if not isinstance(model, str):
            raise ValueError(f"model must be a model's name, not {type(model).__name__}")
        messages = [_for_family(one, _family(model)) for one in chat_messages(messages)]
    history = shape(messages, id_fits=lambda c: NAME in c.extra or len(c.id) <= _MAX_CALL_ID)
    converted: list[Json] = []
    for are_results, run in itertools.groupby(history, lambda message: message.role == "tool"):
        write = _write_results if are_results else _write_said
        converted += write(run)
    return converted


def _family(model: str) -> str:
    """Return a name's first word. A reply names a dated version where the request had an alias."""
    return re.split("[^a-z]", model.lower(), maxsplit=1)[0]


def _for_family(message: ChatMessage, family: str) -> ChatMessage:
    """Return the message without its host's additions, if a model of another family wrote it."""
    writer = message.meta.get("model")
    if not isinstance(writer, str) or _family(writer) == family:
        return message
    parts = [attrs.evolve(part, extra=_without_additions(part.extra)) for part in message.content]
    parts = [attrs.evolve(p, annotations=None) if isinstance(p, TextPart) else p for p in parts]
    return attrs.evolve(message, content=parts, meta=_without_additions(message.meta))


def _without_additions(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if key != NAME}


def _write_said(messages: Iterable[ChatMessage]) -> Iterator[Json]:
    return filter(None, map(_write, messages))


def _write(message: ChatMessage) -> Json | None:
    kept = message.meta.get(NAME)
    data = others(jsonable(kept, NAME), *_REPLY_ONLY) if isinstance(kept, dict) else {}
    if message.role != "system" or data.get("role") != "developer":
        data["role"] = message.role
    said: list[Part] = []
    for part in message.content:
        key = own(NAME, part).get("key")
        if isinstance(part, ToolCallPart):
            data.setdefault("tool_calls", []).append(_write_call(part))
        elif isinstance(part, ReasoningPart) and key:
            data[key] = part.text
        elif isinstance(part, ImagePart) and key:
            data.setdefault(key, []).append(others(_write_block(part, "user") or {}, "key"))
        else:
            said.append(part)
    if files := _parsed_files(said):
        data["annotations"] = files
    blocks = [block for part in said if (block := _write_block(part, message.role))]
    is_silent = all(block["type"] == "thinking" for block in blocks)
    if is_silent and not data.keys() & {"tool_calls", "images"}:
        return None
    content = (
        _reply_content(said, blocks) if message.role == "assistant" else _parts.compact(blocks)
    )
    return {"role": data["role"], "content": content or None} | data


def _parsed_files(parts: list[Part]) -> list[Json]:
    """OpenRouter takes these annotations back, so as not to parse each file again."""
    notes = [note for p in parts if isinstance(p, TextPart) for note in p.annotations or ()]
    return [jsonable(note, "annotations") for note in notes if note.get("type") == "file"]


def _reply_content(parts: list[Part], blocks: list[Json]) -> Any:
    """Many hosts take only a string from the assistant, and a refusal must stand alone."""
    is_lone_refusal = [block["type"] for block in blocks] == ["refusal"]
    is_plain = all(block.keys() <= {"type", "text", "refusal"} for block in blocks)
    return "\n".join(_parts.passages(parts)) if is_plain and not is_lone_refusal else blocks


def _write_results(messages: Iterable[ChatMessage]) -> Iterator[Json]:
    attachments: list[Json] = []
    for message in messages:
        result, *rest = message.content
        assert isinstance(result, ToolResultPart)
        blocks = [block for part in rest if (block := _write_block(part, "user"))]
        texts = blocks_of(result.output_text) + [b for b in blocks if b["type"] == "text"]
        content = _parts.compact(texts) or (_parts.FAILED if result.is_error else "")
        yield {"role": "tool", "tool_call_id": result.call_id, "content": content}
        if media := [block for block in blocks if block["type"] != "text"]:
            attachments += [*blocks_of(f"Attached by tool call {result.call_id}:"), *media]
    if attachments:
        # A tool message takes only text, and nothing may come between two of them.
        yield {"role": "user", "content": attachments}


def _write_block(part: Part, role: str) -> Json | None:
    kept = own(NAME, part)
    if isinstance(part, TextPart):
        if kept.pop("type", None) == "refusal" and role == "assistant":
            return {"type": "refusal", "refusal": part.text}
        return {"type": "text", "text": part.text} | kept
    if isinstance(part, ReasoningPart) and kept.get("type") == "thinking":
        if "lengths" not in kept:
            return kept | {"thinking": part.text}
        texts = _parts.paragraphs(part.text, kept.pop("lengths"))
        return kept | {"thinking": [{"type": "text", "text": text} for text in texts]}
    if isinstance(part, UnknownPart) and kept:
        return kept
    if (
        isinstance(part, ImagePart | FilePart)
        and role == "user"
        and (block := _write_media(part, kept))
    ):
        return block
    text = _parts.as_text(part)
    return {"type": "text", "text": text} if text else None


def _write_media(part: ImagePart | FilePart, kept: Json) -> Json | None:
    media, kind, inner = Media(part), kept.pop("type", None), kept.pop("inner", {})
    if kind == "document_url":
        return {"type": kind, kind: part.uri} | kept
    if kind == "video_url":
        return {"type": kind, kind: {"url": part.uri} | inner} | kept
    if kind == "file":
        inner["file_data"] = part.uri
    elif media.is_image and media.url:
        return {"type": "image_url", "image_url": {"url": media.url} | inner} | kept
    elif media.base64 and media.mime in _AUDIO_FORMATS:
        audio = {"data": media.base64, "format": _AUDIO_FORMATS[media.mime]}
        return {"type": "input_audio", "input_audio": audio} | kept
    elif media.base64 and media.mime == "application/pdf":
        inner |= {"file_data": media.url, "filename": media.name or "document.pdf"}
    elif "file_id" not in inner:
        return None
    return {"type": "file", "file": inner | others({"filename": media.name})} | kept


def _write_call(call: ToolCallPart) -> Json:
    kept, name = own(NAME, call), _parts.tool_name(NAME, call)
    if kept.get("type") == "custom":
        return kept | {"id": call.id, "custom": {"name": name, "input": call.args.get("input", "")}}
    function = {"name": name, "arguments": _parts.arguments_of(call)}
    return kept | {"id": call.id, "type": "function", "function": function}
