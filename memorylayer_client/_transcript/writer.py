"""Getting rows into a thread once and in order, over a server with no idempotent append."""

from .._core.retry import logger, never_ran, retrying
from .._errors import MemoryLayerError, PayloadTooLargeError, ServerError, TransportError
from .._threads.records import get_thread
from .attempts import Attempts, DroppedError, batches, is_refusal
from .ledger import Ledger
from .ordering import in_order, is_regular
from .rows import Outgoing, Row, row_id
from .table import Listing, Receipt, Table

_LOOK_BACK = 50
_MAX_WITHDRAWALS = 20


class Writer:
    """The writing done by one call. The ledger ends up holding every row that it is given.

    `watch_gaps` also reads whatever others wrote since the ledger was last up to date.
    """

    def __init__(self, table: Table, ledger: Ledger, *, verify: bool, watch_gaps: bool) -> None:
        self._table = table
        self._ledger = ledger
        self._verify = verify
        self._watch_gaps = watch_gaps
        self.sent: set[str] = set()  # Message ids that this call may have stored.
        self.receipt: Receipt | None = None
        self.restarted = False  # The thread has begun again, without what the ledger knew.

    async def write(self, rows: list[Outgoing]) -> None:
        for batch in batches(rows):
            await self._write_batch(batch)

    async def withdraw(self, message_ids: list[str]) -> None:
        """Delete rows that this call stored, so that they can be stored again in their place."""
        doomed = self._ledger.held.keys() & message_ids
        for message_id in doomed:
            del self._ledger.held[message_id]
        # The rollback that made this necessary can undo a delete, or hide the thread from a read.
        for tries_left in reversed(range(_MAX_WITHDRAWALS if doomed else 0)):
            await self._table.commit()
            found = await self._table.tail(len(message_ids) + _LOOK_BACK)
            left = [row.id for row in found.rows if row.message_id in doomed and row.has_derived_id]
            if not left and found.exists:
                break
            if left and not tries_left:
                raise TransportError(
                    f"thread {self._table.thread_id!r}: the server keeps undoing the removal of "
                    f"messages that were stored ahead of their turn: {sorted(doomed)}"
                )
            for stored_id in reversed(left):
                await self._table.delete(stored_id)

    async def _withdraw_after_hole(self, rows: list[Outgoing]) -> bool:
        """Say whether a row is missing. A rollback can take a batch's start and leave its end."""
        ids = [row.message.id for row in rows]
        holes = [at for at, message_id in enumerate(ids) if message_id not in self._ledger.held]
        if holes:
            await self.withdraw(ids[holes[0] :])
        return bool(holes)

    async def _write_batch(self, batch: list[Outgoing]) -> None:
        state = Attempts(batch)
        policy, label = self._table.api.retry, f"saving to thread {self._table.thread_id!r}"
        try:
            await retrying(policy, label, lambda: self._attempt(state), state.worth_repeating)
        except (PayloadTooLargeError, DroppedError):
            # A smaller batch fits through the proxy, and is less exposed to a rollback.
            if len(batch) == 1:
                raise
            await self._write_batch(batch[: len(batch) // 2])
            await self._write_batch(batch[len(batch) // 2 :])

    async def _attempt(self, state: Attempts) -> None:
        while True:
            if state.in_doubt:
                await self._read_back(state)
            missing = [row for row in state.batch if row.message.id not in self._ledger.held]
            if not missing:
                return
            try:
                receipt = await self._send(state, missing)
            except ServerError as error:
                if not (is_refusal(error) and state.worth_repeating(error) and state.free_refusals):
                    raise
                state.free_refusals -= 1
                logger.info("saving to thread %r: refused; reading back", self._table.thread_id)
            else:
                await self._confirm(state, missing, receipt)
                return

    async def _send(self, state: Attempts, rows: list[Outgoing]) -> Receipt:
        ledger = self._ledger
        if ledger.uses_owned_ids and ledger.owner is None:
            thread = await get_thread(self._table.api, self._table.thread_id)
            ledger.owner = (thread.tenant_id, thread.user_id) if thread else None
        owner = ledger.owner if ledger.uses_owned_ids else None
        place = self._table.api.workspace, self._table.thread_id
        ids = {row.message.id: row_id(*place, row.message.id, owner) for row in rows}
        try:
            self.receipt = await self._table.append(r.with_id(ids[r.message.id]) for r in rows)
        except MemoryLayerError as error:
            state.note_failure(error, rows[0].message.id)
            if not never_ran(error) and not is_refusal(error):
                self.sent.update(ids)
            raise
        self.sent.update(ids)
        return self.receipt

    async def _confirm(self, state: Attempts, sent: list[Outgoing], receipt: Receipt) -> None:
        ledger = self._ledger
        expected = ledger.next_index if self._watch_gaps else None
        alone = expected is None or (expected, receipt.last + 1) == (receipt.first, receipt.count)
        # A count at or below the last index shows that the server rolled the batch back.
        if alone and receipt.count > receipt.last and not self._verify:
            ledger.held.update((row.message.id, row.message._digest) for row in sent)
            ledger.next_index = receipt.count
            return
        floor = receipt.first if expected is None else min(receipt.first, expected)
        found = await self._table.since(floor)
        if expected is not None and receipt.first < expected:
            found = await self._check_restart(found)
        await self._absorb(state, found)
        if await self._withdraw_after_hole(sent):
            raise DroppedError("the server acknowledged messages and then dropped them")

    async def _read_back(self, state: Attempts) -> None:
        if self._verify or state.was_refused:
            await self._table.commit()
        found = await self._table.page(len(state.batch) + _LOOK_BACK, order="desc")
        expected = self._ledger.next_index if self._watch_gaps else None
        stubborn = state.stubborn_id()
        if not found.whole:
            if stubborn and all(row.message_id != stubborn for row in found.rows):
                found = await self._table.since(0)
            elif expected is not None and found.rows[0].index > expected:
                found = await self._table.since(expected)
        if expected is not None and found.count < expected:
            found = await self._check_restart(found)
        await self._absorb(state, found)
        state.in_doubt, state.thread_exists = False, found.exists
        if stubborn and stubborn not in self._ledger.held:
            self._ledger.uses_owned_ids = True
        if self._verify and self._watch_gaps:
            await self._withdraw_after_hole(state.batch)

    async def _check_restart(self, found: Listing) -> Listing:
        """Tell a thread that was deleted from one whose count a slow writer has set back."""
        last_known = next(reversed(self._ledger.held), None)
        if last_known is None or any(row.message_id == last_known for row in found.rows):
            return found
        found = found if found.whole else await self._table.since(0)
        if all(row.message_id != last_known for row in found.rows):
            self.restarted = True
            self._ledger.learn(found, found.transcript())
        return found

    async def _absorb(self, state: Attempts, found: Listing) -> None:
        """Record what a read found, and delete what this call has doubled."""
        ours = {row.message.id for row in state.batch}
        # A batch that is refused part-way leaves its first rows behind, uncounted.
        may_be_ours = state.was_refused and not is_regular(found.rows, found.count)
        first: dict[str, Row] = {}
        for row in in_order(found.rows, found.count):
            # A read can list one row twice, and that is no second copy.
            is_first = first.setdefault(row.message_id, row).id == row.id
            if row.message_id not in ours or not row.has_derived_id:
                continue
            if not is_first:
                # Only the later copy goes, so two writers never both give way.
                await self._table.delete(row.id)
                self.sent.discard(row.message_id)
            elif may_be_ours and row.message_id not in self._ledger.held:
                self.sent.add(row.message_id)
        self._ledger.add(first.values())
        self._ledger.next_index = found.count
