"""A reply's text in memory, and the background task that keeps the draft up to date with it."""

import asyncio
import contextlib
import io
from collections.abc import Callable

import anyio

from .._core.retry import logger, summary
from .._errors import MemoryLayerError, StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.unfinished import STATUS_KEY, Status
from .draft import DraftWriter
from .generators import start_detached
from .schedule import DraftSchedule
from .thread_handle import ThreadHandle
from .turn import take_turn

_UPDATE_TIME = 10.0
_TIME_AFTER_CANCELLATION = 5.0


class ReplyStream:
    """One reply from `start` to `close`. `on_stop` is called if someone else ends it.

    The background task makes the last write too, so that cancelling the caller cannot cut it short.
    """

    def __init__(
        self, thread: ThreadHandle, old_ids: list[str], on_stop: Callable[[], None]
    ) -> None:
        self.stored: list[ChatMessage] = []
        self.is_stopped = False
        self.error: Exception | None = None
        """Why the last write failed, if it did."""
        self._thread, self._on_stop = thread, on_stop
        self._writer, self._schedule = DraftWriter(old_ids), DraftSchedule(thread.api)
        self._text, self._characters_sent = io.StringIO(newline=""), 0
        self._has_ended = self._was_finished = self._has_warned = False
        self._final_status: Status | None = None
        self._write_lock = anyio.Lock()
        self._task: object = None
        self._task_scope, self._task_is_done = anyio.CancelScope(), anyio.Event()
        # Between writes the task waits in `_waiting`, which the reply's end cancels. Within that it
        # sleeps until the deadline of `_sleeping`, which new text brings forward.
        self._waiting, self._sleeping = anyio.CancelScope(), anyio.CancelScope()

    @property
    def draft_id(self) -> str:
        return self._writer.message.id

    @property
    def text(self) -> str:
        return self._text.getvalue()

    async def start(self, context: list[ChatMessage]) -> None:
        """Take the thread's turn, and start the background task."""
        try:
            await take_turn(self._thread, self._writer, context, self._schedule.lease(0))
        except (StaleHistoryError, ValueError):
            raise
        except BaseException:
            # The draft may have been stored, and would hold the turn until it expired.
            with (
                anyio.move_on_after(_TIME_AFTER_CANCELLATION, shield=True),
                contextlib.suppress(MemoryLayerError),
            ):
                await self._writer.withdraw(self._thread)
            raise
        self._task = start_detached(self._run)

    def add(self, text: str) -> None:
        self._check_that_it_is_open()
        if not self.is_stopped:
            was_all_sent = not self._has_unsent_text
            self._text.write(text)
            if was_all_sent:
                self._sleeping.deadline = self._next_request_at

    async def store(self, messages: list[ChatMessage], *, is_last: bool) -> bool:
        """Replace the draft with whole messages. Return False if the reply has been stopped."""
        self._check_that_it_is_open()
        replace_draft = self._finish if is_last else self._save_step
        async with self._write_lock:
            if self.is_stopped or not await replace_draft(messages):
                self._stop()
                return False
            self.stored += messages
            return True

    def cancel(self) -> None:
        """Have the text so far stored as cancelled, without waiting for that."""
        self._end("cancelled")

    async def close(self, failure: BaseException | None) -> None:
        """Wait for the last write, but only for a few seconds once the caller is cancelled."""
        try:
            if failure is None or isinstance(failure, Exception):
                self._end(None if failure is None else "failed")
                await self._task_is_done.wait()
        finally:
            if not self._task_is_done.is_set():
                self.cancel()
                await self._wait_through_cancellation()

    async def _wait_through_cancellation(self) -> None:
        deadline = self._task_scope.deadline = anyio.current_time() + _TIME_AFTER_CANCELLATION
        while not self._task_is_done.is_set() and anyio.current_time() < deadline:
            # A further `Task.cancel` passes through the shield. The caller is unwinding already.
            with (
                contextlib.suppress(asyncio.CancelledError),
                anyio.CancelScope(deadline=deadline, shield=True),
            ):
                await self._task_is_done.wait()

    def _check_that_it_is_open(self) -> None:
        if self._has_ended and not self.is_stopped:
            raise ValueError("this reply has ended; begin another with store.reply")

    @property
    def _has_unsent_text(self) -> bool:
        return self._text.tell() > self._characters_sent

    @property
    def _next_request_at(self) -> float:
        return self._schedule.next_request_at(self._text.tell(), self._has_unsent_text)

    async def _finish(self, messages: list[ChatMessage]) -> bool:
        self._was_finished = await self._writer.finish(self._thread, messages)
        if self._was_finished:
            self._end(None)
        return self._was_finished

    async def _save_step(self, messages: list[ChatMessage]) -> bool:
        if not await self._writer.save_step(self._thread, messages, self._schedule.lease(0)):
            return False
        self._text, self._characters_sent = io.StringIO(newline=""), 0
        self._schedule.restart()
        return True

    def _end(self, status: Status | None) -> None:
        if not self._has_ended:
            self._has_ended, self._final_status = True, status
            self._waiting.cancel()

    def _stop(self) -> None:
        self.is_stopped = True
        self._end("stopped")
        self._on_stop()

    async def _run(self) -> None:
        try:
            with self._task_scope:
                await self._keep_the_draft_current()
                async with self._write_lock:
                    await self._store_the_last_version()
        except Exception as error:
            self.error = error
        finally:
            self._task_is_done.set()

    async def _keep_the_draft_current(self) -> None:
        self._schedule.restart()
        while not self._has_ended:
            with anyio.CancelScope() as self._waiting:
                with anyio.CancelScope(deadline=self._next_request_at) as self._sleeping:
                    await anyio.sleep_forever()
                await self._schedule.wait_for_the_rate_limit()
            async with self._write_lock:
                if not self._has_ended and not await self._update_or_check():
                    self._stop()

    async def _update_or_check(self) -> bool:
        """Return whether the reply may go on. The next write makes up for a failure here."""
        schedule, length = self._schedule, self._text.tell()
        thread = self._thread.through(schedule.api)
        try:
            with anyio.fail_after(_UPDATE_TIME):
                if anyio.current_time() < schedule.next_update_at(length, self._has_unsent_text):
                    return await self._writer.may_go_on(thread)
                schedule.note_update()
                may_go_on = await self._writer.update(thread, self.text, schedule.lease(length))
                self._characters_sent = length
                return may_go_on
        except Exception as error:
            if not self._has_warned:
                name, self._has_warned = thread.source.thread_id, True
                logger.warning("thread %r: a draft was not updated: %s", name, summary(error))
            return True

    async def _store_the_last_version(self) -> None:
        if self._was_finished:
            return
        left = await self._writer.end(self._thread, self.text, self._final_status)
        self.is_stopped |= left is None or any(m.meta.get(STATUS_KEY) == "stopped" for m in left)
        row = await self._thread.last_seen(left[0].id) if left else None
        if row and (message := self._thread.message_of(row)):
            self.stored.append(message)
