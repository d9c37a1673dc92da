"""A `Session` for the OpenAI Agents SDK. Needs the `[openai-agents]` extra."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from .._errors import StaleHistoryError
from .._extras import needs_extra
from .._messages.message import ChatMessage
from .._store import Store
from .._threads.records import check_thread_id
from ._agents_items import (
    Compaction,
    Item,
    apply_compactions,
    to_items,
    to_message,
    without_last_item,
)

with needs_extra("openai-agents"):
    from agents.items import TResponseInputItem
    from agents.memory import (
        SessionABC,
        SessionSettings,
        await_session_mutation,
        coerce_session_settings,
        resolve_session_limit,
    )
    from agents.memory import session as sdk_session

    from ._agents_refill import Refill, is_restoring

__all__ = ["MemoryLayerSession"]

# Read beyond a limit, so that another writer's result finds its call.
_SLACK = 16
_MAX_PAGE = 200


class MemoryLayerSession(SessionABC):
    """Keeps a session's items in the thread `session_id`, one message to an item.

    Compaction changes what the model is given, and leaves the messages in the thread.
    """

    # Otherwise the SDK takes another writer's item for a lagging read, and stops compacting.
    _preserves_history_on_append = True

    def __init__(
        self,
        store: Store,
        session_id: str,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self._store = store
        self.session_id = check_thread_id(session_id)
        self.session_settings = coerce_session_settings(session_settings or {})
        self._refill = Refill()

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """Return the newest `limit` items, oldest first, or all of them."""
        limit = resolve_session_limit(limit, self.session_settings)
        # A Runner that is told of the limit drops the outputs whose calls it cut off.
        if window := getattr(self, "_take_history_window", lambda: None)():
            window.limit = limit
        if limit == 0:
            return []
        limit = None if limit is None or limit < 0 else limit
        _, items = await self._load(limit)
        return [item.value for item in (items[-limit:] if limit else items)]

    _windowed_get_items = get_items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append the items, repeats and all. A cancellation waits for the write to finish."""
        was_cleared, self._refill.is_owed = self._refill.is_owed, False
        if self._refill.is_running():
            output = self._refill.stored + items
            await await_session_mutation(self._replace(output))
            self._refill.stored = output
            return
        if is_restoring():
            held = [] if was_cleared else await self._values()
            await await_session_mutation(self._replace(held + items))
            return
        if was_cleared:
            await await_session_mutation(self._replace([]))
        await await_session_mutation(self._append(items))

    async def pop_item(self) -> TResponseInputItem | None:
        """Remove and return the newest item, or None if there is none."""
        if is_restoring():
            # To the SDK, what others have added meanwhile is in the way. It is only hidden.
            held = await self._values()
            await await_session_mutation(self._replace(held[:-1]))
            return held[-1] if held else None
        return await await_session_mutation(self._pop())

    async def clear_session(self) -> None:
        """Remove every item, and keep the thread."""
        if not self._refill.begins():
            await await_session_mutation(self._store.delete_history(self.session_id))

    async def _append(self, items: list[Any]) -> None:
        await self._store.append_messages(self.session_id, [to_message(item) for item in items])

    async def _replace(self, output: list[Any]) -> None:
        """Make `output` stand for every item, unless a racer's compaction gets there first."""
        messages, items = await self._load(None)
        if not items:
            await self._append(output)
        elif output != [item.value for item in items]:
            await self._compact(messages, _sources(items), output)

    async def _values(self) -> list[TResponseInputItem]:
        return [item.value for item in (await self._load(None))[1]]

    async def _load(self, limit: int | None) -> tuple[list[ChatMessage], list[Item]]:
        """Return the messages that count and their items: more than `limit`, or else all."""
        if self._refill.is_owed:
            return [], []
        enough = math.inf if limit is None else limit + _SLACK
        size = int(min(enough, _MAX_PAGE))
        pager = self._store.messages(self.session_id, newest_first=True, page_size=size)
        messages: list[ChatMessage] = []
        token = None
        while True:
            page = await pager.page(token)
            messages[:0], token = page.items[::-1], page.next_token
            live, is_closed = apply_compactions(messages)
            has_enough = len(live) >= enough and len(to_items(live)) >= enough
            if token is None or is_closed or has_enough:
                break
        if any("summary_through" in message.meta for message in messages):
            live, _ = apply_compactions(await self._store.load_context(self.session_id))
        return live, to_items(live)

    async def _pop(self) -> TResponseInputItem | None:
        while True:
            messages, items = await self._load(1)
            stored = [item for item in items if item.source is not None]
            if not stored:
                return None
            popped: TResponseInputItem = stored[-1].value
            message = next(one for one in messages if one.id == stored[-1].source)
            if await self._take_last_item(message):
                return popped

    async def _take_last_item(self, message: ChatMessage) -> bool:
        """Return False if another worker has taken it, or changed the message, since the read."""
        if (rest := without_last_item(message)) is None:
            return bool(await self._store.remove_messages(self.session_id, [message.id]))
        try:
            # Unlike `update_message`, a save goes by the revision that was read.
            result = await self._store.save_history(self.session_id, [rest], update=True)
        except StaleHistoryError:
            return False
        return bool(result.updated)

    # The SDK's compaction looks for the two methods below. Without them, see `Refill`.

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Any], bool] | None = None
    ) -> Any:
        # The SDK's class is private, but a lookalike would lack the fields that its releases add.
        snapshot = getattr(sdk_session, "_CompactionSnapshot", None)
        if snapshot is None or self._is_customised():
            return None
        _, items = await self._load(limit)
        newest = items[-limit:]

        async def replace_suffix(start: int, output: list[Any]) -> bool:
            old = newest[start:]
            messages, now = await self._load(None if prune_prefix else limit)
            kept = now[: -len(old)]
            if not old or now[-len(old) :] != old or _sources(kept) & _sources(old):
                return False
            is_expired = prune_prefix or (lambda value: False)
            expired = list(itertools.takewhile(lambda item: is_expired(item.value), kept))
            gone = _sources(expired) - _sources(kept[len(expired) :])
            return await self._compact(messages, _sources(old) | gone, output)

        values = [item.value for item in newest]
        return snapshot(items=values, complete=len(items) <= limit, replace_suffix=replace_suffix)

    async def _atomic_replace_items(self, output: list[Any]) -> bool:
        if self._is_customised():
            return False
        await self._replace(output)
        return True

    def _is_customised(self) -> bool:
        """Whether a subclass changes how items are stored, which compaction must not bypass."""
        return any(
            getattr(type(self), name) is not getattr(MemoryLayerSession, name)
            for name in ("get_items", "add_items", "pop_item", "clear_session")
        )

    async def _compact(self, live: list[ChatMessage], old: set[str], output: list[Any]) -> bool:
        hidden = [message for message in live if message.id in old]
        is_whole = _sources(to_items(live)) <= old
        compaction = Compaction([message.id for message in hidden], is_whole, output)
        result = await self._store.append_messages(self.session_id, [compaction.to_message()])
        return bool(result.appended)


def _sources(items: list[Item]) -> set[str]:
    return {item.source for item in items if item.source is not None}
