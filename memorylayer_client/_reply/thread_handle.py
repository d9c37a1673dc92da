"""What a reply reads of its thread, and how it writes to it."""

import functools
from contextlib import AbstractAsyncContextManager
from typing import Self

import attrs

from .._core.api import Api
from .._messages.message import ChatMessage
from .._transcript.home import Home
from .._transcript.read.copy import BATCH_ROWS, SPARE_ROWS, Copy
from .._transcript.read.source import Source, own_copy
from .._transcript.rows.row import Row
from .._transcript.write.changes import Changes


@attrs.frozen(eq=False, repr=False)
class ThreadHandle:
    """One thread of a Store, and the `Api` that its requests are sent through."""

    _home: Home
    _thread_id: str
    api: Api = attrs.Factory(lambda self: self._home.api, takes_self=True)

    def through(self, api: Api) -> Self:
        return attrs.evolve(self, api=api)

    @property
    def source(self) -> Source:
        return self._home.source(self._thread_id, self.api)

    def writing(self) -> AbstractAsyncContextManager[Changes]:
        return self._home.writing(self._thread_id, self.api)

    async def read(self, *names: str) -> Copy:
        """Return the thread's end as it is now, back past the named messages."""
        return await self.source.read(
            functools.partial(_rows_needed, names), expects_no_change=True
        )

    async def last_seen(self, name: str) -> Row | None:
        """Return a message's row as the Store last saw it, or None if the message has gone."""
        row = self.source.cached.end.transcript.live.get(name)
        return row or (await self.read(name)).transcript.live.get(name)

    def message_of(self, row: Row) -> ChatMessage | None:
        return own_copy(row, self.source.scope)


def _rows_needed(names: tuple[str, ...], copy: Copy) -> int:
    thread = copy.transcript
    if copy.is_unread or not thread.rows:
        return 2 * SPARE_ROWS
    for name in names:
        if not thread.knows(name) or thread.order.get(name) == 0:
            return max(len(copy.rows), BATCH_ROWS)
    return 0
