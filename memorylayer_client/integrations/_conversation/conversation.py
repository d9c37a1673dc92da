"""The requests that keep a framework's items in a thread."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

import attrs

from ..._core.ids import digest
from ..._errors import PermissionDeniedError, StaleHistoryError
from ..._messages.message import ChatMessage
from ..._store import Store
from ..._threads.records import check_thread_id
from ..._transcript.rows.revisions import was_loaded
from ..._transcript.rows.roles import keeps_its_place
from .codec import Codec, Item, StoredItem
from .hiding import Hiding, digest_of, outdated, visible

# Read beyond a limit, so that another writer's result finds its call.
_SLACK = 16
_MAX_PAGE = 200


@attrs.frozen
class History(Generic[Item]):
    """What one load found, oldest first."""

    stored: list[StoredItem[Item]]
    """The items, each with its message."""
    messages: list[ChatMessage]
    """Every message that was read, including drafts, hidden ones and those that give no item."""

    @property
    def items(self) -> list[Item]:
        return [one.item for one in self.stored]

    @property
    def last(self) -> ChatMessage | None:
        """The thread's last message, for the `after` of an append."""
        return next(filter(keeps_its_place, reversed(self.messages)), None)


class Conversation(Generic[Item]):
    """One thread, as a framework sees it. It holds no state, so make one wherever it is needed.

    The Store keeps a copy of the thread, so a load reads only what has changed since the last.
    """

    def __init__(self, store: Store, thread_id: str, codec: Codec[Item]) -> None:
        self.store, self.thread_id, self.codec = store, check_thread_id(thread_id), codec

    async def load(self, limit: int | None = None, *, own_only: bool = False) -> History[Item]:
        """Return the newest `limit` items, or all. An unknown thread has none.

        They are what a model should get: no draft, nothing hidden, other writers' messages as the
        codec adopts them, and a summary of `Store.compact` in the place of what it covers. With
        `own_only` they are just what the framework stored and nobody has edited, in its order.
        """
        history = await self._load_end(limit, own_only) if limit is not None else None
        if history is None:
            history = await self._load_all(own_only)
        start = 0 if limit is None else max(len(history.stored) - limit, 0)
        return History(history.stored[start:], history.messages)

    async def append(
        self,
        messages: Iterable[ChatMessage],
        *,
        after: ChatMessage | None = None,
        exclusive: bool = False,
    ) -> list[str]:
        """Store those of the messages whose ids are new, and return their ids.

        A repeat stores nothing, and what someone has removed stays gone. `after` is a message of
        the thread, which takes a read unless it is a loaded one. If it has gone, as after a clear
        or a delete, this raises `StaleHistoryError`. With `exclusive`, so does a thread that no
        longer ends with `after`, or without `after` one that is not empty.
        """
        new = list(messages)
        if not new:
            return []
        listed = [await self._as_loaded(after), *new] if after else new
        result = await self.store.save_history(
            self.thread_id, listed, update=False, exclusive=exclusive, strict=False
        )
        return list(result.appended)

    async def update(self, message: ChatMessage, item: Item) -> None:
        """Put `item` in a loaded message's place, and keep the rest of its `meta`.

        It raises `StaleHistoryError` if someone has changed or removed the message since the load.
        """
        new = self.codec.encode(item, meta=message.meta)
        changed = attrs.evolve(message, role=new.role, content=new.content, meta=new.meta)
        await self.store.save_history(self.thread_id, [changed], update=True)

    async def hide(self, messages: Sequence[ChatMessage], instead: Sequence[Item] = ()) -> bool:
        """Keep loaded messages from this framework's model, and give it `instead` in their place.

        People still see them. If one is later changed or removed, `instead` goes and the others
        are back. Of racing calls that end with the same message, only one returns True.
        """
        name, ids = self.codec.name, [message.id for message in messages]
        values = [self.codec.to_json(item) for item in instead]
        hiding = Hiding(name, ids, values, digest_of(messages))
        marker = hiding.on(ChatMessage.system(id=f"hides_{digest(name, ids[-1])}"))
        return bool((await self.store.append_messages(self.thread_id, [marker])).appended)

    async def pop(self, check: Callable[[Item], object] | None = None) -> Item | None:
        """Remove and return the newest item, or None. Racing calls each get another.

        `check` is given the item first, and may raise to keep it.
        """
        while True:
            history = await self._load_end(1, False) or await self._load_all(False)
            newest = next((one for one in reversed(history.stored) if one.message), None)
            if newest is None or newest.message is None:
                return None
            if check:
                check(newest.item)
            if await self._take_last_item(newest.message, newest.is_own):
                return newest.item

    async def clear(self) -> None:
        """Remove every message, and keep the thread."""
        await self.store.delete_history(self.thread_id)

    async def _as_loaded(self, message: ChatMessage) -> ChatMessage:
        """Return the message as read from the thread.

        A save could take one that the caller made for a greeting, and open a cleared thread again.
        """
        if was_loaded(message):
            return message
        async for stored in self.store.messages(
            self.thread_id, newest_first=True, page_size=_SLACK
        ):
            if stored.id == message.id:
                return stored
        raise StaleHistoryError(self.thread_id, f"message {message.id!r} is no longer in it")

    async def _load_end(self, limit: int, own_only: bool) -> History[Item] | None:
        """Return more than `limit` items or all there are, or None if that takes all the thread."""
        enough = limit + _SLACK
        size = min(enough, _MAX_PAGE)
        pager = self.store.messages(self.thread_id, newest_first=True, page_size=size)
        messages: list[ChatMessage] = []
        token, next_look = None, enough
        while True:
            page = await pager.page(token)
            messages[:0], token = page.items[::-1], page.next_token
            if any(self._stands_for_others(message, own_only) for message in page.items):
                return None
            if token is None or len(messages) >= next_look:
                stored, next_look = self._items(messages, own_only), 2 * len(messages)
                if token is None or len(stored) >= enough:
                    return History(stored, messages)

    async def _load_all(self, own_only: bool) -> History[Item]:
        messages = context = await self.store.load_history(self.thread_id, window=None)
        if not own_only and not all(map(keeps_its_place, messages)):
            context = await self.store.load_context(self.thread_id)
        if void := set(outdated(messages, self.codec.name)):
            with contextlib.suppress(PermissionDeniedError):
                await self.store.remove_messages(self.thread_id, void)
            messages, context = ([m for m in ms if m.id not in void] for ms in (messages, context))
        return History(self._items(context, own_only), messages)

    def _stands_for_others(self, message: ChatMessage, own_only: bool) -> bool:
        """Whether it is a compaction or a summary, which takes the whole thread to check."""
        hiding = Hiding.of(message, self.codec.name)
        return bool(hiding and hiding.instead) or not (own_only or keeps_its_place(message))

    def _items(self, messages: list[ChatMessage], own_only: bool) -> list[StoredItem[Item]]:
        return self.codec.read(visible(messages, self.codec.name), own_only=own_only)

    async def _take_last_item(self, message: ChatMessage, is_own: bool) -> bool:
        """Return False if another worker has taken it, or changed the message, since the read."""
        if (hiding := Hiding.of(message, self.codec.name)) and hiding.instead:
            rest: ChatMessage | None = attrs.evolve(hiding, instead=hiding.instead[:-1]).on(message)
        else:
            rest = None if is_own else self.codec.without_last_item(message)
        if rest is None:
            return bool(await self.store.remove_messages(self.thread_id, [message.id]))
        try:
            # Unlike `update_message`, a save goes by the revision that was read.
            result = await self.store.save_history(self.thread_id, [rest], update=True)
        except StaleHistoryError:
            return False
        return bool(result.updated)
