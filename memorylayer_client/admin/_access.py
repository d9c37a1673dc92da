"""Reaching a workspace as the caller, or as one of its users."""

from collections.abc import Mapping
from typing import Self

import attrs

from .._core.api import Api
from .._core.identity import USER_HOME
from .._core.workspaces import companion
from .._memory.recaller import Recaller
from .._store import Store, home_of
from .._transport.protocol import Authority
from ..keyvalue import RemoteMemory
from ._records import ThreadPlace


@attrs.frozen
class WorkspaceAccess:
    """The caller's Store and grants, from which a backup makes every other client that it needs."""

    store: Store = attrs.field()
    grants: Mapping[str, Authority] = attrs.field()
    grant_id: str | None = attrs.field(repr=False)

    @store.validator
    def _check_store(self, _field: object, store: object) -> None:
        if not isinstance(store, Store):
            raise ValueError(f"store must be a Store, not {type(store).__name__}")

    @grants.validator
    def _check_grants(self, _field: object, grants: object) -> None:
        if not isinstance(grants, Mapping) or not all(
            isinstance(one, Authority) and one.subject_id == user for user, one in grants.items()
        ):
            raise ValueError("grants must map each user's id to an Authority for that user")

    @property
    def api(self) -> Api:
        return home_of(self.store).given_api

    def has_grant_for(self, user: str) -> bool:
        return user in self.grants or self.grant_id is not None

    def acting_for(self, user: str) -> Self:
        if user in self.grants:
            authority = self.grants[user]
        elif self.grant_id is not None:
            authority = Authority(grant_id=self.grant_id, subject_id=user)
        else:
            raise ValueError(
                f"acting for {user!r} takes a grant; pass grants or grant_id, or on the command "
                "line --grants or MEMORYLAYER_GRANT_ID"
            )
        return attrs.evolve(self, store=self.store.using(authority=authority))

    def api_at(self, place: ThreadPlace) -> Api:
        workspace = self.api.workspace
        if place != "workspace":
            workspace = USER_HOME if place == "own" else companion(workspace, "checkpoints")
        return attrs.evolve(self.api, workspace=workspace)

    def store_at(self, place: ThreadPlace, *, kept_from_llm: bool = False) -> Store:
        """Return a new Store. A shared one would fill its cache with every thread of a backup."""
        api, home = self.api_at(place), home_of(self.store)
        extracts = home.extract_memories
        return Store(
            api.transport,
            workspace=api.workspace,
            authority=api.authority,
            retry=api.retry,
            verify=home.verify,
            extract_memories=False if kept_from_llm and extracts is None else extracts,
        )

    def recaller(self) -> Recaller:
        api = self.api
        return Recaller(
            api.transport, workspace=api.workspace, authority=api.authority, retry=api.retry
        )

    def named_memory(self, name: str, session_id: str | None) -> RemoteMemory:
        api = self.api
        return RemoteMemory(
            api.transport,
            workspace=api.workspace,
            name=name,
            session_id=session_id,
            authority=api.authority,
            retry=api.retry,
        )
