"""Where the server keeps each kind of resource, for both export and import."""

from .._core.api import Api
from .._core.offsets import json_pager
from .._core.revisions import MAX_PAGE, Collection, Json
from .._resources.refinement.kinds import KINDS

MCP_SERVERS = "/v1/mcp-servers"


def editable(api: Api, kind: str) -> Collection:
    """Return the collection for a kind, which is named as the refinement editor names it."""
    return KINDS[kind].collection(api)


def refinement_records(api: Api) -> Collection:
    return Collection(api, "/v1/refinement-records", "record", shows_deleted=False)


async def all_heads(collection: Collection, **query: object) -> list[Json]:
    return await collection.listing(dict, lambda raw: raw["id"], query).collect()


async def list_skills(api: Api, name: str | None = None) -> list[Json]:
    """Return every user's skills, newest first, without those of the global workspace."""
    query = {"name": name, "include_shadowed": True, "include_global": False}
    return await json_pager(api, "/v1/skills", "skills", query, MAX_PAGE, MAX_PAGE).collect()


async def list_mcp_servers(api: Api, *, secrets: bool, name: str | None = None) -> list[Json]:
    query = {"name": name, "include_shadowed": True, "reveal_secrets": secrets}
    return await json_pager(api, MCP_SERVERS, "mcp_servers", query, MAX_PAGE, MAX_PAGE).collect()
