"""The Agents SDK's items to and from messages. No I/O."""

import bisect
from collections.abc import Sequence
from typing import Any

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import Part, ToolCallPart, ToolResultPart
from ...formats import from_responses, to_responses
from .._conversation import NOTHING_TO_SHOW, Codec

# What the SDK writes where a Chat Completions provider gave no id.
_NO_ID = ("id", "__fake_id__")


class AgentsCodec(Codec[Any]):
    name = "openai_agents"

    def show(self, item: Any) -> tuple[str, Sequence[Part]]:
        plain = {k: v for k, v in item.items() if k != "provider_data" and (k, v) != _NO_ID}
        try:
            [message] = from_responses([plain])
        except ValueError:
            return NOTHING_TO_SHOW  # A session takes any JSON, such as an encrypted item.
        return message.role, message.content

    def adopt(self, piece: ChatMessage, paired: Sequence[ChatMessage]) -> Sequence[Any]:
        # Calls and results convert only in pairs, and the other half may be the SDK's own.
        if isinstance(piece.content[0], ToolResultPart):
            return to_responses([*paired, piece])[-1:]
        return to_responses([piece, *paired])[: -len(paired) or None]

    def without_last_item(self, message: ChatMessage) -> ChatMessage | None:
        # A result gives an item only after its call, which may be in an earlier message.
        results = [part for part in message.content if isinstance(part, ToolResultPart)]
        calls = ChatMessage.assistant(*(ToolCallPart(id=one.call_id, name="f") for one in results))

        def items_in(parts: int) -> int:
            start = attrs.evolve(message, content=message.content[:parts])
            return sum(one.message is start for one in self.read([calls, start]))

        if (whole := items_in(len(message.content))) <= 1:
            return None
        last_begins = bisect.bisect_left(range(len(message.content)), whole, key=items_in) - 1
        return attrs.evolve(message, content=message.content[:last_begins])
