"""What a call on one thread works with, whether it reads or writes."""

from collections.abc import Hashable, Iterable
from typing import Self

from .._messages.message import ChatMessage
from .memory import Memories
from .table import Table

# Set on a message object that was loaded from a thread or saved to it. An exclusive save uses it to
# tell a message that has since been removed from one that is new.
SEEN_IN = "_seen_in"


class Access:
    """A thread's rows and what is remembered of them, for the length of a `with` block."""

    def __init__(self, table: Table, memories: Memories, key: Hashable) -> None:
        self.table, self.memory = table, memories.get(key)
        self._memories, self._key = memories, key

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._memories.keep(self._key, self.memory)

    def note_seen(self, messages: Iterable[ChatMessage]) -> None:
        home = self.table.api.workspace, self.table.thread_id
        for message in messages:
            message.__dict__[SEEN_IN] = home
