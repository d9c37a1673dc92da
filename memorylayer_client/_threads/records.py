"""Thread records and the requests that manage them."""

import os
import unicodedata
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio
import attrs

from .._core.api import Api, ignore
from .._core.converter import structure
from .._core.create_mark import CREATE_MARK, without_create_mark
from .._core.identity import USER_HOME
from .._core.ids import path_segment
from .._core.paging import Pager, Tokens
from .._core.quirks import is_missing_thread
from .._core.retry import is_transient, never_ran, retrying
from .._errors import MemoryLayerError, NotFoundError, TransportError

_MAX_PAGE = 200

_ROUTE = "/v1/threads/{thread_id}"
_TITLE_LENGTH = 60
_GO_PLACEHOLDER_TITLE = "New chat"
_RECOVERY_PAGE = 20
_CLOCK_SLACK = 0.25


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
    """The server's next index: deletes do not lower it, and overlapping writers leave it short."""
    metadata: dict[str, Any]
    """Whatever the application keeps with it."""
    archived: bool
    """Whether lists leave it out."""
    created_at: datetime
    """When it was made, by the server's clock."""
    updated_at: datetime
    """When it was last changed or appended to. Deleting a message does not count."""


def home(api: Api, ownership: str) -> Api:
    """Return the Api for the workspace that really holds the threads."""
    if ownership not in ("workspace", "user"):
        raise ValueError(f"ownership must be 'workspace' or 'user', not {ownership!r}")
    # To the server, ownership is only a label. It is this workspace that follows a user around.
    return attrs.evolve(api, workspace=USER_HOME) if ownership == "user" else api


def check_thread_id(thread_id: str) -> str:
    path_segment("thread id", thread_id)
    if thread_id == "user":
        raise ValueError("the thread id 'user' collides with one of the server's routes")
    return thread_id


def derive_title(text: str) -> str:
    """Return the start of a text on one line, cut between words where it has any."""
    title = " ".join(text.split())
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


def _thread(api: Api, raw: dict[str, Any]) -> Thread:
    if api.user_id is not None and raw["user_id"] not in (None, api.user_id):
        raise TransportError(
            "the server answered with a thread of another user than the authority's; "
            "the transport or a proxy does not pass the authority on",
            permanent=True,
        )
    metadata = without_create_mark(raw["metadata"])
    renamed = {"parent_id": raw["parent_thread"], "archived": raw["hidden_at"] is not None}
    return structure(raw | renamed | {"metadata": metadata}, Thread)


async def change_thread(
    api: Api, method: str, thread_id: str, action: str = "", body: dict[str, Any] | None = None
) -> Thread:
    request = api.request(method, _ROUTE + action, check_thread_id(thread_id), body=body)
    return await api.call(request, lambda reply: _thread(api, reply["thread"]))


async def require_thread(api: Api, thread_id: str) -> Thread:
    return await change_thread(api, "GET", thread_id)


async def get_thread(api: Api, thread_id: str) -> Thread | None:
    try:
        return await require_thread(api, thread_id)
    except NotFoundError as error:
        if is_missing_thread(error):
            return None
        raise


async def revive_thread(
    api: Api, thread_id: str
) -> tuple[tuple[str, str | None], datetime | None] | None:
    """Return the tenant and user, and the expiry. Only this route shows an expired thread."""

    def parse(reply: Any) -> tuple[tuple[str, str | None], datetime | None]:
        thread, expiry = _thread(api, reply["thread"]), reply["thread"]["expires_at"]
        time = datetime.fromisoformat(expiry) if expiry else None
        return (thread.tenant_id, thread.user_id), time and time.replace(tzinfo=time.tzinfo or UTC)

    try:
        return await api.call(api.request("POST", _ROUTE + "/restore", thread_id), parse)
    except NotFoundError as error:
        if is_missing_thread(error):
            return None
        raise


async def touch_thread(api: Api, thread_id: str, text: str) -> Thread:
    if not isinstance(text, str):
        raise ValueError(f"first_user_text must be text, not {type(text).__name__}")
    request = api.request("GET", _ROUTE, check_thread_id(thread_id))
    thread, idle_action = await api.call(
        request, lambda reply: (_thread(api, reply["thread"]), reply["thread"]["idle_action"])
    )
    if thread.title in (None, "", thread_id, _GO_PLACEHOLDER_TITLE) and text.strip():
        return await change_thread(api, "PUT", thread_id, body={"title": derive_title(text)})
    # Only a PUT with a field moves `updated_at`, and sending the title could undo a rename.
    return await change_thread(api, "PUT", thread_id, body={"idle_action": idle_action or ""})


