"""One LangGraph thread, with all its namespaces, as an append-only log in one server thread.

*Chunks.* A row holds one record and those of its chunks that the writer does not know to be stored.
The rest it borrows from earlier rows, which keeps the log's growth in step with the conversation's.

*Segments.* So that a reader need not go back to the start, a writer begins a new segment once the
current one is several times the size of the state: it writes a mark and borrows nothing from before
it. The copies that this makes are a fixed share of the log. The mark tells a reader which
checkpoints the earlier rows may be about, so it knows when to stop.

*Eras.* Rows that others borrow from cannot simply be deleted. To erase checkpoints, raise the era
in the thread's title, copy what stays into the new era, and then delete the rows of older ones.
Nobody borrows across eras.

*Checking.* A writer that has borrowed reads the thread's record afterwards. A `LogVersion` other
than the one that it expects shows another writer, an erasure or a restored database. The writer
then reads the log, and writes the record again, whole, unless all of it is there. So a record that
lacks a chunk was never acknowledged, and readers pass over it.

*Takeovers.* After a restore, another writer could bring the count of rows back to just what the
first one expects. So a writer that goes on from another's row first puts a random token in the
thread's metadata, which is part of the version. Each row's id begins with its writer's.
"""

import contextlib
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
from anyio import to_thread
from langgraph.checkpoint.serde.base import CipherProtocol

from ..._errors import NotFoundError, StaleHistoryError
from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import logger, one_per_loop
from ._coalescing import Coalescer
from ._rows import Address, Entries, LogRow, SavedRecord, SegmentMark, decode, encode
from ._segment import LogVersion, Segment, last_segment
from ._window import LogWindow, WindowTooShortError

T = TypeVar("T")

FIRST_READ = 64
# A segment's mark names the row before it, and other writers may have added a few.
_SPARE_ROWS = 4
# In base64, this is within one of the Store's requests, which any proxy passes.
_MAX_ROW_BYTES = 170_000
_ERA = "era "
_TAKEOVER = "langgraph_takeover"


class LogState:
    """What a saver keeps of a log between calls. It holds none of the graph's state."""

    def __init__(self) -> None:
        self.segment: Segment | None = None
        self.writer_id = secrets.token_hex(8)

    def coalescer(self, purpose: str) -> Coalescer[Any, Any]:
        # A synchronous call may be holding up another loop, so no two loops share one.
        return one_per_loop((self, purpose), Coalescer)


