"""Deleting a memory so that the server keeps nothing of its text.

On SQLite a hard delete removes the revisions, then the memory, then its search entry. Another
client's rollback can undo any of those alone, and no request reaches what is left of a memory that
has gone. So the text is removed while the memory is still there to be checked:

1. The memory is blanked, which replaces its search entry.
2. It is deleted while a link refers to it. That fails, but only after the revisions have gone.
3. It is unlinked and deleted.

A record that the memory contradicts another fails the last step for good. The blank row then stays.
"""

import contextlib
import uuid

import attrs

from .._core.api import Api
from .._core.quirks import is_failed_memory_delete
from .._core.replies import ignore
from .._core.retry import is_transient, retrying
from .._core.revisions import Json, retry_on_conflict
from .._core.rollbacks import RolledBackError, amid_commits, commit, until_kept
from .._errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    ServerError,
)
from .._resources.views.claims import note_holder
from .._transport.protocol import Request
from . import marks
from .requests import LINKS, links_of, memories
from .unconditional import ITEM, delete, overwrite
from .writing import revise

# The server goes on linking a new memory to its neighbours for a moment.
_ATTEMPTS = 4
# In a link's metadata, it says that the target was made only for step 2.
_ANCHOR = "memorylayer_client.anchor"


def is_erased(head: Json) -> bool:
    """Whether it is only the blank row of a memory that the server would not delete."""
    return bool(head["deleted_at"]) and marks.is_blanked(head) and not marks.has_summary(head)


async def erase(api: Api, memory_id: str) -> str | None:
    """Erase a memory with its revisions. Return None, or the reason why some text stays."""

    async def attempt() -> str | None:
        head = await _revive(api, memory_id)
        if head is None or is_erased(head):
            return None
        if head["deleted_at"]:
            return f"{memory_id} has no key and another client deleted it, so no request reaches it"
        try:
            await _require_right_to_delete(api, memory_id)
            await _remove_text(api, head)
            return (
                None
                if await _remove_row(api, memory_id)
                else await _leave_blank_row(api, memory_id)
            )
        except NotFoundError as error:
            # It has gone: by step 2 on PostgreSQL, or by another call that may be under way.
            await commit(api)
            if await memories(api).find(memory_id):
                raise RolledBackError(_hard_delete(api, memory_id)) from error
            return None

    label = f"erasing memory {memory_id}"
    return await until_kept(api, label, lambda: retry_on_conflict(api, label, attempt))


async def erase_each(api: Api, memory_ids: list[str]) -> list[str]:
    """Erase these memories in order, and return a sentence for each one whose text stays."""
    return [why for memory_id in memory_ids if (why := await erase(api, memory_id))]


def _hard_delete(api: Api, memory_id: str) -> Request:
    return api.request("DELETE", ITEM, memory_id, query={"hard": True})


async def _revive(api: Api, memory_id: str) -> Json | None:
    """Undelete a hidden memory if possible and return it, since only a live one can be erased."""
    head = await memories(api).find(memory_id)
    if head is None or not head["deleted_at"] or head["logical_key"] is None or is_erased(head):
        return head
    return (await memories(api).change("POST", memory_id, "/restore", etag=head["etag"])).resource


async def _require_right_to_delete(api: Api, memory_id: str) -> None:
    """Raise if the caller may not delete. The server checks that before it misses the ETag."""
    with contextlib.suppress(InvalidRequestError):
        await api.call(api.request("POST", ITEM + "/delete", memory_id), ignore)


async def _remove_text(api: Api, head: Json) -> None:
    """Take steps 1 and 2, unless the caller lacks a right that only they need."""
    memory_id = head["id"]
    with contextlib.suppress(PermissionDeniedError):
        anchor_id = await _link(api, head)
        try:
            if await _newest_revision(api, memory_id) > head["revision"]:
                await _drop_revisions(api, memory_id)  # A half-written change fails any other.
            if not marks.is_blanked(head):
                await overwrite(api, memory_id, {"content": marks.blank(memory_id)})
            await _drop_revisions(api, memory_id)
        except NotFoundError:
            if anchor_id:
                await _remove_row(api, anchor_id)  # The link that leads to it has gone.
            raise


