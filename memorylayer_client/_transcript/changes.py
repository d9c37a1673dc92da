"""The Store's writes to one thread, each said as what is wanted and left to the loop."""

from collections.abc import Hashable, Sequence

from .._core.retry import logger
from .._errors import DecodeError
from .._messages.message import ChatMessage
from .access import SEEN_IN, Access
from .knowledge import Knowledge
from .loop import Loop
from .memory import Memories
from .reading import unreadable
from .result import SaveResult
from .situation import is_same
from .steps import Done, Progress, Wanted
from .table import Receipt, Table


def distinct(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return the messages without exact repeats, refusing ids that cannot tell them apart."""
    first: dict[str, ChatMessage] = {}
    for message in messages:
        if not isinstance(message, ChatMessage):
            kind = type(message).__name__
            raise ValueError(f"expected a ChatMessage, got {kind}; see ChatMessage.from_dict")
        if not isinstance(message.id, str) or not message.id.strip():
            raise ValueError(f"a message's id must be text and not blank, not {message.id!r}")
        earlier = first.setdefault(message.id, message)
        if earlier is not message and not is_same(earlier, message):
            raise ValueError(f"two different messages have the id {message.id!r:.80}")
    return list(first.values())


class Changes(Access):
    """One call's writes to a thread. `receipt` is that of its last append."""

    def __init__(
        self, table: Table, memories: Memories, key: Hashable, origin: str | None, verify: bool
    ) -> None:
        super().__init__(table, memories, key)
        self.origin, self.verify = origin, verify
        self.receipt: Receipt | None = None

    async def save(
        self, transcript: list[ChatMessage], *, update: bool, exclusive: bool, strict: bool
    ) -> SaveResult:
        if not transcript:
            return SaveResult()
        async with self.memory.changing(len(transcript)) as known:
            settled = 0 if exclusive else _settled_part(known, transcript, exactly=update)
            new = distinct(transcript[settled:])
            if settled and _any_held(known, new):
                settled, new = 0, distinct(transcript)
            transcript[settled:] = new
            known.recognise(new)
            wanted = Wanted(transcript, settled, update=update)
            if exclusive:
                wanted = self._exclusively(wanted, known)
            was_exact = not settled or known.settled_exactly
            result = (await self._run(wanted, known, strict=strict))[0].result
            if not (exclusive or result.changed or result.misplaced or result.replaced):
                known.settled = wanted.messages
                known.settled_exactly = update or (was_exact and len(result.appended) == len(new))
        self.note_seen(new)
        return result

    def _exclusively(self, wanted: Wanted, known: Knowledge) -> Wanted:
        home = self.table.api.workspace, self.table.thread_id
        as_loaded = {m.id for m in wanted.messages if vars(m).get(SEEN_IN) == home}
        held = as_loaded.union(m.id for m in wanted.messages if m.id in known.view.live)
        unfamiliar = known.floor is None
        return wanted._replace(
            exclusive=True, were_held=held, as_loaded=as_loaded, unfamiliar=unfamiliar
        )

    async def append(self, messages: list[ChatMessage]) -> SaveResult:
        wanted = Wanted(messages=distinct(messages), unread=True)
        if not messages:
            return SaveResult()
        async with self.memory.changing() as known:
            if known.due is not None and not _any_held(known, wanted.messages):
                known.forget()
            done, call = await self._run(wanted, known)
            known.cool(list(call.acknowledged.values()))
        self.note_seen(messages)
        return done.result

    async def update(self, message: ChatMessage) -> SaveResult:
        wanted = Wanted(messages=distinct([message]), update=True, must_exist=True)
        return (await self._change(wanted))[0].result

    async def replace(self, old_ids: list[str], new: list[ChatMessage]) -> SaveResult:
        if not old_ids and not new:
            return SaveResult()
        wanted = Wanted(messages=distinct(new), update=True, replaces=list(dict.fromkeys(old_ids)))
        return (await self._change(wanted))[0].result

    async def remove(self, message_ids: list[str] | None) -> list[str]:
        """Delete every copy of these messages, or of all. Return the ids that this call removed."""
        wanted = Wanted([], removes=dict.fromkeys(message_ids or ()), clears=message_ids is None)
        return list((await self._change(wanted))[1].removed)[::-1]

    async def _change(self, wanted: Wanted) -> tuple[Done, Progress]:
        async with self.memory.changing() as known:
            # That a message is not there is only ever concluded from this call's own reads.
            if wanted.clears or not all(name in known.view.live for name in wanted.named):
                known.forget()
            done, call = await self._run(wanted, known)
        self.note_seen(wanted.messages)
        advice = "only delete_thread can remove it"
        if done.stuck and not done.stuck[0].id:
            raise await unreadable(self.table, done.stuck[0], advice)
        if done.stuck:
            raise DecodeError(f"no URL can name the row {done.stuck[0].id!r:.80}; {advice}")
        return done, call

    async def _run(
        self, wanted: Wanted, known: Knowledge, *, strict: bool = True
    ) -> tuple[Done, Progress]:
        reads = not wanted.unread or _any_held(known, wanted.messages)
        # What a rollback left of an earlier attempt may be there under other row ids.
        reads |= self.verify and known.floor is None
        careful = self.verify or wanted.replaces is not None
        call = Progress(verify=self.verify, careful=careful, reads=reads)
        if wanted.exclusive and wanted.update:
            call.based_on = {name: row.key for name, row in known.view.live.items()}
        loop = Loop(self.table, wanted, known, self.memory, call, self.origin, strict)
        try:
            done = await loop.run()
        finally:
            self.receipt = loop.receipt
        self._warn(done.result)
        return done, call

    def _warn(self, result: SaveResult) -> None:
        for names, text in (
            (result.changed, "already holds %s with other content; pass update=True to store that"),
            (result.misplaced, "holds %s later than the transcript has them"),
            (result.replaced, "has had %s replaced; they were not stored again"),
        ):
            if names:
                logger.warning("thread %r " + text, self.table.thread_id, list(names))


def _any_held(known: Knowledge, messages: list[ChatMessage]) -> bool:
    return any(map(known.view.knows, [message.id for message in messages]))


def _settled_part(known: Knowledge, transcript: list[ChatMessage], *, exactly: bool) -> int:
    """Return the length of the last saved transcript, if this one begins with it."""
    length = len(known.settled)
    if not length or (exactly and not known.settled_exactly):
        return 0
    # Comparing lists checks identity first, which keeps a turn cheap on a long thread.
    return length if transcript[:length] == known.settled else 0
