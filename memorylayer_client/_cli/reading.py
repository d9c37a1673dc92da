"""Going through a thread of any length in constant memory."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import AsyncIterator, Callable

from .._core.api import Api
from .._errors import UnreadableMessageError
from .._messages.message import ChatMessage
from .._store import Store
from .._transcript.read.copy import UNREAD
from .._transcript.read.reader import Reader, everything


class DiskSet:
    """A set of JSON values, as digests in a database that SQLite moves to disk when it grows."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE members (digest PRIMARY KEY) WITHOUT ROWID")

    def add(self, value: object) -> bool:
        """Add it, and say whether it was new."""
        insert = "INSERT OR IGNORE INTO members VALUES (?)"
        return self._db.execute(insert, _digest(value)).rowcount > 0

    def __contains__(self, value: object) -> bool:
        select = "SELECT 1 FROM members WHERE digest = ?"
        return self._db.execute(select, _digest(value)).fetchone() is not None

    def close(self) -> None:
        self._db.close()


def _digest(value: object) -> list[bytes]:
    return [hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:16]]


async def messages_of(
    store: Store, thread_id: str, report: Callable[[str], None]
) -> AsyncIterator[ChatMessage]:
    """Yield each readable message once, oldest first. `report` is told if there are others.

    Iterating over the pager would keep every id in memory.
    """
    pager, token = store.messages(thread_id), None
    with contextlib.closing(DiskSet()) as seen:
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


async def removed_from(api: Api, thread_id: str) -> set[str]:
    """Return the ids of the messages that were removed or replaced. It holds the whole thread."""
    reader = Reader(api, thread_id)
    copy = await reader.satisfy(await reader.extend(UNREAD, everything(UNREAD)), everything)
    return set(copy.transcript.retired)


def describe_unreadable(error: UnreadableMessageError) -> str:
    # The error ends with advice for programs.
    return f"{str(error).rpartition('; ')[0]}; it is left out, as is any other such row"
