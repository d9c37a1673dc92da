"""The server's memory routes, for both the recaller and the refinement editor."""

import contextlib
import re
import uuid
from collections.abc import Iterable

import attrs

from .._core.api import Api
from .._core.offsets import json_pager
from .._core.paging import Pager
from .._core.quirks import is_failed_recall
from .._core.retry import retrying
from .._core.revisions import Json
from .._core.torn_writes import RepairingCollection
from .._core.workspaces import workspace_exists
from .._errors import NotFoundError, ServerError
from .._transport.protocol import Request

ROUTE = "/v1/memories"
LINKS = ROUTE + "/{id}/associations"
# The memories in the first are for every workspace. Those in the second follow one user around.
GLOBAL_WORKSPACE, GLOBAL_USER_WORKSPACE = "_global", "_global_user"
MAX_LISTED = 200
MAX_HITS = 100
UNRANKED = dict.fromkeys(("boosted_score", "relevance_score"))
# How many candidates the server considers for each hit that is asked for, by default.
_OVERFETCH = 3
# What the server's keyword search takes for a word.
_TERM = re.compile(r"[0-9A-Za-z]+")
_VERBATIM_LENGTH = 500


def memories(api: Api) -> RepairingCollection:
    return RepairingCollection(api, ROUTE, "memory")


async def require_keyed_writes(api: Api) -> None:
    """Raise `UnknownRouteError` on a server before 0.2, which would take a keyed write as plain."""
    with contextlib.suppress(NotFoundError):
        await memories(api).revisions("none").page()


def list_active(api: Api, *, tag: str | None = None, page_size: int = MAX_LISTED) -> Pager[Json]:
    """Return a pager, newest first. The server lists every user's, and matches tags loosely."""
    return json_pager(api, ROUTE, "memories", {"tag": tag}, page_size, MAX_LISTED)


async def links_of(api: Api, memory_id: str) -> list[Json]:
    """Return the associations from and to a memory."""
    request = api.request("GET", LINKS, memory_id)
    return await api.call(request, lambda reply: [*map(dict, reply["associations"])])


def _without_repeats(query: str) -> str:
    """Return a query with its start as it is, and after that only the words that are new.

    The server pairs each use of a word in the query with each in a memory, and answers nobody
    meanwhile. For two long texts that takes minutes.
    """
    seen: set[str] = set()

    def once(term: re.Match[str]) -> str:
        word = term[0].lower()
        is_repeat = word in seen and term.start() >= _VERBATIM_LENGTH
        seen.add(word)
        return "" if is_repeat else term[0]

    return _TERM.sub(once, query)


@attrs.define
class Search:
    """One query, which can be asked repeatedly for the memories that it has not given yet.

    The server takes a window of candidates at an offset, drops the excluded ones, keeps the best,
    and shows only one of the pieces of any memory. So a short reply does not mean that there are no
    more.
    """

    api: Api
    options: Json
    seen: set[str] = attrs.Factory(set)
    exhausted: bool = False
    _offset: int = 0

    async def more(self, limit: int = MAX_HITS) -> list[Json]:
        body = {
            # Before 0.2 the server reads the workspace from here alone.
            "workspace_id": self.api.workspace,
            "include_global": False,
            "include_global_user": False,
            # Related memories would be added without regard to the filters.
            "include_associations": False,
            "include_relations": False,
            "traverse_depth": 0,
            # Without these, a year in the query becomes a filter on the memories' own dates.
            "event_after": "0001-01-01T00:00:00Z",
            "event_before": "9999-01-01T00:00:00Z",
            # The server caches by request, and neither a change nor a delete clears that cache.
            "exclude_ids": [f"uncached-{uuid.uuid4().hex}", *self.seen],
            "limit": limit,
            "offset": self._offset,
            **self.options,
            "query": _without_repeats(self.options["query"]),
        }
        request = self.api.request("POST", f"{ROUTE}/recall", body=body)
        found, candidates = await retrying(
            self.api.retry, f"POST {request.path}", lambda: self._ask(request)
        )
        self.seen.update(raw["id"] for raw in found)
        if not found or candidates <= len(found):
            # The whole window has been seen. If it cannot have been full, it was the last.
            self._offset += limit * _OVERFETCH
            self.exhausted = len(self.seen) < self._offset
        hits = [hit for raw in found if (hit := await self._current(raw))]
        # The PostgreSQL edition gives archived memories whatever is asked.
        wants_archived = self.options.get("include_archived")
        return [raw for raw in hits if wants_archived or raw["status"] == "active"]

    async def _current(self, raw: Json) -> Json | None:
        """Return a hit, or the live memory if the hit is a copy from the cold tier, or else None.

        That tier of the PostgreSQL edition ignores users, filters and deletes. Its copies can be
        recognised because they name no user and have no match signals.
        """
        if raw["user_id"] is not None or signals(raw):
            return raw
        head = await memories(attrs.evolve(self.api, workspace=raw["workspace_id"])).find(raw["id"])
        if head is None or head["deleted_at"] or head["content"] != raw["content"]:
            return None
        return head | {score: raw.get(score) for score in UNRANKED}

    async def _ask(self, request: Request) -> tuple[list[Json], int]:
        """Return the new hits, and the number of candidates that the server had."""

        def parse(reply: Json) -> tuple[list[Json], int]:
            found = [raw for raw in reply["memories"] if raw["id"] not in self.seen]
            return found, int(reply["total_count"])

        try:
            return await self.api.without_retries(request, parse)
        except ServerError as error:
            # This route hides a missing workspace, and a lack of rights, behind a 500.
            if is_failed_recall(error) and not await workspace_exists(self.api):
                return [], 0
            raise


def searchable(tags: Iterable[str]) -> list[str]:
    """Return the tags that the server can filter by. It matches them against escaped JSON."""
    return [tag for tag in tags if tag.isascii() and tag.isprintable() and not {*'"\\'} & {*tag}]


def signals(raw: Json) -> set[str]:
    """Return how the server found a hit, such as by "vector" or by "keyword"."""
    # A server before 0.2 has no such field, and matches by vector alone.
    return set(raw.get("match_signals", ["vector"]) or ())


def stored_user(user_id: str | None) -> str | None:
    """Return the owner that the server gives a caller's memories: None for an agent or service."""
    return None if user_id and user_id.startswith(("ag::", "sv::")) else user_id
