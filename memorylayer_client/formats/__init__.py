"""Messages to and from the formats of model providers and chat UIs, without their SDKs."""

from ._anthropic import from_anthropic, to_anthropic
from ._openai import from_openai, to_openai
from ._responses import from_responses, to_responses
from ._shaping import for_model
from ._ui import from_ui_messages, to_ui_events, to_ui_messages

__all__ = [
    "for_model",
    "from_anthropic",
    "from_openai",
    "from_responses",
    "from_ui_messages",
    "to_anthropic",
    "to_openai",
    "to_responses",
    "to_ui_events",
    "to_ui_messages",
]
