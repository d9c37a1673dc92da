"""The end of a thread, read only as far back as a question needs."""

from collections.abc import Callable

from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import SUMMARY_KEY
from ._codec import LINES, Line
from ._entries import Entry

_FIRST_PAGE = 64
_LARGEST_PAGE = 1000


class TranscriptTail:
    """The messages that were read, and the lines of those that nobody has edited, oldest first."""

    def __init__(self, store: Store, thread_id: str) -> None:
        self.messages: dict[str, ChatMessage] = {}
        self.lines: dict[str, Line] = {}
        self.is_whole = False
        self._store, self._thread_id = store, thread_id
        self._token: str | None = None

    async def read_until(self, is_enough: Callable[["TranscriptTail"], bool]) -> None:
        while not (self.is_whole or (self._token and is_enough(self))):
            size = min(max(len(self.messages), _FIRST_PAGE), _LARGEST_PAGE)
            pager = self._store.messages(self._thread_id, newest_first=True, page_size=size)
            page = await pager.page(self._token)
            self._token, self.is_whole = page.next_token, page.next_token is None
            older = page.items[::-1]
            self.lines = {m.id: line for m in older if (line := LINES.decode(m))} | self.lines
            self.messages = {message.id: message for message in older} | self.messages

    @property
    def entries(self) -> dict[str, Entry]:
        return {name: line.entry for name, line in self.lines.items()}

    @property
    def anchor(self) -> ChatMessage | None:
        """A message to give as an append's `after`, which spares the Store a longer search."""
        own = (self.messages[name] for name in self.lines)
        return next((message for message in own if SUMMARY_KEY not in message.meta), None)