async def delete_thread(api: Api, thread_id: str) -> None:
    try:
        await api.call(api.request("DELETE", _ROUTE, check_thread_id(thread_id)), ignore)
    except NotFoundError as error:
        if not is_missing_thread(error):
            raise


async def thread_slice(
    api: Api, offset: int, limit: int, *, parent_id: str | None = None
) -> list[Thread]:
    """Return a stretch of the list by position, for pollers that compare it with what they know."""
    query = {"parent_thread": parent_id, "offset": offset, "limit": limit}
    request = api.request("GET", "/v1/threads", query=query)
    return await api.call(request, lambda reply: [_thread(api, raw) for raw in reply["threads"]])


def list_threads(
    api: Api,
    *,
    parent_id: str | None = None,
    include_archived: bool = False,
    page_size: int = _MAX_PAGE,
    max_items: int | None = None,
    marked: dict[str, str] | None = None,
) -> Pager[Thread]:
    """Return a pager of threads. `marked` collects each one's create mark."""
    if parent_id is not None:
        check_thread_id(parent_id)
    filters = {"parent_thread": parent_id, "include_hidden": include_archived}

    def parse(reply: Any) -> list[Thread]:
        if marked is not None:
            marked.update((raw["id"], raw["metadata"].get(CREATE_MARK)) for raw in reply["threads"])
        return [_thread(api, raw) for raw in reply["threads"]]

    async def fetch(offset: int, limit: int) -> list[Thread]:
        query = {**filters, "offset": offset, "limit": limit}
        return await api.call(api.request("GET", "/v1/threads", query=query), parse)

    from .._core.offsets import offset_pager  # A worker that lists nothing starts without it.

    return offset_pager(
        fetch,
        key=lambda thread: f"{thread.user_id}/{thread.id}",
        time=lambda thread: thread.updated_at,
        tokens=Tokens(api, "threads", parent_id),
        label=f"threads of workspace {api.workspace}",
        page_size=page_size,
        server_limit=_MAX_PAGE,
        max_items=max_items,
    )


async def create_thread(
    api: Api, *, title: str | None, parent_id: str | None, metadata: Mapping[str, Any] | None
) -> Thread:
    mark = os.urandom(16).hex()
    body = {
        "title": title,
        "parent_thread": parent_id,
        "ownership": "user" if api.workspace == USER_HOME else "workspace",
        "metadata": {**(metadata or {}), CREATE_MARK: mark},
    }
    request = api.request("POST", "/v1/threads", body=body)
    if parent_id is not None:
        # The server answers an unknown parent with a 500.
        await require_thread(api, parent_id)
    failures: list[BaseException] = []
    started = anyio.current_time()

    async def made_so_far() -> list[Thread]:
        """The list is by last update, so ours are among those updated since this call began."""
        if all(map(never_ran, failures)):
            return []
        marks: dict[str, str] = {}
        siblings = list_threads(
            api, parent_id=parent_id, include_archived=True, page_size=_RECOVERY_PAGE, marked=marks
        )
        ours, horizon = [], None
        async for thread in siblings:
            elapsed = timedelta(seconds=anyio.current_time() - started + _CLOCK_SLACK)
            horizon = horizon or thread.updated_at - elapsed
            if thread.updated_at < horizon:
                break
            if marks[thread.id] == mark:
                ours.append(thread)
                if len(ours) == len(failures) + bool(created):
                    break
        return ours

    async def attempt() -> Thread:
        if found := await made_so_far():
            twins.extend(found[:-1])
            return found[-1]
        try:
            created.append(await api.once(request, lambda reply: _thread(api, reply["thread"])))
        except MemoryLayerError as error:
            failures.append(error)
            raise
        return created[0]

    def worth_repeating(error: BaseException) -> bool:
        return error in failures and is_transient(error)  # A listing has had its own retries.

    created: list[Thread] = []
    twins: list[Thread] = []
    thread = await retrying(api.retry, "creating a thread", attempt, worth_repeating)
    # An attempt that was given up on may have landed since.
    for twin in await made_so_far() if created else twins:
        if twin.id != thread.id:
            await delete_thread(api, twin.id)
    return thread
