"""Keeping messages from a framework's model while people still see them. A stored format.

A later message names them in `meta["memorylayer_hides"]`. It may hold items that the model gets
in their place, as a compaction does. Being one message, that is stored whole or not at all.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from ..._core.ids import digest
from ..._errors import DecodeError
from ..._messages.message import ChatMessage
from .native import to_json

_KEY = "memorylayer_hides"
_FORMAT = 1


@attrs.frozen
class Hiding:
    """Which messages are kept from one framework's model, and what it gets in their place."""

    framework: str
    ids: Sequence[str]
    instead: Sequence[Any] = ()
    """The JSON of the items that stand for the hidden messages."""
    covered: str | None = None
    """A digest of what those messages said when the items were made."""

    @classmethod
    def of(cls, message: ChatMessage, framework: str) -> "Hiding | None":
        """Return what the message hides from this framework, also in the formats of 0.2."""
        meta = message.meta
        if hidden := meta.get(f"{framework}_hidden"):
            return cls(framework, hidden)
        stored = meta.get(_KEY, meta.get(f"{framework}_compaction"))
        if stored is None:
            return None
        try:
            if stored["format"] != _FORMAT:
                raise ValueError(f"it has format {stored['format']!r}, from a later version")
            if stored.get("framework", framework) != framework:
                return None
            items = json.loads(stored["items"])
            return cls(framework, list(stored["hides"]), items, stored.get("said"))
        except (ValueError, TypeError, LookupError) as error:
            problem = f"message {message.id!r}: what it hides cannot be read: {error}"
            raise DecodeError(problem) from None

    def on(self, message: ChatMessage) -> ChatMessage:
        """Return a copy of the message with this in its `meta`."""
        stored = {
            "format": _FORMAT,
            "framework": self.framework,
            "hides": list(self.ids),
            "items": to_json(self.instead),
            "said": self.covered,
        }
        older = f"{self.framework}_compaction", f"{self.framework}_hidden"
        meta = {key: value for key, value in message.meta.items() if key not in older}
        return attrs.evolve(message, meta=meta | {_KEY: stored})


def digest_of(messages: Iterable[ChatMessage]) -> str:
    return digest([(message.role, message.to_dict()["content"]) for message in messages])


def outdated(thread: Iterable[ChatMessage], framework: str) -> list[str]:
    """Return the ids of the compactions that stand for text which was removed or changed."""
    current: dict[str, ChatMessage] = {}
    found = []
    for message in thread:
        hiding = Hiding.of(message, framework)
        if hiding and hiding.instead and not _still_holds(hiding, current):
            found.append(message.id)
        else:
            current[message.id] = message
    return found


def _still_holds(hiding: Hiding, thread: dict[str, ChatMessage]) -> bool:
    if not all(name in thread for name in hiding.ids):
        return False
    return hiding.covered in (None, digest_of(thread[name] for name in hiding.ids))


def visible(messages: Iterable[ChatMessage], framework: str) -> list[ChatMessage]:
    """Return the messages that are not hidden.

    Items stand in the place of what they hide, so what others wrote during a compaction follows.
    """
    shown: dict[str, tuple[int, ChatMessage]] = {}
    for place, message in enumerate(messages):
        if hiding := Hiding.of(message, framework):
            places = [shown.pop(name)[0] for name in hiding.ids if name in shown]
            place = max(places, default=-1) if hiding.instead else place
        shown[message.id] = place, message
    return [message for _, message in sorted(shown.values(), key=lambda pair: pair[0])]
