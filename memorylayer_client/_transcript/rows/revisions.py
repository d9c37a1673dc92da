"""What a message was in its thread, so that a save can tell the caller's changes from others'.

A message gets a revision when it is loaded, or when a save has stored the caller's own object. The
revision travels with the message as short text, so any process can check it. It holds a check of
the thread and the message's id, and so means nothing on another message or in another thread.
"""

import base64
import hashlib
import json
import struct
from datetime import timedelta
from typing import Any, NamedTuple

from ..._messages.message import REVISION_PREFIX, ChatMessage
from ..._messages.parts import NO_KEYS, TextPart
from .marks import EPOCH, Mark, Place
from .row import Row

# The check, then the fields of `Revision`, with its last two as the bits of one byte.
_LAYOUT = struct.Struct(">8s8sHqiHB")
_MADE_BY_CALLER, _FROM_A_BROWSER = 1, 2
_MICROSECOND = timedelta(microseconds=1)


class Revision(NamedTuple):
    """One state of a stored message."""

    content: bytes  # The `content_hash` of the message.
    parts: int  # How many parts it has.
    place: Place
    edits: int  # It changes whenever the stored role or parts do, and not when only `meta` does.
    is_made_by_caller: bool = False  # The caller saved this message, and has not loaded it.
    is_from_a_browser: bool = False  # `content` covers only what the browser was shown.

    @classmethod
    def of(cls, message: ChatMessage, place: Place, mark: Mark) -> "Revision":
        return cls(content_hash(message), min(len(message.content), 0xFFFF), place, _edits(mark))

    def is_unedited_in(self, row: Row) -> bool:
        """Whether the row's message still has the role and parts that it had at this revision."""
        if (self.place[:2], self.edits) == (row.place[:2], _edits(row.mark)):
            return True
        return row.message is not None and content_hash(row.message) == self.content


class ThreadScopes(NamedTuple):
    """What stands for one thread in revisions. The two differ where only a proxy knows the user.

    A load does not ask who that is. A save does, since one message object may be saved for many
    users under one thread id, and must count as new for each.
    """

    of_loaded: str
    of_made: str


def _edits(mark: Mark) -> int:
    return ((mark.life << 12) + mark.version - mark.unedited) & 0xFFFF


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
    return _pack(_hash(scope + message_id), revision)


def read_any_revision(message: ChatMessage, scopes: ThreadScopes) -> Revision | None:
    """Return None unless the message has a revision that was written for it and this thread."""
    if (found := _unpack(message.revision)) is None:
        return None
    check, revision = found
    scope = scopes.of_made if revision.is_made_by_caller else scopes.of_loaded
    return revision if check == _hash(scope + message.id) else None


def read_revision(message: ChatMessage, scope: str) -> Revision | None:
    """Like `read_any_revision`, but only for a message that was loaded from this thread."""
    revision = read_any_revision(message, ThreadScopes(scope, scope))
    return None if revision and revision.is_made_by_caller else revision


def was_loaded(message: ChatMessage) -> bool:
    """Whether the message was read from some thread, and not made by the caller."""
    found = _unpack(message.revision)
    return found is not None and not found[1].is_made_by_caller


def revision_for(message: ChatMessage, revision: str | None) -> str | None:
    """Return a stored message's revision for `message`, which is what a browser has of it."""
    if (found := _unpack(revision)) is None:
        return revision  # It means nothing in any thread.
    check, stored = found
    return _pack(check, stored._replace(content=content_hash(message), is_from_a_browser=True))


def _pack(check: bytes, revision: Revision) -> str:
    content, parts, place, edits, is_made_by_caller, is_from_a_browser = revision
    time = (place.time - EPOCH) // _MICROSECOND
    flags = is_made_by_caller * _MADE_BY_CALLER | is_from_a_browser * _FROM_A_BROWSER
    packed = _LAYOUT.pack(check, content, parts, time, place.position, edits, flags)
    return REVISION_PREFIX + base64.urlsafe_b64encode(packed).decode()


def _unpack(text: object) -> tuple[bytes, Revision] | None:
    if not isinstance(text, str):
        return None
    try:
        packed = base64.urlsafe_b64decode(text.removeprefix(REVISION_PREFIX))
        check, content, parts, time, position, edits, flags = _LAYOUT.unpack(packed)
        place = Place(EPOCH + time * _MICROSECOND, position)
    except (ValueError, OverflowError, struct.error):
        return None
    is_made, is_shown = bool(flags & _MADE_BY_CALLER), bool(flags & _FROM_A_BROWSER)
    return check, Revision(content, parts, place, edits, is_made, is_shown)
