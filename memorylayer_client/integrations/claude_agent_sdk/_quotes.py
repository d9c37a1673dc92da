"""The program's copies of a prompt, stored as pointers so that they go when the prompt does."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ._entries import Entry, prompt_texts, text_field

_COPY_FIELDS = {"queue-operation": "content", "last-prompt": "lastPrompt"}
_ELLIPSIS = "…"
# The program cuts no copy shorter than this.
_START_LENGTH = 64


class Quote(NamedTuple):
    """The start of one of a prompt's spellings, and then `ending`. A stored format."""

    message_id: str
    spelling: int = 0
    length: int = 0
    ending: str = ""


class Prompts:
    """The prompts among some entries, which are given by their messages' ids, oldest first."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._by_start: dict[str, list[tuple[str, int, str]]] = defaultdict(list)
        for message_id, entry in entries.items():
            for number, text in enumerate(_spellings(entry)):
                self._by_start[text[:_START_LENGTH]].append((message_id, number, text))

    def quote_for(self, entry: Entry) -> Quote | None:
        """Return a pointer to the newest prompt that the entry has a copy of."""
        if (copy := copy_in(entry)) is None:
            return None
        for message_id, number, text in reversed(self._by_start[copy[:_START_LENGTH]]):
            if text == copy:
                return Quote(message_id, number, len(copy))
            # The cut may leave half of a surrogate pair before the ellipsis.
            for length in (len(copy) - 1, len(copy) - 2) if copy.endswith(_ELLIPSIS) else ():
                if text.startswith(copy[:length]):
                    return Quote(message_id, number, length, copy[length:])
        return None


def copy_in(entry: Entry) -> str | None:
    field = _field(entry)
    return text_field(entry, field) if field else None


def with_copy(entry: Entry, text: str) -> Entry:
    field = _field(entry)
    return entry | {field: text} if field else entry


def quoted_text(quote: Quote, entries: Mapping[str, Entry]) -> str:
    """Return the copy again, or nothing if its prompt was removed or edited."""
    spellings = list(_spellings(entries.get(quote.message_id, {})))
    if quote.spelling >= len(spellings):
        return ""
    return spellings[quote.spelling][: quote.length] + quote.ending


def _field(entry: Entry) -> str | None:
    return _COPY_FIELDS.get(text_field(entry, "type") or "")


def _spellings(prompt: Entry) -> Iterator[str]:
    for text in prompt_texts(prompt):
        yield text
        yield text.replace("\n", " ").strip()
