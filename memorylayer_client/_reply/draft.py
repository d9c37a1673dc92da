"""A reply's message in the thread, as its writer changes it.

Every change is made only if the message is as the writer last saw it. So a stop, a removal, an
edit or a takeover is never overwritten, whichever process made it.
"""

import os
from collections.abc import Callable
from datetime import timedelta

import attrs

from .._errors import StaleHistoryError
from .._messages import unfinished
from .._messages.message import ChatMessage
from .._messages.unfinished import EXPIRY_KEY, STATUS_KEY, WRITER_KEY, Status, is_draft
from .._transcript.rows.row import Row
from .._transcript.write.standing import is_same
from .access import ThreadAccess

_OUR_KEYS = (STATUS_KEY, EXPIRY_KEY, WRITER_KEY)
_MAX_TRIES = 8


def with_marks(message: ChatMessage, marks: dict[str, str]) -> ChatMessage:
    """Return the message with these of a reply's keys in `meta`, and no others of them."""
    meta = {key: value for key, value in message.meta.items() if key not in _OUR_KEYS}
    return attrs.evolve(message, meta=meta | marks, revision=None)


class DraftWriter:
    """`old_ids` are the messages that go once the draft has something to show in their stead.

    `answers` is the id of the last message that the model was given. The reply goes if that does.
    """

    def __init__(self, old_ids: list[str]) -> None:
        self._name, self.old_ids = os.urandom(8).hex(), old_ids
        self.answers: str | None = None
        # What the thread may hold: the last version that was confirmed, and those sent since.
        self._versions = [ChatMessage.assistant()]

    @property
    def message(self) -> ChatMessage:
        """The version that was last known to be stored."""
        return self._versions[0]

    def first_version(self, base: ChatMessage, lease: float) -> ChatMessage:
        """Return an empty draft with the id of `base`, which is from now on this writer's."""
        self._versions = [self._as_draft(base, "", lease)]
        return self.message

    def _as_draft(self, base: ChatMessage, text: str, lease: float) -> ChatMessage:
        expiry = (unfinished.now() + timedelta(seconds=lease)).isoformat()
        marks = {STATUS_KEY: "streaming", EXPIRY_KEY: expiry, WRITER_KEY: self._name}
        return with_marks(attrs.evolve(base, content=text or ()), marks)

    def _ours(self, row: Row | None) -> ChatMessage | None:
        """Return the row's message, if others have at most stopped it."""
        if row and (stored := row.message) and stored.meta.get(WRITER_KEY) == self._name:
            return stored if any(is_same(one, stored) for one in self._versions[::-1]) else None
        return None

    async def look(self, thread: ThreadAccess) -> bool:
        """Say whether the reply may go on."""
        now = (await thread.read(self.message.id)).transcript
        if self.answers in now.retired:
            await self.withdraw(thread)
            return False
        stored = self._ours(now.live.get(self.message.id))
        return stored is not None and is_draft(stored)

    async def update(self, thread: ThreadAccess, text: str, lease: float) -> bool:
        """Store the text so far, and say whether the reply may go on."""

        def change(stored: ChatMessage) -> list[ChatMessage] | None:
            if not is_draft(stored):
                return None
            self._versions.append(self._as_draft(stored, text, lease))
            return self._versions[-1:]

        if not await self._swap(thread, change):
            return False
        del self._versions[:-1]
        return True

    async def finish(self, thread: ThreadAccess, messages: list[ChatMessage]) -> bool:
        """Put whole messages in the draft's stead, and say whether the reply still could."""
        done = await self._swap(thread, lambda stored: messages if is_draft(stored) else None)
        return done is not None

    async def save_step(
        self, thread: ThreadAccess, messages: list[ChatMessage], lease: float
    ) -> bool:
        """Like `finish`, but an empty draft follows the messages, so the turn is never free."""
        following = self._as_draft(ChatMessage.assistant(), "", lease)
        goes_on = await self.finish(thread, [*messages, following])
        self._versions = [following] if goes_on else self._versions
        return goes_on

    async def end(
        self, thread: ThreadAccess, text: str, status: Status | None
    ) -> list[ChatMessage] | None:
        """Store the last version, and return what is left of the reply, or None if it was lost."""

        def change(stored: ChatMessage) -> list[ChatMessage]:
            how = status if is_draft(stored) else "stopped"
            # An empty reply stays only to show that someone wants the question left unanswered.
            if not text and (how != "stopped" or self.old_ids):
                return []
            last = attrs.evolve(stored, content=text or ())
            return [with_marks(last, {STATUS_KEY: how} if how else {})]

        return await self._swap(thread, change)

    async def withdraw(self, thread: ThreadAccess) -> None:
        await self._swap(thread, lambda _stored: [])

    async def _swap(
        self, thread: ThreadAccess, change: Callable[[ChatMessage], list[ChatMessage] | None]
    ) -> list[ChatMessage] | None:
        """Store and return what `change` makes of the message. None says that it has not."""
        tries = 0
        while (row := await thread.last_seen(self.message.id)) and (stored := self._ours(row)):
            if not row.mark.retires.keys().isdisjoint(self.old_ids):
                self.old_ids = []
            if (new := change(stored)) is None:
                break
            has_something_to_show = any(message.content for message in new)
            try:
                async with thread.writing() as changes:
                    await changes.swap(stored, new, self.old_ids if has_something_to_show else [])
            except StaleHistoryError:
                if (tries := tries + 1) == _MAX_TRIES:
                    raise
                if await self._gave_way(thread):
                    break
            else:
                self.old_ids = [] if has_something_to_show else self.old_ids
                return None if new and await self._went_with_its_question(thread, new) else new
        return None

    async def _went_with_its_question(self, thread: ThreadAccess, new: list[ChatMessage]) -> bool:
        """Remove what has just been stored, if the read that confirmed it showed that mark."""
        if self.answers not in thread.source.cached.end.transcript.retired:
            return False
        async with thread.writing() as changes:
            await changes.remove([message.id for message in new])
        return True

    async def _gave_way(self, thread: ThreadAccess) -> bool:
        """Remove the draft, if another call has taken out what it was to replace."""
        if not self.old_ids:
            return False
        now = (await thread.read(self.message.id, *self.old_ids)).transcript
        row = now.live.get(self.message.id)
        if row is None or can_replace(row, now.live, self.old_ids):
            return False
        await self.withdraw(thread)
        return True


def can_replace(draft: Row, live: dict[str, Row], old_ids: list[str]) -> bool:
    """Whether the old messages are still there, or else it is this draft that took them out."""
    return live.keys() >= set(old_ids) or not draft.mark.retires.keys().isdisjoint(old_ids)
