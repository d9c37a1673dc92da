"""Finding the best memories for a query.

The server's search comes first. Some of its hits must be refused, such as another user's memory or
a stale piece, so the client asks for more until it has enough. Some memories are out of that
search's reach: shared ones for a user, words that are not ASCII on the default embedder, and texts
that the server has overwritten. The client lists those, and matches them by their words.
"""

from collections import Counter
from collections.abc import Iterable

import attrs

from .._core.api import Api
from .._core.identity import has_user
from .._core.revisions import Json
from .embedder import Embedder
from .filters import MemoryFilter
from .hits import MemoryHit, to_hit
from .lineage import Lineage
from .listing import list_all, pieces_of
from .requests import GLOBAL_WORKSPACE, MAX_HITS, Search, list_active, searchable, signals
from .words import keywords_of, match_words, non_ascii_words

# A reply shows one piece of each memory. After this many stale ones, listing the rest is cheaper.
_STALE_PIECES_BEFORE_LISTING = 3


async def search(
    wanted: MemoryFilter,
    embedder: Embedder,
    query: str,
    limit: int,
    min_relevance: float | None = None,
    *,
    exists: bool = True,
    strict: bool = False,
) -> list[MemoryHit]:
    """Return up to `limit` hits, best first.

    `exists` says whether the workspace exists. `strict` leaves out hits that match by chance.
    """
    # On SQLite a search would create the workspace that it names.
    if not exists and not wanted.include_global:
        return []
    home = wanted.api if exists else attrs.evolve(wanted.api, workspace=GLOBAL_WORKSPACE)
    lineage = Lineage(wanted.api)
    counts_words = await embedder.counts_words(home)
    if counts_words:
        query = keywords_of(query) or query
    rows = await _Recall(wanted, home, query, limit, min_relevance, lineage, counts_words).find()
    if strict and rows:
        # If all the memories are archived, only a hit can show which embedder the server has.
        rows = _without_chance_hits(query, rows, await embedder.counts_words(home, rows))
    if not rows and not strict:  # For most turns, no memory bears on the question.
        embedder.explain_no_hits()
    found = [to_hit(raw, archived=await lineage.is_archived(raw)) for raw in rows]
    # A keyword match gets past the server's floor.
    hits = [hit for hit in found if (hit.relevance or 0) >= (min_relevance or 0)]
    best: dict[str, MemoryHit] = {}
    for hit in sorted(hits, key=lambda hit: -(hit.score or 0)):
        best.setdefault(hit.source_id or hit.id, hit)
    return list(best.values())[:limit]


