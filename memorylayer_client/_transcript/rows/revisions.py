"""What a message was in its thread, so that a save can tell the caller's changes from others'."""

import base64
import hashlib
import json
import struct
from datetime import timedelta
from typing import Any, NamedTuple

from ..._messages.message import REVISION_PREFIX, ChatMessage
from ..._messages.parts import NO_KEYS, TextPart
from .marks import EPOCH, Place

# A check of the thread and the message's id, then the fields of `Revision`.
_LAYOUT = struct.Struct(">8s8sHqi")
_MICROSECOND = timedelta(microseconds=1)


class Revision(NamedTuple):
    """`content` is a hash of all that a message says, and `parts` the length of its content."""

    content: bytes
    parts: int
    place: Place

    @classmethod
    def of(cls, message: ChatMessage, place: Place) -> "Revision":
        return cls(content_hash(message), min(len(message.content), 0xFFFF), place)


def _set_fields(model: object) -> dict[str, Any]:
    fields = {k: v for k, v in vars(model).items() if v is not None and v is not NO_KEYS}
    return fields | {"type": getattr(model, "type", None)}


_canonical = json.JSONEncoder(sort_keys=True, check_circular=False, default=_set_fields).encode


def content_hash(message: ChatMessage) -> bytes:
    """For a message as a load gives it. It covers the role, the content, `meta` and `ref`."""
    pieces = [message.role]
    for part in message.content:  # Most parts are mere text, which needs no JSON.
        if type(part) is TextPart and part.annotations is None and not part.extra:
            pieces.append(f"{len(part.text)}:{part.text}")
        else:
            pieces.append(_canonical(part))
    if message.meta or message.ref:
        pieces.append(_canonical([message.meta, message.ref]))
    return _hash("\n".join(pieces))


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def write_revision(revision: Revision, scope: str, message_id: str) -> str:
    """`scope` stands for the workspace, the user and the thread."""
    content, parts, place = revision
    time = (place.time - EPOCH) // _MICROSECOND
    packed = _LAYOUT.pack(_hash(scope + message_id), content, parts, time, place.position)
    return REVISION_PREFIX + base64.urlsafe_b64encode(packed).decode()


def read_revision(message: ChatMessage, scope: str) -> Revision | None:
    """Return None unless the message has a revision that was written for it and this thread."""
    if not isinstance(message.revision, str):
        return None
    try:
        packed = base64.urlsafe_b64decode(message.revision.removeprefix(REVISION_PREFIX))
        check, content, parts, time, position = _LAYOUT.unpack(packed)
        place = Place(EPOCH + time * _MICROSECOND, position)
    except (ValueError, OverflowError, struct.error):
        return None
    return Revision(content, parts, place) if check == _hash(scope + message.id) else None


def revision_for(message: ChatMessage, revision: str | None) -> str | None:
    """Return the revision as it would be if this message were what had been loaded with it."""
    if revision is None:
        return None
    try:
        packed = base64.urlsafe_b64decode(revision.removeprefix(REVISION_PREFIX))
        check, _, *rest = _LAYOUT.unpack(packed)
    except (ValueError, struct.error):
        return revision  # It means nothing in any thread.
    packed = _LAYOUT.pack(check, content_hash(message), *rest)
    return REVISION_PREFIX + base64.urlsafe_b64encode(packed).decode()


def was_loaded(message: ChatMessage) -> bool:
    """Whether the message was read from some thread, and not made by the caller."""
    return bool(message.revision)
