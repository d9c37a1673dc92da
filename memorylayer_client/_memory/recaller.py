"""Searching a workspace's memories, and adding to them."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from .._core.api import Client
from .._core.identity import api_for_threads, has_user
from .._core.jsonable import jsonable
from .._core.paging import DEFAULT_MAX_ITEMS, Pager, check_count
from .._core.retry import DEFAULT_RETRY, Retry, retrying
from .._core.revisions import Json, retry_on_conflict
from .._core.rollbacks import commit
from .._core.torn_writes import UnrepairedWriteError
from .._core.workspaces import workspace_exists
from .._errors import (
    ConflictError,
    MemoryLayerError,
    NotFoundError,
    PermissionDeniedError,
    PreconditionFailedError,
)
from .._resources.views.claims import note_holder
from .._threads import records as threads
from .._threads.creation import create_thread
from .._transport.protocol import Authority, Transport
from . import erasing, listing, marks, prompt, requests, searching, unconditional, writing
from .embedder import Embedder
from .filters import MemoryFilter, check_types, clean_tags, owner_for
from .hits import MemoryHit, MemoryType, to_hit
from .lineage import Lineage
from .tools import make_tools
from .words import keywords_of


def _check_text(text: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"the text to remember must be a string, not {type(text).__name__}")
    if not text.strip():
        raise ValueError("the text to remember must not be blank")
    return str(jsonable(text.strip(), "text"))


def _check_query(query: str) -> None:
    if not isinstance(query, str):
        raise ValueError(f"query must be text, not {type(query).__name__}")


def _check_fraction(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")


def _may_change(owner: str | None, head: Json, method: str) -> bool:
    """Return whether `owner` owns the memory. Raise if it is a shared one and they are a user."""
    if owner is not None and head["user_id"] is None:
        detail = "the memory is shared, so only a Recaller with no user can change or forget it"
        raise PermissionDeniedError(None, detail, method, f"{requests.ROUTE}/{head['id']}")
    return bool(head["user_id"] == owner)


class Recaller(Client):
    """Stores facts, and finds them again by a query.

    A memory belongs to one user, or has no owner and is shared. A Recaller that has a user reads
    and changes that user's memories. One with no user works on the shared memories, and can act for
    a user by passing `user_id` to any method. What an agent or a service remembers (a subject that
    starts with `ag::` or `sv::`) is shared. `ownership` matters only to `ensure_thread`.
    """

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
        api_for_threads(self._api, ownership)  # It refuses an unknown ownership.
        self._ownership = ownership
        self._embedder = Embedder()
        self._knows_keyed_writes = False
        self._existing_workspace: str | None = None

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
        all_users: bool = False,
    ) -> list[MemoryHit]:
        """Return the memories that match `query`, best first. An empty query gives the newest.

        The server's default embedder matches words and not meaning. There, words like "the" are
        ignored, and the first search that finds nothing logs a warning. A user's search for shared
        memories always goes by words, and lists the workspace.

        Args:
            query: What to look for. After 500 characters, repeated words are left out.
            limit: The most hits to return, from 1 to 100.
            tags: A hit has all of these. Case is ignored.
            types: A hit has one of these.
            user_id: Whose memories to search. A Recaller with another user raises `ValueError`.
            min_relevance: The least `relevance` of a hit, from 0 to 1. Passing 0 also removes
                the server's own floor, which is high for small embedding models.
            include_global: Also search `_global`, and the user's memories in `_global_user`.
            include_shared: Also give a user the memories that have no owner.
            all_users: Search everyone's memories. A Recaller with a user raises `ValueError`.
        """
        check_count("limit", limit, requests.MAX_HITS)
        _check_query(query)
        if min_relevance is not None:
            _check_fraction("min_relevance", min_relevance)
        wanted = MemoryFilter(
            self._api,
            user_id=user_id,
            tags=tags,
            types=types,
            include_shared=include_shared,
            include_global=include_global,
            all_users=all_users,
        )
        await wanted.identify()
        # For these queries the server would list recent memories, but ignore the filters.
        if query.strip() in ("", "*", "**"):
            return await listing.newest(wanted, limit)
        exists = await self._has_workspace()
        return await searching.search(
            wanted, self._embedder, query, limit, min_relevance, exists=exists
        )

    async def context(self, query: str, *, max_tokens: int, user_id: str | None = None) -> str:
        """Return the memories that bear on `query` as text for a system prompt, or "" if none do.

        Give the text to the model beside the transcript, and do not save it. A memory bears on the
        query if an embedding model finds the two close, or if they share a word. Words like "the"
        do not count in English, French, German, Italian, Portuguese, Russian and Spanish.

        The best memories come first, and one that does not fit `max_tokens` is left out whole. A
        token counts as three bytes. Each memory is quoted, so that it can neither end the block nor
        act as a template's field. A model may still be swayed by what it reads.
        """
        check_count("max_tokens", max_tokens)
        _check_query(query)
        limit = min(prompt.most_memories(max_tokens), requests.MAX_HITS)
        hits = await self._relevant(query, limit, user_id)
        return prompt.within_budget([hit.content for hit in hits], max_tokens)

    def tools(self, *, user_id: str | None = None) -> list[Callable[..., Awaitable[str]]]:
        """Return the async functions `remember`, `recall` and `forget`, for a model to call.

        The tools reach only this user's memories, or the shared ones if there is no user.
        `remember` takes up to 2,000 characters, and `recall` gives up to ten memories with their
        ids. A bad argument gets an answer that says what to do instead, while a failure of the
        server is raised. A framework stores the calls in the transcript, and `forget` does not
        remove them from there.
        """

        async def search(query: str, limit: int) -> list[MemoryHit]:
            if query.strip():
                return await self._relevant(query, limit, user_id)
            return await self.recall("", limit=limit, user_id=user_id)

        async def forget_own(memory_id: str) -> bool:
            # With no user, `forget` itself would erase anyone's memory.
            owner = await owner_for(self._api, user_id)
            head = await requests.memories(self._api).find(memory_id)
            is_own = head is not None and head["user_id"] == owner
            return is_own and await self.forget(memory_id, user_id=user_id)

        return make_tools(partial(self.remember, user_id=user_id), search, forget_own)

    async def _relevant(self, query: str, limit: int, user_id: str | None) -> list[MemoryHit]:
        wanted = MemoryFilter(self._api, user_id=user_id)
        await wanted.identify()
        # For the server one word in common is a match, even "the".
        if not (words := keywords_of(query)):
            return []
        exists = await self._has_workspace()
        return await searching.search(
            wanted, self._embedder, words, limit, exists=exists, strict=True
        )

    async def _has_workspace(self) -> bool:
        api = self._api
        if self._existing_workspace != api.workspace:
            # A caller who may read only memories has a grant for the workspace, so it is no typo.
            with contextlib.suppress(PermissionDeniedError):
                if not await retrying(api.retry, "recalling", lambda: workspace_exists(api)):
                    return False
            self._existing_workspace = api.workspace
        return True

    def memories(
        self,
        *,
        tags: Iterable[str] = (),
        types: Iterable[MemoryType] = (),
        user_id: str | None = None,
        include_global: bool = False,
        include_shared: bool = False,
        all_users: bool = False,
        include_archived: bool = True,
        page_size: int = requests.MAX_LISTED,
        max_items: int | None = DEFAULT_MAX_ITEMS,
    ) -> Pager[MemoryHit]:
        """Return a pager of every memory that passes the filters, newest first.

        The filters are those of `recall`, and global memories follow the workspace's. Finding the
        archived memories takes a listing and four searches for every 300 memories, which
        `include_archived=False` saves. A page may be empty, and its archived memories come on top
        of `page_size`. A memory whose erasure is incomplete is listed as `[erased <id>]`.
        """
        wanted = MemoryFilter(
            self._api,
            user_id=user_id,
            tags=tags,
            types=types,
            include_shared=include_shared,
            include_global=include_global,
            all_users=all_users,
        )
        return listing.list_filtered(
            wanted, wanted.workspaces, include_archived, page_size, max_items
        )

    async def get(self, memory_id: str, *, user_id: str | None = None) -> MemoryHit | None:
        """Return a memory of this workspace that is the user's own or shared, or else None."""
        owner = await owner_for(self._api, user_id)
        head = await self._live(memory_id)
        if head is None or head["user_id"] not in (owner, None):
            return None
        return None if await Lineage(self._api).is_of_deleted_text(head) else await self._hit(head)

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
        """Store a memory and return it. An identical call returns the memory that is already there.

        A similar text, or the same text with other tags, becomes a memory of its own. The server
        never archives a remembered text, and `pinned=True` also keeps its importance from decaying.
        The server's LLM neither splits nor summarises the text, so `forget` can erase all of it.
        Another client that asks for the summary gets `[omitted ...]`.
        """
        _check_fraction("importance", importance)
        if not isinstance(metadata, Mapping | None):
            raise ValueError("metadata must be a mapping")
        # Stored keys are digests of exactly these fields.
        fields = {
            "content": _check_text(text),
            "type": check_types([type])[0],
            "tags": clean_tags(tags),
            "user_id": user_id or self._api.user_id,
            "importance": importance,
            "metadata": metadata or {},
        }
        body = jsonable(fields, "memory")
        await owner_for(self._api, user_id)
        if not self._knows_keyed_writes:
            await requests.require_keyed_writes(self._api)
            self._knows_keyed_writes = True
        return to_hit(await writing.store(self._api, body, pinned=bool(pinned)))

    async def update(
        self,
        memory_id: str,
        text: str,
        *,
        expected_etag: str | None = None,
        user_id: str | None = None,
    ) -> MemoryHit:
        """Give a memory a new text, leave its other fields, and return it.

        With a hit's `etag` as `expected_etag`, the call raises `PreconditionFailedError` if the
        memory has changed since. For a memory with no key, such as a distilled one, the server has
        no conditional write, so that check comes just before the write. Another user's memory
        raises `NotFoundError`, and a user who updates a shared one gets `PermissionDeniedError`.

        If a rollback on the server has damaged the memory beyond repair, the returned memory has a
        new id. If `remember` did not make it, the call raises `ServerError` instead.
        """
        content, path = _check_text(text), f"{requests.ROUTE}/{memory_id}"
        owner = await owner_for(self._api, user_id)

        async def attempt() -> Json | None:
            head = await self._live(memory_id)
            if head and head["user_id"] and await self._is_anonymous(owner):
                detail = "the memory belongs to a user; pass their user_id"
                raise PermissionDeniedError(None, detail, "PUT", path)
            if head is None or not _may_change(owner, head, "PUT"):
                return None
            if expected_etag not in (None, head["etag"]):
                return head
            if head["content"] == content:
                await requests.memories(self._api).confirm(memory_id, head)
            try:
                return await writing.replace_text(self._api, head, content)
            except UnrepairedWriteError:
                if not marks.is_remembered(head):
                    raise
            head = await Lineage(self._api).as_written(head)
            fields = await writing.as_remembered(self._api, head, content)
            anew = await writing.store(self._api, fields, pinned=head["pinned"])
            await self._erase(memory_id, head, owner)
            return anew

        head = await retry_on_conflict(self._api, "updating a memory", attempt)
        if head is None:
            raise NotFoundError(None, f"Memory not found: {memory_id}", "GET", path)
        if (hit := await self._hit(head)).content != content:
            raise PreconditionFailedError(None, "it has changed since it was read", "PUT", path)
        return hit

    async def forget(
        self, memory_id: str, *, erase: bool = True, user_id: str | None = None
    ) -> bool:
        """Erase a memory with its pieces and revisions, and return whether it was there.

        A user who forgets a shared memory gets `PermissionDeniedError`. A caller with no user can
        forget anyone's. `erase=False` only hides the memory, and remembering its text restores it.
        On SQLite one of the requests fails on purpose, and shows as a 500 in the server's log.

        The server never deletes a memory that it has recorded as contradicting another, so a blank
        row stays in its place. If another client or release 0.2 stored that memory, the server's
        summary of it stays too, and the call raises a `MemoryLayerError` that names it.
        """
        owner = await owner_for(self._api, user_id)
        head = await requests.memories(self._api).find(memory_id)
        if head and head["deleted_at"]:
            await commit(self._api)  # The delete that hides it may still be under way.
            head = await requests.memories(self._api).find(memory_id)
        if head and await self._is_anonymous(owner):
            owner = head["user_id"]
        if head and (erasing.is_erased(head) or not _may_change(owner, head, "DELETE")):
            return False
        if not erase and (head is None or head["deleted_at"]):
            return False
        # Once deleted, a memory with no key can be neither restored nor erased.
        if erase or head is None or head["logical_key"] is None or marks.is_blanked(head):
            return await self._erase(memory_id, head, owner)
        # No list shows a hidden memory, and a later erasure may have to find it.
        await note_holder(self._api, "memory", head["logical_key"], head)
        try:
            await unconditional.delete(self._api, memory_id)
        except UnrepairedWriteError:
            await self._erase(memory_id, head, owner)  # The one write that needs no new revision.
        return True

    async def _erase(self, memory_id: str, head: Json | None, owner: str | None) -> bool:
        to_erase = []
        if head is None or not marks.began_as_placeholder(head):
            pieces = await listing.pieces_of(listing.list_all(self._api, [owner]), memory_id, head)
            is_anyones = await self._is_anonymous(owner)
            to_erase = [raw["id"] for raw in pieces if is_anyones or raw["user_id"] == owner]
        to_erase += [memory_id] if head else []
        if refusals := await erasing.erase_each(self._api, to_erase):
            raise MemoryLayerError(
                f"erasure is incomplete: {'; '.join(refusals)}. Deleting the workspace removes it"
            )
        return bool(to_erase)

    async def _is_anonymous(self, owner: str | None) -> bool:
        """Return whether the call is for no user, agent or service."""
        return owner is None and not await has_user(self._api)

    async def _live(self, memory_id: str) -> Json | None:
        # The routes that write ignore the workspace and the user, so a look comes before each.
        head = await requests.memories(self._api).find(memory_id)
        if (
            head is None
            or head["deleted_at"]
            or marks.has_placeholder(head)
            or marks.is_blanked(head)
        ):
            return None
        return head

    async def _hit(self, head: Json) -> MemoryHit:
        lineage = Lineage(self._api)
        written = await lineage.as_written(head)
        return to_hit(written, archived=await lineage.is_archived(written))

    async def ensure_thread(
        self,
        thread_id: str | None = None,
        *,
        parent_id: str | None = None,
        title: str | None = None,
    ) -> threads.Thread:
        """Create a thread or a sub-thread, or with `thread_id` return the existing one.

        The server chooses the ids, so an unknown `thread_id` raises `NotFoundError`. A thread whose
        parent is not `parent_id` raises `ConflictError`.
        """
        home = api_for_threads(self._api, self._ownership)
        if not thread_id:
            return await create_thread(home, title=title, parent_id=parent_id, metadata=None)
        thread = await threads.require_thread(home, thread_id)
        if parent_id is not None and thread.parent_id != parent_id:
            detail = f"its parent is {thread.parent_id!r}, not {parent_id!r}"
            raise ConflictError(None, detail, "GET", f"/v1/threads/{thread_id}")
        return thread
