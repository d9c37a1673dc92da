"""The caller's conditions on memories, which the server does not always apply."""

from collections.abc import Iterable
from typing import get_args

import attrs

from .._core.api import Api
from .._core.identity import has_user
from .._core.ids import text_list
from .._core.revisions import Json
from .hits import MemoryType
from .requests import memory_owner, passed_user_filter, stored_user


def clean_tags(tags: Iterable[str]) -> list[str]:
    """Return the tags as the server stores them."""
    return sorted({tag.strip().lower() for tag in text_list("tags", tags)} - {""})


def check_types(types: Iterable[str]) -> list[str]:
    chosen = text_list("types", types)
    if unknown := set(chosen) - set(get_args(MemoryType)):
        raise ValueError(f"memory type {unknown.pop()!r} is not one of {get_args(MemoryType)}")
    return chosen


def choose_user(api: Api, user_id: str | None) -> str | None:
    if user_id is not None and not isinstance(user_id, str):
        raise ValueError(f"user_id must be text, not {type(user_id).__name__}")
    return user_id or api.user_id


class Selection:
    """What one call asks for. `user_id` is None for no user, or one whom only a proxy knows."""

    def __init__(
        self,
        api: Api,
        tags: Iterable[str],
        types: Iterable[str],
        user_id: str | None,
        include_shared: bool,
        include_global: bool,
    ) -> None:
        self.api = api
        self.tags = clean_tags(tags)
        self.types = check_types(types)
        self.user_id = choose_user(api, user_id)
        # What an agent or a service remembers has no user, so the shared memories are its own.
        self.include_shared = include_shared or stored_user(self.user_id) != self.user_id
        self.include_global = include_global
        self._owner = self.user_id
        self._knows_owner = self.user_id is not None
        self._has_user: bool | None = None

    @property
    def homes(self) -> list[Api]:
        """The workspaces to look in."""
        others = ("_global", "_global_user") if self.include_global else ()
        names = dict.fromkeys((self.api.workspace, *others))
        return [attrs.evolve(self.api, workspace=name) for name in names]

    async def admits(self, raw: Json) -> bool:
        """Whether the memory passes the filters, and is for this user to see."""
        fits = set(self.tags) <= set(raw["tags"]) and (not self.types or raw["type"] in self.types)
        return fits and await self._may_see(raw)

    async def _may_see(self, raw: Json) -> bool:
        if not self._knows_owner:
            # A server before 0.2 gives no signals, and cannot be asked whether it sees a user.
            if raw["user_id"] is None and "match_signals" in raw:
                return await self._may_see_shared(raw)
            if passed_user_filter(raw):
                return True
            self._owner, self._knows_owner = await memory_owner(self.api, raw), True
        if self._owner is None:
            return self._is_public(raw)
        return raw["user_id"] == self._owner or (self.include_shared and raw["user_id"] is None)

    async def _may_see_shared(self, raw: Json) -> bool:
        """For a memory with no user, it matters only whether the caller is one, and not who."""
        if self._has_user is None:
            self._has_user = await has_user(self.api)
        return self.include_shared if self._has_user else self._is_public(raw)

    def _is_public(self, raw: Json) -> bool:
        # `_global_user` is for each user's eyes alone, unless it is the workspace asked for.
        return raw["workspace_id"] in (self.api.workspace, "_global")
