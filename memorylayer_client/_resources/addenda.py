"""Appending to each skill only those addenda that the caller may see.

An addendum is a memory that names a skill. The server appends every user's addenda to the skill's
body. So a body that has any is read again without them, and the right ones are appended here, in
the server's layout.
"""

import attrs

from .._core.api import Api
from .._core.offsets import json_pager
from .._core.revisions import Collection, Json
from .._memory.lineage import Lineage
from .._memory.requests import MAX_LISTED, ROUTE
from .ownership import reading_user

# The server uses the same heading and the same limit.
_HEADING = "## Learned Addenda"
_MAX_ADDENDA = 25


async def with_visible_addenda(api: Api, skills: list[Json]) -> list[Json]:
    """Return the skills, with only the addenda that are shared or the caller's own."""
    by_workspace: dict[str, list[Json]] = {}
    result = []
    for skill in skills:
        if _HEADING in skill["body"]:
            # The addenda of a global skill are in the global workspace.
            home = attrs.evolve(api, workspace=skill["workspace_id"])
            if home.workspace not in by_workspace:
                by_workspace[home.workspace] = await _visible_addenda(api, home)
            skill = await _recomposed(home, skill["id"], by_workspace[home.workspace])
        result.append(skill)
    return result


async def _visible_addenda(api: Api, home: Api) -> list[Json]:
    """Return the accepted addenda in `home` that the caller may see, newest first."""
    query = {"subtype": "skill_addendum"}
    listed = json_pager(home, ROUTE, "memories", query, MAX_LISTED, MAX_LISTED)
    accepted = [raw async for raw in listed if raw["metadata"].get("status") == "accepted"]
    user_id = await reading_user(api) if any(raw["user_id"] for raw in accepted) else None
    return [raw for raw in accepted if raw["user_id"] in (None, user_id)]


async def _recomposed(home: Api, skill_id: str, addenda: list[Json]) -> Json:
    """Return a skill whose body ends with those of `addenda` that name it, oldest first."""
    skill = await Collection(home, "/v1/skills", "skill").get(skill_id)
    newest = [raw for raw in addenda if raw["metadata"].get("skill_id") == skill_id][:_MAX_ADDENDA]
    if not newest:
        return skill
    # The server may have overwritten an addendum with another user's similar memory.
    lineage = Lineage(home)
    items = [_list_item((await lineage.as_written(raw))["content"]) for raw in reversed(newest)]
    sections = [skill["body"].rstrip(), _HEADING, "\n".join(items)]
    return skill | {"body": "\n\n".join(filter(None, sections))}


def _list_item(text: str) -> str:
    first, *rest = text.strip().splitlines() or [""]
    return "\n".join(line.rstrip() for line in [f"- {first}", *(f"  {line}" for line in rest)])
