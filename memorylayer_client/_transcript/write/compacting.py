"""Storing a summary, once, and only of messages that are still as they were.

A change to a covered message can come at three times. One that came after the caller loaded the
messages shows against their revisions, before the summary is stored. One that comes while it is
being stored shows in a second read. Any later change removes the summary itself.
"""

import functools
from collections.abc import Iterable

from ..._core.ids import digest
from ..._errors import StaleHistoryError
from ..._messages.message import ChatMessage
from ..read.copy import SPARE_ROWS, Copy
from ..read.source import Source, own_copy
from ..rows.ordering import Transcript
from ..rows.roles import SUMMARY_KEY, covered_id, edited_id, is_summary, keeps_its_place
from ..rows.row import Row
from .changes import Changes
from .standing import basis_of, is_same


async def compact(changes: Changes, text: str, covering: list[ChatMessage] | str) -> ChatMessage:
    """`covering` is the messages that the text was made from, or only the last one's id."""
    source, by_id = changes.source, isinstance(covering, str)
    messages = _last_loaded(source, covering) if isinstance(covering, str) else covering
    last_id = covering if isinstance(covering, str) else covering[-1].id
    before = await source.read(functools.partial(_need, last_id, by_id))
    thread = before.transcript
    through = last_id if by_id else _shown_at(thread, last_id)
    if through not in thread.live:
        raise StaleHistoryError(source.thread_id, f"it has no message {through!r}")
    since = thread.rows[thread.order[through] :]
    row = next((row for row in reversed(since) if is_summary(row.message)), None)
    latest = row and own_copy(row, source.scope)
    if latest and (latest.meta[SUMMARY_KEY], latest.text) == (through, text):
        summary = latest
    else:
        # Those who repeat the call derive the same id, so the summary is stored once.
        name = f"summary_{digest(through, text, latest and latest.id)}"
        summary = ChatMessage.system(text, id=name, meta={SUMMARY_KEY: through})
    reason = await _what_has_changed(source, before, messages)
    if not reason and summary is not latest:
        await changes.append([summary])
        after = await source.read(functools.partial(_need, through, True), expects_no_change=True)
        if through not in after.transcript.live or _changes_covered(before, after, since[0]):
            await changes.remove([summary.id])
            reason = "a message that the summary covers has changed"
    elif reason and summary is latest:
        await changes.remove([summary.id])  # An earlier call was killed before its second read.
    if reason:
        raise StaleHistoryError(source.thread_id, reason)
    return summary


def _last_loaded(source: Source, through: str) -> list[ChatMessage]:
    """Return stand-ins, with their ids and revisions, for the Store's last load up to a message."""
    loaded = source.cached.last_load
    names = list(loaded)[: list(loaded).index(through) + 1] if through in loaded else []
    return [ChatMessage(id=name, role="", revision=loaded[name]) for name in names]


def _shown_at(thread: Transcript, name: str) -> str:
    """A context shows a summary, or an edit, in the place of another message. Return its id."""
    passed = set()
    while name not in passed and (row := thread.live.get(name)) and row.message:
        passed.add(name)
        target = covered_id(row.message) or edited_id(row.message)
        name = target if target and target in thread.live else name
    return name


def _need(last_id: str, by_id: bool, copy: Copy) -> int:
    """Read back to the last covered message. The mark of any change since the load is after it."""
    thread = copy.transcript
    row = thread.live.get(last_id if by_id else _shown_at(thread, last_id))
    if row and (by_id or not row.message or keeps_its_place(row.message)):
        return copy.shortfall([row.place])
    return max(len(copy.rows), 4 * SPARE_ROWS)


async def _what_has_changed(source: Source, copy: Copy, messages: Iterable[ChatMessage]) -> str:
    """Return "" unless one of these has been removed or edited since the caller had it."""
    thread, scopes = copy.transcript, await source.scopes()
    for message in messages:
        basis = basis_of(scopes, source.cached.saved_versions, message)
        if row := thread.live.get(message.id):
            is_unedited = basis is not None and basis.revision.is_unedited_in(row)
            if not (is_unedited or (row.message and is_same(message, row.message))):
                return f"message {message.id!r}, which the summary covers, has changed"
        elif message.id in thread.retired or (basis and not copy.shortfall([basis.revision.place])):
            return f"message {message.id!r}, which the summary covers, is no longer in it"
    return ""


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
