"""Definitions of the subagents that a workspace offers."""

from datetime import datetime
from typing import Any, Literal, get_args

import attrs

from ._core.converter import decode
from ._core.heads import HeadsProvider
from ._core.revisions import Json
from ._errors import DecodeError

_PermissionMode = Literal["inherit", "ask", "allow", "read_only"]
_MAX_INSTRUCTION_BYTES = 64 * 1024


@attrs.frozen(kw_only=True)
class AgentSpecification:
    """A subagent: `key` is its type and `instructions` its prompt. `max_turns` 0 means unset."""

    id: str
    key: str
    name: str
    description: str
    instructions: str
    invocation_guidance: str
    model: str
    max_turns: int
    allowed_tools: tuple[str, ...]
    denied_tools: tuple[str, ...]
    skills: tuple[str, ...]
    mcp_servers: tuple[str, ...]
    permission_mode: _PermissionMode
    exec_policy_hint: str
    background: bool
    metadata: dict[str, Any]
    revision: int
    etag: str
    updated_at: datetime

    @property
    def full_description(self) -> str:
        """The description, with any guidance on a "When to use:" line, for the calling agent."""
        guidance = self.invocation_guidance.strip()
        return f"{self.description}\nWhen to use: {guidance}" if guidance else self.description


def _specification(raw: Json) -> AgentSpecification:
    name = f"agent specification {raw.get('key')!r}"
    if raw.get("schema_version") != 1:
        raise DecodeError(f"{name} has schema version {raw.get('schema_version')}; only 1 is known")
    spec = decode(raw, AgentSpecification, name)
    faults = {
        "its name, description or instructions are blank": not (
            spec.name.strip() and spec.description.strip() and spec.instructions.strip()
        ),
        f"its instructions are over {_MAX_INSTRUCTION_BYTES} bytes": (
            len(spec.instructions.encode()) > _MAX_INSTRUCTION_BYTES
        ),
        "max_turns is negative": spec.max_turns < 0,
        "its permission mode is unknown": spec.permission_mode not in get_args(_PermissionMode),
    }
    for fault, found in faults.items():
        if found:
            raise DecodeError(f"{name} is invalid: {fault}")
    return spec


class AgentSpecificationProvider(HeadsProvider):
    """Loads a workspace's agent specifications. More than `max_items` raises `PageLimitError`."""

    async def load(self) -> list[AgentSpecification]:
        """Return the enabled ones by key. An invalid one raises a `DecodeError` that names it."""
        heads = await self._heads("/v1/agent-specifications", "specification")
        return [_specification(raw) for raw in heads if raw.get("enabled") is not False]
