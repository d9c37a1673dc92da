"""Pydantic AI's messages to and from chat messages."""

import copy
import dataclasses
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import messages as pai
from pydantic_ai.conversation_store import ConversationEntry

from ..._messages.message import ChatMessage
from ..._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from ...formats import from_responses, to_openai
from .._conversation import NOTHING_TO_SHOW, Codec, showable

# These end the ids of an entry's opening parts, where those are a message of their own.
RESULTS, SYSTEM = ".results", ".system"
# In the `meta` of a summary, or whatever else a history processor inserted:
# a digest of the history before it.
COVERS = "pydantic_ai_covers"

_LINKS: dict[str, Any] = {"image": pai.ImageUrl, "audio": pai.AudioUrl, "video": pai.VideoUrl}


class PydanticCodec(Codec[pai.ModelMessage]):
    name = "pydantic_ai"

    def to_json(self, item: pai.ModelMessage) -> Any:
        return json.loads(pai.ModelMessagesTypeAdapter.dump_json([item]))

    def from_json(self, value: Any) -> pai.ModelMessage:
        return pai.ModelMessagesTypeAdapter.validate_json(json.dumps(value))[0]

    def show(self, item: pai.ModelMessage) -> tuple[str, Sequence[Part]]:
        return self.show_dumped(item, self.to_json(item))

    def show_dumped(self, item: pai.ModelMessage, value: Any) -> tuple[str, Sequence[Part]]:
        pairs = zip(value[0]["parts"], item.parts, strict=True)
        parts = [one for part, original in pairs for one in _show(part, original)]
        if not parts:
            return NOTHING_TO_SHOW
        if isinstance(item, pai.ModelResponse):
            return "assistant", parts
        return "tool" if any(isinstance(part, ToolResultPart) for part in parts) else "user", parts

    def adopt(self, piece: ChatMessage, paired: Sequence[ChatMessage]) -> list[pai.ModelMessage]:
        message = _as_response(piece) if piece.role == "assistant" else _as_request(piece)
        return [message] if message.parts else []


CODEC = PydanticCodec()


def to_messages(
    entries: Sequence[ConversationEntry], parent: ChatMessage | None
) -> list[ChatMessage]:
    """Return one save's entries as messages. A history processor's summary shows nothing."""
    before = CODEC.decode(parent) if parent else None
    runs = [before.run_id if before else None, *(entry.message.run_id for entry in entries)]
    messages = []
    later: pai.ModelRequest | None = None
    for entry, earlier_run in reversed(list(zip(entries, runs, strict=False))):
        name, message = entry.id, entry.message
        is_inserted = later is not None and _was_put_before(message, later)
        if not is_inserted and isinstance(message, pai.ModelRequest):
            later = message if message.run_id else later
            if message.run_id != earlier_run and _has_results_and_prompt(message):
                prompt = dataclasses.replace(message, parts=message.parts[-1:])
                messages.append(CODEC.encode(prompt, id=name))
                name += RESULTS
                message = dataclasses.replace(message, parts=message.parts[:-1])
            if system_prompt := system_prompt_of(message, name):
                rest = dataclasses.replace(message, parts=message.parts[_system_parts(message) :])
                messages += [CODEC.encode(rest, id=name), system_prompt]
                continue
        meta = {COVERS: None} if is_inserted else None
        messages.append(CODEC.encode(message, id=name, meta=meta, is_shown=not is_inserted))
    return messages[::-1]


def system_prompt_of(request: pai.ModelMessage | None, name: str) -> ChatMessage | None:
    """Return a message for the system prompt, if it opens a request that has other parts too."""
    if not isinstance(request, pai.ModelRequest):
        return None
    if not 0 < (count := _system_parts(request)) < len(request.parts):
        return None
    alone = dataclasses.replace(
        request, parts=request.parts[:count], instructions=None, metadata=None
    )
    return CODEC.encode(alone, id=name + SYSTEM)


def _system_parts(request: pai.ModelRequest) -> int:
    """Return how many of its first parts are system prompts."""
    others = (n for n, part in enumerate(request.parts) if part.part_kind != "system-prompt")
    return next(others, len(request.parts))


def is_summary(message: ChatMessage) -> bool:
    """Whether a history processor made it. In 0.2 that shows only by its parts being withheld."""
    if COVERS in message.meta:
        return True
    item = None if message.content else CODEC.decode(message)
    return item is not None and bool(CODEC.show(item)[1])


def _has_results_and_prompt(request: pai.ModelRequest) -> bool:
    """Whether a user's prompt follows the request's tool results.

    A tool's `ToolReturn.content` is a prompt part too, but usually a list with attachments.
    """
    if not any(getattr(part, "tool_name", None) for part in request.parts):
        return False
    last = request.parts[-1]
    return isinstance(last, pai.UserPromptPart) and isinstance(last.content, str)


def _was_put_before(message: pai.ModelMessage, request: pai.ModelRequest) -> bool:
    """Whether a processor inserted the message, which then is newer than the request after it."""
    made, asked = _times(message), _times(request)
    return message.run_id != request.run_id and bool(made and asked) and min(made) > max(asked)


