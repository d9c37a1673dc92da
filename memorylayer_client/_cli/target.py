"""What a command is aimed at: a workspace, and perhaps one of its users."""

import json
import os
from pathlib import Path

import attrs

from .._core.identity import has_user
from .._store import Store, home_of
from .._transport.protocol import Authority, Transport

_GRANT_VARIABLE = "MEMORYLAYER_GRANT_ID"


class CommandError(Exception):
    """The command cannot go on, for a reason that its user can act on."""


def read_grants(path: Path) -> dict[str, Authority]:
    """Return each user's authority, from a JSON object of grant ids or of `Authority` fields."""
    try:
        grants = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(grants, dict):
            raise ValueError('it must be a JSON object, such as {"alice": "grant-17"}')
        return {
            user: Authority(subject_id=user, **(one if type(one) is dict else {"grant_id": one}))
            for user, one in grants.items()
        }
    except (ValueError, TypeError) as error:
        raise CommandError(f"{path}: {error}") from None


@attrs.frozen
class Target:
    """The workspace that a command works in, and the user that it acts for, if any."""

    transport: Transport
    workspace: str
    grants: dict[str, Authority] = attrs.Factory(dict)
    user: str | None = None

    def acting_for(self, user: str | None) -> "Target":
        return attrs.evolve(self, user=user)

    @property
    def grant_id(self) -> str | None:
        """The grant that covers every user, if the environment has one."""
        return os.environ.get(_GRANT_VARIABLE, "").strip() or None

    @property
    def authority(self) -> Authority | None:
        if self.user is None:
            return None
        if self.user in self.grants:
            return self.grants[self.user]
        if self.grant_id:
            return Authority(grant_id=self.grant_id, subject_id=self.user)
        raise CommandError(
            f"acting for {self.user!r} takes a grant; set {_GRANT_VARIABLE} or pass --grants"
        )

    def store(self, window: int | None = None) -> Store:
        return Store(
            self.transport, workspace=self.workspace, authority=self.authority, window=window
        )

    async def has_user(self) -> bool:
        """Return whether the server sees a user in this target's requests."""
        return await has_user(home_of(self.store()).given_api)
