"""Exporting threads with their messages and sub-threads."""

from functools import partial
from typing import Any

import attrs

from ..._core.api import Api
from ..._errors import AuthenticationError, PermissionDeniedError
from ..._store import Store
from ..._threads.records import Thread
from ..._transcript.read.listing import Listing
from .._access import WorkspaceAccess
from .._reading import messages_of, thread_with_json
from .._records import MessageRecord, ThreadPlace, ThreadRecord
from .writer import Writer

_ROWS_SAMPLED = 20


async def write_threads(
    writer: Writer, access: WorkspaceAccess, place: ThreadPlace, user: str | None
) -> None:
    """Write the threads of `user`, for whom `access` acts, or with no user those of everyone."""
    for thread in await _oldest_first(access.store_at(place), all_users=user is None):
        try:
            owner = access if thread.user_id == user else access.acting_for(thread.user_id or "")
            await _write_tree(writer, owner, place, thread)
        except (AuthenticationError, PermissionDeniedError, ValueError) as error:
            _omit(writer, place, thread, error)


async def _oldest_first(store: Store, **filters: Any) -> list[Thread]:
    """Return the threads oldest first, so that an import leaves their list in the same order."""
    return (await store.list_threads(include_archived=True, max_items=None, **filters).collect())[
        ::-1
    ]


def _omit(writer: Writer, place: ThreadPlace, thread: Thread, cause: object) -> None:
    what = "the checkpoints in thread" if place == "checkpoints" else "thread"
    writer.omit(thread.user_id, f"{what} {thread.id!r} is left out, with any sub-threads: {cause}")


async def _is_kept_from_llm(api: Api, thread_id: str) -> bool:
    """Return whether the thread's first texts are stored where the server does not distil them."""
    first = await Listing(api, thread_id, newest_first=False).page(0, _ROWS_SAMPLED)
    said = [row for row in first.rows if row.message and row.message.role != "system"]
    texts = [row for row in said if row.message and row.message.text]
    return bool(texts) and not any(row.is_exposed for row in texts)


async def _write_tree(
    writer: Writer, access: WorkspaceAccess, place: ThreadPlace, listed: Thread
) -> None:
    found = await thread_with_json(access.api_at(place), listed.id)
    if found is None or found[0].user_id != listed.user_id:
        _omit(writer, place, listed, "it has just been deleted, or the server ignores the grant")
        return
    thread, raw = found
    writer.write(
        ThreadRecord(
            id=thread.id,
            place=place,
            user_id=thread.user_id,
            parent_id=thread.parent_id,
            title=thread.title,
            metadata=thread.metadata,
            archived=thread.archived,
            expires_at=thread.expires_at.isoformat() if thread.expires_at else None,
            idle_action=raw["idle_action"],
            kept_from_llm=await _is_kept_from_llm(access.api_at(place), thread.id),
            created_at=thread.created_at.isoformat(),
            updated_at=thread.updated_at.isoformat(),
        )
    )
    record = partial(MessageRecord, thread_id=thread.id, place=place, user_id=thread.user_id)
    omit = partial(writer.omit, thread.user_id)
    async for message in messages_of(access.store_at(place), thread.id, omit):
        # A revision means nothing in another thread, or in this one after a delete.
        writer.write(record(message=attrs.evolve(message, revision=None).to_dict()))
    for child in await _oldest_first(access.store_at(place), parent_id=thread.id):
        await _write_tree(writer, access, place, child)
