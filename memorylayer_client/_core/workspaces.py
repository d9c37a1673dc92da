"""Creating and deleting a workspace, and naming the companions that go with it."""

import contextlib
from typing import Literal, get_args

import attrs

from .._errors import ConflictError, NotFoundError, ServerError
from .api import Api, ignore
from .ids import digest
from .retry import retrying

CompanionKind = Literal["named-memory", "checkpoints"]

_ROUTE = "/v1/workspaces/{workspace_id}"


def companion(workspace: str, kind: CompanionKind) -> str:
    """Return the workspace that keeps one kind of this package's data out of `workspace`."""
    # An id has at most 128 characters. Stored data is found by this name.
    stem = workspace if len(workspace) <= 100 else f"{workspace[:80]}-{digest(workspace)}"
    return f"{stem}.{kind}"


async def ensure_workspace(api: Api) -> None:
    look = api.request("GET", _ROUTE, api.workspace)
    body = {"id": api.workspace, "name": api.workspace}
    create = api.request("POST", "/v1/workspaces", body=body)

    async def exists() -> bool:
        try:
            await api.once(look, lambda reply: reply["workspace"])
        except NotFoundError:
            return False
        return True

    async def attempt() -> None:
        if await exists():
            return
        try:
            await api.once(create, ignore)
        except (ServerError, ConflictError):
            # The losers of a race are answered 500.
            if not await exists():
                raise

    await retrying(api.retry, f"creating workspace {api.workspace}", attempt)


async def delete_workspace(api: Api) -> None:
    """Erase the workspace and its companions. One that does not exist is no error."""
    companions = [companion(api.workspace, kind) for kind in get_args(CompanionKind)]
    for workspace in (*companions, api.workspace):
        home = attrs.evolve(api, workspace=workspace)
        with contextlib.suppress(NotFoundError):
            await home.call(home.request("DELETE", _ROUTE, workspace), ignore)
