"""Groups stored messages as `useChat` shows them: a reply is one message, whatever its steps."""

from collections.abc import Iterable

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import ApprovalRequestPart, ControlPart, Part, ToolCallPart, ToolResultPart
from ..._messages.unfinished import STATUS_KEY, is_abandoned
from ..._transcript.rows.roles import SUMMARY_KEY
from .._pairing import DECISIONS, Pairing, reason_in
from .._reading import Json
from .layout import METADATA_KEY
from .parts import NAME, STEP_START, write_part
from .tools import ToolUse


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
    """The stored messages that one `UIMessage` shows."""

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
    """A summary is told by its `meta`, since LangChain's have the user's role."""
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
        self._pairing = Pairing[ToolUse]()
        self._message_number = 0
        self._last_id: str | None = None

    def add(self, message: ChatMessage) -> None:
        self._message_number += 1
        goes_on = bool(self.turns) and self.turns[-1].goes_on_with(message)
        turn = self.turns[-1] if goes_on else Turn(message.role)
        member = Member(message)
        member.has_added_steps = message.role == "assistant" and not _is_from_a_ui(message)
        for part, data in zip(message.content, message.to_dict()["content"], strict=True):
            if self._joins_a_call(part, data, turn, member) or message.role == "tool":
                continue
            if isinstance(part, ToolCallPart) and message.role == "assistant":
                self._show(self._open(part, data, turn, member), turn, member)
            elif shown := write_part(data, message.role):
                self._show(shown, turn, member)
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

    def _open(self, part: ToolCallPart, data: Json, turn: Turn, member: Member) -> ToolUse:
        use = ToolUse(data)
        self._homes[use] = turn, member
        self._pairing.add_call(part, self._message_number, use)
        return use

    def _joins_a_call(self, part: Part, data: Json, turn: Turn, member: Member) -> bool:
        """Put a result, a request for approval or a decision with its call, if that is known."""
        pairing = self._pairing
        if isinstance(part, ToolResultPart) and (use := pairing.call_answered_by(part.call_id)):
            calls_turn, calls_member = self._homes[use]
            use.result, calls_turn.step_has_ended = data, True
            member.answered += [] if calls_member is member else [use]
            return True
        if isinstance(part, ApprovalRequestPart) and (use := pairing.call_asked_about(part)):
            # `to_ui_events` looks back past a turn only for a call whose id it is given.
            is_in_reach = "call_id" in part.extra or self._homes[use][0] is turn
            if is_in_reach and not (use.result or use.approval):
                use.approval = data
                pairing.add_request(part, use)
                return True
        if isinstance(part, ControlPart) and part.kind in DECISIONS:
            if (use := pairing.call_decided_by(part)) and use.approval:
                use.approval |= {"status": DECISIONS[part.kind], "reason": reason_in(part)}
            return True
        return False
