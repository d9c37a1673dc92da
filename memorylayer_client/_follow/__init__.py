"""Following a thread, or the list of threads. The server has no push channel, so followers poll.

There is no background task. A caller who waits for an event drives these steps:

1. `Follower._step` (follower.py) finds nothing to report, and calls `wait_and_poll` on the
   `ThreadPoller` that it shares with the thread's other followers (sharing.py).
2. `Poller` (poller.py) sleeps until `next_poll_at`, and lets one of the waiting followers poll.
   `ThreadPoller` (thread_poller.py) polls less often when many threads are followed.
3. `PollReader.read` (reading.py) sends the requests, and makes a new `ThreadState` (state.py).
4. Catching up may let older rows go, as it does after a plain delete. So a message that a state
   lacks may still exist, and a follower first asks for the rows that it needs (`_rows_needed`).
5. Each follower compares that state with its own `ReportedMessages` (reported.py). The differences
   are its events, and each carries a cursor (cursors.py). Only this step knows what was removed.

| To change | Edit |
|---|---|
| The gap between polls, or backing off | `poller.py`, and `thread_poller.py` for one thread |
| Which of many threads are read | `write_detector.py` |
| Which followers share polls, or what is retried | `sharing.py` |
| How polls slow down under a rate limit | `rate_limit.py` |
| Which requests a poll sends | `reading.py` |
| Which events a change gives | `reported.py` |
| `follow_threads` | `thread_list.py` |
"""

from .follower import Follower
from .thread_list import ThreadListFollower

__all__ = ["Follower", "ThreadListFollower"]
