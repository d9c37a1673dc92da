"""Finding the best memories for a query, when some of the server's hits do not count."""

from collections import Counter
from collections.abc import Iterable

import attrs

from .._core.api import Api
from .._core.identity import has_user
from .._core.revisions import Json
from .hits import MemoryHit, to_hit
from .lineage import Lineage
from .listing import list_all, pieces_of
from .requests import MAX_HITS, Search, list_active, memories, searchable, signals
from .selection import Selection
from .words import beyond_ascii, by_words, telling_words

# A reply shows one piece of a family. After this many stale ones, listing the rest is cheaper.
_STALE_PIECES_BEFORE_LISTING = 3


async def search(
    wanted: Selection,
    query: str,
    limit: int,
    min_relevance: float | None = None,
    *,
    exists: bool = True,
    strict: bool = False,
) -> list[MemoryHit]:
    """Return up to `limit` hits, best first. Without `exists`, only global ones can be found.

    `strict` leaves out those that match by chance.
    """
    # On SQLite a search would create the workspace that it names.
    if not exists and not wanted.include_global:
        return []
    home = wanted.api if exists else attrs.evolve(wanted.api, workspace="_global")
    lineage = Lineage(wanted.api)
    rows = await _Finder(wanted, home, query, limit, min_relevance, lineage).find()
    if strict:
        rows = await _without_chance_hits(home, query, rows)
    found = [to_hit(raw, archived=await lineage.is_archived(raw)) for raw in rows]
    # A keyword match gets past the server's floor.
    hits = [hit for hit in found if (hit.relevance or 0) >= (min_relevance or 0)]
    best: dict[str, MemoryHit] = {}
    for hit in sorted(hits, key=lambda hit: -(hit.score or 0)):
        best.setdefault(hit.source_id or hit.id, hit)
    return list(best.values())[:limit]


