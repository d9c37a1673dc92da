"""A skill's addenda: memories that the server appends to its body, whoever's they are."""

import attrs

from .._core.api import Api
from .._core.offsets import json_pager
from .._core.revisions import Collection, Json
from .._memory.requests import MAX_LISTED, ROUTE
from .readers import reading_user

# These two are the server's.
_HEADING = "## Learned Addenda"
_MOST_ADDENDA = 25


async def without_others_addenda(api: Api, skills: list[Json]) -> list[Json]:
    """Return the skills, with only the addenda that are shared or the caller's own."""
    accepted: dict[str, list[Json]] = {}
    result = []
    for skill in skills:
        if _HEADING in skill["body"]:
            home = attrs.evolve(api, workspace=skill["workspace_id"])
            if home.workspace not in accepted:
                accepted[home.workspace] = await _accepted(home)
            addenda = accepted[home.workspace]
            addenda = [raw for raw in addenda if raw["metadata"].get("skill_id") == skill["id"]]
            if any(raw["user_id"] is not None for raw in addenda):
                visible = None, await reading_user(api)
                addenda = [raw for raw in addenda if raw["user_id"] in visible]
                skill = await Collection(home, "/v1/skills", "skill").get(skill["id"])
                skill["body"] = _appended(skill["body"], addenda[:_MOST_ADDENDA][::-1])
        result.append(skill)
    return result


async def _accepted(api: Api) -> list[Json]:
    """Return everyone's, newest first."""
    query = {"subtype": "skill_addendum"}
    addenda = json_pager(api, ROUTE, "memories", query, MAX_LISTED, MAX_LISTED)
    return [raw async for raw in addenda if raw["metadata"].get("status") == "accepted"]


def _appended(body: str, addenda: list[Json]) -> str:
    if not addenda:
        return body
    items = ["- " + raw["content"].strip().replace("\n", "\n  ") for raw in addenda]
    return "\n\n".join(filter(None, [body.rstrip(), _HEADING, "\n".join(items)]))
