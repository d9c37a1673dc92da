"""The block in which a reply is written, and the task beside it that keeps the draft current."""

import contextlib
import io
from collections.abc import AsyncIterator, Iterable

import anyio
import anyio.lowlevel

from .._core.retry import logger, summary
from .._errors import MemoryLayerError, StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.unfinished import STATUS_KEY, Status
from .._transcript.write.changes import distinct, message_list
from .access import ThreadAccess
from .draft import DraftWriter
from .pace import Throttle
from .turn import take_turn

_UPDATE_TIME = 10.0
_TIME_AFTER_CANCELLATION = 5.0


class Reply:
    """An answer that is being written, as `Store.reply` gives it."""

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream

    @property
    def id(self) -> str:
        """The present draft's id, which stays its message's unless whole messages replace it."""
        return self._stream.writer.message.id

    @property
    def text(self) -> str:
        """All that has been written, since any `save_step`."""
        return self._stream.text.getvalue()

    @property
    def stopped(self) -> bool:
        """Whether a stop, a removal, a clear, a delete or a takeover has ended it."""
        return self._stream.is_stopped

    @property
    def messages(self) -> list[ChatMessage]:
        """What it has stored for good: each step, and after the block the last message too."""
        return list(self._stream.stored)

    async def write(self, text: str) -> None:
        """Add to the text. It never waits for the network, and followers get it soon after."""
        if not isinstance(text, str):
            raise ValueError(f"text must be a string, not {type(text).__name__}")
        self._stream.add(text)
        await anyio.lowlevel.checkpoint()

    async def finish(self, messages: Iterable[ChatMessage]) -> None:
        """Store whole messages in the draft's stead, such as a provider's with its tool calls.

        If the reply has been stopped meanwhile, they are not stored and the block ends.
        """
        await self._stream.store(distinct(message_list(messages)), is_last=True)

    async def save_step(self, messages: Iterable[ChatMessage]) -> None:
        """Like `finish`, but keep the turn and go on with a new draft, as a tool loop does."""
        await self._stream.store(distinct(message_list(messages)), is_last=False)

    def __repr__(self) -> str:
        return f"Reply(id={self.id!r})"


