"""Whose data an export is of."""

import attrs

from .._access import Access


@attrs.frozen
class Scope:
    """`users` has an access for each user that is asked for, or only None, which is everyone."""

    caller: Access
    users: dict[str | None, Access]
    shared: bool

    @property
    def is_everyone(self) -> bool:
        return None in self.users

    def covers(self, owner: str | None) -> bool:
        return self.shared if owner is None else self.is_everyone or owner in self.users
