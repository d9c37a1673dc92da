"""Whether a write may go on, or has been overtaken by what others did.

Each helper returns the reason for a `StaleHistoryError`, or "" if it has found none. The plan acts
on a reason only once it has checked the copy against the server.
"""

from ..._errors import MemoryLayerError, StaleHistoryError
from ..._messages.message import ChatMessage
from .exclusive import who_is_replying, why_the_save_lacks_its_turn
from .replacing import why_it_cannot_stand_behind, why_the_replacement_has_lost
from .situation import Situation
from .standing import Standing

_STORE_ANEW = "append_messages stores messages anew"


def objection(situation: Situation) -> MemoryLayerError | ValueError | None:
    """Return the error that the call must end with, if the copy is current."""
    wanted, thread_id = situation.wanted, situation.wanted.address[1]
    if wanted.must_exist and not situation.present:
        return StaleHistoryError(thread_id, f"it has no message {wanted.messages[0].id!r}")
    reason = _why_it_may_undo_a_removal(situation) or _what_is_not_as_expected(situation)
    if wanted.behind:
        reason = reason or why_it_cannot_stand_behind(situation) or who_is_replying(situation)
    if wanted.replaces:
        reason = reason or why_the_replacement_has_lost(situation) or _conflict(situation)
    if wanted.is_a_list:
        reason = reason or _why_the_list_has_no_place(situation) or _conflict(situation)
    if wanted.exclusive:
        reason = reason or why_the_save_lacks_its_turn(situation)
    if reason:
        return StaleHistoryError(thread_id, reason)
    changed = [message.id for message, _, how in situation.differing if how is Standing.CHANGED]
    if changed and wanted.update is None:
        return ValueError(
            f"thread {thread_id!r}: you have changed message {changed[0]!r:.80}, so nothing was "
            "saved; pass update=True to store changes, or update=False to save only what is new"
        )
    return None


def _why_it_may_undo_a_removal(situation: Situation) -> str:
    """An append whose reply was lost may have been stored, shown and deleted since."""
    progress, cleared = situation.progress, situation.thread.cleared
    for message in situation.to_append if progress.unanswered else ():
        if (sent := progress.unanswered.get(message.id)) and sent.seen:
            was_cleared = (
                cleared and cleared != sent.cleared and cleared.next_index > sent.seen.next_index
            )
            if was_cleared or (sent.seen.next_index and not situation.copy.exists):
                verb = "cleared" if was_cleared else "deleted"
                return f"it was {verb} while {message.id!r} was on its way ({_STORE_ANEW})"
    return ""


def _what_is_not_as_expected(situation: Situation) -> str:
    if (expected := situation.wanted.expects) is None:
        return ""
    if row := situation.thread.live.get(expected.id):
        is_to_change = row in situation.to_retire or any(row is one for _, one in situation.updates)
        has_changed = is_to_change and row.message != expected
        return f"message {expected.id!r} has changed" if has_changed else ""
    is_needed = any(message.id == expected.id for message in situation.messages)
    return f"it has no message {expected.id!r}" if is_needed else ""


def _why_the_list_has_no_place(situation: Situation) -> str:
    left_out = [
        message for message in situation.left_out if message.id not in situation.progress.appended
    ]
    if not left_out:
        return ""
    if not situation.continues_the_thread and not _came_first(situation, left_out):
        cause = "as it has been cleared" if situation.copy.exists else "as it has been deleted"
        cause = (
            "nor is any other of your list" if left_out[0].id in situation.thread.retired else cause
        )
        return f"message {left_out[0].id!r} is no longer in it, {cause} ({_STORE_ANEW})"
    latest = {row.index: row.time for row in reversed(situation.copy.rows)}
    for message in left_out:
        if message.id not in situation.thread.retired and (
            basis := situation.wanted.basis_of(message)
        ):
            time, position, _ = basis.revision.place
            # A delete never frees an index.
            if position >= situation.copy.next_index or latest.get(position, time) > time:
                return (
                    f"it has gone back to before message {message.id!r}, as when it is begun "
                    f"again or restored from a backup ({_STORE_ANEW})"
                )
    return ""


def _came_first(situation: Situation, left_out: list[ChatMessage]) -> bool:
    """Whether this call's rows were stored before the messages were taken out."""
    own = min((row.index for row in situation.own_rows), default=None)
    marks = [situation.thread.retired.get(message.id) for message in left_out]
    return own is not None and all(
        mark and mark.by.mark.seen and mark.by.mark.seen.next_index > own for mark in marks
    )


def _conflict(situation: Situation) -> str:
    for message, _, how in situation.differing if situation.wanted.update is not False else ():
        if how is Standing.CONFLICT:
            return (
                f"you have changed message {message.id!r} from a version that has been updated "
                "since (update_message overwrites that, and a save with update=False leaves it)"
            )
    return ""
