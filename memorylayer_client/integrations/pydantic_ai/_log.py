"""A Pydantic AI conversation as it lies in a thread. This is a stored format.

Entries are ordinary messages. Each write ends with a commit: a message with no text, which holds
the record and the parent of each new entry. Commits are numbered, and the server's unique row ids
let only one writer have each number. An entry counts once a commit names it. A request that has
deferred results and a new prompt is two linked messages, `<entry id>.results` and `<entry id>`.
A system prompt is likewise `<entry id>.system`, so that it outlasts the user's first message.

An entry on a branch that the conversation has left is shelved: its message is replaced, in its
place, by one with no text that holds it. So frontends see only the current branch.

Frontends can remove and edit messages at any time, and two things could bring the old text back:
a history processor's summary, and a save that compares histories and takes the old message for a
new branch. A save stores either only if the history is still the one that was loaded, which the
digest in its `RecordRevision` tells. A summary also carries a digest of the history before it, and
is dropped once that digest differs.
"""

import dataclasses
import functools
import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord

from ..._errors import DecodeError
from ..._messages.message import ChatMessage
from ..._messages.parts import DynamicPart, ToolResultPart
from .._conversation import SUMMARY_KEY, digest
from ._codec import CODEC, COVERS, RESULTS, SYSTEM, is_summary, system_prompt_of, time_of
from ._deferred import restore_args, without_args
from ._revision import RecordRevision

_COMMIT, _SHELVED = "pydantic_ai.commit", "pydantic_ai.shelved"
_FORMAT = 1
_RECORD = TypeAdapter(ConversationRecord)

# The parent of each entry, by id.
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
    if CODEC.name in message.meta or SUMMARY_KEY in message.meta:
        return False
    has_result = any(isinstance(part, ToolResultPart) for part in message.content)
    return has_result or bool(CODEC.read([message]))


def _digest_with(earlier: str, message: ChatMessage | None) -> str:
    """Return the digest of a history that has gone on by this message."""
    # A save gives a system prompt that 0.2 stored a message of its own, which changes no history.
    if message is None or (not message.content and message.id.endswith(SYSTEM)):
        return earlier
    return digest(earlier, message.role, message.to_dict()["content"])


def digest_after(earlier: str | None, messages: Sequence[ChatMessage]) -> str | None:
    """Return the digest of a history that has gone on by these messages, if it had one."""
    return None if earlier is None else functools.reduce(_digest_with, messages, earlier)


class CommitLog:
    """The entries and commits in one reading of a thread.

    For `record`, the messages from the last commit on are enough. `cleared` is the record of a
    thread that has a scope, for when it holds no commit.
    """

    def __init__(
        self,
        conversation_id: str,
        messages: list[ChatMessage],
        cleared: ConversationRecord | None = None,
    ) -> None:
        self._id, self._cleared = conversation_id, cleared
        self._digests: dict[str | None, str] = {None: ""}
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
        """Return the record. Its revision has the digest that was stored with it, if any."""
        record = self._record()
        return record and dataclasses.replace(record, revision=RecordRevision(record.revision))

    def _record(self) -> ConversationRecord | None:
        if self.last is not None:
            if self.last["record"] is None:
                return None
            stored = _RECORD.validate_json(self.last["record"])
            restore_args(stored, self.last.get("args_in", ()), self.messages)
            return dataclasses.replace(stored, conversation_id=self._id, head_id=self._head)
        if self._head is None:
            return self._cleared
        return ConversationRecord(
            conversation_id=self._id,
            head_id=self._head,
            scope=self._cleared.scope if self._cleared else None,
            revision=f"begun-by-{next(iter(self.parents))}",
            updated_at=time_of(self.messages[self._head]),
        )

    def digest(self) -> str:
        """Return a digest of what the current branch says."""
        return self.digest_through(self._head)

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
            if stored.is_own and entries and entries[-1].id in (source + RESULTS, source + SYSTEM):
                opening = entries.pop().message.parts
                if message.parts[: len(opening)] != opening:  # From 0.2 it has its system prompt.
                    message.parts = [*opening, *message.parts]
            pieces[source] = number = pieces.get(source, -1) + 1
            name = f"{source}#{number}" if number else source
            parent_id = entries[-1].id if entries else None
            entries.append(ConversationEntry(id=name, parent_id=parent_id, message=message))
        return entries

    def digest_through(self, entry_id: str | None) -> str:
        """Return a digest of what the stored messages up to this one say."""
        line: dict[str, None] = {}
        while entry_id is not None and entry_id not in self._digests and entry_id not in line:
            line[entry_id] = None
            entry_id = self.parents.get(entry_id)
        found = self._digests.get(entry_id, "")
        for name in reversed(line):
            found = self._digests[name] = _digest_with(found, self.messages.get(name))
        return found

    def drop_outdated(self) -> list[str]:
        """Leave out the summaries of messages that were changed or removed. Return their ids."""
        summaries = (m for m in self.messages.values() if is_summary(m))
        outdated = [m.id for m in summaries if m.id in self.committed and not self._still_holds(m)]
        for name in outdated:
            del self.messages[name]
            self._digests = {None: ""}
        return outdated

    def _still_holds(self, summary: ChatMessage) -> bool:
        if COVERS in summary.meta:
            return bool(summary.meta[COVERS] == self.digest_through(summary.id))
        # Release 0.2 kept no digest, so any gap or edit before it counts.
        line = map(self.messages.get, self.ancestry(summary.id))
        return all(m and (CODEC.name not in m.meta or CODEC.json_in(m)) for m in line)

    def with_summary_digests(self, base: str | None, new: list[ChatMessage]) -> list[ChatMessage]:
        """Return the messages to store after `base`, each summary with its digest."""
        covered, checked = self.digest_through(base), []
        for message in new:
            covered = _digest_with(covered, message)
            if COVERS in message.meta:
                message = attrs.evolve(message, meta=message.meta | {COVERS: covered})
            checked.append(message)
        return checked

    def system_prompt_to_add(self, head_id: str | None) -> tuple[list[ChatMessage], Links]:
        """Return a message for a system prompt that 0.2 stored within the user's first."""
        for name in self.ancestry(head_id)[:1]:
            first = self.messages.get(name)
            if first and first.content and (own := system_prompt_of(CODEC.decode(first), name)):
                return [own], {own.id: None, name: own.id}
        return [], {}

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
        self,
        record: ConversationRecord | None,
        links: Links,
        new: Sequence[ChatMessage],
    ) -> tuple[ChatMessage, str]:
        """Return the message that would follow this log, and its nonce.

        A `record` of None marks a delete. `new` has the messages that a save has just stored.
        """
        args_in = list[str | None]()
        if record:
            record, args_in = without_args(record, [*self.messages.values(), *new])
        number, nonce = self.last["number"] + 1 if self.last else 1, uuid.uuid4().hex
        payload = {
            "format": _FORMAT,
            "number": number,
            "nonce": nonce,
            "record": None if record is None else _RECORD.dump_json(record).decode(),
            "links": links,
            "args_in": args_in,
        }
        part = DynamicPart(kind=_COMMIT, payload=payload)
        return ChatMessage.system(part, id=f"{_COMMIT}.{number}"), nonce
