"""Finding all the threads that one user has in a workspace."""

from .._core.api import Api
from .._core.quirks import is_missing_thread, is_missing_workspace
from .._core.revisions import Json
from .._errors import NotFoundError
from .._resources.views import claims
from .draining import list_by_offset

_ROUTE = "/v1/threads"


async def note_expiring(api: Api, thread_id: str, user_id: str | None) -> None:
    """Note the id of a user's thread that will expire, so that `erase_user` can find it.

    SQLite lists no expired thread, but keeps it until a sweep that comes once an hour.
    """
    if user_id is not None:
        await claims.note_lead(api, "thread", thread_id, user_id)


async def threads_of(api: Api, user_id: str) -> list[Json]:
    """Return the records, archived and expired ones included, each sub-thread after its parent."""
    found: dict[str, Json] = {}

    async def add(records: list[Json]) -> None:
        for raw in records:
            if raw["user_id"] == user_id and raw["id"] not in found:
                found[raw["id"]] = raw
                await add(await _listed(api, raw["id"]))

    await add(await _listed(api, None))
    for thread_id in await claims.leads(api, "thread", user_id):
        if thread_id not in found:
            await add(await _even_if_expired(api, thread_id))
    return list(found.values())


async def _listed(api: Api, parent_id: str | None) -> list[Json]:
    query = {"include_hidden": True, "parent_thread": parent_id}
    try:
        return await list_by_offset(api, _ROUTE, "threads", query)
    except NotFoundError as error:
        if is_missing_workspace(error):
            return []
        raise


async def _even_if_expired(api: Api, thread_id: str) -> list[Json]:
    """Return the thread's raw record, if any. Only the restore route shows an expired thread."""
    request = api.request("POST", _ROUTE + "/{thread_id}/restore", thread_id)
    try:
        return await api.call(request, lambda reply: [reply["thread"]])
    except NotFoundError as error:
        if is_missing_thread(error):
            return []
        raise
