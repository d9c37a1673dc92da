"""Taking a thread's turn, by storing an empty draft in a way that only one of racing calls can.

A new answer's draft goes in by an exclusive save. To regenerate, it is put behind the old answer.
After an edit, it replaces the old question and its answers. A dead worker's draft is overwritten.
Each of those derives a row id that racers share, so the server refuses all but one.
"""

import functools
from itertools import pairwise, takewhile

import anyio

from .._errors import StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.parts import ToolCallPart
from .._messages.unfinished import STATUS_KEY, is_abandoned, is_draft
from .._threads.records import check_new_thread_id
from .._transcript.read.copy import Copy
from .._transcript.rows.ordering import Transcript
from .._transcript.rows.revisions import read_revision, was_loaded
from .._transcript.rows.roles import keeps_its_place
from .._transcript.rows.row import Row
from .._transcript.write.changes import distinct
from .._transcript.write.standing import is_same
from .draft import DraftWriter, can_replace
from .schedule import LONGEST_LEASE
from .thread_handle import ThreadHandle

_WATCH_INTERVAL = 0.5


async def take_turn(
    thread: ThreadHandle, writer: DraftWriter, context: list[ChatMessage], lease: float
) -> None:
    """Store the context's new messages and the writer's draft, or raise `StaleHistoryError`."""
    thread_id = thread.source.thread_id
    await check_new_thread_id(thread.api, thread_id)
    context = [message for message in distinct(context) if not is_draft(message)]
    last = next((message for message in reversed(context) if message.role != "system"), None)
    copy = await _when_nobody_is_replying(thread, writer.old_ids)
    now = copy.transcript
    # A frontend may keep a question's id when it is edited. Then it changes in its place.
    edited = None
    if last and last.role == "user" and last.id in writer.old_ids:
        writer.old_ids = [name for name in writer.old_ids if name != last.id]
        row = now.live.get(last.id)
        edited = last if row and not (row.message and is_same(row.message, last)) else None
    old_ids = writer.old_ids
    context = [message for message in context if message.id not in old_ids]
    stored, new = _stored_and_new(context, now, thread.source.scope)
    writer.question_id = next((m.id for m in reversed(stored + new) if m.role != "system"), None)
    new, context_ids = [edited] if edited else new, {message.id for message in stored}
    if old_ids and not new:
        _check_that_it_replaces_an_answer(now, old_ids)
    if not old_ids and (reason := _why_it_is_out_of_turn(now, context_ids, last)):
        raise StaleHistoryError(thread_id, reason)
    # A draft is let through: no context has one, so the caller could not have named it.
    if (left := _answer_left_behind(now, old_ids)) and not is_draft(left):
        reason = f"message {left.id!r} goes on from what is replaced, and is not in `replacing`"
        raise StaleHistoryError(thread_id, reason)
    abandoned = None if new else _draft_to_take_over(now, context_ids, old_ids)
    draft = writer.first_version(abandoned or writer.message, lease)
    async with thread.writing() as changes:
        changes.just_read = copy
        save = functools.partial(changes.save, exclusive=True, strict=True)
        if abandoned:
            await save(stored, update=False)
            await changes.swap(abandoned, [draft], [])
        elif old_ids and new:  # The old answer does not fit a question that has been edited.
            await changes.replace([*old_ids, left.id] if left else old_ids, [*new, draft])
            writer.old_ids = []
        elif old_ids:
            await changes.put_behind(old_ids, draft)
        elif edited:
            await save([edited, draft], update=True)
        else:
            await save([*stored, *new, draft], update=False)


def _stored_and_new(
    context: list[ChatMessage], now: Transcript, scope: str
) -> tuple[list[ChatMessage], list[ChatMessage]]:
    """Return the context's stored messages, and the new ones that follow the last of those.

    System messages that the caller has added, and new messages further up, are only for the model.
    """

    def is_new(message: ChatMessage) -> bool:
        return not (now.knows(message.id) or read_revision(message, scope))

    new = [message for message in takewhile(is_new, reversed(context)) if message.role != "system"]
    return [message for message in context if not is_new(message)], new[::-1]


