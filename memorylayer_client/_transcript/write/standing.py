"""How one of the caller's messages stands against the thread's: who has changed it, if anyone."""

import enum
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

from ..._messages.message import ChatMessage
from ..._messages.parts import ApprovalRequestPart, Part, ToolCallPart
from ..read.saved_versions import SavedVersions
from ..rows.codec import as_stored
from ..rows.revisions import Revision, ThreadScopes, content_hash, read_any_revision, read_revision

_role_and_content = attrgetter("role", "content")
compared_fields = attrgetter("id", "role", "content", "meta", "ref")


class Standing(enum.Enum):
    """How the caller's message compares with the stored one that has its id."""

    SAME = enum.auto()
    SIMILAR = enum.auto()  # It has no `Basis`, and only its `meta` or `ref` differs.
    DIFFERENT = enum.auto()  # It has no `Basis`, and its role or parts differ.
    OUTDATED = enum.auto()  # Only others have changed it.
    CHANGED = enum.auto()  # Only the caller has.
    CONFLICT = enum.auto()  # Both have.


class Basis(NamedTuple):
    """What a message was when the caller last had it from the thread, or saved it."""

    revision: Revision
    is_loaded: bool
    saved_as: Collection[bytes] = ()  # What this very object has held at earlier saves.

    def is_changed(self, message: ChatMessage) -> bool:
        return content_hash(as_stored(message)) not in (self.revision.content, *self.saved_as)


def basis_of(
    scopes: ThreadScopes, saved_versions: SavedVersions, message: ChatMessage
) -> Basis | None:
    """Return None for a message that is not known ever to have been in this thread."""
    revision = read_any_revision(message, scopes)
    if revision and not revision.is_made_by_caller:
        return Basis(revision, is_loaded=True)
    # The Store's memory comes first, since it also knows what was saved from copies of the object.
    if not (versions := saved_versions.of(message)):
        return revision and Basis(revision, is_loaded=False)
    saved_as = [one.revision.content for one in versions if one.message() is message]
    return Basis(versions[-1].revision, False, saved_as)


def loaded_basis_of(scope: str, message: ChatMessage) -> Basis | None:
    """Like `basis_of`, but None for every message that the caller has made."""
    revision = read_revision(message, scope)
    return revision and Basis(revision, is_loaded=True)


def is_same(a: ChatMessage, b: ChatMessage, *, exactly: bool = False) -> bool:
    """Whether both have the same role and content, and with `exactly` also `meta` and `ref`."""
    compared = compared_fields if exactly else _role_and_content
    return bool(compared(a) == compared(b) or compared(as_stored(a)) == compared(as_stored(b)))


def standing_of(message: ChatMessage, stored: ChatMessage | None, basis: Basis | None) -> Standing:
    """`stored` is None if its row cannot be read."""
    if stored is None:
        return Standing.OUTDATED if basis and not basis.is_changed(message) else Standing.SIMILAR
    if is_same(message, stored, exactly=True):
        return Standing.SAME
    if basis is None:
        return Standing.SIMILAR if is_same(message, stored) else Standing.DIFFERENT
    if not basis.is_changed(message):
        return Standing.OUTDATED
    if content_hash(stored) == basis.revision.content or _goes_on_from(message, stored, basis):
        return Standing.CHANGED
    return Standing.CONFLICT


def _goes_on_from(message: ChatMessage, stored: ChatMessage, basis: Basis) -> bool:
    """Whether the stored message is an earlier stage of this one, so that no change is undone.

    A browser keeps one revision while a reply goes through approvals, and is saved after each.
    """
    if (message.role, message.meta, message.ref) != (stored.role, stored.meta, stored.ref):
        return False
    parts = iter(message.content)
    return len(stored.content) >= basis.revision.parts and all(
        any(_is_a_stage_of(part, earlier) for part in parts) for earlier in stored.content
    )


def _is_a_stage_of(part: Part, earlier: Part) -> bool:
    if isinstance(part, ApprovalRequestPart) and isinstance(earlier, ApprovalRequestPart):
        return part == earlier or (part.id, "pending") == (earlier.id, earlier.status)
    if isinstance(part, ToolCallPart) and isinstance(earlier, ToolCallPart):
        return (part.id, part.name, part.args) == (earlier.id, earlier.name, earlier.args)
    return part == earlier
