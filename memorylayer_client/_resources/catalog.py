"""The skills and MCP servers that an agent may use in a workspace."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Literal

import anyio
import attrs

from .._core.api import Api, Client
from .._core.converter import decode, unstructure
from .._core.create_mark import without_create_mark
from .._core.identity import has_user
from .._core.ids import digest
from .._core.offsets import json_pager
from .._core.revisions import MAX_PAGE, Json
from .addenda import with_visible_addenda
from .ownership import reading_user

_SOURCE_RANK = {"server": 0, "mirrored": 1, "filesystem": 2}


class _Secrets(Mapping[str, str]):
    """A mapping whose repr shows its keys and hides its values."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict.fromkeys(self._values, "***"))


def _as_secrets(values: Mapping[str, str]) -> Mapping[str, str]:
    return _Secrets(values)


@attrs.frozen(kw_only=True)
class Skill:
    """Instructions, in `body`, that an agent loads when `description` fits its task."""

    id: str
    """The server's id, for an edit's `resource_id`."""
    name: str
    """What the agent calls it by."""
    description: str
    """When to use it."""
    version: str
    """The author's version label."""
    body: str
    """The instructions, followed by the accepted addenda that are shared or the caller's own.

    `RefinementResourceEditor.get` gives the instructions alone, which is what an edit needs.
    """
    allowed_tools: tuple[str, ...]
    """The tools that it may use, each once. An entry such as `Bash(git add:*)` stays whole."""
    license: str | None
    """The terms of its use."""
    compatibility: str | None
    """What it needs of its surroundings."""
    metadata: dict[str, Any]
    """Whatever its author attached."""
    workspace_id: str
    """Where it is kept: this workspace, or "_global"."""
    etag: str
    """Names this version, for an edit's `expected_etag`. Addenda do not change it."""
    bundle_hash: str
    """A digest of its files."""


@attrs.frozen(kw_only=True)
class McpServer:
    """How to reach an MCP server: a `command` for stdio, and a `url` for the others.

    `env` and `headers` hold the real values. The repr hides those, and also `args` and `url`,
    since keys are often passed there.
    """

    id: str
    """The server's id for this entry."""
    name: str
    """What the agent calls it by."""
    description: str | None
    """What it offers."""
    transport: Literal["stdio", "http", "sse", "streamable-http"]
    """How to talk to it."""
    command: str | None
    """The program to start, for stdio."""
    args: tuple[str, ...] = attrs.field(repr=False)
    """That program's arguments."""
    env: Mapping[str, str] = attrs.field(converter=_as_secrets)
    """That program's environment variables."""
    url: str | None = attrs.field(repr=False)
    """Where it listens, unless it is stdio."""
    headers: Mapping[str, str] = attrs.field(converter=_as_secrets)
    """What to send with each request to `url`."""
    metadata: dict[str, Any]
    """Whatever its author attached."""
    updated_at: datetime
    """When it last changed."""


@attrs.frozen(kw_only=True)
class Catalog:
    """Skills and MCP servers, each sorted by name. `revision` changes when any of them does."""

    skills: tuple[Skill, ...]
    """The enabled skills."""
    mcp_servers: tuple[McpServer, ...]
    """The enabled MCP servers that have a command or a URL."""
    revision: str
    """A digest to compare with an earlier load's."""


def _split_tools(text: str) -> list[str]:
    """Return each tool once. Commas and spaces separate tools, except inside parentheses."""
    tools, depth = [""], 0
    for char in text:
        if depth == 0 and (char == "," or char.isspace()):
            tools.append("")
        else:
            depth = max(depth + (char == "(") - (char == ")"), 0)
            tools[-1] += char
    return [tool for tool in dict.fromkeys(tools) if tool]


def _in_effect(entries: list[Json], user_id: str | None) -> list[Json]:
    """Return the first-ranked entry of each name, unless it is disabled, sorted by name."""

    def rank(raw: Json) -> tuple[bool, bool, int, float]:
        return (
            raw["user_id"] is None,
            raw["workspace_id"] == "_global",
            _SOURCE_RANK.get(raw["source_mode"], len(_SOURCE_RANK)),
            -datetime.fromisoformat(raw["updated_at"]).timestamp(),
        )

    best: dict[str, Json] = {}
    for raw in sorted(entries, key=rank):
        if raw["user_id"] in (None, user_id):
            best.setdefault(raw["name"], raw)
    return [raw for _, raw in sorted(best.items()) if raw["enabled"]]


async def _load(api: Api, route: str, envelope: str, query: Json) -> list[Json]:
    # The server would choose among entries of one name within each page, so ask it for them all.
    query = {**query, "include_shadowed": True}
    entries = await json_pager(api, route, envelope + "s", query, MAX_PAGE, MAX_PAGE).collect()
    return _in_effect(entries, await _callers_user_id(api, route, envelope, entries))


async def _callers_user_id(api: Api, route: str, envelope: str, entries: list[Json]) -> str | None:
    """Return the user whose own entries count. The server lists every user's."""
    owned_names = {raw["user_id"]: raw["name"] for raw in entries if raw["user_id"] is not None}
    if not owned_names:
        return None
    user_id = await reading_user(api)
    if user_id is None and await has_user(api):
        # This user may only read. The server resolves a name to their own entry, if they have one.
        for name in set(owned_names.values()):
            request = api.request("POST", f"{route}/resolve", body={"name": name})
            if user_id := await api.call(request, lambda r: (r[envelope] or {}).get("user_id")):
                break
    return user_id


def _skill(raw: Json) -> Skill:
    tools, metadata = _split_tools(raw["allowed_tools"] or ""), without_create_mark(raw["metadata"])
    fields = raw | {"allowed_tools": tools, "metadata": metadata}
    return decode(fields, Skill, f"skill {raw['name']!r}")


def _is_launchable(server: McpServer) -> bool:
    return bool(((server.command if server.transport == "stdio" else server.url) or "").strip())


class CatalogProvider(Client):
    """Loads the skills and the MCP servers that the caller may use in a workspace.

    Of entries with one name, the calling user's own comes first, then the workspace's, and then a
    global skill. If the first is disabled, the catalog has none of them. Other users' entries are
    left out. So are global MCP servers, which the server does not list.
    """

    async def load(self) -> Catalog:
        """Return the enabled skills and the MCP servers that can be launched. Nothing is cached."""
        found: dict[str, list[Json]] = {}

        async def fetch(route: str, envelope: str, query: Json) -> None:
            found[envelope] = await _load(self._api, route, envelope, query)

        failure = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(fetch, "/v1/skills", "skill", {"include_addenda": True})
                tasks.start_soon(fetch, "/v1/mcp-servers", "mcp_server", {"reveal_secrets": True})
        except ExceptionGroup as group:
            failure = group.exceptions[0]
        if failure is not None:
            raise failure
        skills = tuple(map(_skill, await with_visible_addenda(self._api, found["skill"])))
        servers = [decode(r, McpServer, f"MCP server {r['name']!r}") for r in found["mcp_server"]]
        servers = list(filter(_is_launchable, servers))
        # An MCP server's time of change stands for its fields, so that no secret is hashed.
        stamps = [(server.id, server.updated_at.isoformat()) for server in servers]
        revision = digest(list(map(unstructure, skills)), stamps)
        return Catalog(skills=skills, mcp_servers=tuple(servers), revision=revision)
