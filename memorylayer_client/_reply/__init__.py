"""A reply that is stored while it is written.

The reply is an ordinary message, called a draft, whose `meta` says that it is unfinished. Entering
the block stores an empty one, in a way that only one of several racers can (turn.py). The caller
then adds text in memory (block.py), and a background task (streaming.py) writes that to the draft
(draft.py) about once a second (schedule.py). A stop, from any process, only changes the draft's
`meta` (stopping.py). The background task sees that at its next check, and ends the block.
"""

from .block import Reply, ReplyBlock
from .stopping import stop
from .thread_handle import ThreadHandle

__all__ = ["Reply", "ReplyBlock", "ThreadHandle", "stop"]
