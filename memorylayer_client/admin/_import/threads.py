"""Finding or creating the thread that stands for each thread in a file.

The server chooses the id of a sub-thread and of a thread that expires, so such a thread comes back
under a new id. Its old id is kept in its metadata, where a later import finds it. A message may
link to a thread that comes later in the file, and that thread is then created early.
"""

from datetime import UTC, datetime
from functools import partial

import attrs

from ..._messages.message import ChatMessage
from ..._store import Store
from ..._threads.records import Thread
from .._parsing import parse_time
from .._records import PLACES, MessageRecord, ThreadKey, ThreadRecord
from .._report import Tally
from .links import links_of, relinked
from .messages import PLACEHOLDER, MessageRestorer
from .outline import Outline
from .owners import Owners
from .thread_details import IMPORTED_ID, restore_details


@attrs.define
class ThreadRestorer:
    """Takes a file's threads in order, each followed by its messages."""

    outline: Outline
    owners: Owners
    tally: Tally
    _ids: dict[ThreadKey, str] = attrs.Factory(dict)  # Of the threads that exist.
    _unmatched: dict[tuple[object, ...], list[Thread]] = attrs.Factory(dict)
    _open: tuple[ThreadRecord, MessageRestorer] | None = None
    _before: Thread | None = None  # The open thread, as it was before any message was added.

    def _store(self, record: ThreadRecord) -> Store:
        access = self.owners.accesses[record.user_id]
        return access.store_at(record.place, kept_from_llm=record.kept_from_llm)

    def _has_expired(self, record: ThreadRecord) -> bool:
        if record.expires_at and parse_time("expires_at", record.expires_at) <= datetime.now(UTC):
            return True
        return bool(
            record.parent_key and self._has_expired(self.outline.threads[record.parent_key])
        )

    async def begin(self, record: ThreadRecord) -> None:
        await self.finish()
        if self._has_expired(record):
            self.tally.notes.append(f"thread {record.id!r} has expired, and is not brought back")
            return
        thread_id = await self._ensure(record) if record.is_named_by_server else record.id
        self._before = await self._store(record).get_thread(thread_id)
        if self._before:
            self._ids[record.key] = thread_id
        else:
            self.tally.counts[record.kind] += 1
        # A checkpoint's rows build on those before them, so none can be put in between.
        messages = MessageRestorer(
            partial(self._store, record), thread_id, is_append_only=record.place == "checkpoints"
        )
        self._open = record, messages
        if record.key in self._ids:
            await messages.read_existing()

    async def add(self, record: MessageRecord) -> None:
        if self._open is None:
            return
        # With a revision, a write would refuse a thread that was cleared or deleted.
        message = attrs.evolve(ChatMessage.from_dict(record.message), revision=None)
        new_ids = {}
        for link in links_of(message):
            for place in PLACES:
                target = self.outline.threads.get((place, record.user_id, link))
                if target and target.is_named_by_server and not self._has_expired(target):
                    new_ids[link] = await self._ensure(target)
        await self._open[1].add(relinked(message, new_ids), has_new_links=bool(new_ids))

    async def _ensure(self, record: ThreadRecord) -> str:
        """Create the thread that stands for this record if it is missing, and return its id."""
        if record.key in self._ids:
            return self._ids[record.key]
        store, thread_id = self._store(record), record.id
        if record.is_named_by_server:
            thread_id = (await self._find_or_create(store, record)).id
        else:
            is_open = self._open is not None and self._open[0].key == record.key
            if self._open and is_open:
                await self._open[1].flush()
            if await store.get_thread(record.id) is None:
                self.tally.counts[record.kind] += not is_open
                await store.append_messages(record.id, [PLACEHOLDER])
                await store.remove_messages(record.id, [PLACEHOLDER.id])
        self._ids[record.key] = thread_id
        if thread_id != record.id:
            self.tally.new_thread_ids[record.id] = thread_id
            if record.parent_id is None:
                self.tally.notes.append(
                    f"thread {record.id!r} is now {thread_id!r}: the server sets an expiry only "
                    "on a thread that it names"
                )
        return thread_id

    async def _find_or_create(self, store: Store, record: ThreadRecord) -> Thread:
        """Return the thread itself, an earlier import's copy, its original, or else a new one."""
        parent = record.parent_key and self.outline.threads[record.parent_key]
        parent_id = await self._ensure(parent) if parent else None
        if (family := (record.place, record.user_id, parent_id)) not in self._unmatched:
            pager = store.list_threads(parent_id=parent_id, include_archived=True, max_items=None)
            self._unmatched[family] = await pager.collect()
        siblings = self._unmatched[family]
        matches = (
            [one for one in siblings if one.id == record.id]
            or [one for one in siblings if one.metadata.get(IMPORTED_ID) == record.id]
            or [one for one in siblings if one.id == record.metadata.get(IMPORTED_ID)]
        )
        if matches:
            siblings.remove(matches[0])
            return matches[0]
        self.tally.counts[record.kind] += 1
        return await store.create_thread(
            record.title,
            parent_id=parent_id,
            metadata=record.metadata | {IMPORTED_ID: record.id},
            expires_at=parse_time("expires_at", record.expires_at) if record.expires_at else None,
        )

    async def finish(self) -> None:
        """Store the open thread's last messages, and then its title and other details."""
        if self._open is None:
            return
        record, messages = self._open
        await self._ensure(record)
        differences = await messages.finish(self.outline.exported_at)
        self.tally.counts[MessageRecord.kind] += messages.added
        thread_id, is_in_use = messages.thread_id, messages.has_newer_messages
        # A graph that has run on keeps its thread of checkpoints exactly as it is.
        if not (messages.is_append_only and is_in_use):
            changed = await restore_details(
                self._store(record), thread_id, record, self._before, is_in_use=is_in_use
            )
            differences += [f"its {one} has been changed since, and stays so" for one in changed]
        for difference in differences:
            self.tally.leave_out(record.user_id, f"thread {thread_id!r}: {difference}")
        self.close()

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None
