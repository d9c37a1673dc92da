"""Checking an execution binding against what its tool host has published."""

import posixpath
import re
from datetime import UTC, datetime
from typing import get_args

from ..._core.api import Api, Client
from ..._core.converter import decode
from ..._core.ids import is_addressable
from ..._errors import BindingError
from .models import ExecutionBinding, ExecutionSite, ViewObservation
from .routes import observations, views


def _require(passed: object, check: str, problem: str) -> None:
    if not passed:
        raise BindingError(problem, check=check)


def _stays_inside(directory: str) -> bool:
    if not isinstance(directory, str) or re.search(r"^\s*(/|[A-Za-z]:)|[\\\x00]", directory):
        return False
    return posixpath.normpath(directory.strip()).split("/")[0] != ".."


def _check_binding(binding: ExecutionBinding, workspace: str) -> None:
    _require(binding.schema_version == "1.0", "schema", "only schema version 1.0 is known")
    _require(binding.workspace_id == workspace, "workspace", f"it is not for {workspace!r}")
    _require(is_addressable(binding.view_id), "view", "its view id is blank or malformed")
    _require(is_addressable(binding.tool_host_id), "host", "its host id is blank or malformed")
    _require(binding.execution_site in get_args(ExecutionSite), "site", "its site is unknown")
    _require(binding.root_ref, "root", "it names no root")
    _require(_stays_inside(binding.relative_directory), "directory", "it leads out of the root")


def _check_observation(binding: ExecutionBinding, seen: ViewObservation, now: datetime) -> None:
    _require(seen.observer_id == binding.tool_host_id, "observer", "another observer answered")
    _require(seen.tool_host_id == binding.tool_host_id, "host", "the observer names another host")
    _require(seen.execution_site == binding.execution_site, "site", "the host is at another site")
    _require(seen.root_ref == binding.root_ref, "root", "the host has another root")
    _require(not seen.expires_at or seen.expires_at > now, "expiry", "the observation has expired")
    head = seen.vcs.head_revision if seen.vcs else None
    _require(binding.revision in (None, "", head), "revision", "the host is not at that revision")


async def validate_binding(api: Api, binding: ExecutionBinding) -> None:
    _check_binding(binding, api.workspace)
    view = await views(api).find(binding.view_id)
    exists = view and view.get("view_id") == binding.view_id and not view.get("deleted_at")
    _require(exists, "view", f"there is no view {binding.view_id!r}")
    raw = await observations(api, binding.view_id).find(binding.tool_host_id)
    _require(raw, "observer", f"{binding.tool_host_id!r} has published nothing for this view")
    _check_observation(binding, decode(raw, ViewObservation, "the observation"), datetime.now(UTC))


class WorkspaceBindingValidator(Client):
    """Checks bindings, and writes nothing. Who may use a valid one is for the caller to decide."""

    async def validate(self, binding: ExecutionBinding) -> None:
        """Raise `BindingError` unless the tool host itself vouches for exactly this binding.

        The error's `check` names the condition that does not hold.

        | `check` | Condition |
        |---|---|
        | `schema` | The binding's schema version is 1.0 |
        | `workspace` | The binding is for this client's workspace |
        | `directory` | Its relative directory stays inside the root |
        | `view` | The view exists and is not deleted |
        | `observer` | The tool host itself has published an observation |
        | `host`, `site`, `root` | The binding has this field, and the observation has the same |
        | `expiry` | The observation has not expired, by this machine's clock |
        | `revision` | A pinned revision is the observation's `head_revision` |
        """
        await validate_binding(self._api, binding)
