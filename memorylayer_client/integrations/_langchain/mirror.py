"""The requests that keep a thread and a graph's messages in step."""

from collections.abc import Sequence

import attrs
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..._core.retry import logger
from ..._errors import StaleHistoryError
from ..._messages.message import ChatMessage
from ..._store import Store
from .ledger import LINEAGE, THROUGH, Ledger, State
from .loading import Context
from .saving import Changes, Tail, Writes

Messages = Sequence[BaseMessage]

_PAGE = 8


@attrs.frozen
class Mirror:
    """A run's view of a thread. It may start from a named checkpoint, or be a node of a graph."""

    store: Store
    thread_id: str
    serde: SerializerProtocol
    is_fork: bool
    is_nested: bool

    async def open(self, messages: Messages, ledger: Ledger | None) -> tuple[Messages, Ledger]:
        """Return the messages that a run starts from: the thread's, and then its new input."""
        state, is_first, context = _by_id(messages), ledger is None, None
        if ledger is None:
            context = await self._context(state, None)
            ledger = context.first_ledger(self.thread_id, state, is_fork=self.is_fork)
        # The newest input waits for the first model call, by when guardrails have redacted it.
        waiting = [state.pop(name) for name in list(state)[-1:] if name not in ledger["seen"]]
        if context is None or state or self.is_fork:
            ledger = await self.save(list(state.values()), ledger, is_opening=True)
            context = await self._context(state, ledger)
        state, ledger = context.merge(state, ledger, is_first=is_first, is_nested=self.is_nested)
        return list((state | _by_id(waiting)).values()), ledger

    async def save(
        self, messages: Messages, ledger: Ledger | None, *, is_opening: bool = False
    ) -> Ledger:
        """Make the thread show what became of the messages, and return the next ledger.

        Once the conversation has been erased under a run, the rest of that run is not stored.
        """
        state = _by_id(messages)
        if ledger is None:
            context = await self._context(state, None)
            ledger = context.first_ledger(self.thread_id, state, is_fork=self.is_fork)
        changes = Changes(state, ledger, self.serde)
        tail = await self._tail(ledger, changes.edited)
        while True:
            writes = changes.writes(tail)
            if not (is_opening or writes.abandoned) and _is_erased(ledger, tail):
                logger.warning("thread %r was erased during a run; step not stored", self.thread_id)
                return changes.after
            try:
                await self._write(writes)
            except StaleHistoryError:
                # If a message has gone since the read, another read shows what is left to do.
                before, tail = tail, await self._tail(ledger, changes.edited)
                if before.keys() <= tail.keys():
                    raise
            else:
                return changes.after

    async def _write(self, writes: Writes) -> None:
        for row in writes.updated:
            await self.store.update_message(self.thread_id, row)
        if writes.abandoned or writes.appended:
            await self.store.replace_messages(self.thread_id, writes.abandoned, writes.appended)

    async def _tail(self, ledger: Ledger, edited: list[str]) -> Tail:
        rows, is_met = Tail(), False
        async for row in self.store.messages(self.thread_id, newest_first=True, page_size=_PAGE):
            rows[row.id] = row
            is_met = is_met or row.id in ledger["seen"] or row.id == ledger["floor"]
            if is_met and all(name in rows for name in edited):
                break
        return rows

    async def _context(self, state: State, ledger: Ledger | None) -> Context:
        """Return the Store's window of the thread, widened by what the graph has already had."""

        def count(row: ChatMessage) -> int:
            is_own = ledger is not None and row.meta.get(LINEAGE) == ledger["lineage"]
            return 0 if is_own or row.id in state else 1

        window = self.store.window
        rows = await self.store.load_context(self.thread_id, max_tokens=window, count_tokens=count)
        if rows and not any(THROUGH in row.meta for row in rows):
            rows = await self._with_greeting(rows)
        return Context(rows, self.serde)

    async def _with_greeting(self, rows: list[ChatMessage]) -> list[ChatMessage]:
        # A context opens on the user's turn, where a checkpointer keeps what the agent said first.
        opening, ids = list[ChatMessage](), [row.id for row in rows]
        async for row in self.store.messages(self.thread_id, page_size=_PAGE):
            if row.role == "user":
                return opening + rows[ids.index(row.id) :] if row.id in ids else rows
            opening.append(row)
        return rows


def _is_erased(ledger: Ledger, tail: Tail) -> bool:
    """Whether the thread has lost all that the graph had seen in it."""
    known = [*ledger["seen"], *ledger["ends"].values(), ledger["floor"]]
    return bool(ledger["seen"]) and tail.keys().isdisjoint(known)


def _by_id(messages: Messages) -> State:
    return {str(message.id): message for message in messages}