async def _when_nobody_is_replying(thread: ThreadHandle, names: list[str]) -> Copy:
    """Return the thread once it has no live draft, or raise if one proves to be live.

    A draft's writer may just have been killed, and only its next update or its expiry can tell.
    """
    now, deadline = await thread.read(*names), anyio.current_time() + LONGEST_LEASE
    while rival := next((draft for draft in now.drafts if not is_abandoned(draft)), None):
        await anyio.sleep(_WATCH_INTERVAL)
        now = await thread.read(*names)
        later = now.transcript.live.get(rival.id)
        if (later and later.message != rival) or anyio.current_time() > deadline:
            reason = f"the reply {rival.id!r} has the turn"
            raise StaleHistoryError(thread.source.thread_id, reason)
    return now


def _conversation(now: Transcript) -> list[tuple[Row, ChatMessage]]:
    return [(r, r.message) for r in now.rows if r.message and keeps_its_place(r.message)]


def _check_that_it_replaces_an_answer(now: Transcript, old_ids: list[str]) -> None:
    first = next((row.message for row in now.rows if row.message_id in old_ids), None)
    if first and first.role in ("user", "system"):
        raise ValueError(
            f"replacing begins with the {first.role} message {first.id!r}, which a reply cannot "
            "take the place of; to edit a question, end the context with the new one"
        )


def _why_it_is_out_of_turn(now: Transcript, context_ids: set[str], last: ChatMessage | None) -> str:
    """Return "", or why a context is stale although it ends as the thread does."""
    said = [message.id for _, message in _conversation(now) if message.id in context_ids]
    if last and not was_loaded(last) and last.id in said[:-1]:
        return f"message {last.id!r} is stored already, and others have followed it"
    missed = _reply_that_ended_late(now, context_ids)
    return f"the reply {missed!r} has been finished" if missed else ""


def _reply_that_ended_late(now: Transcript, context_ids: set[str]) -> str | None:
    """Return the id of a reply that the context lacks because it was a draft at the load."""
    rows = [pair for pair in _conversation(now) if not is_draft(pair[1])][::-1]
    asked = list(takewhile(lambda pair: pair[1].id in context_ids, rows))
    lacking = list(takewhile(lambda pair: pair[1].id not in context_ids, rows[len(asked) :]))
    if not asked or len(asked) + len(lacking) == len(rows):
        return None  # What the context lacks is only older than its start.
    row, message = lacking[0]
    is_whole = message.role != "user" and STATUS_KEY not in message.meta
    has_no_answer = all(one.role == "user" for _, one in asked)
    return message.id if is_whole and has_no_answer and row.index > asked[-1][0].position else None


def _answer_left_behind(now: Transcript, old_ids: list[str]) -> ChatMessage | None:
    """Return what goes on from the old messages, if they end with a question or in a tool loop."""
    pairs = pairwise(message for _, message in _conversation(now))
    ends = [(old, after) for old, after in pairs if old.id in old_ids and after.id not in old_ids]
    for old, after in ends[-1:]:
        has_a_call = any(isinstance(part, ToolCallPart) for part in old.content)
        if (old.role in ("user", "tool") or has_a_call) and after.role in ("assistant", "tool"):
            return after
    return None


def _draft_to_take_over(
    now: Transcript, context_ids: set[str], old_ids: list[str]
) -> ChatMessage | None:
    """Return the draft that stands where this reply would, if there is one."""
    rows = [pair for pair in _conversation(now) if pair[1].id not in old_ids]
    later = list(takewhile(lambda pair: pair[1].id not in context_ids, reversed(rows)))
    if not later or (context_ids and len(later) == len(rows)):
        return None
    if not (old_ids or all(is_draft(message) for _, message in later)):
        return None
    row, message = later[-1]
    return message if is_draft(message) and can_replace(row, now.live, old_ids) else None
