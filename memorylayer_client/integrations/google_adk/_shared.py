"""The state that outlives a session: an app's, under `app:`, and a user's, under `user:`.

It lies outside the session's thread, and no request can write to both. So the session's own record,
which is stored with the event, notes the changes first. They are written to the shared state
next. If the process dies in between, a load of the session applies them in memory, and the
session's next event writes them.

To make that safe, each shared key is stored as `[version, value]`, and a note has the highest
version that its writer had seen. A change applies only to a key whose version is no higher. So it
is never applied twice, and never replaces a later value. This is a stored format.
"""

import asyncio
import copy
import json
from typing import Self

import attrs
from google.adk.events import Event, EventActions
from google.adk.sessions import State

from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import Conversation, one_per_loop
from .._conversation.clients import MAX_VALUE_BYTES, checkpoint_store, named_memory
from ._events import CODEC, without_temp_keys
from ._log import StateLog, Values, extend
from ._names import user_state_thread

# The highest version that a writer had seen in one scope, and its changes to that scope.
Note = tuple[int, Values]


@attrs.frozen
class Scopes:
    """State or changes to it, as JSON values. The keys have no prefix."""

    session: Values
    user: Values
    app: Values

    @classmethod
    def split(cls, state: Values) -> Self:
        # ADK's own serialiser knows what to make of dates, bytes, models and functions.
        actions = EventActions.model_construct(state_delta=without_temp_keys(state))
        scopes = cls({}, {}, {})
        for key, value in actions.model_dump(mode="json", by_alias=True)["stateDelta"].items():
            if key.startswith(State.APP_PREFIX):
                scopes.app[key.removeprefix(State.APP_PREFIX)] = value
            elif key.startswith(State.USER_PREFIX):
                scopes.user[key.removeprefix(State.USER_PREFIX)] = value
            else:
                scopes.session[key] = value
        return scopes

    def merged(self) -> Values:
        app = {State.APP_PREFIX + key: value for key, value in self.app.items()}
        user = {State.USER_PREFIX + key: value for key, value in self.user.items()}
        return self.session | app | user


def write_lock(writer: object, conversation: Conversation[Event]) -> asyncio.Lock:
    """Return a lock for the thread, so that one object's writes queue instead of racing."""
    return one_per_loop((id(writer), conversation.thread_id), asyncio.Lock)


@attrs.frozen
class Versioned:
    """A user's or an app's state as it is stored: `[version, value]` for each key."""

    stored: Values

    @property
    def version(self) -> int:
        return max((version for version, _ in self.stored.values()), default=0)

    def note(self, changes: Values) -> Note:
        return self.version, changes

    def unapplied(self, note: Note | None) -> Values:
        """Return what is left to store of the noted changes."""
        seen, changes = note or (0, {})
        version = max(self.version, seen) + 1
        return {
            key: [version, value]
            for key, value in changes.items()
            if key not in self.stored or self.stored[key][0] <= seen
        }

    def values(self, note: Note | None = None) -> Values:
        """Return a copy of the plain state, with any noted changes that it has yet to get."""
        merged = self.stored | self.unapplied(note)
        return {key: copy.deepcopy(value) for key, (_, value) in merged.items()}


class SharedState:
    """Reads and writes the state that sessions share.

    A user's state is in a thread, which is theirs alone and can be erased. An app's is one named
    value, since the server's users cannot share a thread.
    """

    def __init__(self, store: Store) -> None:
        self._users = checkpoint_store(store)
        self._apps = named_memory(store, "google-adk")

    async def of_app(self, app_name: str) -> Versioned:
        return Versioned(json.loads(await self._apps.get(app_name, "{}")))

    async def of_user(self, app_name: str, user_id: str) -> Versioned:
        return Versioned((await StateLog.read(self._log(app_name, user_id))).state)

    async def prepare(self, app_name: str, user_id: str, changes: Scopes) -> dict[str, Note]:
        """Return the notes for `apply`, by scope, or raise if the changes would not fit."""
        notes = {}
        if changes.user:
            notes["user"] = (await self.of_user(app_name, user_id)).note(changes.user)
        if changes.app:
            state = await self.of_app(app_name)
            notes["app"] = state.note(changes.app)
            value = _as_text(state.stored | state.unapplied(notes["app"]))
            if len(_as_text(value).encode(errors="surrogatepass")) > MAX_VALUE_BYTES:
                raise ValueError(
                    f"the 'app:' state of {app_name!r} would be over {MAX_VALUE_BYTES} bytes of "
                    "JSON, so nothing was stored; keep large values as artifacts"
                )
        return notes

    async def apply(self, app_name: str, user_id: str, notes: dict[str, Note]) -> None:
        """Store the noted changes. A repeat, from any process, changes nothing."""
        record_id = ChatMessage.system().id

        def plan(tail: StateLog) -> list[ChatMessage]:
            changes = Versioned(tail.state).unapplied(notes["user"])
            return tail.records(record_id, changes, 0) if changes else []

        def updated(text: str) -> str:
            stored = json.loads(text)
            return _as_text(stored | Versioned(stored).unapplied(notes["app"]))

        if "user" in notes:
            log = self._log(app_name, user_id)
            async with write_lock(self, log):
                await extend(log, plan)
        if "app" in notes:
            await self._apps.update(app_name, updated, "{}")

    async def delete_user(self, app_name: str, user_id: str) -> None:
        await self._users.delete_thread(user_state_thread(app_name, user_id))

    def _log(self, app_name: str, user_id: str) -> Conversation[Event]:
        return Conversation(self._users, user_state_thread(app_name, user_id), CODEC)


def _as_text(value: object) -> str:
    """Return JSON text. An app's state is kept as text, since a named value takes no NaN."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