class Stream:
    """One reply's state. Its `run` makes the last write too, so no cancellation cuts that short."""

    def __init__(self, thread: ThreadAccess, old_ids: list[str]) -> None:
        self._thread, self.throttle = thread, Throttle(thread.api)
        self.writer = DraftWriter(old_ids)
        self.text, self._sent = io.StringIO(newline=""), 0
        self.stored: list[ChatMessage] = []
        self.error: Exception | None = None  # Of the last write.
        self.is_stopped = self._has_ended = self._is_stored = self._has_failed_before = False
        self._status: Status | None = None
        self.block, self.task = anyio.CancelScope(), anyio.CancelScope(shield=True)
        self._waiting, self._sleep = anyio.CancelScope(), anyio.CancelScope()
        self._writing = anyio.Lock()
        self.is_done = anyio.Event()

    def _check_that_it_is_open(self) -> None:
        if self._has_ended and not self.is_stopped:
            raise ValueError("this reply has ended; begin another with store.reply")

    def add(self, text: str) -> None:
        self._check_that_it_is_open()
        if not self.is_stopped:
            had_news = self._has_news
            self.text.write(text)
            if not had_news:
                self._sleep.deadline = self._next_due

    @property
    def _has_news(self) -> bool:
        return self.text.tell() > self._sent

    @property
    def _next_due(self) -> float:
        return self.throttle.next_due(self.text.tell(), self._has_news)

    async def store(self, messages: list[ChatMessage], *, is_last: bool) -> None:
        self._check_that_it_is_open()
        async with self._writing:
            if not self.is_stopped and await self._store(messages, is_last):
                self.stored += messages
                return
            self._stop()
        await anyio.lowlevel.checkpoint()

    async def _store(self, messages: list[ChatMessage], is_last: bool) -> bool:
        if is_last:
            self._is_stored = await self.writer.finish(self._thread, messages)
            if self._is_stored:
                self.end(None)
            return self._is_stored
        if not await self.writer.save_step(self._thread, messages, self.throttle.lease(0)):
            return False
        self.text, self._sent = io.StringIO(newline=""), 0
        self.throttle.start()
        return True

    def end(self, status: Status | None) -> None:
        if not self._has_ended:
            self._has_ended, self._status = True, status
            self._waiting.cancel()

    def _stop(self) -> None:
        self.is_stopped = True
        self.end("stopped")
        self.block.cancel()

    async def run(self) -> None:
        with self.task:
            try:
                await self._keep_the_draft_current()
                async with self._writing:
                    await self._store_the_end()
            except Exception as error:
                self.error = error
        self.is_done.set()

    async def _keep_the_draft_current(self) -> None:
        self.throttle.start()
        while not self._has_ended:
            with anyio.CancelScope() as self._waiting:
                with anyio.CancelScope(deadline=self._next_due) as self._sleep:
                    await anyio.sleep_forever()
                await self.throttle.admit()
            async with self._writing:
                if not self._has_ended and not await self._update_or_look():
                    self._stop()

    async def _update_or_look(self) -> bool:
        """Say whether the reply may go on. A failure here is made up for by the next write."""
        throttle, length = self.throttle, self.text.tell()
        thread = self._thread.through(throttle.api)
        try:
            with anyio.fail_after(_UPDATE_TIME):
                if anyio.current_time() < throttle.update_due(length, self._has_news):
                    return await self.writer.look(thread)
                throttle.note_update()
                goes_on = await self.writer.update(
                    thread, self.text.getvalue(), throttle.lease(length)
                )
                self._sent = length
                return goes_on
        except Exception as error:
            if not self._has_failed_before:
                name, self._has_failed_before = thread.source.thread_id, True
                logger.warning("thread %r: a draft was not updated: %s", name, summary(error))
            return True

    async def _store_the_end(self) -> None:
        if self._is_stored:
            return
        left = await self.writer.end(self._thread, self.text.getvalue(), self._status)
        self.is_stopped |= left is None or any(m.meta.get(STATUS_KEY) == "stopped" for m in left)
        row = await self._thread.last_seen(left[0].id) if left else None
        self.stored += [message] if row and (message := self._thread.loaded(row)) else []


@contextlib.asynccontextmanager
async def replying(
    thread: ThreadAccess, context: list[ChatMessage], old_ids: list[str]
) -> AsyncIterator[Reply]:
    stream = Stream(thread, old_ids)
    await _begin(thread, stream, context)
    failure: BaseException | None = None
    # Nothing is raised inside the group, which would wrap the caller's own errors.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream.run)
        try:
            try:
                with stream.block:
                    yield Reply(stream)
            except Exception as error:
                failure = error
            stream.end(None if failure is None else "failed")
            await stream.is_done.wait()
        except BaseException as error:
            failure = error
            stream.end("cancelled")
            stream.task.deadline = anyio.current_time() + _TIME_AFTER_CANCELLATION
    if failure is not None:
        if stream.error:
            failure.add_note(f"The reply's text was not saved either: {summary(stream.error)}")
        raise failure
    if stream.error:
        raise stream.error


async def _begin(thread: ThreadAccess, stream: Stream, context: list[ChatMessage]) -> None:
    try:
        await take_turn(thread, stream.writer, context, stream.throttle.lease(0))
    except (StaleHistoryError, ValueError):
        raise
    except BaseException:
        # The draft may have been stored, and would hold the turn until it expired.
        with (
            anyio.move_on_after(_TIME_AFTER_CANCELLATION, shield=True),
            contextlib.suppress(MemoryLayerError),
        ):
            await stream.writer.withdraw(thread)
        raise
