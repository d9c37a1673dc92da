"""A Pydantic AI conversation as it lies in a thread. A stored format.

Entries are ordinary messages. Each write ends with a commit: a message with no text, which holds
the record and the parent of each new entry. Commits are numbered, and the server's unique row ids
let only one writer have each number. An entry counts once a commit names it. A request that has
deferred results and a new prompt is two linked messages, `<entry id>.results` and `<entry id>`.

An entry on a branch that the conversation has left is shelved: its message is replaced, in its
place, by one with no text that holds it. So frontends see only the current branch.
"""

import dataclasses
import json
import uuid
from collections.abc import Iterator
from typing import Any

import attrs
from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord

from ..._errors import DecodeError
from ..._messages.message import ChatMessage
from ..._messages.parts import DynamicPart, ToolResultPart
from ._codec import CODEC, RESULTS, time_of

_COMMIT, _SHELVED = "pydantic_ai.commit", "pydantic_ai.shelved"
_FORMAT = 1
_RECORD = TypeAdapter(ConversationRecord)

Links = dict[str, str | None]


def _payload(kind: str, message: ChatMessage) -> Any:
    part = message.content[0] if message.content else None
    if not isinstance(part, DynamicPart) or part.kind != kind:
        return None
    if not isinstance(part.payload, dict) or part.payload.get("format") != _FORMAT:
        raise DecodeError(f"message {message.id!r} has a format that this version cannot read")
    return part.payload


def is_commit(message: ChatMessage) -> bool:
    return _payload(_COMMIT, message) is not None


def _is_another_writers_turn(message: ChatMessage) -> bool:
    if CODEC.name in message.meta or "summary_through" in message.meta:
        return False
    has_result = any(isinstance(part, ToolResultPart) for part in message.content)
    return has_result or bool(CODEC.read([message]))


class Log:
    """One reading of a thread. Its end, from the last commit on, is enough for `record`."""

    def __init__(self, conversation_id: str, messages: list[ChatMessage]) -> None:
        self._id = conversation_id
        self.messages = {message.id: message for message in messages}
        self._shelved = {m.id: held for m in messages if (held := _payload(_SHELVED, m))}
        for name, held in self._shelved.items():
            self.messages[name] = ChatMessage.from_dict(held["message"])
        commits = [payload for message in messages if (payload := _payload(_COMMIT, message))]
        commits.sort(key=lambda commit: commit["number"])
        self.nonces = {commit["nonce"] for commit in commits}
        self.last = commits[-1] if commits else None
        number = self.last["number"] if self.last else 0
        self.last_commit = self.messages.get(f"{_COMMIT}.{number}")
        self.committed: Links = {k: v for commit in commits for k, v in commit["links"].items()}
        self.parents = dict(self.committed)
        # What frontends wrote since the last commit follows its head.
        self._head = json.loads(self.last["record"] or "{}").get("head_id") if self.last else None
        for message in messages:
            if message.id not in self.parents and _is_another_writers_turn(message):
                self.parents[message.id], self._head = self._head, message.id

    def record(self) -> ConversationRecord | None:
        if self.last is not None:
            if self.last["record"] is None:
                return None
            stored = _RECORD.validate_json(self.last["record"])
            return dataclasses.replace(stored, conversation_id=self._id, head_id=self._head)
        if self._head is None:
            return None
        return ConversationRecord(
            conversation_id=self._id,
            head_id=self._head,
            revision=f"begun-by-{next(iter(self.parents))}",
            updated_at=time_of(self.messages[self._head]),
        )

    def source(self, entry_id: str) -> str | None:
        """Return the id of the stored message that an entry is, or is a piece of."""
        return next(
            (one for one in (entry_id, entry_id.rpartition("#")[0]) if one in self.parents), None
        )

    def ancestry(self, entry_id: str | None) -> list[str]:
        """Return the ids of the stored messages up to this one, oldest first."""
        line: dict[str, None] = {}
        while entry_id is not None and entry_id not in line:
            if entry_id not in self.parents:
                raise DecodeError(f"thread {self._id!r} has lost the commit of entry {entry_id!r}")
            line[entry_id] = None
            entry_id = self.parents[entry_id]
        return list(line)[::-1]

    def history(self, head_id: str | None) -> list[ConversationEntry]:
        """Return the entries up to a stored message, less those that a frontend has removed."""
        line = [self.messages[name] for name in self.ancestry(head_id) if name in self.messages]
        waiting = self._deferred_calls()
        entries: list[ConversationEntry] = []
        pieces: dict[str, int] = {}
        source = ""
        for stored in CODEC.read(line):
            message: Any = stored.item
            if stored.message is not None:
                source = stored.message.id
            elif message.parts[0].tool_call_id in waiting:
                continue
            else:
                message.parts[0].outcome = "interrupted"
            if stored.is_own and entries and entries[-1].id == source + RESULTS:
                message.parts = [*entries.pop().message.parts, *message.parts]
            pieces[source] = number = pieces.get(source, -1) + 1
            name = f"{source}#{number}" if number else source
            parent_id = entries[-1].id if entries else None
            entries.append(ConversationEntry(id=name, parent_id=parent_id, message=message))
        return entries

    def _deferred_calls(self) -> set[str]:
        record = self.record()
        if not record or not (deferred := record.deferred_tool_requests):
            return set()
        return {call.tool_call_id for call in (*deferred.calls, *deferred.approvals)}

    def uncommitted(self) -> list[ChatMessage]:
        """Return the entries of saves that failed, or are still under way."""
        own = (message for message in self.messages.values() if CODEC.name in message.meta)
        return [message for message in own if message.id not in self.committed]

    def reshelved(self) -> Iterator[ChatMessage]:
        """Yield the updates after which the thread shows the current branch, and no other."""
        current = set(self.ancestry(self._head))
        for name, message in self.messages.items():
            if name in current and name in self._shelved:
                yield message
            elif name in self.committed and name not in current and name not in self._shelved:
                data = attrs.evolve(message, revision=None).to_dict()
                payload = {"format": _FORMAT, "message": data}
                part = DynamicPart(kind=_SHELVED, payload=payload)
                yield attrs.evolve(message, role="system", content=[part], meta={})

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
        part = DynamicPart(kind=_COMMIT, payload=payload)
        return ChatMessage.system(part, id=f"{_COMMIT}.{number}"), nonce
