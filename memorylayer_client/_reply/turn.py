"""Taking a thread's turn, which is to store an empty draft that no rival can also store."""

from itertools import pairwise, takewhile

import anyio

from .._errors import StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.unfinished import STATUS_KEY, is_abandoned, is_draft
from .._threads.records import check_new_thread_id
from .._transcript.rows.ordering import Transcript
from .._transcript.rows.revisions import read_revision
from .._transcript.rows.roles import keeps_its_place
from .._transcript.rows.row import Row
from .._transcript.write.changes import distinct
from .access import ThreadAccess
from .draft import DraftWriter, can_replace
from .pace import LONGEST_LEASE

_WATCH_INTERVAL = 0.5


async def take_turn(
    thread: ThreadAccess, writer: DraftWriter, context: list[ChatMessage], lease: float
) -> None:
    source, old_ids = thread.source, writer.old_ids
    await check_new_thread_id(thread.api, source.thread_id)
    context = [m for m in distinct(context) if not is_draft(m) and m.id not in old_ids]
    now = await _when_nobody_is_replying(thread, old_ids)

    def is_new(message: ChatMessage) -> bool:
        return not (now.knows(message.id) or read_revision(message, source.scope))

    # A prompt that the caller has added, or anything among stored messages, is for the model alone.
    new = [m for m in takewhile(is_new, reversed(context)) if m.role != "system"][::-1]
    stored = [message for message in context if not is_new(message)]
    given = {message.id for message in stored}
    if missed := None if old_ids else _reply_that_ended_late(now, given):
        raise StaleHistoryError(source.thread_id, f"the reply {missed!r} has been finished")
    abandoned = None if new else _draft_to_take_over(now, given, old_ids)
    draft = writer.first_version(abandoned or writer.message, lease)
    writer.answers = next((m.id for m in reversed(stored + new) if m.role != "system"), None)
    async with thread.writing() as changes:
        if abandoned:
            await changes.save(stored, update=False, exclusive=True, strict=True)
            await changes.swap(abandoned, [draft], [])
        elif old_ids and new:  # The old answer does not fit a question that has been edited.
            left = _what_follows_the_question(now, old_ids)
            if left and not is_draft(left):
                reason = f"message {left.id!r} answers what is replaced, and is not in `replacing`"
                raise StaleHistoryError(source.thread_id, reason)
            await changes.replace([*old_ids, left.id] if left else old_ids, [*new, draft])
            writer.old_ids = []
        elif old_ids:
            await changes.put_behind(old_ids, draft)
        else:
            await changes.save([*stored, *new, draft], update=False, exclusive=True, strict=True)


async def _when_nobody_is_replying(thread: ThreadAccess, names: list[str]) -> Transcript:
    """A draft's writer may just have been killed. Only its next update or its expiry can tell."""
    now, deadline = await thread.read(*names), anyio.current_time() + LONGEST_LEASE
    while rival := next((draft for draft in now.drafts if not is_abandoned(draft)), None):
        await anyio.sleep(_WATCH_INTERVAL)
        now = await thread.read(*names)
        later = now.transcript.live.get(rival.id)
        if (later and later.message != rival) or anyio.current_time() > deadline:
            reason = f"the reply {rival.id!r} has the turn"
            raise StaleHistoryError(thread.source.thread_id, reason)
    return now.transcript


def _conversation(now: Transcript) -> list[tuple[Row, ChatMessage]]:
    return [(r, r.message) for r in now.rows if r.message and keeps_its_place(r.message)]


def _reply_that_ended_late(now: Transcript, given: set[str]) -> str | None:
    """Return the id of one that the context lacks, as it was a draft when a question followed."""
    rows = [pair for pair in _conversation(now) if not is_draft(pair[1])][::-1]
    asked = list(takewhile(lambda pair: pair[1].id in given, rows))
    lacking = list(takewhile(lambda pair: pair[1].id not in given, rows[len(asked) :]))
    if not asked or len(asked) + len(lacking) == len(rows):
        return None  # It is the context's start, and no gap.
    row, message = lacking[0]
    is_whole = message.role != "user" and STATUS_KEY not in message.meta
    has_no_answer = all(one.role == "user" for _, one in asked)
    return message.id if is_whole and has_no_answer and row.index > asked[-1][0].position else None


def _what_follows_the_question(now: Transcript, old_ids: list[str]) -> ChatMessage | None:
    """Return the answer to the last of the old messages, if that is a user's and has one."""
    pairs = pairwise(message for _, message in _conversation(now))
    last = [(old, after) for old, after in pairs if old.id in old_ids and after.id not in old_ids]
    return next((b for a, b in last[-1:] if a.role == "user" and b.role == "assistant"), None)


def _draft_to_take_over(now: Transcript, given: set[str], old_ids: list[str]) -> ChatMessage | None:
    """Return the draft that stands where this reply would, if there is one."""
    rows = [pair for pair in _conversation(now) if pair[1].id not in old_ids]
    later = list(takewhile(lambda pair: pair[1].id not in given, reversed(rows)))
    if not later or (given and len(later) == len(rows)):
        return None
    if not (old_ids or all(is_draft(message) for _, message in later)):
        return None
    row, message = later[-1]
    return message if is_draft(message) and can_replace(row, now.live, old_ids) else None
