"""Creating, forking and deleting a thread, each of which involves more than its record."""

import contextlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import anyio

from .._erasure.threads import note_expiring
from .._errors import MemoryLayerError, StaleHistoryError
from .._messages.unfinished import is_draft
from .._threads import creation, listing, records
from .._threads.records import Thread
from .home import Home
from .read.history import read_history
from .write.exposure import prepare_to_delete

_FORK_CLEANUP_SECONDS = 5.0


async def create_thread(
    home: Home,
    title: str | None,
    parent_id: str | None,
    metadata: Mapping[str, Any] | None,
    expires_at: datetime | None,
) -> Thread:
    thread = await creation.create_thread(
        home.api, title=title, parent_id=parent_id, metadata=metadata, expires_at=expires_at
    )
    if thread.expires_at:
        await note_expiring(home.api, thread.id, thread.user_id)
    return home.note(thread)


async def fork_thread(home: Home, thread_id: str, through: str | None) -> Thread:
    original = await records.require_thread(home.api, thread_id)
    messages = await read_history(home.source(thread_id), None)
    if through is not None:
        ids = [message.id for message in messages]
        if through not in ids:
            raise StaleHistoryError(thread_id, f"it has no message {through!r}")
        del messages[ids.index(through) + 1 :]
    messages = [message for message in messages if not is_draft(message)]
    title = None if original.title == original.id else original.title
    fork = await create_thread(home, title, None, original.metadata, original.expires_at)
    try:
        await home.changes(fork.id).save(messages, update=None, exclusive=False, strict=False)
        return home.note(await records.require_thread(home.api, fork.id))
    except BaseException:
        # The caller never learns the fork's id, so half a copy would only litter the list.
        with (
            anyio.move_on_after(_FORK_CLEANUP_SECONDS, shield=True),
            contextlib.suppress(MemoryLayerError),
        ):
            await delete_thread(home, fork.id)
        raise


async def delete_thread(home: Home, thread_id: str) -> None:
    family = await listing.family_of(home.api, thread_id)
    await _refuse_a_users_thread(home, thread_id)
    for member in family:
        await prepare_to_delete(home.api, member, home.extract_memories)
    async with contextlib.AsyncExitStack() as locks:
        for member in family:
            cached = home.source(member).cached
            await locks.enter_async_context(cached.writing())
            cached.forget()
        await records.delete_thread(home.api, thread_id)
    for member in family:
        home.snapshot.put(member, None)


async def _refuse_a_users_thread(home: Home, thread_id: str) -> None:
    """The server lists users' threads to a caller with no user, but says that they are missing."""
    if home.snapshot.was_listed_as_a_users(thread_id) and not await home.get_thread(thread_id):
        raise ValueError(
            f"thread {thread_id!r} belongs to a user, and only its owner can delete it; use "
            "store.using(authority=...) with the thread's user_id as the subject"
        )
