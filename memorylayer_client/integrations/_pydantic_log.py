"""A Pydantic AI conversation as it lies in a thread. A stored format.

Entries are ordinary messages. Each write ends with a commit: a message with no text, which holds
the record and the parent of each new entry. Commits are numbered, and the server's unique row ids
let only one writer have each number. An entry counts once a commit names it.
"""

import dataclasses
import json
import uuid
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord

from .._errors import DecodeError
from .._messages.message import ChatMessage
from .._messages.parts import DynamicPart
from ._pydantic_messages import FRAMEWORK, from_message

_KIND = "pydantic_ai.commit"
_FORMAT = 1
_RECORD = TypeAdapter(ConversationRecord)

Links = dict[str, str | None]


def _payload(message: ChatMessage) -> Any:
    part = message.content[0] if message.content else None
    if not isinstance(part, DynamicPart) or part.kind != _KIND:
        return None
    if not isinstance(part.payload, dict) or part.payload.get("format") != _FORMAT:
        raise DecodeError(f"message {message.id!r} has a format that this version cannot read")
    return part.payload


class Log:
    """One reading of a thread."""

    def __init__(self, conversation_id: str, messages: list[ChatMessage]) -> None:
        self._id = conversation_id
        self.messages = {message.id: message for message in messages}
        commits = [payload for message in messages if (payload := _payload(message))]
        commits.sort(key=lambda commit: commit["number"])
        self.nonces = {commit["nonce"] for commit in commits}
        self.last = commits[-1] if commits else None
        self.committed: Links = {k: v for commit in commits for k, v in commit["links"].items()}
        self.parents = dict(self.committed)
        # What frontends wrote since the last commit follows its head.
        self._head = json.loads(self.last["record"] or "{}").get("head_id") if self.last else None
        for message in messages:
            is_theirs = FRAMEWORK not in message.meta and message.id not in self.parents
            if is_theirs and from_message(message) is not None:
                self.parents[message.id], self._head = self._head, message.id

    def record(self) -> ConversationRecord | None:
        if self.last is not None:
            if self.last["record"] is None:
                return None
            return dataclasses.replace(
                _RECORD.validate_json(self.last["record"]), head_id=self._head
            )
        if self._head is None:
            return None
        return ConversationRecord(
            conversation_id=self._id,
            head_id=self._head,
            revision=f"begun-by-{next(iter(self.parents))}",
            updated_at=datetime.fromtimestamp(0, UTC),
        )

    def ancestry(self, entry_id: str | None) -> list[str]:
        """Return the ids from this entry back to the first."""
        line: dict[str, None] = {}
        while entry_id is not None and entry_id not in line:
            if entry_id not in self.parents:
                raise DecodeError(f"thread {self._id!r} has lost the commit of entry {entry_id!r}")
            line[entry_id] = None
            entry_id = self.parents[entry_id]
        return list(line)

    def entry(self, entry_id: str) -> ConversationEntry | None:
        """Return an entry, or None if a frontend has removed its message."""
        message = from_message(self.messages[entry_id]) if entry_id in self.messages else None
        if message is None:
            return None
        return ConversationEntry(id=entry_id, parent_id=self.parents[entry_id], message=message)

    def next_commit(
        self, record: ConversationRecord | None, links: Links
    ) -> tuple[ChatMessage, str]:
        """Return the message that would follow this log, and its nonce. None marks a delete."""
        number, nonce = self.last["number"] + 1 if self.last else 1, uuid.uuid4().hex
        payload = {
            "format": _FORMAT,
            "number": number,
            "nonce": nonce,
            "record": None if record is None else _RECORD.dump_json(record).decode(),
            "links": links,
        }
        part = DynamicPart(kind=_KIND, payload=payload)
        return ChatMessage.system(part, id=f"{_KIND}.{number}"), nonce
