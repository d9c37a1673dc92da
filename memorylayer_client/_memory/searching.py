"""Finding the best memories for a query, when some of the server's hits do not count."""

import re
from collections import Counter

from .._core.identity import has_user
from .._core.revisions import Json
from .hits import MemoryHit, to_hit
from .lineage import Lineage
from .listing import pieces_of
from .requests import MAX_HITS, Search, list_active, searchable
from .selection import Selection

# A reply shows one piece of a family. After this many stale ones, listing the rest is cheaper.
_STALE_PIECES_BEFORE_LISTING = 3
# The server's score for a memory is about this many times its relevance.
_SCORE_PER_RELEVANCE = 1.5
# Chinese and Japanese characters one by one, and any other word whole.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_STEM_LENGTH = 5


async def search(
    wanted: Selection, query: str, limit: int, min_relevance: float | None
) -> list[MemoryHit]:
    """Return up to `limit` hits, best first."""
    options = {
        "query": query,
        "tags": searchable(wanted.tags),
        "types": wanted.types,
        "user_id": wanted.user_id,
        "min_relevance": min_relevance,
        "include_global": wanted.include_global,
        "include_global_user": wanted.include_global,
        # An archived memory that is pinned or was edited still counts.
        "include_archived": True,
    }
    found = await _ranked(wanted, options, limit)
    if wanted.include_shared:
        found += await _shared(wanted, options, limit)
    # A keyword match gets past the server's floor.
    hits = [hit for hit in map(to_hit, found) if (hit.relevance or 0) >= (min_relevance or 0)]
    best: dict[str, MemoryHit] = {}
    for hit in sorted(hits, key=lambda hit: -(hit.score or 0)):
        best.setdefault(hit.source_id or hit.id, hit)
    return list(best.values())[:limit]


async def _ranked(wanted: Selection, options: Json, limit: int) -> list[Json]:
    """Return the server's hits that count, asking for more in place of those that do not."""
    asking, lineage = Search(wanted.api, options), Lineage(wanted.api)
    kept: list[Json] = []
    stale: Counter[str] = Counter()
    archived, count = 0, limit
    while True:
        for raw in await asking.more(count):
            if not await wanted.admits(raw):
                continue
            if await lineage.is_archived(raw):
                archived += 1
            elif not await lineage.is_stale(raw):
                kept.append(raw)
            else:
                source_id = raw["source_memory_id"]
                stale[source_id] += 1
                if stale[source_id] == _STALE_PIECES_BEFORE_LISTING:
                    rows, source = list_active(lineage.home(raw)), await lineage.source(raw)
                    family = await pieces_of(rows, source_id, source)
                    asking.seen.update(piece["id"] for piece in family)
        none_refused = len(kept) == len(asking.seen)
        if len(kept) >= limit or none_refused or asking.exhausted:
            return kept
        if archived >= MAX_HITS and asking.options["include_archived"]:
            # So much has decayed that wading through it would take the place of the search.
            asking = Search(wanted.api, options | {"include_archived": False}, asking.seen)
        count = min(count * 3, MAX_HITS)


async def _shared(wanted: Selection, options: Json, limit: int) -> list[Json]:
    """Return the hits that have no user. The server can search one user's, or else everyone's."""
    lineage = Lineage(wanted.api)

    async def counts(raw: Json) -> bool:
        return raw["user_id"] is None and await wanted.admits(raw) and await lineage.counts(raw)

    kept: list[Json] = []
    if not await has_user(wanted.api):
        if wanted.user_id is None:
            return []
        asking = Search(wanted.api, options | {"user_id": None})
        count = limit
        while len(asking.seen) < MAX_HITS:
            kept += [raw for raw in await asking.more(count) if await counts(raw)]
            if len(kept) >= limit or asking.exhausted:
                return kept
            count = min(count * 3, MAX_HITS)
    # Users' memories crowd out the shared ones, or the server confines this caller to their own.
    listed = [raw for home in wanted.homes async for raw in list_active(home) if await counts(raw)]
    return kept + _by_words(options["query"], listed)


def _by_words(query: str, rows: list[Json]) -> list[Json]:
    """Return the rows that share a word with the query, scored on the server's scale.

    There any match of a word has a relevance near 0.5. Here rarer words add more to that.
    """
    asked = _stems(query)
    matches = [(raw, common) for raw in rows if (common := asked & _stems(raw["content"]))]
    frequency = Counter(stem for _, common in matches for stem in common)
    scored = []
    for raw, common in matches:
        relevance = 0.5 + 0.5 * sum(1 / frequency[stem] for stem in common) / len(asked)
        scores = {"relevance_score": relevance, "boosted_score": relevance * _SCORE_PER_RELEVANCE}
        scored.append(raw | scores)
    return scored


def _stems(text: str) -> set[str]:
    return {word[:_STEM_LENGTH] for word in _WORD.findall(text.casefold())}
