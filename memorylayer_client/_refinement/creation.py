"""Creating a memory or a skill without ever sending a duplicate to the database.

There a duplicate key rolls back the connection that all requests share, and with it other clients'
writes. So the key is looked for first, and racers share an idempotency key made from it, which the
server checks before the insert. The operation's own id goes in the metadata instead, so that a
repeat of it is a replay and another operation is a conflict.
"""

from .._core.ids import digest
from .._core.offsets import json_pager
from .._core.revisions import CREATE_MARK, MAX_PAGE, Collection, Json, Written
from .._errors import ConflictError
from .._memory.requests import list_memories, memory_owner

_KEY_PREFIX = "create-once-"


async def create_once(collection: Collection, name: str, body: Json, operation: str) -> Written:
    holder, namespace = await _find(collection, name)
    taken = ConflictError(409, f"{collection.envelope} {name!r} exists", "POST", collection.route)
    key = _KEY_PREFIX + digest(name, namespace)
    if holder is not None:
        history = await collection.revisions(holder["id"], page_size=MAX_PAGE).collect()
        key = history[-1]["operation_id"] if history else ""
        if not key.startswith(_KEY_PREFIX):
            raise taken
    marked = body | {"metadata": {**body.get("metadata", {}), CREATE_MARK: operation}}
    try:
        return await collection.create(marked, key=key)
    except ConflictError:
        detail = f"{taken.detail}, or was deleted and can be restored"
        raise ConflictError(409, detail, "POST", collection.route) from None


async def _find(collection: Collection, name: str) -> tuple[Json | None, list[str]]:
    """Return the live resource that holds this key, and what sets the caller's keys apart."""
    api = collection.api
    if collection.envelope == "skill":
        query = {"name": name, "include_shadowed": True, "include_global": False}
        skills = json_pager(api, collection.route, "skills", query, MAX_PAGE, MAX_PAGE)
        return next(iter([raw async for raw in skills if raw["user_id"] is None]), None), []
    # Each user has their own memory keys, and the server has no filter by key.
    alike = [raw async for raw in list_memories(api) if raw["logical_key"] == name]
    owner = await memory_owner(api, alike[0]) if alike else api.user_id
    holder = next((raw for raw in alike if raw["user_id"] == owner), None)
    return holder, [api.user_id] if api.user_id else sorted(str(raw["user_id"]) for raw in alike)
