"""One thread, as a call reads it: through the reader, from and into the Store's cache."""

import functools
from collections.abc import Hashable

from ..._core.api import Api
from ..._core.identity import calling_user
from ..._core.ids import digest
from ..._core.retry import logger
from ..._errors import UnreadableMessageError
from ..._messages.copying import detached
from ..._messages.message import ChatMessage
from ..rows.ordering import by_index
from ..rows.revisions import Revision, ThreadScopes, write_revision
from ..rows.row import Row
from .cache import Cache
from .copy import UNREAD, Copy
from .listing import MAX_PAGE
from .reader import Need, Reader, everything


def scope_of(api: Api, thread_id: str) -> str:
    """Return what stands for a thread in its messages' revisions and its followers' cursors."""
    return digest(api.workspace, api.user_id, thread_id)


def revision_of(row: Row, scope: str) -> str | None:
    if row.revision is None and row.message:
        revision = Revision.of(row.message, row.place, row.mark)
        row.revision = write_revision(revision, scope, row.message_id)
    return row.revision


def own_copy(row: Row, scope: str) -> ChatMessage | None:
    """Return the row's message for a caller, with its revision."""
    return row.message and detached(row.message, row.revision or revision_of(row, scope))


class Source:
    """One call's access to a thread: its `Reader`, and what the Store has cached of it."""

    def __init__(self, api: Api, thread_id: str, cache: Cache, key: Hashable) -> None:
        self.reader = Reader(api, thread_id)
        self.api, self.thread_id, self.cached = api, thread_id, cache.get(key)
        self.address = api.workspace, thread_id
        self._cache, self._key = cache, key
        self._scopes: ThreadScopes | None = None

    async def read(self, need: Need, *, expects_no_change: bool = False) -> Copy:
        """Return the thread's end as it is now, as far back as `need` asks.

        A copy that reaches a clear is given as whole, for reading only.
        """
        writes, copy = self.cached.writes, self.cached.end
        if copy.is_unread:
            copy, held = await self.reader.extend(UNREAD, need(UNREAD)), 0
        else:
            copy = await (
                self.reader.catch_up_if_changed if expects_no_change else self.reader.catch_up
            )(copy)
            held = len(copy.rows)
        copy = await self.reader.satisfy(copy, lambda one: 0 if one.reaches_a_clear else need(one))
        needs_all = len(copy.rows) > held or need is everything
        self.offer(copy, writes, len(copy.rows) if needs_all else 0)
        return copy if copy.is_whole or not copy.reaches_a_clear else copy.as_whole()

    def offer(self, copy: Copy, writes: int, rows_needed: int) -> None:
        """Cache a copy. `writes` is `cached.writes` as it was before the read began."""
        if not copy.ends_at_a_clear:
            self.cached.keep_read(copy, writes, rows_needed)
        self.keep()

    def keep(self) -> None:
        """Count the thread as just used, at its present size."""
        self._cache.keep(self._key, self.cached)

    @functools.cached_property
    def scope(self) -> str:
        return scope_of(self.api, self.thread_id)

    async def scopes(self) -> ThreadScopes:
        """With no authority, the first call asks the server whom it sees."""
        if self._scopes is None:
            user_id = self.api.user_id or await calling_user(self.api)
            of_made = digest(self.api.workspace, user_id, self.thread_id)
            self._scopes = ThreadScopes(self.scope, of_made)
        return self._scopes

    async def messages_of(
        self, copy: Copy, rows: list[Row], *, skip_unreadable: bool = False
    ) -> list[ChatMessage]:
        """Return the rows' messages as the caller's own, and account for unreadable ones."""
        messages = [message for row in rows if (message := own_copy(row, self.scope))]
        if len(messages) < len(rows):
            if not skip_unreadable:
                raise await self.unreadable(copy, next(row for row in rows if row.message is None))
            skipped = len(rows) - len(messages)
            logger.warning("thread %r: skipped %d unreadable rows", self.thread_id, skipped)
        return messages

    def note_load(self, messages: list[ChatMessage]) -> None:
        """Remember the revisions that a load has given out, for a summary that may follow."""
        self.cached.last_load = {message.id: message.revision for message in messages}
        self.keep()

    async def unreadable(self, copy: Copy, bad: Row) -> UnreadableMessageError:
        """Return the error for a row of the copy. Its position takes counting all before it."""
        position = copy.skipped + _depth(copy, bad)
        if copy.newest_first:
            while not copy.is_whole:
                copy = await self.reader.extend(copy.without_first(len(copy.rows)), MAX_PAGE)
            position = max(copy.skipped + len(copy.rows) - 1 - position, 0)
        name = self.thread_id
        rest = f"store.load_history({name!r}, window=None, skip_unreadable=True) gives the rest"
        if bad.id:
            advice = (
                f"store.remove_messages({name!r}, [{bad.message_id!r:.200}]) deletes it, and {rest}"
            )
        else:
            advice = f"{rest}, to save in another thread; only delete_thread removes the row"
        return UnreadableMessageError(
            f"thread {name!r}: the row at position {position} is unreadable "
            f"({bad.problem}); {advice}",
            thread_id=name,
            position=position,
        )


def _depth(copy: Copy, row: Row) -> int:
    """Return how many of the copy's rows come before this one, however its batch was listed."""
    if row not in copy.rows:
        return 0
    places = [at for at, other in enumerate(copy.rows) if other.time == row.time]
    batch = [copy.rows[at] for at in places]
    if all(other.id for other in batch):
        batch.sort(key=by_index, reverse=copy.newest_first)
    return places[batch.index(row)]
