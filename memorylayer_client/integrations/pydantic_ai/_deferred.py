"""The calls that a record waits on, stored without their arguments. A stored format.

A commit's `args_in` names, for each call in turn, the message that has them, or is null for one
that keeps its own. That message also has the validated arguments, by call id, as a framework's JSON
under `pydantic_ai_validated`. So both go when it is redacted or removed.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from pydantic_ai import DeferredToolRequests
from pydantic_ai import messages as pai
from pydantic_ai.conversation_store import ConversationRecord

from ..._messages.message import ChatMessage
from ..._messages.parts import Part, ToolCallPart
from .._conversation import Codec
from ._codec import CODEC

_Validated = tuple[ChatMessage, dict[str, Any]]


class _ValidatedCodec(Codec[_Validated]):
    name = "pydantic_ai_validated"

    def show(self, item: _Validated) -> tuple[str, Sequence[Part]]:
        return item[0].role, item[0].content

    def to_json(self, item: _Validated) -> Any:
        return item[1]


_VALIDATED = _ValidatedCodec()


def deferred_calls(
    record: ConversationRecord,
) -> list[tuple[DeferredToolRequests, pai.ToolCallPart]]:
    """Return the calls that the record's head and its other branches wait on."""
    requests = [record.deferred_tool_requests, *record.branch_deferred_tool_requests.values()]
    return [(one, call) for one in requests if one for call in (*one.calls, *one.approvals)]


def with_validated_args(message: ChatMessage, record: ConversationRecord) -> ChatMessage:
    """Return a new entry's message, with the validated arguments of its deferred calls."""
    validated = {
        call.tool_call_id: requests.validated_args[call.tool_call_id]
        for requests, call in deferred_calls(record)[::-1]  # The head's come last, and count.
        if call.tool_call_id in requests.validated_args and _has(message, call)
    }
    if not validated:
        return message
    return attrs.evolve(message, meta=message.meta | _VALIDATED.encode((message, validated)).meta)


def without_args(
    record: ConversationRecord, messages: Sequence[ChatMessage]
) -> tuple[ConversationRecord, list[str | None]]:
    """Return the record to store, and its `args_in`."""
    record, args_in = copy.deepcopy(record), list[str | None]()
    for requests, call in deferred_calls(record):
        message = next((one for one in reversed(messages) if _has(one, call)), None)
        args_in.append(message.id if message else None)
        if message:
            call.args = None
            if _VALIDATED.name in message.meta:
                requests.validated_args.pop(call.tool_call_id, None)
    return record, args_in


def restore_args(
    record: ConversationRecord, args_in: Sequence[str | None], messages: Mapping[str, ChatMessage]
) -> None:
    """Give the record's calls the arguments that their messages have now."""
    for (requests, call), name in zip(deferred_calls(record), args_in, strict=False):
        if message := messages.get(name or ""):
            call_id = call.tool_call_id
            call.args = _args_in(message, call_id)
            if call_id in (validated := _VALIDATED.json_in(message) or {}):
                requests.validated_args[call_id] = validated[call_id]


def _has(message: ChatMessage, call: pai.ToolCallPart) -> bool:
    """Whether the message has this call, as it is or edited."""
    call_id = call.tool_call_id
    if not any(isinstance(part, ToolCallPart) and part.id == call_id for part in message.content):
        return False
    return CODEC.json_in(message) is None or _args_in(message, call_id) == call.args


def _args_in(message: ChatMessage, call_id: str) -> Any:
    parts = (part for stored in CODEC.read([message]) for part in stored.item.parts)
    calls = (part for part in parts if isinstance(part, pai.ToolCallPart))
    return next((call.args for call in calls if call.tool_call_id == call_id), None)
