"""Loading the newest messages of a thread."""

from ..._messages.message import ChatMessage
from .source import Source
from .window import need_for_window, window_of


async def read_history(
    source: Source, window: int | None, *, skip_unreadable: bool = False
) -> list[ChatMessage]:
    copy = await source.read(need_for_window(window))
    rows = window_of(copy, window)
    messages = await source.messages_of(copy, rows, skip_unreadable=skip_unreadable)
    source.note_load(messages)
    return messages
