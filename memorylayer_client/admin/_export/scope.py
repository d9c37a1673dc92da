"""Whose data an export is of."""

import attrs

from .._access import WorkspaceAccess


@attrs.frozen
class ExportScope:
    """The users whose data is exported. `users` has only the key None if everyone's is."""

    caller: WorkspaceAccess
    users: dict[str | None, WorkspaceAccess]
    shared: bool

    @property
    def is_everyone(self) -> bool:
        return None in self.users

    def covers(self, owner: str | None) -> bool:
        return self.shared if owner is None else self.is_everyone or owner in self.users
