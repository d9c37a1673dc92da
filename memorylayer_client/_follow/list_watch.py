"""One poll of a thread list, which says which of many followed threads were written to."""

import weakref
from datetime import UTC, datetime, timedelta

import anyio

from .._core.api import Api
from .._core.retry import is_transient
from .._errors import MemoryLayerError
from .._threads.records import Thread, thread_slice
from .polling import Poller

_EPOCH = datetime.fromtimestamp(0, UTC)
_LIST_PAGE, _LONGEST_LIST_PAGE = 8, 200
# A thread gets the time at which its append began, so it can enter the list below the top.
_LONGEST_APPEND = 2.0


class ListWatch(Poller):
    """Reads the top of a thread list, and makes the feeds of the threads that have changed due."""

    def __init__(self, api: Api, parent_id: str | None) -> None:
        super().__init__(api, f"the threads of workspace {api.workspace!r}")
        self.feeds: weakref.WeakValueDictionary[str, Poller] = weakref.WeakValueDictionary()
        self._parent_id = parent_id
        self._seen: list[Thread] | None = None
        self._size = _LONGEST_LIST_PAGE
        # The newest update, and when it was first seen. No unseen one can be before the horizon.
        self._top, self._top_seen_at, self._horizon = _EPOCH, 0.0, _EPOCH

    @property
    def is_trusted(self) -> bool:
        return self._seen is not None

    async def _poll(self) -> bool:
        started = anyio.current_time()
        try:
            threads, changed = await self._read()
        except MemoryLayerError as error:
            if is_transient(error):
                raise
            self._seen = None  # Each feed now polls for itself, and so meets any refusal.
            return False
        feeds = [feed for name in changed if (feed := self.feeds.get(name))]
        for feed in feeds:
            feed.ask()
        if threads and threads[0].updated_at != self._top:
            self._top, self._top_seen_at = threads[0].updated_at, anyio.current_time()
        doubt = max(_LONGEST_APPEND - max(started - self._top_seen_at, 0), 0)
        self._seen, self._horizon = threads, self._top - timedelta(seconds=doubt)
        recent = sum(thread.updated_at > self._horizon for thread in threads)
        self._size = min(recent + _LIST_PAGE, _LONGEST_LIST_PAGE)
        return bool(feeds)

    async def _read(self) -> tuple[list[Thread], list[str]]:
        """Return the top of the list, and the threads that may have changed since the last poll."""
        for size in dict.fromkeys([self._size, _LONGEST_LIST_PAGE]):
            threads = await thread_slice(self._api, 0, size, parent_id=self._parent_id)
            if self._seen is None:
                break
            if len(threads) < size or threads[-1].updated_at <= self._horizon:
                oldest = min([self._horizon, *(thread.updated_at for thread in self._seen)])
                new = set(map(_state, threads)).difference(map(_state, self._seen))
                return threads, [name for name, time, _ in new if time >= oldest]
        return threads, list(self.feeds)


def _state(thread: Thread) -> tuple[str, datetime, int]:
    return thread.id, thread.updated_at, thread.message_count
