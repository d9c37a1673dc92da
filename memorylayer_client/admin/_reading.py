"""Reading a thread of any length in constant memory."""

import contextlib
import json
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from .._core.api import Api
from .._core.quirks import is_missing_thread
from .._core.retry import retrying
from .._core.revisions import Json
from .._errors import NotFoundError, UnreadableMessageError
from .._messages.message import ChatMessage
from .._store import Store
from .._threads.records import Thread, check_thread_id, send_record


class DiskMap:
    """JSON values by JSON keys, in a database that SQLite moves to disk when it grows."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE entries (key PRIMARY KEY, value)")

    def add(self, key: object, value: object = True) -> bool:
        """Add an entry unless its key is there, and return whether it was new."""
        insert = "INSERT OR IGNORE INTO entries VALUES (?, ?)"
        return self._db.execute(insert, [json.dumps(key), json.dumps(value)]).rowcount > 0

    def get(self, key: object) -> Any:
        select = "SELECT value FROM entries WHERE key = ?"
        row = self._db.execute(select, [json.dumps(key)]).fetchone()
        return row and json.loads(row[0])

    def pop(self, key: object) -> Any:
        value = self.get(key)
        self._db.execute("DELETE FROM entries WHERE key = ?", [json.dumps(key)])
        return value

    def items(self) -> Iterator[tuple[Any, Any]]:
        """Yield the entries in the order in which they were added."""
        for key, value in self._db.execute("SELECT key, value FROM entries ORDER BY rowid"):
            yield json.loads(key), json.loads(value)

    def is_empty(self) -> bool:
        return self._db.execute("SELECT 1 FROM entries").fetchone() is None

    def close(self) -> None:
        self._db.close()


async def messages_of(
    store: Store, thread_id: str, report: Callable[[str], object] = lambda _reason: None
) -> AsyncIterator[ChatMessage]:
    """Yield each readable message once, oldest first. `report` is told if there are others.

    Iterating over the pager would keep every id in memory.
    """
    pager, token = store.messages(thread_id), None
    with contextlib.closing(DiskMap()) as seen:
        while True:
            try:
                page = await pager.page(token)
            except UnreadableMessageError as error:
                report(describe_unreadable(error))
                pager = store.messages(thread_id, skip_unreadable=True)
                page = await pager.page(token)
            for message in page.items:
                if seen.add(message.id):
                    yield message
            if (token := page.next_token) is None:
                return


def describe_unreadable(error: UnreadableMessageError) -> str:
    # The error ends with advice for programs.
    return f"{str(error).rpartition('; ')[0]}; it is left out, as is any other such row"


async def thread_with_json(api: Api, thread_id: str) -> tuple[Thread, Json] | None:
    """Return a thread, and its record as the server has it, or None if there is no such thread."""
    request = api.request("GET", "/v1/threads/{thread_id}", check_thread_id(thread_id))
    try:
        return await retrying(api.retry, f"GET {request.path}", lambda: send_record(api, request))
    except NotFoundError as error:
        if is_missing_thread(error):
            return None
        raise
