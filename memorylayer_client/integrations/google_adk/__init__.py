"""Session and memory services for Google's ADK. Needs the `[google-adk]` extra."""

from .._conversation import export_as, needs_extra

with needs_extra("google-adk"):
    from ._memory import MemoryLayerMemoryService
    from ._sessions import MemoryLayerSessionService

__all__ = ["MemoryLayerMemoryService", "MemoryLayerSessionService"]
export_as(__name__, globals())
