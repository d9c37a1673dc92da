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
    """The definition of a subagent that other agents can call."""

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


def why_unloadable(fields: Json) -> str | None:
    """Return why this package and Go would refuse to load a specification, or None."""
    if not fields.get("enabled", True):
        return None  # A load skips it.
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
    return next((fault for fault, found in faults.items() if found), None)


def _specification(raw: Json) -> AgentSpecification:
    name = f"agent specification {raw.get('key')!r}"
    if raw.get("schema_version") != 1:
        raise DecodeError(f"{name} has schema version {raw.get('schema_version')}; only 1 is known")
    spec = decode(raw, AgentSpecification, name)
    if reason := why_unloadable(raw):
        raise DecodeError(f"{name} is invalid: {reason}")
    return spec


class AgentSpecificationProvider(HeadsProvider):
    """Loads a workspace's agent specifications.

    A load raises `PageLimitError` if there are more than `max_items`, disabled ones included. The
    Go package loads at most 128 enabled ones.
    """

    async def load(self) -> list[AgentSpecification]:
        """Return the enabled specifications, sorted by key. Nothing is cached.

        A `DecodeError` names one that another client wrote with a schema version other than 1,
        blank required text, over 64 KiB of instructions, negative turns or an unknown permission
        mode.
        """
        heads = await self._heads("/v1/agent-specifications", "specification")
        return [_specification(raw) for raw in heads if raw.get("enabled") is not False]
