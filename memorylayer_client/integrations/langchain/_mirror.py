"""The requests that keep a thread and one run of a graph in step."""

import itertools
from collections.abc import Collection, Sequence

import anyio
import attrs
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from ..._errors import MemoryLayerError, StaleHistoryError
from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import Conversation, logger, summary, was_loaded
from ._codec import LangChainCodec, unanswered_calls
from ._ledger import LINEAGE, SHELVED, Ledger, State, fingerprint, own_names
from ._loading import ThreadContext, carried_over
from ._saving import NewestRows, StateDiff, Writes

Messages = Sequence[BaseMessage]

_PAGE = 8
_NOTHING_LEFT = "the messages that this run would go on from have been erased; send new input"


class Mirror:
    """Keeps one run's messages and its thread in step, by the rules in `_ledger.py`.

    `is_fork` says that the run starts from a named checkpoint, as in time travel. `is_nested` says
    that the agent is a node of another graph.
    """

    _ledger: Ledger  # Set by the first request, if the state has none.

    def __init__(
        self,
        store: Store,
        thread_id: str,
        codec: LangChainCodec,
        ledger: Ledger | None,
        is_fork: bool,
        is_nested: bool,
    ) -> None:
        self._conversation, self._codec = Conversation(store, thread_id, codec), codec
        self._store, self._thread_id = store, thread_id
        self.is_fork, self._is_nested = is_fork, is_nested
        # Checkpoints that were copied to another thread say nothing about its transcript.
        self.has_loaded = bool(ledger and ledger["thread_id"] == thread_id)
        if ledger and self.has_loaded:
            self._ledger = ledger
        self._tail: NewestRows | None = None  # The thread's end, as this run knows it.
        self._is_behind = True  # Whether the state may hold what the thread no longer does.
        self._saved: Messages = []
        self._turns = anyio.Lock()  # For tools that run at once.
        self.results: dict[str, ToolMessage] = {}  # By call, in case the run fails.
        self.final: Messages = []  # What `after_agent` saw.

    async def open(self, messages: Messages, replayed: set[str]) -> Messages:
        """Return the messages that a run starts from: the thread's, and then its new input.

        `replayed` has the ids of any input that an earlier run was given too.
        """
        state, is_first, context = _by_id(messages), not self.has_loaded, None
        if is_first:
            context = await self._begin(_without(state, replayed))
        else:
            seen = self._ledger["seen"] | self._ledger.get("waiting", {})
            self._ledger = self._ledger | {"seen": seen}
        replayed = replayed.intersection(state) - self._ledger["seen"].keys()
        if replayed and self._is_erased(await self._read_tail([]), replayed):
            if messages[-1].id in replayed:
                raise StaleHistoryError(self._thread_id, _NOTHING_LEFT)
            state = _without(state, replayed)
        # The newest input waits for the first model call, by when guardrails have redacted it.
        waiting = {n: state.pop(n) for n in list(state)[-1:] if n not in self._ledger["seen"]}
        if context is None or state or self.is_fork:
            await self._save(state, waiting, is_opening=True)
            context = await self._context(state, self._ledger["lineage"])
        state, self._ledger = context.merge(
            state, self._ledger, is_first=is_first, is_nested=self._is_nested
        )
        self._tail, self.has_loaded = {row.id: row for row in reversed(context.rows)}, True
        self._is_behind = False
        # A replayed input that someone has edited since is among the borrowed, and stays so.
        return list((state | _without(waiting, self._ledger["borrowed"])).values())

    async def save(self, messages: Messages, *, goes_on: bool = False) -> None:
        """Make the thread show what became of the messages, unless it was erased under the run.

        `goes_on` says that a model or a tool is about to be called.
        """
        async with self._turns:
            self._saved = list(messages)
            if not (self.has_loaded or self._tail is not None):
                await self._begin(_by_id(messages))
            if await self._save(_by_id(messages)):
                return
            if goes_on and self._is_behind:
                raise StaleHistoryError(self._thread_id, _NOTHING_LEFT)
            logger.warning("thread %r was erased during a run", self._thread_id)

    async def for_model(self, asked: Messages) -> Messages:
        """Return a model's input, made from the messages just saved, as the thread has it now."""
        if not self._is_behind:
            return asked
        state = _by_id(self._saved)
        context = await self._context(state, self._ledger["lineage"])
        merged, _ = context.merge(state, self._ledger, is_first=False, is_nested=self._is_nested)
        if state and not merged:
            raise StaleHistoryError(self._thread_id, _NOTHING_LEFT)
        return carried_over(asked, state, merged)

    def ledger_for(self, messages: Messages) -> Ledger:
        """Return the ledger for a state with these messages, of which some are not yet stored."""
        new = {n: one for n, one in _by_id(messages).items() if n not in self._ledger["seen"]}
        waiting = {name: fingerprint(self._codec.to_json(one)) for name, one in new.items()}
        return self._ledger | {"waiting": waiting}

    async def pause(self, messages: Messages) -> None:
        """Store the calls that a run waits on, but no answer that guardrails have yet to see."""
        stored = self._ledger["seen"] if self.has_loaded else {}
        replies = [n for n, one in enumerate(messages) if isinstance(one, AIMessage)]
        if replies and messages[replies[-1]].id not in stored and not unanswered_calls(messages):
            messages = messages[: replies[-1]]
        await self.save(messages)

    async def fail(self) -> None:
        """Store the results that tools gave before the run failed."""
        calls = [call for call in unanswered_calls(self._saved) if call in self.results]
        try:
            if calls:
                await self.save([*self._saved, *(self.results[str(call)] for call in calls)])
        except MemoryLayerError as error:
            # The caller is about to get the run's own error, which this one must not replace.
            logger.warning("the last step of a failed run was not stored: %s", summary(error))

    async def _begin(self, state: State) -> ThreadContext:
        context = await self._context(state, None)
        self._ledger = context.first_ledger(self._thread_id, state, is_fork=self.is_fork)
        return context

    async def _save(
        self, state: State, waiting: Collection[str] = (), *, is_opening: bool = False
    ) -> bool:
        """Store the state's changes. If the thread was erased, store nothing and return False."""
        changes = StateDiff(state, self._ledger, self._codec, waiting)
        if self._is_behind and not is_opening:
            await self._check_summary(changes)
        tail, is_fresh = self._tail, False
        if tail is None or changes.edited:
            tail, is_fresh = await self._read_tail(changes.edited), True
        while True:
            writes = changes.writes(tail)
            # The run that this one replays went on to store what was waiting.
            is_replay = self._is_behind and (self.is_fork or writes.replaced)
            if self._is_erased(tail, self._ledger.get("waiting", ()) if is_replay else ()):
                if not is_opening:
                    return False
                # The input opens the thread again, but not the results that a failed run left.
                inputs = itertools.dropwhile(lambda row: row.role == "tool", writes.appended)
                writes = attrs.evolve(writes, updated=[], appended=list(inputs))
            try:
                tail = await self._write(writes, tail)
                break
            except StaleHistoryError:
                # If a message has changed or gone, another read shows what is left to do.
                before, tail = tail, await self._read_tail(changes.edited)
                if is_fresh and before.items() <= tail.items():
                    raise
                is_fresh = True
        self._ledger, self._tail = changes.after, tail
        return True

    async def _check_summary(self, changes: StateDiff) -> None:
        """Keep out a summary that was made from text which the thread no longer has."""
        if covered := changes.summarised():
            context = await self._context(self._ledger["seen"], self._ledger["lineage"])
            if not context.still_has(covered):
                changes.withhold_summary()

    async def _write(self, writes: Writes, tail: NewestRows) -> NewestRows:
        """Carry out the writes, and return the thread's new end.

        It raises `StaleHistoryError` if another writer has changed one of the messages meanwhile.
        """
        for row in writes.updated:
            await self._store.save_history(self._thread_id, [row], update=True)
        tail = tail | {row.id: row for row in writes.updated}
        if writes.replaced:
            await self._store.replace_messages(self._thread_id, writes.replaced, writes.instead)
            tail = _ending_with(writes.instead, tail, without=writes.replaced)
        # A replacement would bring back a message that someone has removed. An append does not.
        new, stored = {row.id: row for row in reversed(writes.appended)}, list[str]()
        shown = [name for name, row in tail.items() if SHELVED not in row.meta]
        if list(new) != shown[: len(new)]:
            earlier = [tail[name] for name in shown if name not in new]
            after = next((row for row in earlier if was_loaded(row)), next(iter(earlier), None))
            stored = await self._conversation.append(writes.appended, after=after)
        # The others were stored by the run that this one replays, and may have changed since.
        self._is_behind |= len(stored) < len(new)
        return _ending_with(writes.appended, tail)

    async def _read_tail(self, edited: list[str]) -> NewestRows:
        """Read back to a message that the ledger knows, and to each of the edited ones."""
        rows, is_met = NewestRows(), False
        # A shelf may lie before other writers' messages, but not before the graph's own.
        known = own_names(self._ledger) or self._ledger["seen"]
        async for row in self._store.messages(self._thread_id, newest_first=True, page_size=_PAGE):
            rows[row.id] = row
            is_met = is_met or row.id in known or row.id == self._ledger["floor"]
            if is_met and all(name in rows for name in edited):
                break
        return rows

    async def _context(self, state: Collection[str], lineage: str | None) -> ThreadContext:
        """Return the Store's window of the thread, widened by what the graph has already had."""

        def count(row: ChatMessage) -> int:
            is_ours = lineage and row.meta.get(LINEAGE) == lineage
            return 0 if row.id in state or is_ours or SHELVED in row.meta else 1

        store = self._store
        rows = await store.load_context(
            self._thread_id, max_tokens=store.window, count_tokens=count
        )
        return ThreadContext(rows, self._codec)

    def _is_erased(self, tail: NewestRows, also: Collection[str]) -> bool:
        """Whether the thread has lost all that the graph had seen in it, even from its shelves."""
        ledger = self._ledger
        seen = [*ledger["seen"], *also]
        shelved = [name for row in tail.values() for name in row.meta.get(SHELVED, ())]
        known = {*seen, *ledger["ends"].values(), ledger["floor"]}
        return bool(seen) and known.isdisjoint([*tail, *shelved])


def _ending_with(
    rows: list[ChatMessage], tail: NewestRows, without: Sequence[str] = ()
) -> NewestRows:
    new = {row.id: row for row in reversed(rows)}
    gone = {*new, *without}
    return new | {name: row for name, row in tail.items() if name not in gone}


def _without(state: State, names: Collection[str]) -> State:
    return {name: message for name, message in state.items() if name not in names}


def _by_id(messages: Messages) -> State:
    return {str(message.id): message for message in messages}
