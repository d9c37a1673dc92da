"""Adding a file's messages to one thread, without doubling or overwriting any."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime

import attrs

from ..._core.ids import digest
from ..._messages.message import ChatMessage
from ..._store import Store
from ..._transcript.rows.roles import is_summary
from .._parsing import parse_time
from .._reading import DiskMap, messages_of
from .._report import names
from . import putting_back
from .links import links_of, relinked

# Only an append creates a thread under a chosen id, so an empty thread briefly holds this message.
PLACEHOLDER = ChatMessage(id="memorylayer-client-import-placeholder", role="system")

_BATCH_MESSAGES = 500
_BATCH_CHARACTERS = 4_000_000


def _content(message: ChatMessage) -> str:
    """Return what makes two messages equal. Links are left out, since their ids may be new."""
    unlinked = relinked(message, dict.fromkeys(links_of(message), "-"))
    return json.dumps([message.role, unlinked.to_dict()["content"]], sort_keys=True)


@attrs.define
class MessageRestorer:
    """Takes the messages that a file has for one thread, in order.

    Those that follow the thread's last message are appended in batches. Any others are kept until
    the end, and then put in their places with one write, unless the thread `is_append_only`.
    """

    new_store: Callable[[], Store]  # Each write gets a Store, so that no cache builds up.
    thread_id: str
    is_append_only: bool
    added: int = 0
    _existing: DiskMap = attrs.Factory(DiskMap)  # The thread's messages before the import, by id.
    _unconfirmed: DiskMap = attrs.Factory(DiskMap)  # The ids of the messages that it lacked.
    _last_existing: str | None = None
    _previous: str | None = None  # The file's latest message that the thread has.
    _batch: list[ChatMessage] = attrs.Factory(list)
    _characters: int = 0
    _runs: dict[str | None, list[ChatMessage]] = attrs.Factory(dict)  # By the id that they follow.
    _changed: list[str] = attrs.Factory(list)
    _was_relinked: bool = False

    async def read_existing(self) -> None:
        async for message in messages_of(self.new_store(), self.thread_id):
            if message.id == PLACEHOLDER.id:  # An import was killed here.
                await self.new_store().remove_messages(self.thread_id, [message.id])
                continue
            linked = message.to_dict() if links_of(message) else None
            self._existing.add(message.id, [digest(_content(message)), message.created_at, linked])
            self._last_existing = message.id

    async def add(self, message: ChatMessage, *, has_new_links: bool) -> None:
        content, existing = _content(message), self._existing.pop(message.id)
        if existing is None or (self._was_relinked and is_summary(message)):
            # Changing a link, like any update, has taken away the summaries that cover it.
            await self._add_missing(message, len(content))
        elif existing[0] != digest(content):
            self._changed.append(message.id)
        elif has_new_links and existing[2]:
            await self._relink(ChatMessage.from_dict(existing[2]), message)
        if existing is not None and not (self._was_relinked and is_summary(message)):
            self._previous = message.id

    async def _add_missing(self, message: ChatMessage, characters: int) -> None:
        self._unconfirmed.add(message.id)
        if self._changed and is_summary(message):
            return  # It would stand for a text that has been edited.
        if self._runs or self._was_relinked or self._previous != self._last_existing:
            self._runs.setdefault(self._previous, []).append(message)
            return
        self._batch.append(message)
        self._characters += characters
        if len(self._batch) >= _BATCH_MESSAGES or self._characters > _BATCH_CHARACTERS:
            await self.flush()

    async def _relink(self, existing: ChatMessage, wanted: ChatMessage) -> None:
        """Point a stored message at the new id of a sub-thread that was deleted and restored."""
        if links_of(existing) != links_of(wanted):
            new_ids = dict(zip(links_of(existing), links_of(wanted), strict=False))
            await self.new_store().update_message(self.thread_id, relinked(existing, new_ids))
            self._was_relinked = True

    async def flush(self) -> None:
        """Append the messages that are waiting for a full batch."""
        batch, self._batch, self._characters = self._batch, [], 0
        if batch:
            self.added += await putting_back.append(self.new_store(), self.thread_id, batch)

    @property
    def has_newer_messages(self) -> bool:
        """After the last `add`, whether the thread ends with a message that the file lacks."""
        return (
            self._last_existing is not None and self._existing.get(self._last_existing) is not None
        )

    async def finish(self, exported_at: datetime | None) -> list[str]:
        """Store the rest, and return each way in which the thread now differs from the file."""
        await self.flush()
        if self._runs and not self.is_append_only:
            self.added += await putting_back.insert(self.new_store(), self.thread_id, self._runs)
        if not self._unconfirmed.is_empty():
            async for message in messages_of(self.new_store(), self.thread_id):
                self._unconfirmed.pop(message.id)
        return list(self._differences(exported_at))

    def _differences(self, exported_at: datetime | None) -> Iterator[str]:
        missing = [name for name, _ in self._unconfirmed.items()]
        if missing and self.is_append_only:
            yield "it has gone on from another state than the file's, and stays as it is"
        elif missing:
            yield (
                f"the messages {names(missing)} were not brought back. They have been replaced, "
                "sum up what has changed, or were removed during this import; to get them, import "
                "into another workspace"
            )
        if self._changed:
            yield f"the messages {names(self._changed)} have been edited since, and stay so"
        # What is older than the export and not in it had been taken out, as by a regenerate.
        if self.added and (
            stale := [
                name
                for name, existing in self._existing.items()
                if not _is_after(existing[1], exported_at)
            ]
        ):
            yield f"the messages {names(stale)} are not in the file, and stay beside those added"

    def close(self) -> None:
        self._existing.close()
        self._unconfirmed.close()


def _is_after(time: str | None, exported_at: datetime | None) -> bool:
    try:
        return exported_at is not None and parse_time("created_at", time or "") > exported_at
    except ValueError:
        return False  # It is the writer's own text, and may be missing.
