"""Exporting skills, notes, specifications, refinement records, views and MCP servers."""

from collections.abc import AsyncIterator
from typing import Any

from ..._core.create_mark import without_create_mark
from ..._core.ids import is_addressable
from ..._core.revisions import Json
from ..._errors import NotFoundError, ReplyTooLargeError
from ..._resources.refinement.records import owner_of
from ..._resources.views import claims, routes
from .. import _collections, _skill_files
from .._records import (
    OBSERVATION_FIELDS,
    McpServerRecord,
    NoteRecord,
    Omission,
    RefinementStep,
    Resource,
    SkillRecord,
    SpecificationRecord,
    ViewRecord,
)
from .._report import names
from .scope import ExportScope


def _fields(kind: type[Resource], raw: Json, key_field: str) -> dict[str, Any]:
    content = {name: raw[name] for name in kind.FIELDS}
    return {
        "id": raw["id"],
        "etag": raw.get("etag"),
        "user_id": raw.get("user_id"),
        "key": raw[key_field],
        "content": content | {"metadata": without_create_mark(raw["metadata"])},
    }


async def skills(scope: ExportScope) -> AsyncIterator[SkillRecord | Omission]:
    api = scope.caller.api
    for raw in reversed(await _collections.list_skills(api)):
        if not scope.covers(raw["user_id"]):
            continue
        files = []
        for path, listed in (await _skill_files.list_files(api, raw["id"])).items():
            try:
                files.append(await _skill_files.read_file(api, raw["id"], listed))
            except (ValueError, ReplyTooLargeError) as error:
                yield Omission(
                    reason=f"file {path!r} of skill {raw['name']!r} is left out: {error}"
                )
        yield SkillRecord(**_fields(SkillRecord, raw, "name"), files=files)


async def notes_and_specifications(scope: ExportScope) -> AsyncIterator[Resource]:
    for kind in (NoteRecord, SpecificationRecord) if scope.shared else ():
        for raw in reversed(await _collections.editable(scope.caller.api, kind.kind).heads(None)):
            yield kind(**_fields(kind, raw, "key"))


async def refinement_records(scope: ExportScope) -> AsyncIterator[RefinementStep]:
    """Yield the records oldest first, so that each follows those that it refers to."""
    records = _collections.refinement_records(scope.caller.api)
    for raw in reversed(await _collections.all_heads(records)):
        owner = owner_of(raw)
        if isinstance(owner, str | None) and scope.covers(owner):
            yield RefinementStep(**_fields(RefinementStep, raw | {"user_id": owner}, "key"))


async def views(scope: ExportScope) -> AsyncIterator[ViewRecord | Omission]:
    api = scope.caller.api
    try:
        heads = await routes.views(api).heads(None) if scope.shared else []
    except NotFoundError:
        return  # Only a companion of the workspace exists.
    for raw in reversed(heads):
        # Claims point to this server's ids, and an import makes its own.
        if (name := raw["view_id"]) == claims.VIEW_ID:
            continue
        if not is_addressable(name):
            yield Omission(reason=f"view {name!r} is left out: no URL can name it")
            continue
        seen = reversed(await routes.observations(api, name).heads(None))
        observations = [{field: one[field] for field in OBSERVATION_FIELDS} for one in seen]
        yield ViewRecord(**_fields(ViewRecord, raw, "view_id"), observations=observations)


async def mcp_servers(
    scope: ExportScope, *, secrets: bool
) -> AsyncIterator[McpServerRecord | Omission]:
    """Yield the MCP servers only if `secrets` is set, since a URL or an argument may hold a key."""
    listed = await _collections.list_mcp_servers(scope.caller.api, secrets=secrets)
    covered = [raw for raw in reversed(listed) if scope.covers(raw["user_id"])]
    if secrets:
        for raw in covered:
            yield McpServerRecord(**_fields(McpServerRecord, raw, "name"))
    elif covered:
        yield Omission(
            reason=f"the MCP servers {names([raw['name'] for raw in covered])} are left out, as "
            "they may hold secrets; to write them, pass secrets=True or --secrets"
        )
