"""A thread's record, and the requests that read or change one."""

import json
import unicodedata
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

import attrs

from .._core.api import Api
from .._core.converter import structure
from .._core.create_mark import without_create_mark
from .._core.identity import check_owner
from .._core.ids import path_segment
from .._core.offsets import with_zone
from .._core.quirks import is_missing_thread
from .._core.replies import ignore
from .._core.retry import is_transient, retrying
from .._core.rollbacks import RolledBackError, until_kept
from .._errors import NotFoundError, ServerError
from .._transport.protocol import Request

_ROUTE = "/v1/threads/{thread_id}"
_TITLE_LENGTH = 60
_CHILDREN_PAGE = 200
_GO_PLACEHOLDER_TITLE = "New chat"
# PostgreSQL indexes at most 2,704 bytes, which the id shares with its workspace and user.
_MAX_NEW_ID_BYTES = 2000

# The PostgreSQL edition adds this to the metadata when a title is set.
_TITLE_SOURCE = "title_source"
# Where it has, this key holds what the application itself had under that name, if anything.
_OWN_TITLE_SOURCE = "memorylayer_client_own_title_source"


@attrs.frozen(kw_only=True)
class Thread:
    """A conversation's record."""

    id: str
    """Unique for one user in one workspace."""
    title: str | None
    """A thread that a save created has its id as its title."""
    workspace_id: str
    """The workspace that holds it."""
    tenant_id: str
    """The tenant that it belongs to."""
    user_id: str | None
    """Its owner, if the server knew of a user."""
    parent_id: str | None
    """For a sub-thread, the thread that it belongs to."""
    message_count: int
    """The index that the server will give the next row, which is not the number of messages.

    Updates raise it, deletes do not lower it, and overlapping writers can leave it short.
    """
    metadata: dict[str, Any]
    """Whatever the application keeps with it.

    The PostgreSQL edition adds `title_source` when a title is set. That key is left out here,
    unless it is your own or another kind of client set the title.
    """
    archived: bool
    """Whether lists leave it out."""
    created_at: datetime
    """When it was made, by the server's clock."""
    updated_at: datetime
    """When it was last changed or appended to. Deleting a message does not count."""
    expires_at: datetime | None = attrs.field(
        default=None, converter=attrs.converters.optional(with_zone)
    )
    """When the server stops showing it. It deletes the thread some time later."""


def check_thread_id(thread_id: str) -> str:
    path_segment("thread id", thread_id)
    if thread_id == "user":
        raise ValueError("the thread id 'user' collides with one of the server's routes")
    return thread_id


async def check_new_thread_id(api: Api, thread_id: str) -> None:
    """Refuse an id that not every edition can store, unless its thread is there already."""
    size = len(check_thread_id(thread_id).encode())
    if size > _MAX_NEW_ID_BYTES and await get_thread(api, thread_id) is None:
        raise ValueError(
            f"a new thread's id must be at most {_MAX_NEW_ID_BYTES} bytes of UTF-8, not {size}"
        )


