"""Messages that are no ordinary turn: summaries, edits, and those that a browser never sees."""

from ..._messages.message import ChatMessage
from ..._messages.parts import FeedbackPart

SUMMARY_KEY = "summary_through"


def is_summary(message: ChatMessage | None) -> bool:
    return bool(message and message.role == "system" and type(message.meta.get(SUMMARY_KEY)) is str)


def covered_id(message: ChatMessage) -> str | None:
    """For a summary, the id of the last message that it covers."""
    return message.meta[SUMMARY_KEY] if is_summary(message) else None


def edited_id(message: ChatMessage | None) -> str | None:
    return message.ref.edits_id if message and message.ref else None


def is_kept_from_browsers(message: ChatMessage | None) -> bool:
    """Whether the UI format leaves the message out, so that no browser's list can have it."""
    if message is None:
        return False
    if message.role not in ("user", "assistant", "tool") or SUMMARY_KEY in message.meta:
        return True
    return {type(part) for part in message.content} == {FeedbackPart}


def keeps_its_place(message: ChatMessage) -> bool:
    """Whether a context shows the message where it is stored. Summaries and edits move."""
    return not edited_id(message) and not is_summary(message)
