"""`export`."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import attrs
from rich.progress import Progress

from .._errors import PermissionDeniedError
from .._memory.hits import MemoryHit
from .._store import Store
from .._threads.records import Thread
from .access import Access, CommandError
from .backup import (
    FORMAT,
    VERSION,
    End,
    Header,
    MemoryRecord,
    MessageRecord,
    Omission,
    Record,
    ThreadRecord,
    fields_of,
)
from .reading import messages_of
from .terminal import Terminal


async def export(access: Access, terminal: Terminal) -> None:
    await access.store().ping()
    views = [access]
    if access.user is None and await access.has_user():
        views += map(access.acting_for, access.grants)
        terminal.note(
            "the server takes this caller for a user, and lists no one else's data to it. "
            "The export holds its own, and that of the users named in --grants"
        )
    elif access.user is not None and not await access.has_user():
        raise CommandError("the server ignores --user: it has no users, or a proxy drops the grant")
    threads: dict[tuple[str | None, str], tuple[Access, Thread]] = {}
    memories: dict[str, MemoryHit] = {}
    for view in views:
        async for thread in view.store().list_threads(include_archived=True, max_items=None):
            threads[thread.user_id, thread.id] = view, thread
        async for hit in view.recaller().memories(include_shared=not view.user, max_items=None):
            memories[hit.id] = hit

    with terminal.progress(hidden=terminal.out.is_terminal) as progress:
        writer = _Writer(terminal, progress)
        now = datetime.now(UTC).isoformat()
        writer.write(
            Header(format=FORMAT, version=VERSION, workspace=access.workspace, exported_at=now)
        )
        # Oldest first, so that an import leaves the lists in the same order.
        oldest_first = sorted(threads.values(), key=lambda pair: pair[1].updated_at)
        for view, thread in progress.track(oldest_first, description="Threads"):
            await writer.write_family(view, thread)
        for hit in sorted(_originals(memories), key=lambda hit: hit.created_at):
            writer.write(MemoryRecord.of(hit))
        writer.write(end := End.of(writer.kinds))
    terminal.out.file.flush()
    if not threads and not memories:
        # The server does not tell a misspelt workspace from an empty one.
        whose = f" of user {access.user!r}" * (access.user is not None)
        terminal.warn(f"found nothing{whose} in workspace {access.workspace!r}; check the spelling")
    terminal.say(f"Exported {end}")


def _originals(memories: dict[str, MemoryHit]) -> Iterator[MemoryHit]:
    """Leave out the pieces that only repeat part of another memory. A server cuts them anew."""
    for hit in memories.values():
        source = memories.get(hit.source_id or "")
        if source is None or "".join(hit.content.split()) not in "".join(source.content.split()):
            yield hit


async def _store_of_owner(view: Access, thread: Thread) -> Store:
    """Return a Store that reads this thread, and not another owner's of the same id."""
    store = view.store()
    found = await store.get_thread(thread.id)
    if found is None or found.user_id != thread.user_id:
        store = view.acting_for(thread.user_id).store()
        found = await store.get_thread(thread.id)
    if found is None or found.user_id != thread.user_id:
        raise CommandError("it has just been deleted, or the server ignores the grant")
    return store


@attrs.define
class _Writer:
    terminal: Terminal
    progress: Progress
    kinds: Counter[str] = attrs.Factory(Counter)

    def __attrs_post_init__(self) -> None:
        self.progress.add_task("Messages", total=None)

    def write(self, record: Record) -> None:
        self.terminal.write_json({"kind": record.kind, **fields_of(record)})
        self.kinds[record.kind] += 1
        self.progress.update(self.progress.task_ids[0], completed=self.kinds["message"])

    async def write_family(self, view: Access, thread: Thread) -> None:
        """Write a thread, its messages and its sub-threads, or else why that cannot be done."""
        owner = thread.user_id

        def omit(reason: str) -> None:
            reason = reason if owner is None else f"user {owner!r}: {reason}"
            self.write(Omission(reason=reason))
            self.terminal.warn(reason)

        try:
            store = await _store_of_owner(view, thread)
        except (CommandError, PermissionDeniedError, ValueError) as error:
            omit(f"thread {thread.id!r} is left out, with any sub-threads: {error}")
            return
        self.write(ThreadRecord.of(thread))
        async for message in messages_of(store, thread.id, omit):
            data = attrs.evolve(message, revision=None).to_dict()  # An import may follow a delete.
            self.write(MessageRecord(thread_id=thread.id, user_id=owner, message=data))
        children = store.list_threads(parent_id=thread.id, include_archived=True, max_items=None)
        for child in reversed(await children.collect()):
            if child.user_id == owner:
                await self.write_family(view, child)
