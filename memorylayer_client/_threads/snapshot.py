"""The thread list that a UI reads without I/O."""

import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable

from .records import Thread

_ROOM_TO_GROW = 1000
_IDLE_SNAPSHOTS = 256


class Snapshot:
    """The threads of one user in one workspace, sub-threads and archived ones among them."""

    def __init__(self) -> None:
        self.filled = False
        self._threads: dict[str, Thread] = {}
        self._capacity = _ROOM_TO_GROW
        self._visible: tuple[Thread, ...] | None = None
        self._journals: dict[object, dict[str, Thread | None]] = {}

    def visible(self) -> tuple[Thread, ...]:
        if self._visible is None:
            shown = [t for t in self._threads.values() if not t.archived and t.parent_id is None]
            self._visible = tuple(sorted(shown, key=lambda t: t.updated_at, reverse=True))
        return self._visible

    def get(self, thread_id: str) -> Thread | None:
        return self._threads.get(thread_id)

    def put(self, thread_id: str, thread: Thread | None) -> None:
        """Record a thread's new state, or None for one that is gone."""
        self._threads.pop(thread_id, None)
        if thread is not None:
            self._threads[thread_id] = thread
            if len(self._threads) > self._capacity:
                del self._threads[next(iter(self._threads))]
        self._visible = None
        for journal in self._journals.values():
            journal[thread_id] = thread

    async def fill(self, fetch: Callable[[], Awaitable[list[Thread]]]) -> None:
        """Replace the contents, keeping the changes that are made while the list is on its way."""
        key = object()
        self._journals[key] = {}
        try:
            threads = sorted(await fetch(), key=lambda thread: thread.updated_at)
        finally:
            journal = self._journals.pop(key)
        self._threads = {thread.id: thread for thread in threads}
        self._capacity = len(threads) + _ROOM_TO_GROW
        self.filled, self._visible = True, None
        for thread_id, thread in journal.items():
            self.put(thread_id, thread)


class Snapshots:
    """Keeps the snapshots that a Store still holds, and those used last."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[Hashable, Snapshot] = OrderedDict()

    def get(self, key: Hashable) -> Snapshot:
        self._recent[key] = self._alive[key] = snapshot = self._alive.get(key) or Snapshot()
        self._recent.move_to_end(key)
        if len(self._recent) > _IDLE_SNAPSHOTS:
            self._recent.popitem(last=False)
        return snapshot
