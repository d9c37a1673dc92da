"""Erasing one user, in a workspace and in the workspaces that follow a user around.

The order matters. Only the user's threads and memories show which other memories the server made
from their words, so those other memories are erased first. A step that fails is named in the final
error and does not stop the later steps. Whatever a later call would need in order to find the
remains is kept, or noted in the claims view.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

import anyio
import attrs

from .._core.api import Api
from .._core.identity import USER_HOME, calling_user
from .._core.revisions import Json
from .._core.workspaces import companion
from .._errors import APIError
from .._memory.erasing import erase_each
from .._memory.owned import memories_of
from .._memory.requests import GLOBAL_USER_WORKSPACE
from .._resources.refinement.records import private_records
from .._resources.views import claims
from .._store import Store, home_of
from .._threads.records import delete_thread
from .draining import delete_item, describe, drain, list_by_offset, raise_if_left
from .skills import erase_skills
from .source_threads import SourceThread
from .threads import threads_of
from .traces import UserSources, erase_traces, find_traces

_SECONDS_FOR_THE_LLM = 30.0


async def erase_user(store: Store) -> bool:
    """Erase the Store's user's threads, checkpoints, memories, skills and MCP servers.

    The call returns whether it found anything, so it returns False for a misspelt user. It works in
    the Store's workspace, `<workspace>.checkpoints`, `_user_chat` and `_global_user`, and the
    user's grant must cover those four. It also erases what the server's LLM distilled from the
    user's threads. A Store with no user raises `ValueError`.

    If anything is known to remain, the call erases the rest and raises a `MemoryLayerError` that
    names it, on every call until it is gone. The error can name:

    - A workspace that the grant does not cover. Use a wider grant.
    - A thread or a memory that the server's LLM is still reading after 30 seconds. Call again.
    - Another's memory, into which the server merged the user's words. Have its owner forget it.
    - A refinement record, or a memory that contradicts another. Delete it in the database.
    - A deleted skill, whose revisions no request removes. Delete them in the database:

    ```sql
    DELETE FROM skill_operations WHERE skill_id IN
      (SELECT id FROM skills WHERE user_id = 'alice' AND deleted_at IS NOT NULL);
    DELETE FROM skill_revisions WHERE skill_id IN
      (SELECT id FROM skills WHERE user_id = 'alice' AND deleted_at IS NOT NULL);
    DELETE FROM skills WHERE user_id = 'alice' AND deleted_at IS NOT NULL;
    ```

    What belongs to the workspace stays: notes, specifications, views, named memory, and the
    memories and skills that have no owner. So does the user's id, in bookkeeping that has none of
    their text. An SQLite file keeps erased text in its free pages and search index until you
    stop the server and run this:

    ```sql
    INSERT INTO memories_fts(memories_fts) VALUES('rebuild'); VACUUM;
    ```
    """
    if not isinstance(store, Store):
        raise ValueError(f"store must be a Store, not {type(store).__name__}")
    api = home_of(store).given_api
    user_id = await calling_user(api)
    if user_id is None:
        raise ValueError("this Store has no user to erase; pass store.using(authority=...)")
    checkpoints = companion(api.workspace, "checkpoints")
    names = [api.workspace, checkpoints, USER_HOME, GLOBAL_USER_WORKSPACE]
    erasures = {name: _UserErasure(attrs.evolve(api, workspace=name), user_id) for name in names}
    try:
        for erasure in erasures.values():
            await erasure.run()
    finally:
        home_of(store).forget(*names)
    raise_if_left({name: erasure.left for name, erasure in erasures.items()})
    return any(erasure.has_found_data for erasure in erasures.values())


@attrs.define
class _UserErasure:
    """One user's erasure in one workspace."""

    api: Api
    user_id: str
    left: list[str] = attrs.Factory(list)  # What remains, in words for the error.
    has_found_data: bool = False

    @contextlib.contextmanager
    def _step(self, label: str) -> Iterator[None]:
        """Note a step that the server refuses, and go on with the next one."""
        try:
            yield
        except APIError as error:
            self.left.append(f"perhaps {label} ({error})")

    async def run(self) -> None:
        with self._step("all that the user has there"):
            await self._erase(await threads_of(self.api, self.user_id))

    async def _erase(self, threads: list[Json]) -> None:
        api, user_id = self.api, self.user_id
        self.has_found_data = bool(threads)
        sources = {raw["id"]: SourceThread(api, raw) for raw in threads}
        deadline = anyio.current_time() + _SECONDS_FOR_THE_LLM
        busy = [
            name
            for name, source in sources.items()
            if not await source.wait_for_distiller(deadline)
        ]
        self.left += describe("threads that the server's LLM is still reading:", busy)

        # A distilled thread is the only way to its memories until their ids are noted as leads.
        needed = [name for name, source in sources.items() if source.was_distilled]
        with self._step("memories that the server made of the user's words"):
            found, fresh = await find_traces(api, UserSources(user_id, sources), deadline)
            if not fresh and all(
                [await claims.note_lead(api, "memory", one, user_id) for one in found]
            ):
                needed = []
            remaining = await erase_traces(api, user_id, found)
            remaining += describe("memories that the server's LLM is still reading:", fresh)
            self.left += remaining
            needed = needed if remaining else []
        self.left += describe("threads that are kept until those memories are gone:", needed)

        await self._delete_threads(threads, {*busy, *needed})
        with self._step("memories"):
            memory_ids = await memories_of(api, user_id)
            self.has_found_data |= bool(memory_ids)
            self.left += await erase_each(api, memory_ids)
        with self._step("skills"):
            self.left += await erase_skills(api, user_id)
        with self._step("MCP servers"):
            await self._delete_mcp_servers()
        with self._step("refinement records"):
            records = await private_records(api, user_id)
            self.left += describe("refinement records, which no request removes:", records)

    async def _delete_threads(self, threads: list[Json], kept: set[str]) -> None:
        """Delete every thread except `kept` and their parents, and then name any that are left."""
        cause = ""
        for raw in reversed(threads):
            if raw["id"] in kept:
                kept.add(raw["parent_thread"])
                continue
            try:
                await delete_thread(self.api, raw["id"])
            except APIError as error:
                cause = f" ({error})"
        if threads:
            with self._step("threads"):
                rest = [raw["id"] for raw in await threads_of(self.api, self.user_id)]
                named = describe("threads", [name for name in rest if name not in kept])
                self.left += [some + cause for some in named]

    async def _delete_mcp_servers(self) -> None:
        route = "/v1/mcp-servers"

        async def listing() -> list[Json]:
            rows = await list_by_offset(self.api, route, "mcp_servers", {"include_shadowed": True})
            theirs = [raw for raw in rows if raw["user_id"] == self.user_id]
            self.has_found_data |= bool(theirs)
            return theirs

        rest = await drain(listing, partial(delete_item, self.api, route))
        self.left += describe("MCP servers", [raw["id"] for raw in rest])
