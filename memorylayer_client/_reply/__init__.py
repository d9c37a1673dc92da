"""A reply that is stored while it is written."""

from .access import ThreadAccess as ThreadHandle
from .block import Reply
from .block import replying as ReplyBlock
from .stopping import stop

__all__ = ["Reply", "ReplyBlock", "ThreadHandle", "stop"]