@attrs.define
class _Recall:
    """The requests of one recall."""

    wanted: MemoryFilter
    home: Api
    query: str
    limit: int
    min_relevance: float | None
    lineage: Lineage
    counts_words: bool  # The server has its default embedder.
    _is_crowded: bool = False  # Other users' memories outrank the shared ones.

    async def find(self) -> list[Json]:
        wanted = self.wanted
        # The server searches one user's memories or everyone's, and a user's own for a user.
        sees_user = await has_user(self.home)
        found: list[Json] = []
        for owner in wanted.owners[:1] if sees_user else wanted.owners:
            found += await self._ranked(owner, owner is None and not sees_user)
        if len(found) < self.limit and self.min_relevance != 0:
            found += await self._filtered_by_words({raw["id"] for raw in found}, sees_user)
        if self._is_crowded or (sees_user and None in wanted.owners):
            found += await self._shared_by_words()
        if self.counts_words and (unread := non_ascii_words(self.query)):
            for home in wanted.workspaces:
                rows = await list_all(home, wanted.owners).collect()
                found += match_words(unread, await self._recallable(rows))
        return found or await self._overwritten_by_words()

    async def _ranked(self, owner: str | None, is_among_all: bool) -> list[Json]:
        """Return the server's acceptable hits, and ask for more in place of the others.

        `is_among_all` says that the server searches every user's memories, as it does for no user.
        """
        wanted, lineage = self.wanted, self.lineage
        options = {
            "query": self.query,
            "tags": searchable(wanted.tags),
            "types": wanted.types,
            "user_id": owner,
            "min_relevance": self.min_relevance,
            "include_global": wanted.include_global,
            "include_global_user": wanted.include_global,
            # An archived memory that was remembered, pinned or edited is still recalled.
            "include_archived": True,
        }
        server_search = Search(self.home, options)
        kept: list[Json] = []
        stale: Counter[str] = Counter()
        others, archived, count = 0, 0, self.limit
        while True:
            for hit in await server_search.more(count):
                if is_among_all and hit["user_id"] is not None and not wanted.all_users:
                    others += 1
                elif (raw := await wanted.admit(hit, lineage)) is None:
                    continue
                elif await lineage.is_recallable(raw):
                    kept.append(raw)
                elif not await lineage.is_stale(raw):
                    archived += 1
                else:
                    source_id = raw["source_memory_id"]
                    stale[source_id] += 1
                    if stale[source_id] == _STALE_PIECES_BEFORE_LISTING:
                        rows, source = list_active(lineage.api_for(raw)), await lineage.source(raw)
                        family = await pieces_of(rows, source_id, source)
                        server_search.seen.update(piece["id"] for piece in family)
            none_refused = len(kept) == len(server_search.seen)
            if len(kept) >= self.limit or none_refused or server_search.exhausted:
                return kept
            if others >= MAX_HITS:
                self._is_crowded = True
                return kept
            if archived >= MAX_HITS and server_search.options["include_archived"]:
                # So many hits are archived that skipping them all would take too long.
                server_search = Search(
                    self.home, options | {"include_archived": False}, server_search.seen
                )
            count = min(count * 3, MAX_HITS)

    async def _filtered_by_words(self, found: set[str], sees_user: bool) -> list[Json]:
        """Return the word matches that a filtered search has lost.

        The server takes the best keyword matches of the whole workspace before it filters them, so
        other users' memories can push out the caller's.
        """
        wanted, words = self.wanted, keywords_of(self.query)
        if not (words and (sees_user or wanted.owners[0] or wanted.tags or wanted.types)):
            return []
        owner, floorless = wanted.owners[0], attrs.evolve(self, min_relevance=0)
        nearest = await floorless._ranked(owner, owner is None and not sees_user)
        return match_words(words, [raw for raw in nearest if raw["id"] not in found])

    async def _shared_by_words(self) -> list[Json]:
        rows = [raw for home in self.wanted.workspaces async for raw in list_active(home)]
        shared = await self._recallable(raw for raw in rows if raw["user_id"] is None)
        return match_words(self.query, shared)

    async def _overwritten_by_words(self) -> list[Json]:
        """Match the newest memories that the server has indexed under another writer's text."""
        stored = {raw["id"]: raw for raw in (await list_active(self.home).page()).items}
        rows = await self._recallable(raw for raw in stored.values() if raw.get("revision", 1) > 1)
        overwritten = [raw for raw in rows if raw["content"] != stored[raw["id"]]["content"]]
        return match_words(self.query, overwritten)

    async def _recallable(self, rows: Iterable[Json]) -> list[Json]:
        admitted = [await self.wanted.admit(raw, self.lineage) for raw in rows]
        return [raw for raw in admitted if raw and await self.lineage.is_recallable(raw)]


def _without_chance_hits(query: str, rows: list[Json], counts_words: bool) -> list[Json]:
    """Keep the hits that have a word of the query, and those that a model finds near in meaning."""
    kept = {raw["id"] for raw in match_words(query, rows)}
    # The keyword search knows English stems, but it takes "España" for "Espa" and "a".
    if query.isascii():
        kept |= {raw["id"] for raw in rows if "keyword" in signals(raw)}
    if not counts_words:
        kept |= {raw["id"] for raw in rows if "vector" in signals(raw)}
    return [raw for raw in rows if raw["id"] in kept]
