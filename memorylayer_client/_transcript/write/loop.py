"""Carrying out the plan: one request at a time, with each outcome recorded before the next.

The loop decides nothing about the thread. It asks `next_step`, makes that step's requests, and
records what happened in the copy and in `Progress`. One retry budget covers all of a call's
requests. It starts afresh after each *gain*, which is a batch stored or a row deleted.
"""

import random
from datetime import UTC, datetime
from operator import attrgetter

import anyio
import attrs

from ..._core.quirks import is_missing_thread, is_refused_append
from ..._core.retry import is_transient, never_ran, retrying
from ..._distilled.deletion import Deletion
from ..._errors import (
    MemoryLayerError,
    NotFoundError,
    PayloadTooLargeError,
    TransportError,
)
from ..._threads.records import get_even_if_expired, get_thread
from ..read.context import read_start
from ..read.copy import OVERLAP_ROWS, UNREAD, Copy
from ..read.listing import MAX_PAGE
from ..read.reader import Reader
from ..read.source import Source
from ..rows.late_rows import is_cleared
from ..rows.row import Row
from .batches import Batch, Batcher
from .exposure import spans_of_deleted_text
from .plan import next_step
from .requests import Receipt, append_rows, delete_row, drop_thread
from .situation import Situation
from .steps import (
    SUSPICIOUS_REFUSALS,
    Append,
    CatchUp,
    Commit,
    Delete,
    Done,
    DropThread,
    Extend,
    NewRow,
    Pause,
    Progress,
    ReadStart,
    Refuse,
    Wanted,
)

# More steps than this with nothing gained count as a failure, whatever the server keeps doing.
_MAX_IDLE_STEPS = 60
# A rollback does not mean that the server is unwell, and beside conflicts several come in a row.
_DROPS_AN_ATTEMPT = 4
# How long another writer is given to send the request that it is about to send.
PAUSE_SECONDS = 1.0


