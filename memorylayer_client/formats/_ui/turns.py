"""Groups stored messages as `useChat` shows them: a reply is one message, whatever its steps."""

from collections import deque
from collections.abc import Iterable

import attrs

from ..._messages.message import ChatMessage
from ..._messages.unfinished import STATUS_KEY, is_abandoned
from ..._transcript.rows.roles import SUMMARY_KEY
from .._reading import Json
from .layout import METADATA_KEY
from .parts import NAME, STEP_START, write_part
from .tools import ToolUse

_DECISIONS = {"approve": "approved", "deny": "denied"}


def status_of(message: ChatMessage) -> str | None:
    """For a reply, "streaming" or how it was cut short. A draft whose writer died has failed."""
    status = message.meta.get(STATUS_KEY) if message.role == "assistant" else None
    return "failed" if is_abandoned(message) else status if isinstance(status, str) else None


@attrs.define(eq=False)
class Member:
    """A stored message, with the UI's parts for it or else the calls that it answers."""

    message: ChatMessage
    items: list[Json | ToolUse] = attrs.Factory(list)
    answered: list[ToolUse] = attrs.Factory(list)
    after: str | None = None
    has_added_steps: bool = False


@attrs.define(eq=False)
class Turn:
    role: str
    members: list[Member] = attrs.Factory(list)
    status: str | None = None
    last_item: Json | ToolUse | None = None
    step_has_ended: bool = True

    def goes_on_with(self, message: ChatMessage) -> bool:
        """An answer that is complete stays apart from the assistant's next message."""
        if (self.role, message.role) != ("assistant", "assistant") or self.status:
            return False
        if message.meta.get(METADATA_KEY) is not None or (last := self.last_item) is None:
            return False
        calls_first = bool(message.content) and message.content[0].type == "tool_call"
        is_open = isinstance(last, ToolUse) or last["type"] == "reasoning"
        return self.step_has_ended or is_open or calls_first


def turns_of(messages: Iterable[ChatMessage]) -> list[Turn]:
    grouping, is_followed = _Grouping(), False
    for message in filter(_is_conversation, messages):
        grouping.add(message)
    for turn in reversed(grouping.turns):
        is_cut_short = turn.status not in (None, "streaming")
        for use in uses_in(*turn.members):
            is_passed_by = is_followed and use.decision != "pending"  # That can still be answered.
            has_ended = use.call["status"] in ("cancelled", "failed")
            use.is_given_up = is_cut_short or is_passed_by or has_ended
        is_followed |= turn.role == "user"
    return grouping.turns


def _is_conversation(message: ChatMessage) -> bool:
    """LangChain's summaries have the user's role."""
    return message.role in ("user", "assistant", "tool") and SUMMARY_KEY not in message.meta


def uses_in(*members: Member) -> list[ToolUse]:
    return [item for member in members for item in member.items if isinstance(item, ToolUse)]


def _is_from_a_ui(message: ChatMessage) -> bool:
    """Such a message has the steps that `useChat` gave it."""
    opening = [part.extra.get(NAME) for part in message.content[:1]]
    return METADATA_KEY in message.meta or opening == [STEP_START]


class _Grouping:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._homes: dict[ToolUse, tuple[Turn, Member]] = {}
        self._waiting: dict[str, deque[ToolUse]] = {}  # By the call's id.
        self._asked: dict[str, ToolUse] = {}  # By the approval's id.
        self._last_id: str | None = None

    def add(self, message: ChatMessage) -> None:
        goes_on = bool(self.turns) and self.turns[-1].goes_on_with(message)
        turn = self.turns[-1] if goes_on else Turn(message.role)
        member = Member(message)
        member.has_added_steps = message.role == "assistant" and not _is_from_a_ui(message)
        for part in message.to_dict()["content"]:
            if self._joins_a_call(part, member) or message.role == "tool":
                continue
            if part["type"] == "tool_call" and message.role == "assistant":
                self._show(self._open(part, turn, member), turn, member)
            elif data := write_part(part, message.role):
                self._show(data, turn, member)
        is_empty_reply = message.role == "assistant" and not message.content
        if member.items or is_empty_reply:
            member.answered = []  # Those results count as the call's message's.
            turn.status = status_of(message)
            self.turns += [] if goes_on else [turn]
        elif len(homes := {self._homes[use][0] for use in member.answered}) == 1:
            turn = homes.pop()
            member.after = None if turn is self.turns[-1] else self._last_id
        else:
            return
        turn.members.append(member)
        self._last_id = message.id

    def _show(self, item: Json | ToolUse, turn: Turn, member: Member) -> None:
        if member.has_added_steps and turn.step_has_ended:
            member.items.append(dict(STEP_START))
        member.items.append(item)
        turn.last_item, turn.step_has_ended = item, False

    def _open(self, part: Json, turn: Turn, member: Member) -> ToolUse:
        use = ToolUse(part)
        self._homes[use] = turn, member
        # A result answers the latest message that used its id, and that message's calls in order.
        waiting = self._waiting.setdefault(part["id"], deque())
        if waiting and self._homes[waiting[0]][1] is not member:
            waiting.clear()
        waiting.append(use)
        return use

    def _joins_a_call(self, part: Json, member: Member) -> bool:
        """Put a result, a request for approval or a decision with its call, if that is known."""
        kind, call_id = part["type"], part.get("call_id")
        waiting = self._waiting.get(call_id) if isinstance(call_id, str) else None
        if kind == "tool_result" and waiting:
            use = waiting.popleft()
            turn, home = self._homes[use]
            use.result, turn.step_has_ended = part, True
            member.answered += [] if home is member else [use]
        elif kind == "approval_request" and waiting and not waiting[-1].approval:
            waiting[-1].approval, self._asked[part["id"]] = part, waiting[-1]
        elif kind == "control" and part["kind"] in _DECISIONS:
            self._decide(part)
        else:
            return False
        return True

    def _decide(self, control: Json) -> None:
        use, payload = self._asked.get(control.get("request_id", "")), control.get("payload")
        if use and use.approval and use.decision == "pending":
            reason = payload.get("reason") if isinstance(payload, dict) else None
            use.approval["status"] = _DECISIONS[control["kind"]]
            use.approval["reason"] = reason if isinstance(reason, str) else None
