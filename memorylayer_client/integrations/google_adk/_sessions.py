"""ADK's session service."""

import asyncio
import contextlib
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from ..._errors import PermissionDeniedError
from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import Conversation, History, digest
from .._conversation.clients import undistilled
from ._compactions import outdated_compactions, with_coverage
from ._events import CODEC
from ._log import StateLog, extend
from ._names import check_ids, session_of, session_thread
from ._private import set_version, version_of
from ._shared import Scopes, SharedState, Versioned, write_lock

_Result = TypeVar("_Result")
_READS_AT_ONCE = 8


class MemoryLayerSessionService(BaseSessionService):
    """Keeps each session in a thread, where each event is a message with the event's id.

    ADK's apps and users are kept apart, whether or not the Store has a user. Events come in the
    order in which they were appended, whatever their timestamps.

    A session's state is in system messages with no parts. `user:` state is in the workspace
    `<workspace>.checkpoints`, and `app:` state, up to 256 KiB, in `<workspace>.named-memory`, so a
    grant's scope must include both.

    Other writers' messages reach the model, and do not make a session stale. The model gets an
    assistant's message as another agent's, unless its `addr.agent_id` is your agent's name.
    Frontends still see rewound turns.

    Removing or editing a message also drops any ADK compaction of it, at the next load. The state
    stays, with any copy of the text that an `output_key` has put there. Removing the latest event
    makes a running turn stale, and clearing the thread deletes the session.

    The server's LLM distils nothing that this service writes, unless the Store has
    `extract_memories=True`. If a frontend's Store has no user and writes to these threads, give it
    `extract_memories=False` for the same effect.
    """

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise ValueError(f"store must be a Store, not {type(store).__name__}")
        self._store = store
        self._shared = SharedState(store)
        # By the `id` of each living Session: its thread's end, which saves each append a read.
        # A thread's end is kept only if all its changes to the shared state have been written.
        self._tails: dict[int, StateLog | None] = {}

    @staticmethod
    def thread_id(*, app_name: str, user_id: str, session_id: str) -> str:
        """Return the id of a session's thread, for a frontend to load or follow."""
        check_ids(session_id=session_id)
        return session_thread(app_name, user_id, session_id.strip())

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        """Return a new session. Of racing calls for one id, the rest raise `AlreadyExistsError`."""
        session_id = "" if session_id is None else session_id
        check_ids(session_id=session_id)
        name = session_id.strip() or new_uuid()
        conversation = self._conversation(app_name, user_id, name)
        initial, record_id = Scopes.split(state or {}), ChatMessage.system().id
        notes = await self._shared.prepare(app_name, user_id, initial)

        def plan(tail: StateLog) -> list[ChatMessage]:
            if any(message.id == record_id for message in tail.messages):
                return []
            if tail.latest:
                raise AlreadyExistsError(f"Session with id {name} already exists.")
            return tail.records(record_id, initial.session, get_time(), notes)

        async def write() -> None:
            await extend(conversation, plan)
            await self._shared.apply(app_name, user_id, notes)

        await _uninterrupted(write())
        session = await self.get_session(app_name=app_name, user_id=user_id, session_id=name)
        if session is None:
            raise SessionNotFoundError(f"Session {name} was deleted as it was being created.")
        return session

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        """Return the session with its events in the order of the thread, or None."""
        conversation = self._conversation(app_name, user_id, session_id)
        config = config or GetSessionConfig()
        count, since = config.num_recent_events, config.after_timestamp
        events, tail = await _load(conversation, count if since is None else None)
        if tail.latest is None:
            return None
        events = [event for event in events if since is None or event.timestamp >= since]
        if count is not None:
            events = events[max(len(events) - count, 0) :]
        user_state, app_state = await asyncio.gather(
            self._shared.of_user(app_name, user_id), self._shared.of_app(app_name)
        )
        state = _state(tail, user_state, app_state)
        session = _assemble(app_name, user_id, session_id.strip(), tail, state, events)
        notes = tail.shared_changes
        if not (user_state.unapplied(notes.get("user")) or app_state.unapplied(notes.get("app"))):
            self._keep(session, tail)
        return session

    async def list_sessions(
        self, *, app_name: str, user_id: str | None = None
    ) -> ListSessionsResponse:
        """Return the sessions with their state and no events, the least recently updated first.

        It reads the Store's whole list of threads, and then the end of each session.
        """
        app_state = await self._shared.of_app(app_name)
        found = await self._find(app_name, user_id)
        users = {user: await self._shared.of_user(app_name, user) for user in dict(found)}
        sessions = []

        async def read(user: str, name: str) -> None:
            tail = await StateLog.read(self._conversation(app_name, user, name))
            if tail.latest:
                state = _state(tail, users[user], app_state)
                sessions.append(_assemble(app_name, user, name, tail, state, []))

        for start in range(0, len(found), _READS_AT_ONCE):
            await asyncio.gather(*(read(*ids) for ids in found[start : start + _READS_AT_ONCE]))
        sessions.sort(key=lambda session: (session.last_update_time, session.user_id, session.id))
        return ListSessionsResponse(sessions=sessions)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Delete the session's thread. The user's and the app's state stay."""
        thread_id = self.thread_id(app_name=app_name, user_id=user_id, session_id=session_id)
        await self._store.delete_thread(thread_id)

    async def delete_user(self, *, app_name: str, user_id: str) -> None:
        """Delete all of a user's sessions in the app, and their `user:` state.

        Use it where the Store has no user, since `admin.erase_user` cannot find those threads.
        """
        # The sessions go first, since a session can write its latest changes again.
        for user, name in await self._find(app_name, user_id):
            await self.delete_session(app_name=app_name, user_id=user, session_id=name)
        await self._shared.delete_user(app_name, user_id)

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        """Return the state that a user's sessions share, without the `user:` in its keys."""
        return (await self._shared.of_user(app_name, user_id)).values()

    async def append_event(self, session: Session, event: Event) -> Event:
        """Store the event and its changes to the state, and add it to `session`.

        It raises `StaleSessionError` if another event has come since `session` was loaded, and
        `SessionNotFoundError` if the session is gone. After any other error, call it again with the
        same event. A cancellation waits for the write to finish.
        """
        return event if event.partial else await _uninterrupted(self._append(session, event))

    async def _append(self, session: Session, event: Event) -> Event:
        conversation = self._conversation(session.app_name, session.user_id, session.id)
        message, changes = CODEC.to_message(event), Scopes.split(event.actions.state_delta)
        owner = session.app_name, session.user_id
        async with write_lock(self, conversation):
            if any(earlier.id == event.id for earlier in session.events):
                raise ValueError(f"the session already has an event with the id {event.id!r:.80}")
            if event.actions.compaction:
                message = with_coverage(message, event, (await conversation.load()).stored)
            known = self._tails.get(id(session))
            if known is None or known.version != version_of(session):
                # The writer of the latest event may have died before it wrote the shared state.
                known = await StateLog.read(conversation)
                await self._shared.apply(*owner, known.shared_changes)
            notes = await self._shared.prepare(*owner, changes)
            record_id = f"state_{digest(conversation.thread_id, version_of(session), event.id)}"

            def plan(tail: StateLog) -> list[ChatMessage]:
                if tail.latest and tail.latest.meta == message.meta:
                    return []  # An earlier call stored it, and then failed.
                _check_is_current(session, tail)
                return [*tail.records(record_id, changes.session, event.timestamp, notes), message]

            self._keep(session, None)  # If this call fails, the next must see how far it got.
            tail = await extend(conversation, plan, known)
            if notes:
                await self._shared.apply(*owner, tail.shared_changes)
            self._keep(session, tail)
            set_version(session, tail.version)
            session.last_update_time = event.timestamp
            return await super().append_event(session, event)

    def _conversation(self, app_name: str, user_id: str, session_id: str) -> Conversation[Event]:
        thread_id = self.thread_id(app_name=app_name, user_id=user_id, session_id=session_id)
        return Conversation(undistilled(self._store), thread_id, CODEC)

    async def _find(self, app_name: str, user_id: str | None) -> list[tuple[str, str]]:
        """Return the user and session of each thread that may hold a session."""
        threads = self._store.list_threads(include_archived=True, max_items=None)
        named = filter(None, [session_of(thread.id) async for thread in threads])
        return [
            (user, name)
            for app, user, name in named
            if app == app_name and user_id in (None, user) and name == name.strip()
        ]

    def _keep(self, session: Session, tail: StateLog | None) -> None:
        # A Session cannot be hashed, so no weak dictionary takes one.
        if id(session) not in self._tails:
            weakref.finalize(session, self._tails.pop, id(session))
        self._tails[id(session)] = tail


