"""How a message says that it is a reply which is still being written, or which was cut short."""

from typing import Literal

from .message import ChatMessage

STATUS_KEY = "reply_status"
# On a draft: an ISO 8601 time that its writer keeps putting off for as long as it lives.
EXPIRY_KEY = "reply_expires_at"

Status = Literal["streaming", "stopped", "failed", "cancelled"]


def is_draft(message: ChatMessage) -> bool:
    """Whether it is still being written, or its writer died. No model may be given such a one."""
    return message.role == "assistant" and message.meta.get(STATUS_KEY) == "streaming"
