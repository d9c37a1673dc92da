"""The caller's conditions on memories, which the server does not always apply."""

from collections.abc import Iterable
from typing import get_args

import attrs

from .._core.api import Api
from .._core.identity import calling_user
from .._core.ids import text_list
from .._core.revisions import Json
from .hits import MemoryType
from .lineage import Lineage
from .marks import has_placeholder
from .requests import GLOBAL_USER_WORKSPACE, GLOBAL_WORKSPACE, stored_user


def clean_tags(tags: Iterable[str]) -> list[str]:
    """Return the tags as the server stores them."""
    return sorted({tag.strip().lower() for tag in text_list("tags", tags)} - {""})


def check_types(types: Iterable[str]) -> list[str]:
    chosen = text_list("types", types)
    if unknown := set(chosen) - set(get_args(MemoryType)):
        raise ValueError(f"memory type {unknown.pop()!r} is not one of {get_args(MemoryType)}")
    return chosen


def _check_user(caller: str | None, user_id: str | None, all_users: bool) -> None:
    if user_id is not None and not isinstance(user_id, str):
        raise ValueError(f"user_id must be text, not {type(user_id).__name__}")
    if all_users and user_id:
        raise ValueError("pass user_id or all_users=True, not both")
    if caller is not None and (all_users or (user_id or caller) != caller):
        asked = "all_users=True" if all_users else f"user_id={user_id!r}"
        raise ValueError(
            f"this Recaller acts for {caller!r} and no other, so it cannot take {asked}; "
            "use one that has no user"
        )


async def owner_for(api: Api, user_id: str | None, all_users: bool = False) -> str | None:
    """Return whose memories a call is about. None stands for the shared ones."""
    caller = await calling_user(api)
    _check_user(caller, user_id, all_users)
    return stored_user(user_id or caller)


class MemoryFilter:
    """Whose memories one call asks for, and of which tags and types.

    Await `identify` before using it, since perhaps only the server knows who the caller is.
    """

    def __init__(
        self,
        api: Api,
        *,
        user_id: str | None,
        tags: Iterable[str] = (),
        types: Iterable[str] = (),
        include_shared: bool = False,
        include_global: bool = False,
        all_users: bool = False,
    ) -> None:
        _check_user(api.user_id, user_id, all_users)
        self.api = api
        self.tags = clean_tags(tags)
        self.types = check_types(types)
        self.user_id = user_id or api.user_id
        self.include_shared = include_shared
        self.include_global = include_global
        self.all_users = all_users
        self.owner: str | None = None
        self._is_identified = False

    async def identify(self) -> None:
        """Set `owner` to the user whose memories are wanted."""
        if not self._is_identified:
            self.owner = await owner_for(self.api, self.user_id, self.all_users)
            self._is_identified = True

    @property
    def owners(self) -> list[str | None]:
        """The users whose memories are wanted, with None for the shared memories."""
        return [self.owner, None] if self.owner and self.include_shared else [self.owner]

    @property
    def workspaces(self) -> list[Api]:
        """The workspaces to look in."""
        others = (GLOBAL_WORKSPACE, GLOBAL_USER_WORKSPACE) if self.include_global else ()
        names = dict.fromkeys((self.api.workspace, *others))
        return [attrs.evolve(self.api, workspace=name) for name in names]

    def may_see(self, raw: Json) -> bool:
        # `_global_user` is for each user's eyes alone, unless it is the workspace asked for.
        if self.owner is None and raw["workspace_id"] not in (self.api.workspace, GLOBAL_WORKSPACE):
            return False
        return self.all_users or raw["user_id"] in self.owners

    async def admit(self, raw: Json, lineage: Lineage) -> Json | None:
        """Return the memory as its writers left it, or None if it does not pass the filter."""
        if not self.may_see(raw) or has_placeholder(raw):
            return None
        if self.types and raw["type"] not in self.types:
            return None
        if await lineage.is_of_deleted_text(raw):
            return None
        raw = await lineage.as_written(raw)
        return raw if set(self.tags) <= set(raw["tags"]) else None
