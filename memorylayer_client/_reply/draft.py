"""A reply's message in the thread, as its writer changes it.

Every change is made only if the message is as the writer last saw it. So a stop, a removal, an
edit or a takeover is never overwritten, whichever process made it.
"""

import os
from collections.abc import Callable
from datetime import timedelta

import attrs

from .._core.retry import never_ran
from .._errors import StaleHistoryError, TransportError
from .._messages import unfinished
from .._messages.message import ChatMessage
from .._messages.unfinished import EXPIRY_KEY, STATUS_KEY, WRITER_KEY, Status, is_draft
from .._transcript.rows.row import Row
from .._transcript.write.standing import is_same
from .._transport.protocol import Request, Response, Transport
from .thread_handle import ThreadHandle

_REPLY_KEYS = (STATUS_KEY, EXPIRY_KEY, WRITER_KEY)
_MAX_TRIES = 8


def with_reply_meta(message: ChatMessage, reply_meta: dict[str, str]) -> ChatMessage:
    """Return the message with these of a reply's keys in `meta`, and no others of them."""
    meta = {key: value for key, value in message.meta.items() if key not in _REPLY_KEYS}
    return attrs.evolve(message, meta=meta | reply_meta, revision=None)


@attrs.define
class _UnansweredAppends:
    """A transport that counts the appends which the server may still carry out."""

    _transport: Transport
    count: int = 0

    async def send(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._transport.send(request)
        self.count += 1
        try:
            response = await self._transport.send(request)
        except TransportError as error:
            if never_ran(error):
                self.count -= 1
            raise
        if response.status <= 500:  # A higher status is a proxy's, which has given up waiting.
            self.count -= 1
        return response


class DraftWriter:
    """Changes one reply's draft.

    `old_ids` names the messages that it regenerates, which are removed once it has some content.
    `question_id` names the last message that the model was given. If that is removed, so is the
    reply.
    """

    def __init__(self, old_ids: list[str]) -> None:
        self._name, self.old_ids = os.urandom(8).hex(), old_ids
        self.question_id: str | None = None
        # What the thread may hold: the last version that was confirmed, and those sent since.
        self._versions = [ChatMessage.assistant()]
        self._finish_may_land = False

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
        reply_meta = {STATUS_KEY: "streaming", EXPIRY_KEY: expiry, WRITER_KEY: self._name}
        return with_reply_meta(attrs.evolve(base, content=text or ()), reply_meta)

    def _own_message(self, row: Row | None) -> ChatMessage | None:
        """Return the row's message if it is as this writer left it, apart from a stop."""
        if row and (stored := row.message) and stored.meta.get(WRITER_KEY) == self._name:
            return stored if any(is_same(one, stored) for one in self._versions[::-1]) else None
        return None

    async def may_go_on(self, thread: ThreadHandle) -> bool:
        """Read the thread, and return False if the reply has been stopped or removed."""
        now = (await thread.read(self.message.id)).transcript
        if self.question_id in now.retired:
            await self.withdraw(thread)
            return False
        stored = self._own_message(now.live.get(self.message.id))
        return stored is not None and is_draft(stored)

    async def update(self, thread: ThreadHandle, text: str, lease: float) -> bool:
        """Store the text so far, and return whether the reply may go on."""

        def change(stored: ChatMessage) -> list[ChatMessage] | None:
            if not is_draft(stored):
                return None
            self._versions.append(self._as_draft(stored, text, lease))
            return self._versions[-1:]

        if not await self._swap(thread, change):
            return False
        del self._versions[:-1]
        return True

    async def finish(self, thread: ThreadHandle, messages: list[ChatMessage]) -> bool:
        """Replace the draft with whole messages. Return False if the reply has been stopped."""
        counter = _UnansweredAppends(thread.api.transport)
        thread = thread.through(attrs.evolve(thread.api, transport=counter))
        done = None
        try:
            done = await self._swap(thread, lambda stored: messages if is_draft(stored) else None)
        finally:
            self._finish_may_land = done is None and (self._finish_may_land or counter.count > 0)
        return done is not None

    async def save_step(
        self, thread: ThreadHandle, messages: list[ChatMessage], lease: float
    ) -> bool:
        """Like `finish`, but an empty draft follows the messages, so the turn is never free."""
        following = self._as_draft(ChatMessage.assistant(), "", lease)
        goes_on = await self.finish(thread, [*messages, following])
        self._versions = [following] if goes_on else self._versions
        return goes_on

    async def end(
        self, thread: ThreadHandle, text: str, status: Status | None
    ) -> list[ChatMessage] | None:
        """Store the last version, and return what is left of the reply, or None if it was lost."""

        def change(stored: ChatMessage) -> list[ChatMessage]:
            if self._finish_may_land and not is_draft(stored):
                # The stop's row has the same derived id as the unanswered `finish`, which the
                # server therefore refuses. Adding the rest of the text would delete that row. So
                # can a later edit of the message, or updates after the caller caught the error.
                return [stored]
            how = status if is_draft(stored) else "stopped"
            # An empty reply stays only to show that someone wants the question left unanswered.
            if not text and (how != "stopped" or self.old_ids):
                return []
            last = attrs.evolve(stored, content=text or ())
            return [with_reply_meta(last, {STATUS_KEY: how} if how else {})]

        return await self._swap(thread, change)

    async def withdraw(self, thread: ThreadHandle) -> None:
        await self._swap(thread, lambda _stored: [])

    async def _swap(
        self, thread: ThreadHandle, change: Callable[[ChatMessage], list[ChatMessage] | None]
    ) -> list[ChatMessage] | None:
        """Store and return what `change` makes of the message, or return None if it is too late."""
        tries = 0
        while (row := await thread.last_seen(self.message.id)) and (
            stored := self._own_message(row)
        ):
            if not row.mark.retires.keys().isdisjoint(self.old_ids):
                self.old_ids = []
            if (new := change(stored)) is None:
                break
            if new and new[0] is stored:
                return new
            has_something_to_show = any(message.content for message in new)
            try:
                async with thread.writing() as changes:
                    await changes.swap(stored, new, self.old_ids if has_something_to_show else [])
            except StaleHistoryError:
                if (tries := tries + 1) == _MAX_TRIES:
                    raise
                if await self._withdraw_if_overtaken(thread):
                    break
            else:
                self.old_ids = [] if has_something_to_show else self.old_ids
                return (
                    None if new and await self._remove_if_the_question_is_gone(thread, new) else new
                )
        return None

    async def _remove_if_the_question_is_gone(
        self, thread: ThreadHandle, new: list[ChatMessage]
    ) -> bool:
        """Remove what has just been stored, if the read that confirmed it found no question."""
        if self.question_id not in thread.source.cached.end.transcript.retired:
            return False
        async with thread.writing() as changes:
            await changes.remove([message.id for message in new])
        return True

    async def _withdraw_if_overtaken(self, thread: ThreadHandle) -> bool:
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
