"""A `SessionStore` for the Claude Agent SDK. Needs the `[claude-agent-sdk]` extra."""

import contextlib
import itertools
from typing import Any, cast

import anyio
import attrs

from ..._errors import MemoryLayerError, PermissionDeniedError
from ..._messages.message import ChatMessage
from ..._store import Store
from ..._threads.records import Thread
from .._conversation import Conversation, logger, needs_extra, one_per_loop, summary
from ._batches import Batch, Sent, quoting
from ._codec import LINES
from ._entries import Entry
from ._loading import entries_of
from ._quotes import Prompts
from ._tail import Tail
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


class MemoryLayerSessionStore(SessionStore):
    """Keeps each session in a thread, and each of its subagents in a sub-thread.

    An entry is one message, whose id is the entry's uuid. What the program writes for itself is a
    system message with no parts. The sessions belong to the user of `store`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sent: dict[str, Sent] = {}

    def thread_id(self, project_key: str, session_id: str) -> str:
        """Return the id of a session's thread, to load or follow it with a `Store`."""
        return session_thread_id(project_key, session_id)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store the entries in order. A batch that is sent again stores nothing twice."""
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("entries must be a list of dicts")
        if not entries:
            return
        async with self._lock(key):
            thread_id = await self._thread_to_write(key)
            tail = Tail(self._store, thread_id)
            count = await self._append(thread_id, cast(list[Entry], entries), tail)
            if key.get("subpath") is None and is_fold_due(tail, count):
                await self._store_fold(thread_id, key)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """Return the entries, with what others have written in the thread, or None for none."""
        subpath, subagents = _subpath(key), await self._subagents(key)
        threads = [_main_thread_id(key)] if subpath is None else subagents.get(subpath, [])
        messages = {
            message.id: message
            for thread_id in threads
            for message in await self._store.load_history(thread_id, window=None)
        }
        return cast(list[SessionStoreEntry], entries_of(list(messages.values()))) or None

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
                self._sent.pop(thread_id, None)
                await self._store.delete_thread(thread_id)

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """Return the subpaths of the session's subagents."""
        return list(await self._subagents(key))

    def _lock(self, key: SessionKey) -> anyio.Lock:
        """Calls take effect in the order in which they were made."""
        return one_per_loop((id(self), _main_thread_id(key), key.get("subpath")), anyio.Lock)

    async def _threads_of(self, key: SessionKey) -> list[str]:
        if (subpath := _subpath(key)) is None:
            return [_main_thread_id(key)]
        return (await sub_threads(self._store, _main_thread_id(key))).get(subpath, [])

    async def _subagents(self, key: SessionKey | SessionListSubkeysKey) -> dict[str, list[str]]:
        """Return their threads by subpath, or delete all if the session has been cleared since."""
        parent_id = _main_thread_id(key)
        # The anchor is stored before any sub-thread, so it must be looked for after them.
        if not (found := await sub_threads(self._store, parent_id)):
            return {}
        messages, anchor = await self._store.load_history(parent_id, window=None), _anchor().id
        if any(message.id == anchor for message in messages):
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

    async def _append(self, thread_id: str, entries: list[Entry], tail: Tail) -> int:
        """Return how many of the entries were new."""
        conversation = Conversation(self._store, thread_id, LINES)
        batch = Batch(entries, self._sent.get(thread_id))
        await tail.read_until(batch.is_far_enough)
        lines, sent = batch.place(tail)
        self._remember(thread_id, sent)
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
        self._remember(thread_id, attrs.evolve(sent, is_stored=True))
        return len(appended)

    def _remember(self, thread_id: str, sent: Sent) -> None:
        self._sent.pop(thread_id, None)
        self._sent[thread_id] = sent
        for oldest in list(self._sent)[:-_TRANSCRIPTS_REMEMBERED]:
            self._sent.pop(oldest, None)

    async def _store_fold(self, thread_id: str, key: SessionKey) -> None:
        tail = Tail(self._store, thread_id)
        try:
            fold = await read_fold(key, tail)
            if fold.through:
                conversation = Conversation(self._store, thread_id, FOLDS)
                await conversation.append([FOLDS.to_message(fold)], after=tail.anchor)
        except MemoryLayerError as error:
            # The entries are stored, and until the next fold a listing only reads more of them.
            logger.warning("thread %r: its summary was not stored: %s", thread_id, summary(error))


def _anchor() -> ChatMessage:
    return FOLDS.to_message(Fold())


def _main_thread_id(key: SessionKey | SessionListSubkeysKey) -> str:
    return session_thread_id(key["project_key"], key["session_id"])


def _subpath(key: SessionKey) -> str | None:
    if (subpath := key.get("subpath")) is not None and not subpath:
        raise ValueError("subpath must not be empty; leave it out for the main transcript")
    return subpath


def _mtime(thread: Thread) -> int:
    return int(thread.updated_at.timestamp() * 1000)
