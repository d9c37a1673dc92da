"""Carrying out the plan: one request at a time, with each outcome recorded before the next."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import anyio
import attrs

from .._core.quirks import APPEND_REFUSAL, is_missing_thread, is_refused_append
from .._core.retry import is_transient, never_ran, retrying
from .._errors import (
    MemoryLayerError,
    PayloadTooLargeError,
    ServerError,
    StaleHistoryError,
    TransportError,
)
from .._threads.records import revive_thread
from .drafts import SUSPICIOUS_REFUSALS, id_for
from .knowledge import Knowledge
from .memory import ThreadMemory
from .plan import next_step
from .rows.codec import encode_row, with_id
from .rows.marks import UNMARKED
from .rows.row import Row
from .situation import Situation
from .steps import Append, Commit, Delete, Done, Draft, Progress, Read, ReadEarlier, Stale, Wanted
from .table import BATCH_BYTES, BATCH_ROWS, MAX_PAGE, Listing, Receipt, Table

# More steps than this with nothing gained count as a failure, whatever the server keeps doing.
_MAX_IDLE_STEPS = 60


class _Outgoing(NamedTuple):
    draft: Draft
    row_id: str
    body: bytes


_Batch = list[_Outgoing]


@attrs.define(eq=False, repr=False)
class Loop:
    """One call's work on one thread. `receipt` is that of its last append."""

    table: Table
    wanted: Wanted
    known: Knowledge
    memory: ThreadMemory
    call: Progress
    origin: str | None = None
    strict: bool = True
    receipt: Receipt | None = None
    _row_limit: int | None = None
    _bodies: dict[str, bytes] = attrs.Factory(dict)
    _refused: _Batch = attrs.Factory(list)
    _gains: set[tuple[str, object]] = attrs.Factory(set)
    _failure: list[MemoryLayerError] = attrs.Factory(list)
    _final: BaseException | None = None
    _paid_for_drop: bool = False

    async def run(self) -> Done:
        """The retry policy covers all of the call's requests, and starts afresh after each gain."""
        label = f"writing to thread {self.table.thread_id!r}"
        while True:
            if done := await retrying(self.table.api.retry, label, self._advance, self._may_repeat):
                return done

    def _may_repeat(self, error: BaseException) -> bool:
        # An append finds its thread missing only if that is deleted or rolled back in mid-request.
        return error is not self._final and (is_transient(error) or is_missing_thread(error))

    async def _advance(self) -> Done | None:
        """Take steps until the call is done. Return None if one fails after a gain."""
        if self._failure:
            raise self._failure.pop()
        gains, steps = len(self._gains), 0
        while steps < _MAX_IDLE_STEPS * (1 + len(self._gains) - gains):
            steps += 1
            now = Situation(self.wanted, self.known, self.call, self.memory)
            try:
                match step := next_step(now):
                    case Done():
                        return step
                    case Append():
                        await self._append(step.drafts, now)
                    case Read() | ReadEarlier():
                        await self._read(step)
                    case Commit():
                        await self._commit(describe=step.describe)
                    case Delete():
                        await self._delete(step)
                    case Stale():
                        raise StaleHistoryError(self.table.thread_id, step.reason)
            except MemoryLayerError as error:
                if len(self._gains) == gains:
                    raise
                self._failure.append(error)  # It is the first of the next budget.
                return None
        raise TransportError(f"thread {self.table.thread_id!r} keeps changing under this call")

    async def _read(self, step: Read | ReadEarlier) -> None:
        table, known, call = self.table.without_retries(), self.known, self.call
        if known.floor is None:
            call.read_ranges.clear()  # What they showed has been forgotten.
        if isinstance(step, ReadEarlier):
            found = await table.before(known.floor, known.depth, step.limit)
            if known.floor is not None:
                self._gains.add(("read down to", found.floor))
        else:
            found = await table.span(step.floor, step.limit or MAX_PAGE)
            if step.limit is None and found.ceiling is not None:
                known.doubt_from(step.floor)  # So that it goes on to the end.
                self._gains.add(("read up to", found.ceiling))
        call.answered = True
        if known.took_listing(found):
            call.read_ranges.append((found.floor, found.ceiling))
            self._claim_refused_rows(found)

    def _claim_refused_rows(self, found: Listing) -> None:
        """A batch that is refused part-way leaves its first rows behind, uncounted."""
        batch, self._refused = self._refused, []
        if batch and not self.known.ends_regularly:
            times = {row.id: row.time for row in found.rows}
            first = times.get(batch[0].row_id)
            if first and first != times.get(batch[-1].row_id):
                self._claim([row for row in batch if times.get(row.row_id) == first])

    async def _commit(self, *, describe: bool) -> None:
        # The server commits the connection that all requests share after any write.
        table = self.table.without_retries()
        if not describe:
            await table.delete("commit")  # There is no such row, so nothing else changes.
        elif record := await revive_thread(table.api, table.thread_id):
            self.memory.owner, expiry = record
            if expiry and expiry <= datetime.now(UTC):
                detail = f"{APPEND_REFUSAL}: the thread expired at {expiry:%Y-%m-%d %H:%M} UTC; "
                detail += "delete it to use its id again"
                self._final = ServerError(500, detail, "POST", f"/v1/threads/{table.thread_id}")
                raise self._final
        self.call.described |= describe
        self.known.took_commit()
        self.known.doubt_from(self.known.end(wide=True))

    async def _delete(self, step: Delete) -> None:
        known, call, view = self.known, self.call, self.known.view
        if undone := call.deleted.keys() & {row.key for row in step.rows}:
            call.deleted = {key: row for key, row in call.deleted.items() if key not in undone}
            raise TransportError(f"thread {self.table.thread_id!r}: the server undid a delete")
        call.deleting.update(row.message_id for row in step.rows)
        for row in step.rows:
            is_live = view.live.get(row.message_id) is row
            try:
                was_there = await self.table.delete(row.id)
            except BaseException as error:
                if not never_ran(error):
                    self.memory.spend(row.id)
                    if is_live:
                        call.removed[row.message_id] = None
                if not is_live:
                    call.read_ranges.clear()  # By the next try, the id may be a live row's.
                raise
            known.took_delete(row)
            call.deleted[row.key] = row
            self._gains.add(("deleted", row.key))
            if is_live:
                call.gone.add(row.message_id)
                if was_there:
                    call.removed[row.message_id] = None
                else:
                    known.doubt_from(row.index)  # It may have been updated.
        if call.verify:
            call.read_ranges.clear()

    async def _append(self, drafts: list[Draft], now: Situation) -> None:
        call = self.call
        for draft in drafts:  # All input is checked before the first write.
            message = draft.message
            if not draft.is_copy and message.id not in self._bodies:
                body = encode_row(message, "", origin=self.origin, strict=self.strict)
                self._bodies[message.id] = body
            call.careful |= draft.mark is not UNMARKED
            if draft.over:
                call.based_on[message.id] = draft.over.key
                if draft.is_moved:
                    call.moving.add(draft.over.key)
        if call.refusals or call.acknowledged:
            await self._pause_before_repeating(drafts)
        for batch in self._batches(drafts, now):
            if not await self._send(batch) or (self.known.due is not None and call.reads):
                break

    async def _pause_before_repeating(self, drafts: list[Draft]) -> None:
        first, policy = drafts[0], self.table.api.retry
        refusals = self.call.refusals[first.message.id]
        if 0 < refusals <= SUSPICIOUS_REFUSALS:
            delay = min(policy.initial_delay * refusals, policy.max_delay)
            await anyio.sleep(delay * random.uniform(0.5, 1))
        own = self.call.acknowledged.get(first.message.id)
        if own and (first.over is None or first.over.rank < own.rank):
            # The row was acknowledged and is gone. A smaller batch is less exposed to a rollback.
            self._paid_for_drop = not self._paid_for_drop
            if not self._halve(len(drafts)) and self._paid_for_drop:
                raise TransportError("the server acknowledged messages and then dropped them")

    def _halve(self, rows: int) -> bool:
        rows = min(rows, self._row_limit or rows)
        self._row_limit = max(rows // 2, 1)
        return rows > 1

    def _batches(self, drafts: list[Draft], now: Situation) -> Iterator[_Batch]:
        # An exclusive save goes in one piece, so that it wins or loses whole.
        whole = self.wanted.exclusive and not self._row_limit
        limit = min(self._row_limit or BATCH_ROWS, BATCH_ROWS)
        home = self.table.api.workspace, self.table.thread_id
        batch: _Batch = []
        size = 0
        for draft in drafts:
            row_id = id_for(draft, home, now)
            if draft.mark is UNMARKED:
                body = with_id(self._bodies[draft.message.id], row_id)
            else:
                strict = self.strict and not draft.is_copy
                body = encode_row(
                    draft.message, row_id, draft.mark, origin=self.origin, strict=strict
                )
            if batch and not whole and (len(batch) == limit or size + len(body) > BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(_Outgoing(draft, row_id, body))
            size += len(body)
        yield batch

    async def _send(self, batch: _Batch) -> bool:
        """Say whether the batch was acknowledged."""
        known, call = self.known, self.call
        if batch[0].draft.is_trial:
            call.trial = batch[0].draft
        end = known.end(wide=call.careful)
        try:
            receipt = await self.table.append([row.body for row in batch])
        except PayloadTooLargeError:
            if not self._halve(len(batch)):
                raise
            return False
        except BaseException as error:
            if never_ran(error):
                raise
            known.doubt_from(end)
            call.reads = True
            if not is_refused_append(error):
                self._claim(batch)
                raise
            if not self._took_refusal(batch):
                raise
            return False
        self._took_receipt(batch, receipt, end)
        return True

    def _took_refusal(self, batch: _Batch) -> bool:
        """Say whether it is free. Were the first few not, a small policy would lock a user out."""
        call, first = self.call, batch[0].draft
        if call.trial and first.is_copy and first.name == call.trial.name:
            call.trial, self.memory.plain_ids_are_taken = None, True
            return True
        call.careful, self._refused = True, batch
        call.refusals[first.message.id] += 1
        if call.refusals[first.message.id] == SUSPICIOUS_REFUSALS:
            self.known.forget()  # The row may be anywhere in the thread.
        return call.refusals[first.message.id] <= SUSPICIOUS_REFUSALS

    def _claim(self, batch: _Batch) -> None:
        for draft, row_id, _ in batch:
            self.call.row_ids.add(row_id)
            if not draft.is_copy:
                (self.call.updated if draft.over else self.call.appended).add(draft.message.id)

    def _took_receipt(self, batch: _Batch, receipt: Receipt, end: int) -> None:
        known, call = self.known, self.call
        rows = [
            Row(row_id, index, receipt.time, draft.message.id, draft.message, mark=draft.mark)
            for index, (draft, row_id, _) in enumerate(batch, receipt.first)
        ]
        others_wrote = known.floor is not None and receipt.first != known.count
        if others_wrote and not (call.acknowledged or call.reads or call.verify):
            known.forget()  # An append does not read what came in between.
        if known.floor is None:
            end, others_wrote = receipt.first, False
        # A count that is not above the last index shows a rollback, or a slower writer.
        if call.careful or receipt.total <= rows[-1].index or receipt.first < known.count:
            call.reads = True
        known.took_append(rows, receipt.total)
        if call.careful or others_wrote or receipt.total != rows[-1].index + 1:
            known.doubt_from(min(end, receipt.first, receipt.total))
        self.receipt, call.answered = receipt, True
        self._claim(batch)
        call.acknowledged |= {row.message_id: row for row in rows}
        self._gains.add(("stored", rows[-1].message_id))
