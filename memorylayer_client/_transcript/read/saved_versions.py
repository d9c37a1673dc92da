"""What a Store remembers of the messages that a caller made and saved.

A save puts a revision on the caller's object, but not on copies that were made before it, nor on an
object that already has another thread's revision. This memory covers those.
"""

import weakref
from typing import NamedTuple

from ..._core.cache import shared_state
from ..._messages.message import ChatMessage
from ..rows.revisions import Revision

_MAX_MESSAGES = 50_000
_LATER_VERSIONS_KEPT = 3
_BYTES_OF_A_MESSAGE = 600


class SavedVersion(NamedTuple):
    """One saved form of a message. `message` is the caller's object, while that lives."""

    created_at: str | None
    message: "weakref.ref[ChatMessage]"
    revision: Revision


class SavedVersions:
    """The saved forms of one thread's messages, each known by its id and its `created_at`."""

    def __init__(self) -> None:
        self._versions: dict[str, tuple[SavedVersion, ...]] = {}

    def of(self, message: ChatMessage) -> list[SavedVersion]:
        """Return the forms in which it was saved, oldest first."""
        return [v for v in self._versions.get(message.id, ()) if v.created_at == message.created_at]

    def note(self, message: ChatMessage, revision: Revision) -> None:
        version = SavedVersion(message.created_at, weakref.ref(message), revision)
        with shared_state:
            earlier = self._versions.get(message.id, ())
            if version not in earlier[-1:]:
                later = (*earlier[1:], version)[-_LATER_VERSIONS_KEPT:]
                self._versions[message.id] = earlier[:1] + later
            if len(self._versions) > _MAX_MESSAGES:
                self._versions = dict(list(self._versions.items())[_MAX_MESSAGES // 10 :])

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return len(self._versions) * _BYTES_OF_A_MESSAGE
