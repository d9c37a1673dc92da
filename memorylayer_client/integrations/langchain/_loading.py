"""What a graph's messages should be, given a thread's context. No I/O."""

import itertools
import uuid
from collections.abc import Sequence

import attrs
from langchain_core.messages import BaseMessage

from ..._messages.message import ChatMessage
from .._conversation import Hiding
from ._codec import LangChainCodec
from ._ledger import FIRST_KEPT, LINEAGE, THROUGH, Ledger, State, fingerprint


@attrs.frozen
class _Loaded:
    message: BaseMessage
    row: ChatMessage
    is_own: bool
    fingerprint: str


class ThreadContext:
    """Stored messages, shaped for a model and converted."""

    def __init__(self, rows: list[ChatMessage], codec: LangChainCodec) -> None:
        self.rows, self._codec = rows, codec
        self._loaded: dict[str, _Loaded] = {}
        for one in codec.read(rows):
            # A result that only closes a call has no row. The model alone is given those.
            if row := one.message:
                one.item.id = name = row.id if one.is_own else str(one.item.id)
                now = fingerprint(codec.to_json(one.item))
                self._loaded[name] = _Loaded(one.item, row, one.is_own, now)

    def first_ledger(self, thread_id: str, state: State, *, is_fork: bool) -> Ledger:
        """Return the ledger of a graph that has none, and whose input may repeat the thread."""
        lineages = [row.meta[LINEAGE] for row in self.rows if LINEAGE in row.meta]
        # Time travel to a thread's first checkpoints goes back to before its ledger.
        lineage = lineages[-1] if is_fork and lineages else uuid.uuid4().hex
        earlier = list(itertools.takewhile(lambda r: r.meta.get(LINEAGE) != lineage, self.rows))
        found = {name: self._loaded[name] for name in state if name in self._loaded}
        ledger = _ledger(thread_id, lineage, earlier[-1].id if earlier else None, found)
        if found and any(THROUGH in row.meta for row in self.rows):
            covered = itertools.takewhile(lambda name: name not in found, state)
            seen = {name: fingerprint(self._codec.to_json(state[name])) for name in covered}
            ledger["seen"] = seen | ledger["seen"]
        return ledger

    def merge(
        self, state: State, ledger: Ledger, *, is_first: bool, is_nested: bool
    ) -> tuple[State, Ledger]:
        """Return the messages for a state that is saved, keeping its own objects where it can."""
        unwanted = self._unwanted(None if is_first else ledger["floor"])
        if ledger["borrowed"] and not is_first:
            unwanted.update(self._passed_over(state, ledger))
        if is_nested:
            # Where the parent graph has the conversation, it decides what of LangChain's is in it.
            shared = itertools.dropwhile(lambda row: row.id not in state, self.rows)
            unwanted.update(row.id for row in shared if self._codec.name in row.meta)
        merged = {}
        for name, one in self._loaded.items():
            if name in state and self._is_as_seen(one, seen := ledger["seen"][name]):
                merged[name] = attrs.evolve(one, message=state[name], fingerprint=seen)
            elif name in state or unwanted.isdisjoint([name, one.row.id]):
                merged[name] = one
        if not is_first:
            in_states_order = iter([name for name in state if name in merged])
            order = [next(in_states_order) if name in state else name for name in merged]
            merged = {name: merged[name] for name in order}
        after = _ledger(ledger["thread_id"], ledger["lineage"], ledger["floor"], merged)
        if "dropped" in ledger:
            after["dropped"] = ledger["dropped"]
        return {name: one.message for name, one in merged.items()}, after

    def still_has(self, seen: dict[str, str]) -> bool:
        """Whether none of the messages with these fingerprints has been changed or removed."""
        loaded = self._loaded
        return all(n in loaded and self._is_as_seen(loaded[n], was) for n, was in seen.items())

    def _passed_over(self, state: State, ledger: Ledger) -> list[str]:
        """Return the rows that a window left out, when others had written more than it holds."""
        if not self._loaded.keys() >= ledger["ends"].keys():
            return []  # A summary has gone, and what it covered returns.
        held = {*state, *ledger["ends"].values()}
        body = [row.id for row in itertools.dropwhile(lambda r: r.role == "system", self.rows)]
        return body[: next((at for at, name in enumerate(body) if name in held), 0)]

    def _is_as_seen(self, one: _Loaded, seen: str) -> bool:
        # Loading can change a message's type, and with that its fingerprint.
        return seen == one.fingerprint or seen == fingerprint(self._codec.json_in(one.row))

    def _unwanted(self, floor: str | None) -> set[str]:
        """Return the ids of what a state that lacks it should not be given."""
        hidings = filter(None, (Hiding.of(row, self._codec.name) for row in self.rows))
        unwanted = {name for hiding in hidings for name in hiding.ids}
        ids = [row.id for row in self.rows]
        for at, row in enumerate(self.rows):
            if FIRST_KEPT in row.meta:
                # A context keeps the opening system messages under a summary. LangChain does not.
                end = ids.index(row.meta[FIRST_KEPT]) if row.meta[FIRST_KEPT] in ids else at
                unwanted.update(ids[:at], ids[at + 1 : end])
            elif row.id == floor:
                # These were outside the window when the graph began.
                unwanted.update(one.id for one in self.rows[:at] if THROUGH not in one.meta)
        return unwanted


def carried_over(asked: Sequence[BaseMessage], state: State, merged: State) -> list[BaseMessage]:
    """Return a model's input, which other middleware made from `state`, with a merge's changes."""
    before: dict[str | None, list[BaseMessage]] = {}
    joining: list[BaseMessage] = []
    for name, message in merged.items():
        if name in state:
            before[name], joining = joining, []
        else:
            joining.append(message)
    given: list[BaseMessage] = []
    for message in asked:
        name = str(message.id)
        given += before.get(name, ())
        if merged.get(name) is state.get(name):
            given.append(message)
        elif name in merged:
            given.append(merged[name])
    return given + joining


def _ledger(thread_id: str, lineage: str, floor: str | None, loaded: dict[str, _Loaded]) -> Ledger:
    ends = {name: one.row.meta.get(THROUGH, one.row.id) for name, one in loaded.items()}
    return {
        "thread_id": thread_id,
        "lineage": lineage,
        "floor": floor,
        "seen": {name: one.fingerprint for name, one in loaded.items()},
        "borrowed": [name for name, one in loaded.items() if not one.is_own],
        "ends": {name: end for name, end in ends.items() if end != name},
    }
