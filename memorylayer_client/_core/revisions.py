"""The protocol that the server's revisioned resources share.

A resource's present state is its head, and each earlier state is a revision. A write names the ETag
that it expects, and carries an idempotency key. If the server has seen the key, it replays its
first answer, so a write whose reply was lost can simply be sent again.
"""

import logging
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeVar

import attrs

from .._errors import ConflictError, NotFoundError, PageLimitError
from .._transport.protocol import Request
from .api import Api
from .ids import digest
from .paging import Page, Pager, check_bound, check_count
from .quirks import is_missing_workspace
from .retry import is_transient, retrying
from .rollbacks import RolledBackError, commit, until_kept

T = TypeVar("T")
Json = dict[str, Any]

MAX_PAGE = 500
RESOURCE_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,199}")

_MAX_PASSES = 20


def idempotency_key(operation_id: str) -> str:
    """Return the id itself where a header can carry it, and otherwise its digest."""
    if not isinstance(operation_id, str) or not operation_id.strip():
        raise ValueError("operation_id must be text and not blank")
    fits = re.fullmatch(r"[!-~]{1,200}", operation_id)
    return operation_id if fits else f"digest-{digest(operation_id)}"


@attrs.frozen
class Written:
    """A write's result. On a replay `resource` is what that write made, not the present state."""

    resource: Json
    replayed: bool


def _resource(raw: Json) -> Json:
    if type(raw["id"]) is not str or type(raw["etag"]) is not str:
        raise ValueError("the id or the ETag is not text")
    return raw


def _conditions(key: str, etag: str | None) -> dict[str, str]:
    condition = {"if-none-match": "*"} if etag is None else {"if-match": etag}
    return {"idempotency-key": key, **condition}


