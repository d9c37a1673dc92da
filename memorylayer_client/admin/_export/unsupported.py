"""Naming the things in a workspace that the export format has no record for."""

from collections.abc import AsyncIterator
from operator import itemgetter

import attrs

from ..._core.revisions import Json
from ..._core.workspaces import ROUTE
from ..._errors import APIError, NotFoundError, PermissionDeniedError, UnknownRouteError
from ..._memory.requests import GLOBAL_USER_WORKSPACE, list_active
from .._records import Omission
from .._report import names
from .scope import ExportScope

_NOT_IMPLEMENTED = 501
_PAGE = 100
_NO_RECORD = "the format has no record for them"
# By label: the route, the reply's field, and the query, with a limit if the route has pages.
_LISTS: dict[str, tuple[str, str, Json]] = {
    "sessions": ("/v1/sessions", "sessions", {}),
    "documents": ("/v1/documents", "documents", {"limit": _PAGE}),
    "data providers": ("/v1/data-providers", "providers", {"limit": _PAGE}),
    "contexts": (ROUTE + "/contexts", "contexts", {}),
    "entities": ("/v1/entities", "entities", {"limit": _PAGE}),
    "articles": ("/v1/knowledgebase/articles", "articles", {"limit": _PAGE}),
}


async def name_unsupported(scope: ExportScope) -> AsyncIterator[Omission]:
    api = scope.caller.api
    for label, (route, field, query) in _LISTS.items():
        # Only a session says whose it is.
        if not scope.shared and label != "sessions":
            continue
        try:
            rows = await api.call(
                api.request("GET", route, api.workspace, query=query), itemgetter(field)
            )
        except PermissionDeniedError as error:
            yield Omission(reason=f"any {label} are left out: {error}")
        except APIError as error:
            is_absent = isinstance(error, NotFoundError | UnknownRouteError)
            if not is_absent and error.status != _NOT_IMPLEMENTED:
                raise
        else:
            if ids := [raw["id"] for raw in rows if _is_the_applications(raw, scope)]:
                rest = " and perhaps others" * (len(rows) == query.get("limit"))
                yield Omission(reason=f"the {label} {names(ids)}{rest} are left out: {_NO_RECORD}")
    if ids := await _global_memories(scope):
        advice = f"export the workspace {GLOBAL_USER_WORKSPACE!r} for them"
        yield Omission(reason=f"the global memories {names(ids)} are left out; {advice}")


def _is_the_applications(raw: Json, scope: ExportScope) -> bool:
    # The server makes a context and a data provider of this name by itself.
    return "_default" not in (raw["id"], raw.get("name")) and scope.covers(raw.get("user_id"))


async def _global_memories(scope: ExportScope) -> list[str]:
    """Return the ids of those that follow the export's users from one workspace to another."""
    if scope.is_everyone or scope.caller.api.workspace == GLOBAL_USER_WORKSPACE:
        return []
    api = attrs.evolve(scope.caller.api, workspace=GLOBAL_USER_WORKSPACE)
    try:
        return [raw["id"] async for raw in list_active(api) if raw["user_id"] in scope.users]
    except (NotFoundError, PermissionDeniedError):
        return []  # It is no part of the workspace, and this caller cannot have written there.
