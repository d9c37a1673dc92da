"""Workspace views: named checkouts of a workspace, and the hosts that report having them."""

from datetime import UTC, datetime
from typing import Any, Literal

import attrs

from .._core.ids import text_list

ViewKind = Literal["directory", "git_worktree", "checkout", "snapshot", "overlay"]
ExecutionSite = Literal["client", "worker", "remote"]


def _capabilities(names: Any) -> tuple[str, ...]:
    """As the server stores them, so that an unchanged view compares equal."""
    return tuple(sorted({name.strip() for name in text_list("capabilities", names)} - {""}))


@attrs.frozen(kw_only=True)
class WorkspaceView:
    """A view's lasting identity. The id is the caller's choice."""

    view_id: str
    kind: ViewKind
    display_name: str | None = None
    memory_context_id: str | None = None
    capabilities: tuple[str, ...] = attrs.field(default=(), converter=_capabilities)


@attrs.frozen(kw_only=True)
class VcsState:
    """The state of a view's git checkout."""

    repository_id: str | None = None
    worktree_id: str | None = None
    head_revision: str | None = None
    branch: str | None = None
    dirty: bool | None = None
    detached: bool | None = None


@attrs.frozen(kw_only=True)
class ViewObservation:
    """What one observer sees of a view now.

    `generation` names the observer's process, and `sequence` must grow within it. A tool host
    uses its own id as `observer_id`. Without `expires_at`, the observation holds for ever.
    """

    observer_id: str
    generation: str
    sequence: int
    observed_at: datetime = attrs.field(factory=lambda: datetime.now(UTC))
    expires_at: datetime | None = None
    tool_host_id: str | None = None
    execution_site: ExecutionSite | None = None
    root_ref: str | None = None
    capabilities: tuple[str, ...] = attrs.field(default=(), converter=_capabilities)
    vcs: VcsState | None = None
    metadata: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class ExecutionBinding:
    """A claim that tools may run on one host, in one root of a view, perhaps at one revision."""

    workspace_id: str
    view_id: str
    tool_host_id: str
    execution_site: ExecutionSite
    root_ref: str | None = None
    relative_directory: str = ""
    revision: str | None = None
    schema_version: str = "1.0"
