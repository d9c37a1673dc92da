"""The Store's writes to one thread. Each states what it wants, and the loop does the rest."""

import functools
from collections.abc import Iterable, Sequence

from ..._core.retry import logger
from ..._distilled.deletion import Deletion
from ..._errors import DecodeError, StaleHistoryError
from ..._messages.copying import detached
from ..._messages.hidden_copies import without_outdated_copies
from ..._messages.message import ChatMessage
from ..._messages.unfinished import is_draft
from ..read.cache import CachedThread, LastList
from ..read.copy import OVERLAP_ROWS, Copy
from ..read.source import Source, revision_of
from ..rows.codec import as_stored
from ..rows.marks import Mark
from ..rows.revisions import (
    Revision,
    ThreadScopes,
    read_any_revision,
    read_revision,
    revision_for,
    write_revision,
)
from ..rows.roles import keeps_its_place
from ..rows.row import Row
from .batches import Batcher
from .exposure import exposes_text
from .loop import WriteLoop
from .requests import Receipt
from .result import SaveResult
from .situation import last_list_is_intact
from .standing import Standing, basis_of, compared_fields, is_same, loaded_basis_of
from .steps import CatchUp, Done, Progress, Wanted


def message_list(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    if not isinstance(messages, Iterable):
        raise ValueError(f"messages must be a list, not {type(messages).__name__}")
    return list(messages)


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

    def __init__(
        self, source: Source, origin: str | None, verify: bool, extract_memories: bool | None
    ) -> None:
        self.source, self._cached, self._address = source, source.cached, source.address
        self._origin, self._verify, self._extract_memories = origin, verify, extract_memories
        self.receipt: Receipt | None = None
        # A copy that the caller has just brought up to date, which spares the write its first poll.
        self.just_read: Copy | None = None
        self._given: dict[str, ChatMessage] = {}  # The caller's objects that `_as_edited` copied.

    async def save(
        self, transcript: list[ChatMessage], *, update: bool | None, exclusive: bool, strict: bool
    ) -> SaveResult:
        """Store what is new in a caller's list. The options are those of `Store.save_history`."""
        if not transcript:
            return SaveResult()
        cached = self._cached
        async with cached.writing():
            prefix = [] if exclusive else _repeated_part(cached, transcript)
            new = distinct(transcript[len(prefix) :])
            if prefix and _any_held(cached.end, new):
                prefix, new = [], distinct(transcript)
            transcript[len(prefix) :] = await self._as_edited(new, overwrites=bool(update))
            scopes = await self.source.scopes()
            wanted = Wanted(
                self._address,
                transcript,
                is_a_list=True,
                basis_of=functools.partial(basis_of, scopes, cached.saved_versions),
                repeated=len(prefix),
                update=update,
                exclusive=exclusive,
                seen_last={row.key for row in cached.end.rows[:OVERLAP_ROWS]} if exclusive else (),
            )
            done, progress = await self._run(
                wanted, CatchUp.IF_CHANGED if exclusive else None, strict
            )
            result, is_exact = done.result, Standing.SIMILAR not in progress.standings.values()
            if is_exact and not (
                exclusive or result.changed or result.misplaced or result.replaced
            ):
                cached.last_list = _as_last_list(transcript, prefix, cached.end)
        return result

    async def append(self, messages: list[ChatMessage], *, strict: bool = True) -> SaveResult:
        wanted = Wanted(self._address, distinct(messages), only_appends=True)
        if not messages:
            return SaveResult()
        async with self._cached.writing():
            # An append stores again what others have removed, so it takes nothing on trust.
            first = CatchUp.IN_FULL if _any_held(self._cached.end, wanted.messages) else None
            return (await self._run(wanted, first, strict))[0].result

    async def insert(self, messages: list[ChatMessage]) -> SaveResult:
        """Store each missing message just before the stored one that follows it in the list.

        This is for restoring a backup, so it takes any role and brings removed messages back.
        """
        wanted = Wanted(self._address, messages, replaces=[])
        async with self._cached.writing():
            return (await self._run(wanted, CatchUp.IN_FULL, strict=False))[0].result

    async def update(self, message: ChatMessage) -> SaveResult:
        edited = await self._as_edited(distinct([message]), overwrites=True)
        wanted = Wanted(self._address, edited, update=True, must_exist=True)
        if is_draft(message):  # It would overwrite all that has been written since it was read.
            reason = f"message {message.id!r} was read while it was being written"
            raise StaleHistoryError(self.source.thread_id, f"{reason} (stop_reply ends that)")
        return (await self._change(wanted))[0].result

    async def replace(self, old_ids: list[str], new: list[ChatMessage]) -> SaveResult:
        if not new:
            await self.remove(old_ids)
            return SaveResult()
        old = list(dict.fromkeys(old_ids))
        edited = await self._as_edited(distinct(new), overwrites=True)
        # A message that the caller has made is meant as it is, so only a loaded one can conflict.
        basis = functools.partial(loaded_basis_of, self.source.scope)
        wanted = Wanted(self._address, edited, basis_of=basis, update=True, replaces=old)
        return (await self._change(wanted))[0].result

    async def put_behind(self, old_ids: list[str], message: ChatMessage) -> None:
        """Store a message just after those that it may come to replace. One such call wins."""
        await self._change(Wanted(self._address, [message], behind=old_ids), CatchUp.IF_CHANGED)

    async def swap(self, stored: ChatMessage, new: list[ChatMessage], also: list[str]) -> None:
        """Replace `stored` and the messages `also` with `new`, or raise if `stored` has changed."""
        wanted = Wanted(self._address, distinct(new), update=True, expects=stored)
        if not new:
            wanted = wanted._replace(removes=[stored.id])
        elif also or [message.id for message in new] != [stored.id]:
            wanted = wanted._replace(replaces=[*also, stored.id])
        await self._change(wanted, CatchUp.IF_CHANGED)

    async def remove(self, message_ids: list[str]) -> list[str]:
        """Return the ids of the messages that this call was the first to take out."""
        if not message_ids:
            return []
        _, progress = await self._change(
            Wanted(self._address, [], removes=dict.fromkeys(message_ids))
        )
        marks = progress.first_marks.items()
        return [name for name, row in marks if row is None or row.id in progress.row_ids]

    async def clear(self) -> None:
        await self._change(Wanted(self._address, [], clears=True))

    async def _as_edited(
        self, messages: list[ChatMessage], *, overwrites: bool
    ) -> list[ChatMessage]:
        """Return the messages, those that the caller has edited without copies of their old parts.

        A list that is saved again after its update still has those copies, and is no new change.
        """
        found = []
        for message in messages:
            if (edited := without_outdated_copies(message)) is not message:
                basis = basis_of(await self.source.scopes(), self._cached.saved_versions, message)
                if basis.is_changed(message) if basis else overwrites:
                    self._given[message.id] = message
                else:
                    edited = message
            found.append(edited)
        return found

    async def _change(
        self, wanted: Wanted, first: CatchUp = CatchUp.IN_FULL
    ) -> tuple[Done, Progress]:
        async with self._cached.writing():
            done, progress = await self._run(wanted, first)
        if done.stuck and not done.stuck[0].id:
            raise await self.source.unreadable(self._cached.end, done.stuck[0])
        if done.stuck:
            advice = "loads leave it out, but only delete_thread can take it off the server"
            raise DecodeError(f"no URL can name the row {done.stuck[0].id!r:.80}; {advice}")
        return done, progress

    async def _run(
        self, wanted: Wanted, first: CatchUp | None, strict: bool = True
    ) -> tuple[Done, Progress]:
        """Run the loop, with the thread's lock held. `first` is a read that must come first."""
        cached, api = self._cached, self.source.api
        batcher = Batcher(self._origin, strict, await exposes_text(api, self._extract_memories))
        distilled, scopes = Deletion(api, self.source.thread_id), await self.source.scopes()
        progress = Progress(self._verify, CatchUp.IN_FULL if cached.needs_full_read else first)
        if progress.pending_read is CatchUp.IF_CHANGED and cached.end is self.just_read:
            progress = Progress(self._verify, is_current=True, has_had_a_reply=True)
        self.just_read = None
        progress.has_start = cached.start_is_current
        loop = WriteLoop(self.source, wanted, cached.end, progress, batcher, distilled)
        try:
            done = await loop.run()
        finally:
            self.receipt, cached.needs_full_read = loop.receipt, progress.pending_read is not None
            cached.start_is_current = progress.has_start and not (wanted.named or wanted.clears)
            listed = [] if wanted.only_appends else wanted.messages
            cached.keep(loop.copy, _rows_since(listed, loop.copy))
            self.source.keep()
        for message, row in done.present:
            if message.revision is not None and message.revision == row.revision:
                continue
            if progress.standings[row] is Standing.SAME:
                self._note_stored(message, row, scopes)
            elif message.id in progress.appended:  # Another has changed it since.
                as_sent = Revision.of(as_stored(message), row.place, Mark(row.mark.life))
                self._note_made(message, as_sent, scopes)
        await distilled.finish(loop.copy.next_index)
        self._warn(done.result)
        return done, progress

    def _note_stored(self, message: ChatMessage, row: Row, scopes: ThreadScopes) -> None:
        """Make what the row holds the basis of the caller's next change to the message."""
        scope = scopes.of_loaded
        if old := read_revision(message, scope):
            # With its old revision, the caller's next change would conflict with this one.
            new = revision_of(row, scope)
            if old.is_from_a_browser and row.message:
                new = revision_for(row.message, new)
            self._set_revision(message, new)
        elif row.message:
            self._note_made(message, Revision.of(row.message, row.place, row.mark), scopes)

    def _note_made(self, message: ChatMessage, revision: Revision, scopes: ThreadScopes) -> None:
        """Record that a message which the caller made is stored, in the Store and on the message.

        A message that has another thread's revision keeps it, so only the Store knows of this one.
        """
        revision = revision._replace(is_made_by_caller=True)
        self._cached.saved_versions.note(message, revision)
        if message.revision is None or read_any_revision(message, scopes):
            self._set_revision(message, write_revision(revision, scopes.of_made, message.id))

    def _set_revision(self, message: ChatMessage, revision: str | None) -> None:
        # Messages are frozen, but a revision is no part of a message's value.
        object.__setattr__(self._given.get(message.id, message), "revision", revision)

    def _warn(self, result: SaveResult) -> None:
        for names, text in (
            (result.changed, "holds %s with other content, which stays; update=True overwrites it"),
            (result.misplaced, "holds %s later than the transcript has them"),
            (
                result.replaced,
                "no longer has %s, which were taken out and so are not stored again",
            ),
        ):
            if names:
                logger.warning("thread %r " + text, self.source.thread_id, list(names))


def _any_held(copy: Copy, messages: list[ChatMessage]) -> bool:
    return any(map(copy.transcript.knows, [message.id for message in messages]))


def _as_loaded(copy: Copy, transcript: list[ChatMessage]) -> LastList | None:
    """Return the thread's end as a `LastList`, if the list begins with its revisions."""
    first, thread = transcript[0], copy.transcript
    if not (isinstance(first, ChatMessage) and first.revision and first.id in thread.live):
        return None
    rows = thread.rows[thread.rows.index(thread.live[first.id]) :]
    revisions = [getattr(message, "revision", "") or "" for message in transcript[: len(rows)]]
    if revisions != [row.revision for row in rows]:
        return None
    if not (keeps_its_place(first) and keeps_its_place(transcript[len(rows) - 1])):
        return None
    return LastList([compared_fields(row.message) for row in rows], rows)


def _repeated_part(cached: CachedThread, transcript: list[ChatMessage]) -> list[object]:
    """Return the fields of the list that was saved or loaded last, if this one begins with it."""
    cached.last_list = _as_loaded(cached.end, transcript) or cached.last_list
    if not (cached.last_list and last_list_is_intact(cached, cached.end)):
        return []
    prefix = cached.last_list.fields
    try:
        # Comparing checks identity first, which keeps a turn cheap on a long thread.
        return prefix if list(map(compared_fields, transcript[: len(prefix)])) == prefix else []
    except AttributeError:
        return []  # It is no message, which `distinct` reports.


def _as_last_list(messages: list[ChatMessage], prefix: list[object], copy: Copy) -> LastList | None:
    """Return a list that was just saved. `prefix` has the `compared_fields` of its first part."""
    thread = copy.transcript
    first, last = thread.live.get(messages[0].id), thread.live.get(messages[-1].id)
    if not (first and last and keeps_its_place(messages[0]) and keeps_its_place(messages[-1])):
        return None
    rows = thread.rows[thread.rows.index(first) : thread.rows.index(last) + 1]
    live, new = thread.live, messages[len(prefix) :]
    own = [_out_of_reach(message, live.get(message.id)) for message in new]
    return LastList(prefix + list(map(compared_fields, own)), rows) if rows else None


def _out_of_reach(message: ChatMessage, row: Row | None) -> ChatMessage:
    """Return an equal message that the caller cannot change: the row's own, if it came from it."""
    if row and row.message and message.revision and message.revision == row.revision:
        return row.message
    return detached(message)


def _rows_since(messages: list[ChatMessage], copy: Copy) -> int:
    """Return about how many rows it takes to save this list again without a read."""
    first = copy.transcript.live.get(messages[0].id) if messages else None
    return max(len(messages), copy.next_index - first.position if first else 0)
