"""A `ConversationStore` for Pydantic AI. Needs the `[pydantic-ai]` extra."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from ..._errors import PermissionDeniedError, StaleHistoryError
from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai.conversation import Conversation
    from pydantic_ai.conversation_store import (
        ConversationConflict,
        ConversationDetails,
        ConversationEntry,
        ConversationRecord,
        ConversationStore,
    )
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.run import AgentRunResult

    from ._codec import COVERS, to_messages
    from ._deferred import deferred_calls, with_validated_args
    from ._log import CommitLog, Links, digest_after, is_commit
    from ._revision import RecordRevision
    from ._scope import keep_scope, record_when_cleared

__all__ = ["MemoryLayerConversationStore"]

# How far a worker's clock, which stamps a record, may be ahead of the server's.
_CLOCK_SKEW = timedelta(minutes=5)
_OUT_OF_DATE = (
    "A message of conversation {!r} was added, removed or changed since it was loaded. "
    "Load it again before saving."
)
# Entries are asked for by id alone, just after their record. Frontends' ids repeat across
# threads, so the answer must come from what this very task read.
_last_read: ContextVar[tuple[object, CommitLog] | None] = ContextVar("last_read", default=None)
# During a save, how many of the conversation's messages are known to be new. If `write_record` is
# given more, Pydantic AI has compared histories and is storing loaded messages again.
_known_new: ContextVar[int | None] = ContextVar("known_new", default=None)


class MemoryLayerConversationStore(ConversationStore):
    """Keeps each conversation in the thread of the same id, which must be a valid thread id.

    Of racing saves one wins. The others raise `ConversationConflict` and take their messages back,
    as does a save that crosses a clear or a delete. The messages of a save that failed in another
    way stay visible until the same turn is saved.

    Frontends see the current branch. Other branches, system prompts, retry prompts and a history
    processor's summaries are stored, but have no text to show. A string that is sent with deferred
    results shows as the user's, so a tool that needs approval should give its `ToolReturn.content`
    as a list.

    A load includes what frontends have written, changed and removed, and deletes any summary of a
    message that was changed or removed. It does not use the summaries of `Store.compact`, so
    shorten a long history with `limit=` or a history processor.

    Pydantic AI saves a regenerated turn or a serialised conversation by comparing it with the
    stored history. If a frontend has changed that history since the load, the save raises
    `ConversationConflict` rather than undo the change.

    A fork gets its own copy of the messages, and a delete removes the thread. A thread that
    something else began is in no scope until `claim` gives it one. A clear keeps the scope, by
    the key `pydantic_ai_scope` in the thread's metadata, which each save puts back if it is gone.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    async def claim(self, conversation_id: str, *, scope: str) -> ConversationRecord:
        """Put a conversation that has no scope, such as one that a frontend began, in this one.

        Call it once you know whose the thread is. It raises `ConversationConflict` if another
        scope has it, and `UserError` if there is no such conversation.
        """
        while record := await self.read_record(conversation_id):
            if record.scope == scope:
                await keep_scope(self._store, conversation_id, scope)
                return record
            if record.scope is not None:
                message = f"Conversation {conversation_id!r} belongs to another scope."
                raise ConversationConflict(conversation_id, message=message)
            with contextlib.suppress(ConversationConflict):
                changes, unclaimed = {"scope": scope}, {"scope": None}
                return await self._amend(conversation_id, changes, record.revision, unclaimed)
        raise UserError(f"Conversation {conversation_id!r} is not in the store.")

    async def save(
        self, conversation: Conversation | AgentRunResult[Any], *, scope: str | None = None
    ) -> list[ConversationEntry]:
        """Store what is new, as any `ConversationStore` does. A conflict says if `claim` helps."""
        held = conversation if isinstance(conversation, Conversation) else conversation.conversation
        index = held.new_message_index
        token = _known_new.set(0 if index is None else len(held.messages[index:]))
        try:
            return await super().save(conversation, scope=scope)
        except ConversationConflict as conflict:
            name = conflict.conversation_id
            if scope is None or not (record := await self.read_record(name)):
                raise
            if record.scope is not None:
                raise
            message = (
                f"Conversation {name!r} is in no scope, as when a frontend began it. If it belongs "
                f"in this one, call claim({name!r}, scope=...), and then load it again."
            )
            raise ConversationConflict(name, message=message) from None
        finally:
            _known_new.reset(token)

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        """Return the record, whose head takes in what frontends have written since."""
        log = await self._read_log(conversation_id)
        if record := log.record():
            record.revision = RecordRevision(record.revision).with_history(log.digest())
        return record

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        """Return the newest records, reading the end of each thread.

        A thread is read whole if it waits on a deferred call, or has never been saved to.
        """
        chosen: list[ConversationRecord] = []
        async for thread in self._store.list_threads(include_archived=True, max_items=None):
            if len(chosen) == limit and (
                not chosen or thread.updated_at + _CLOCK_SKEW < chosen[-1].updated_at
            ):
                break
            end = await self._read_end(thread.id)
            record = CommitLog(thread.id, end, record_when_cleared(thread)).record()
            if record and scope in (None, record.scope) and deferred_calls(record):
                record = await self.read_record(thread.id)  # Their arguments are further back.
            if record and scope in (None, record.scope):
                chosen = sorted([*chosen, record], key=lambda r: r.updated_at, reverse=True)[:limit]
        return chosen

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        """Return the entry. This searches every thread, unless its conversation was just read."""
        log = await self._log_with(entry_id)
        for entry in log.history(log.source(entry_id)):
            if entry.id == entry_id:
                return entry
        raise KeyError(entry_id)

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        """Return the entries up to `head_id`, or the last `limit` of them."""
        if head_id is None or limit == 0:
            return []
        log = await self._log_with(head_id)
        return log.history(log.source(head_id))[-(limit or 0) :]

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        """Store the entries, and then the commit that makes them count."""
        name, earlier = record.conversation_id, _last_read.get()
        forked_from = record.forked_from if expected_revision is None else None
        origin = await self._read_log(forked_from) if forked_from else None
        log = await self._read_log(name)
        _current(name, log, expected_revision)
        source = origin or log
        base = new_entries[0].parent_id if new_entries else record.head_id
        if base is not None and (base := source.source(base)) is None:
            raise ConversationConflict(name)
        # Take in what frontends wrote, or for a fork what the other thread holds.
        tips = [base, *map(source.source, record.branches)]
        line = [one for tip in tips for one in source.ancestry(tip) if one not in log.committed]
        links: Links = {one: source.parents[one] for one in line}
        messages = [source.messages[one] for one in links if origin and one in source.messages]
        system_prompt, relinked = source.system_prompt_to_add(base)
        new = to_messages(new_entries, source.messages.get(base or ""))
        to_store = source.with_summary_digests(base, new)
        history: str | None = source.digest_through(base)
        loaded = RecordRevision(expected_revision or "").history
        if (known_new := _known_new.get()) is None:
            # A branch or a fork returns the messages that it read before this call.
            history = earlier[1].digest_through(base) if earlier else history
        elif expected_revision is not None and loaded != log.digest():
            if len(new_entries) > known_new:
                raise ConversationConflict(name, message=_OUT_OF_DATE.format(name))
            # The run's summaries may hold erased text. The run after the next load makes new ones.
            history, to_store = loaded, [one for one in new if COVERS not in one.meta]
        # Pydantic AI copies this record's revision to the conversation once the call returns.
        record.revision = RecordRevision(record.revision).with_history(digest_after(history, new))
        messages += [*system_prompt, *(with_validated_args(one, record) for one in to_store)]
        links |= relinked
        for message in new:
            links[message.id], base = base, message.id
        record, abandoned = dataclasses.replace(record, head_id=base), log.uncommitted()
        won = False
        try:
            await self._append(name, log, messages)
            while not won:
                if stored := _current(name, log, expected_revision):
                    kept = {key: getattr(stored, key) for key in ("title", "metadata", "scope")}
                    record = dataclasses.replace(record, **kept)
                won, log = await self._commit(name, log, record, links, messages)
        except ConversationConflict:
            await self._take_back(name, log, messages)
            raise
        opening = next((message.content for message in messages if message.content), None)
        if any(message.content == opening for message in abandoned):
            await self._take_back(name, log, abandoned)  # An earlier attempt at this turn.
        for message in log.reshelved():
            with contextlib.suppress(StaleHistoryError):
                await self._store.update_message(name, message)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        """Commit the record again, with another title or metadata."""
        return await self._amend(conversation_id, details, expected_revision, expected or {})

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Delete the thread."""
        log, won = await self._read_log(conversation_id), False
        while not won:
            _current(conversation_id, log, expected_revision)
            won, log = await self._commit(conversation_id, log, None, {})
        await self._store.delete_thread(conversation_id)
        _last_read.set(None)

    async def _amend(
        self, name: str, changes: Mapping[str, Any], revision: str, expected: Mapping[str, Any]
    ) -> ConversationRecord:
        """Commit changes to the record's fields, if it still has the `expected` values."""
        log = await self._read_log(name)
        while True:
            stored = _current(name, log, revision)
            if not stored or any(getattr(stored, k) != v for k, v in expected.items()):
                raise ConversationConflict(name)
            record = dataclasses.replace(stored, **changes)
            links = {one: log.parents[one] for one in log.parents if one not in log.committed}
            won, log = await self._commit(name, log, record, links)
            if won:
                return record

    async def _commit(
        self,
        name: str,
        log: CommitLog,
        record: ConversationRecord | None,
        links: Links,
        new: Sequence[ChatMessage] = (),
    ) -> tuple[bool, CommitLog]:
        """Try to write the commit that follows `log`. Return whether it won, and the new log."""
        commit, nonce = log.next_commit(record, links, new)
        await self._append(name, log, [commit])
        after = await self._read_log(name)
        if nonce in after.nonces and log.last and log.last["nonce"] not in after.nonces:
            # The thread was erased and begun again, and this commit belongs to the old one.
            await self._store.remove_messages(name, [commit.id])
            return False, await self._read_log(name)
        if nonce in after.nonces and record and record.scope is not None:
            await keep_scope(self._store, name, record.scope)
        return nonce in after.nonces, after

    async def _append(self, name: str, log: CommitLog, messages: list[ChatMessage]) -> None:
        """Save behind the last commit, so that a thread that was cleared or deleted stays so."""
        try:
            if messages and log.last_commit:
                listed = [log.last_commit, *messages]
                if not (await self._store.save_history(name, listed, update=False)).replaced:
                    return
            # Unlike a save, this also stores what an earlier attempt took back.
            await self._store.append_messages(name, messages)
        except StaleHistoryError:
            raise ConversationConflict(name) from None

    async def _take_back(self, name: str, log: CommitLog, messages: list[ChatMessage]) -> None:
        """Remove those of the messages that no commit names."""
        strays = [message.id for message in messages if message.id not in log.committed]
        await self._store.remove_messages(name, strays)

    async def _read_log(self, name: str) -> CommitLog:
        messages = await self._store.load_history(name, window=None)
        thread = None if any(map(is_commit, messages)) else await self._store.get_thread(name)
        log = CommitLog(name, messages, record_when_cleared(thread))
        if outdated := log.drop_outdated():
            with contextlib.suppress(PermissionDeniedError):
                await self._store.remove_messages(name, outdated)
        _last_read.set((self, log))
        return log

    async def _read_end(self, name: str) -> list[ChatMessage]:
        # A commit is nearly always last. Where it is not, it may be far back or missing.
        for page_size, most in ((1, 1), (200, None)):
            end: list[ChatMessage] = []
            async for message in self._store.messages(name, newest_first=True, page_size=page_size):
                end.append(message)
                if is_commit(message):
                    return end[::-1]
                if len(end) == most:
                    break
        return end[::-1]

    async def _log_with(self, entry_id: str) -> CommitLog:
        if (last := _last_read.get()) and last[0] is self and last[1].source(entry_id):
            return last[1]
        async for thread in self._store.list_threads(include_archived=True, max_items=None):
            if (log := await self._read_log(thread.id)).source(entry_id):
                return log
        raise KeyError(entry_id)


def _current(name: str, log: CommitLog, expected_revision: str | None) -> ConversationRecord | None:
    """Return the stored record, or raise if it is not the expected revision."""
    stored = log.record()
    if (stored.revision if stored else None) != expected_revision:
        raise ConversationConflict(name)
    return stored
