"""Session and memory services for Google's ADK. Needs the `[google-adk]` extra."""

from .._conversation import needs_extra

with needs_extra("google-adk"):
    from ._memory import MemoryLayerMemoryService
    from ._sessions import MemoryLayerSessionService

__all__ = ["MemoryLayerMemoryService", "MemoryLayerSessionService"]
MemoryLayerMemoryService.__module__ = MemoryLayerSessionService.__module__ = __name__
