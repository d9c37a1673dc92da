"""Following a thread, or the list of threads. The server has no push channel, so followers poll.

There is no background task. A caller who waits for an event drives these steps:

1. `Follower._step` (follower.py) finds nothing to report, and calls `wait_and_poll` on the
   `ThreadPoller` that it shares with the thread's other followers (sharing.py).
2. `Poller` (poller.py) sleeps until `next_poll_at`, and lets one of the waiting followers poll.
   `ThreadPoller` (thread_poller.py) polls less often when many threads are followed.
3. `PollReader.read` (reading.py) sends the requests, and makes a new `ThreadState` (state.py).
4. Each follower compares that state with its own `ReportedMessages` (reported.py). The differences
   are its events, and each carries a cursor (cursors.py).
"""

from collections.abc import Callable

from .._core.api import Api
from .._threads.snapshot import Snapshot
from .._transcript.read.source import Source
from .follower import Follower
from .poller import PollInterval
from .sharing import FollowerGroup
from .thread_list import ThreadListFollower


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
        FollowerGroup(store_key, api),
        thread_id,
        source_on,
        PollInterval(interval, max_interval),
        window=window,
        cursor=cursor,
        skip_unreadable=skip_unreadable,
    )


def follow_thread_list(
    store_key: object, api: Api, snapshot: Snapshot, *, interval: float, max_interval: float
) -> ThreadListFollower:
    """Return what `Store.follow_threads` gives."""
    group = FollowerGroup(store_key, api)
    return ThreadListFollower(group, snapshot, PollInterval(interval, max_interval))
