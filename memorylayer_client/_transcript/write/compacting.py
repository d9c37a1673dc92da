"""Storing a summary, once, and only of messages that are still as they were."""

import functools

from ..._core.ids import digest
from ..._errors import StaleHistoryError
from ..._messages.message import ChatMessage
from ..read.copy import SPARE_ROWS, Copy
from ..read.source import own_copy
from ..rows.roles import SUMMARY_KEY, is_summary
from ..rows.row import Row
from .changes import Changes
from .standing import is_same


async def compact(changes: Changes, text: str, through: str) -> ChatMessage:
    source = changes.source
    before = await source.read(functools.partial(_need, through))
    thread = before.transcript
    if through not in thread.live:
        raise StaleHistoryError(source.thread_id, f"it has no message {through!r}")
    since = thread.rows[thread.order[through] :]
    row = next((row for row in reversed(since) if is_summary(row.message)), None)
    latest = row and own_copy(row, source.scope)
    if latest and (latest.meta[SUMMARY_KEY], latest.text) == (through, text):
        return latest
    # Those who repeat the call derive the same id, so the summary is stored once.
    name = f"summary_{digest(through, text, latest and latest.id)}"
    summary = ChatMessage.system(text, id=name, meta={SUMMARY_KEY: through})
    await changes.append([summary])
    # A change that lands later takes the summary with it. One that came just before could not.
    after = await source.read(functools.partial(_need, through), expects_no_change=True)
    if through not in after.transcript.live or _changes_covered(before, after, since[0]):
        await changes.remove([name])
        raise StaleHistoryError(source.thread_id, "a message that the summary covers has changed")
    return summary


def _need(through: str, copy: Copy) -> int:
    if row := copy.transcript.live.get(through):
        return copy.shortfall([row.place])
    return max(len(copy.rows), 4 * SPARE_ROWS)


def _changes_covered(before: Copy, after: Copy, last: Row) -> bool:
    """Whether a row that has come since removes or rewrites a message up to the last one."""
    known, was = {row.key for row in before.rows}, before.transcript
    for row in after.marked:
        if row.key in known or row.index < before.floor:
            continue
        for name, (_, position) in row.mark.retires.items():
            old = was.live.get(name)
            is_news = name not in was.retired and not (old and is_summary(old.message))
            if is_news and (old.place <= last.place if old else position <= last.position):
                return True
        if row.mark.version and row.place <= last.place:
            old = was.live.get(row.message_id)
            if not (old and old.message and row.message and is_same(old.message, row.message)):
                return True
    return False
