"""Finding out who the server takes the caller for, when only a proxy has been told."""

import attrs

from .._errors import AuthenticationError, PermissionDeniedError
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
