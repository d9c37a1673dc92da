"""Which of a batch's entries are stored already, and which ids they have. No I/O.

An entry's uuid is its id. The others get theirs from the whole batch, so the same batch has the
same ids in any process, while an entry that recurs in another batch is a new one. A batch with no
uuid at all can recur itself, so its ids also depend on the message that it follows.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import takewhile

import attrs

from .._conversation import digest
from ._codec import Line, id_for, own_id
from ._entries import Entry, is_prompt, text_field
from ._quotes import Prompts, Quote, copy_in, with_copy
from ._tail import TranscriptTail

_START = ""  # What the first batch follows.


@attrs.frozen
class LastAppend:
    """What a process remembers of its last append to a transcript, which no thread can tell it."""

    entries: object
    """The caller's list. The SDK passes the same one when it tries again."""
    digest: str
    follows: str | None
    """The id of the message before it, if that had to be known."""
    last_id: str
    was_replay: bool
    """Whether the thread had gone on from it before, as when a session is imported again."""
    leaf: str | None
    """The uuid that the program's next entry will name as its parent."""
    is_stored: bool = False


class Batch:
    """The entries of one append, and this process's append to the same transcript before it."""

    def __init__(self, entries: Sequence[Entry], previous: LastAppend | None) -> None:
        self._entries, self._previous = entries, previous
        self._digest = digest(entries)
        self._own_ids = [name for entry in entries if (name := own_id(entry))]
        prompts = Prompts({own_id(entry) or "": entry for entry in entries})
        self._copies_an_earlier_prompt = any(
            _names_last_prompt(entry) and not prompts.quote_for(entry) for entry in entries
        )

    def is_far_enough(self, tail: TranscriptTail) -> bool:
        """Whether the tail covers any earlier copy of the batch, and the prompts that it quotes."""
        if self._copies_an_earlier_prompt and not any(map(is_prompt, tail.entries.values())):
            return False
        return self._has_earlier_sending(tail)

    def _has_earlier_sending(self, tail: TranscriptTail) -> bool:
        """Whether the tail goes back far enough to hold the batch, if it was stored before."""
        if not self._own_ids:
            follows = self._remembered_place()
            is_long_enough = len(tail.lines) > len(self._entries)
            return is_long_enough if follows is None else follows in tail.messages
        if self._own_ids[0] in tail.messages:
            return list(tail.messages).index(self._own_ids[0]) >= self._place_of(self._own_ids[0])
        if any(name in tail.messages for name in self._own_ids):
            return False
        first = _first_time([entry for entry in self._entries if own_id(entry)])
        oldest = _first_time(list(tail.entries.values()))
        return not (first and oldest) or oldest <= first

    def _place_of(self, name: str) -> int:
        return next(n for n, entry in enumerate(self._entries) if own_id(entry) == name)

    def place(self, tail: TranscriptTail) -> tuple[dict[str, Line], LastAppend]:
        """Return the lines by their messages' ids, and what to remember for the next batch."""
        follows = self._remembered_place()
        if follows is None and not self._own_ids:
            follows = self._place_at_the_end(tail)
        entries: dict[str, Entry] = {}
        for name, entry in zip(self._ids(tail, follows), self._entries, strict=True):
            entries.setdefault(name, entry)
        leaf = self._previous.leaf if self._previous else None
        prompts, lines = Prompts(tail.entries | entries), {}
        for name, entry in entries.items():
            parent = text_field(entry, "parentUuid")
            is_known = parent and (id_for(parent) in entries or id_for(parent) in tail.messages)
            line = Line(entry, had_parent=bool(is_known or (parent and parent == leaf)))
            lines[name] = quoting(line, prompts) or _without_removed_prompt(line, tail)
            leaf = text_field(entry, "uuid") if "parentUuid" in entry else leaf
        last_id = next(reversed(entries))
        was_replay = last_id in tail.lines and last_id != next(reversed(tail.lines))
        return lines, LastAppend(self._entries, self._digest, follows, last_id, was_replay, leaf)

    def _id(self, follows: str | None, number: int) -> str:
        return f"entry_{digest(self._digest, None if self._own_ids else follows, number)}"

    def _remembered_place(self) -> str | None:
        """Return the id of the message that the batch follows, if that need not be the last."""
        if (previous := self._previous) is None:
            return None
        is_a_retry = previous.entries is self._entries or not previous.is_stored
        if is_a_retry and previous.digest == self._digest:
            return previous.follows
        return previous.last_id if previous.was_replay else None

    def _place_at_the_end(self, tail: TranscriptTail) -> str:
        """Return the last message's id, or if the thread ends with this batch, the one before."""
        names = [_START, *tail.lines]
        if self._previous and self._previous.last_id == names[-1]:
            return names[-1]  # The caller was told that the last is stored, so this is a new one.
        for count in range(1, min(len(self._entries) + 1, len(names))):
            if names[-1] == self._id(names[-count - 1], count - 1):
                return names[-count - 1]
        return names[-1]

    def _ids(self, tail: TranscriptTail, follows: str | None) -> list[str]:
        """Return each entry's message id.

        An import cuts a transcript into other batches, so stored entries are matched by content.
        """
        known = {name for name in self._own_ids if name in tail.lines}
        stored: dict[tuple[str | None, str], deque[str]] = defaultdict(deque)
        after = None
        for name in self._overlap(tail, follows):
            if name in known:
                after = name
            elif not own_id(entry := tail.lines[name].entry):
                stored[after, _content(entry)].append(name)
        ids, after = [], None
        for number, entry in enumerate(self._entries):
            if own := own_id(entry):
                after = own if own in known else after
                ids.append(own)
            else:
                same = stored[after, _content(entry)]
                ids.append(same.popleft() if same else self._id(follows, number))
        return ids

    def _overlap(self, tail: TranscriptTail, follows: str | None) -> list[str]:
        """Return the ids of the messages from where an earlier sending of the batch would begin."""
        names = list(tail.lines)
        if first := next((name for name in self._own_ids if name in tail.lines), None):
            return names[max(names.index(first) - self._place_of(first), 0) :]
        later = names[names.index(follows) + 1 :] if follows in tail.lines else []
        return list(takewhile(lambda name: not own_id(tail.lines[name].entry), later))


def quoting(line: Line, prompts: Prompts) -> Line | None:
    """Return the line with a pointer for its copy of one of these prompts, if it has one."""
    quote = prompts.quote_for(line.entry)
    return attrs.evolve(line, entry=with_copy(line.entry, ""), quote=quote) if quote else None


def _without_removed_prompt(line: Line, tail: TranscriptTail) -> Line:
    """Empty the line's copy of a removed prompt, which a running program goes on repeating."""
    if _names_last_prompt(line.entry):
        for earlier in reversed(tail.lines.values()):
            was_queued = earlier.entry.get("type") == "queue-operation"
            if was_queued and earlier.quote and earlier.quote.message_id not in tail.lines:
                return Line(with_copy(line.entry, ""), Quote(earlier.quote.message_id))
            if is_prompt(earlier.entry):
                break
    return line


def _names_last_prompt(entry: Entry) -> bool:
    return entry.get("type") == "last-prompt" and copy_in(entry) is not None


def _content(entry: Entry) -> str:
    return digest(with_copy(entry, ""))


def _first_time(entries: Sequence[Entry]) -> str | None:
    return next(filter(None, (text_field(entry, "timestamp") for entry in entries)), None)