@attrs.frozen
class Collection:
    """One kind of resource. `ids` fill the route's placeholders; `item` names its members' own.

    Its writes are confirmed. Memories and skills need more for that: see `torn_writes.py`.
    """

    api: Api
    route: str
    envelope: str
    ids: tuple[str, ...] = ()
    item: str = "id"
    shows_deleted: bool = True

    def _item_route(self, suffix: str = "") -> str:
        return f"{self.route}/{{{self.item}}}{suffix}"

    async def get(self, item_id: str) -> Json:
        """Return the head, which may be a tombstone where the server shows those."""
        query = {"include_deleted": self.shows_deleted or None}
        request = self.api.request("GET", self._item_route(), *self.ids, item_id, query=query)
        return await self.api.call(request, lambda reply: _resource(reply[self.envelope]))

    async def find(self, item_id: str) -> Json | None:
        try:
            return await self.get(item_id)
        except NotFoundError:
            return None

    async def confirm(self, item_id: str, seen: Json) -> None:
        """Make sure that a state which needs no change is committed, or raise `ConflictError`."""
        await commit(self.api)
        head = await self.find(item_id)
        if head is None or (head["etag"] != seen["etag"] and head["revision"] <= seen["revision"]):
            raise ConflictError(None, "what was read has been rolled back", "GET", self.route)

    async def create(self, body: Mapping[str, Any], *, key: str) -> Written:
        # The answer is read after the commit, and is a 500 if there is nothing to read.
        return await self.send(self._creation(body, key))

    async def change(
        self,
        method: str,
        item_id: str,
        suffix: str = "",
        *,
        etag: str | None,
        key: str | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> Written:
        """Write to one member, if it has `etag`, or if it is absent when that is None.

        Without a `key`, one is derived from the request.
        """
        key = key or digest(method, (*self.ids, item_id), suffix, etag, body)
        request = self._alteration(method, item_id, suffix, etag, key, body)
        return await self._change(item_id, request)

    async def _change(self, item_id: str, request: Request) -> Written:
        async def attempt() -> Written:
            written = await self.send(request)
            # The answer is read after the commit, so it has the old ETag if the write was undone.
            if written.resource["etag"] == request.headers.get("if-match"):
                raise RolledBackError(request)
            return written

        return await until_kept(self.api, f"{request.method} {request.path}", attempt)

    def _creation(self, body: Mapping[str, Any], key: str) -> Request:
        headers = _conditions(key, None)
        return self.api.request("POST", self.route, *self.ids, body=body, headers=headers)

    def _alteration(
        self,
        method: str,
        item_id: str,
        suffix: str,
        etag: str | None,
        key: str,
        body: Mapping[str, Any] | None,
    ) -> Request:
        route, headers = self._item_route(suffix), _conditions(key, etag)
        return self.api.request(method, route, *self.ids, item_id, body=body, headers=headers)

    async def send(
        self, request: Request, when: Callable[[BaseException], bool] = is_transient
    ) -> Written:
        """Return an answer that the server gave after a commit."""

        def parse(reply: Json) -> Written:
            return Written(_resource(reply[self.envelope]), reply["replayed"] is True)

        written = await self.api.call(request, parse, when)
        if not written.replayed:
            return written
        # The server also replays a write that is still under way.
        await commit(self.api)
        return await self.api.call(request, parse, when)

    def revisions(self, item_id: str, *, page_size: int = 100) -> Pager[Json]:
        """Return a pager, newest first. Each state has its `action` and `operation_id` added."""

        def parse(raw: Json) -> Json:
            cause = {"action": raw["action"], "operation_id": raw["operation_id"]}
            return _resource(raw[self.envelope]) | cause

        route, ids = self._item_route("/revisions"), (*self.ids, item_id)
        return self._pager(route, ids, "revisions", parse, lambda raw: raw["etag"], {}, page_size)

    def listing(
        self,
        parse: Callable[[Json], T],
        key: Callable[[T], Hashable],
        query: Mapping[str, object],
        *,
        page_size: int = MAX_PAGE,
        max_items: int | None = None,
    ) -> Pager[T]:
        field = self.envelope + "s"
        return self._pager(self.route, self.ids, field, parse, key, query, page_size, max_items)

    def _pager(
        self,
        route: str,
        ids: tuple[str, ...],
        field: str,
        parse: Callable[[Json], T],
        key: Callable[[T], Hashable],
        query: Mapping[str, object],
        page_size: int,
        max_items: int | None = None,
    ) -> Pager[T]:
        check_count("page_size", page_size, MAX_PAGE)

        def parse_page(reply: Json) -> Page[T]:
            return Page(tuple(map(parse, reply[field])), reply["next_page_token"] or None)

        async def fetch(token: str | None) -> Page[T]:
            paged = {**query, "limit": page_size, "page_token": token}
            return await self.api.call(
                self.api.request("GET", route, *ids, query=paged), parse_page
            )

        label = f"{field} of workspace {self.api.workspace}"
        return Pager(fetch, key=key, label=label, max_items=max_items)

    async def heads(self, max_items: int | None, page_size: int = MAX_PAGE) -> list[Json]:
        """Return every live resource.

        The list is ordered by last change, so an edit moves an item behind a reader's back, to
        the top. A listing of several pages therefore goes back there until nothing is left.
        """
        heads: dict[str, Json] = {}
        label = f"{self.envelope}s of workspace {self.api.workspace}"
        for _ in range(_MAX_PASSES):
            known = {(raw["id"], raw["etag"]) for raw in heads.values()}
            changed = 0
            async for raw in self.listing(
                _resource, lambda raw: raw["id"], {}, page_size=page_size
            ):
                if (raw["id"], raw["etag"]) in known:
                    break
                heads[raw["id"]] = raw
                changed += 1
                check_bound(label, len(heads), max_items)
            if changed < page_size:
                return list(heads.values())
        raise PageLimitError(f"{label}: they change faster than they can be listed")


async def retry_on_conflict(api: Api, label: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat a read and a conditional write until no other writer gets in between.

    Every lost race is someone else's progress, so only the policy's total time limits it.
    """
    policy = attrs.evolve(api.retry, attempts=100_000, initial_delay=0.01, max_delay=0.3)
    return await retrying(policy, label, attempt, _lost_race, logging.DEBUG)


def _lost_race(error: BaseException) -> bool:
    if isinstance(error, NotFoundError):
        # The resource was deleted between the read and the write.
        return error.method != "GET" and not is_missing_workspace(error)
    return isinstance(error, ConflictError)
