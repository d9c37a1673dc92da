"""A `SessionStore` for the Claude Agent SDK. Needs the `[claude-agent-sdk]` extra.

The SDK runs Claude Code, called "the program" here, and hands over the entries of its transcript
in batches. Each entry becomes one message.
"""

import contextlib
import itertools
from typing import Any, cast

import anyio
import attrs

from ..._errors import MemoryLayerError, PermissionDeniedError
from ..._messages.message import ChatMessage
from ..._store import Store
from ..._threads.records import Thread
from .._conversation import Conversation, LruCache, logger, needs_extra, one_per_loop, summary
from ._batches import Batch, LastAppend, quoting
from ._codec import LINES
from ._entries import Entry
from ._loading import entries_of
from ._quotes import Prompts
from ._tail import TranscriptTail
from ._threads import create_sub_thread, session_thread_id, session_threads, sub_threads

with needs_extra("claude-agent-sdk"):
    from claude_agent_sdk import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStore,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
    )

    from ._summaries import FOLDS, Fold, is_fold_due, read_fold, read_summary

__all__ = ["MemoryLayerSessionStore"]

_TRANSCRIPTS_REMEMBERED = 256
_SESSIONS_READ_AT_ONCE = 8


@attrs.define
class _WriteState:
    """What this process knows of its own writes to one transcript."""

    last: LastAppend | None = None


