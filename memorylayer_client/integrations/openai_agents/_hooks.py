"""The private hooks that the SDK looks for on a session. They are why its version is capped.

Without them it compacts by clearing a session and refilling it, and `EncryptedSession.pop_item`
removes every item that its key cannot read.
"""

import itertools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from agents.memory import SessionABC, await_session_mutation
from agents.memory.session import _CompactionSnapshot

from ..._messages.message import ChatMessage
from .._conversation import Conversation, StoredItem
from . import _clearing

S = TypeVar("S", bound="HookedSession")

# While a compaction runs a session's own methods: the items so far of each that it has cleared.
_refills: ContextVar[dict["HookedSession", list[Any]] | None] = ContextVar("refills", default=None)


def declare(session: type[S]) -> type[S]:
    """Tell the SDK which methods the hooks speak for, so that it spares a subclass's overrides."""
    session._windowed_get_items = session.get_items
    session._validatable_pop = session.pop_item
    session._plain_add_items = session.add_items
    # Otherwise the SDK takes another writer's item for a lagging read, and stops compacting.
    session._preserves_history_on_append = True
    return session


class HookedSession(SessionABC):
    """The part of `MemoryLayerSession` that answers the SDK's private hooks."""

    _conversation: Conversation[Any]
    _validatable_pop: Any
    _plain_add_items: Any
    _preserves_history_on_append: bool

    def _report_limit(self, limit: int | None) -> None:
        """Tell the Runner the limit, so that it drops the outputs whose calls were cut off."""
        if window := self._take_history_window():
            window.limit = limit

    async def _pop_item_with_validation(self, validate: Callable[[Any], None]) -> Any:
        _clearing.note_write()
        return await await_session_mutation(self._conversation.pop(validate))

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Any], bool] | None = None
    ) -> _CompactionSnapshot | None:
        cls = type(self)
        if (cls.get_items, cls.add_items) != (cls._windowed_get_items, cls._plain_add_items):
            return None  # A subclass may transform the items, which this would bypass.
        before = (await self._conversation.load(limit + 1)).items
        newest = before[-limit:]

        async def replace_suffix(start: int, output: list[Any]) -> bool:
            old, now = newest[start:], await self._conversation.load()
            kept, replaced = now.stored[: -len(old)], _messages(now.stored[-len(old) :])
            if not old or now.items[-len(old) :] != old or _messages(kept).keys() & replaced:
                return False
            is_expired = prune_prefix or (lambda item: False)
            expired = list(itertools.takewhile(lambda one: is_expired(one.item), kept))
            staying = _messages(kept[len(expired) :])
            hidden = [m for m in (_messages(expired) | replaced).values() if m.id not in staying]
            return await self._conversation.hide(hidden, output)

        return _CompactionSnapshot(newest, len(before) <= limit, replace_suffix)

    async def _atomic_replace_items(self, output: list[Any]) -> bool:
        """Clear and refill through a subclass's overrides, but only in memory, and store once."""
        refills: dict[HookedSession, list[Any]] = {self: []}
        token = _refills.set(refills)
        try:
            await self.clear_session()
            await self.add_items(output)
            refilled = dict(refills)
        finally:
            _refills.reset(token)
            refills.clear()  # For tasks that an override has left running.
        for session, items in refilled.items():
            history = await session._conversation.load()
            if not history.stored:
                await session._append(items)
            elif items != history.items:
                await session._conversation.hide(list(_messages(history.stored).values()), items)
        return True

    def _begin_refill(self) -> bool:
        """Return whether a clear is part of `_atomic_replace_items`, and if so do it."""
        if refills := _refills.get():
            refills[self] = []
        return bool(refills)

    def _refill(self) -> list[Any] | None:
        """Return the list that stands in for the thread during `_atomic_replace_items`, or None."""
        return (_refills.get() or {}).get(self)

    async def _append(self, items: list[Any]) -> None:
        await self._conversation.append(map(self._conversation.codec.encode, items))


def _messages(items: Iterable[StoredItem[Any]]) -> dict[str, ChatMessage]:
    return {one.message.id: one.message for one in items if one.message}
