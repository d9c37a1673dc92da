"""The block in which a reply is written, and the `Reply` that the caller writes to."""

import contextlib
from collections.abc import Iterable
from types import TracebackType

import anyio
import anyio.lowlevel

from .._core.retry import summary
from .._messages.message import ChatMessage
from .._transcript.write.changes import distinct, message_list
from .generators import CooperativeScope, if_this_task_is_cancelled
from .streaming import ReplyStream
from .thread_handle import ThreadHandle


class Reply:
    """An answer that is being written, as `Store.reply` gives it.

    Until the block ends, the thread holds a draft, whose `meta["reply_status"]` is "streaming".
    `load_history`, pagers and followers show drafts. `load_context`, the providers' formats and
    `fork_thread` leave them out, and `update_message` refuses one. A draft whose worker has died
    stays until a reply takes it over. Its `meta["reply_expires_at"]`, an ISO 8601 time that a live
    writer keeps about 12 seconds ahead, is then in the past.

    A stop ends the block as an anyio cancel scope does: whatever it awaits is cancelled, and no
    exception comes out. With `in_generator`, the block ends instead at its next `write`,
    `save_step` or `finish`, so that the generator's reader is never cancelled. Clearing or deleting
    the thread, or removing the draft or its question, ends the block too and keeps no text.

    A reply with no text leaves no message unless it was stopped, so the same context can be tried
    again. If the last save fails, the block raises that error, and `text` still has the text.
    """

    def __init__(self, block: "ReplyBlock") -> None:
        self._stream, self._scope = block.stream, block.scope

    @property
    def id(self) -> str:
        """The id of the present draft, and of the finished message unless `finish` gives others."""
        return self._stream.draft_id

    @property
    def text(self) -> str:
        """All that has been written, or all since the last `save_step`."""
        return self._stream.text

    @property
    def stopped(self) -> bool:
        """Whether a stop, a removal, a clear, a delete or a takeover has ended the reply."""
        return self._stream.is_stopped

    @property
    def messages(self) -> list[ChatMessage]:
        """The messages that are stored: each step's, and after the block the last one too."""
        return list(self._stream.stored)

    async def write(self, text: str) -> None:
        """Add to the text, without waiting for the network.

        The draft is updated about once a second, and less often past 16,000 characters or under a
        rate limit. A failed update is logged, and the next one makes up for it.
        """
        if not isinstance(text, str):
            raise ValueError(f"text must be a string, not {type(text).__name__}")
        self._stream.add(text)
        await self._end_the_block_if_stopped()

    async def finish(self, messages: Iterable[ChatMessage]) -> None:
        """Replace the draft with whole messages, such as a provider's with its tool calls.

        If the reply has been stopped meanwhile, they are not stored and the block ends.
        """
        if not await self._stream.store(distinct(message_list(messages)), is_last=True):
            await self._end_the_block_if_stopped()

    async def save_step(self, messages: Iterable[ChatMessage]) -> None:
        """Like `finish`, but keep the turn and go on with a new draft, as a tool loop does."""
        if not await self._stream.store(distinct(message_list(messages)), is_last=False):
            await self._end_the_block_if_stopped()

    async def _end_the_block_if_stopped(self) -> None:
        await anyio.lowlevel.checkpoint()
        if isinstance(self._scope, CooperativeScope):
            self._scope.raise_if_cancelled()

    def __repr__(self) -> str:
        return f"Reply(id={self.id!r})"


class ReplyBlock:
    """The context manager that `Store.reply` returns."""

    def __init__(
        self,
        thread: ThreadHandle,
        context: list[ChatMessage],
        old_ids: list[str],
        in_generator: bool,
    ) -> None:
        self._thread, self._context, self._old_ids = thread, context, old_ids
        self._in_generator = in_generator

    async def __aenter__(self) -> Reply:
        self.scope = CooperativeScope() if self._in_generator else anyio.CancelScope()
        self.stream = ReplyStream(self._thread, self._old_ids, on_stop=self.scope.cancel)
        await self.stream.start(self._context)
        self._open = contextlib.ExitStack()
        self._open.enter_context(if_this_task_is_cancelled(self.stream.cancel))
        self._open.enter_context(self.scope)
        return Reply(self)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        failure = error
        try:
            if self._open.__exit__(kind, error, traceback):
                failure = None  # The reply was stopped.
        except BaseException as others:  # They were in one exception group with the stop.
            failure = others
        await self.stream.close(failure)
        if unsaved := self.stream.error:
            if failure is None:
                raise unsaved
            failure.add_note(f"The reply's text was not saved either: {summary(unsaved)}")
        if failure is not None and failure is not error:
            raise failure
        return failure is None
