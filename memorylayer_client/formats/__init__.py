"""Messages to and from the formats of model providers and chat UIs, without their SDKs."""

from ._anthropic.reading import from_anthropic
from ._anthropic.writing import to_anthropic
from ._openai.reading import from_openai
from ._openai.writing import to_openai
from ._responses.reading import from_responses
from ._responses.writing import to_responses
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
