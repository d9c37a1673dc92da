"""Keeping up with a graph whose nodes are faster than the server.

LangGraph calls the saver in the background, and waits for those calls before a run ends. It hands
over a checkpoint only once the call for the previous one has returned, and under the synchronous
`invoke` each waiting call occupies one of a few threads. If every call waited for its own round
trip, the stored state would fall further behind with each step.

So each run has an outbox, which a task sends in order, with all that has queued up in one append.
A call may return before its records are stored if another call of the run stays until the outbox
is empty. The run therefore still ends only when everything is stored, and still gets any error.

The call that stays is the newest with a task's writes. It releases a checkpoint's call only if its
task ran after that checkpoint, which shows that the run does not wait for its checkpoints. With
`durability="sync"` that never happens, so each checkpoint is stored before its call returns.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

import attrs
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR
from langgraph.runtime import Runtime

from .._conversation import LruCache
from ._rows import Entries, SavedRecord

Append = Callable[[Entries], Awaitable[None]]

_FAILED_RUNS_KEPT = 64


class Outboxes:
    """The outboxes of the runs that are using a saver."""

    def __init__(self) -> None:
        self._by_run = LruCache[_Outbox](_FAILED_RUNS_KEPT)

    async def send(self, config: RunnableConfig, entries: Entries, append: Append) -> None:
        """Store one call's record, behind the earlier records of the same run."""
        if (run := run_of(config)) is None:
            return await append(entries)
        outbox = self._by_run.get(run, lambda: _Outbox(config, append))
        try:
            await outbox.send(entries)
        except Exception:
            # The run's later checkpoints may be built on what was lost, so they must fail too.
            self._by_run.keep(run, outbox)
            raise


@attrs.frozen
class _SaverCall:
    record: SavedRecord
    released: asyncio.Event = attrs.Factory(asyncio.Event)

    @property
    def reports_an_error(self) -> bool:
        return any(channel == ERROR for channel, _ in self.record.values)


class _Outbox:
    def __init__(self, config: RunnableConfig, append: Append) -> None:
        self._config = config  # While this is held, no other run can get the same `run_of`.
        self._append = append
        self._queued = Entries()
        self._waiting: list[_SaverCall] = []
        self._sender: asyncio.Task[None] | None = None
        self._error: BaseException | None = None

    async def send(self, entries: Entries) -> None:
        if self._error is None:
            self._queued.add(entries)
            self._waiting.append(call := _SaverCall(entries.records[0]))
            self._sender = self._sender or asyncio.create_task(self._send_until_empty())
            self._release_early()
            await call.released.wait()
        if self._error is not None:
            raise self._error

    def _release_early(self) -> None:
        writes = [call for call in reversed(self._waiting) if call.record.task_id is not None]
        if not writes:
            return
        staying = max(writes, key=lambda call: call.record.checkpoint_id)
        for call in self._waiting:
            is_passed = call.record.checkpoint_id <= staying.record.checkpoint_id
            # LangGraph starts a node's error handler only once the error is stored.
            if is_passed and call is not staying and not call.reports_an_error:
                call.released.set()
        self._waiting = [call for call in self._waiting if not call.released.is_set()]

    async def _send_until_empty(self) -> None:
        try:
            while self._queued.records:
                entries, self._queued = self._queued, Entries()
                await self._append(entries)
        except (Exception, asyncio.CancelledError) as error:
            self._error, self._queued = error, Entries()
        finally:
            for call in self._waiting:
                call.released.set()
            self._sender, self._waiting = None, []


def run_of(config: RunnableConfig) -> Hashable | None:
    """Return a key for the run that makes this call, or None if no graph's run makes it."""
    place = config["configurable"]
    runs = [id(value) for value in place.values() if isinstance(value, Runtime)]
    return (*runs, str(place["thread_id"]), place.get("checkpoint_ns", "")) if runs else None
