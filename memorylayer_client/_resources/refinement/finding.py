"""Finding a resource by its key, for which the server has no route."""

from ..._core.offsets import json_pager
from ..._core.revisions import MAX_PAGE, Collection, Json
from ..._memory.listing import list_all
from ..views.claims import Claim


async def find_shared(collection: Collection, key: str) -> Json | None:
    """Return the note or the specification with this key, even a deleted one, or None."""
    heads = collection.listing(dict, lambda raw: raw["id"], {"include_deleted": True})
    count = 0
    async for raw in heads:
        if raw["key"] == key:
            return raw
        count += 1
    # An edit moves its resource to the top of the list, which the later pages then lack.
    top = (await heads.page()).items if count >= MAX_PAGE else ()
    return next((raw for raw in top if raw["key"] == key), None)


async def find_owned(collection: Collection, key: str, owner: str | None) -> Json | None:
    """Return one owner's memory or skill with this key, or None.

    The server lists no deleted ones, so those are found only if a claim names them.
    """
    claim = await Claim.read(collection.api, collection.envelope, key, owner)
    if (holder := claim.state.get("holder")) and (head := await collection.find(holder)):
        return head
    namesakes = await live_with_key(collection, key, owner)
    return next((raw for raw in namesakes if raw["user_id"] == owner), None)


async def live_with_key(collection: Collection, key: str, owner: str | None) -> list[Json]:
    """Return everyone's live memories or skills with this key, and the owner's archived ones."""
    api = collection.api
    if collection.envelope == "memory":
        return [raw async for raw in list_all(api, [owner]) if raw["logical_key"] == key]
    query = {"name": key, "include_shadowed": True, "include_global": False}
    return await json_pager(api, collection.route, "skills", query, MAX_PAGE, MAX_PAGE).collect()
