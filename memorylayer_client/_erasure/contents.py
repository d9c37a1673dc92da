"""Erasing a workspace kind by kind, for the PostgreSQL edition, which cannot delete it whole.

Each eraser deletes what it can list, lists again, and describes what is left for the error.
"""

import uuid
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from .._core.api import Api
from .._core.identity import has_user
from .._core.revisions import Collection, Json
from .._errors import (
    APIError,
    UnknownRouteError,
)
from .._memory import erasing
from .._memory.listing import list_all
from .._memory.requests import list_active
from .._resources.views import claims
from .._resources.views.routes import observations, views
from .draining import MAX_NAMED, PAGE, delete_item, describe, drain, list_by_offset

_NOT_IMPLEMENTED = 501
_SHADOWED_TOO = {"include_shadowed": True}
_UNPAGED: Json = {"offset": None, "limit": None}


async def erase_contents(api: Api) -> list[str]:
    """Erase every kind, and describe what is left. A kind that fails does not stop the others."""
    # Threads, sessions and documents give rise to memories, and so go first. Deleting a skill hides
    # the memory that mirrors it from every list, so skills go after.
    erasers: dict[str, Callable[[Api, str], Awaitable[list[str]]]] = {
        "threads": _threads,
        "sessions": partial(
            _deletable, "/v1/sessions", "sessions", _UNPAGED | {"include_expired": True}
        ),
        "data providers": partial(_deletable, "/v1/data-providers", "providers", {}),
        "documents": partial(_deletable, "/v1/documents", "documents", {}),
        "memories": _memories,
        "skills": _skills,
        "MCP servers": partial(_deletable, "/v1/mcp-servers", "mcp_servers", _SHADOWED_TOO),
        "prompt notes": partial(_revisioned, "/v1/prompt-notes", "note"),
        "agent specifications": partial(_revisioned, "/v1/agent-specifications", "specification"),
        "views": _named_values if api.workspace.endswith(".named-memory") else _views,
        "refinement records": _refinement_records,
        "entities": partial(_undeletable, "/v1/entities", "entities"),
        "articles": partial(_undeletable, "/v1/knowledgebase/articles", "articles"),
    }
    left = []
    for label, erase in erasers.items():
        try:
            left += await erase(api, label)
        except APIError as error:
            if not isinstance(error, UnknownRouteError) and error.status != _NOT_IMPLEMENTED:
                left.append(f"perhaps {label} ({error})")
    return left


async def _deletable(route: str, field: str, query: Json, api: Api, label: str) -> list[str]:
    rows = await drain(
        partial(list_by_offset, api, route, field, query), partial(delete_item, api, route)
    )
    # The server makes an empty data provider of this name whenever they are listed.
    return describe(label, [raw["id"] for raw in rows if raw["id"] != "_default"])


async def _undeletable(route: str, field: str, api: Api, label: str) -> list[str]:
    request = api.request("GET", route, query={"limit": MAX_NAMED})
    some = await api.call(request, lambda reply: [raw["id"] for raw in reply[field]])
    return describe(f"{label} such as", some)


async def _threads(api: Api, label: str) -> list[str]:
    """Delete the caller's threads with their sub-threads. Only its owner can delete a thread."""
    route, is_user = "/v1/threads", await has_user(api)

    async def delete(raw: Json) -> None:
        if is_user or raw["user_id"] is None:
            await delete_item(api, route, raw)

    listing = partial(list_by_offset, api, route, "threads", {"include_hidden": True})
    rows = await drain(listing, delete)
    left = describe(label, [raw["id"] for raw in rows if is_user or raw["user_id"] is None])
    if is_user:
        return [*left, "any threads and archived memories of others, which a user cannot list"]
    owners = sorted({raw["user_id"] for raw in rows} - {None})
    return left + describe("the threads that only their owners can delete, of", owners)


