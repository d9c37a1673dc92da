"""Searching a workspace's memories, and adding to them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from .._core.api import Client
from .._core.confirming import commit
from .._core.identity import calling_user, has_user
from .._core.journaled import UnmendedError
from .._core.jsonable import jsonable
from .._core.paging import DEFAULT_MAX_ITEMS, Pager, check_count
from .._core.retry import DEFAULT_RETRY, Retry
from .._core.revisions import Json, contend
from .._errors import ConflictError, MemoryLayerError, NotFoundError, PreconditionFailedError
from .._resources.views.claims import note_holder
from .._threads import records as threads
from .._threads.creation import create_thread
from .._transport.protocol import Authority, Transport
from . import erasing, listing, requests, searching, unconditional, writing
from .hits import MemoryHit, MemoryType, to_hit
from .lineage import Lineage
from .selection import Selection, check_types, choose_user, clean_tags


def _check_text(text: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"the text to remember must be a string, not {type(text).__name__}")
    if not text.strip():
        raise ValueError("the text to remember must not be blank")
    return str(jsonable(text.strip(), "text"))


def _check_fraction(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")


class Recaller(Client):
    """What an agent knows beyond its transcript. `ownership` matters to `ensure_thread` only."""

    def __init__(
        self,
        transport: Transport,
        *,
        workspace: str,
        authority: Authority | None = None,
        retry: Retry = DEFAULT_RETRY,
        ownership: Literal["workspace", "user"] = "workspace",
    ) -> None:
        super().__init__(transport, workspace=workspace, authority=authority, retry=retry)
        threads.home(self._api, ownership)
        self._ownership = ownership
        self._knows_keyed_writes = False

    async def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        tags: Iterable[str] = (),
        types: Iterable[MemoryType] = (),
        user_id: str | None = None,
        min_relevance: float | None = None,
        include_global: bool = False,
        include_shared: bool = False,
    ) -> list[MemoryHit]:
        """Return up to `limit` memories, best first, or newest first for an empty query.

        A hit has all of `tags` and one of `types`. `user_id` defaults to the calling user; with
        no user at all, everyone's memories match. `include_shared` adds those that have no user,
        such as the ones that the server distils from any user's chats. `limit` is at most 100.
        """
        check_count("limit", limit, requests.MAX_HITS)
        if not isinstance(query, str):
            raise ValueError(f"query must be text, not {type(query).__name__}")
        if min_relevance is not None:
            _check_fraction("min_relevance", min_relevance)
        wanted = Selection(self._api, tags, types, user_id, include_shared, include_global)
        # For these the server lists recent memories itself, but ignores the filters.
        if query.strip() in ("", "*", "**"):
            return await listing.newest(wanted, limit)
        return await searching.search(wanted, query, limit, min_relevance)

    def memories(
        self,
        *,
        tags: Iterable[str] = (),
        types: Iterable[MemoryType] = (),
        user_id: str | None = None,
        include_global: bool = False,
        include_shared: bool = False,
        include_archived: bool = True,
        page_size: int = requests.MAX_LISTED,
        max_items: int | None = DEFAULT_MAX_ITEMS,
    ) -> Pager[MemoryHit]:
        """Return a pager of every memory that passes `recall`'s filters, newest first.

        Global ones follow the workspace's. A page may be empty, and its archived memories come
        on top of `page_size`.
        """
        wanted = Selection(self._api, tags, types, user_id, include_shared, include_global)
        return listing.list_selected(wanted, wanted.homes, include_archived, page_size, max_items)

    async def get(self, memory_id: str) -> MemoryHit | None:
        """Return a memory, or None if it is forgotten, or another workspace's or user's."""
        head = await self._live(memory_id)
        return None if head is None else await self._hit(head)

    async def remember(
        self,
        text: str,
        *,
        type: MemoryType = "semantic",
        tags: Iterable[str] = (),
        user_id: str | None = None,
        importance: float = 0.5,
        metadata: Mapping[str, Any] | None = None,
        pinned: bool = False,
    ) -> MemoryHit:
        """Store a memory and return it. An identical call returns the one that is there.

        `pinned=True` keeps it from decaying, also if it was there already.
        """
        _check_fraction("importance", importance)
        if not isinstance(metadata, Mapping | None):
            raise ValueError("metadata must be a mapping")
        # Stored keys are digests of exactly these fields.
        fields = {
            "content": _check_text(text),
            "type": check_types([type])[0],
            "tags": clean_tags(tags),
            "user_id": choose_user(self._api, user_id),
            "importance": importance,
            "metadata": metadata or {},
        }
        body = jsonable(fields, "memory")
        if not self._knows_keyed_writes:
            await requests.require_keyed_writes(self._api)
            self._knows_keyed_writes = True
        return to_hit(await writing.store(self._api, body, pinned=bool(pinned)))

    async def update(
        self, memory_id: str, text: str, *, expected_etag: str | None = None
    ) -> MemoryHit:
        """Give a memory a new text and return it. Its other fields stay, whoever changes them.

        With a hit's `etag` as `expected_etag`, a change since then raises
        `PreconditionFailedError`. A memory that `get` does not give raises `NotFoundError`.
        If a rollback has damaged the memory beyond repair, the one returned has a new id.
        """
        content, path = _check_text(text), f"{requests.ROUTE}/{memory_id}"

        async def attempt() -> Json | None:
            head = await self._live(memory_id)
            if head is None or expected_etag not in (None, head["etag"]):
                return head
            if head["content"] == content:
                await requests.memories(self._api).confirm(memory_id, head)
            try:
                return await writing.reword(self._api, head, content)
            except UnmendedError:
                # What a user stores is theirs, so they cannot put another in a shared one's place.
                is_shared = head["user_id"] is None and await has_user(self._api)
                if is_shared or not writing.is_remembered(head):
                    raise
            fields = await writing.as_remembered(self._api, head, content)
            anew = await writing.store(self._api, fields, pinned=head["pinned"])
            await self._erase(memory_id)
            return anew

        head = await contend(self._api, "updating a memory", attempt)
        if head is None:
            raise NotFoundError(None, f"Memory not found: {memory_id}", "GET", path)
        if head["content"] != content:
            raise PreconditionFailedError(None, "it has changed since it was read", "PUT", path)
        return await self._hit(head)

    async def forget(self, memory_id: str, *, erase: bool = False) -> bool:
        """Delete one of this workspace's memories, and say whether it was there.

        The server keeps the text unless `erase` is true, which also removes the memory's pieces
        and revisions, even after a plain forget. If the server will not let go of something, the
        rest is erased and a `MemoryLayerError` names it.
        """
        if erase:
            return await self._erase(memory_id)
        head = await self._live(memory_id)
        if head is None and await requests.memories(self._api).find(memory_id):
            await commit(self._api)  # The delete that hides it may still be under way.
            head = await self._live(memory_id)
        if head is None:
            return False
        key = head["logical_key"]
        if key is None:
            # Once deleted, a memory with no key can be neither restored nor erased.
            await erasing.erase(self._api, memory_id)
            return True
        # No list shows a forgotten memory, and erasing the workspace may have to find it.
        await note_holder(self._api, "memory", key, head)
        try:
            await unconditional.delete(self._api, memory_id)
        except UnmendedError:
            await self._erase(memory_id)  # The one write that needs no new revision.
        return True

    async def _erase(self, memory_id: str) -> bool:
        head = await requests.memories(self._api).find(memory_id)
        if head is not None and not await self._may_touch(head):
            return False
        rows = listing.list_all(self._api, [head["user_id"] if head else None])
        pieces = await listing.pieces_of(rows, memory_id, head)
        doomed = [piece["id"] for piece in pieces if await self._may_touch(piece)]
        doomed += [memory_id] if head else []
        outcomes = [await erasing.erase_and_check(self._api, one) for one in doomed]
        if refusals := [why for why in outcomes if why]:
            raise MemoryLayerError(
                f"erasure is incomplete: {'; '.join(refusals)}. Deleting the workspace removes it"
            )
        return bool(doomed)

    async def _live(self, memory_id: str) -> Json | None:
        # The routes that write ignore the workspace and the user, so a look comes before each.
        head = await requests.memories(self._api).find(memory_id)
        return head if head and not head["deleted_at"] and await self._may_touch(head) else None

    async def _may_touch(self, raw: Json) -> bool:
        if raw["user_id"] is None:
            return True
        owner = await requests.memory_owner(self._api, raw)
        if owner == "" and raw["deleted_at"]:
            # It may have been their last memory, and no search shows a deleted one.
            owner = await calling_user(self._api)
        return owner in (None, raw["user_id"])

    async def _hit(self, head: Json) -> MemoryHit:
        return to_hit(head, archived=await Lineage(self._api).is_archived(head))

    async def ensure_thread(
        self,
        thread_id: str | None = None,
        *,
        parent_id: str | None = None,
        title: str | None = None,
    ) -> threads.Thread:
        """Return a new thread or sub-thread, or else confirm `thread_id` and its parent.

        The server mints ids, so an unknown `thread_id` raises `NotFoundError`. Another parent
        than `parent_id` raises `ConflictError`.
        """
        home = threads.home(self._api, self._ownership)
        if not thread_id:
            return await create_thread(home, title=title, parent_id=parent_id, metadata=None)
        thread = await threads.require_thread(home, thread_id)
        if parent_id is not None and thread.parent_id != parent_id:
            detail = f"its parent is {thread.parent_id!r}, not {parent_id!r}"
            raise ConflictError(None, detail, "GET", f"/v1/threads/{thread_id}")
        return thread
