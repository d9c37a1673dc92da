"""The requests that add and delete a thread's rows. Repeating them safely is the loop's job."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._core.api import Api
from ..._core.quirks import is_missing_row, is_missing_thread
from ..._core.replies import ignore
from ..._errors import NotFoundError
from ..._transport.protocol import Request
from ..read.listing import MESSAGES_ROUTE, parse_rows
from ..rows.row import Row


class Receipt(NamedTuple):
    """The reply to an append. PostgreSQL's has no rows if the thread vanished meanwhile."""

    rows: list[Row]
    next_index: int


def _parse_receipt(reply: Any) -> Receipt:
    return Receipt(parse_rows(reply["messages"]), int(reply["new_message_count"]))


async def append_rows(api: Api, thread_id: str, rows: Iterable[bytes]) -> Receipt:
    body = b'{"messages":[%s]}' % b",".join(rows)
    return await api.without_retries(
        api.request("POST", MESSAGES_ROUTE, thread_id, body=body), _parse_receipt
    )


async def delete_row(api: Api, thread_id: str, row_id: str) -> None:
    await _delete(api, api.request("DELETE", MESSAGES_ROUTE + "/{message_id}", thread_id, row_id))


async def drop_thread(api: Api, thread_id: str) -> None:
    await _delete(api, api.request("DELETE", "/v1/threads/{thread_id}", thread_id))


async def _delete(api: Api, request: Request) -> None:
    try:
        await api.without_retries(request, ignore)
    except NotFoundError as error:
        if not (is_missing_row(error) or is_missing_thread(error)):
            raise
