"""Loading, saving and removing one thread's messages, with its ledger kept true."""

import contextlib
from collections.abc import AsyncIterator, Collection

import attrs

from .._core.ids import is_addressable
from .._core.retry import logger
from .._errors import DecodeError
from .._messages.message import ChatMessage
from .ledger import MAX_IDS, Diff, Ledger, distinct
from .ordering import in_order, newest
from .rows import Outgoing, encode_row
from .table import Receipt, Table
from .writer import Writer


@attrs.frozen
class SaveResult:
    """What a save did, as message ids in transcript order.

    `appended` were added by this call; of writers who race with one message, several may list it.
    `changed` are in the thread with another role or content, which stays as it was, since the
    server cannot update a message.
    """

    appended: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()


@attrs.define
class History:
    """One call's view of a thread. `receipt` is that of its last append."""

    table: Table
    ledger: Ledger
    origin: str | None
    verify: bool
    receipt: Receipt | None = None

    @contextlib.asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self.ledger.lock:
            try:
                yield
            except BaseException as error:
                # A failed or cancelled write may still land. Bad input is refused before any.
                if not isinstance(error, ValueError):
                    self.ledger.forget()
                raise
            finally:
                self.ledger.writes += 1

    @contextlib.asynccontextmanager
    async def deleting(self) -> AsyncIterator[None]:
        async with self._changing():
            self.ledger.forget()
            yield

    async def load(self, window: int | None, *, skip_unreadable: bool) -> list[ChatMessage]:
        writes = self.ledger.writes
        found = await self.table.tail(window)
        transcript = found.transcript()
        if writes == self.ledger.writes and not self.ledger.lock.locked():
            self.ledger.learn(found, transcript)
        rows = newest(transcript, window, more_before=not found.whole)
        return await self.table.messages_of(rows, skip_unreadable=skip_unreadable)

    async def save(self, transcript: list[ChatMessage]) -> SaveResult:
        ledger = self.ledger
        async with self._changing():
            diff = ledger.diff(transcript)
            if diff.needs_read:
                for message in diff.new:
                    _ = message._digest  # Refuses content that is not JSON before any request.
                found = await self.table.since(0)
                ledger.learn(found, found.transcript())
                diff = ledger.diff(transcript)
            writer = Writer(self.table, ledger, verify=self.verify, watch_gaps=True)
            await writer.write(self._encode(diff.new))
            if writer.restarted:
                diff = await self._save_afresh(writer, transcript, diff)
            result = self._result(writer, ledger, diff)
            if not result.changed:
                ledger.settled = transcript
            return result

    async def _save_afresh(self, writer: Writer, transcript: list[ChatMessage], diff: Diff) -> Diff:
        """Store a transcript in order, in a thread that lost its start behind our back."""
        sent = {message.id for message in diff.new}
        new = [m for m in distinct(transcript) if m.id in sent or m.id not in self.ledger.held]
        if len(new) > len(sent):
            rows = self._encode(new)
            await writer.withdraw(list(sent))
            await writer.write(rows)
        stored_anew = {message.id for message in new}
        return Diff(new, [name for name in diff.changed if name not in stored_anew])

    async def append(self, messages: list[ChatMessage]) -> SaveResult:
        diff = Diff(distinct(messages))
        rows = self._encode(diff.new)
        ledger = self.ledger
        async with self._changing():
            # The ledger may name messages that others have removed since, so it is not consulted.
            fresh = Ledger()
            fresh.owner, fresh.uses_owned_ids = ledger.owner, ledger.uses_owned_ids
            writer = Writer(self.table, fresh, verify=self.verify, watch_gaps=False)
            await writer.write(rows)
            result = self._result(writer, fresh, diff)
            receipt, expected = writer.receipt, ledger.next_index
            if (
                expected is None
                or len(ledger.held) > MAX_IDS
                or (receipt and receipt.first < expected)
            ):
                ledger.forget()
            else:
                ledger.held.update((message.id, fresh.held[message.id]) for message in diff.new)
                if receipt and receipt.first == expected:
                    ledger.next_index = receipt.last + 1
            ledger.owner, ledger.uses_owned_ids = fresh.owner, fresh.uses_owned_ids
            return result

    async def remove(self, message_ids: Collection[str] | None) -> list[str]:
        """Delete every copy of these messages, or of all. Return the ids that were there."""
        async with self.deleting():
            found = await self.table.since(0)
            rows = in_order(found.rows, found.count)
            doomed = [row for row in rows if message_ids is None or row.message_id in message_ids]
            stuck = [row for row in doomed if not is_addressable(row.id)]
            # Newest first, so that an interruption leaves the start of the conversation.
            for row in reversed(doomed):
                if is_addressable(row.id):
                    await self.table.delete(row.id)
            advice = "only delete_thread can remove it"
            if stuck and not stuck[0].id:
                raise await self.table.unreadable(stuck[0], advice)
            if stuck:
                raise DecodeError(f"no URL can name the row {stuck[0].id!r:.80}; {advice}")
            removed = dict.fromkeys(row.message_id for row in doomed)
            kept = [row for row in found.transcript() if row.message_id not in removed]
            self.ledger.learn(found, kept)
            return list(removed)

    def _encode(self, messages: list[ChatMessage]) -> list[Outgoing]:
        return [encode_row(message, self.origin) for message in messages]

    def _result(self, writer: Writer, ledger: Ledger, diff: Diff) -> SaveResult:
        self.receipt = writer.receipt
        appended, changed = [], diff.changed
        for message in diff.new:
            if ledger.matches(message) is False:
                changed.append(message.id)
            elif message.id in writer.sent:
                appended.append(message.id)
        if changed:
            logger.warning(
                "thread %r already holds %s with other content; the change was not stored",
                self.table.thread_id,
                changed,
            )
        return SaveResult(tuple(appended), tuple(changed))
