"""ADK's memory service.

A memory is the text of one event. Its tags are digests that say whose it is, and its metadata has
the rest of ADK's entry. Both are stored formats.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

import attrs
from google.adk.events import Event
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai import types

from ..._memory.hits import MemoryHit
from ..._memory.recaller import Recaller
from .._conversation import digest
from .._conversation.clients import acts_for_a_user
from ._names import check_ids
from ._private import get_active_events

_KEY = "google_adk"
_MAX_HITS = 10
_DELETED = "A memory was deleted."
# The server files the memories of these under no user, where everyone could recall them.
_PROGRAMS = ("ag::", "sv::")


class MemoryLayerMemoryService(BaseMemoryService):
    """Keeps the text of each event as a memory, for one app and user.

    If the Recaller has a user, the memories are that user's. If not, ADK's user owns them.

    Deleting a message or a session leaves its memories, so call `delete_memory` with the message's
    id. Unlike `Recaller.forget`, that keeps the event out when its session is added again.
    """

    def __init__(self, recaller: Recaller) -> None:
        if not isinstance(recaller, Recaller):
            raise ValueError(f"recaller must be a Recaller, not {type(recaller).__name__}")
        self._recaller = recaller

    async def add_session_to_memory(self, session: Session) -> None:
        """Remember the events that are new.

        It also forgets what was rewound, removed or edited between the first and the last of them.
        """
        memories = await self._of(session.app_name, session.user_id)
        times = [event.timestamp for event in session.events]
        period = (min(times), max(times)) if times else None
        await memories.add_events(session.id, session.events, period)

    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Remember the events that are new. As in ADK's own services, the metadata is not used."""
        await (await self._of(app_name, user_id)).add_events(session_id or None, events, None)

    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Remember the text of each entry, in place of any other that has its id."""
        if not all(_text_of(entry.content) for entry in memories):
            raise ValueError("every memory must have some text")
        notes = [_Note.of_entry(entry, custom_metadata or {}) for entry in memories]
        users = await self._of(app_name, user_id)
        for note in notes:
            kept = await users.remember(note, None)
            held = await users.tagged("entry", note.id)
            await users.forget(hit for hit in held if hit.id != kept.id)

    async def search_memory(
        self, *, app_name: str, user_id: str, query: str
    ) -> SearchMemoryResponse:
        """Return up to ten of the user's memories, the best match first."""
        users = await self._of(app_name, user_id)
        hits = await users.recall(query) if re.search(r"\w", query) else []
        return SearchMemoryResponse(memories=[_Note.of_hit(hit).to_entry() for hit in hits])

    async def delete_memory(
        self, *, app_name: str, user_id: str, memory_id: str | None = None
    ) -> None:
        """Erase a memory. Adding its session again does not bring it back."""
        if memory_id:
            await (await self._of(app_name, user_id)).delete(memory_id)

    async def delete_user(self, *, app_name: str, user_id: str) -> None:
        """Erase all of a user's memories in the app."""
        users = await self._of(app_name, user_id)
        await users.forget(await users.tagged("all") + await users.tagged("deleted"))

    async def _of(self, app_name: str, user_id: str) -> "_UsersMemories":
        check_ids(app_name=app_name, user_id=user_id)
        owner = None if await acts_for_a_user(self._recaller) else _as_owner(user_id)
        return _UsersMemories(self._recaller, app_name, user_id, owner)


