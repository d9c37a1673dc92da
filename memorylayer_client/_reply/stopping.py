"""Stopping a reply, from any process."""

from .._errors import StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.unfinished import STATUS_KEY, WRITER_KEY, is_abandoned
from .._transcript.read.copy import Copy
from .access import ThreadAccess
from .draft import with_marks

_MAX_TRIES = 20


async def stop(thread: ThreadAccess) -> bool:
    """Mark the drafts as stopped. Their writers see that, and add what they had not yet sent."""
    lost_races, has_stopped_one = 0, False
    while drafts := _drafts(await thread.read()):
        try:
            for draft in drafts:
                marks = {STATUS_KEY: "stopped", WRITER_KEY: draft.meta.get(WRITER_KEY, "")}
                async with thread.writing() as changes:
                    await changes.swap(draft, [with_marks(draft, marks)], [])
                has_stopped_one = True
            if not _drafts(thread.source.cached.end):
                break
        except StaleHistoryError:  # Its writer came first.
            if (lost_races := lost_races + 1) == _MAX_TRIES:
                raise
    return has_stopped_one


def _drafts(now: Copy) -> list[ChatMessage]:
    """An abandoned one that the conversation has passed by stays as it is, unseen by models."""
    rows = now.transcript.rows
    return [one for one in now.drafts if not is_abandoned(one) or one is rows[-1].message]
