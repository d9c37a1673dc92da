"""Stopping a reply, from any process."""

from .._errors import StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.unfinished import STATUS_KEY, WRITER_KEY, is_abandoned
from .._transcript.read.copy import Copy
from .draft import with_reply_meta
from .thread_handle import ThreadHandle

_MAX_TRIES = 20


async def stop(thread: ThreadHandle) -> bool:
    """Mark the drafts as stopped. Their writers see that, and add what they had not yet sent."""
    lost_races, has_stopped_one = 0, False
    while drafts := _drafts(await thread.read()):
        try:
            for draft in drafts:
                meta = {STATUS_KEY: "stopped", WRITER_KEY: draft.meta.get(WRITER_KEY, "")}
                async with thread.writing() as changes:
                    await changes.swap(draft, [with_reply_meta(draft, meta)], [])
                has_stopped_one = True
            if not _drafts(thread.source.cached.end):
                break
        except StaleHistoryError:  # The draft's writer changed it first.
            if (lost_races := lost_races + 1) == _MAX_TRIES:
                raise
    return has_stopped_one


def _drafts(now: Copy) -> list[ChatMessage]:
    """Return the drafts to stop. An abandoned one that other messages follow is left alone."""
    rows = now.transcript.rows
    return [one for one in now.drafts if not is_abandoned(one) or one is rows[-1].message]
