"""The routes of workspace views, which named memory builds on too."""

from ..._core.api import Api
from ..._core.revisions import Collection

_ROUTE = "/v1/workspaces/{workspace_id}/views"


def views(api: Api) -> Collection:
    return Collection(api, _ROUTE, "view", (api.workspace,), "view_id")


def observations(api: Api, view_id: str) -> Collection:
    route = _ROUTE + "/{view_id}/observations"
    ids = api.workspace, view_id
    return Collection(api, route, "observation", ids, "observer_id", shows_deleted=False)
