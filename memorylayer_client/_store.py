"""The client for transcripts and threads."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, Self

import attrs

from ._core.api import Api, Client, Unset
from ._core.ids import text_list
from ._core.paging import DEFAULT_MAX_ITEMS, Pager, check_count
from ._core.retry import DEFAULT_RETRY, Retry, logger, summary
from ._core.workspaces import ensure_workspace
from ._errors import MemoryLayerError, PermissionDeniedError
from ._follow.follower import Follower, MessageAdded, MessageRemoved
from ._messages.message import ChatMessage
from ._threads import records
from ._threads.records import Thread
from ._threads.snapshot import Snapshots
from ._transcript.history import History, SaveResult
from ._transcript.ledger import Ledgers
from ._transcript.pages import message_pager
from ._transcript.table import Receipt, Table
from ._transport.protocol import Authority, Transport


def _listed(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    if not isinstance(messages, Iterable):
        raise ValueError(f"messages must be a list, not {type(messages).__name__}")
    return list(messages)


class Store(Client):
    """Threads and their messages, each message stored once and in order.

    `window` is how many messages a load returns. `ownership="user"` keeps threads in the calling
    user's own home, the same from every workspace. `verify=True` reads back after each append.
    Share one Store among tasks: it and its `using` copies remember what threads hold.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        workspace: str,
        authority: Authority | None = None,
        retry: Retry = DEFAULT_RETRY,
        window: int | None = 200,
        ownership: Literal["workspace", "user"] = "workspace",
        verify: bool = False,
    ) -> None:
        super().__init__(transport, workspace=workspace, authority=authority, retry=retry)
        self._window = None if window is None else check_count("window", window)
        self._ownership = ownership
        self._verify = verify
        self._ledgers = Ledgers()
        self._snapshots = Snapshots()
        self._find_home()

    def using(
        self, *, workspace: str | None = None, authority: Authority | Unset | None = Unset.UNSET
    ) -> Self:
        """Return a cheap copy for another workspace or user. `authority=None` drops the user."""
        clone = super().using(workspace=workspace, authority=authority)
        clone._find_home()
        return clone

    def _find_home(self) -> None:
        self._home: Api = records.home(self._api, self._ownership)
        self._scope = self._home.workspace, self._home.authority
        self._snapshot = self._snapshots.get(self._scope)

    @contextlib.contextmanager
    def _history(self, thread_id: str) -> Iterator[History]:
        table, key = Table(self._home, thread_id), (self._scope, thread_id)
        origin = self._api.workspace if self._home is not self._api else None
        ledger = self._ledgers.get(key)
        try:
            yield History(table, ledger, origin, self._verify)
        finally:
            self._ledgers.keep(key, ledger)

    def _window_or(self, window: int | Unset | None) -> int | None:
        if isinstance(window, Unset):
            return self._window
        return None if window is None else check_count("window", window)

    async def load_history(
        self,
        thread_id: str,
        *,
        window: int | Unset | None = Unset.UNSET,
        skip_unreadable: bool = False,
    ) -> list[ChatMessage]:
        """Return the newest `window` messages, oldest first. `window=None` gives them all.

        An unknown thread is empty. The list is shorter where it would open with a tool result
        whose call was cut off. A row that cannot be decoded raises `UnreadableMessageError`,
        unless `skip_unreadable` is set.
        """
        with self._history(thread_id) as history:
            return await history.load(self._window_or(window), skip_unreadable=skip_unreadable)

    async def save_history(self, thread_id: str, messages: Iterable[ChatMessage]) -> SaveResult:
        """Append those of `messages` whose ids the thread lacks, creating it if need be.

        Nothing is deleted or updated. All input is checked before the first write. After an error
        or a cancellation, call it again with the same messages.
        """
        with self._history(thread_id) as history:
            result = await history.save(_listed(messages))
        await self._note_append(thread_id, history.receipt)
        return result

    async def append_messages(self, thread_id: str, messages: Iterable[ChatMessage]) -> SaveResult:
        """Append messages without reading the thread first. It too is safe to repeat."""
        with self._history(thread_id) as history:
            result = await history.append(_listed(messages))
        await self._note_append(thread_id, history.receipt)
        return result

    def messages(
        self,
        thread_id: str,
        *,
        page_size: int = 500,
        max_items: int | None = None,
        skip_unreadable: bool = False,
    ) -> Pager[ChatMessage]:
        """Return a pager over the whole thread, oldest first."""
        return message_pager(
            Table(self._home, thread_id),
            page_size=page_size,
            max_items=max_items,
            skip_unreadable=skip_unreadable,
        )

    async def remove_messages(self, thread_id: str, message_ids: Iterable[str]) -> list[str]:
        """Delete these messages, and return the ids of those that the thread held."""
        wanted = set(text_list("message_ids", message_ids)) - {""}
        with self._history(thread_id) as history:
            return await history.remove(wanted) if wanted else []

    async def delete_history(self, thread_id: str) -> None:
        """Delete every message, and keep the thread."""
        with self._history(thread_id) as history:
            await history.remove(None)

    def follow(
        self,
        thread_id: str,
        *,
        after: str | None = None,
        interval: float = 0.1,
        max_interval: float = 0.75,
        skip_unreadable: bool = False,
    ) -> AsyncIterator[MessageAdded | MessageRemoved]:
        """Yield the current window, then every change, until the loop ends or access is refused.

        `after` starts behind that message instead, or with the whole thread if it is not there.
        The time between polls grows from `interval` to `max_interval` while nothing happens.
        """
        return Follower(
            Table(self._home, thread_id),
            window=self._window,
            after=after,
            interval=interval,
            max_interval=max_interval,
            skip_unreadable=skip_unreadable,
        )

    async def create_thread(
        self,
        title: str | None = None,
        *,
        parent_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Thread:
        """Return a new thread, or a sub-thread of `parent_id`. The server chooses its id."""
        return self._note(
            await records.create_thread(
                self._home, title=title, parent_id=parent_id, metadata=metadata
            )
        )

    async def get_thread(self, thread_id: str) -> Thread | None:
        """Return the thread's record, or None if there is no such thread."""
        thread = await records.get_thread(self._home, thread_id)
        self._snapshot.put(thread_id, thread)
        return thread

    def list_threads(
        self,
        *,
        parent_id: str | None = None,
        include_archived: bool = False,
        page_size: int = 200,
        max_items: int | None = DEFAULT_MAX_ITEMS,
    ) -> Pager[Thread]:
        """Return a pager of the top-level threads, or one thread's sub-threads, newest first.

        A thread that is updated during the walk comes at the end, if it has not come already.
        """
        return records.list_threads(
            self._home,
            parent_id=parent_id,
            include_archived=include_archived,
            page_size=page_size,
            max_items=max_items,
        )

    async def rename_thread(self, thread_id: str, title: str) -> Thread:
        """Set the title, and return the thread."""
        if not isinstance(title, str):
            raise ValueError(f"title must be text, not {type(title).__name__}")
        body = {"title": title}
        return self._note(await records.change_thread(self._home, "PUT", thread_id, body=body))

    async def touch_thread(self, thread_id: str, first_user_text: str = "") -> Thread:
        """Move the thread to the top, and title it from the text if it has no title yet."""
        return self._note(await records.touch_thread(self._home, thread_id, first_user_text))

    async def archive_thread(self, thread_id: str) -> Thread:
        """Hide the thread from lists until it is restored or written to."""
        return self._note(await records.change_thread(self._home, "POST", thread_id, "/archive"))

    async def restore_thread(self, thread_id: str) -> Thread:
        """Bring an archived thread back."""
        return self._note(await records.change_thread(self._home, "POST", thread_id, "/restore"))

    async def delete_thread(self, thread_id: str) -> None:
        """Delete the thread with its messages and sub-threads. A missing one is no error."""
        family = [records.check_thread_id(thread_id)]
        for member in family:
            children = records.list_threads(self._home, parent_id=member, include_archived=True)
            family += [child.id async for child in children if child.id not in family]
        async with contextlib.AsyncExitStack() as held:
            for member in family:
                await held.enter_async_context(held.enter_context(self._history(member)).deleting())
            await records.delete_thread(self._home, thread_id)
        for member in family:
            self._snapshot.put(member, None)

    @property
    def threads(self) -> tuple[Thread, ...]:
        """The top-level threads that are not archived, newest first, with no I/O.

        `refresh` fills it, and this Store's own changes keep it current.
        """
        return self._snapshot.visible()

    async def refresh(self) -> None:
        """Ensure the workspace, where the caller may, and fill `threads` from the server."""
        with contextlib.suppress(PermissionDeniedError):
            await self.ensure_workspace()
        await self._snapshot.fill(self.list_threads().collect)

    async def ensure_workspace(self) -> None:
        """Create the workspace unless it exists. Any number of clients may do so at once."""
        await ensure_workspace(self._api)

    def _note(self, thread: Thread) -> Thread:
        self._snapshot.put(thread.id, thread)
        return thread

    async def _note_append(self, thread_id: str, receipt: Receipt | None) -> None:
        if receipt is None:
            return
        if known := self._snapshot.get(thread_id):
            time = datetime.fromisoformat(receipt.created_at)
            self._note(
                attrs.evolve(known, updated_at=time, message_count=receipt.count, archived=False)
            )
        elif self._snapshot.filled:
            try:
                await self.get_thread(thread_id)
            except MemoryLayerError as error:
                # The messages are stored, so the save must not be reported as failed.
                logger.warning("thread %r is not in the snapshot: %s", thread_id, summary(error))
