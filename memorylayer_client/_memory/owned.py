"""Finding every memory that one user has in a workspace, so that it can be erased."""

import contextlib

from .._core.api import Api
from .._core.workspaces import ROUTE as WORKSPACE
from .._errors import NotFoundError, PermissionDeniedError
from .._resources.views import claims
from .erasing import is_erased
from .listing import list_all
from .requests import memories

_ALL = 2**31 - 1  # That list has no pages.


async def memories_of(api: Api, user_id: str) -> list[str]:
    """Return the ids of all the user's memories, including the archived and the hidden ones."""
    heads = {raw["id"]: raw async for raw in list_all(api, [user_id])}
    # No list shows a memory that was deleted and not erased, but other records may lead to it.
    sources = [raw["source_memory_id"] for raw in heads.values() if raw["user_id"] == user_id]
    leads = {*await claims.holders(api), *await _contradicted(api), *filter(None, sources)}
    for memory_id in sorted(leads - heads.keys()):
        if head := await memories(api).find(memory_id):
            heads[memory_id] = head
    return [raw["id"] for raw in heads.values() if raw["user_id"] == user_id and not is_erased(raw)]


async def _contradicted(api: Api) -> list[str]:
    request = api.request(
        "GET", WORKSPACE + "/contradictions", api.workspace, query={"limit": _ALL}
    )
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        records = await api.call(request, lambda reply: list(reply["contradictions"]))
        return [raw[side] for raw in records for side in ("memory_a_id", "memory_b_id")]
    return []
