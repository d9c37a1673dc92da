"""Whether an exclusive save still has its turn.

It has lost the turn if another writer has added a message since the caller's list, or has edited or
removed one in it. The check runs before the append and again after it. Each `_what_...` function
returns the reason for the error, or "" if it has found none.
"""

from ..._messages.message import ChatMessage
from ..._messages.unfinished import WRITER_KEY, is_abandoned, is_draft
from ..read.copy import OVERLAP_ROWS
from ..rows.roles import covered_id, edited_id, is_kept_from_browsers, is_summary, keeps_its_place
from ..rows.row import Row
from .situation import Situation
from .standing import Standing, is_same


def _later_rows(situation: Situation) -> list[Row]:
    """Return the live rows after the part of the transcript that was stored before this call."""
    names = (
        covered_id(m) or m.id
        for m, _ in situation.present
        if m.id not in situation.progress.appended
    )
    stored = (situation.thread.order.get(name, -1) for name in names)
    return situation.thread.rows[max(stored, default=-1) + 1 :]


def why_the_save_lacks_its_turn(situation: Situation) -> str:
    """Return the reason to refuse the save, or "" if it may go on."""
    if situation.progress.repairs_a_torn_batch or (
        situation.lacks_only_a_torn_start
        and not situation.left_out
        and not situation.progress.appended
    ):
        return ""  # It repeats a save that won, and whose batch a rollback tore.
    reason = (
        _what_has_gone(situation) or _what_a_slow_clock_hid(situation) or _what_has_come(situation)
    )
    reason = reason or who_is_replying(situation)
    return reason or ("" if situation.progress.acknowledged else _what_has_changed(situation))


def who_is_replying(situation: Situation) -> str:
    """A draft holds the turn even if messages have followed it, since contexts leave it out."""
    if situation.progress.appended or not situation.to_append:
        return ""
    given = {message.id for message in situation.wanted.messages}
    for draft in situation.copy.drafts:
        if draft.id not in given and not is_abandoned(draft):
            return f"the reply {draft.id!r} is still being written"
    return ""


def _has_only_gained_its_end(message: ChatMessage, stored: ChatMessage) -> bool:
    """The writer of a stopped reply adds what it had not yet sent."""
    return WRITER_KEY in message.meta and stored.text.startswith(message.text)


def _is_a_browsers_part_of(situation: Situation, message: ChatMessage, row: Row) -> bool:
    """A browser may have only part of a message, so its revision must tell if that was edited."""
    basis = situation.wanted.basis_of(message)
    return bool(basis and basis.revision.is_from_a_browser and basis.revision.is_unedited_in(row))


def _is_a_browsers_list(situation: Situation) -> bool:
    bases = filter(None, map(situation.wanted.basis_of, situation.wanted.messages))
    return {basis.revision.is_from_a_browser for basis in bases if basis.is_loaded} == {True}


def _what_has_changed(situation: Situation) -> str:
    for message, row, how in situation.differing:
        is_ours = how is Standing.CHANGED
        if how is Standing.DIFFERENT and situation.wanted.update:
            # With no revision to go by, the update is meant for the row that the call first saw.
            seen = next(one for one in situation.progress.standings if one.message_id == message.id)
            is_ours = bool(seen.message and row.message and is_same(seen.message, row.message))
        is_ours = is_ours or (message.id in situation.progress.appended and row.mark.version > 0)
        if is_ours or row.message is None or is_same(message, row.message):
            continue
        if how is Standing.OUTDATED and _is_a_browsers_part_of(situation, message, row):
            continue
        if is_draft(message) or not _has_only_gained_its_end(message, row.message):
            return f"message {message.id!r} is stored with other content"
    return ""


def _what_has_gone(situation: Situation) -> str:
    progress = situation.progress
    stored = {message.id for message, _ in situation.present} - progress.appended
    last = max(
        (n for n, message in enumerate(situation.messages) if message.id in stored), default=0
    )
    earlier = {message.id for message in situation.messages[:last] if message.role != "system"}
    for message in situation.left_out + [
        message for message in situation.to_append if message.id in earlier
    ]:
        # A summary goes with a message that this very call has changed.
        is_our_doing = progress.first_change and is_summary(message)
        if message.id not in progress.appended and not is_our_doing:
            return f"message {message.id!r} is no longer in it"
    return ""


def _what_a_slow_clock_hid(situation: Situation) -> str:
    """A replica that is behind sorts a new message before older ones, until its save moves it."""
    stored = [row for message, row in situation.present if keeps_its_place(message)]
    if situation.progress.appended or not situation.to_append or not stored:
        return ""
    given, last = {message.id for message in situation.wanted.messages}, stored[-1]
    for row in situation.thread.rows[-OVERLAP_ROWS:]:
        if row.position <= last.position or is_summary(row.message) or edited_id(row.message):
            continue
        if row.message_id in given:
            if row.mark.place and row.place > last.place:
                return f"message {row.message_id!r} has been moved to its end"
        elif row.place < last.place and _is_news(situation, row):
            return f"message {row.message_id!r} has been added"
    return ""


def _is_news(situation: Situation, row: Row) -> bool:
    """A row that sorts early may just be before the caller's window. A new Store cannot tell."""
    seen = situation.wanted.seen_last
    return bool(seen) and row.key not in seen and row.index == situation.copy.next_index - 1


def _what_has_come(situation: Situation) -> str:
    ours = {row.message_id: row for row in situation.own_rows} | situation.progress.acknowledged
    if not (situation.progress.acknowledged or situation.to_append or situation.updates):
        return ""  # The winner is being repeated.
    given = {message.id for message in situation.wanted.messages}
    # An edit of a message that the caller does not have is no news to it.
    shown = {None, *given, *(edited_id(message) for message in situation.wanted.messages)}
    later = _later_rows(situation)
    intruders = []
    for number, row in enumerate(later):
        message = row.message
        is_a_turn = not (is_summary(message) or (message and is_abandoned(message)))
        if row.message_id not in given and edited_id(message) in shown and is_a_turn:
            intruders.append(number)
    if intruders and _is_a_browsers_list(situation):
        intruders = [n for n in intruders if not is_kept_from_browsers(later[n].message)]
    first_own = next((n for n, row in enumerate(later) if row.message_id in ours), len(later))
    own_index = min((row.position for row in ours.values()), default=-1)
    # Once others have written after our rows they may have built on them, and so those stay. A
    # replica whose clock is ahead can make an earlier row look like that, but for its index.
    if not intruders or any(n > first_own and later[n].index >= own_index for n in intruders):
        return ""
    return f"message {later[intruders[0]].message_id!r} has been added"
