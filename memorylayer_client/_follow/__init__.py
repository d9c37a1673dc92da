"""Following a thread, or the list of threads, by polling."""

from collections.abc import Callable

from .._core.api import Api
from .._threads.snapshot import Snapshot
from .._transcript.read.source import Source
from .follower import Follower
from .polling import Circle, Pace
from .thread_list import ThreadFollower


def follow_thread(
    store_key: object,
    api: Api,
    thread_id: str,
    source_on: Callable[[Api], Source],
    *,
    window: int | None,
    cursor: str | None,
    interval: float,
    max_interval: float,
    skip_unreadable: bool,
) -> Follower:
    """Return what `Store.follow` gives. A Store and its `using` copies have one `store_key`."""
    return Follower(
        Circle(store_key, api),
        thread_id,
        source_on,
        Pace(interval, max_interval),
        window=window,
        cursor=cursor,
        skip_unreadable=skip_unreadable,
    )


def follow_thread_list(
    store_key: object, api: Api, snapshot: Snapshot, *, interval: float, max_interval: float
) -> ThreadFollower:
    """Return what `Store.follow_threads` gives."""
    return ThreadFollower(Circle(store_key, api), snapshot, Pace(interval, max_interval))
