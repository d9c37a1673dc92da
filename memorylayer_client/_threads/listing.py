"""Lists of threads, complete and by last update, in whichever order the server keeps them.

The SQLite edition lists by last update and the PostgreSQL edition by creation. Neither says so, but
the pages show it. Only a list that is known to be by last update can be given out as it comes. Any
other is read whole and sorted here.
"""

import enum
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from .._core.api import Api
from .._core.create_mark import CREATE_MARK
from .._core.identity import has_user
from .._core.offsets import offset_pager
from .._core.paging import DEFAULT_MAX_ITEMS, Page, Pager, Tokens, check_bound
from .._core.replies import ignore
from .._core.retry import is_transient
from .._errors import APIError, PageLimitError
from .records import Thread, check_thread_id, thread_from

MAX_PAGE = 200
# Fewer threads than this can be in some order by chance.
SAMPLE = 20

_ROUTE = "/v1/threads"
_MAX_CHANGES_OF_ORDER = 3


class Order(enum.Enum):
    BY_UPDATE = enum.auto()
    BY_CREATION = enum.auto()
    OTHER = enum.auto()

    def time(self, thread: Thread) -> datetime:
        """The time that the list is sorted by. In an unknown order, all threads are one tie."""
        if self is Order.OTHER:
            return datetime.fromtimestamp(0, UTC)
        return thread.updated_at if self is Order.BY_UPDATE else thread.created_at

    def fits(self, threads: list[Thread]) -> bool:
        return all(a >= b for a, b in itertools.pairwise(map(self.time, threads)))


class Entry(NamedTuple):
    """A listed thread, with what its record holds besides."""

    thread: Thread
    create_mark: object


class _WrongOrder(Exception):
    """A page has shown that the list is not in the order that a scan took it to be in."""


def _entry(api: Api, raw: dict[str, Any]) -> Entry:
    return Entry(thread_from(api, raw), raw["metadata"].get(CREATE_MARK))


def thread_key(thread: Thread) -> tuple[str | None, str]:
    return thread.user_id, thread.id  # A caller with no user lists every user's threads.


def by_last_update(threads: Iterable[Thread]) -> list[Thread]:
    return sorted(threads, key=lambda thread: thread.updated_at, reverse=True)


class ThreadList:
    """One list as the server has it, and what its pages have shown of its order."""

    def __init__(
        self, api: Api, parent_id: str | None = None, *, include_archived: bool = False
    ) -> None:
        self._api = api
        self._filters = {
            "parent_thread": None if parent_id is None else check_thread_id(parent_id),
            "include_hidden": include_archived,
        }
        self.label = f"threads of workspace {api.workspace}"
        self.order: Order | None = None  # None while the pages fit both editions.

    async def slice(self, offset: int, limit: int) -> list[Thread]:
        """Return a stretch of the list by position."""
        return [entry.thread for entry in await self.entries(offset, limit)]

    def unexpired(self, entries: list[Entry]) -> list[Thread]:
        # The edition that lists by last update leaves them out itself, and by the better clock.
        now = None if self.order is Order.BY_UPDATE else datetime.now(UTC)
        threads = (entry.thread for entry in entries)
        return [one for one in threads if not (now and one.expires_at and one.expires_at <= now)]

    async def own(self, threads: Sequence[Thread]) -> list[Thread]:
        """Return the caller's. The server shows a caller with no user everyone's."""
        ownerless = [thread for thread in threads if thread.user_id is None]
        is_everyones = len(ownerless) < len(threads) and not await has_user(self._api)
        return ownerless if is_everyones else list(threads)

    async def scan(
        self,
        enough: Callable[[list[Entry]], bool] = lambda _entries: False,
        *,
        page_size: int = MAX_PAGE,
        max_items: int | None = DEFAULT_MAX_ITEMS,
    ) -> tuple[list[Entry], bool]:
        """Return the list from its top until there is `enough`, and whether that is all of it."""
        for _ in range(_MAX_CHANGES_OF_ORDER + 1):
            pager, token = self._pager(self.order or Order.BY_CREATION, page_size), None
            found: dict[object, Entry] = {}
            try:
                while True:
                    page = await pager.page(token)
                    found.update((thread_key(entry.thread), entry) for entry in page.items)
                    check_bound(self.label, len(found), max_items)
                    token, entries = page.next_token, list(found.values())
                    if token is None or enough(entries):
                        return entries, token is None
            except _WrongOrder:
                continue
        raise PageLimitError(f"{self.label}: the server keeps changing their order")

    async def guess_order(self) -> None:
        """Settle on an order where the pages fit both. A later page can still overrule it.

        They do so for as long as no thread was updated after a newer one. PostgreSQL fails on a NUL
        in any text, and SQLite does not, so this read tells the editions apart.
        """
        request = self._api.request("GET", _ROUTE, query={"parent_thread": "\0", "limit": 1})
        try:
            await self._api.without_retries(request, ignore)
        except APIError as error:
            if error.status != 500 and is_transient(error):
                raise
            self.order = Order.BY_CREATION
        else:
            self.order = Order.BY_UPDATE

    def _pager(self, order: Order, page_size: int) -> Pager[Entry]:
        async def fetch(offset: int, limit: int) -> list[Entry]:
            entries = await self.entries(offset, limit)
            is_whole_list = offset == 0 and len(entries) < limit
            if self.order not in (None, order) and not is_whole_list:
                raise _WrongOrder
            return entries

        return offset_pager(
            fetch,
            key=lambda entry: thread_key(entry.thread),
            time=lambda entry: order.time(entry.thread),
            tokens=Tokens(self._api),
            label=self.label,
            page_size=page_size,
            server_limit=MAX_PAGE,
            max_items=None,
        )

    async def entries(self, offset: int, limit: int) -> list[Entry]:
        query = {**self._filters, "offset": offset, "limit": limit}
        entries = await self._api.call(
            self._api.request("GET", _ROUTE, query=query),
            lambda reply: [_entry(self._api, raw) for raw in reply["threads"]],
        )
        self._note_order([entry.thread for entry in entries])
        return entries

    def _note_order(self, page: list[Thread]) -> None:
        fitting = [order for order in (Order.BY_UPDATE, Order.BY_CREATION) if order.fits(page)]
        if self.order in fitting:
            return
        if self.order is not None and len(page) < SAMPLE:
            self.order = Order.OTHER
        elif len(fitting) == 2:
            self.order = None
        else:
            self.order = fitting[0] if fitting else Order.OTHER


