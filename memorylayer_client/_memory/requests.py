"""Reading memories, for both the recaller and the refinement editor."""

import uuid

from .._core.api import Api
from .._core.identity import has_user
from .._core.offsets import json_pager
from .._core.paging import Pager
from .._core.revisions import Collection, Json

_ROUTE = "/v1/memories"
_MAX_PAGE = 200


def memories(api: Api) -> Collection:
    return Collection(api, _ROUTE, "memory")


def list_memories(api: Api, *, tag: str | None = None, page_size: int = _MAX_PAGE) -> Pager[Json]:
    """Return a pager, newest first. The server lists every user's, and matches tags loosely."""
    return json_pager(api, _ROUTE, "memories", {"tag": tag}, page_size, _MAX_PAGE)


async def search_memories(api: Api, options: Json) -> list[Json]:
    body = {
        # Related memories would be added without regard to the filters.
        "include_associations": False,
        "include_relations": False,
        "traverse_depth": 0,
        # The server caches by request, and neither a change nor a delete clears that cache.
        "exclude_ids": [f"uncached-{uuid.uuid4().hex}"],
        **options,
    }
    request = api.request("POST", f"{_ROUTE}/recall", body=body)
    return await api.call(request, lambda reply: [dict(raw) for raw in reply["memories"]])


async def memory_owner(api: Api, known: Json) -> str | None:
    """Return the caller's user id: None for no user, and "" for one who owns no memory here.

    `known` is any memory of the workspace. A search returns only the caller's own.
    """
    if api.user_id is not None or not await has_user(api):
        return api.user_id
    options = {"query": known["content"][:200] + " .", "min_relevance": 0, "limit": 1}
    hits = await search_memories(api, options | {"include_global": False})
    return str(hits[0]["user_id"]) if hits else ""
