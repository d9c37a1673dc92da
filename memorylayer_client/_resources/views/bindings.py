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


def check_binding(binding: ExecutionBinding, workspace: str) -> None:
    _require(binding.schema_version == "1.0", "schema", "only schema version 1.0 is known")
    _require(binding.workspace_id == workspace, "workspace", f"it is not for {workspace!r}")
    _require(is_addressable(binding.view_id), "view", "its view id is blank or malformed")
    _require(is_addressable(binding.tool_host_id), "host", "its host id is blank or malformed")
    _require(binding.execution_site in get_args(ExecutionSite), "site", "its site is unknown")
    _require(binding.root_ref, "root", "it names no root")
    _require(_stays_inside(binding.relative_directory), "directory", "it leads out of the root")


def check_observation(binding: ExecutionBinding, seen: ViewObservation, now: datetime) -> None:
    _require(seen.observer_id == binding.tool_host_id, "observer", "another observer answered")
    _require(seen.tool_host_id == binding.tool_host_id, "host", "the observer names another host")
    _require(seen.execution_site == binding.execution_site, "site", "the host is at another site")
    _require(seen.root_ref == binding.root_ref, "root", "the host has another root")
    _require(not seen.expires_at or seen.expires_at > now, "expiry", "the observation has expired")
    head = seen.vcs.head_revision if seen.vcs else None
    _require(binding.revision in (None, "", head), "revision", "the host is not at that revision")


async def validate(api: Api, binding: ExecutionBinding) -> None:
    check_binding(binding, api.workspace)
    view = await views(api).find(binding.view_id)
    exists = view and view.get("view_id") == binding.view_id and not view.get("deleted_at")
    _require(exists, "view", f"there is no view {binding.view_id!r}")
    raw = await observations(api, binding.view_id).find(binding.tool_host_id)
    _require(raw, "observer", f"{binding.tool_host_id!r} has published nothing for this view")
    check_observation(binding, decode(raw, ViewObservation, "the observation"), datetime.now(UTC))


class WorkspaceBindingValidator(Client):
    """Checks bindings, and writes nothing. Who may use a valid one is for the caller to decide."""

    async def validate(self, binding: ExecutionBinding) -> None:
        """Raise `BindingError` unless the tool host itself vouches for exactly this binding."""
        await validate(self._api, binding)