@attrs.frozen
class CheckpointLog:
    """The requests that read and write one log.

    Concurrent reads share one load, and concurrent writes share one append. Decoding runs in
    worker threads, so that a long log does not hold up the event loop.
    """

    store: Store
    name: str
    cipher: CipherProtocol | None
    state: LogState

    async def read(self, ask: Callable[[LogWindow], T], size: int | None = FIRST_READ) -> T:
        """Return the answer to a question, from `size` rows or as many more as it needs."""
        window, answer = await self._read(ask, size)
        if window.damaged:
            # An erasure may have moved the chunks between two pages of that read.
            window, answer = await self._read(ask, size)
        if window.damaged:
            logger.warning("checkpoints %s lack data; left out", sorted(window.damaged))
        return answer

    async def append(self, entries: Entries) -> None:
        if entries.records:
            await self.state.coalescer("writes").join(entries, self._append_all)

    async def copy_to(self, target: "CheckpointLog", thread_id: str) -> None:
        copies = await self.read(lambda window: _copies(window, set()), size=None)
        copies.records = [record._replace(thread_id=thread_id) for record in copies.records]
        await target.append(copies)

    async def erase(self, choose: Callable[[LogWindow], set[Address]]) -> None:
        """Erase the checkpoints that `choose` names, with their writes."""
        window, doomed = await self._read(choose, size=None)
        version = await self._read_version()
        eras = {row.era for row in window.rows.values()}
        # Rows of an earlier era are left by an erasure that was cut short.
        if version is None or (not doomed and eras <= {version.era}):
            return
        era = max(eras | {version.era}) + 1
        await self.store.rename_thread(self.name, f"{_ERA}{era}")
        window, kept = await self._read(lambda window: _copies(window, doomed), size=None)
        await self.append(kept)
        old = [name for name, row in window.rows.items() if row.era < era]
        await self.store.remove_messages(self.name, old)

    async def delete(self) -> None:
        await self.store.delete_thread(self.name)
        self.state.segment = None

    async def _read_version(self) -> LogVersion | None:
        if (thread := await self.store.get_thread(self.name)) is None:
            return None
        _, _, era = (thread.title or "").partition(_ERA)
        takeover = thread.metadata.get(_TAKEOVER)
        return LogVersion(thread.created_at, int(era or 0), thread.message_count, takeover)

    async def _read(
        self, ask: Callable[[LogWindow], T], size: int | None = FIRST_READ
    ) -> tuple[LogWindow, T]:
        while True:
            window: LogWindow = await self.state.coalescer("reads").join(size, self._load)
            with contextlib.suppress(WindowTooShortError):
                return window, await to_thread.run_sync(ask, window)
            size = 2 * len(window.rows)

    async def _load(self, sizes: list[int | None]) -> LogWindow:
        """Return at least that many rows, and all of the last segment."""
        known = self.state.segment.rows if self.state.segment else 0
        size = None if None in sizes else max(known + _SPARE_ROWS, *filter(None, sizes))
        version, rows, margin = await self._read_version(), dict[str, LogRow](), _SPARE_ROWS
        while True:
            messages = await self.store.load_history(self.name, window=size) if version else []
            rows = await to_thread.run_sync(self._decoded, messages, rows)
            with contextlib.suppress(WindowTooShortError):
                is_whole = size is None or len(rows) < size
                window = await to_thread.run_sync(LogWindow, rows, is_whole)
                self.state.segment = await to_thread.run_sync(last_segment, window, version)
                return window
            # The oldest row read says how far back its own segment starts.
            size = len(rows) + rows[messages[0].id].position + margin
            margin = size

    def _decoded(self, messages: list[ChatMessage], known: dict[str, LogRow]) -> dict[str, LogRow]:
        return {one.id: known.get(one.id) or decode(one, self.cipher) for one in messages}

    async def _append_all(self, waiting: list[Entries]) -> None:
        entries = Entries()
        for one in waiting:
            entries.add(one)
        entries.parents -= {r.address for r in entries.records if r.task_id is None}
        try:
            orphans = await self._append(entries)
        except StaleHistoryError:
            # The log was deleted while they were on their way, so they count as deleted with it.
            self.state.segment = None
            return
        if orphans:
            self.state.segment = None
            await self.store.remove_messages(self.name, orphans)
            raise StaleHistoryError(
                entries.records[0].thread_id,
                "the checkpoints that this run's DeltaChannel builds on have been erased, or lost "
                "in a restore of the database; run the graph again",
            )

    async def _append(self, entries: Entries) -> list[str]:
        """Store the entries. If a parent is missing, return the new rows' ids for removal."""
        segment, mark = await self._open_segment(entries)
        new = [chunk for name, chunk in entries.chunks.items() if name not in segment.stored]
        ids = await self._write(segment, entries.records, new, mark)
        if len(new) == len(entries.chunks) and not entries.parents:
            return []
        if entries.parents <= segment.checkpoints and await self._read_version() == segment.version:
            return []
        window, has_parents = await self._read(lambda w: all(map(w.checkpoint, entries.parents)))
        if not has_parents:
            return ids
        now = self.state.segment or Segment(None)
        is_there = now.era == segment.era and window.rows.keys() >= set(ids)
        if not (is_there and entries.chunks.keys() <= now.stored):
            await self._write(now, entries.records, list(entries.chunks.values()), None)
        return []

    async def _open_segment(self, entries: Entries) -> tuple[Segment, SegmentMark | None]:
        """Return the segment to write in and, if it is a new one, its mark."""

        def has_room(segment: Segment) -> bool:
            new = entries.chunks.keys() - segment.stored
            return not segment.is_full(sum(len(entries.chunks[name]) for name in new))

        if (segment := self.state.segment) and has_room(segment):
            return segment, None
        window, highest = await self._read(LogWindow.highest)
        segment = self.state.segment or Segment(None)
        if has_room(segment) or not window.rows:
            return segment, None
        segment = Segment(segment.version, len(highest), last_row_id=segment.last_row_id)
        self.state.segment = segment
        return segment, SegmentMark(next(reversed(window.rows)), highest)

    async def _write(
        self,
        segment: Segment,
        records: list[SavedRecord],
        chunks: list[bytes],
        mark: SegmentMark | None,
    ) -> list[str]:
        rows: list[LogRow] = []
        for batch, record in _lay_out(chunks, records):
            rows.append(LogRow(segment.era, segment.rows + len(rows), batch, record, mark))
            mark = None
        by_id = {f"{self.state.writer_id}-{secrets.token_hex(8)}": row for row in rows}
        messages = [encode(name, row, self.cipher) for name, row in by_id.items()]
        await self._take_over(segment)
        await self.store.append_messages(self.name, messages)
        segment.add_written(by_id)
        return list(by_id)

    async def _take_over(self, segment: Segment) -> None:
        """Change the log's version, if another writer wrote its last row."""
        last, token = segment.last_row_id, secrets.token_hex(8)
        if segment.version and last and not last.startswith(self.state.writer_id):
            with contextlib.suppress(NotFoundError):
                await self.store.update_thread(self.name, metadata={_TAKEOVER: token})
            segment.version = segment.version._replace(takeover=token)


def _copies(window: LogWindow, without: set[Address]) -> Entries:
    kept = [r for r in window.all_records() if r.address not in without and window.is_intact(r)]
    return Entries([record._replace(is_copy=True) for record in kept], window.chunks_of(kept))


def _lay_out(
    chunks: list[bytes], records: list[SavedRecord]
) -> list[tuple[list[bytes], SavedRecord | None]]:
    """Return each row's share. No record comes before a chunk, so a write cut short is harmless."""
    batches: list[list[bytes]] = [[]]
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > _MAX_ROW_BYTES:
            batches.append([])
            size = len(chunk)
        batches[-1].append(chunk)
    last = batches.pop()
    with_records = [(last if at == 0 else [], record) for at, record in enumerate(records)]
    return [*((batch, None) for batch in batches), *with_records]
