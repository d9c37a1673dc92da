"""Erasing a workspace."""

import contextlib
from typing import get_args

import attrs

from ._core.api import Api, ignore
from ._core.workspaces import ROUTE, CompanionKind, companion
from ._errors import NotFoundError


async def delete_workspace(api: Api) -> None:
    """Erase the workspace and its companions. One that does not exist is no error."""
    companions = [companion(api.workspace, kind) for kind in get_args(CompanionKind)]
    for workspace in (*companions, api.workspace):
        home = attrs.evolve(api, workspace=workspace)
        with contextlib.suppress(NotFoundError):
            await home.call(home.request("DELETE", ROUTE, workspace), ignore)
