"""The state that outlives a session: an app's, under `app:`, and a user's, under `user:`."""

import asyncio
import json
from typing import Self

import attrs
from google.adk.events import Event, EventActions
from google.adk.sessions import State

from ..._messages.message import ChatMessage
from ..._store import Store
from .._conversation import Conversation, digest, one_per_loop
from .._conversation.clients import MAX_VALUE_BYTES, checkpoint_store, named_memory
from ._events import CODEC, lasting
from ._log import Tail, Values, extend
from ._names import user_state_thread


@attrs.frozen
class Scopes:
    """State or changes to it, as JSON values. The keys have no prefix."""

    session: Values
    user: Values
    app: Values

    @classmethod
    def split(cls, state: Values) -> Self:
        # ADK's own serialiser knows what to make of dates, bytes, models and functions.
        actions = EventActions.model_construct(state_delta=lasting(state))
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


def turn_at(writer: object, conversation: Conversation[Event]) -> asyncio.Lock:
    """Return a lock for the thread, so that one object's writes queue instead of racing."""
    return one_per_loop((id(writer), conversation.thread_id), asyncio.Lock)


class SharedState:
    """A user's state is in a thread, which is theirs alone and can be erased.

    An app's is one named value, since the server's users cannot share a thread.
    """

    def __init__(self, store: Store) -> None:
        self._users = checkpoint_store(store)
        self._apps = named_memory(store, "google-adk")

    async def of_app(self, app_name: str) -> Values:
        state: Values = json.loads(await self._apps.get(app_name, "{}"))
        return state

    async def of_user(self, app_name: str, user_id: str) -> Values:
        return (await Tail.read(self._log(app_name, user_id))).state

    async def check_room(self, app_name: str, changes: Scopes) -> None:
        """Raise before anything is written, if `change` would."""
        if not changes.app:
            return
        value = _as_text(await self.of_app(app_name) | changes.app)
        if len(_as_text(value).encode(errors="surrogatepass")) > MAX_VALUE_BYTES:
            raise ValueError(
                f"the 'app:' state of {app_name!r} would be over {MAX_VALUE_BYTES} bytes of "
                "JSON, so nothing was stored; keep large values as artifacts"
            )

    async def change(self, app_name: str, user_id: str, changes: Scopes, cause: object) -> None:
        """Store the user's and the app's changes. `cause` is the same when a call is repeated."""
        record_id = f"state_{digest(cause)}"

        def plan(tail: Tail) -> list[ChatMessage]:
            is_repeat = any(message.id == record_id for message in tail.messages)
            return [] if is_repeat else tail.records(record_id, changes.user, 0)

        if changes.user:
            log = self._log(app_name, user_id)
            async with turn_at(self, log):
                await extend(log, plan)
        if changes.app:
            await self._apps.update(
                app_name, lambda text: _as_text(json.loads(text) | changes.app), "{}"
            )

    async def delete_user(self, app_name: str, user_id: str) -> None:
        await self._users.delete_thread(user_state_thread(app_name, user_id))

    def _log(self, app_name: str, user_id: str) -> Conversation[Event]:
        return Conversation(self._users, user_state_thread(app_name, user_id), CODEC)


def _as_text(value: object) -> str:
    """The state is kept as text, since a named value takes no NaN."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
