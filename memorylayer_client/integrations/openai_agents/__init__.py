"""A `Session` for the OpenAI Agents SDK. Needs the `[openai-agents]` extra."""

from typing import Any

from ..._store import Store
from .._conversation import Conversation, needs_extra
from ._codec import AgentsCodec

with needs_extra("openai-agents"):
    from agents.items import TResponseInputItem
    from agents.memory import (
        SessionSettings,
        await_session_mutation,
        coerce_session_settings,
        resolve_session_limit,
    )

    from . import _clearing, _hooks

__all__ = ["MemoryLayerSession"]


@_hooks.declare
class MemoryLayerSession(_hooks.HookedSession):
    """Keeps a session's items in the thread `session_id`, one message to an item.

    It answers as `SQLiteSession` does, and ignores the Store's `window`. After `Store.compact`, it
    gives what `Store.load_context` does. Workers that call `pop_item` at once each get a different
    item.

    A compaction changes what the model is given, and leaves the messages in the thread. If one of
    those is removed or changed, the next read deletes the compaction and gives the rest again.
    Give `OpenAIResponsesCompactionSession` this session itself, or a subclass, and put any wrapper
    around both. That class remembers the history, so where others write to the thread, make one
    for each run.

    Under `EncryptedSession`, frontends have nothing to show, and their own messages do not reach
    the model. Expired items stay in the thread until `clear_session`.
    """

    def __init__(
        self,
        store: Store,
        session_id: str,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self._conversation = Conversation(store, session_id, AgentsCodec())
        self.session_id = session_id
        self.session_settings = coerce_session_settings(session_settings or {})

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """Return the newest `limit` items, oldest first, or all of them."""
        newest = resolve_session_limit(limit, self.session_settings)
        newest = None if newest is None or newest < 0 else newest
        self._report_limit(newest)
        if (refill := self._refill()) is not None:
            return refill[0 if newest is None else max(len(refill) - newest, 0) :]
        items = (await self._conversation.load(newest)).items if newest != 0 else []
        _clearing.note_read(self.session_id, limit, len(items))
        return items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append the items, repeats and all. A cancellation waits for the write to finish."""
        _clearing.note_write()
        if (refill := self._refill()) is not None:
            refill += items
        else:
            await await_session_mutation(self._append(items))

    async def pop_item(self) -> TResponseInputItem | None:
        """Remove and return the newest item, or None if there is none."""
        _clearing.note_write()
        if (refill := self._refill()) is not None:
            return refill.pop() if refill else None
        return await await_session_mutation(self._conversation.pop())

    async def clear_session(self) -> None:
        """Remove every message, and keep the thread.

        It raises `UserError` if a compaction asks for it through a wrapper, which would erase what
        people see. Two reads of the whole session with the same `limit`, just before it and in the
        same task, look like that too. In that case, call it again.
        """
        if not self._begin_refill():
            _clearing.refuse_if_compacting(self.session_id)
            await await_session_mutation(self._conversation.clear())
