"""Deleting a workspace with the SQLite edition's single request, which a rollback can partly undo.

The server empties one table after another, and deletes the workspace last. After another client's
rollback it carries on with the remaining tables. It fails only if a thread has come back, and
threads are among the first rows to go. So the client first adds a thread as a *witness*, which
turns most rollbacks into an error.

The witness misses a rollback if another request has committed its delete first. So the client also
reads the lists afterwards, and sends the delete again for the tables that no list shows.
"""

import contextlib
from datetime import UTC, datetime
from operator import itemgetter

from .._core.api import Api
from .._core.quirks import is_failed_purge
from .._core.replies import ignore
from .._core.retry import is_transient, retrying
from .._core.rollbacks import RolledBackError, amid_commits, until_kept
from .._core.workspaces import ROUTE, ensure_workspace, workspace_exists
from .._errors import APIError, NotFoundError, PermissionDeniedError, ServerError

# The lists whose rows do not keep the server from deleting their workspace.
_LISTS = {
    "/v1/memories": "memories",
    "/v1/skills": "skills",
    "/v1/mcp-servers": "mcp_servers",
    "/v1/documents": "documents",
    "/v1/prompt-notes": "notes",
    "/v1/agent-specifications": "specifications",
    "/v1/refinement-records": "records",
    ROUTE + "/views": "views",
}
# Amid rollbacks each pass misses a table now and then, and no list would show some of them.
_PASSES_AMID_ROLLBACKS = 8
_ADVICE = "Part of the workspace may be left. Call delete_workspace() again"


async def purge(api: Api) -> None:
    """Delete the workspace and all that it holds, or raise `NotFoundError` as the server does."""
    await _add_witness(api)
    if await _is_deleted_at_once(api):
        # That also makes the workspace anew, without which its views cannot be listed.
        await _add_witness(api)
        if not await holds_anything(api) and await _is_deleted_at_once(api):
            return
    await until_kept(api, f"emptying workspace {api.workspace}", lambda: _empty(api))
    await _delete(api, is_last=True)


async def exists(api: Api) -> bool:
    return await retrying(api.retry, "looking for a workspace", lambda: workspace_exists(api))


async def holds_anything(api: Api) -> bool:
    """Whether any list that the caller can read shows something."""
    for route, field in _LISTS.items():
        query = {"limit": 1, "include_global": False if field == "skills" else None}
        try:
            request = api.request("GET", route, api.workspace, query=query)
            if await api.call(request, itemgetter(field)):
                return True
        except APIError as error:
            if is_transient(error):
                raise
    return False


async def _add_witness(api: Api) -> None:
    """Add a thread that has expired, so that nobody is shown it."""
    body = {"ownership": "workspace", "expires_at": datetime.now(UTC)}
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        await api.call(api.request("POST", "/v1/threads", body=body), ignore)


async def _is_deleted_at_once(api: Api) -> bool:
    def is_worth_resending(error: BaseException) -> bool:
        return is_transient(error) and not is_failed_purge(error)

    try:
        await api.call(api.request("DELETE", ROUTE, api.workspace), ignore, is_worth_resending)
    except ServerError as error:
        if not is_failed_purge(error):
            raise
        return False
    return not await exists(api)


async def _empty(api: Api) -> None:
    """Empty the workspace although rollbacks keep coming, and leave it standing."""
    for _ in range(_PASSES_AMID_ROLLBACKS):
        await _delete(api, is_last=False)
        await ensure_workspace(api)
    if await holds_anything(api):
        raise RolledBackError(api.request("DELETE", ROUTE, api.workspace), _ADVICE)


async def _delete(api: Api, *, is_last: bool) -> None:
    """Get one delete through. The last goes without commits, which create the workspace again."""
    request = api.request("DELETE", ROUTE, api.workspace)

    async def attempt() -> None:
        try:
            await (api.without_retries(request, ignore) if is_last else amid_commits(api, request))
        except ServerError as error:
            if not is_failed_purge(error):
                raise
            raise RolledBackError(request, _ADVICE, status=error.status) from None
        if is_last and await exists(api):
            raise RolledBackError(request, _ADVICE)

    await until_kept(api, f"DELETE {request.path}", attempt, is_transient)
