"""Finding out whom the server takes the caller for.

No route simply says so. One route lists the caller's own threads: it answers 401 if the server sees
no user, and otherwise each thread in it names the user.

An authority can be lost in two ways, and either would mix users' data. A server without users
ignores it, which the 401 shows. A proxy may drop it and run the request as its own caller, which
shows only once that caller owns a thread. So the list is read before a transport's first request
with an authority, and again after each append, until it has shown a thread of the right user.
"""

import contextlib
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from .._errors import AuthenticationError, NotFoundError, PermissionDeniedError, TransportError
from .._transport.protocol import Request
from .per_loop import one_per_loop
from .quirks import is_missing_user
from .replies import ignore, interpret
from .retry import retrying

if TYPE_CHECKING:
    from .api import Api

USER_HOME = "_user_chat"


def _own_threads(api: "Api", **filters: object) -> Request:
    # The server ignores the id in the path, and lists the caller's own threads.
    return api.request("GET", "/v1/threads/user/{user_id}", "-", query={"limit": 1, **filters})


def api_for_threads(api: "Api", ownership: str) -> "Api":
    """Return the `Api` of the workspace that holds a client's threads."""
    if ownership not in ("workspace", "user"):
        raise ValueError(f"ownership must be 'workspace' or 'user', not {ownership!r}")
    # To the server, ownership is only a label. It is this workspace that follows a user around.
    return attrs.evolve(api, workspace=USER_HOME) if ownership == "user" else api


def _ownership(api: "Api") -> str:
    return "user" if api.workspace == USER_HOME else "workspace"


def _owners(reply: Any) -> list[str]:
    return [str(thread["user_id"]) for thread in reply["threads"]]


def check_owner(api: "Api", owner: str | None) -> None:
    """Raise if the server has answered with a thread that is not the authority's subject's."""
    if api.user_id is not None and owner not in (None, api.user_id):
        raise TransportError(
            "the server answered with a thread of another user than the authority's; "
            "the transport or a proxy does not pass the authority on",
            maybe_delivered=False,
            permanent=True,
        )


async def _list_one_own_thread(api: "Api", **filters: object) -> None:
    """Raise if the caller's thread is not the subject's, and remember it if it is."""
    request = _own_threads(api, **filters)
    for owner in interpret(request, await api.transport.send(request), _owners):
        check_owner(api, owner)
        api.caller.findings.passes_authority |= api.authority is not None


async def _ask_for_a_user(api: "Api") -> bool:
    try:
        await _list_one_own_thread(api)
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
    return True


def _lock(api: "Api") -> anyio.Lock:
    """Return the lock that makes concurrent calls on one transport share a single question."""
    return one_per_loop(api.caller.findings, partial(anyio.Lock, fast_acquire=True))


async def _has_user(api: "Api", ask: Callable[[], Awaitable[bool]]) -> bool:
    known, with_authority = api.caller.findings.has_user, api.authority is not None
    if with_authority not in known:
        async with _lock(api):
            if with_authority not in known:
                known[with_authority] = await ask()
    return known[with_authority]


async def has_user(api: "Api") -> bool:
    """Whether requests reach the server as a user. With an authority, it raises if they do not."""
    ask = partial(retrying, api.retry, "identifying the caller", partial(_ask_for_a_user, api))
    return await _has_user(api, ask)


async def check_authority(api: "Api") -> None:
    """Raise if requests with an authority run as no user, or as another. It does not retry."""
    findings = api.caller.findings
    if findings.passes_authority:
        return
    await _has_user(api, partial(_ask_for_a_user, api))
    if findings.needs_owner_check:
        async with _lock(api):
            if findings.needs_owner_check:
                appends = findings.appends
                await _list_one_own_thread(api, ownership=_ownership(api), include_hidden=True)
                findings.appends_at_last_check = appends


def note_sent(api: "Api", request: Request) -> None:
    """Have `check_authority` look again if this request may have created a thread."""
    if api.authority and request.method == "POST" and request.path.endswith("/messages"):
        api.caller.findings.appends += 1


async def calling_user(api: "Api") -> str | None:
    """Return the user that the server sees. If only a proxy knows them, a thread's record tells."""
    if not await has_user(api) or api.user_id is not None:
        return api.user_id
    if api.caller.user_id is None:
        listing = _own_threads(api, ownership=_ownership(api), include_hidden=True)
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
