"""A checkpointer for LangGraph. Needs the `[langgraph]` extra."""

import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from anyio import to_thread

from ..._core.retry import Retry
from ..._store import Store
from ..._transport.protocol import Authority, Transport
from .._blocking import block_on
from .._conversation import LruCache, digest, needs_extra
from .._conversation.clients import Client, checkpoint_store

with needs_extra("langgraph"):
    from langchain_core.runnables import RunnableConfig
    from langgraph.checkpoint.base import (
        BaseCheckpointSaver,
        ChannelVersions,
        Checkpoint,
        CheckpointMetadata,
        CheckpointTuple,
        DeltaChannelHistory,
        get_checkpoint_id,
        get_checkpoint_metadata,
    )
    from langgraph.checkpoint.serde.base import CipherProtocol, SerializerProtocol
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    from ._chunks import Chunks, split
    from ._log import FIRST_READ, CheckpointLog, LogState
    from ._outbox import Outboxes, run_of
    from ._reader import CheckpointReader, config_for, is_built_on_its_parent
    from ._rows import Entries, SavedRecord
    from ._window import LogWindow

__all__ = ["MemoryLayerSaver"]

T = TypeVar("T")

_PREFIX = "langgraph-"
_REMEMBERED_THREADS = 512
_DEFAULT_RETRY = Retry()


