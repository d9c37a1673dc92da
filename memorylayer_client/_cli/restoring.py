"""Bringing a workspace's threads and memories up to a file's, without doubling any."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs

from .._errors import StaleHistoryError
from .._memory.hits import MemoryHit
from .._memory.recaller import Recaller
from .._messages.message import ChatMessage
from .._store import Store
from .._threads.records import Thread
from .._transcript.write.result import SaveResult
from .access import Access, CommandError
from .backup import MemoryRecord, ThreadKey, ThreadRecord
from .reading import DiskSet, messages_of, removed_from

# In a restored sub-thread's metadata, the id that it has in the file. A stored format.
ORIGIN = "memorylayer_client_imported_id"
# Only a message makes a thread under a given id, so an empty one holds this for a moment.
PLACEHOLDER = ChatMessage(id="memorylayer-client-import-placeholder", role="system")

_BATCH_MESSAGES = 500
_BATCH_CHARACTERS = 4_000_000
_NAMED_EXTRAS = 10
_STAY_OUT = (
    "have been removed or replaced, and were not brought back; "
    "to get them, import into another workspace"
)


async def remember(recaller: Recaller, record: MemoryRecord) -> MemoryHit:
    kind: Any = record.type  # The call checks it.
    return await recaller.remember(
        record.content,
        type=kind,
        tags=record.tags,
        user_id=record.user_id,
        importance=record.importance,
        metadata=record.metadata,
        pinned=record.pinned,
    )


def _fingerprint(message: ChatMessage) -> str:
    return json.dumps([message.id, message.role, message.to_dict()["content"]], sort_keys=True)


@attrs.define
class _OpenThread:
    """The thread whose messages are being read. `id` is its id on the server."""

    record: ThreadRecord
    store: Store
    id: str
    exists: bool
    held: DiskSet = attrs.Factory(DiskSet)
    ids_in_file: DiskSet = attrs.Factory(DiskSet)
    # A batch opens with the message before it, so that a save need read no further back.
    batch: list[ChatMessage] = attrs.Factory(list)
    # Empty until a save has refused a batch.
    removed: set[str] = attrs.Factory(set)
    characters: int = 0
    lacks_some: bool = False
    held_some: bool = False
    has_grown: bool = False


@attrs.define
class ThreadRestorer:
    """Takes a file's threads in order, each followed by its messages."""

    views: dict[str | None, Access]
    added: Counter[str]
    warn: Callable[[str], None]
    _ids: dict[ThreadKey, str] = attrs.Factory(dict)
    _unclaimed: dict[ThreadKey, list[Thread]] = attrs.Factory(dict)
    _open: _OpenThread | None = None

    async def begin(self, record: ThreadRecord) -> None:
        await self.finish()
        store = self.views[record.user_id].store()
        if record.parent_id is None:
            found = await store.get_thread(record.id)
            self.added["thread"] += found is None
        else:
            found = await self._sub_thread(store, record, record.parent_id)
        thread_id = self._ids[record.key] = found.id if found else record.id
        self._open = thread = _OpenThread(record, store, thread_id, exists=found is not None)
        if found:
            async for message in messages_of(store, thread_id, lambda _: None):
                thread.held.add(_fingerprint(message))
                thread.held_some = True

    async def _sub_thread(self, store: Store, record: ThreadRecord, parent_in_file: str) -> Thread:
        """Return the thread itself, an earlier import's copy, its original, or else a new one."""
        parent_id = self._ids[record.user_id, parent_in_file]
        if (family := (record.user_id, parent_id)) not in self._unclaimed:
            owner = (await store.get_thread(parent_id) or record).user_id
            pager = store.list_threads(parent_id=parent_id, include_archived=True, max_items=None)
            self._unclaimed[family] = [one async for one in pager if one.user_id == owner]
        siblings = self._unclaimed[family]
        matches = (
            [one for one in siblings if one.id == record.id]
            or [one for one in siblings if one.metadata.get(ORIGIN) == record.id]
            or [one for one in siblings if one.id == record.metadata.get(ORIGIN)]
        )
        if matches:
            siblings.remove(matches[0])
            return matches[0]
        self.added["thread"] += 1
        metadata = record.metadata | {ORIGIN: record.id}
        return await store.create_thread(record.title, parent_id=parent_id, metadata=metadata)

    async def add(self, message: ChatMessage) -> None:
        thread, fingerprint = self._open, _fingerprint(message)
        assert thread is not None
        if thread.held_some:
            thread.ids_in_file.add(message.id)
        thread.batch.append(message)
        thread.characters += len(fingerprint)
        thread.lacks_some |= fingerprint not in thread.held
        if len(thread.batch) > _BATCH_MESSAGES or thread.characters > _BATCH_CHARACTERS:
            await self._save_batch(thread)

    async def _save_batch(self, thread: _OpenThread) -> None:
        if thread.lacks_some:
            result = await self._save_what_may_be_saved(thread)
            thread.exists = True
            thread.has_grown |= bool(result.appended)
            self.added["message"] += len(result.appended)
            for ids, fate in (
                (result.changed, "keep their content, which differs from the file's"),
                (result.replaced, _STAY_OUT),
                (result.misplaced, "were missing, and now stand after later ones"),
            ):
                if ids:
                    self._report(thread, list(ids), fate)
            left_out = set(result.replaced)
            thread.batch = [one for one in thread.batch if one.id not in left_out]
        thread.batch, thread.characters = thread.batch[-1:], 0
        # If the last one was missing, only the next save can tell that it is out of place.
        thread.lacks_some = any(_fingerprint(one) not in thread.held for one in thread.batch)

    async def _save_what_may_be_saved(self, thread: _OpenThread) -> SaveResult:
        """A save leaves out removed messages, but refuses a list of which no stored one is left."""
        while True:
            batch = [one for one in thread.batch if one.id not in thread.removed]
            try:
                result = await thread.store.save_history(thread.id, batch, strict=False)
            except StaleHistoryError:
                api = self.views[thread.record.user_id].api()
                thread.removed |= await removed_from(api, thread.id)
                if thread.removed.isdisjoint(one.id for one in batch):
                    raise CommandError(
                        f"thread {thread.id!r} was cleared or deleted during the import; "
                        "to restore it, run the import again"
                    ) from None
            else:
                gone = thread.removed.union(result.replaced)
                replaced = tuple(one.id for one in thread.batch if one.id in gone)
                return attrs.evolve(result, replaced=replaced)

    def _report(self, thread: _OpenThread, ids: list[str], fate: str) -> None:
        owner = f"user {thread.record.user_id!r}: " * bool(thread.record.user_id)
        self.warn(f"{owner}thread {thread.id!r}: messages {ids} {fate}")

    async def _report_extras(self, thread: _OpenThread) -> None:
        """Name what the file's messages were mixed with, such as an answer that they replaced."""
        named: list[str] = []
        unnamed = 0
        async for message in messages_of(thread.store, thread.id, lambda _: None):
            if message.id in thread.ids_in_file:
                continue
            if len(named) < _NAMED_EXTRAS:
                named.append(message.id)
            else:
                unnamed += 1
        if named:
            more = f"and {unnamed:,} more " * bool(unnamed)
            self._report(thread, named, f"{more}are not in the file, and stay beside those added")

    async def finish(self) -> None:
        """Save the open thread's last messages, and then its record, which a save would change."""
        if (thread := self._open) is None:
            return
        record, store = thread.record, thread.store
        await self._save_batch(thread)
        if not thread.exists:
            await store.append_messages(thread.id, [PLACEHOLDER])
        if not thread.exists or _fingerprint(PLACEHOLDER) in thread.held:
            await store.remove_messages(thread.id, [PLACEHOLDER.id])
        if thread.held_some and thread.has_grown:
            await self._report_extras(thread)
        now = await store.get_thread(thread.id) or await store.touch_thread(thread.id)
        if record.title is not None and now.title != record.title:
            await store.rename_thread(thread.id, record.title)
        wanted = {name: value for name, value in record.metadata.items() if name != ORIGIN}
        if now.metadata | wanted != now.metadata:
            await store.update_thread(thread.id, metadata=now.metadata | wanted)
        if now.archived != record.archived:
            await (store.archive_thread if record.archived else store.restore_thread)(thread.id)
        self.close()

    def close(self) -> None:
        if self._open:
            self._open.held.close()
            self._open.ids_in_file.close()
            self._open = None


