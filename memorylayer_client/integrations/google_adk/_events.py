"""ADK's events to and from chat messages."""

import base64
import copy
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import attrs
from google.adk.events import Event
from google.adk.sessions import State
from google.genai import types

from ..._messages.message import ChatMessage, MessageAddress
from ..._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from .._conversation import NOTHING_TO_SHOW, Codec, showable

# In `meta`: what an event keeps if its message is edited. A stored format.
HEADER = "google_adk_header"
_HEADER_FIELDS = {"author", "invocation_id", "timestamp", "branch", "isolation_scope"}
# Its arguments and its result hold secrets.
_CREDENTIAL_REQUEST = "adk_request_credential"


class EventCodec(Codec[Event]):
    name = "google_adk"

    def to_message(self, event: Event) -> ChatMessage:
        """Return the message that has the event's id and author, and no `temp:` state."""
        delta = without_temp_keys(event.actions.state_delta)
        actions = event.actions.model_copy(update={"state_delta": delta})
        header = event.model_dump(include=_HEADER_FIELDS, exclude_none=True)
        stored = event.model_copy(update={"actions": actions})
        message = self.encode(stored, id=event.id, meta={HEADER: header})
        if event.author == "user":
            return message
        return attrs.evolve(message, addr=MessageAddress(agent_id=event.author))

    def to_json(self, item: Event) -> Any:
        return json.loads(item.model_dump_json(exclude_none=True))

    def from_json(self, value: Any) -> Event:
        # Only from JSON text does Pydantic read base64 as bytes.
        return Event.model_validate_json(json.dumps(value))

    def show(self, item: Event) -> tuple[str, Sequence[Part]]:
        said = (item.content and item.content.parts) or ()
        parts = [shown for part in said if (shown := _show(part))]
        if any(isinstance(part, ToolResultPart) for part in parts):
            return "tool", parts
        if parts:
            return "user" if item.author == "user" else "assistant", parts
        spoken = {"user": item.input_transcription, "assistant": item.output_transcription}
        for role, transcription in spoken.items():
            if transcription and transcription.text:
                return role, [TextPart(transcription.text)]
        return NOTHING_TO_SHOW

    def adopt(self, piece: ChatMessage, paired: Sequence[ChatMessage]) -> Sequence[Event]:
        parts = [adopted for part in piece.content if (adopted := _adopt(part))]
        is_input = piece.role in ("user", "tool")
        fields = piece.meta.get(HEADER) or {
            "author": "user" if is_input else piece.addr.agent_id or piece.role,
            "invocation_id": piece.id,
            "timestamp": _time_of(piece),
        }
        content = types.Content(role="user" if is_input else "model", parts=parts)
        return [Event(id=piece.id, content=content, **fields)] if parts else []


def without_temp_keys(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state without its `temp:` keys, which are never stored."""
    return {key: state[key] for key in state if not key.startswith(State.TEMP_PREFIX)}


def _show(part: types.Part) -> Part | None:
    # ADK pairs a call that has no id with its result by name.
    if (call := part.function_call) and call.name != _CREDENTIAL_REQUEST:
        name, args = call.name or "", showable(_as_json(call, "args") or {})
        args = args if isinstance(args, dict) else {"json": args}
        return ToolCallPart(id=call.id or name, name=name, args=args)
    if (result := part.function_response) and result.name != _CREDENTIAL_REQUEST:
        return ToolResultPart(
            call_id=result.id or result.name or "",
            name=result.name,
            output=showable(_as_json(result, "response")),
            is_error=bool((result.response or {}).get("error")),
        )
    if (blob := part.inline_data) and blob.data:
        uri = f"data:{blob.mime_type or ''};base64,{base64.b64encode(blob.data).decode()}"
        if (blob.mime_type or "").startswith("image/"):
            return ImagePart(data_uri=uri, mime=blob.mime_type)
        return FilePart(uri=uri, mime=blob.mime_type, file_name=blob.display_name)
    if file := part.file_data:
        if (file.mime_type or "").startswith("image/"):
            return ImagePart(uri=file.file_uri, mime=file.mime_type)
        return FilePart(uri=file.file_uri, mime=file.mime_type, file_name=file.display_name)
    if part.executable_code and part.executable_code.code:
        return TextPart(f"```\n{part.executable_code.code}\n```")
    if part.code_execution_result and part.code_execution_result.output:
        return TextPart(f"```\n{part.code_execution_result.output}\n```")
    if part.text:
        return ReasoningPart(part.text) if part.thought else TextPart(part.text)
    return None


def _as_json(model: types.FunctionCall | types.FunctionResponse, field: str) -> Any:
    return json.loads(model.model_dump_json(include={field}, exclude_none=True)).get(field)


def _adopt(part: Part) -> types.Part | None:
    match part:
        case TextPart():
            return types.Part(text=part.text)
        case ToolCallPart():
            call = types.FunctionCall(id=part.id, name=part.name, args=copy.deepcopy(part.args))
            return types.Part(function_call=call)
        case ToolResultPart():
            output = copy.deepcopy(part.output_text if part.output is None else part.output)
            if not isinstance(output, dict):
                output = {"error" if part.is_error else "result": output}
            result = types.FunctionResponse(id=part.call_id, name=part.name, response=output)
            return types.Part(function_response=result)
        case ImagePart():
            return _attachment(part.data_uri or part.uri, part.mime)
        case FilePart():
            return _attachment(part.uri, part.mime)
    return None


def _attachment(uri: str | None, mime: str | None) -> types.Part | None:
    if not uri:
        return None
    head, is_inline, data = uri.partition(";base64,")
    if not (is_inline and head.startswith("data:")):
        return types.Part(file_data=types.FileData(file_uri=uri, mime_type=mime))
    try:
        content = base64.b64decode(data)
    except ValueError:
        return None
    return types.Part.from_bytes(data=content, mime_type=mime or head.removeprefix("data:"))


def _time_of(message: ChatMessage) -> float:
    try:
        return datetime.fromisoformat(message.created_at or "").timestamp()
    except ValueError:
        return 0.0  # It is the writer's own text, and may be missing.


CODEC = EventCodec()
