"""Stopping a reply, from any process."""

from .._errors import StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.unfinished import STATUS_KEY, WRITER_KEY, is_abandoned, is_draft
from .._transcript.read.copy import Copy
from .access import ThreadAccess
from .draft import with_marks

_MAX_TRIES = 20


async def stop(thread: ThreadAccess) -> bool:
    """Mark the drafts as stopped. Their writers see that, and add what they had not yet sent."""
    names = [draft.id for draft in _drafts(await thread.read())]
    for name in names:
        await _stop_one(thread, name)
    return bool(names)


def _drafts(now: Copy) -> list[ChatMessage]:
    """An abandoned one that the conversation has passed by stays as it is, unseen by models."""
    rows = now.transcript.rows
    return [one for one in now.drafts if not is_abandoned(one) or one is rows[-1].message]


async def _stop_one(thread: ThreadAccess, name: str) -> None:
    tries = 0
    while (row := await thread.last_seen(name)) and (draft := row.message) and is_draft(draft):
        marks = {STATUS_KEY: "stopped", WRITER_KEY: draft.meta.get(WRITER_KEY, "")}
        try:
            async with thread.writing() as changes:
                await changes.swap(draft, [with_marks(draft, marks)], [])
        except StaleHistoryError:  # Its writer came first.
            if (tries := tries + 1) == _MAX_TRIES:
                raise
