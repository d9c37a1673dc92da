"""What a graph's messages should be, given a thread's context. No I/O."""

import itertools
import uuid

import attrs
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..._messages.message import ChatMessage
from .. import _native
from .ledger import FIRST_KEPT, HIDDEN, LINEAGE, THROUGH, Ledger, State, fingerprint
from .messages import FRAMEWORK, dump, from_parts, load


@attrs.frozen
class _Loaded:
    """`as_stored` is the fingerprint before loading could change a type, or None if borrowed."""

    message: BaseMessage
    row: ChatMessage
    fingerprint: str
    as_stored: str | None


class Context:
    """Stored messages, shaped for a model and converted."""

    def __init__(self, rows: list[ChatMessage], serde: SerializerProtocol) -> None:
        self._rows, self._serde = rows, serde
        self._loaded: dict[str, _Loaded] = {}
        by_id = {row.id: row for row in rows}
        for one in _native.shape(_native.read(FRAMEWORK, row) for row in rows):
            message = load(one.native, serde) if one.native else from_parts(one.message)
            # A result that only closes a call has no source. The model alone is given those.
            if message is not None and one.source is not None:
                message.id = one.message.id
                prints = fingerprint(dump(message, serde)), one.native and fingerprint(one.native)
                self._loaded[message.id] = _Loaded(message, by_id[one.source], *prints)

    def first_ledger(self, thread_id: str, state: State, *, is_fork: bool) -> Ledger:
        """Return the ledger of a graph that has none, and whose input may repeat the thread."""
        lineages = [row.meta[LINEAGE] for row in self._rows if LINEAGE in row.meta]
        # Time travel to a thread's first checkpoints goes back to before its ledger.
        lineage = lineages[-1] if is_fork and lineages else uuid.uuid4().hex
        earlier = list(itertools.takewhile(lambda r: r.meta.get(LINEAGE) != lineage, self._rows))
        found = {name: self._loaded[name] for name in state if name in self._loaded}
        ledger = _ledger(thread_id, lineage, earlier[-1].id if earlier else None, found)
        if found and any(THROUGH in row.meta for row in self._rows):
            covered = itertools.takewhile(lambda name: name not in found, state)
            seen = {name: fingerprint(dump(state[name], self._serde)) for name in covered}
            ledger["seen"] = seen | ledger["seen"]
        return ledger

    def merge(
        self, state: State, ledger: Ledger, *, is_first: bool, is_nested: bool
    ) -> tuple[State, Ledger]:
        """Return the messages for a state that is saved, keeping its own objects where it can."""
        unwanted = self._unwanted(None if is_first else ledger["floor"])
        if is_nested:
            # Where the parent graph has the conversation, it decides what of LangChain's is in it.
            shared = itertools.dropwhile(lambda row: row.id not in state, self._rows)
            unwanted.update(row.id for row in shared if FRAMEWORK in row.meta)
        merged = {}
        for name, one in self._loaded.items():
            if name in state and (seen := ledger["seen"][name]) in (one.fingerprint, one.as_stored):
                merged[name] = attrs.evolve(one, message=state[name], fingerprint=seen)
            elif name in state or unwanted.isdisjoint([name, one.row.id]):
                merged[name] = one
        if not is_first:
            in_states_order = iter([name for name in state if name in merged])
            order = [next(in_states_order) if name in state else name for name in merged]
            merged = {name: merged[name] for name in order}
        after = _ledger(ledger["thread_id"], ledger["lineage"], ledger["floor"], merged)
        return {name: one.message for name, one in merged.items()}, after

    def _unwanted(self, floor: str | None) -> set[str]:
        """Return the ids of what a state that lacks it should not be given."""
        unwanted = {name for row in self._rows for name in row.meta.get(HIDDEN, ())}
        ids = [row.id for row in self._rows]
        for at, row in enumerate(self._rows):
            if FIRST_KEPT in row.meta:
                # A context keeps the opening system messages under a summary. LangChain does not.
                end = ids.index(row.meta[FIRST_KEPT]) if row.meta[FIRST_KEPT] in ids else at
                unwanted.update(ids[:at], ids[at + 1 : end])
            elif row.id == floor:
                # These were outside the window when the graph began.
                unwanted.update(one.id for one in self._rows[:at] if THROUGH not in one.meta)
        return unwanted


def _ledger(thread_id: str, lineage: str, floor: str | None, loaded: dict[str, _Loaded]) -> Ledger:
    ends = {name: one.row.meta.get(THROUGH, one.row.id) for name, one in loaded.items()}
    return {
        "thread_id": thread_id,
        "lineage": lineage,
        "floor": floor,
        "seen": {name: one.fingerprint for name, one in loaded.items()},
        "borrowed": [name for name, one in loaded.items() if one.as_stored is None],
        "ends": {name: end for name, end in ends.items() if end != name},
    }
