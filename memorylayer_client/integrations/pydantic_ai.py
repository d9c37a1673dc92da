"""A `ConversationStore` for Pydantic AI. Needs the `[pydantic-ai]` extra."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence

from .._extras import needs_extra
from .._store import Store

with needs_extra("pydantic-ai"):
    from pydantic_ai.conversation_store import (
        ConversationConflict,
        ConversationDetails,
        ConversationEntry,
        ConversationRecord,
        ConversationStore,
    )

    from ._pydantic_log import Links, Log
    from ._pydantic_messages import to_message

__all__ = ["MemoryLayerConversationStore"]

_RECENT_LOGS = 32


class MemoryLayerConversationStore(ConversationStore):
    """Keeps each conversation in the thread of the same id. Of two racing saves, one conflicts.

    A fork gets its own copy of the messages, and a delete removes the thread with all of them.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        # Entries are asked for by id alone, nearly always just after their record.
        self._recent: OrderedDict[str, Log] = OrderedDict()

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        return (await self._read_log(conversation_id)).record()

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        threads = self._store.list_threads(include_archived=True)
        records = [await self.read_record(thread.id) async for thread in threads]
        chosen = [record for record in records if record and scope in (None, record.scope)]
        return sorted(chosen, key=lambda record: record.updated_at, reverse=True)[:limit]

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        if (entry := (await self._log_with(entry_id)).entry(entry_id)) is None:
            raise KeyError(entry_id)
        return entry

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        if head_id is None:
            return []
        log = await self._log_with(head_id)
        kept = [entry_id for entry_id in log.ancestry(head_id) if entry_id in log.messages][:limit]
        return [entry for entry_id in reversed(kept) if (entry := log.entry(entry_id))]

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        name = record.conversation_id
        log = await self._read_log(name)
        _current(name, log, expected_revision)
        links: Links = {entry.id: entry.parent_id for entry in new_entries}
        messages = [to_message(entry.id, entry.message) for entry in new_entries]
        base = new_entries[0].parent_id if new_entries else record.head_id
        for tip in filter(None, (base, *record.branches)):
            try:
                source = log if tip in log.parents else await self._log_with(tip)
            except KeyError:
                raise ConversationConflict(name) from None
            # Take in what frontends wrote, or for a fork what the other thread holds.
            line = [one for one in reversed(source.ancestry(tip)) if one not in log.committed]
            links |= {one: source.parents[one] for one in line}
            if source is not log:
                messages[:0] = [source.messages[one] for one in line if one in source.messages]
        await self._store.append_messages(name, messages)
        try:
            while True:
                if stored := _current(name, log, expected_revision):
                    record = dataclasses.replace(
                        record, title=stored.title, metadata=stored.metadata
                    )
                won, log = await self._commit(name, log, record, links)
                if won:
                    return
        except ConversationConflict:
            strays = [message.id for message in messages if message.id not in log.committed]
            await self._store.remove_messages(name, strays)
            raise

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        log = await self._read_log(conversation_id)
        while True:
            stored = _current(conversation_id, log, expected_revision)
            if not stored or any(getattr(stored, k) != v for k, v in (expected or {}).items()):
                raise ConversationConflict(conversation_id)
            record = dataclasses.replace(stored, **details)
            links = {one: log.parents[one] for one in log.parents if one not in log.committed}
            won, log = await self._commit(conversation_id, log, record, links)
            if won:
                return record

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        log, won = await self._read_log(conversation_id), False
        while not won:
            _current(conversation_id, log, expected_revision)
            won, log = await self._commit(conversation_id, log, None, {})
        await self._store.delete_thread(conversation_id)
        self._recent.pop(conversation_id, None)

    async def _commit(
        self, name: str, log: Log, record: ConversationRecord | None, links: Links
    ) -> tuple[bool, Log]:
        """Try to write the commit that follows `log`. Return whether it won, and the new log."""
        commit, nonce = log.next_commit(record, links)
        await self._store.append_messages(name, [commit])
        after = await self._read_log(name)
        if nonce in after.nonces and log.last and log.last["nonce"] not in after.nonces:
            # The thread was deleted or cleared meanwhile, and this commit must not revive it.
            await self._store.remove_messages(name, [commit.id])
            return False, await self._read_log(name)
        return nonce in after.nonces, after

    async def _read_log(self, name: str) -> Log:
        self._recent[name] = log = Log(name, await self._store.load_history(name, window=None))
        self._recent.move_to_end(name)
        if len(self._recent) > _RECENT_LOGS:
            self._recent.popitem(last=False)
        return log

    async def _log_with(self, entry_id: str) -> Log:
        for log in reversed(self._recent.values()):
            if entry_id in log.parents:
                return log
        async for thread in self._store.list_threads(include_archived=True):
            if entry_id in (log := await self._read_log(thread.id)).parents:
                return log
        raise KeyError(entry_id)


def _current(name: str, log: Log, expected_revision: str | None) -> ConversationRecord | None:
    stored = log.record()
    if (stored.revision if stored else None) != expected_revision:
        raise ConversationConflict(name)
    return stored
