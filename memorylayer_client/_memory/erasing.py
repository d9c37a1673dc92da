"""Deleting a memory so that the server keeps nothing of its text."""

import contextlib
import uuid

import attrs

from .._core.api import Api, ignore
from .._core.confirming import RolledBackError, commit, until_kept
from .._core.quirks import is_failed_memory_delete, is_spent_idempotency_key
from .._core.retry import is_transient, retrying
from .._core.revisions import Json, contend
from .._errors import APIError, NotFoundError, ServerError
from .requests import ROUTE, memories
from .unconditional import ITEM, delete, overwrite
from .writing import revise

_LINKS = ITEM + "/associations"
# The server goes on linking a new memory to its neighbours for a moment.
_ATTEMPTS = 4


async def erase(api: Api, memory_id: str) -> str | None:
    """Erase one memory with its revisions. If the server refuses, forget it and return why."""
    label = f"erasing memory {memory_id}"
    head = await contend(api, label, lambda: _revive(api, memory_id))
    if head is None:
        return None
    if head["deleted_at"]:
        return f"{memory_id} has no key and another client deleted it, so no request reaches it"

    request = api.request("DELETE", ITEM, memory_id, query={"hard": True})

    async def attempt() -> None:
        unlinked = await _unlink(api, memory_id)
        try:
            await api.once(request, ignore)
        except NotFoundError:
            await commit(api)  # Another attempt has deleted it, and may still be under way.
        except ServerError as error:
            if is_failed_memory_delete(error) and unlinked & await _links(api, memory_id):
                raise RolledBackError(request) from None
            raise
        if await contend(api, label, lambda: _revive(api, memory_id)) is not None:
            raise RolledBackError(request)

    policy = attrs.evolve(api.retry, attempts=min(api.retry.attempts, _ATTEMPTS))

    def is_worth_repeating(error: BaseException) -> bool:
        return is_transient(error) and not isinstance(error, RolledBackError)

    try:
        await until_kept(api, label, lambda: retrying(policy, label, attempt, is_worth_repeating))
    except ServerError as error:
        if not is_failed_memory_delete(error):
            raise
        await contend(api, "blanking a memory", lambda: _blank(api, memory_id))
        return (
            f"the server will not delete {memory_id}, as when it has recorded that the memory "
            "contradicts another. It is blanked and forgotten, but its summary remains"
        )
    return None


async def erase_and_check(api: Api, memory_id: str) -> str | None:
    """Like `erase`, and also say if a rollback has kept the revisions of the deleted memory.

    The server deletes those first, and shows them only while it has the memory. But each has an
    idempotency key, which is refused for as long as the revision is there.
    """
    try:
        newest = (await memories(api).revisions(memory_id, page_size=1).page()).items
    except NotFoundError:
        newest = ()
    if (refusal := await erase(api, memory_id)) or not newest:
        return refusal
    # The server looks the key up before it refuses the blank text.
    blank = {"content": " ", "type": "semantic", "logical_key": "never-stored"}
    headers = {"idempotency-key": newest[0]["operation_id"], "if-none-match": "*"}
    try:
        await api.call(
            api.request("POST", ROUTE, body=blank, headers=headers), ignore, _is_unanswered
        )
    except APIError as error:
        if is_spent_idempotency_key(error):
            return f"{memory_id} is deleted, but another client's rollback has kept its revisions"
    return None


def _is_unanswered(error: BaseException) -> bool:
    # An embedding service may fail on a blank text, which is after the key was looked up.
    return is_transient(error) and getattr(error, "status", None) != 500


async def _revive(api: Api, memory_id: str) -> Json | None:
    """Return the head, live if it can be. The server erases only a live memory."""
    head = await memories(api).find(memory_id)
    if head is None or not head["deleted_at"] or head["logical_key"] is None:
        return head
    return (await memories(api).change("POST", memory_id, "/restore", etag=head["etag"])).resource


async def _links(api: Api, memory_id: str) -> set[str]:
    return await api.call(
        api.request("GET", _LINKS, memory_id),
        lambda reply: {str(link["id"]) for link in reply["associations"]},
    )


async def _unlink(api: Api, memory_id: str) -> set[str]:
    """Delete and return the associations, each of which makes the database keep the memory."""
    links = await _links(api, memory_id)
    for link in links:
        with contextlib.suppress(NotFoundError):
            await api.call(api.request("DELETE", _LINKS + "/{link}", memory_id, link), ignore)
    return links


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
