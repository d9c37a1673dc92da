"""Backing up a workspace or one user's data, restoring it, and erasing a user."""

from .._core.exports import export_as as _export_as
from .._erasure.user import erase_user
from ._export.workspace import export_workspace
from ._import.workspace import import_workspace
from ._report import BackupReport, IncompleteBackupError

__all__ = [
    "BackupReport",
    "IncompleteBackupError",
    "erase_user",
    "export_workspace",
    "import_workspace",
]
_export_as(__name__, globals())
