"""Workspace views: named checkouts of a workspace, and the hosts that report having them."""

from datetime import UTC, datetime
from typing import Any, Literal

import attrs

from ..._core.ids import text_list

ViewKind = Literal["directory", "git_worktree", "checkout", "snapshot", "overlay"]
ExecutionSite = Literal["client", "worker", "remote"]


def _capabilities(names: Any) -> tuple[str, ...]:
    """Return the names as the server stores them, so that an unchanged view compares equal."""
    return tuple(sorted({name.strip() for name in text_list("capabilities", names)} - {""}))


@attrs.frozen(kw_only=True)
class WorkspaceView:
    """A named checkout of a workspace. The caller chooses its id."""

    view_id: str
    """Unique in the workspace, with no '/'."""
    kind: ViewKind
    """What sort of checkout it is."""
    display_name: str | None = None
    """Its name for people."""
    memory_context_id: str | None = None
    """The server's memory context that goes with it."""
    capabilities: tuple[str, ...] = attrs.field(default=(), converter=_capabilities)
    """What can be done in it: sorted, and each once."""


@attrs.frozen(kw_only=True)
class VcsState:
    """The state of a view's git checkout."""

    repository_id: str | None = None
    """Names the repository, the same on every host."""
    worktree_id: str | None = None
    """Names this worktree of it."""
    head_revision: str | None = None
    """The commit that is checked out, which a binding can pin."""
    branch: str | None = None
    """The branch that is checked out."""
    dirty: bool | None = None
    """Whether there are uncommitted changes."""
    detached: bool | None = None
    """Whether no branch is checked out."""


@attrs.frozen(kw_only=True)
class ViewObservation:
    """What one observer sees of a view now.

    `generation` names the observer's process, and `sequence` must grow within it. A tool host
    uses its own id as `observer_id`. Without `expires_at`, the observation holds for ever.
    """

    observer_id: str
    """Who is reporting, with no '/'."""
    generation: str
    """Names this run of the observer's process."""
    sequence: int
    """Grows with each report of one generation."""
    observed_at: datetime = attrs.field(factory=lambda: datetime.now(UTC))
    """When this was true, with a time zone. By default, when the object was made."""
    expires_at: datetime | None = None
    """When bindings to it stop being valid."""
    tool_host_id: str | None = None
    """The host that runs tools here. It comes with `execution_site`."""
    execution_site: ExecutionSite | None = None
    """Where that host is."""
    root_ref: str | None = None
    """The host's own name for the view's root."""
    capabilities: tuple[str, ...] = attrs.field(default=(), converter=_capabilities)
    """What the host can do there: sorted, and each once."""
    vcs: VcsState | None = None
    """The state of the checkout, if it is under git."""
    metadata: dict[str, Any] = attrs.field(factory=dict)
    """Whatever the observer attaches."""


@attrs.frozen(kw_only=True)
class ExecutionBinding:
    """A request to run tools on one host, in one root of a view, perhaps at one revision."""

    workspace_id: str
    """The view's workspace."""
    view_id: str
    """The view to run in."""
    tool_host_id: str
    """The host to run on."""
    execution_site: ExecutionSite
    """Where that host must be."""
    root_ref: str | None = None
    """The root that the host must report. A binding without one is refused."""
    relative_directory: str = ""
    """The working directory, which must stay inside the root."""
    revision: str | None = None
    """The commit that the host must be at, if any."""
    schema_version: str = "1.0"
    """The version of this form. Only "1.0" is known."""