@attrs.define
class _Finder:
    """One recall: the server's search, and then a match by words for what that cannot find."""

    wanted: Selection
    home: Api
    query: str
    limit: int
    min_relevance: float | None
    lineage: Lineage
    _is_crowded: bool = False  # Other users' memories outrank the shared ones.

    async def find(self) -> list[Json]:
        wanted = self.wanted
        # The server searches one user's memories or everyone's, and a user's own for a user.
        is_confined = await has_user(self.home)
        found: list[Json] = []
        for owner in wanted.owners[:1] if is_confined else wanted.owners:
            found += await self._ranked(owner, owner is None and not is_confined)
        if len(found) < self.limit and self.min_relevance != 0:
            found += await self._crowded_out({raw["id"] for raw in found}, is_confined)
        if self._is_crowded or (is_confined and None in wanted.owners):
            found += await self._shared_by_words()
        if (unread := beyond_ascii(self.query)) and await _embeds_only_ascii(self.home):
            for home in wanted.homes:
                rows = await list_all(home, wanted.owners).collect()
                found += by_words(unread, await self._counting(rows))
        return found or await self._overwritten_by_words()

    async def _ranked(self, owner: str | None, is_among_all: bool) -> list[Json]:
        """Return the server's hits that count, asking for more in place of those that do not."""
        wanted, lineage = self.wanted, self.lineage
        options = {
            "query": self.query,
            "tags": searchable(wanted.tags),
            "types": wanted.types,
            "user_id": owner,
            "min_relevance": self.min_relevance,
            "include_global": wanted.include_global,
            "include_global_user": wanted.include_global,
            # An archived memory that was remembered, pinned or edited still counts.
            "include_archived": True,
        }
        asking = Search(self.home, options)
        kept: list[Json] = []
        stale: Counter[str] = Counter()
        others, archived, count = 0, 0, self.limit
        while True:
            for hit in await asking.more(count):
                if is_among_all and hit["user_id"] is not None and not wanted.all_users:
                    others += 1
                elif (raw := await wanted.admit(hit, lineage)) is None:
                    continue
                elif await lineage.counts(raw):
                    kept.append(raw)
                elif not await lineage.is_stale(raw):
                    archived += 1
                else:
                    source_id = raw["source_memory_id"]
                    stale[source_id] += 1
                    if stale[source_id] == _STALE_PIECES_BEFORE_LISTING:
                        rows, source = list_active(lineage.home(raw)), await lineage.source(raw)
                        family = await pieces_of(rows, source_id, source)
                        asking.seen.update(piece["id"] for piece in family)
            none_refused = len(kept) == len(asking.seen)
            if len(kept) >= self.limit or none_refused or asking.exhausted:
                return kept
            if others >= MAX_HITS:
                self._is_crowded = True
                return kept
            if archived >= MAX_HITS and asking.options["include_archived"]:
                # So much has decayed that wading through it would take the place of the search.
                asking = Search(self.home, options | {"include_archived": False}, asking.seen)
            count = min(count * 3, MAX_HITS)

    async def _crowded_out(self, found: set[str], is_confined: bool) -> list[Json]:
        """Match the nearest memories by their words, if the search has a filter.

        The server takes the best keyword matches of the whole workspace before it filters them.
        """
        wanted, words = self.wanted, telling_words(self.query)
        if not (words and (is_confined or wanted.owners[0] or wanted.tags or wanted.types)):
            return []
        owner, floorless = wanted.owners[0], attrs.evolve(self, min_relevance=0)
        nearest = await floorless._ranked(owner, owner is None and not is_confined)
        return by_words(words, [raw for raw in nearest if raw["id"] not in found])

    async def _shared_by_words(self) -> list[Json]:
        rows = [raw for home in self.wanted.homes async for raw in list_active(home)]
        shared = await self._counting(raw for raw in rows if raw["user_id"] is None)
        return by_words(self.query, shared)

    async def _overwritten_by_words(self) -> list[Json]:
        """Match the newest memories that the server has indexed under another writer's text."""
        stored = {raw["id"]: raw for raw in (await list_active(self.home).page()).items}
        rows = await self._counting(raw for raw in stored.values() if raw.get("revision", 1) > 1)
        overwritten = [raw for raw in rows if raw["content"] != stored[raw["id"]]["content"]]
        return by_words(self.query, overwritten)

    async def _counting(self, rows: Iterable[Json]) -> list[Json]:
        admitted = [await self.wanted.admit(raw, self.lineage) for raw in rows]
        return [raw for raw in admitted if raw and await self.lineage.counts(raw)]


async def _without_chance_hits(api: Api, query: str, rows: list[Json]) -> list[Json]:
    """Keep the hits that have a word of the query, and those that a model finds near in meaning."""
    kept = {raw["id"] for raw in by_words(query, rows)}
    # The keyword search knows English stems, but it takes "España" for "Espa" and "a".
    if query.isascii():
        kept |= {raw["id"] for raw in rows if "keyword" in signals(raw)}
    near = [raw["id"] for raw in rows if raw["id"] not in kept and "vector" in signals(raw)]
    vector = await _vector_of(api, near[0]) if near else []
    # The default embedder gives some unrelated words the same place in its vectors.
    if not (vector and _counts_words(vector)):
        kept.update(near)
    return [raw for raw in rows if raw["id"] in kept]


async def _embeds_only_ascii(api: Api) -> bool:
    """Whether the server may have its default embedder, which counts the ASCII words of a text."""
    listed = (await list_active(api, page_size=1).page()).items
    return _counts_words(await _vector_of(api, listed[0]["id"]) if listed else [])


async def _vector_of(api: Api, memory_id: str) -> list[float]:
    return (await memories(api).find(memory_id) or {}).get("embedding") or []


def _counts_words(vector: list[float]) -> bool:
    """A model's vectors have negative numbers too."""
    return all(number >= 0 for number in vector)
