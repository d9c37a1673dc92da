"""Finds the tool call that a result, a request for approval or a decision belongs to.

Models and browsers are both given what this finds, so they agree on what became of each call.
"""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from .._messages.parts import ApprovalRequestPart, ControlPart, ToolCallPart

T = TypeVar("T")

INTERRUPTED = "The tool call was interrupted and gave no result. It may or may not have run."
_DENIED = "The user denied this tool call."

DECISIONS = {"approve": "approved", "deny": "denied"}
"""The kinds of `ControlPart` that answer a request for approval, and the status each gives."""


def denial(reason: str | None) -> str:
    """Return what a model is told of a denied call."""
    return f"{_DENIED} Reason: {reason}" if reason and reason != _DENIED else _DENIED


def reason_in(decision: ControlPart) -> str | None:
    reason = decision.payload.get("reason") if isinstance(decision.payload, dict) else None
    return reason if isinstance(reason, str) else None


class Pairing(Generic[T]):
    """It is told of a thread's parts in order. `T` is the caller's own record of a call."""

    def __init__(self) -> None:
        self._by_id: dict[str, T] = {}
        # These two also hold the number of the message that made the calls.
        self._by_tool: dict[Hashable, tuple[int, T | None]] = {}
        self._unanswered: dict[str, tuple[int, deque[T]]] = {}
        self._undecided: dict[str | None, T] = {}

    def add_call(self, part: ToolCallPart, message_number: int, call: T) -> None:
        self._by_id[part.id] = call
        for name in ((part.name, repr(part.args)), (part.name, repr(None))):
            is_ambiguous = name in self._by_tool and self._by_tool[name][0] == message_number
            self._by_tool[name] = message_number, None if is_ambiguous else call
        if part.id not in self._unanswered or self._unanswered[part.id][0] != message_number:
            self._unanswered[part.id] = message_number, deque()
        self._unanswered[part.id][1].append(call)

    def call_answered_by(self, call_id: str, *, is_interim: bool = False) -> T | None:
        """A result answers the latest message that used its id, whose calls go in order."""
        _, calls = self._unanswered.get(call_id, (0, None))
        if not calls:
            return None
        return calls[0] if is_interim else calls.popleft()

    def call_asked_about(self, request: ApprovalRequestPart) -> T | None:
        """The spec has no field for the call's id, so a request may name only the tool."""
        if isinstance(call_id := request.extra.get("call_id"), str):
            return self._by_id.get(call_id)
        _, of_that_tool = self._by_tool.get((request.tool, repr(request.args)), (0, None))
        return self._by_id.get(request.id, of_that_tool)

    def add_request(self, request: ApprovalRequestPart, call: T) -> None:
        if request.status == "pending":
            self._undecided[request.id] = call

    def call_decided_by(self, part: ControlPart) -> T | None:
        """Only the first decision on a request counts."""
        return self._undecided.pop(part.request_id, None) if part.kind in DECISIONS else None
