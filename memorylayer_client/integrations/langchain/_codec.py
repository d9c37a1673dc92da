"""LangChain's messages to and from ours. No I/O."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from langchain_core import messages as lc
from langgraph.checkpoint.serde.base import SerializerProtocol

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
from ...formats import for_model, to_openai
from .._conversation import Codec, showable


class LangChainCodec(Codec[lc.BaseMessage]):
    name = "langchain"

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde

    def to_json(self, item: lc.BaseMessage) -> dict[str, Any]:
        """Return `message_to_dict` of the message, where that loses nothing. A stored format.

        Otherwise a checkpointer's serialiser has the message, less any content that is JSON, which
        stays outside for the parts to share.
        """
        if type(item).__module__.startswith("langchain_core.") and _is_json(dict(item)):
            return lc.message_to_dict(item)
        outside = {"content": item.content} if _is_json(item.content) else {}
        kind, data = self._serde.dumps_typed(item.model_copy(update=dict.fromkeys(outside, "")))
        return {"serde": kind, "base64": base64.b64encode(data).decode(), "data": outside}

    def from_json(self, value: Any) -> lc.BaseMessage:
        if "serde" not in value:
            return lc.messages_from_dict([value])[0]
        message = self._serde.loads_typed((value["serde"], base64.b64decode(value["base64"])))
        if isinstance(message, lc.BaseMessage):
            return message.model_copy(update=value["data"])
        # The serialiser gives the fields of a class that it may not build.
        return self.from_json({"type": message["type"], "data": message | value["data"]})

    def show(self, item: lc.BaseMessage) -> tuple[str, Sequence[Part]]:
        parts = list(_parts(item))
        if isinstance(item, lc.ToolMessage):
            output = str(item.text) or (None if parts else showable(item.content))
            failed = item.status == "error"
            result = ToolResultPart(
                call_id=item.tool_call_id, name=item.name, output=output, is_error=failed
            )
            return "tool", [result, *(part for part in parts if not isinstance(part, TextPart))]
        if isinstance(item, lc.AIMessage):
            return "assistant", [*parts, *_calls(item)]
        if isinstance(item, lc.ChatMessage) and item.role in ("user", "assistant"):
            return item.role, parts
        is_a_persons = isinstance(item, lc.HumanMessage) and source_of(item) is None
        return "user" if is_a_persons else "system", parts

    def adopt(self, piece: ChatMessage, paired: Sequence[ChatMessage]) -> list[lc.BaseMessage]:
        return [message] if (message := _from_parts(piece)) else []


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def source_of(message: lc.BaseMessage) -> str | None:
    """Return the feature that wrote a message, such as the summariser, if it was not a person."""
    return message.additional_kwargs.get("lc_source")


def _parts(message: lc.BaseMessage) -> Iterator[Part]:
    blocks: list[Any] = message.content_blocks
    for block in blocks:
        kind, mime, url = block["type"], block.get("mime_type"), block.get("url")
        if embedded := isinstance(block.get("base64"), str):
            url = f"data:{mime or ''};base64,{block['base64']}"
        if kind in ("text", "text-plain") and block.get("text"):
            yield TextPart(block["text"])
        elif kind == "reasoning":
            yield ReasoningPart(block.get("reasoning") or "")
        elif kind == "image":
            yield ImagePart(mime=mime, data_uri=url) if embedded else ImagePart(mime=mime, uri=url)
        elif kind in ("file", "audio", "video", "text-plain"):
            name = block.get("filename") or block.get("extras", {}).get("filename")
            yield FilePart(mime=mime, uri=url, file_name=name)


def _calls(message: lc.AIMessage) -> Iterator[ToolCallPart]:
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
    for call in calls:
        args = call["args"] if isinstance(call["args"], dict) else {"input": call["args"]}
        yield ToolCallPart(id=call["id"] or "", name=call["name"] or "", args=showable(args))


def _from_parts(piece: ChatMessage) -> lc.BaseMessage | None:
    """Return another writer's message, once `for_model` has shaped it, unless it says nothing."""
    said = [part for part in piece.content if isinstance(part, TextPart | ImagePart | FilePart)]
    if isinstance(result := piece.content[0], ToolResultPart):
        return lc.ToolMessage(
            _content("user", [TextPart(result.output_text or ""), *said]),
            id=piece.id,
            tool_call_id=result.call_id,
            name=result.name,
            status="error" if result.is_error else "success",
        )
    content = _content(piece.role, said)
    if piece.role == "assistant":
        parts = [part for part in piece.content if isinstance(part, ToolCallPart)]
        calls = [{"id": call.id, "name": call.name, "args": call.args} for call in parts]
        return lc.AIMessage(content, id=piece.id, tool_calls=calls) if content or calls else None
    kind = lc.SystemMessage if piece.role == "system" else lc.HumanMessage
    return kind(content, id=piece.id) if content else None


def _content(role: str, parts: Sequence[Part]) -> Any:
    # Every LangChain model takes OpenAI's blocks.
    converted = to_openai([ChatMessage(id="", role=role, content=parts)])
    return converted[0]["content"] if converted else ""


def with_calls_closed(messages: Sequence[lc.BaseMessage]) -> list[Any]:
    """Return what a model accepts: each call followed by a result, and no result without a call."""
    outlines = {str(at): message for at, message in enumerate(messages)}
    shaped = for_model(
        [_outline(name, message) for name, message in outlines.items()],
        keep=lambda outline: outline.role == "assistant",
    )
    return [outlines[piece.id] if piece.id in outlines else _from_parts(piece) for piece in shaped]


def _outline(name: str, message: lc.BaseMessage) -> ChatMessage:
    if isinstance(message, lc.ToolMessage):
        return ChatMessage.tool(message.tool_call_id, "", id=name)
    if isinstance(message, lc.AIMessage) and (calls := list(_calls(message))):
        return ChatMessage.assistant(*(attrs.evolve(call, args={}) for call in calls), id=name)
    return ChatMessage.user("text", id=name)


def unanswered_calls(messages: Sequence[lc.BaseMessage]) -> list[str | None]:
    """Return the ids of the last reply's calls that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, lc.AIMessage):
            return [call["id"] for call in message.tool_calls if call["id"] not in answered]
        if isinstance(message, lc.ToolMessage):
            answered.add(message.tool_call_id)
    return []