class _ByLastUpdate:
    """The list by last update, for one walk or one page."""

    def __init__(self, source: ThreadList, max_items: int | None) -> None:
        self._source = source
        self._max_items = max_items and max(max_items, DEFAULT_MAX_ITEMS)
        self._sorted: list[Thread] | None = None

    def _comes_sorted(self, _entries: object = None) -> bool:
        return self._source.order is Order.BY_UPDATE

    async def slice(self, offset: int, limit: int) -> list[Thread]:
        if self._sorted is None and (page := await self._as_it_comes(offset, limit)) is not None:
            return page
        return (self._sorted or [])[offset : offset + limit]

    async def _as_it_comes(self, offset: int, limit: int) -> list[Thread] | None:
        """Return the server's own slice if that is by last update, or else sort the whole list."""
        source, was_known = self._source, self._comes_sorted()
        asked = limit if was_known else max(limit, SAMPLE)
        page = entries = await source.entries(offset, asked)
        is_whole = offset == 0 and len(page) < asked
        if not is_whole and not (self._comes_sorted() and (was_known or len(page) >= SAMPLE)):
            source.order = None  # The top of the list is the better witness.
            entries, is_whole = await source.scan(self._comes_sorted, max_items=self._max_items)
        if not is_whole:
            return [entry.thread for entry in page[:limit]]
        self._sorted = by_last_update(source.unexpired(entries))
        return None


class _FreshEachTime(Pager[Thread]):
    """Each walk, and each page that is asked for by itself, reads the list as it is then."""

    def __init__(self, make: Callable[[], Pager[Thread]]) -> None:
        make()  # Bad arguments are refused now, and not at the first read.
        self._make = make

    async def page(self, token: str | None = None) -> Page[Thread]:
        return await self._make().page(token)

    def __aiter__(self) -> AsyncIterator[Thread]:
        return aiter(self._make())


def list_threads(
    api: Api,
    *,
    parent_id: str | None = None,
    include_archived: bool = False,
    page_size: int = MAX_PAGE,
    max_items: int | None = None,
    all_users: bool = False,
    on_page: Callable[[list[Thread]], None] | None = None,
) -> Pager[Thread]:
    """Return a pager of threads by last update."""

    def make() -> Pager[Thread]:
        source = ThreadList(api, parent_id, include_archived=include_archived)
        everyones = offset_pager(
            _ByLastUpdate(source, max_items).slice,
            key=thread_key,
            time=Order.BY_UPDATE.time,
            tokens=Tokens(api, "threads", parent_id),
            label=source.label,
            page_size=page_size,
            server_limit=MAX_PAGE,
            max_items=None,
        )

        async def fetch(token: str | None) -> Page[Thread]:
            if all_users and await has_user(api):
                raise ValueError(
                    "all_users=True needs a caller with no user: the server shows a user only "
                    "their own threads"
                )
            while True:
                page = await everyones.page(token)
                threads = list(page.items) if all_users else await source.own(page.items)
                token = page.next_token
                if threads or not page.items or token is None:
                    if on_page:
                        on_page(threads)
                    return Page(tuple(threads), token)

        return Pager(fetch, key=thread_key, label=source.label, max_items=max_items)

    return _FreshEachTime(make)


async def family_of(api: Api, thread_id: str) -> list[str]:
    """Return the ids of a thread and of all the threads below it."""
    family = [check_thread_id(thread_id)]
    for member in family:
        source = ThreadList(api, member, include_archived=True)
        children = await source.own([entry.thread for entry in (await source.scan())[0]])
        family += {child.id for child in children}.difference(family)
    return family
