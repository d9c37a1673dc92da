"""Entries to messages and back, one message to an entry."""

import uuid
from collections.abc import Sequence
from typing import Any

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import Part
from ...formats import from_anthropic, to_anthropic
from .._conversation import NOTHING_TO_SHOW, SUMMARY_KEY, Codec, digest, showable
from ._entries import Entry, api_message, text_field
from ._quotes import Quote

_LONGEST_ID = 200


@attrs.frozen
class Line:
    """An entry as it is stored."""

    entry: Entry
    quote: Quote | None = None
    """What stands for the entry's copy of a prompt, which is then empty."""
    had_parent: bool = False
    """Whether the entry that it follows was stored. If that is missing now, it was removed."""


class LineCodec(Codec[Line]):
    name = "claude_agent_sdk"

    def show(self, item: Line) -> tuple[str, Sequence[Part]]:
        if (message := api_message(item.entry)) is None:
            return NOTHING_TO_SHOW
        try:
            pieces = from_anthropic([showable(message)])
        except ValueError:
            return NOTHING_TO_SHOW
        role = "system" if item.entry.get("isCompactSummary") else pieces[0].role
        return role, [part for piece in pieces for part in piece.content]

    def to_json(self, item: Line) -> Any:
        return [item.entry, item.quote, item.had_parent]

    def from_json(self, value: Any) -> Line:
        entry, quote, had_parent = value
        return Line(entry, quote and Quote(*quote), had_parent)

    def adopt(self, piece: ChatMessage, paired: Sequence[ChatMessage]) -> Sequence[Line]:
        if piece.role == "system" and self.name not in piece.meta:
            return ()  # The program has a system prompt and summaries of its own.
        role = "assistant" if piece.role == "assistant" else "user"
        exchange = [*paired, piece] if piece.role == "tool" else [piece]
        turns = [turn for turn in to_anthropic(exchange)["messages"] if turn["role"] == role]
        entry = {"type": role, "uuid": _as_uuid(piece.id), "timestamp": piece.created_at}
        return [Line(entry | {"message": turn}) for turn in turns[-1:]]

    def to_message(self, line: Line, message_id: str) -> ChatMessage:
        # A compaction's summary follows the entry that marks the end of what it covers.
        # With this key, `Store` removes it when one of those is changed or removed.
        through = line.entry.get("isCompactSummary") and text_field(line.entry, "parentUuid")
        meta = {SUMMARY_KEY: id_for(through)} if through else None
        return self.encode(line, id=message_id, meta=meta)


LINES = LineCodec()


def id_for(entry_uuid: str) -> str:
    """Return the id of the message that holds the entry with this uuid."""
    is_plain = entry_uuid.isprintable() and entry_uuid.strip() and len(entry_uuid) <= _LONGEST_ID
    return entry_uuid if is_plain else digest(entry_uuid)


def own_id(entry: Entry) -> str | None:
    name = text_field(entry, "uuid")
    return name and id_for(name)


def _as_uuid(message_id: str) -> str:
    """Return a uuid for a message. An edited entry keeps its own, which its children name."""
    try:
        if str(uuid.UUID(message_id)) == message_id:
            return message_id
    except ValueError:
        pass
    return str(uuid.uuid5(uuid.NAMESPACE_OID, message_id))
