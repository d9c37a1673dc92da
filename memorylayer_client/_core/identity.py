"""Finding out who the server takes the caller for, when only a proxy has been told."""

import contextlib
from datetime import UTC, datetime, timedelta

import attrs

from .._errors import AuthenticationError, NotFoundError, PermissionDeniedError
from .api import Api, ignore

USER_HOME = "_user_chat"


async def has_user(api: Api) -> bool:
    """Whether requests reach the server as a user. It has no route that simply says so."""
    home = attrs.evolve(api, workspace=USER_HOME)
    try:
        await home.call(home.request("GET", "/v1/threads", query={"limit": 1}), ignore)
    except AuthenticationError:
        return False
    except PermissionDeniedError:
        pass
    return True


async def calling_user(api: Api) -> str | None:
    """Return the user that the server sees. If only a proxy knows them, a thread's record tells."""
    if api.user_id is not None or not await has_user(api):
        return api.user_id
    listing = api.request("GET", "/v1/threads", query={"limit": 1})
    if owners := await api.call(listing, lambda reply: [t["user_id"] for t in reply["threads"]]):
        return str(owners[0])
    # It expires by itself if the reply is lost, or the caller may not delete.
    body = {"ownership": "workspace", "expires_at": datetime.now(UTC) + timedelta(minutes=1)}
    thread_id, user_id = await api.call(
        api.request("POST", "/v1/threads", body=body),
        lambda reply: (reply["thread"]["id"], reply["thread"]["user_id"]),
    )
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        await api.call(api.request("DELETE", "/v1/threads/{thread_id}", thread_id), ignore)
    return str(user_id)
