"""Exporting memories, and the values of named memory."""

from collections.abc import AsyncIterator, Iterator
from operator import attrgetter

import attrs

from ..._core.revisions import Json
from ..._core.workspaces import companion
from ..._errors import NotFoundError
from ..._memory import marks, requests, writing
from ..._memory.hits import MemoryHit
from ..._resources.views.routes import views
from .._records import KeyedMemory, MemoryRecord, NamedValue
from .scope import ExportScope


async def memories(scope: ExportScope) -> AsyncIterator[MemoryRecord | KeyedMemory]:
    """Yield the memories in the scope, oldest first."""
    hits: dict[str, MemoryHit] = {}
    for user, access in scope.users.items():
        listing = access.recaller().memories(
            include_shared=scope.shared, all_users=user is None, max_items=None
        )
        hits |= {hit.id: hit async for hit in listing if scope.covers(hit.user_id)}
    api = scope.caller.api
    active = {raw["id"]: raw async for raw in requests.list_active(api)} if hits else {}
    for hit in sorted(originals(hits), key=attrgetter("created_at")):
        head = active.get(hit.id) or await requests.memories(api).find(hit.id)
        if head is None or marks.is_blanked(head):
            continue
        if marks.is_remembered(head):
            # With its original fields, the same `remember` call still finds it after a restore.
            first = await writing.as_remembered(api, head, hit.content)
            hit = attrs.evolve(hit, importance=first["importance"], metadata=first["metadata"])
        yield _record(hit, head)


def originals(hits: dict[str, MemoryHit]) -> Iterator[MemoryHit]:
    """Leave out the pieces that only repeat part of another memory."""
    for hit in hits.values():
        source = hits.get(hit.source_id or "")
        if source is None or "".join(hit.content.split()) not in "".join(source.content.split()):
            yield hit


def _record(hit: MemoryHit, head: Json) -> MemoryRecord | KeyedMemory:
    if head["logical_key"] is not None and not marks.is_remembered(head):
        content = {name: head[name] for name in KeyedMemory.FIELDS}
        return KeyedMemory(
            id=hit.id,
            etag=head["etag"],
            user_id=hit.user_id,
            key=head["logical_key"],
            content=content
            | {"content": hit.content, "tags": list(hit.tags), "metadata": hit.metadata},
        )
    return MemoryRecord(
        id=hit.id,
        user_id=hit.user_id,
        content=hit.content,
        type=hit.type,
        subtype=hit.subtype,
        tags=list(hit.tags),
        importance=hit.importance,
        pinned=hit.pinned,
        archived=hit.archived,
        metadata=hit.metadata,
        created_at=hit.created_at.isoformat(),
    )


async def named_values(scope: ExportScope) -> AsyncIterator[NamedValue]:
    if not scope.shared:
        return
    api = scope.caller.api
    try:
        sessions = await views(
            attrs.evolve(api, workspace=companion(api.workspace, "named-memory"))
        ).heads(None)
    except NotFoundError:
        return
    for view in reversed(sessions):
        if "name" in (about := view["metadata"]):
            name, session_id = about["name"], about["session_id"]
            entries = await scope.caller.named_memory(name, session_id).search("")
            for key, value in entries.items():
                yield NamedValue(name=name, session_id=session_id, key=key, value=value)
