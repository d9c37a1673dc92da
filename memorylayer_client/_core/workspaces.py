"""Creating a workspace, and naming the companions that go with it."""

from typing import TYPE_CHECKING, Literal

import attrs

from .._errors import APIError, NotFoundError
from .._transport.protocol import Request
from .ids import digest
from .quirks import is_refused_workspace
from .replies import ignore
from .retry import is_transient
from .rollbacks import RolledBackError, until_kept

if TYPE_CHECKING:
    from .api import Api

CompanionKind = Literal["named-memory", "checkpoints", "deletions"]

ROUTE = "/v1/workspaces/{workspace_id}"


def companion(workspace: str, kind: CompanionKind) -> str:
    """Return the workspace that keeps one kind of this package's data out of `workspace`."""
    # An id has at most 128 characters. Stored data is found by this name.
    stem = workspace if len(workspace) <= 100 else f"{workspace[:80]}-{digest(workspace)}"
    return f"{stem}.{kind}"


def adds_to_workspace(request: Request) -> bool:
    """Whether a request stores something new. The rest read, or change what is there already."""
    is_search = (request.route or "").endswith(("/recall", "/resolve"))
    is_outside = request.route == "/v1/workspaces"
    return request.method == "POST" and bool(request.body) and not is_search and not is_outside


async def workspace_exists(api: "Api") -> bool:
    """Whether the workspace exists. The request is not retried."""
    return await _error_if_missing(api) is None


async def _error_if_missing(api: "Api") -> NotFoundError | None:
    try:
        await api.without_retries(
            api.request("GET", ROUTE, api.workspace), lambda reply: reply["workspace"]
        )
    except NotFoundError as error:
        return error
    return None


async def create_if_missing(api: "Api") -> None:
    """Make one attempt. Raise `NotFoundError` if the workspace is missing and stays so."""
    naming_itself = api.request(
        "POST", "/v1/workspaces", body={"id": api.workspace, "name": api.workspace}
    )
    plain = attrs.evolve(naming_itself, query=())
    # A grant's scope is checked against the workspace in the query, or else `_default`. Naming the
    # new one helps only on a server that creates whatever a write names, and then fails the POST
    # itself. A refusal and a passing fault are the same 500, so the usual form is tried twice.
    creations = [plain, naming_itself, plain]
    # On PostgreSQL a POST resets an existing workspace's name, settings and tags: look before each.
    while (absence := await _error_if_missing(api)) is not None:
        if not creations:
            detail = (
                f"workspace {api.workspace!r} does not exist, and the server refused to create it. "
                "Create it as a caller who may: a scoped grant may only if it covers '_default'"
            )
            raise NotFoundError(absence.status, detail, absence.method, absence.path)
        try:
            await api.without_retries(creations.pop(0), ignore)
        except APIError as error:
            if not is_refused_workspace(error):
                raise
        else:
            if not await workspace_exists(api):
                raise RolledBackError(plain)
            return


async def ensure_workspace(api: "Api") -> None:
    label = f"creating workspace {api.workspace}"
    await until_kept(api, label, lambda: create_if_missing(api), is_transient)