@attrs.define(eq=False, repr=False)
class WriteLoop:
    """One call's work on one thread. `receipt` is that of its last append."""

    source: Source
    wanted: Wanted
    copy: Copy
    progress: Progress
    batcher: Batcher
    distilled: Deletion
    receipt: Receipt | None = None
    _refused: Batch = attrs.Factory(list)  # The last refused batch, until the next read.
    _gains: set[tuple[str, object]] = attrs.Factory(set)  # Each batch stored and each row deleted.
    _failures: int = 0  # How many there have been since the last gain.
    _deferred_error: MemoryLayerError | None = None  # It is the first failure of the next budget.
    _fatal_error: BaseException | None = None  # It must not be retried.
    _drops: int = 0  # How often the server has acknowledged a batch and then lost it.
    _unseen: list[Row] = attrs.Factory(list)  # The rows acknowledged since the last read.
    _next_index: int | None = None  # The thread's, if a reply has given it since the last read.

    async def run(self) -> Done:
        """Take steps until the call is done, and retry failures as the Store's policy allows."""
        label = f"writing to thread {self.source.thread_id!r}"
        while True:
            self._failures = 0
            if done := await retrying(
                self.source.api.retry, label, self._advance, self._may_repeat
            ):
                return done

    def _may_repeat(self, error: BaseException) -> bool:
        self._failures += 1
        # An append finds its thread missing only if that is deleted or rolled back in mid-request.
        return error is not self._fatal_error and (is_transient(error) or is_missing_thread(error))

    async def _advance(self) -> Done | None:
        """Take steps until the call is done. Return None if one fails after a gain."""
        deferred, self._deferred_error = self._deferred_error, None
        if deferred:
            raise deferred
        gains, steps = len(self._gains), 0
        while steps < _MAX_IDLE_STEPS * (1 + len(self._gains) - gains):
            steps += 1
            self._note_what_marks_did()
            situation = Situation(self.wanted, self.copy, self.progress, self.source.cached)
            try:
                match step := next_step(situation):
                    case Done():
                        return step
                    case Append():
                        await self._append(step, situation)
                    case CatchUp() | Extend() | ReadStart():
                        await self._read(step)
                    case Commit():
                        await self._commit(reads_the_record=step.reads_the_record)
                    case Delete():
                        await self._delete(step)
                    case DropThread():
                        await self._drop_the_thread(step.orphan)
                    case Pause():
                        await anyio.sleep(PAUSE_SECONDS)
                        self.progress.waited_for.update(row.key for row in step.rows)
                        self.progress.require_read(CatchUp.IN_FULL)
                    case Refuse():
                        raise step.error
            except MemoryLayerError as error:
                if len(self._gains) == gains:
                    raise
                self._deferred_error = error
                return None
        raise TransportError(f"thread {self.source.thread_id!r} keeps changing under this call")

    async def _read(self, step: CatchUp | Extend | ReadStart) -> None:
        """A read takes several requests, so each is repeated alone, on the budget that is left."""
        api, progress, before = self.source.api, self.progress, self.copy
        policy = attrs.evolve(api.retry, attempts=max(api.retry.attempts - self._failures, 1))
        reader = Reader(attrs.evolve(api, retry=policy), self.source.thread_id)
        try:
            match step:
                case ReadStart():
                    cached = self.source.cached
                    cached.start = (await read_start(reader, cached.start, before))[0]
                    progress.has_start = True
                    return
                case Extend(size):
                    self.copy = await reader.extend(before, size)
                    if size > MAX_PAGE:  # Planning again after each page would take too long.
                        length = len(before.rows) + size
                        self.copy = await reader.satisfy(
                            self.copy, lambda copy: length - len(copy.rows)
                        )
                    if not before.is_unread:
                        return
                case CatchUp.IF_CHANGED:
                    self.copy = await reader.catch_up_if_changed(before)
                case _:
                    only_the_end = step is CatchUp.THE_END
                    self.copy = await reader.catch_up(
                        before, next_index=self._next_index, only_the_end=only_the_end
                    )
        except MemoryLayerError as error:
            self._fatal_error = error
            raise
        progress.has_had_a_reply, progress.pending_read, self._next_index = True, None, None
        self._drop_a_copy_that_lacks_our_rows()
        progress.durable.update(row.key for row in progress.acknowledged.values())
        if step is not CatchUp.THE_END:
            progress.is_current = True
            progress.durable |= progress.seen_before_commit
        self._record_rows_left_by_a_refusal()

    def _note_what_marks_did(self) -> None:
        """Record which of the call's rows were dead on arrival, and who retired what it named."""
        progress, thread = self.progress, self.copy.transcript
        orphans, cleared = {row.key for row in thread.orphans}, thread.cleared
        for name, row in list(progress.acknowledged.items()) if orphans or cleared else ():
            came_after_a_clear = cleared and not cleared.includes(row.time, row.index + 1)
            if row.key in orphans or (cleared and came_after_a_clear and is_cleared(row, cleared)):
                progress.dead_on_arrival.add(row.key)
                progress.appended.discard(name)
                del progress.acknowledged[name]
        marks = (
            sorted(self.copy.marked, key=attrgetter("time", "index"))
            if progress.first_marks
            else []
        )
        for name, first in progress.first_marks.items():
            if first is None and name in thread.retired:
                progress.first_marks[name] = next(
                    (r for r in marks if name in r.mark.retires), None
                )

    def _drop_a_copy_that_lacks_our_rows(self) -> None:
        """Start again if acknowledged rows are missing: rolled back, or listed further down."""
        sent, self._unseen = self._unseen, []
        near = self.copy.rows[: len(sent) + 2 * OVERLAP_ROWS] if sent else []
        if not {row.key for row in near}.issuperset(row.key for row in sent):
            self.copy = UNREAD

    def _record_rows_left_by_a_refusal(self) -> None:
        """On SQLite, a batch that is refused part-way leaves its first rows behind, uncounted."""
        batch, self._refused = self._refused, []
        if batch:
            rows = {row.id: row for row in self.copy.rows[: len(batch) + OVERLAP_ROWS]}
            first, last = rows.get(batch[0].row_id), rows.get(batch[-1].row_id)
            if first and first.time != (last and last.time):
                ours = [row for row in rows.values() if row.time == first.time]
                others = {row.index for row in rows.values() if row.time != first.time}
                if any(row.index >= self.copy.next_index or row.index in others for row in ours):
                    names = {row.id for row in ours}
                    self._record_as_sent([row for row in batch if row.row_id in names])

    async def _commit(self, *, reads_the_record: bool) -> None:
        # The server commits the connection that all requests share after any write.
        api, thread_id = self.source.api, self.source.thread_id
        if not reads_the_record:
            await delete_row(api, thread_id, "commit")  # There is no such row, so nothing changes.
        elif record := await get_even_if_expired(api.with_one_attempt(), thread_id):
            self.source.cached.owner, expiry = (record.tenant_id, record.user_id), record.expires_at
            if expiry and expiry <= datetime.now(UTC):
                detail = f"the thread expired at {expiry:%Y-%m-%d %H:%M} UTC; "
                detail += "delete it to use its id again"
                self._fatal_error = NotFoundError(
                    None, detail, "POST", f"/v1/threads/{thread_id}/messages"
                )
                raise self._fatal_error
        self.progress.has_read_the_record |= reads_the_record
        self.progress.seen_before_commit.update(row.key for row in self.copy.rows)
        self.progress.require_read(CatchUp.IN_FULL)

    async def _delete(self, step: Delete) -> None:
        source, progress = self.source, self.progress
        progress.error = progress.error or step.error
        if undone := progress.deleted_rows.keys() & {row.key for row in step.rows}:
            progress.deleted_rows = {
                key: row for key, row in progress.deleted_rows.items() if key not in undone
            }
            raise TransportError(f"thread {source.thread_id!r}: the server undid a delete")
        try:
            for row in step.rows:
                await self._delete_row(row)
        finally:
            self.copy = self.copy.without(
                row for row in step.rows if row.key in progress.deleted_rows
            )
        if progress.verifies:
            progress.require_read(CatchUp.IF_CHANGED)

    async def _delete_row(self, row: Row) -> None:
        try:
            await delete_row(self.source.api, self.source.thread_id, row.id)
        except BaseException as error:
            if not never_ran(error):
                self.source.cached.note_doubtful_delete(row.id)
            self.progress.require_read(
                CatchUp.IN_FULL
            )  # By the next try, a dead row's id may be a live one's.
            raise
        self.progress.deleted_rows[row.key] = row
        self._gains.add(("deleted", row.key))

    async def _drop_the_thread(self, orphan: Row) -> None:
        """Delete the thread that an orphan made. A DELETE that may still land is not repeated."""
        api, thread_id, progress = self.source.api, self.source.thread_id, self.progress
        progress.may_drop_the_thread = False
        progress.require_read(CatchUp.IN_FULL)
        record, seen = await get_thread(api.with_one_attempt(), thread_id), orphan.mark.seen
        # A rollback or a restore can also set a thread's next index back to 0.
        if record and seen and record.created_at > seen.time:
            await drop_thread(api, thread_id)
            progress.may_drop_the_thread = True

    async def _append(self, step: Append, situation: Situation) -> None:
        progress, new_rows = self.progress, step.new_rows
        progress.first_change = situation.first_change
        progress.first_marks |= dict.fromkeys(row.message_id for row in situation.to_retire)
        if not progress.row_ids:
            progress.repairs_a_torn_batch = (
                self.wanted.exclusive and situation.lacks_only_a_torn_start
            )
            progress.preceding = self.copy.rows[:OVERLAP_ROWS]
        self.batcher.check(new_rows)  # All input is checked before the first write.
        await self.distilled.prepare(spans_of_deleted_text(situation))
        for new_row in new_rows:
            progress.verifies |= not new_row.mark.changes_nothing
            progress.cleared = progress.cleared or new_row.mark.cleared
            if new_row.over and new_row.is_moved:
                progress.moving.add(new_row.over.key)
        await self._pause_before_repeating(new_rows)
        new_rows = new_rows[: len(new_rows) - step.held_back]
        for batch in self.batcher.batches(new_rows, situation, lambda: self.copy):
            if not await self._send(batch) or (
                progress.pending_read and not await self._confirm(batch)
            ):
                break

    async def _confirm(self, batch: Batch) -> bool:
        """Read a batch back. Return True if nothing else has changed, so that the plan holds."""
        before = self.copy
        await self._read(CatchUp.THE_END)
        rows = (self.progress.acknowledged.get(row.new_row.message.id) for row in batch)
        stored = {row and row.key for row in rows}
        has_only_grown = len(self.copy.rows) == len(before.rows) + len(batch)
        return has_only_grown and {row.key for row in self.copy.rows[: len(batch)]} == stored

    async def _pause_before_repeating(self, new_rows: list[NewRow]) -> None:
        first, policy = new_rows[0], self.source.api.retry
        refusals = self.progress.refusals[first.message.id]
        if 0 < refusals <= SUSPICIOUS_REFUSALS:
            delay = min(policy.initial_delay * refusals, policy.max_delay)
            await anyio.sleep(delay * random.uniform(0.5, 1))
        own = self.progress.acknowledged.get(first.message.id)
        if own and (first.over is None or first.over.rank < own.rank):
            # The row was acknowledged and is gone. A smaller batch is less exposed to a rollback.
            # A racer's stays in one piece. If it cannot shrink, every few drops cost an attempt:
            # this raises, and the retry then sends.
            self._drops += 1
            cannot_shrink = self.wanted.races or not self.batcher.halve(len(new_rows))
            if cannot_shrink and self._drops % (_DROPS_AN_ATTEMPT + 1) == _DROPS_AN_ATTEMPT:
                raise TransportError("the server acknowledged messages and then dropped them")

    async def _send(self, batch: Batch) -> bool:
        """Send one batch, and return whether the server acknowledged it."""
        progress = self.progress
        if batch[0].new_row.is_trial:
            progress.trial = batch[0].new_row
        try:
            receipt = await append_rows(
                self.source.api, self.source.thread_id, [row.body for row in batch]
            )
        except PayloadTooLargeError:
            if not self.batcher.halve(len(batch)):
                raise
            return False
        except BaseException as error:
            if never_ran(error):
                raise
            progress.require_read(CatchUp.IN_FULL)
            if not is_refused_append(error):
                self._record_as_sent(batch)
                raise
            if not self._record_refusal(batch):
                raise
            return False
        if len(receipt.rows) != len(batch):
            progress.require_read(CatchUp.IN_FULL)
            raise TransportError("the server acknowledged messages without storing them")
        self._record_receipt(batch, receipt)
        return True

    def _record_refusal(self, batch: Batch) -> bool:
        """Return True if the refusal costs no attempt.

        The first few do not, or a small retry policy would lock out a user whose ids are taken.
        """
        progress, first = self.progress, batch[0].new_row
        if progress.trial and first.is_copy and first.name == progress.trial.name:
            progress.trial, self.source.cached.plain_ids_are_taken = None, True
            return True
        progress.verifies, self._refused = True, batch
        progress.refusals[first.message.id] += 1
        return progress.refusals[first.message.id] <= SUSPICIOUS_REFUSALS

    def _record_as_sent(self, batch: Batch) -> None:
        """Record that the batch is stored, or may be."""
        for new_row, row_id, _ in batch:
            self.progress.row_ids.add(row_id)
            self.progress.unanswered.setdefault(new_row.message.id, new_row.mark)
            if new_row.is_copy:
                self.progress.copied[row_id] = new_row.message
            else:
                (self.progress.updated if new_row.over else self.progress.appended).add(
                    new_row.message.id
                )

    def _record_receipt(self, batch: Batch, receipt: Receipt) -> None:
        progress, rows, first = self.progress, receipt.rows, receipt.rows[0]
        copy = self.copy
        # Anything else shows another writer, a rollback, a slow clock or a thread made anew.
        is_as_expected = (first.index, receipt.next_index) == (
            copy.next_index,
            rows[-1].index + 1,
        ) and all(row.index < first.index and row.time < first.time for row in copy.rows[:1])
        if is_as_expected and not progress.verifies:
            self.copy = copy.with_end(
                rows[::-1], 0, receipt.next_index, copy.unverified + len(rows)
            )
        else:
            self._next_index = max(receipt.next_index, copy.next_index + len(rows))
            self._unseen += rows
            progress.require_read(CatchUp.THE_END)
        self.receipt, progress.has_had_a_reply = receipt, True
        self._record_as_sent(batch)
        for row in rows:
            progress.acknowledged[row.message_id] = row
            progress.unanswered.pop(row.message_id, None)
        self._gains.add(("stored", rows[-1].message_id))
