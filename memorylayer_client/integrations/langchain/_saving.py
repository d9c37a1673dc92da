"""What a thread needs in order to show a graph's messages. No I/O."""

import itertools
from collections.abc import Collection

import attrs
from langchain_core.messages import ToolMessage

from ..._messages.message import ChatMessage
from ..._messages.parts import ToolResultPart
from .._conversation import Hiding
from ._codec import LangChainCodec, source_of, unanswered_calls
from ._ledger import FIRST_KEPT, LINEAGE, SHELVED, THROUGH, Ledger, State, fingerprint, own_names

# The end of a thread by id, newest first.
NewestRows = dict[str, ChatMessage]

_DROPPED_KEPT = 200


@attrs.frozen
class Writes:
    """The changes to make to a thread."""

    updated: list[ChatMessage]
    appended: list[ChatMessage]
    # A change of branch: the rows that go, and those that take their place.
    replaced: list[str]
    instead: list[ChatMessage]


class StateDiff:
    """What became of the messages since a ledger. `after` is the ledger once that is stored.

    `waiting` has the ids of messages that are on this branch, but are not to be stored yet.
    """

    def __init__(
        self, state: State, ledger: Ledger, codec: LangChainCodec, waiting: Collection[str]
    ) -> None:
        seen, borrowed = ledger["seen"], set(ledger["borrowed"])
        self._state, self._before, self._codec = state, ledger, codec
        self._waiting = waiting
        self._dropped = {name: seen[name] for name in seen if name not in state}
        self._own = [name for name in state if name not in borrowed]
        now = {name: fingerprint(codec.to_json(state[name])) for name in self._own}
        self.edited = [name for name in now if name in seen and seen[name] != now[name]]
        ends = {name: end for name, end in ledger["ends"].items() if name in state}
        self.after = ledger | {
            "seen": {name: now.get(name) or seen[name] for name in state},
            "waiting": {},
            "borrowed": [name for name in state if name in borrowed],
            "ends": ends | self._new_summaries(),
        }
        if self._dropped:
            self.after["dropped"] = [*ledger.get("dropped", ()), *self._dropped][-_DROPPED_KEPT:]

    def summarised(self) -> dict[str, str]:
        """Return the fingerprints of the messages that a new summary stands for."""
        return self._dropped if self._new_summaries() else {}

    def withhold_summary(self) -> None:
        """Treat the new summary as stored and then removed, so that what it covered returns."""
        summaries = self._new_summaries()
        self._own, self._dropped = [name for name in self._own if name not in summaries], {}

    def writes(self, tail: NewestRows) -> Writes:
        """Return what the thread needs in order to show the state.

        `tail` must reach a message of the ledger or its floor, and each edited message.
        """
        absent = set(self._own) - tail.keys()
        shelves = [row for row in tail.values() if absent.intersection(row.meta.get(SHELVED, ()))]
        shelved = {name for shelf in shelves for name in shelf.meta[SHELVED]}
        restored = {n: self._row(n, tail) for n in self._own if n in absent and n in shelved}
        abandoned = self._abandoned(tail, is_return=bool(restored))
        shelved.update(name for name in abandoned if self._codec.json_in(tail[name]) is not None)
        instead = [*restored.values(), *_shelf(shelved - restored.keys())]
        new = [name for name in self._new() if name not in restored]
        updated = {n: self._row(n, tail) for n in self.edited + new if self._differs(n, tail)}
        appended = [updated.get(name) or tail.get(name) or self._row(name, tail) for name in new]
        dropped = list(self._dropped)
        ours = (row for row in tail.values() if LINEAGE in row.meta and row.id not in abandoned)
        if dropped and appended and appended[0].id not in tail:
            appended[0] = self._hiding(appended[0], dropped)
        elif dropped and (last := next(ours, None)):
            updated[last.id] = self._hiding(updated.get(last.id, last), dropped)
        replaced = [*abandoned, *(shelf.id for shelf in shelves)]
        return Writes(list(updated.values()), appended, replaced, instead)

    def _differs(self, name: str, tail: NewestRows) -> bool:
        """Whether the stored message needs an update. One edited through the Store never does."""
        stored = self._codec.json_in(tail[name]) if name in tail else None
        return stored is not None and fingerprint(stored) != self.after["seen"][name]

    def _new_summaries(self) -> dict[str, str]:
        """Return the id of each new summary, with the id of the last row that it covers."""
        seen = self._before["seen"]
        covered = list(itertools.takewhile(lambda name: name not in self._state, seen))
        return {
            name: self._before["ends"].get(covered[-1], covered[-1])
            for name, message in self._state.items()
            if covered and name not in seen and source_of(message) == "summarization"
        }

    def _abandoned(self, tail: NewestRows, *, is_return: bool) -> list[str]:
        """Return the ids of this graph's rows that are on a branch which time travel has left."""
        # A failed step's results are in the thread alone, and stay until the graph has others.
        open_calls = set(unanswered_calls(list(self._state.values())))
        # Other writers' messages are on every branch, so they do not show where two parted.
        held = own_names(self._before) if is_return else self._before["seen"]
        shared = {*held, *self._before.get("dropped", ())}
        unknown = itertools.takewhile(lambda row: row.id not in shared, tail.values())
        return [
            row.id
            for row in unknown
            if row.meta.get(LINEAGE) == self._before["lineage"]
            and row.id not in self._state
            and row.id not in self._waiting
            and not any(
                isinstance(p, ToolResultPart) and p.call_id in open_calls for p in row.content
            )
        ]

    def _new(self) -> list[str]:
        """Return the messages for the thread's end, in order."""
        in_place, new = set(self._before["seen"]), list[str]()
        for name in self._own:
            if name not in in_place:
                new.append(name)
                if isinstance(self._state[name], ToolMessage):
                    # LangChain answers a malformed call late, and what followed has to make way.
                    in_place.clear()
        # A summary opens the state, but must not part a stored call from its results.
        results = list(itertools.takewhile(lambda n: self._state[n].type == "tool", new[1:]))
        if new and source_of(self._state[new[0]]) == "summarization":
            new.insert(len(results), new.pop(0))
        return new

    def _row(self, name: str, tail: NewestRows) -> ChatMessage:
        old = tail.get(name)
        meta = {LINEAGE: self._before["lineage"]} | (old.meta if old else {})
        if name in self.after["ends"]:
            meta[THROUGH] = self.after["ends"][name]
            meta[FIRST_KEPT] = next((other for other in self._state if other != name), None)
        row = self._codec.encode(self._state[name], id=name, meta=meta)
        return attrs.evolve(old or row, role=row.role, content=row.content, meta=row.meta)

    def _hiding(self, row: ChatMessage, names: list[str]) -> ChatMessage:
        earlier = Hiding.of(row, self._codec.name)
        hidden = dict.fromkeys([*(earlier.ids if earlier else ()), *names])
        return Hiding(self._codec.name, list(hidden)).on(row)


def _shelf(names: set[str]) -> list[ChatMessage]:
    return [attrs.evolve(ChatMessage.system(), meta={SHELVED: sorted(names)})] if names else []