@attrs.frozen(kw_only=True)
class _Note:
    """One memory. Only the text is open to a search."""

    text: str = ""
    id: str
    said: str = ""  # A digest of the text as it was given, which the server may alter.
    role: str | None = None
    author: str | None = None
    timestamp: str | None = None
    event_time: float | None = None
    custom_metadata: dict[str, Any] = attrs.Factory(dict)

    @classmethod
    def of_event(cls, event: Event) -> Self:
        text = _text_of(event.content)
        return cls(
            text=text,
            id=event.id,
            said=digest(text),
            role=event.content.role if event.content else None,
            author=event.author,
            timestamp=datetime.fromtimestamp(event.timestamp).isoformat(),
            event_time=event.timestamp,
        )

    @classmethod
    def of_entry(cls, entry: MemoryEntry, metadata: Mapping[str, object]) -> Self:
        text = _text_of(entry.content)
        whole = entry.model_copy(update={"custom_metadata": {**metadata, **entry.custom_metadata}})
        fields = whole.model_dump(mode="json", include={"author", "timestamp", "custom_metadata"})
        name = entry.id or digest(text)
        return cls(text=text, id=name, said=digest(text), role=entry.content.role, **fields)

    @classmethod
    def of_hit(cls, hit: MemoryHit) -> Self:
        stored = json.loads(hit.metadata[_KEY]) if _KEY in hit.metadata else {"id": hit.id}
        return cls(text=hit.content, **stored)

    def to_metadata(self) -> dict[str, str]:
        """Return all but the text as one JSON string, which PostgreSQL cannot alter."""
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "text")
        return {_KEY: json.dumps(fields)}

    def to_entry(self) -> MemoryEntry:
        return MemoryEntry(
            id=self.id,
            content=types.Content(role=self.role, parts=[types.Part(text=self.text)]),
            author=self.author,
            timestamp=self.timestamp,
            custom_metadata=self.custom_metadata,
        )


@attrs.frozen
class _UsersMemories:
    """One user's memories in one app. Tags keep them apart even where all have the same owner."""

    recaller: Recaller
    app_name: str
    user_id: str
    owner: str | None

    async def add_events(
        self, session_id: str | None, events: Sequence[Event], period: tuple[float, float] | None
    ) -> None:
        """Remember the new events, and forget the session's others that fall within `period`."""
        notes = map(_Note.of_event, get_active_events(list(events)))
        wanted = {note.id: note for note in notes if note.text}
        present, outdated = set(), []
        for hit in await self.tagged("session", session_id):
            note = _Note.of_hit(hit)
            if note.id in wanted and note.said == wanted[note.id].said:
                present.add(note.id)
            elif note.id in wanted or _is_within(note.event_time, period):
                outdated.append(hit)
        if new := [note for note in wanted.values() if note.id not in present]:
            deleted = {_Note.of_hit(hit).id for hit in await self.tagged("deleted")}
            for note in new:
                if note.id not in deleted:
                    await self.remember(note, session_id)
        await self.forget(outdated)

    async def remember(self, note: _Note, session_id: str | None) -> MemoryHit:
        return await self.recaller.remember(
            note.text,
            type="semantic" if note.event_time is None else "episodic",
            tags=[self._tag("all"), self._tag("session", session_id), self._tag("entry", note.id)],
            user_id=self.owner,
            metadata=note.to_metadata(),
        )

    async def recall(self, query: str) -> list[MemoryHit]:
        return await self.recaller.recall(
            query, limit=_MAX_HITS, tags=[self._tag("all")], user_id=self.owner
        )

    async def tagged(self, *label: str | None) -> list[MemoryHit]:
        # The server archives nothing that `remember` has stored.
        pager = self.recaller.memories(
            tags=[self._tag(*label)], user_id=self.owner, include_archived=False, max_items=None
        )
        return await pager.collect()

    async def delete(self, entry_id: str) -> None:
        """Erase an entry's memories, and keep its id in a tombstone that no ADK search finds."""
        if held := await self.tagged("entry", entry_id):
            await self.recaller.remember(
                _DELETED,
                tags=[self._tag("deleted"), self._tag("deleted", entry_id)],
                user_id=self.owner,
                importance=0,
                metadata=_Note(id=entry_id).to_metadata(),
            )
            await self.forget(held)

    async def forget(self, hits: Iterable[MemoryHit]) -> None:
        for hit in hits:
            await self.recaller.forget(hit.id, user_id=self.owner)

    def _tag(self, *label: str | None) -> str:
        return f"google-adk-{digest(self.app_name, self.user_id, *label)}"


def _as_owner(user_id: str) -> str:
    """Return the id itself, so that `erase_user` finds the memories, if the server can take it."""
    is_plain = 0 < len(user_id) <= 255 and user_id.isprintable() and user_id == user_id.strip()
    return user_id if is_plain and not user_id.startswith(_PROGRAMS) else f"adk-{digest(user_id)}"


def _text_of(content: types.Content | None) -> str:
    parts = (content and content.parts) or ()
    return " ".join(part.text for part in parts if part.text and not part.thought).strip()


def _is_within(time: float | None, period: tuple[float, float] | None) -> bool:
    return time is not None and period is not None and period[0] <= time <= period[1]
