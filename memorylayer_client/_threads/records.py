"""Thread records and the requests that manage them."""

import unicodedata
import uuid
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from .._core.api import Api, ignore
from .._core.converter import structure
from .._core.identity import USER_HOME
from .._core.ids import path_segment
from .._core.offsets import offset_pager
from .._core.paging import Pager
from .._core.retry import is_transient, never_ran, retrying
from .._core.revisions import CREATE_MARK, without_create_mark
from .._errors import MemoryLayerError, NotFoundError

_MAX_PAGE = 200

_ROUTE = "/v1/threads/{thread_id}"
_TITLE_LENGTH = 60


@attrs.frozen(kw_only=True)
class Thread:
    """A conversation's record.

    A thread that a save created has its id as its title. `message_count` is the server's next
    index: deletes do not lower it, and overlapping writers can leave it short.
    """

    id: str
    title: str | None
    workspace_id: str
    tenant_id: str
    user_id: str | None
    parent_id: str | None
    message_count: int
    metadata: dict[str, Any]
    archived: bool
    created_at: datetime
    updated_at: datetime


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


def is_missing_thread(error: BaseException) -> bool:
    return isinstance(error, NotFoundError) and error.detail.startswith("Thread ")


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


def _thread(raw: dict[str, Any]) -> Thread:
    metadata = without_create_mark(raw["metadata"])
    renamed = {"parent_id": raw["parent_thread"], "archived": raw["hidden_at"] is not None}
    return structure(raw | renamed | {"metadata": metadata}, Thread)


def _parse(reply: Any) -> Thread:
    return _thread(reply["thread"])


async def change_thread(
    api: Api, method: str, thread_id: str, action: str = "", body: dict[str, Any] | None = None
) -> Thread:
    request = api.request(method, _ROUTE + action, check_thread_id(thread_id), body=body)
    return await api.call(request, _parse)


async def require_thread(api: Api, thread_id: str) -> Thread:
    return await change_thread(api, "GET", thread_id)


async def get_thread(api: Api, thread_id: str) -> Thread | None:
    try:
        return await require_thread(api, thread_id)
    except NotFoundError as error:
        if is_missing_thread(error):
            return None
        raise


async def touch_thread(api: Api, thread_id: str, text: str) -> Thread:
    if not isinstance(text, str):
        raise ValueError(f"first_user_text must be text, not {type(text).__name__}")
    request = api.request("GET", _ROUTE, check_thread_id(thread_id))
    title, idle_action = await api.call(
        request, lambda reply: (reply["thread"]["title"], reply["thread"]["idle_action"])
    )
    if (not title or title == thread_id) and text.strip():
        return await change_thread(api, "PUT", thread_id, body={"title": derive_title(text)})
    # Only a PUT with a field moves `updated_at`, and sending the title could undo a rename.
    return await change_thread(api, "PUT", thread_id, body={"idle_action": idle_action or ""})


async def delete_thread(api: Api, thread_id: str) -> None:
    try:
        await api.call(api.request("DELETE", _ROUTE, check_thread_id(thread_id)), ignore)
    except NotFoundError as error:
        if not is_missing_thread(error):
            raise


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
        return [_thread(raw) for raw in reply["threads"]]

    async def fetch(offset: int, limit: int) -> list[Thread]:
        query = {**filters, "offset": offset, "limit": limit}
        return await api.call(api.request("GET", "/v1/threads", query=query), parse)

    return offset_pager(
        fetch,
        key=lambda thread: f"{thread.user_id}/{thread.id}",
        time=lambda thread: thread.updated_at,
        label=f"threads of workspace {api.workspace}",
        page_size=page_size,
        server_limit=_MAX_PAGE,
        max_items=max_items,
    )


async def create_thread(
    api: Api, *, title: str | None, parent_id: str | None, metadata: Mapping[str, Any] | None
) -> Thread:
    mark = uuid.uuid4().hex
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
    marks: dict[str, str] = {}
    siblings = list_threads(api, parent_id=parent_id, include_archived=True, marked=marks)
    failures: list[BaseException] = []

    async def attempt() -> Thread:
        if not all(map(never_ran, failures)):
            async for thread in siblings:
                if marks[thread.id] == mark:
                    return thread
        try:
            return await api.once(request, _parse)
        except MemoryLayerError as error:
            failures.append(error)
            raise

    def worth_repeating(error: BaseException) -> bool:
        return error in failures and is_transient(error)  # A listing has had its own retries.

    created = await retrying(api.retry, "creating a thread", attempt, worth_repeating)
    if not all(map(never_ran, failures)):
        # An attempt that was given up on may have landed since.
        for thread in (await siblings.page()).items:
            if marks[thread.id] == mark and thread.id != created.id:
                await delete_thread(api, thread.id)
    return created
