"""The Agents SDK's items to and from messages. No I/O."""

from collections.abc import Sequence
from typing import Any

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import Part, ToolResultPart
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
        starts, previous = [], None  # The parts at which an item starts.
        for at, part in enumerate(message.content):
            if part.type in ("text", "image", "file", "tool_call", "tool_result"):
                stands_alone = message.role == "assistant" or part.type.startswith("tool_")
                follows_result = previous == "tool_result" and message.role != "tool"
                if previous is None or stands_alone or follows_result:
                    starts.append(at)
                previous = part.type
        return attrs.evolve(message, content=message.content[: starts[-1]]) if starts[1:] else None
