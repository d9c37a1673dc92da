"""One LangGraph thread, with all its namespaces, as an append-only log in one server thread.

*Chunks.* A row holds one record and those of its chunks that the writer does not know to be stored.
The rest it borrows from earlier rows, which keeps the log's growth in step with the conversation's.

*Segments.* So that a reader need not go back to the start, a writer begins a new segment once the
current one is several times the size of the state: it writes a mark and borrows nothing from before
it. The copies that this makes are a fixed share of the log. The mark tells a reader which
checkpoints the earlier rows may be about, so it knows when to stop.

*Eras.* Rows that others borrow from cannot simply be deleted. To erase checkpoints, raise the era
in the thread's title, copy what stays into the new era, and then delete the rows of older ones.
Nobody borrows across eras, and a writer that has borrowed reads the thread's record afterwards. If
the era has changed, or the thread was deleted, it writes the record again, whole. So a record that
lacks a chunk was never acknowledged, and readers pass over it.
"""

import contextlib
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple, TypeVar

import attrs
from langgraph.checkpoint.serde.base import CipherProtocol

from ..._core.retry import logger
from ..._errors import StaleHistoryError
from ..._store import Store
from .chunks import Chunks, name_of
from .rows import Address, Mark, Record, Row, decode, encode
from .window import TooShortError, Window

T = TypeVar("T")

_FIRST_READ = 64
# In base64, this passes a proxy's usual limit of 1 MiB.
_MAX_ROW_BYTES = 500_000
# What a row costs a reader beside its chunks, and what a namespace costs a mark, in bytes.
_ROW_COST, _NAMESPACE_COST = 1000, 100
_SMALLEST_SEGMENT = 64_000
_SEGMENT_TO_STATE = 3
_ERA = "era "


class Stamp(NamedTuple):
    """Changes whenever rows may have been deleted."""

    created_at: datetime
    era: int


@attrs.define
class Segment:
    """What a writer knows of the log's last segment. `stamp` is None if there was no log."""

    stamp: Stamp | None
    namespaces: int = 0
    stored: set[bytes] = attrs.Factory(set)
    rows: int = 0
    cost: int = 0
    largest_record: int = 0

    @property
    def era(self) -> int:
        return self.stamp.era if self.stamp else 0

    @property
    def is_full(self) -> bool:
        restart_cost = self.largest_record + self.namespaces * _NAMESPACE_COST
        return self.cost > _SMALLEST_SEGMENT + _SEGMENT_TO_STATE * restart_cost

    def add(self, row: Row) -> None:
        self.rows += 1
        self.cost += _ROW_COST + sum(map(len, row.chunks))
        self.largest_record = max(self.largest_record, row.record.size if row.record else 0)
        if row.era == self.era:
            self.stored.update(map(name_of, row.chunks))


@attrs.define
class Memory:
    """What a saver keeps of a log between calls. It holds none of the state itself."""

    segment: Segment | None = None


