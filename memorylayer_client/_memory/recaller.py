"""Searching a workspace's memories, and adding to them."""

import contextlib
import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, get_args

import attrs

from .._core.api import Api, Client, ignore
from .._core.converter import decode
from .._core.ids import digest, text_list
from .._core.jsonable import jsonable
from .._core.paging import check_count
from .._core.retry import DEFAULT_RETRY, Retry
from .._core.revisions import Json, without_create_mark
from .._errors import ConflictError, NotFoundError
from .._threads import records as threads
from .._transport.protocol import Authority, Transport
from .requests import list_memories, memories, memory_owner, search_memories

_Type = Literal["episodic", "semantic", "procedural", "working"]
_MAX_HITS = 100


@attrs.frozen(kw_only=True)
class MemoryHit:
    """A memory. `score` ranks a search's hits and may exceed 1; `relevance` runs from 0 to 1.

    Both are None where there was no query.
    """

    id: str
    content: str
    score: float | None
    relevance: float | None
    type: _Type
    tags: tuple[str, ...]
    user_id: str | None
    workspace_id: str
    metadata: dict[str, Any]
    created_at: datetime


def _hit(raw: Json) -> MemoryHit:
    metadata = without_create_mark(raw.get("metadata") or {})
    scores = {"score": raw.get("boosted_score"), "relevance": raw.get("relevance_score")}
    return decode(raw | scores | {"metadata": metadata}, MemoryHit, f"memory {raw.get('id')}")


def _tags(tags: Iterable[str]) -> list[str]:
    """The tags as the server stores them."""
    return sorted({tag.strip().lower() for tag in text_list("tags", tags)} - {""})


def _types(types: Iterable[str]) -> list[str]:
    chosen = text_list("types", types)
    if unknown := set(chosen) - set(get_args(_Type)):
        raise ValueError(f"memory type {unknown.pop()!r} is not one of {get_args(_Type)}")
    return chosen


