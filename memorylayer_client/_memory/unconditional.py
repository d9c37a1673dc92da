"""Confirmed writes on the memory routes that take no ETag, and that ignore the workspace."""

import contextlib
import math
from collections.abc import Awaitable, Callable

from .._core.api import Api
from .._core.quirks import is_failed_change
from .._core.replies import ignore
from .._core.revisions import Json
from .._core.rollbacks import RolledBackError, commit, until_kept
from .._core.torn_writes import MEMORY_FIELDS, is_worth_resending
from .._errors import NotFoundError, ServerError
from .requests import ROUTE, memories

ITEM = ROUTE + "/{id}"


async def overwrite(api: Api, memory_id: str, fields: Json) -> Json:
    """Set some fields, whatever the memory's version."""
    if "content" in fields and len(fields) > 1:
        # The PostgreSQL edition drops the metadata and importance that come with a new text.
        await overwrite(api, memory_id, {"content": fields["content"]})
        fields = {name: value for name, value in fields.items() if name != "content"}
    request = api.request("PUT", ITEM, memory_id, body=fields)

    async def attempt() -> Json:
        made = await api.call(request, lambda reply: dict(reply["memory"]), is_worth_resending)
        if fields.keys().isdisjoint(MEMORY_FIELDS):
            # These make no revision, and the answer is read after the commit.
            is_kept = shows(made)
        else:
            head = await memories(api).get(memory_id)
            is_kept = head["etag"] == made["etag"] or head["revision"] > made["revision"]
        if not is_kept:
            raise RolledBackError(request)
        return made

    def shows(head: Json) -> bool:
        return all(_is_close(head[name], value) for name, value in fields.items())

    return await _write_until_kept(api, memory_id, attempt, shows)


def _is_close(stored: object, sent: object) -> bool:
    if isinstance(stored, float) and isinstance(sent, float):
        return math.isclose(stored, sent, rel_tol=1e-6)
    return stored == sent


async def delete(api: Api, memory_id: str) -> None:
    """Leave a tombstone in the memory's place."""
    request = api.request("DELETE", ITEM, memory_id)

    async def attempt() -> Json:
        try:
            await api.call(request, ignore, is_worth_resending)
        except NotFoundError:
            await commit(api)  # Another attempt has deleted it, and may still be under way.
        head = await memories(api).get(memory_id)
        if not head["deleted_at"]:
            raise RolledBackError(request)
        return head

    with contextlib.suppress(NotFoundError):  # Someone has erased it.
        await _write_until_kept(api, memory_id, attempt, lambda head: bool(head["deleted_at"]))


async def _write_until_kept(
    api: Api, memory_id: str, attempt: Callable[[], Awaitable[Json]], shows: Callable[[Json], bool]
) -> Json:
    """Repeat a write until it is kept, and finish any half-written change that is in its way."""

    async def mending_attempt() -> Json:
        try:
            return await attempt()
        except ServerError as error:
            is_in_doubt = isinstance(error, RolledBackError) or is_failed_change(error)
            if not (is_in_doubt and await memories(api).repair(memory_id)):
                raise
        head = await memories(api).get(memory_id)
        return head if shows(head) else await attempt()

    return await until_kept(api, f"changing memory {memory_id}", mending_attempt, is_failed_change)
