"""The Vercel AI SDK's `UIMessage`, with a browser on the other end.

A browser is sent only the conversation, and nothing that it posts is taken for more than a part
that it can show. So what comes back may lack some of what is stored. `layout.py` says how a save
is kept from taking that for a change.

`turns.py` groups stored messages as `useChat` does, `writing.py` and `reading.py` convert those
groups, and `parts.py` and `tools.py` convert one part.
"""

from .events import to_ui_events
from .reading import from_ui_messages
from .writing import to_ui_messages

__all__ = ["from_ui_messages", "to_ui_events", "to_ui_messages"]
