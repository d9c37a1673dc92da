"""What a thread needs in order to show a graph's messages. No I/O."""

import itertools

import attrs
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..._messages.message import ChatMessage
from ..._messages.parts import ToolResultPart
from .ledger import FIRST_KEPT, HIDDEN, LINEAGE, THROUGH, Ledger, State, fingerprint
from .messages import FRAMEWORK, dump, source_of, to_stored, unanswered_calls

# The end of a thread by id, newest first.
Tail = dict[str, ChatMessage]


@attrs.frozen
class Writes:
    updated: list[ChatMessage]
    abandoned: list[str]
    appended: list[ChatMessage]


class Changes:
    """What became of the messages since a ledger. `after` is the ledger once that is stored."""

    def __init__(self, state: State, ledger: Ledger, serde: SerializerProtocol) -> None:
        seen, borrowed = ledger["seen"], set(ledger["borrowed"])
        self._state, self._before = state, ledger
        self._own = {name: dump(one, serde) for name, one in state.items() if name not in borrowed}
        now = {name: fingerprint(native) for name, native in self._own.items()}
        self.edited = [name for name in now if name in seen and seen[name] != now[name]]
        ends = {name: end for name, end in ledger["ends"].items() if name in state}
        self.after = ledger | {
            "seen": {name: now.get(name) or seen[name] for name in state},
            "borrowed": [name for name in state if name in borrowed],
            "ends": ends | self._new_summaries(),
        }

    def writes(self, tail: Tail) -> Writes:
        """`tail` must reach a message of the ledger or its floor, and each edited message."""
        abandoned = self._abandoned(tail)
        new = self._new(tail, is_other_branch=bool(abandoned))
        appended = [self._row(name, tail) for name in new]
        updated = {n: self._row(n, tail) for n in self.edited if n in tail and n not in new}
        dropped = [name for name in self._before["seen"] if name not in self._state]
        ours = [row for row in tail.values() if FRAMEWORK in row.meta and row.id not in abandoned]
        if dropped and appended:
            appended[0] = _hiding(appended[0], dropped)
        elif dropped and ours:
            updated[ours[0].id] = _hiding(updated.get(ours[0].id, ours[0]), dropped)
        # A reply's calls are stored before the ledger hears of them, and need not be sent again.
        last = [(row.id, row.meta) for row in tail.values()][: len(appended)]
        if last == [(row.id, row.meta) for row in reversed(appended)]:
            appended = []
        return Writes(list(updated.values()), abandoned, appended)

    def _new_summaries(self) -> dict[str, str]:
        """Return for each the last row before the first message that the state has kept."""
        seen = self._before["seen"]
        covered = list(itertools.takewhile(lambda name: name not in self._state, seen))
        return {
            name: self._before["ends"].get(covered[-1], covered[-1])
            for name, message in self._state.items()
            if covered and name not in seen and source_of(message) == "summarization"
        }

    def _abandoned(self, tail: Tail) -> list[str]:
        # A failed step's results are in the thread alone, and stay until the graph has others.
        open_calls = set(unanswered_calls(list(self._state.values())))
        unknown = itertools.takewhile(lambda row: row.id not in self._before["seen"], tail.values())
        return [
            row.id
            for row in unknown
            if row.meta.get(LINEAGE) == self._before["lineage"]
            and row.id not in self._state
            and not any(
                isinstance(p, ToolResultPart) and p.call_id in open_calls for p in row.content
            )
        ]

    def _new(self, tail: Tail, *, is_other_branch: bool) -> list[str]:
        """Return the messages for the abandoned ones' place, or else the thread's end, in order."""
        settled = list(self._before["seen"])
        if is_other_branch:
            # This branch may have been abandoned itself, so all since the two parted is stored.
            shared = next((name for name in tail if name in settled), None)
            settled = settled[: settled.index(shared) + 1] if shared else []
        in_place, new = set(settled), list[str]()
        for name in self._own:
            if name not in in_place:
                new.append(name)
                if isinstance(self._state[name], ToolMessage):
                    # LangChain answers a malformed call late, and what followed has to make way.
                    in_place.clear()
        return new

    def _row(self, name: str, tail: Tail) -> ChatMessage:
        row = to_stored(self._state[name], self._own[name])
        meta = {LINEAGE: self._before["lineage"]} | (tail[name].meta if name in tail else {})
        if name in self.after["ends"]:
            meta[THROUGH] = self.after["ends"][name]
            meta[FIRST_KEPT] = next((other for other in self._state if other != name), None)
        return attrs.evolve(row, meta=meta | row.meta)


def _hiding(row: ChatMessage, names: list[str]) -> ChatMessage:
    hidden = list(dict.fromkeys([*row.meta.get(HIDDEN, ()), *names]))
    return attrs.evolve(row, meta=row.meta | {HIDDEN: hidden})
