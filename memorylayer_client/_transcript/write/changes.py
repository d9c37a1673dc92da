"""The Store's writes to one thread, each said as what is wanted and left to the loop."""

from collections.abc import Sequence

from ..._core.retry import logger
from ..._errors import DecodeError
from ..._messages.message import ChatMessage
from ..read.cache import CachedThread, Saved
from ..read.copy import OVERLAP_ROWS, Copy
from ..read.source import SEEN_IN, Source
from ..rows.roles import keeps_its_place
from .batches import Batcher
from .loop import Loop
from .requests import Receipt
from .result import SaveResult
from .situation import is_same, still_saved
from .steps import CatchUp, Done, Progress, Wanted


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


class Changes:
    """One call's writes to a thread. `receipt` is that of its last append."""

    def __init__(self, source: Source, origin: str | None, verify: bool) -> None:
        self._source, self._cached, self._origin, self._verify = (
            source,
            source.cached,
            origin,
            verify,
        )
        self.receipt: Receipt | None = None

    async def save(
        self, transcript: list[ChatMessage], *, update: bool, exclusive: bool, strict: bool
    ) -> SaveResult:
        if not transcript:
            return SaveResult()
        cached = self._cached
        async with cached.writing():
            repeated = 0 if exclusive else _repeated_part(cached, transcript, exactly=update)
            new = distinct(transcript[repeated:])
            if repeated and _any_held(cached.end, new):
                repeated, new = 0, distinct(transcript)
            transcript[repeated:] = new
            had_meta = not repeated or bool(cached.saved and cached.saved.with_meta)
            wanted = Wanted(transcript, repeated, update=update)
            if exclusive:
                wanted = self._exclusively(wanted)
            first = CatchUp.IF_CHANGED if exclusive else None
            result = (await self._run(wanted, first, strict=strict))[0].result
            if not (exclusive or result.changed or result.misplaced or result.replaced):
                with_meta = update or (had_meta and len(result.appended) == len(new))
                cached.saved = _saved(transcript, cached.end, with_meta)
        self._source.note_seen(new)
        return result

    def _exclusively(self, wanted: Wanted) -> Wanted:
        home, copy = self._source.home, self._cached.end
        as_loaded = {m.id for m in wanted.messages if vars(m).get(SEEN_IN) == home}
        held = as_loaded.union(m.id for m in wanted.messages if m.id in copy.transcript.live)
        return wanted._replace(
            exclusive=True,
            seen_last={row.key for row in copy.rows[:OVERLAP_ROWS]},
            were_held=held,
            as_loaded=as_loaded,
            unfamiliar=copy.is_unread,
        )

    async def append(self, messages: list[ChatMessage]) -> SaveResult:
        wanted = Wanted(messages=distinct(messages), only_appends=True)
        if not messages:
            return SaveResult()
        async with self._cached.writing():
            # An append stores again what others have removed, so it takes nothing on trust.
            first = CatchUp.IN_FULL if _any_held(self._cached.end, wanted.messages) else None
            done, _ = await self._run(wanted, first)
        self._source.note_seen(messages)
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
        async with self._cached.writing():
            done, call = await self._run(wanted, CatchUp.IN_FULL)
        self._source.note_seen(wanted.messages)
        if done.stuck and not done.stuck[0].id:
            raise await self._source.unreadable(self._cached.end, done.stuck[0])
        if done.stuck:
            advice = "only delete_thread can remove it"
            raise DecodeError(f"no URL can name the row {done.stuck[0].id!r:.80}; {advice}")
        return done, call

    async def _run(
        self, wanted: Wanted, first: CatchUp | None, *, strict: bool = True
    ) -> tuple[Done, Progress]:
        cached, confirms = self._cached, self._verify or wanted.replaces is not None
        call = Progress(self._verify, confirms, CatchUp.IN_FULL if cached.is_doubtful else first)
        call.has_start = cached.start_is_as_new
        if wanted.exclusive and wanted.update:
            call.based_on = {name: row.key for name, row in cached.end.transcript.live.items()}
        loop = Loop(
            self._source, wanted, cached.end, call, Batcher(self._source.home, self._origin, strict)
        )
        try:
            done = await loop.run()
        finally:
            self.receipt, cached.is_doubtful = loop.receipt, call.owed is not None
            cached.start_is_as_new = call.has_start and not (wanted.named or wanted.clears)
            listed = [] if wanted.only_appends else wanted.messages
            cached.keep(loop.copy, _rows_since(listed, loop.copy))
            self._source.keep()
        self._warn(done.result)
        return done, call

    def _warn(self, result: SaveResult) -> None:
        for names, text in (
            (result.changed, "already holds %s with other content; pass update=True to store that"),
            (result.misplaced, "holds %s later than the transcript has them"),
            (result.replaced, "has had %s replaced; they were not stored again"),
        ):
            if names:
                logger.warning("thread %r " + text, self._source.thread_id, list(names))


def _any_held(copy: Copy, messages: list[ChatMessage]) -> bool:
    return any(map(copy.transcript.knows, [message.id for message in messages]))


def _repeated_part(cached: CachedThread, transcript: list[ChatMessage], *, exactly: bool) -> int:
    """Return the length of the list that was saved last, if this one begins with it."""
    if not cached.saved or (exactly and not cached.saved.with_meta):
        return 0
    saved = still_saved(cached, cached.end)
    # Comparing lists checks identity first, which keeps a turn cheap on a long thread.
    return len(saved) if transcript[: len(saved)] == saved else 0


def _saved(messages: list[ChatMessage], copy: Copy, with_meta: bool) -> Saved | None:
    thread = copy.transcript
    first, last = thread.live.get(messages[0].id), thread.live.get(messages[-1].id)
    if not (first and last and keeps_its_place(messages[0]) and keeps_its_place(messages[-1])):
        return None
    rows = thread.rows[thread.rows.index(first) : thread.rows.index(last) + 1]
    return Saved(messages, rows, with_meta) if rows else None


def _rows_since(messages: list[ChatMessage], copy: Copy) -> int:
    """Return about how many rows it takes to save this list again without a read."""
    first = copy.transcript.live.get(messages[0].id) if messages else None
    return max(len(messages), copy.count - first.position if first else 0)
