"""How a message says that it is a reply which is still being written, or which was cut short."""

from datetime import UTC, datetime
from typing import Literal

from .message import ChatMessage

STATUS_KEY = "reply_status"
# On a draft: an ISO 8601 time that its writer keeps putting off for as long as it lives.
EXPIRY_KEY = "reply_expires_at"
# Names the call that may still add to the text. A stopped reply keeps it until that call has.
WRITER_KEY = "reply_writer"

Status = Literal["streaming", "stopped", "failed", "cancelled"]


def is_draft(message: ChatMessage) -> bool:
    """Whether it is still being written, or its writer died. No model may be given such a one."""
    return message.role == "assistant" and message.meta.get(STATUS_KEY) == "streaming"


def now() -> datetime:
    """The time by which drafts expire. No reply of the server's tells its own on every route."""
    return datetime.now(UTC)


def is_abandoned(message: ChatMessage) -> bool:
    """Whether it is a draft that its writer has stopped renewing."""
    if not is_draft(message):
        return False
    try:
        return datetime.fromisoformat(message.meta[EXPIRY_KEY]) <= now()
    except (KeyError, TypeError, ValueError):
        return True
