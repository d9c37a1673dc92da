"""The client for transcripts and threads."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, Self, overload

import attrs

from ._core.api import Client, Unset
from ._core.ids import text_list
from ._core.paging import DEFAULT_MAX_ITEMS, Pager, check_count
from ._core.retry import DEFAULT_RETRY, Retry
from ._core.workspaces import ensure_workspace
from ._erasure.workspace import delete_workspace
from ._errors import NotFoundError, PermissionDeniedError
from ._follow import Follower, ThreadListFollower
from ._follow.events import FollowReset, MessageAdded, MessageRemoved, ThreadRemoved, ThreadUpdated
from ._messages.message import ChatMessage
from ._reply import Reply, ReplyBlock, ThreadHandle, stop
from ._threads import listing, records
from ._threads.records import Thread
from ._transcript import lifecycle
from ._transcript.home import Home
from ._transcript.read.context import read_context
from ._transcript.read.history import read_history
from ._transcript.read.pages import message_pager
from ._transcript.read.selection import estimate_tokens
from ._transcript.write.changes import distinct, message_list
from ._transcript.write.compacting import compact
from ._transcript.write.result import SaveResult
from ._transport.protocol import Authority, Transport


def _message_id(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a message's id, not {type(value).__name__}")
    return value


def _metadata(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(metadata, Mapping):
        raise ValueError(f"metadata must be a dict, not {type(metadata).__name__}")
    return metadata


class Store(Client):
    """Threads and their messages, each message stored once and in order.

    Share one Store among tasks, loops and threads. It and its `using` copies remember what they
    have read, so that a turn reads only what is new.

    `window` is how many messages a load returns. `ownership="user"` keeps threads in the calling
    user's own home, which is the same from every workspace.

    Each write is read back, because the SQLite edition can undo one that it has acknowledged.
    `verify=False` saves that request on the PostgreSQL edition, which undoes none. The Store then
    notices a removal that overlapped its own append only at its next read.

    The server's LLM distils memories from threads that have no owner, and not from a user's.
    `extract_memories` turns that on or off for all that this Store writes.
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
        verify: bool = True,
        extract_memories: bool | None = None,
    ) -> None:
        super().__init__(transport, workspace=workspace, authority=authority, retry=retry)
        self._window = None if window is None else check_count("window", window)
        self._home = Home(self._api, ownership, verify, extract_memories)

    def using(
        self, *, workspace: str | None = None, authority: Authority | Unset | None = Unset.UNSET
    ) -> Self:
        """Return a cheap copy for another workspace or user. `authority=None` drops the user."""
        clone = super().using(workspace=workspace, authority=authority)
        clone._home = attrs.evolve(self._home, given_api=clone._api)
        return clone

    @property
    def window(self) -> int | None:
        """How many messages a load returns unless it is told otherwise."""
        return self._window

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
        source, size = self._home.source(thread_id), self._window_or(window)
        return await read_history(source, size, skip_unreadable=skip_unreadable)

    async def load_context(
        self,
        thread_id: str,
        *,
        max_tokens: int | None = None,
        count_tokens: Callable[[ChatMessage], int] | None = None,
    ) -> list[ChatMessage]:
        """Return the opening system messages, the latest summary and what follows, for a model.

        The Store's `window` does not apply. Unfinished replies are left out, and a message whose
        `ref.edits_id` names another stands in that one's place.

        To fit `max_tokens`, the oldest messages after the summary are left out. A tool call and its
        result stay or go together. The opening, the latest user message and the last exchange stay
        even if they do not fit, which logs a warning. The summary goes only if nothing else can.
        Messages go several turns at a time, so that a provider's prompt cache keeps working. A
        trimmed context therefore usually fills three quarters of `max_tokens` or more.

        `count_tokens` measures one message. The default is an estimate: a token for three bytes,
        four more for the message, and 1,500 for an image or a file.
        """
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        return await read_context(
            self._home.source(thread_id), max_tokens, count_tokens or estimate_tokens
        )

    def messages(
        self,
        thread_id: str,
        *,
        page_size: int = 500,
        max_items: int | None = None,
        skip_unreadable: bool = False,
        newest_first: bool = False,
    ) -> Pager[ChatMessage]:
        """Return a pager over the whole thread, from its start or back from its end.

        It gives each message once, also while others write. A page token works in any process.
        """
        return message_pager(
            self._home.source(thread_id),
            newest_first=newest_first,
            page_size=page_size,
            max_items=max_items,
            skip=skip_unreadable,
        )

    async def save_history(
        self,
        thread_id: str,
        messages: Iterable[ChatMessage],
        *,
        update: bool | None = None,
        exclusive: bool = False,
        strict: bool = True,
    ) -> SaveResult:
        """Append those of `messages` that are new, creating the thread if need be.

        All input is checked before the first write. After an error or a cancellation, call it again
        with the same messages. A save sets `revision` on the objects that you pass.

        What others have changed or removed stays so. If you have changed a stored message, the save
        raises `ValueError`, unless `update` is True to store the change or False to leave it.

        `StaleHistoryError` says that the thread was cleared or deleted, or that someone else has
        changed a message that you changed too. Messages that you made and that come before the
        first user message, such as a prompt and a greeting, may open a cleared thread again.

        With `exclusive`, it also raises that error if someone has added a message since your list,
        or has edited or removed one in it. A new summary or new `meta` does not count. Of racing
        saves one wins, and repeating the winner succeeds.

        `strict=False` also takes roles and statuses that the messaging spec does not list, to copy
        what another client stored. A save to an expired thread raises `NotFoundError`.
        """
        await records.check_new_thread_id(self._home.api, thread_id)
        async with self._home.writing(thread_id) as changes:
            return await changes.save(
                message_list(messages), update=update, exclusive=exclusive, strict=strict
            )

    async def append_messages(self, thread_id: str, messages: Iterable[ChatMessage]) -> SaveResult:
        """Append the messages that the thread lacks. It is safe to repeat.

        Unlike a save, it stores a message anew that was removed or cleared. A message that was
        replaced stays out.
        """
        await records.check_new_thread_id(self._home.api, thread_id)
        async with self._home.writing(thread_id) as changes:
            return await changes.append(message_list(messages))

    async def update_message(self, thread_id: str, message: ChatMessage) -> SaveResult:
        """Give the stored message with this id new content or `meta`, in its old place.

        It overwrites whatever is stored, and raises `StaleHistoryError` if the thread lacks the
        message. The old text leaves the server, with any summary of it.

        An update also drops the copies that no longer match the parts: a framework's own JSON in
        `meta`, and the model's spelling of a call's arguments in `extra`. All else is stored as you
        give it, such as your own `meta`, a result's `output_text` and a provider's citations.
        """
        async with self._home.writing(thread_id) as changes:
            return await changes.update(message)

    async def replace_messages(
        self, thread_id: str, old_ids: Iterable[str], new_messages: Iterable[ChatMessage]
    ) -> SaveResult:
        """Put `new_messages` where the old ones stand, to regenerate or to edit and resend.

        Of racing calls one wins, and it may be repeated. If someone else has taken an old message
        out, the call raises `StaleHistoryError` and stores nothing. A new message whose id the
        thread holds is updated in its place. Only this method brings a replaced message back.
        """
        old = [name for name in text_list("old_ids", old_ids) if name]
        await records.check_new_thread_id(self._home.api, thread_id)
        async with self._home.writing(thread_id) as changes:
            return await changes.replace(old, message_list(new_messages))

    def reply(
        self,
        thread_id: str,
        context: Iterable[ChatMessage],
        *,
        replacing: Iterable[str] = (),
        in_generator: bool = False,
    ) -> contextlib.AbstractAsyncContextManager[Reply]:
        """Return a block that stores an answer while it is written, for every follower to see.

        `context` is what the model is given. Entering saves the new messages at its end, other than
        system messages, and an empty draft. It raises `StaleHistoryError` and stores nothing if the
        thread has moved on from `context`, or if another reply is being written, which can take a
        few seconds to tell. The draft of a worker that has died is taken over and begun afresh,
        once it has expired. That can take about 12 seconds.

        `replacing` has the ids of the messages to regenerate, which stay until the reply has some
        text. To edit a question, end `context` with the new one, and name the old one and all that
        follows it. Those go at once.

        Pass `in_generator=True` if the block has a `yield`. A stop then ends it at its next write,
        instead of cancelling what the task awaits, which may be the generator's reader.
        """
        old = [name for name in text_list("replacing", replacing) if name]
        return ReplyBlock(self._handle(thread_id), message_list(context), old, in_generator)

    async def stop_reply(self, thread_id: str) -> bool:
        """Stop the reply that any process is writing, and return whether there was one.

        The thread keeps the text so far, with "stopped" in `meta["reply_status"]`.
        """
        return await stop(self._handle(thread_id))

    def _handle(self, thread_id: str) -> ThreadHandle:
        return ThreadHandle(self._home, records.check_thread_id(thread_id))

    async def compact(
        self,
        thread_id: str,
        summary_text: str,
        *,
        covering: Iterable[ChatMessage] | None = None,
        through: str | None = None,
    ) -> ChatMessage:
        """Store and return a summary, from which `load_context` then starts.

        `covering` is the messages that you made the summary from, in order. The summary stands for
        the thread up to the last of them. If one has been removed or edited since you loaded it,
        the call stores nothing and raises `StaleHistoryError`. A later change to one removes the
        summary.

        In place of `covering`, `through` can give the id of the last covered message. The summary
        is then checked against this Store's latest load of the thread, if that had the message.

        No message is removed. The summary is a system message whose `meta["summary_through"]` is
        the id of the last message that it covers. A new summary takes over from the old one.
        """
        if not isinstance(summary_text, str) or not summary_text.strip():
            raise ValueError("summary_text must be text and not blank")
        if covering is None and through is not None:
            covered: list[ChatMessage] | str = _message_id("through", through)
        elif through is not None or not (covered := distinct(message_list(covering or ()))):
            raise ValueError("pass either covering, with at least one message, or through")
        async with self._home.writing(thread_id) as changes:
            return await compact(changes, summary_text, covered)

    async def remove_messages(self, thread_id: str, message_ids: Iterable[str]) -> list[str]:
        """Remove these messages for good, and return the ids of those that this call removed."""
        wanted = [name for name in text_list("message_ids", message_ids) if name]
        async with self._home.writing(thread_id) as changes:
            return await changes.remove(wanted)

    async def delete_history(self, thread_id: str) -> None:
        """Remove every message, and keep the thread.

        The thread is empty for every reader at once, and what is sent after that stays. The call
        then deletes the old rows, with one request each, and other writes to the thread wait for
        that. If it is killed, the next write deletes the rest. `delete_thread` is much faster.
        """
        async with self._home.writing(thread_id) as changes:
            await changes.clear()

    @overload
    def follow(
        self,
        thread_id: str,
        *,
        cursor: None = None,
        interval: float = 0.1,
        max_interval: float = 0.75,
        skip_unreadable: bool = False,
    ) -> AsyncGenerator[MessageAdded | MessageRemoved, None]: ...

    @overload
    def follow(
        self,
        thread_id: str,
        *,
        cursor: str | None,
        interval: float = 0.1,
        max_interval: float = 0.75,
        skip_unreadable: bool = False,
    ) -> AsyncGenerator[MessageAdded | MessageRemoved | FollowReset, None]: ...

    def follow(
        self,
        thread_id: str,
        *,
        cursor: str | None = None,
        interval: float = 0.1,
        max_interval: float = 0.75,
        skip_unreadable: bool = False,
    ) -> AsyncGenerator[MessageAdded | MessageRemoved | FollowReset, None]:
        """Yield the thread's current window, and then every change, until you leave the loop.

        A thread that does not exist yet is waited for. A clear or a delete removes each message.
        Outages are waited out with a logged warning, and any other error ends the loop. Cancelling
        a wait loses no event, and the iterator needs no closing.

        `cursor`, from an earlier event, gives only what has changed since that event. If it cannot
        tell, as after a clear or for another thread's cursor, `FollowReset` and the window come.

        The time between polls grows from `interval` to `max_interval` while nothing happens. The
        followers of one Store share their polls if they have the same workspace and authority.
        """
        return Follower(
            self._home,
            records.check_thread_id(thread_id),
            interval=interval,
            max_interval=max_interval,
            window=self._window,
            cursor=cursor,
            skip_unreadable=skip_unreadable,
        )

    def follow_threads(
        self, *, interval: float = 0.1, max_interval: float = 0.75
    ) -> AsyncGenerator[ThreadUpdated | ThreadRemoved, None]:
        """Yield each thread that `threads` would list, newest first, and then every change.

        It keeps `threads` current for as long as it is iterated. In a list of 20 threads or more,
        another process's delete or archive of an older thread can take six polls to show.
        """
        return ThreadListFollower(self._home, interval=interval, max_interval=max_interval)

    async def create_thread(
        self,
        title: str | None = None,
        *,
        parent_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        expires_at: datetime | None = None,
    ) -> Thread:
        """Return a new thread, or a sub-thread of `parent_id`. The server chooses its id.

        After `expires_at` the thread cannot be read, and the server deletes it within an hour. An
        expiry cannot be set or changed later, and a sub-thread expires no later than its parent.

        The PostgreSQL edition cannot store NUL in a title or in metadata, and the call then raises
        `ValueError`.
        """
        return await lifecycle.create_thread(self._home, title, parent_id, metadata, expires_at)

    async def fork_thread(self, thread_id: str, *, through: str | None = None) -> Thread:
        """Return a copy of the thread under a new id, with its messages up to `through`."""
        last_id = None if through is None else _message_id("through", through)
        return await lifecycle.fork_thread(self._home, thread_id, last_id)

    async def get_thread(self, thread_id: str) -> Thread | None:
        """Return the thread's record, or None if there is no such thread."""
        return await self._home.get_thread(thread_id)

    def list_threads(
        self,
        *,
        parent_id: str | None = None,
        include_archived: bool = False,
        all_users: bool = False,
        page_size: int = 200,
        max_items: int | None = DEFAULT_MAX_ITEMS,
    ) -> Pager[Thread]:
        """Return a pager of the top-level threads, or one thread's sub-threads, newest first.

        It lists the caller's own threads. For a caller with no user, those are the ones that have
        no owner. With `all_users`, such a caller lists everyone's, but cannot read or delete a
        user's. A thread that is updated during the walk comes once, in its old place or at the end.

        The PostgreSQL edition lists threads by creation, so there each walk and each `page()` reads
        the whole list and sorts it. That read raises `PageLimitError` past 100,000 threads, unless
        `max_items` is larger or None.
        """
        return listing.list_threads(
            self._home.api,
            parent_id=parent_id,
            include_archived=include_archived,
            page_size=page_size,
            max_items=max_items,
            all_users=all_users,
            on_page=self._home.snapshot.note_users_threads if all_users else None,
        )

    async def rename_thread(self, thread_id: str, title: str) -> Thread:
        """Set the title and return the thread. A missing thread raises `NotFoundError`."""
        if not isinstance(title, str):
            raise ValueError(f"title must be text, not {type(title).__name__}")
        return self._home.note(await records.rename_thread(self._home.api, thread_id, title))

    async def update_thread(self, thread_id: str, *, metadata: Mapping[str, Any]) -> Thread:
        """Replace the thread's metadata whole, and return the thread."""
        body = {"metadata": _metadata(metadata)}
        return self._home.note(
            await records.change_thread(self._home.api, "PUT", thread_id, body=body)
        )

    async def touch_thread(self, thread_id: str, first_user_text: str = "") -> Thread:
        """Move the thread to the top of the list, and return it.

        A thread that has no title yet, or Go's "New chat", gets up to 60 characters of the text.
        """
        return self._home.note(
            await records.touch_thread(self._home.api, thread_id, first_user_text)
        )

    async def archive_thread(self, thread_id: str) -> Thread:
        """Hide the thread from lists until it is restored or written to."""
        return self._home.note(
            await records.change_thread(self._home.api, "POST", thread_id, "/archive")
        )

    async def restore_thread(self, thread_id: str) -> Thread:
        """Bring an archived thread back."""
        return self._home.note(
            await records.change_thread(self._home.api, "POST", thread_id, "/restore")
        )

    async def delete_thread(self, thread_id: str) -> None:
        """Delete the thread with its messages, its sub-threads and what was distilled from them.

        A missing one is no error, unless `list_threads(all_users=True)` has shown it as a user's.
        """
        await lifecycle.delete_thread(self._home, thread_id)

    @property
    def threads(self) -> tuple[Thread, ...]:
        """The top-level threads that are not archived, newest first, with no I/O.

        `refresh` fills it, and this Store's own changes keep it current. Each workspace and user
        has its own, which lasts while you hold its Store or is among the 256 used last. Between
        refreshes it grows by at most 1,000 threads, and then the least recently changed drop out.
        """
        return self._home.snapshot.visible()

    async def refresh(self) -> None:
        """Ensure the workspace, where the caller may, and fill `threads` from the server."""
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            await self.ensure_workspace()
        await self._home.snapshot.fill(self.list_threads().collect)

    async def ensure_workspace(self) -> None:
        """Create the workspace unless it exists. Any number of clients may do so at once."""
        await ensure_workspace(self._api)

    async def delete_workspace(self) -> None:
        """Erase the workspace for every user, with its named memory and checkpoints.

        Threads that are kept with `ownership="user"` are in no workspace, and stay.

        The PostgreSQL edition cannot delete a workspace. There the call deletes item by item, and
        raises a `MemoryLayerError` that names what stays: revisions, refinement records, entities,
        articles and other users' threads. Call `erase_user` for each of those users, and then
        repeat this call with no user.
        """
        try:
            await delete_workspace(self._api)
        finally:
            self._home.cache.forget()
            self._home.snapshots.empty(self._api.workspace)

    async def ping(self) -> None:
        """Return if this Store can read its threads, or else raise what a real call would.

        It makes one small request, with no retries, and changes nothing.
        """
        once = self._home.api.with_one_attempt()
        await listing.ThreadList(once).slice(0, 1)


def home_of(store: Store) -> Home:
    """Return a Store's state, for the parts of this package that are built on a Store."""
    return store._home


def with_options(store: Store, **options: Any) -> Store:
    """Return a copy with another `ownership`, `verify` or `extract_memories`. It shares caches."""
    clone = store.using()
    clone._home = attrs.evolve(clone._home, **options)
    return clone