def _times(message: pai.ModelMessage) -> list[float]:
    stamped: Sequence[Any] = message.parts if isinstance(message, pai.ModelRequest) else [message]
    return [one.timestamp.timestamp() for one in stamped if getattr(one, "timestamp", None)]


def _show(part: dict[str, Any], original: Any) -> list[Part]:
    kind, content = part["part_kind"], part.get("content")
    items = content if isinstance(content, list) else [content]
    if kind == "text":
        return [TextPart(part["content"])]
    if kind == "speech" and part.get("transcript"):
        return [TextPart(part["transcript"])]
    if kind == "thinking":
        return [ReasoningPart(part["content"])]
    if kind == "tool-call":
        args = part["args"] if isinstance(part["args"], str) else json.dumps(part["args"] or {})
        item = {"call_id": part["tool_call_id"], "name": part["tool_name"], "arguments": args}
        call: Any = from_responses([{"type": "function_call", **item}])[0].content[0]
        return [ToolCallPart(id=call.id, name=call.name, args=call.args)]
    if kind in ("tool-return", "retry-prompt") and part.get("tool_name"):
        failed = kind == "retry-prompt" or part.get("outcome", "success") != "success"
        files = []
        if getattr(original, "files", None):
            is_file = list(map(pai.is_multi_modal_content, original.content_items()))
            files = [item for at, item in enumerate(items) if is_file[at]]
            content = [item for at, item in enumerate(items) if not is_file[at]] or None
        call_id, name, output = part["tool_call_id"], part["tool_name"], showable(content)
        result = ToolResultPart(call_id=call_id, name=name, output=output, is_error=failed)
        return [result, *filter(None, map(_show_content, files))]
    if kind in ("user-prompt", "file"):
        return list(filter(None, map(_show_content, items)))
    return []


def _show_content(item: Any) -> Part | None:
    if isinstance(item, str) or item["kind"] == "text-content":
        return TextPart(item if isinstance(item, str) else item["content"])
    mime = item.get("media_type")
    if item["kind"] == "binary":
        url = f"data:{mime};base64,{item['data'].replace('-', '+').replace('_', '/')}"
        is_image = mime.startswith("image/")
        return ImagePart(data_uri=url, mime=mime) if is_image else FilePart(uri=url, mime=mime)
    if "url" in item:
        return (ImagePart if item["kind"] == "image-url" else FilePart)(uri=item["url"], mime=mime)
    return FilePart(mime=mime) if item["kind"] == "uploaded-file" else None


def _as_response(piece: ChatMessage) -> pai.ModelResponse:
    said: list[Any] = [
        pai.ToolCallPart(part.name, part.args, part.id)
        if isinstance(part, ToolCallPart)
        else pai.TextPart(_as_text(part))
        for part in piece.content
        if isinstance(part, ToolCallPart | TextPart | ImagePart | FilePart)
    ]
    return pai.ModelResponse(copy.deepcopy(said), timestamp=time_of(piece))


def _as_request(piece: ChatMessage) -> pai.ModelRequest:
    time, parts = time_of(piece), list[Any]()
    if isinstance(result := piece.content[0], ToolResultPart):
        outcome: Any = "failed" if result.is_error else "success"
        name, text = result.name or "", result.output_text
        parts = [pai.ToolReturnPart(name, text, result.call_id, timestamp=time, outcome=outcome)]
    shown = [part for part in piece.content if isinstance(part, TextPart | ImagePart | FilePart)]
    if piece.role == "system":
        parts += [pai.SystemPromptPart(_as_text(part), timestamp=time) for part in shown]
    elif content := [_as_content(part) for part in shown]:
        is_text = len(content) == 1 and isinstance(content[0], str)
        parts.append(pai.UserPromptPart(content[0] if is_text else content, timestamp=time))
    return pai.ModelRequest(parts, timestamp=time)


def time_of(message: ChatMessage) -> datetime:
    """Return a message's time. Pydantic AI compares messages, so it must never vary."""
    try:
        time = datetime.fromisoformat(message.created_at or "")
    except ValueError:
        return datetime.fromtimestamp(0, UTC)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _as_content(part: TextPart | ImagePart | FilePart) -> Any:
    if isinstance(part, TextPart):
        return part.text
    url = (part.data_uri if isinstance(part, ImagePart) else None) or part.uri or ""
    if url.startswith("data:") and url.partition(",")[0].endswith(";base64"):
        return pai.BinaryContent.from_data_uri(url)
    family = "image" if isinstance(part, ImagePart) else (part.mime or "").partition("/")[0]
    if family and url.startswith(("http://", "https://")):
        return _LINKS.get(family, pai.DocumentUrl)(url, media_type=part.mime)
    return _as_text(part)


def _as_text(part: TextPart | ImagePart | FilePart) -> str:
    if isinstance(part, TextPart):
        return part.text
    # A system message takes only text, so this gives the words that stand for an attachment.
    return str(to_openai([ChatMessage.system(part)])[0]["content"])
