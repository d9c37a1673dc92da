"""Creating a workspace when others may be creating it too."""

from .._errors import ConflictError, NotFoundError, ServerError
from .api import Api, ignore
from .retry import retrying


async def ensure_workspace(api: Api) -> None:
    look = api.request("GET", "/v1/workspaces/{workspace_id}", api.workspace)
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