@attrs.define
class _Filter:
    """The caller's conditions, which the server does not always apply."""

    api: Api
    tags: list[str]
    types: list[str]
    user_id: str | None
    _sources: dict[str, Json | None] = attrs.Factory(dict)

    def matches(self, hit: MemoryHit) -> bool:
        return (
            set(self.tags) <= set(hit.tags)
            and (not self.types or hit.type in self.types)
            and self.user_id in (None, hit.user_id)
        )

    async def is_current(self, raw: Json) -> bool:
        """Whether the memory that this one was cut from still holds it. Pieces outlive theirs."""
        if not (source_id := raw.get("source_memory_id")):
            return True
        if source_id not in self._sources:
            home = attrs.evolve(self.api, workspace=raw["workspace_id"])
            self._sources[source_id] = await memories(home).find(source_id)
        source = self._sources[source_id]
        if source is None or source["deleted_at"]:
            return False
        verbatim = "source_span_start" in raw["metadata"]
        return not verbatim or "".join(raw["content"].split()) in "".join(source["content"].split())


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

    async def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        tags: Iterable[str] = (),
        types: Iterable[_Type] = (),
        user_id: str | None = None,
        min_relevance: float | None = None,
        include_global: bool = False,
    ) -> list[MemoryHit]:
        """Return up to `limit` memories, best first, or newest first for an empty query.

        A hit has all of `tags` and one of `types`. `user_id` defaults to the calling user; with
        no user at all, everyone's memories match. `limit` is at most 100.
        """
        check_count("limit", limit, _MAX_HITS)
        if not isinstance(query, str):
            raise ValueError(f"query must be text, not {type(query).__name__}")
        if min_relevance is not None and not 0 <= min_relevance <= 1:
            raise ValueError(f"min_relevance must be from 0 to 1, not {min_relevance}")
        wanted = _Filter(self._api, _tags(tags), _types(types), user_id or self._api.user_id)
        # For these the server lists recent memories itself, but ignores the filters.
        if query.strip() in ("", "*", "**"):
            return await self._recent(wanted, limit, include_global)
        options = {
            "query": query,
            "tags": wanted.tags,
            "types": wanted.types,
            "user_id": wanted.user_id,
            "min_relevance": min_relevance,
            "include_global": include_global,
            "include_global_user": include_global,
        }
        for asked in dict.fromkeys((limit, _MAX_HITS)):
            found = await search_memories(self._api, options | {"limit": asked})
            current = [_hit(raw) for raw in found if await wanted.is_current(raw)]
            if len(current) == len(found):
                break
        # A keyword match gets past the server's floor.
        floor = min_relevance or 0
        return [h for h in current if wanted.matches(h) and (h.relevance or 0) >= floor][:limit]

    async def _recent(self, wanted: _Filter, limit: int, include_global: bool) -> list[MemoryHit]:
        # The server matches a tag against JSON text, so only a plain one can narrow the listing.
        tag = next((tag for tag in wanted.tags if tag.isascii() and tag.isalnum()), None)
        hits: list[MemoryHit] = []
        asked_who = wanted.user_id is not None
        others = ("_global", "_global_user") if include_global else ()
        for workspace in dict.fromkeys((self._api.workspace, *others)):
            if workspace == "_global_user" and not wanted.user_id:
                continue
            enough = len(hits) + limit
            async for raw in list_memories(attrs.evolve(self._api, workspace=workspace), tag=tag):
                hit = _hit(raw)
                if hit.user_id is not None and not asked_who:
                    owner, asked_who = await memory_owner(self._api, raw), True
                    if owner is not None:
                        wanted.user_id = owner
                        return await self._recent(wanted, limit, include_global)
                if wanted.matches(hit) and await wanted.is_current(raw):
                    hits.append(hit)
                    if len(hits) == enough:
                        break
        return sorted(hits, key=lambda hit: hit.created_at, reverse=True)[:limit]

    async def remember(
        self,
        text: str,
        *,
        type: _Type = "semantic",
        tags: Iterable[str] = (),
        user_id: str | None = None,
        importance: float = 0.5,
        metadata: Mapping[str, Any] | None = None,
    ) -> MemoryHit:
        """Store a memory and return it. An identical call returns the one that is there."""
        if not isinstance(text, str) or not text.strip():
            raise ValueError("the text to remember must not be blank")
        if not 0 <= importance <= 1:
            raise ValueError(f"importance must be from 0 to 1, not {importance}")
        fields = {
            "content": text.strip(),
            "type": _types([type])[0],
            "tags": _tags(tags),
            "user_id": user_id or self._api.user_id,
            "importance": importance,
            "metadata": metadata or {},
        }
        body, collection = jsonable(fields, "memory"), memories(self._api)

        async def create(variant: object) -> Json | None:
            # A plain write would overwrite any similar memory, even another user's, and could not
            # be repeated. Using one key for both purposes means that a duplicate is turned away
            # before the insert, whose failure would roll back other clients' writes.
            key = f"remember/{digest(body, variant)}"
            written = await collection.create(body | {"logical_key": key}, key=key)
            if not written.replayed:
                return written.resource
            head = await collection.find(written.resource["id"])
            intact = head and not head["deleted_at"] and head["content"] == body["content"]
            return head if intact else None

        # A key is spent once its memory is forgotten or changed, or another user has taken it.
        for variant in range(3):
            try:
                if stored := await create(variant):
                    return _hit(stored)
            except ConflictError:
                continue
        key = f"remember/{uuid.uuid4().hex}"
        return _hit((await collection.create(body | {"logical_key": key}, key=key)).resource)

    async def forget(self, memory_id: str) -> bool:
        """Delete one of this workspace's memories, and say whether it was there."""
        # The delete route ignores the workspace, so the look comes first.
        head = await memories(self._api).find(memory_id)
        if head is None or head["deleted_at"]:
            return False
        if head["user_id"] and await memory_owner(self._api, head) not in (None, head["user_id"]):
            return False
        request = self._api.request("DELETE", "/v1/memories/{id}", memory_id)
        with contextlib.suppress(NotFoundError):  # An attempt whose reply was lost has deleted it.
            await self._api.call(request, ignore)
        return True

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
            return await threads.create_thread(
                home, title=title, parent_id=parent_id, metadata=None
            )
        thread = await threads.require_thread(home, thread_id)
        if parent_id is not None and thread.parent_id != parent_id:
            detail = f"its parent is {thread.parent_id!r}, not {parent_id!r}"
            raise ConflictError(409, detail, "GET", f"/v1/threads/{thread_id}")
        return thread
