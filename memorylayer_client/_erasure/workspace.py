"""Erasing a workspace: in one request where the server can, and otherwise piece by piece."""

from typing import get_args

import attrs

from .._core.api import Api
from .._core.workspaces import CompanionKind, companion
from .._errors import NotFoundError, PermissionDeniedError
from .contents import erase_contents
from .draining import raise_if_left
from .purging import exists, holds_anything, purge


async def delete_workspace(api: Api) -> None:
    """Erase the workspace and its companions, or raise naming what is left."""
    left: dict[str, list[str]] = {}
    for kind in (*get_args(CompanionKind), None):
        name = companion(api.workspace, kind) if kind else api.workspace
        try:
            left[name] = await _erase(attrs.evolve(api, workspace=name), is_companion=bool(kind))
        except PermissionDeniedError as error:
            if kind is None:
                raise
            left[name] = [f"whatever it holds ({error})"]
    raise_if_left(dict(reversed(left.items())))


async def _erase(api: Api, *, is_companion: bool) -> list[str]:
    """Erase one workspace, and describe what is left of it."""
    # A rollback can take a workspace that a write created, and leave what that write stored.
    if not await exists(api) and (is_companion or not await holds_anything(api)):
        return []
    try:
        await purge(api)
    except NotFoundError:
        # It is gone, or this is the PostgreSQL edition, which deletes no workspace.
        return await erase_contents(api) if await exists(api) else []
    return []
