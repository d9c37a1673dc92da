"""A stretch of the thread list by position, for pollers that compare it with what they know."""

from .._core.api import Api
from .records import Thread, _thread


async def thread_slice(
    api: Api, offset: int, limit: int, *, parent_id: str | None = None
) -> list[Thread]:
    query = {"parent_thread": parent_id, "offset": offset, "limit": limit}
    request = api.request("GET", "/v1/threads", query=query)
    return await api.call(request, lambda reply: [_thread(api, raw) for raw in reply["threads"]])