def _state(tail: StateLog, user: Versioned, app: Versioned) -> Scopes:
    """Return the state that a session sees, including its own changes that are not yet shared."""
    notes = tail.shared_changes
    return Scopes(tail.state, user.values(notes.get("user")), app.values(notes.get("app")))


def _assemble(
    app_name: str, user_id: str, name: str, tail: StateLog, state: Scopes, events: list[Event]
) -> Session:
    session = Session(
        id=name,
        app_name=app_name,
        user_id=user_id,
        state=state.merged(),
        events=events,
        last_update_time=tail.time,
    )
    set_version(session, tail.version)
    return session


async def _load(
    conversation: Conversation[Event], count: int | None
) -> tuple[list[Event], StateLog]:
    """Return at least `count` events or all, with the state as it was at that same moment."""
    limit = count
    while count is not None and limit is not None:
        history = await conversation.load(limit)
        events, tail = _events_in(history), StateLog.of(history.messages)
        if any(event.actions.compaction for event in events):
            break  # Only the events before it show whether it still holds.
        if len(history.stored) < limit or (tail.has_whole_state and len(events) >= count):
            return events, tail
        limit = 2 * len(history.messages) + 1
    history = await conversation.load()
    if outdated := outdated_compactions(history.stored):
        with contextlib.suppress(PermissionDeniedError):
            await conversation.store.remove_messages(conversation.thread_id, outdated)
    events = [event for event in _events_in(history) if event.id not in outdated]
    return events, StateLog.of([one for one in history.messages if one.id not in outdated])


def _events_in(history: History[Event]) -> list[Event]:
    """Leave out the results that close unanswered calls, since ADK may be waiting for those."""
    return [one.item for one in history.stored if one.message]


def _check_is_current(session: Session, tail: StateLog) -> None:
    """Raise unless the object has ADK's latest event.

    Other writers' messages do not count, since a user's rating would otherwise end a run.
    """
    if tail.latest is None:
        raise SessionNotFoundError(f"Session {session.id} not found.")
    version = version_of(session)
    if version != tail.version if version else tail.time > session.last_update_time:
        raise StaleSessionError(f"Session {session.id} has changed since it was loaded.")


async def _uninterrupted(write: Coroutine[Any, Any, _Result]) -> _Result:
    """Finish the write even if the caller is cancelled, and only then pass that on."""
    task = asyncio.ensure_future(write)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
