"""Definitions of the subagents that a workspace offers."""

from datetime import datetime
from typing import Any, Literal, get_args

import attrs

from .._core.converter import decode
from .._core.heads import HeadsProvider
from .._core.revisions import Json
from .._errors import DecodeError

_PermissionMode = Literal["inherit", "ask", "allow", "read_only"]
_MAX_INSTRUCTION_BYTES = 64 * 1024


@attrs.frozen(kw_only=True)
class AgentSpecification:
    """A subagent: `key` is its type and `instructions` its prompt. `max_turns` 0 means unset."""

    id: str
    """The server's id, for an edit's `resource_id`."""
    key: str
    """The subagent's type, unique in the workspace."""
    name: str
    """Its name for people."""
    description: str
    """What it does."""
    instructions: str
    """Its system prompt."""
    invocation_guidance: str
    """When to call it, or empty."""
    model: str
    """The model to run it on, or empty for the caller's choice."""
    max_turns: int
    """The most turns that it may take, or 0 for the caller's choice."""
    allowed_tools: tuple[str, ...]
    """The tools that it may use."""
    denied_tools: tuple[str, ...]
    """The tools that it must not use."""
    skills: tuple[str, ...]
    """The names of the skills that it gets."""
    mcp_servers: tuple[str, ...]
    """The names of the MCP servers that it gets."""
    permission_mode: _PermissionMode
    """How its tool calls are approved."""
    exec_policy_hint: str
    """Advice for the host on how to run its commands."""
    background: bool
    """Whether its caller goes on without waiting."""
    metadata: dict[str, Any]
    """Whatever its author attached."""
    revision: int
    """How many times it has been written."""
    etag: str
    """Names this version, for an edit's `expected_etag`."""
    updated_at: datetime
    """When it last changed."""

    @property
    def full_description(self) -> str:
        """The description, with any guidance on a "When to use:" line, for the calling agent."""
        guidance = self.invocation_guidance.strip()
        return f"{self.description}\nWhen to use: {guidance}" if guidance else self.description


def load_fault(fields: Json) -> str | None:
    """Return why no loader, here or in Go, takes an enabled specification with these fields."""
    texts = [fields[name] for name in ("name", "description", "instructions")]
    version, mode = fields.get("schema_version", 1), fields.get("permission_mode", "inherit")
    faults = {
        f"it has schema version {version}, and only 1 is known": version != 1,
        "its name, description or instructions are blank": not all(map(str.strip, texts)),
        f"its instructions are over {_MAX_INSTRUCTION_BYTES} bytes": (
            len(fields["instructions"].encode()) > _MAX_INSTRUCTION_BYTES
        ),
        "max_turns is negative": fields.get("max_turns", 0) < 0,
        "its permission mode is unknown": mode not in get_args(_PermissionMode),
    }
    is_loaded = fields.get("enabled", True)
    return next((fault for fault, found in faults.items() if found and is_loaded), None)


def _specification(raw: Json) -> AgentSpecification:
    name = f"agent specification {raw.get('key')!r}"
    if raw.get("schema_version") != 1:
        raise DecodeError(f"{name} has schema version {raw.get('schema_version')}; only 1 is known")
    spec = decode(raw, AgentSpecification, name)
    if fault := load_fault(raw):
        raise DecodeError(f"{name} is invalid: {fault}")
    return spec


class AgentSpecificationProvider(HeadsProvider):
    """Loads a workspace's agent specifications. More than `max_items` raises `PageLimitError`."""

    async def load(self) -> list[AgentSpecification]:
        """Return the enabled ones by key. An invalid one raises a `DecodeError` that names it."""
        heads = await self._heads("/v1/agent-specifications", "specification")
        return [_specification(raw) for raw in heads if raw.get("enabled") is not False]
