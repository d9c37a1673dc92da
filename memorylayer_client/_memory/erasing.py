"""Deleting a memory so that the server keeps nothing of its text."""

import contextlib
import uuid

import attrs

from .._core.api import Api, ignore
from .._core.quirks import is_failed_memory_delete
from .._core.retry import retrying
from .._core.revisions import Json, contend
from .._errors import NotFoundError, ServerError
from .requests import ROUTE, memories, overwrite
from .writing import revise

_LINKS = ROUTE + "/{id}/associations"
# The server goes on linking a new memory to its neighbours for a moment.
_ATTEMPTS = 4


async def delete(api: Api, memory_id: str, *, hard: bool = False) -> None:
    request = api.request("DELETE", ROUTE + "/{id}", memory_id, query={"hard": hard or None})
    with contextlib.suppress(NotFoundError):  # An attempt whose reply was lost has deleted it.
        await (api.once if hard else api.call)(request, ignore)


async def erase(api: Api, memory_id: str) -> str | None:
    """Erase one memory with its revisions. If the server refuses, forget it and return why."""
    head = await contend(api, "restoring a memory to erase it", lambda: _revive(api, memory_id))
    if head is None:
        return None
    if head["deleted_at"]:
        return f"{memory_id} has no key and another client deleted it, so no request reaches it"

    async def attempt() -> None:
        await _unlink(api, memory_id)
        await delete(api, memory_id, hard=True)

    policy = attrs.evolve(api.retry, attempts=min(api.retry.attempts, _ATTEMPTS))
    try:
        await retrying(policy, f"erasing memory {memory_id}", attempt)
    except ServerError as error:
        if not is_failed_memory_delete(error):
            raise
        await contend(api, "blanking a memory", lambda: _blank(api, memory_id))
        return (
            f"the server will not delete {memory_id}, as when it has recorded that the memory "
            "contradicts another. It is blanked and forgotten, but its summary remains"
        )
    return None


async def _revive(api: Api, memory_id: str) -> Json | None:
    """Return the head, live if it can be. The server erases only a live memory."""
    head = await memories(api).find(memory_id)
    if head is None or not head["deleted_at"] or head["logical_key"] is None:
        return head
    return (await memories(api).change("POST", memory_id, "/restore", etag=head["etag"])).resource


async def _unlink(api: Api, memory_id: str) -> None:
    """Delete the memory's associations, each of which makes the database refuse to drop it."""
    links = await api.call(
        api.request("GET", _LINKS, memory_id),
        lambda reply: [str(link["id"]) for link in reply["associations"]],
    )
    for link in links:
        with contextlib.suppress(NotFoundError):
            await api.call(api.request("DELETE", _LINKS + "/{link}", memory_id, link), ignore)


async def _blank(api: Api, memory_id: str) -> None:
    """Overwrite what can be. The refused delete has removed the revisions already."""
    head = await overwrite(api, memory_id, {"metadata": {}})
    blank = f"erased {uuid.uuid4().hex}"
    head = await revise(api, head, content=blank, tags=[], refinement_metadata={})
    if head["logical_key"] is None:
        await delete(api, memory_id)
    else:
        # It removed the idempotency keys too. Unless this one is spent again, remembering the
        # same text would reach the insert with a taken key.
        await memories(api).change(
            "POST", memory_id, "/delete", etag=head["etag"], key=head["logical_key"]
        )
