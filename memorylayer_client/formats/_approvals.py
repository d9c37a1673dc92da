"""Finds the tool calls that did not run because nobody approved them."""

from collections.abc import Hashable, Sequence

from .._messages.message import ChatMessage
from .._messages.parts import ApprovalRequestPart, ControlPart, ToolCallPart

_DENIED = "The user denied this tool call."
_EXPIRED = "The tool call did not run, because nobody approved it in time."

CallKey = tuple[int, str]
"""The number of a call's message, and the call's id."""


def denial(reason: str | None) -> str:
    """Return what a model is told of a denied call."""
    return f"{_DENIED} Reason: {reason}" if reason and reason != _DENIED else _DENIED


def refusals(messages: Sequence[ChatMessage]) -> dict[CallKey, str]:
    """Return what a model is told of each call whose approval was denied or has expired."""
    calls: dict[Hashable, CallKey | None] = {}
    requests: dict[str | None, CallKey] = {}
    refused: dict[CallKey, str | None] = {}
    for number, message in enumerate(messages):
        calls |= _by_name(number, message)
        for part in message.content:
            if isinstance(part, ApprovalRequestPart) and (call := _asked_about(part, calls)):
                requests[part.id] = call
                words = {"denied": denial(part.reason), "expired": _EXPIRED}
                refused[call] = words.get(part.status)
            elif isinstance(part, ControlPart) and (call := requests.get(part.request_id)):
                refused[call] = {"deny": _DENIED, "approve": None}.get(part.kind, refused[call])
    return {call: text for call, text in refused.items() if text}


def _by_name(number: int, message: ChatMessage) -> dict[Hashable, CallKey | None]:
    """Return the calls under each name that a request may use, or None where two share it."""
    calls: dict[Hashable, CallKey | None] = {}
    for part in message.content:
        if isinstance(part, ToolCallPart):
            for name in (part.id, (part.name, repr(part.args)), (part.name, repr(None))):
                calls[name] = None if name in calls else (number, part.id)
    return calls


def _asked_about(
    request: ApprovalRequestPart, calls: dict[Hashable, CallKey | None]
) -> CallKey | None:
    # The spec has no field for the call's id. The UI format adds one.
    if isinstance(call_id := request.extra.get("call_id"), str):
        return calls.get(call_id)
    return calls.get(request.id) or calls.get((request.tool, repr(request.args)))
