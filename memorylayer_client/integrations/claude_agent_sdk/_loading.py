"""The entries for a thread's messages, after whatever others have done to those. No I/O."""

from collections.abc import Sequence

from ..._messages.message import ChatMessage
from .._conversation import StoredItem
from ._codec import LINES, Line
from ._entries import Entry, text_field
from ._quotes import quoted_text, with_copy


def entries_of(messages: Sequence[ChatMessage]) -> list[Entry]:
    """Return the entries as they were appended, unless someone has changed the thread."""
    stored = LINES.read(messages)
    intact = {one.message.id: one.item.entry for one in stored if one.is_own and one.message}
    chain = _Chain({text_field(one.item.entry, "uuid") for one in stored})
    for one in stored:
        entry, quote = one.item.entry, one.item.quote
        chain.add(with_copy(entry, quoted_text(quote, intact)) if quote else entry, one)
    return chain.entries


class _Chain:
    """Keeps entries linked. The program follows `parentUuid`, and forgets all before a break."""

    def __init__(self, present: set[str | None]) -> None:
        self.entries: list[Entry] = []
        self._present = present
        self._linked: list[int] = []  # The places of the entries that take part.
        # The program's last entry and the adopted ones since. What follows any follows them all.
        self._last_run: set[str | None] = {None}

    def add(self, entry: Entry, source: StoredItem[Line]) -> None:
        name = text_field(entry, "uuid")
        if source.is_own and not (name and "parentUuid" in entry):
            self.entries.append(entry)
            return
        parent = text_field(entry, "parentUuid")
        is_cut_off = source.item.had_parent and parent not in self._present
        if is_cut_off and self._last.get("subtype") == "compact_boundary":
            # The summary went with a message that it covered, so the model needs the rest again.
            del self.entries[self._linked.pop()]
        passes_others_by = len(self._last_run) > 1 and parent in self._last_run
        if is_cut_off or passes_others_by or not source.is_own:
            entry = entry | {"parentUuid": self._last.get("uuid")}
        if source.is_own:
            self._last_run.clear()
        self._last_run.add(name)
        self._linked.append(len(self.entries))
        self.entries.append(entry)

    @property
    def _last(self) -> Entry:
        return self.entries[self._linked[-1]] if self._linked else {}