async def _link(api: Api, head: Json) -> str | None:
    """Make sure that a link refers to the memory. Return the id of any anchor made for it."""
    if await links_of(api, head["id"]):
        return None
    anchor_id = await _create_anchor(api, head)
    link = {"target_id": anchor_id, "relationship": "similar_to", "metadata": {_ANCHOR: True}}
    request = api.request("POST", ITEM + "/associate", head["id"], body=link)

    async def attempt() -> None:
        # A repeat is a 500, and the server takes a memory that has gone for bad input.
        with contextlib.suppress(ServerError, InvalidRequestError):
            await api.without_retries(request, ignore)
        if not await links_of(api, head["id"]):
            await api.call(api.request("GET", ITEM, head["id"]), ignore)
            raise RolledBackError(request)

    try:
        await until_kept(api, f"linking memory {head['id']}", attempt, is_transient)
    except (NotFoundError, PermissionDeniedError):
        await _remove_row(api, anchor_id)
        raise
    return anchor_id


async def _create_anchor(api: Api, head: Json) -> str:
    async def create(key: str) -> str:
        body = {"logical_key": key, "content": marks.placeholder(key), "type": "working"}
        made = await memories(api).create(body | {"user_id": head["user_id"]}, key=key)
        return str(made.resource["id"])

    try:
        return await create(f"anchor/{head['id']}")  # A repeat finds what an earlier call left.
    except ConflictError:
        return await create(f"anchor/{uuid.uuid4().hex}")


async def _newest_revision(api: Api, memory_id: str) -> int:
    newest = (await memories(api).revisions(memory_id, page_size=1).page()).items
    return int(newest[0]["revision"]) if newest else 0


async def _drop_revisions(api: Api, memory_id: str) -> None:
    """Send a delete that is bound to fail. Raise `NotFoundError` if the memory has gone."""
    request, was_undone = _hard_delete(api, memory_id), False

    async def attempt() -> None:
        nonlocal was_undone
        try:
            await (
                amid_commits(api, request) if was_undone else api.without_retries(request, ignore)
            )
        except ServerError as error:
            if not is_failed_memory_delete(error):
                raise
            await commit(api)  # The failed request has neither committed nor rolled back.
        if was_undone := bool(await _newest_revision(api, memory_id)):
            raise RolledBackError(request)

    await until_kept(api, f"erasing the revisions of memory {memory_id}", attempt, is_transient)


async def _remove_row(api: Api, memory_id: str) -> bool:
    """Take step 3, and say whether the server allowed it."""
    request, label = _hard_delete(api, memory_id), f"deleting memory {memory_id}"
    anchors = set()

    async def attempt() -> None:
        links = await links_of(api, memory_id)
        for link in links:
            if _ANCHOR in link["metadata"] and link["target_id"] != memory_id:
                anchors.add(link["target_id"])
            with contextlib.suppress(NotFoundError):
                unlink = api.request("DELETE", LINKS + "/{link}", memory_id, link["id"])
                await api.call(unlink, ignore)
        try:
            await api.without_retries(request, ignore)
        except NotFoundError:
            await commit(api)  # Another attempt has deleted it, and may still be under way.
        except ServerError as error:
            if is_failed_memory_delete(error) and await links_of(api, memory_id):
                raise RolledBackError(request) from None
            raise
        if await memories(api).find(memory_id):
            raise RolledBackError(request)

    def is_worth_repeating(error: BaseException) -> bool:
        return is_transient(error) and not isinstance(error, RolledBackError)

    policy, is_removed = attrs.evolve(api.retry, attempts=min(api.retry.attempts, _ATTEMPTS)), True
    try:
        await until_kept(api, label, lambda: retrying(policy, label, attempt, is_worth_repeating))
    except ServerError as error:
        if not is_failed_memory_delete(error):
            raise
        is_removed = False
    for anchor_id in anchors:
        await _remove_row(api, anchor_id)
    return is_removed


async def _leave_blank_row(api: Api, memory_id: str) -> str | None:
    """Blank the rest of a row that cannot be deleted, and hide it unless its summary remains."""
    head = await overwrite(api, memory_id, {"metadata": {}})
    key = head["logical_key"]
    # The failed delete has removed the idempotency keys. Unless `remember`'s is spent again, the
    # same text would reach the insert with a taken key. Pinned, the row stays in the server's list.
    blank: Json = {"content": marks.blank(memory_id), "tags": [], "refinement_metadata": {}}
    spent = key if marks.is_remembered(head) else None
    head = await revise(api, head, key=spent, **blank, pinned=True)
    if not marks.has_summary(head):
        if key is not None and spent is None:
            await note_holder(api, "memory", key, head)
        await delete(api, memory_id)
        # The server's LLM may have been at work on a summary until now.
        if is_erased(await memories(api).get(memory_id)):
            return None
    return (
        f"the server will not delete {memory_id}, as when it has recorded that the memory "
        "contradicts another. It is blanked, but its summary remains"
    )
