"""The messages that a model's context does not show where they stand."""

from ..._messages.message import ChatMessage

SUMMARY_KEY = "summary_through"


def is_summary(message: ChatMessage | None) -> bool:
    return bool(message and message.role == "system" and type(message.meta.get(SUMMARY_KEY)) is str)


def covered_id(message: ChatMessage) -> str | None:
    """For a summary, the id of the last message that it covers."""
    return message.meta[SUMMARY_KEY] if is_summary(message) else None


def edited_id(message: ChatMessage | None) -> str | None:
    return message.ref.edits_id if message and message.ref else None


def keeps_its_place(message: ChatMessage) -> bool:
    """False for summaries and edits."""
    return not edited_id(message) and not is_summary(message)