def _likeness(memory: MemoryHit | MemoryRecord, owner: str | None, pinned: bool) -> str:
    """What stays the same in a memory. Its importance and metadata drift with use."""
    return json.dumps([owner, memory.content.strip(), memory.type, sorted(memory.tags), pinned])


@attrs.define
class MemoryRestorer:
    """Each memory that the workspace holds stands for one like it in the file."""

    views: dict[str | None, Access]
    added: Counter[str]
    caller: str | None
    warn: Callable[[str], None]
    _listed: set[str | None] = attrs.Factory(set)
    _likeness_by_id: dict[str, str] = attrs.Factory(dict)
    _unclaimed: Counter[str] = attrs.Factory(Counter)

    async def restore(self, record: MemoryRecord) -> None:
        view = self.views[record.user_id]
        if view.user not in self._listed:
            self._listed.add(view.user)
            async for hit in view.recaller().memories(include_shared=True, max_items=None):
                self._unclaimed[_likeness(hit, hit.user_id, hit.pinned)] += self._is_new(hit)
        as_exported = _likeness(record, record.user_id, pinned=False)
        if self._likeness_by_id.get(record.id, as_exported) != as_exported:
            self.warn(f"memory {record.id!r} has been edited since the export, and stays so")
            return
        for owner in (record.user_id, record.user_id or self.caller):
            for pinned in (record.pinned, True):
                if self._unclaimed[likeness := _likeness(record, owner, pinned)]:
                    self._unclaimed[likeness] -= 1
                    return
        if self._is_new(await remember(view.recaller(), record)):
            self.added.update({"memory": 1, "revived": record.archived})

    def _is_new(self, hit: MemoryHit) -> bool:
        is_new = hit.id not in self._likeness_by_id
        self._likeness_by_id[hit.id] = _likeness(hit, hit.user_id, pinned=False)
        return is_new
