"""Small named state and session notes, kept in local files or on the server."""

from .._core.exports import export_as as _export_as
from ._config import Memories, open_memories
from ._drivers import Driver, DriverContext, installed_drivers
from ._file import FileMemory
from ._note import SessionNote
from ._protocol import KeyValueMemory, MemoryInfo
from ._remote import RemoteMemory

__all__ = [
    "Driver",
    "DriverContext",
    "FileMemory",
    "KeyValueMemory",
    "Memories",
    "MemoryInfo",
    "RemoteMemory",
    "SessionNote",
    "installed_drivers",
    "open_memories",
]
_export_as(__name__, globals())
