"""Erasing a user's skills as far as the server allows: no request removes a revision."""

import hashlib
from functools import partial
from urllib.parse import quote

import attrs

from .._core.api import Api
from .._core.replies import ignore
from .._core.revisions import Json, retry_on_conflict
from .._core.torn_writes import RepairingCollection
from .._resources.views import claims
from .draining import describe, drain, list_by_offset

_ROUTE = "/v1/skills"
_FILES = _ROUTE + "/{id}/files"
# The `bundle_hash` of a skill that never had a file, and of one that has none left.
_NO_FILES = "", hashlib.sha256().hexdigest()


def _skills(api: Api) -> RepairingCollection:
    return RepairingCollection(api, _ROUTE, "skill")


async def erase_skills(api: Api, user_id: str) -> list[str]:
    """Delete the user's skills and erase their files, and return what is left."""
    heads, with_files = await _skills_of(api, user_id), []
    for head in heads:
        # No list shows a deleted skill, so without this note a later call could not name it.
        await claims.note_holder(api, "skill", head["name"], head)
        skill_id = head["id"]
        if not head["deleted_at"] or head["bundle_hash"] not in _NO_FILES:
            await _set_deleted(api, skill_id, False)  # Only a live skill's files can be reached.
            if await drain(partial(_files, api, skill_id), partial(_delete_file, api, skill_id)):
                with_files.append(skill_id)
            await _set_deleted(api, skill_id, True)
    label = "the revisions, which no request removes, of the deleted skills"
    return describe(label, [head["id"] for head in heads]) + describe("files of", with_files)


async def _skills_of(api: Api, user_id: str) -> list[Json]:
    """Return the heads of the user's skills, with those that an editor or an erasure deleted."""
    query = {"include_shadowed": True, "include_global": False}
    heads = {raw["id"]: raw for raw in await list_by_offset(api, _ROUTE, "skills", query)}
    for holder in await claims.holders(api):
        is_unlisted_skill = holder.startswith("skl_") and holder not in heads
        if is_unlisted_skill and (head := await _skills(api).find(holder)):
            heads[holder] = head
    return [raw for raw in heads.values() if raw["user_id"] == user_id]


async def _files(api: Api, skill_id: str) -> list[Json]:
    return await api.call(
        api.request("GET", _FILES, skill_id),
        lambda reply: [{"id": raw["path"]} for raw in reply["files"]],
    )


async def _delete_file(api: Api, skill_id: str, file: Json) -> None:
    # The path has slashes, and with a segment such as ".." it would name another route.
    if {"", ".", ".."}.isdisjoint(file["id"].split("/")):
        request = api.request("DELETE", _FILES, skill_id)
        await api.call(attrs.evolve(request, path=f"{request.path}/{quote(file['id'])}"), ignore)


async def _set_deleted(api: Api, skill_id: str, is_deleted: bool) -> None:
    async def attempt() -> None:
        head = await _skills(api).find(skill_id)
        if head is not None and bool(head["deleted_at"]) != is_deleted:
            action = "/delete" if is_deleted else "/restore"
            await _skills(api).change("POST", skill_id, action, etag=head["etag"])

    await retry_on_conflict(api, f"erasing skill {skill_id}", attempt)
