"""The thread list that a UI reads without I/O."""

import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping

from .._core.cache import LruCache, shared_state
from .._core.paging import DEFAULT_MAX_ITEMS
from .records import Thread

_ROOM_TO_GROW = 1000
_IDLE_SNAPSHOTS = 256
_MAX_USERS_THREADS = DEFAULT_MAX_ITEMS


class Snapshot:
    """The threads of one user in one workspace, sub-threads and archived ones among them."""

    def __init__(self) -> None:
        self.filled = False
        self._threads: dict[str, Thread] = {}
        self._capacity = _ROOM_TO_GROW
        self._visible: tuple[Thread, ...] | None = None
        self._journals: dict[object, dict[str, Thread | None]] = {}
        self._users_threads: OrderedDict[str, None] = OrderedDict()

    def visible(self) -> tuple[Thread, ...]:
        with shared_state:
            if self._visible is None:
                shown = [
                    t for t in self._threads.values() if not t.archived and t.parent_id is None
                ]
                self._visible = tuple(sorted(shown, key=lambda t: t.updated_at, reverse=True))
            return self._visible

    def get(self, thread_id: str) -> Thread | None:
        return self._threads.get(thread_id)

    def put(self, thread_id: str, thread: Thread | None) -> None:
        """Record a thread's new state, or None for one that is gone."""
        with shared_state:
            self._threads.pop(thread_id, None)
            if thread is not None:
                self._threads[thread_id] = thread
                if len(self._threads) > self._capacity:
                    del self._threads[next(iter(self._threads))]
            self._visible = None
            for journal in self._journals.values():
                journal[thread_id] = thread

    def note_users_threads(self, threads: Iterable[Thread]) -> None:
        """Remember the latest ids that a listing of all users' threads has shown with an owner."""
        with shared_state:
            for thread in threads:
                if thread.user_id:
                    self._users_threads[thread.id] = None
                    self._users_threads.move_to_end(thread.id)
            while len(self._users_threads) > _MAX_USERS_THREADS:
                self._users_threads.popitem(last=False)

    def was_listed_as_a_users(self, thread_id: str) -> bool:
        return thread_id in self._users_threads

    def empty(self) -> None:
        with shared_state:
            self._threads, self._visible = {}, None
            self._users_threads.clear()

    async def fill(self, fetch: Callable[[], Awaitable[list[Thread]]]) -> None:
        with self.journal() as changes:
            self.replace(await fetch(), changes)

    @contextlib.contextmanager
    def journal(self) -> Iterator[Mapping[str, Thread | None]]:
        """Collect the changes that are made while a list is on its way, for `replace` to keep."""
        key = object()
        with shared_state:
            journal = self._journals[key] = {}
        try:
            yield journal
        finally:
            with shared_state:
                del self._journals[key]

    def replace(self, threads: Iterable[Thread], changes: Mapping[str, Thread | None]) -> None:
        oldest_first = sorted(threads, key=lambda thread: thread.updated_at)
        with shared_state:
            self._threads = {thread.id: thread for thread in oldest_first}
            self._capacity = len(oldest_first) + _ROOM_TO_GROW
            self.filled, self._visible = True, None
            for thread_id, thread in list(changes.items()):
                self.put(thread_id, thread)


class Snapshots:
    """Keeps the snapshots that a Store still holds, and those used last."""

    def __init__(self) -> None:
        self._recent: LruCache[Snapshot] = LruCache(_IDLE_SNAPSHOTS)

    def get(self, key: tuple[str, Hashable]) -> Snapshot:
        snapshot = self._recent.get(key, Snapshot)
        self._recent.keep(key, snapshot)
        return snapshot

    def empty(self, workspace: str) -> None:
        for key, snapshot in self._recent.items():
            if isinstance(key, tuple) and key[0] == workspace:
                snapshot.empty()