class MemoryLayerSaver(BaseCheckpointSaver[Any], Client):
    """A checkpointer that keeps each user's checkpoints in the workspace `<workspace>.checkpoints`.

    Checkpoints are in no thread list, transcript or recall. A grant's scope must include that
    workspace, and `Store.delete_workspace` erases it too. Checkpoints share their unchanged bytes,
    also with `serde=EncryptedSerializer(...)`, which encrypts all that is stored. `verify` is as
    for a `Store`. Share one saver, and its `using` copies, among tasks and threads.

    A run's checkpoints are all stored before it returns. A process that is killed loses the steps
    of its last few round trips, or none with `durability="sync"`. If a thread is deleted during a
    run, or the database is restored from an older copy, the run stores its state afresh. It raises
    `StaleHistoryError` instead if its `DeltaChannel` was built on the checkpoints that are gone.

    LangGraph's beta `TranscriptChannel` is not supported, and LangGraph says so when it saves.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        workspace: str,
        authority: Authority | None = None,
        retry: Retry = _DEFAULT_RETRY,
        verify: bool = True,
        serde: SerializerProtocol | None = None,
    ) -> None:
        BaseCheckpointSaver.__init__(self, serde=serde)
        Client.__init__(self, transport, workspace=workspace, authority=authority, retry=retry)
        # Copies from `using` share these three.
        self._any_store = Store(transport, workspace=workspace, retry=retry, verify=verify)
        self._log_states = LruCache[LogState](_REMEMBERED_THREADS)
        self._outboxes = Outboxes()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Return the checkpoint that `config` names, or else the latest of its thread."""
        return await self._read(self._log(config), lambda reader: reader.get_tuple(config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """Yield a thread's checkpoints, newest first, or with no `config` those of every thread."""
        place = (config or {}).get("configurable", {})
        wanted = place.get("checkpoint_ns"), place.get("checkpoint_id")
        before_id = get_checkpoint_id(before) if before else None

        def search(reader: CheckpointReader) -> tuple[CheckpointReader, Sequence[SavedRecord]]:
            return reader, [*itertools.islice(reader.search(*wanted, before_id, filter), limit)]

        for log in [self._log(config)] if config and "thread_id" in place else await self._logs():
            if limit is not None and limit <= 0:
                return
            needs_all = limit is None and not any(wanted)
            reader, found = await self._read(log, search, None if needs_all else FIRST_READ)
            limit = None if limit is None else limit - len(found)
            for record in found:
                yield await to_thread.run_sync(reader.load, record)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, and return the config that names it."""
        fields = {name: value for name, value in checkpoint.items() if name != "channel_values"}
        values = [
            ("checkpoint", fields),
            ("metadata", get_checkpoint_metadata(config, metadata)),
            *checkpoint["channel_values"].items(),
        ]
        place, parent_id = config["configurable"], get_checkpoint_id(config)
        namespace = place.get("checkpoint_ns", "")
        entries = self._entries(config, checkpoint["id"], values, parent_id=parent_id)
        # Outside a run, as when a history is copied, the parent may be yet to come.
        if parent_id and run_of(config) and is_built_on_its_parent(metadata):
            entries.parents.add((namespace, parent_id))
        await self._outboxes.send(config, entries, self._log(config).append)
        return config_for(str(place["thread_id"]), namespace, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Store what a task wrote after the checkpoint that `config` names."""
        checkpoint_id = config["configurable"]["checkpoint_id"]
        entries = self._entries(config, checkpoint_id, writes, task_id=task_id, task_path=task_path)
        await self._outboxes.send(config, entries, self._log(config).append)

    async def adelete_thread(self, thread_id: str) -> None:
        """Erase a thread's checkpoints and writes. A transcript of the same id stays."""
        await self._log_of(thread_id).delete()

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy every checkpoint and write of one thread to another."""
        target = self._log_of(target_thread_id)
        await self._log_of(source_thread_id).copy_to(target, str(target_thread_id))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Erase all but each namespace's latest checkpoint, or with `"delete"` that one too.

        Ancestors that a `DeltaChannel` is rebuilt from stay. Runs may go on meanwhile.
        """
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}")
        for log in map(self._log_of, _as_text("thread_ids", thread_ids)):
            if strategy == "delete":
                await log.delete()
            else:
                await log.erase(lambda window: self._reader(window).outdated())

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Erase the checkpoints whose metadata has one of these `run_id`s. Reads every thread."""
        doomed = set(_as_text("run_ids", run_ids))
        for log in await self._logs() if doomed else ():
            await log.erase(lambda window: self._reader(window).of_runs(doomed))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """Return the writes and the last whole value from which each `DeltaChannel` is rebuilt."""
        return await self._read(
            self._log(config),
            lambda reader: reader.get_delta_channel_history(config=config, channels=channels),
        )

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Return a channel's next version: a number, or text if another saver began the thread."""
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}"
        return (current or 0) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The synchronous `aget_tuple`."""
        return block_on(self.aget_tuple(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The synchronous `alist`."""
        found = self.alist(config, filter=filter, before=before, limit=limit)

        async def take() -> CheckpointTuple | None:
            return await anext(found, None)

        while checkpoint := block_on(take()):
            yield checkpoint

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """The synchronous `aput`."""
        return block_on(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """The synchronous `aput_writes`."""
        block_on(self.aput_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        """The synchronous `adelete_thread`."""
        block_on(self.adelete_thread(thread_id))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The synchronous `acopy_thread`."""
        block_on(self.acopy_thread(source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """The synchronous `aprune`."""
        block_on(self.aprune(thread_ids, strategy=strategy))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """The synchronous `adelete_for_runs`."""
        block_on(self.adelete_for_runs(run_ids))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """The synchronous `aget_delta_channel_history`."""
        return block_on(self.aget_delta_channel_history(config=config, channels=channels))

    def _entries(
        self,
        config: RunnableConfig,
        checkpoint_id: str,
        values: Iterable[tuple[str, Any]],
        **details: Any,
    ) -> Entries:
        place = config["configurable"]
        address = str(place["thread_id"]), place.get("checkpoint_ns", ""), checkpoint_id
        serde, _ = self._serde_and_cipher()
        chunks: Chunks = {}
        trees = [(name, split(*serde.dumps_typed(value), chunks)) for name, value in values]
        size = sum(map(len, chunks.values()))
        return Entries([SavedRecord(os.urandom(8), *address, trees, size, **details)], chunks)

    async def _read(
        self,
        log: CheckpointLog,
        ask: Callable[[CheckpointReader], T],
        size: int | None = FIRST_READ,
    ) -> T:
        return await log.read(lambda window: ask(self._reader(window)), size)

    def _reader(self, window: LogWindow) -> CheckpointReader:
        return CheckpointReader(window, self.serde)

    def _serde_and_cipher(self) -> tuple[SerializerProtocol, CipherProtocol | None]:
        # Ciphertexts share no chunks, so the cipher is applied to whole rows instead of to values.
        if type(self.serde) is EncryptedSerializer:
            return self.serde.serde, self.serde.cipher
        return self.serde, None

    def _log(self, config: RunnableConfig) -> CheckpointLog:
        return self._log_of(config["configurable"]["thread_id"])

    def _log_of(self, thread_id: object) -> CheckpointLog:
        # LangGraph takes any id, and the server's routes do not.
        return self._named_log(_PREFIX + digest(str(thread_id)))

    def _named_log(self, name: str) -> CheckpointLog:
        key = self._api.workspace, self._api.authority, name
        self._log_states.keep(key, state := self._log_states.get(key, LogState))
        return CheckpointLog(self._store(), name, self._serde_and_cipher()[1], state)

    def _store(self) -> Store:
        workspace, authority = self._api.workspace, self._api.authority
        return checkpoint_store(self._any_store.using(workspace=workspace, authority=authority))

    async def _logs(self) -> Iterable[CheckpointLog]:
        threads = self._store().list_threads(include_archived=True, max_items=None)
        names = [thread.id async for thread in threads if thread.id.startswith(_PREFIX)]
        return map(self._named_log, names)


def _as_text(name: str, ids: Iterable[object]) -> Sequence[str]:
    if isinstance(ids, str):
        raise ValueError(f"{name} must be a list, not a string")
    return [str(one) for one in ids]
