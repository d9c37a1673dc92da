"""Listing memories, newest first, including the archived ones that the server's list leaves out.

The server archives a memory that is 90 days old and little used, and then shows it only to a
search. So a listing first finds the archived memories with a few broad searches. It then merges
them, by time, into the pages of the server's own list.
"""

import functools
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import attrs

from .._core.api import Api
from .._core.offsets import with_zone
from .._core.paging import Page, Pager, Tokens, check_count
from .._core.retry import retrying
from .._core.revisions import Json
from .._core.workspaces import workspace_exists
from .filters import MemoryFilter
from .hits import MemoryHit, to_hit
from .lineage import Lineage
from .requests import MAX_LISTED, UNRANKED, Search, list_active, searchable

# Only a search shows an archived memory, and only if its similarity to the query is not negative.
# Nearly every text is a little like at least one of these.
_PROBES = (
    "something that someone likes, owns, wants or did",
    "a note about work, code, data, a rule or a problem",
    "how it is done, and what happens when it fails",
    "。",
)
_DECAY_AGE = timedelta(days=90)
_START_OF_TIME = datetime.min.replace(tzinfo=UTC)
_END_OF_TIME = datetime.max.replace(tzinfo=UTC)


@attrs.frozen
class _MergeCursor:
    """A place in `list_all`, which merges the archived memories into the server's list."""

    active: str | None = None  # The token of the server's own list.
    until: datetime | None = None  # Archived memories from this time on have been given.


@attrs.frozen
class _WorkspaceCursor:
    """A place in `list_filtered`: the number of a workspace, and the token of its list."""

    home: int = 0
    token: str | None = None


def created(raw: Json) -> datetime:
    return datetime.fromisoformat(raw["created_at"])


def list_all(
    api: Api,
    users: Iterable[str | None],
    *,
    tag: str | None = None,
    page_size: int = MAX_LISTED,
) -> Pager[Json]:
    """Return a pager of everyone's active memories, and of the archived ones of `users`.

    A None in `users` stands for the caller, or for everyone if the server sees no user.
    """
    active, tokens = list_active(api, tag=tag, page_size=page_size), Tokens(api, "all memories")
    archived: list[Json] | None = None

    async def fetch(token: str | None) -> Page[Json]:
        nonlocal archived
        at = _MergeCursor() if token is None else tokens.read(token, _MergeCursor)
        page = await active.page(at.active)
        if token is None or archived is None:
            # The PostgreSQL edition cannot search a period, so one search serves all the pages.
            is_whole = token is None and page.next_token is None
            known = list(page.items) if is_whole else await active.collect()
            archived = await _archived(api, users, tag, known)
        until = at.until or _END_OF_TIME
        since = min([*map(created, page.items), until]) if page.next_token else _START_OF_TIME
        rows = [*page.items, *(raw for raw in archived if since <= created(raw) < until)]
        following = page.next_token and tokens.write(_MergeCursor(page.next_token, since))
        return Page(tuple(sorted(rows, key=created, reverse=True)), following)

    label = f"memories of workspace {api.workspace}"
    return Pager(fetch, key=lambda raw: raw["id"], label=label, max_items=None)


async def _archived(
    api: Api, users: Iterable[str | None], tag: str | None, active: list[Json]
) -> list[Json]:
    # On SQLite a search would create a misspelt workspace.
    if not active and not await retrying(api.retry, "listing", lambda: workspace_exists(api)):
        return []
    options = {"min_relevance": 0, "include_archived": True, "tags": [tag] if tag else []}
    found: dict[str, Json] = {}
    for user_id in dict.fromkeys(users):
        # A hit counts as a use and so holds off decay. Excluding the active ones spares them that.
        seen = {raw["id"] for raw in active if not user_id or raw["user_id"] in (user_id, None)}
        for probe in _PROBES:
            search = Search(api, options | {"query": probe, "user_id": user_id}, seen)
            while not search.exhausted:
                found |= {raw["id"]: raw for raw in await search.more()}
    return [raw | UNRANKED for raw in found.values() if raw["status"] != "active"]


async def pieces_of(rows: Pager[Json], source_id: str, source: Json | None) -> list[Json]:
    """Return those of `rows` that were cut from one memory, which may be gone."""
    pieces = []
    async for raw in rows:
        if raw["source_memory_id"] == source_id:
            pieces.append(raw)
        elif source is not None and created(raw) < created(source):
            break
    return pieces


def list_filtered(
    wanted: MemoryFilter,
    homes: list[Api],
    include_archived: bool,
    page_size: int,
    max_items: int | None,
    *,
    for_recall: bool = False,
) -> Pager[MemoryHit]:
    """Return a pager of the memories that pass the filter, one workspace after another."""
    check_count("page_size", page_size, MAX_LISTED)
    tag = next(iter(searchable(wanted.tags)), None)
    tokens = Tokens(wanted.api, "memories", wanted.user_id)

    @functools.cache
    def listing_of(home: Api) -> Pager[Json]:
        if include_archived:
            return list_all(home, wanted.owners, tag=tag, page_size=page_size)
        return list_active(home, tag=tag, page_size=page_size)

    async def choose(listed: Json, lineage: Lineage) -> MemoryHit | None:
        if (raw := await wanted.admit(listed, lineage)) is None:
            return None
        if not await lineage.is_stale(raw):
            if for_recall and not await lineage.is_recallable(raw):
                return None
            return to_hit(raw, archived=await lineage.is_archived(raw))
        # An edited source is wanted again, and if it is archived only its pieces lead to it.
        source = await lineage.source(raw)
        is_hidden = source is not None and source["status"] != "active" and not include_archived
        return await choose(source, lineage) if source and is_hidden else None

    async def fetch(token: str | None) -> Page[MemoryHit]:
        at = _WorkspaceCursor() if token is None else tokens.read(token, _WorkspaceCursor)
        if at.home not in range(len(homes)):
            raise ValueError("the page token did not come from this listing")
        await wanted.identify()
        page = await listing_of(homes[at.home]).page(at.token)
        lineage = Lineage(wanted.api)
        hits = {hit.id: hit for raw in page.items if (hit := await choose(raw, lineage))}
        following = _WorkspaceCursor(at.home + (page.next_token is None), page.next_token)
        is_last = following.home == len(homes)
        return Page(tuple(hits.values()), None if is_last else tokens.write(following))

    label = f"memories of workspace {wanted.api.workspace}"
    return Pager(fetch, key=lambda hit: hit.id, label=label, max_items=max_items)


async def newest(wanted: MemoryFilter, limit: int) -> list[MemoryHit]:
    """Return the newest of the memories that a recall may give."""

    async def first(home: Api, include_archived: bool) -> list[MemoryHit]:
        hits = []
        pager = list_filtered(wanted, [home], include_archived, MAX_LISTED, None, for_recall=True)
        async for hit in pager:
            hits.append(hit)
            if len(hits) == limit:
                break
        return hits

    found: dict[str, MemoryHit] = {}
    for home in wanted.workspaces:
        hits = await first(home, False)
        # Finding the archived ones takes several searches, and young ones cannot have decayed.
        if len(hits) < limit or datetime.now(UTC) - with_zone(hits[-1].created_at) > _DECAY_AGE:
            hits += await first(home, True)
        found |= {hit.id: hit for hit in hits}
    return sorted(found.values(), key=lambda hit: hit.created_at, reverse=True)[:limit]
