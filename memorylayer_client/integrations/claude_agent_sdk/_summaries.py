"""A session's summary for a listing, from the two ends of its thread.

Now and then a message keeps the SDK's fold of all entries so far. That is made without the
prompts, which a listing reads from their own messages, so that a removed one leaves no copy.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from claude_agent_sdk import SessionKey, SessionSummaryEntry, fold_session_summary

from ..._messages.message import ChatMessage
from ..._messages.parts import Part
from ..._store import Store
from .._conversation import NOTHING_TO_SHOW, Codec, digest
from ._entries import Entry, is_prompt
from ._loading import entries_of
from ._quotes import Quote, quoted_text, with_copy
from ._tail import TranscriptTail

_ENTRIES_BETWEEN_FOLDS = 50
_OPENING_PAGE = 16
_MOST_SEARCHED_FOR_FIRST_PROMPT = 256
_PROMPT_FIELDS = ("type", "message", "isMeta", "isCompactSummary")


@attrs.frozen
class Fold:
    """What the entries up to the message `through` come to. A stored format."""

    through: str | None = None
    data: dict[str, Any] = attrs.Factory(dict)
    last_prompt: Quote | None = None


class FoldCodec(Codec[Fold]):
    name = "claude_agent_sdk_fold"

    def show(self, item: Fold) -> tuple[str, Sequence[Part]]:
        return NOTHING_TO_SHOW

    def to_json(self, item: Fold) -> Any:
        return [item.through, item.data, item.last_prompt]

    def from_json(self, value: Any) -> Fold:
        through, data, quote = value
        return Fold(through, data, quote and Quote(*quote))

    def to_message(self, fold: Fold) -> ChatMessage:
        return self.encode(fold, id=f"fold_{digest(fold.through)}")


FOLDS = FoldCodec()


def is_fold_due(tail: TranscriptTail, appended: int) -> bool:
    return len(_unfolded(tail)[1]) + appended >= _ENTRIES_BETWEEN_FOLDS


async def read_fold(key: SessionKey, tail: TranscriptTail) -> Fold:
    """Return the fold of the whole thread. What racing writers added lies after any `through`."""
    await tail.read_until(lambda read: _unfolded(read)[0].through is not None)
    fold, names = _unfolded(tail)
    last_prompt, entries = fold.last_prompt, []
    for line in (tail.lines[name] for name in names):
        entries.append({name: value for name, value in line.entry.items() if name != "message"})
        if line.entry.get("type") == "last-prompt" and "lastPrompt" in line.entry:
            last_prompt = line.quote
    return Fold(names[-1] if names else fold.through, _fold(key, fold.data, entries), last_prompt)


async def read_summary(store: Store, thread_id: str, key: SessionKey) -> dict[str, Any] | None:
    """Return the `data` of the session's summary, or None if the thread has no entries."""
    tail = TranscriptTail(store, thread_id)
    fold = await read_fold(key, tail)
    if quote := fold.last_prompt:
        await tail.read_until(lambda read: _has_prompt_or_never_will(read, quote))
    if tail.is_whole:
        entries = entries_of(list(tail.messages.values()))
        return _fold(key, {}, entries) if entries else None
    opening = await _read_opening(store, thread_id)
    prompts = [{name: entry.get(name) for name in _PROMPT_FIELDS} for entry in opening]
    if quote:
        prompts.append(with_copy({"type": "last-prompt"}, quoted_text(quote, tail.entries)))
    return _fold(key, fold.data, prompts)


def _unfolded(tail: TranscriptTail) -> tuple[Fold, list[str]]:
    """Return the newest fold whose place is in the tail, and the ids of the lines after that."""
    folds = filter(None, map(FOLDS.decode, reversed(tail.messages.values())))
    fold = next((one for one in folds if one.through in tail.lines), Fold())
    names = list(tail.lines)
    return fold, names[names.index(fold.through) + 1 :] if fold.through else names


def _has_prompt_or_never_will(tail: TranscriptTail, quote: Quote) -> bool:
    # One turn may be under way, and the program names its prompt only as it ends.
    return quote.message_id in tail.messages or sum(map(is_prompt, tail.entries.values())) > 1


async def _read_opening(store: Store, thread_id: str) -> list[Entry]:
    messages: list[ChatMessage] = []
    pager, token = store.messages(thread_id, page_size=_OPENING_PAGE), None
    while True:
        page = await pager.page(token)
        messages += page.items
        token, entries = page.next_token, entries_of(messages)
        is_enough = any(map(is_prompt, entries)) or len(messages) >= _MOST_SEARCHED_FOR_FIRST_PROMPT
        if is_enough or token is None:
            return entries


def _fold(key: SessionKey, data: dict[str, Any], entries: Iterable[Any]) -> dict[str, Any]:
    before = SessionSummaryEntry(session_id=key["session_id"], mtime=0, data=data)
    return fold_session_summary(before, key, list(entries))["data"]