class MemoryLayerSessionStore(SessionStore):
    """Keeps each session in a thread, and each of its subagents in a sub-thread.

    An entry is one message, whose id is the entry's uuid. Most entries are the Claude program's
    own bookkeeping. Those are system messages with no parts, which count in a Store's `window`.

    The sessions belong to the user of `store`, so make a session store for each user. The SDK files
    a session under its working directory, which must be the same path on every machine.

    A session that is resumed gets what others wrote or edited in its thread, and not what they
    removed. A removed prompt also leaves the session's listing, and takes any compaction summary
    of it along. It stays in titles, in subagents' threads, in the request log of an imported
    session, and in the memory of a program that is still running.

    After a session's thread is cleared, its next load deletes its subagents. `Store.delete_thread`
    deletes them at once. After a `MirrorErrorMessage`, the SDK's `import_session_to_store` adds
    what was lost. The model gets that in order, and the thread shows it at the end.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writers = LruCache[_WriteState](_TRANSCRIPTS_REMEMBERED)

    def thread_id(self, project_key: str, session_id: str) -> str:
        """Return the id of a session's thread, to load or follow it with a `Store`."""
        return session_thread_id(project_key, session_id)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store the entries in order. A batch that is sent again stores nothing twice.

        A new process recognises a batch in which no entry has a uuid only if it is the thread's
        last batch, or follows another repeated one.
        """
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("entries must be a list of dicts")
        if not entries:
            return
        async with self._lock(key):
            thread_id = await self._thread_to_write(key)
            tail = TranscriptTail(self._store, thread_id)
            count = await self._append(thread_id, cast(list[Entry], entries), tail)
            if key.get("subpath") is None and is_fold_due(tail, count):
                await self._store_fold(thread_id, key)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """Return the entries, with what others have written in the thread, or None for none."""
        if (subpath := _subpath(key)) is None:
            subagents = await sub_threads(self._store, _main_thread_id(key))
            messages = await self._messages_in([_main_thread_id(key)])
            await self._unless_cleared(subagents, messages)
        else:
            messages = await self._messages_in((await self._subagents(key)).get(subpath, []))
        return cast(list[SessionStoreEntry], entries_of(messages)) or None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """Return each session of the project, with the time of its thread's last change."""
        return [
            {"session_id": session_id, "mtime": _mtime(thread)}
            for session_id, thread in (await session_threads(self._store, project_key)).items()
            # A thread that was begun for a subagent's sake has one message, and no entry.
            if thread.message_count > 1
            or await self.load({"project_key": project_key, "session_id": session_id})
        ]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """Return a summary of each session of the project, from its opening and its last turn."""
        threads = await session_threads(self._store, project_key)
        waiting, found = iter(threads.items()), dict[str, Any]()

        async def read() -> None:
            for session_id, thread in waiting:
                key = SessionKey(project_key=project_key, session_id=session_id)
                found[session_id] = await read_summary(self._store, thread.id, key)

        try:
            async with anyio.create_task_group() as readers:
                for _ in range(_SESSIONS_READ_AT_ONCE):
                    readers.start_soon(read)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [
            {"session_id": session_id, "mtime": _mtime(thread), "data": found[session_id]}
            for session_id, thread in threads.items()
            if found[session_id] is not None
        ]

    async def delete(self, key: SessionKey) -> None:
        """Delete a session's thread with its subagents', or with a `subpath` only that one."""
        async with self._lock(key):
            for thread_id in await self._threads_of(key):
                self._writers.get(thread_id, _WriteState).last = None
                await self._store.delete_thread(thread_id)

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """Return the subpaths of the session's subagents."""
        return list(await self._subagents(key))

    def _lock(self, key: SessionKey) -> anyio.Lock:
        """Return a transcript's lock, so that calls take effect in the order they were made."""
        return one_per_loop((id(self), _main_thread_id(key), key.get("subpath")), anyio.Lock)

    async def _threads_of(self, key: SessionKey) -> list[str]:
        if (subpath := _subpath(key)) is None:
            return [_main_thread_id(key)]
        return (await sub_threads(self._store, _main_thread_id(key))).get(subpath, [])

    async def _messages_in(self, thread_ids: list[str]) -> list[ChatMessage]:
        loaded = [await self._store.load_history(one, window=None) for one in thread_ids]
        return list({message.id: message for message in itertools.chain(*loaded)}.values())

    async def _subagents(self, key: SessionKey | SessionListSubkeysKey) -> dict[str, list[str]]:
        """Return the ids of the session's sub-threads, by subpath."""
        if not (found := await sub_threads(self._store, _main_thread_id(key))):
            return {}
        return await self._unless_cleared(found, await self._messages_in([_main_thread_id(key)]))

    async def _unless_cleared(
        self, found: dict[str, list[str]], session: list[ChatMessage]
    ) -> dict[str, list[str]]:
        """Return the sub-threads, or delete them all if their session has been cleared since.

        The anchor is stored before any sub-thread, so `session` must have been read after them.
        """
        anchor = _anchor().id
        if any(message.id == anchor for message in session):
            return found
        with contextlib.suppress(PermissionDeniedError):
            for thread_id in itertools.chain(*found.values()):
                await self._store.delete_thread(thread_id)
        return {}

    async def _thread_to_write(self, key: SessionKey) -> str:
        if threads := await self._threads_of(key):
            return threads[0]
        parent_id = _main_thread_id(key)
        if not await self._subagents(key):
            # This also makes the session's thread, since a subagent's entries can come first.
            await self._store.append_messages(parent_id, [_anchor()])
        return await create_sub_thread(self._store, parent_id, key["subpath"])

    async def _append(self, thread_id: str, entries: list[Entry], tail: TranscriptTail) -> int:
        """Return how many of the entries were new."""
        conversation = Conversation(self._store, thread_id, LINES)
        self._writers.keep(thread_id, writer := self._writers.get(thread_id, _WriteState))
        batch = Batch(entries, writer.last)
        await tail.read_until(batch.is_far_enough)
        lines, sent = batch.place(tail)
        writer.last = sent
        # Those that are stored are listed too, so that the Store can mend a batch that was torn.
        messages = [
            tail.messages.get(name) or LINES.to_message(lines[name], name) for name in lines
        ]
        anchor = tail.anchor
        appended = await conversation.append(
            messages, after=None if anchor and anchor.id in lines else anchor
        )
        # A prompt that waited in the program's queue was copied there before it had a message.
        prompts = Prompts({name: line.entry for name, line in lines.items()})
        for name, line in tail.lines.items():
            if quoted := quoting(line, prompts):
                await conversation.update(tail.messages[name], quoted)
        writer.last = attrs.evolve(sent, is_stored=True)
        return len(appended)

    async def _store_fold(self, thread_id: str, key: SessionKey) -> None:
        tail = TranscriptTail(self._store, thread_id)
        try:
            fold = await read_fold(key, tail)
            if fold.through:
                conversation = Conversation(self._store, thread_id, FOLDS)
                await conversation.append([FOLDS.to_message(fold)], after=tail.anchor)
        except MemoryLayerError as error:
            # The entries are stored, and until the next fold a listing only reads more of them.
            logger.warning("thread %r: its summary was not stored: %s", thread_id, summary(error))


def _anchor() -> ChatMessage:
    """Return the message that a session's thread has for as long as its subagents count."""
    return FOLDS.to_message(Fold())


def _main_thread_id(key: SessionKey | SessionListSubkeysKey) -> str:
    return session_thread_id(key["project_key"], key["session_id"])


def _subpath(key: SessionKey) -> str | None:
    if (subpath := key.get("subpath")) is not None and not subpath:
        raise ValueError("subpath must not be empty; leave it out for the main transcript")
    return subpath


def _mtime(thread: Thread) -> int:
    return int(thread.updated_at.timestamp() * 1000)
