"""Erasing a workspace: in one request where the server can, and otherwise piece by piece."""

from typing import get_args

import attrs

from .._core.api import Api, ignore
from .._core.retry import retrying
from .._core.workspaces import ROUTE, CompanionKind, companion, workspace_exists
from .._errors import MemoryLayerError, NotFoundError, PermissionDeniedError
from .contents import erase_contents

# On SQLite, another client's rollback can undo a delete that was acknowledged.
_DELETES = 3


async def delete_workspace(api: Api) -> None:
    """Erase the workspace and its companions, or raise naming what is left."""
    left: dict[str, list[str]] = {}
    for kind in (*get_args(CompanionKind), None):
        name = companion(api.workspace, kind) if kind else api.workspace
        try:
            left[name] = await _erase(attrs.evolve(api, workspace=name))
        except PermissionDeniedError as error:
            if kind is None:
                raise
            left[name] = [f"whatever it holds ({error})"]
    places = [f"in {name!r}: {'; '.join(things)}" for name, things in left.items() if things]
    if places:
        raise MemoryLayerError(f"erasure is incomplete. Left {'. Left '.join(reversed(places))}")


async def _erase(api: Api) -> list[str]:
    """Return what is left of one workspace."""

    async def exists() -> bool:
        return await retrying(api.retry, "looking for a workspace", lambda: workspace_exists(api))

    for _ in range(_DELETES):
        if not await exists():
            return []
        try:
            await api.call(api.request("DELETE", ROUTE, api.workspace), ignore)
        except NotFoundError:
            break  # It is gone, or this is the PostgreSQL edition, which deletes no workspace.
    return await erase_contents(api) if await exists() else []
