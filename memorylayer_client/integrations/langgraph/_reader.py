"""A window of a log, in LangGraph's terms."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol

from ._rows import Address, SavedRecord
from ._window import LogWindow

# The metadata's key for those `DeltaChannel`s whose value a checkpoint lacks.
_DELTA_CHANNELS = "counters_since_delta_snapshot"


def is_built_on_its_parent(metadata: Mapping[str, Any]) -> bool:
    """Whether a checkpoint needs its ancestors. A thread's first has the step -1."""
    return bool(metadata.get(_DELTA_CHANNELS)) and metadata.get("step", -1) >= 0


def config_for(thread_id: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": place}


class CheckpointReader(BaseCheckpointSaver[int]):
    """Answers LangGraph's questions from rows that have been read.

    It is a saver itself, so that LangGraph's own walk through ancestors needs no requests.
    """

    def __init__(self, window: LogWindow, serde: SerializerProtocol) -> None:
        super().__init__(serde=serde)
        self._window = window

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = config["configurable"]
        found = self.search(place.get("checkpoint_ns", ""), place.get("checkpoint_id"))
        return next(map(self.load, found), None)

    def search(
        self,
        namespace: str | None,
        checkpoint_id: str | None = None,
        before: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Iterator[SavedRecord]:
        """Yield the checkpoints that match, newest first, each with all its writes at hand."""
        if namespace is not None and checkpoint_id and not before:
            found: Iterator[SavedRecord] = filter(
                None, [self._window.checkpoint((namespace, checkpoint_id))]
            )
        else:
            found = self._window.checkpoints(namespace, before)
        for record in found:
            if (checkpoint_id or record.checkpoint_id) == record.checkpoint_id and all(
                self._metadata(record).get(key) == value for key, value in (metadata or {}).items()
            ):
                self._window.writes(record.address)
                yield record

    def load(self, record: SavedRecord) -> CheckpointTuple:
        values = [
            (name, self.serde.loads_typed(data)) for name, data in self._window.values(record)
        ]
        (_, checkpoint), (_, metadata), *channels = values
        checkpoint["channel_values"] = dict(channels)
        place, parent_id = (record.thread_id, record.namespace), record.parent_id
        return CheckpointTuple(
            config_for(*place, record.checkpoint_id),
            checkpoint,
            metadata,
            config_for(*place, parent_id) if parent_id else None,
            self._pending_writes(record.address),
        )

    def of_runs(self, run_ids: Collection[str]) -> set[Address]:
        found = self._window.checkpoints(None)
        return {r.address for r in found if str(self._metadata(r).get("run_id")) in run_ids}

    def outdated(self) -> set[Address]:
        """Return every checkpoint that the latest one of its namespace can do without."""
        checkpoints = list(self._window.checkpoints(None))
        outdated = {record.address for record in checkpoints}
        for latest in {record.namespace: record for record in reversed(checkpoints)}.values():
            # A DeltaChannel is rebuilt from its writes, back to the last ancestor with its value.
            lacking = set(self._metadata(latest).get(_DELTA_CHANNELS) or ())
            needed: SavedRecord | None = latest
            while needed:
                outdated.discard(needed.address)
                lacking -= {name for name, _ in needed.values[2:]}
                if not (lacking and needed.parent_id):
                    break
                needed = self._window.checkpoint((needed.namespace, needed.parent_id))
        return outdated

    def _metadata(self, record: SavedRecord) -> Any:
        ((_, data),) = self._window.values(record._replace(values=record.values[1:2]))
        return self.serde.loads_typed(data)

    def _pending_writes(self, address: Address) -> list[tuple[str, str, Any]]:
        slots: dict[tuple[str, int], tuple[str, str, tuple[str, bytes]]] = {}
        for record in self._window.writes(address):
            for position, (channel, data) in enumerate(self._window.values(record)):
                slot = record.task_id or "", WRITES_IDX_MAP.get(channel, position)
                # An error, an interrupt or a resume replaces the last one. Other writes stand.
                if channel in WRITES_IDX_MAP or slot not in slots:
                    slots[slot] = record.task_path, channel, data
        in_order = sorted(slots.items(), key=lambda item: (item[1][0], item[0]))
        return [
            (task_id, channel, self.serde.loads_typed(data))
            for (task_id, _), (_, channel, data) in in_order
        ]