async def _memories(api: Api, label: str) -> list[str]:
    refusals = []

    async def erase(memory_id: str) -> None:
        if why := await erasing.erase(api, memory_id):
            refusals.append(why)

    async def listing() -> list[Json]:
        # A user's search finds the archived memories of only one user at a time.
        if await has_user(api):
            users.update([raw["user_id"] async for raw in list_active(api)])
        return await list_all(api, users).collect()

    users: set[str | None] = {None}
    rows = await drain(listing, lambda raw: erase(raw["id"]))
    # No list shows a forgotten memory.
    for holder in await claims.holders(api):
        await erase(holder)
    return describe(label, [raw["id"] for raw in rows]) + refusals[:MAX_NAMED]


async def _skills(api: Api, label: str) -> list[str]:
    route, query = "/v1/skills", _SHADOWED_TOO | {"include_global": False}

    async def delete(raw: Json) -> None:
        # No list shows a deleted skill, so without this note a later call could not name it.
        await claims.note_holder(api, "skill", raw["name"], raw)
        await delete_item(api, route, raw)

    rows = await drain(partial(list_by_offset, api, route, "skills", query), delete)
    skills = Collection(api, route, "skill")
    heads = [head for holder in await claims.holders(api) if (head := await skills.find(holder))]
    deleted = [head["name"] for head in heads if head["deleted_at"]]
    return describe(label, [raw["name"] for raw in rows]) + _revisions_of(label, deleted)


def _revisions_of(label: str, names: list[str]) -> list[str]:
    return describe(f"the revisions of the deleted {label}", names)


async def _heads(collection: Collection, query: Json) -> list[Json]:
    return await collection.listing(dict, lambda raw: raw["id"], query, page_size=PAGE).collect()


async def _soft_delete(collection: Collection, raw: Json) -> None:
    await collection.change("DELETE", raw[collection.item], etag=raw["etag"])


async def _revisioned(route: str, envelope: str, api: Api, label: str) -> list[str]:
    collection = Collection(api, route, envelope)
    await drain(partial(_heads, collection, {}), partial(_soft_delete, collection))
    return _remains(label, "key", await _heads(collection, {"include_deleted": True}))


def _remains(label: str, name: str, rows: list[Json]) -> list[str]:
    live = [raw[name] for raw in rows if not raw["deleted_at"]]
    deleted = [raw[name] for raw in rows if raw["deleted_at"]]
    return describe(label, live) + _revisions_of(label, deleted)


async def _views(api: Api, label: str) -> list[str]:
    async def listing(query: Json) -> list[Json]:
        # The claims hold only ids, and are all that leads to deleted skills and memories.
        return [raw for raw in await _heads(views(api), query) if raw["view_id"] != claims.VIEW_ID]

    async def delete(view: Json) -> None:
        seen = observations(api, view["view_id"])
        await drain(partial(_heads, seen, {}), partial(_soft_delete, seen))
        await _soft_delete(views(api), view)

    await drain(partial(listing, {}), delete)
    return _remains(label, "view_id", await listing({"include_deleted": True}))


async def _named_values(api: Api, _label: str) -> list[str]:
    """Unset each value, as a named memory's own delete does. A tombstone would block its key."""
    live = keys = 0
    for view in await _heads(views(api), {}):
        records = observations(api, view["view_id"])
        live += len(await drain(partial(_set_values, records), partial(_unset, records)))
        keys += len(await _heads(records, {}))
    counts = {"named values": live, "keys whose earlier values the server keeps": keys}
    return [f"{label} ({count:,})" for label, count in counts.items() if count]


async def _set_values(records: Collection) -> list[Json]:
    return [raw for raw in await _heads(records, {}) if raw["metadata"].get("value") is not None]


async def _unset(records: Collection, raw: Json) -> None:
    body = {
        "generation": uuid.uuid4().hex,
        "sequence": 0,
        "observed_at": datetime.now(UTC).isoformat(),
        "metadata": raw["metadata"] | {"value": None},
    }
    await records.change("PUT", raw["observer_id"], etag=raw["etag"], body=body)


async def _refinement_records(api: Api, label: str) -> list[str]:
    records = Collection(api, "/v1/refinement-records", "record")
    return describe(label, [raw["key"] for raw in await _heads(records, {})])