def derive_title(text: str) -> str:
    """Return the start of a text on one line, cut between words where it has any."""
    title = " ".join(text.replace("\0", "").split())
    if len(title) <= _TITLE_LENGTH:
        return title
    end = title.rfind(" ", _TITLE_LENGTH // 2, _TITLE_LENGTH)
    if end < 0:
        end = _TITLE_LENGTH - 1
        while end > 1 and (_continues(title[end]) or title[end - 1] == "\u200d"):
            end -= 1
    return title[:end] + "…"


def _continues(char: str) -> bool:
    """Whether it is an accent, a joiner or a skin tone, which belong to the character before."""
    return unicodedata.category(char)[0] == "M" or char == "\u200d" or "🏻" <= char <= "🏿"


def thread_from(api: Api, raw: dict[str, Any]) -> Thread:
    check_owner(api, raw["user_id"])
    metadata = without_create_mark(raw["metadata"])
    if isinstance(own := metadata.pop(_OWN_TITLE_SOURCE, None), dict):
        metadata.pop(_TITLE_SOURCE, None)
        metadata.update(own)
    renamed = {"parent_id": raw["parent_thread"], "archived": raw["hidden_at"] is not None}
    return structure(raw | renamed | {"metadata": metadata}, Thread)


async def send_record(api: Api, request: Request) -> tuple[Thread, dict[str, Any]]:
    """Send a request once, and return the thread in its reply, with the JSON of it."""
    try:
        return await api.without_retries(
            request, lambda reply: (thread_from(api, reply["thread"]), reply["thread"])
        )
    except ServerError as error:
        if error.status == 500 and b"\\u0000" in request.body.replace(b"\\\\", b""):
            raise ValueError(
                "this server cannot store the NUL character in a thread's title or metadata"
            ) from error
        raise


async def change_thread(
    api: Api, method: str, thread_id: str, action: str = "", body: dict[str, Any] | None = None
) -> Thread:
    """Set a title or the metadata, or archive or restore the thread, and return it."""
    request = api.request(method, _ROUTE + action, check_thread_id(thread_id), body=body)
    sent = json.loads(request.body or "{}")

    def shows_change(raw: dict[str, Any]) -> bool:
        if action:
            return (raw["hidden_at"] is not None) == (action == "/archive")
        return all(_exactly(raw[name]) == _exactly(value) for name, value in sent.items())

    return await _change(api, request, shows_change)


def _exactly(value: object) -> object:
    """Return JSON in a form that tells true from 1, and not 1e23 from PostgreSQL's digits of it."""

    def number(text: str) -> tuple[Decimal]:
        return (Decimal(text),)

    return json.loads(json.dumps(value), parse_int=number, parse_float=number)


async def _change(
    api: Api, request: Request, shows_change: Callable[[dict[str, Any]], bool]
) -> Thread:
    """Send a change until its reply shows it. The server reads the reply after its commit."""

    async def attempt() -> Thread:
        thread, raw = await send_record(api, request)
        if not shows_change(raw):
            raise RolledBackError(request)
        return thread

    return await until_kept(api, f"{request.method} {request.path}", attempt, is_transient)


async def require_thread(api: Api, thread_id: str) -> Thread:
    request = api.request("GET", _ROUTE, check_thread_id(thread_id))
    thread, _ = await retrying(api.retry, f"GET {request.path}", lambda: send_record(api, request))
    return thread


async def get_thread(api: Api, thread_id: str) -> Thread | None:
    try:
        return await require_thread(api, thread_id)
    except NotFoundError as error:
        if is_missing_thread(error):
            return None
        raise


async def get_even_if_expired(api: Api, thread_id: str) -> Thread | None:
    """Return a thread through the restore route, which is the only one that shows an expired one.

    The request is a write: it brings an archived thread back, and on SQLite it commits whatever
    other requests have left uncommitted.
    """
    request = api.request("POST", _ROUTE + "/restore", thread_id)
    try:
        return await api.call(request, lambda reply: thread_from(api, reply["thread"]))
    except NotFoundError as error:
        if is_missing_thread(error):
            return None
        raise


async def rename_thread(api: Api, thread_id: str, title: str) -> Thread:
    return await _set_title(api, await require_thread(api, thread_id), title)


async def _set_title(api: Api, before: Thread, title: str) -> Thread:
    """Set the title, and leave `Thread.metadata` as it was."""
    thread = await change_thread(api, "PUT", before.id, body={"title": title})
    own = {name: value for name, value in before.metadata.items() if name == _TITLE_SOURCE}
    if thread.metadata.get(_TITLE_SOURCE) != "user" or own.get(_TITLE_SOURCE) == "user":
        return thread
    # That edition merges the metadata that comes with a title, so this undoes nobody's update.
    body = {"title": title, "metadata": {_OWN_TITLE_SOURCE: own}}
    noted, was_merged = await api.call(
        api.request("PUT", _ROUTE, before.id, body=body),
        lambda reply: (
            thread_from(api, reply["thread"]),
            _TITLE_SOURCE in reply["thread"]["metadata"],
        ),
    )
    if was_merged:
        return noted
    # It was the application that set the key just now, on a server that replaces metadata whole.
    return await change_thread(api, "PUT", before.id, body={"metadata": thread.metadata})


async def touch_thread(api: Api, thread_id: str, text: str) -> Thread:
    if not isinstance(text, str):
        raise ValueError(f"first_user_text must be text, not {type(text).__name__}")
    title, request = derive_title(text), api.request("GET", _ROUTE, check_thread_id(thread_id))
    thread, idle_action = await api.call(
        request, lambda reply: (thread_from(api, reply["thread"]), reply["thread"]["idle_action"])
    )
    if thread.title in (None, "", thread_id, _GO_PLACEHOLDER_TITLE) and title:
        return await _set_title(api, thread, title)
    # Only a PUT with a field moves `updated_at`, and sending the title could undo a rename.
    touch = api.request("PUT", _ROUTE, thread_id, body={"idle_action": idle_action or ""})
    return await _change(
        api, touch, lambda raw: thread_from(api, raw).updated_at != thread.updated_at
    )


async def delete_thread(api: Api, thread_id: str) -> None:
    """Delete the thread that has this id now, and none that takes the id later."""
    if thread := await _find(api, thread_id):
        await _delete(api, thread)


async def _find(api: Api, thread_id: str) -> Thread | None:
    """A GET misses a thread that has expired, and one whose delete is about to be rolled back."""
    return await get_thread(api, thread_id) or await get_even_if_expired(api, thread_id)


async def _delete(api: Api, thread: Thread) -> None:
    # The server would delete the sub-threads, but commits each apart, and any may be rolled back.
    while children := await _children(api, thread):
        for child in children:
            await _delete(api, child)
        if len(children) < _CHILDREN_PAGE:
            break
    request = api.request("DELETE", _ROUTE, thread.id)
    is_in_doubt = False

    async def is_there() -> bool:
        now = await _find(api, thread.id)
        return now is not None and now.created_at == thread.created_at

    async def attempt() -> None:
        nonlocal is_in_doubt
        if is_in_doubt and not await is_there():
            return
        is_in_doubt = True
        try:
            await api.without_retries(request, ignore)
        except NotFoundError as error:
            if not is_missing_thread(error):
                raise
        if await is_there():
            raise RolledBackError(request)

    await until_kept(api, f"DELETE {request.path}", attempt, is_transient)


async def _children(api: Api, parent: Thread) -> list[Thread]:
    query = {"parent_thread": parent.id, "include_hidden": True, "limit": _CHILDREN_PAGE}
    listed = await api.call(
        api.request("GET", "/v1/threads", query=query),
        lambda reply: [thread_from(api, raw) for raw in reply["threads"]],
    )
    # A caller with no user is shown everyone's.
    return [one for one in listed if (one.parent_id, one.user_id) == (parent.id, parent.user_id)]