@attrs.frozen
class Log:
    store: Store
    name: str
    cipher: CipherProtocol | None
    memory: Memory

    async def read(self, ask: Callable[[Window], T]) -> T:
        """Return the answer to a question, having read only as far back as it needs."""
        window, answer = await self._read(ask)
        if window.damaged:
            # An erasure may have moved the chunks between two pages of that read.
            window, answer = await self._read(ask)
        if window.damaged:
            logger.warning("checkpoints %s lack data; left out", sorted(window.damaged))
        return answer

    async def append(self, records: list[Record], chunks: Chunks) -> None:
        """Store records, given every chunk that they name."""
        try:
            await self._append(records, chunks)
        except StaleHistoryError:
            # The log was deleted while they were on their way, so they count as deleted with it.
            self.memory.segment = None

    async def _append(self, records: list[Record], chunks: Chunks) -> None:
        segment, mark = await self._open_segment()
        new = [chunk for name, chunk in chunks.items() if name not in segment.stored]
        await self._write(segment, records, new, mark)
        if len(new) == len(chunks):
            return
        stamp = await self._stamp()
        if stamp is None or stamp != segment.stamp:
            self.memory.segment = segment = Segment(stamp)
            await self._write(segment, records, list(chunks.values()), None)

    async def copy_to(self, target: "Log", thread_id: str) -> None:
        records, chunks = await self.read(lambda window: _copies(window, set()))
        await target.append([record._replace(thread_id=thread_id) for record in records], chunks)

    async def erase(self, choose: Callable[[Window], set[Address]]) -> None:
        """Erase the checkpoints that `choose` names, with their writes."""
        window, doomed = await self._read(choose, size=None)
        stamp = await self._stamp()
        eras = {row.era for row in window.rows.values()}
        # Rows of an earlier era are left by an erasure that was cut short.
        if stamp is None or (not doomed and eras <= {stamp.era}):
            return
        era = max(eras | {stamp.era}) + 1
        await self.store.rename_thread(self.name, f"{_ERA}{era}")
        window, kept = await self._read(lambda window: _copies(window, doomed), size=None)
        await self.append(*kept)
        old = [name for name, row in window.rows.items() if row.era < era]
        await self.store.remove_messages(self.name, old)

    async def delete(self) -> None:
        await self.store.delete_thread(self.name)
        self.memory.segment = None

    async def _stamp(self) -> Stamp | None:
        if (thread := await self.store.get_thread(self.name)) is None:
            return None
        _, _, era = (thread.title or "").partition(_ERA)
        return Stamp(thread.created_at, int(era or 0))

    async def _read(
        self, ask: Callable[[Window], T], size: int | None = _FIRST_READ
    ) -> tuple[Window, T]:
        stamp = await self._stamp()
        while True:
            messages = await self.store.load_history(self.name, window=size) if stamp else []
            rows = {message.id: decode(message, self.cipher) for message in messages}
            with contextlib.suppress(TooShortError):
                window = Window(rows, whole=size is None or len(rows) < size)
                answer = ask(window)
                self.memory.segment = _last_segment(window, stamp)
                return window, answer
            # The oldest row read says how far back its own segment starts.
            size = len(rows) + max(len(rows), rows[messages[0].id].position + _FIRST_READ)

    async def _open_segment(self) -> tuple[Segment, Mark | None]:
        """Return the segment to write in and, if it is a new one, its mark."""
        segment = self.memory.segment
        if segment is not None:
            if not segment.is_full:
                return segment, None
            segment.cost = 0  # Lets other calls go on using it, so that one alone starts the next.
        window, highest = await self._read(Window.highest)
        segment = self.memory.segment or Segment(None)
        if not segment.is_full:
            return segment, None
        self.memory.segment = segment = Segment(segment.stamp, len(highest))
        return segment, Mark(next(reversed(window.rows)), highest)

    async def _write(
        self, segment: Segment, records: list[Record], chunks: list[bytes], mark: Mark | None
    ) -> None:
        rows: list[Row] = []
        for batch, record in _lay_out(chunks, records):
            rows.append(Row(segment.era, segment.rows + len(rows), batch, record, mark))
            mark = None
        await self.store.append_messages(self.name, [encode(row, self.cipher) for row in rows])
        for row in rows:
            segment.add(row)


def _last_segment(window: Window, stamp: Stamp | None) -> Segment:
    segment = Segment(stamp, len(window.mark.highest) if window.mark else 0)
    start = list(window.rows).index(window.mark.through) + 1 if window.mark else 0
    for row in list(window.rows.values())[start:]:
        segment.add(row)
    return segment


def _copies(window: Window, without: set[Address]) -> tuple[list[Record], Chunks]:
    kept = [r for r in window.all_records() if r.address not in without and window.is_intact(r)]
    return [record._replace(is_copy=True) for record in kept], window.chunks_of(kept)


def _lay_out(chunks: list[bytes], records: list[Record]) -> list[tuple[list[bytes], Record | None]]:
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
