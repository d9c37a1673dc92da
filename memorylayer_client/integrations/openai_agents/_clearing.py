"""Refusing the clear with which the SDK compacts a session whose hooks a wrapper conceals.

That clear would erase the conversation, and leave nothing if the worker died before the refill.
It is known by the read just before it: the SDK takes a copy of all the items to roll back to,
with a limit that nobody else uses, or else twice with the limit from its `max_rollback_items`.
"""

from contextvars import ContextVar

import attrs
from agents.exceptions import UserError

_NO_LIMIT = 2**31 - 1


@attrs.define
class _Reads:
    """One task's reads since its last write. The tasks that it starts share them."""

    session_id: str
    limits: set[int] = attrs.Factory(set)  # The limits of the reads that returned every item.
    last_was_a_copy: bool = False
    was_refused: bool = False


_reads: ContextVar[_Reads | None] = ContextVar("reads", default=None)


def note_read(session_id: str, limit: int | None, count: int) -> None:
    """Record a read that was given `limit` and returned `count` items."""
    reads = _reads.get()
    if reads is None or reads.session_id != session_id or not reads.limits:
        _reads.set(reads := _Reads(session_id))
    reads.last_was_a_copy = limit in (_NO_LIMIT, *reads.limits)
    if reads.was_refused and reads.last_was_a_copy:
        # The SDK is about to roll back, by popping whatever others have added meanwhile.
        note_write()
        raise UserError(f"session {session_id!r} was not cleared, and needs no restoring")
    if limit is not None and count < limit:
        reads.limits.add(limit)


def note_write() -> None:
    if reads := _reads.get():
        reads.limits.clear()


def refuse_if_compacting(session_id: str) -> None:
    """Raise if this task's last read was the SDK's copy. A second call goes through."""
    reads = _reads.get()
    is_ours = reads and reads.limits and reads.session_id == session_id
    if reads and is_ours and reads.last_was_a_copy and not reads.was_refused:
        reads.was_refused = True
        raise UserError(
            f"session {session_id!r} was not cleared: this looks like a compaction through a "
            "wrapper, which would erase the thread. Give OpenAIResponsesCompactionSession the "
            "MemoryLayerSession itself, or a subclass, and put EncryptedSession or your own "
            "wrapper around both. If you do mean to erase it, call clear_session again"
        )
    note_write()
