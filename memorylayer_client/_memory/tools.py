"""The functions that a model calls. Their names, docstrings and answers are written for it."""

import re
from collections.abc import Awaitable, Callable

from .hits import MemoryHit
from .prompt import block, quoted

_MAX_HITS = 10
_MAX_CHARACTERS = 2000
_MEMORY_ID = re.compile(r"[A-Za-z0-9_-]{1,200}")


def make_tools(
    store: Callable[[str], Awaitable[MemoryHit]],
    search: Callable[[str, int], Awaitable[list[MemoryHit]]],
    erase: Callable[[str], Awaitable[bool]],
) -> list[Callable[..., Awaitable[str]]]:
    """Return the tools, given three calls that are already tied to a workspace and a user.

    Not every framework checks a model's arguments against their types, so each tool does.
    """

    async def remember(text: str) -> str:
        """Save one fact for later conversations. To correct a fact, forget the old one too.

        Args:
            text: The fact, as a short sentence that makes sense alone.
        """
        if not _is_short_text(text) or not text.strip():
            return (
                f"Nothing was saved: `text` must be a string of 1 to {_MAX_CHARACTERS} characters. "
                "Save one fact in each call."
            )
        return f"Saved with the id {(await store(text)).id}."

    async def recall(query: str) -> str:
        """Search the saved facts, and get the best matches with their ids.

        Args:
            query: Words that the fact is likely to have, or an empty string for the newest facts.
        """
        if not _is_short_text(query):
            return f"`query` must be a string of at most {_MAX_CHARACTERS} characters."
        if hits := await search(query, _MAX_HITS):
            return block(map(_line, hits))
        if query.strip():
            return "Nothing matches. Try other words, or an empty query for the newest facts."
        return "No facts are saved."

    async def forget(memory_id: str) -> str:
        """Erase one saved fact for good.

        Args:
            memory_id: The fact's id, as recall or remember gave it.
        """
        if (
            isinstance(memory_id, str)
            and _MEMORY_ID.fullmatch(memory_id)
            and await erase(memory_id)
        ):
            return "Erased."
        return "Nothing was erased: no saved fact has that `memory_id`. Call recall to get the id."

    return [remember, recall, forget]


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _MAX_CHARACTERS


def _line(hit: MemoryHit) -> str:
    note = " (cut short)" if len(hit.content) > _MAX_CHARACTERS else ""
    return f"{hit.id}: {quoted(hit.content[:_MAX_CHARACTERS])}{note}"
