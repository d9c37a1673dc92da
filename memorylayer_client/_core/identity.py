"""Finding out whom the server takes the caller for. It has no route that simply says so."""

import contextlib
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from .._errors import AuthenticationError, NotFoundError, PermissionDeniedError, TransportError
from .._transport.protocol import Request
from .quirks import is_missing_user
from .replies import ignore, interpret
from .retry import retrying

if TYPE_CHECKING:
    from .api import Api

USER_HOME = "_user_chat"


def _own_threads(api: "Api", **filters: object) -> Request:
    """The server puts the caller in the place of the id, and answers 401 if it sees no user."""
    return api.request("GET", "/v1/threads/user/{user_id}", "-", query={"limit": 1, **filters})


def _owners(reply: Any) -> list[str]:
    return [str(thread["user_id"]) for thread in reply["threads"]]


def check_owner(api: "Api", owner: str | None) -> None:
    """Raise unless a thread that the server has answered with may be the authority's subject's."""
    if api.user_id is not None and owner not in (None, api.user_id):
        raise TransportError(
            "the server answered with a thread of another user than the authority's; "
            "the transport or a proxy does not pass the authority on",
            maybe_delivered=False,
            permanent=True,
        )


async def _ask_for_a_user(api: "Api") -> bool:
    request = _own_threads(api)
    try:
        owners = interpret(request, await api.transport.send(request), _owners)
    except AuthenticationError as error:
        if not is_missing_user(error):
            raise
        if api.authority is None:
            return False
        detail = (
            "the server ignores the authority, so it would show each user everyone's data. Nothing "
            "was read or written. Run it with users, behind a proxy that passes the subject on, or "
            "else leave the authority out"
        )
        raise AuthenticationError(error.status, detail, error.method, error.path) from None
    for owner in owners:
        check_owner(api, owner)
    return True


async def check_for_a_user(api: "Api") -> bool:
    """Like `has_user`, with no retries."""
    return await api.caller.sightings.has_user(
        api.authority is not None, partial(_ask_for_a_user, api)
    )


async def has_user(api: "Api") -> bool:
    """Whether requests reach the server as a user. With an authority, it raises if they do not."""
    ask = partial(retrying, api.retry, "identifying the caller", partial(_ask_for_a_user, api))
    return await api.caller.sightings.has_user(api.authority is not None, ask)


async def calling_user(api: "Api") -> str | None:
    """Return the user that the server sees. If only a proxy knows them, a thread's record tells."""
    if not await has_user(api) or api.user_id is not None:
        return api.user_id
    if api.caller.user_id is None:
        listing = _own_threads(api, ownership="workspace", include_hidden=True)
        owners = await api.call(listing, _owners)
        api.caller.user_id = owners[0] if owners else await _owner_of_a_new_thread(api)
    return api.caller.user_id


async def _owner_of_a_new_thread(api: "Api") -> str:
    try:
        # Anywhere else, a call that only reads would create a misspelt workspace.
        return await _create_and_delete(attrs.evolve(api, workspace=USER_HOME))
    except (PermissionDeniedError, NotFoundError):
        return await _create_and_delete(api)


async def _create_and_delete(api: "Api") -> str:
    # It expires by itself if the reply is lost, or the caller may not delete.
    body = {"ownership": "workspace", "expires_at": datetime.now(UTC) + timedelta(minutes=1)}
    thread_id, user_id = await api.call(
        api.request("POST", "/v1/threads", body=body),
        lambda reply: (reply["thread"]["id"], reply["thread"]["user_id"]),
    )
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        await api.call(api.request("DELETE", "/v1/threads/{thread_id}", thread_id), ignore)
    return str(user_id)
