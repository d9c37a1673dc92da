"""All that this adapter uses of ADK's private names."""

from google.adk.events._rewind_events import get_active_events
from google.adk.sessions import Session

__all__ = ["get_active_events", "set_version", "version_of"]


def version_of(session: Session) -> str | None:
    """Return what the object was last up to date with. A copy keeps it, and JSON does not."""
    return session._storage_update_marker


def set_version(session: Session, version: str | None) -> None:
    session._storage_update_marker = version
