"""Finding and erasing *traces*: memories that hold a user's words and do not belong to that user.

The server's LLM distils memories from threads and gives them no user. It also splits long memories
into facts. It merges either kind into any similar memory, whoever owns that. A trace that the
server made is erased. One that another user wrote is only reported, since it is theirs.
"""

import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import pairwise

import anyio
import attrs

from .._core.api import Api
from .._core.identity import has_user
from .._core.revisions import MAX_PAGE, Json
from .._errors import AuthenticationError, NotFoundError, PermissionDeniedError
from .._memory import marks
from .._memory.erasing import erase
from .._memory.listing import list_all
from .._memory.merges import is_merge
from .._memory.requests import memories
from .._resources.views import claims
from .attribution import LONGEST_RUN, UserText, explains_change, time_of
from .draining import describe
from .source_threads import POLL_INTERVAL, SourceThread


@attrs.frozen
class UserSources:
    """The user's threads and memories, from which the server may have made other memories."""

    user_id: str
    threads: Mapping[str, SourceThread]
    memory_ids: set[str] = attrs.Factory(set)
    split_texts: set[UserText] = attrs.Factory(set)  # The memories that the LLM may have split.

    @property
    def has_distilled_threads(self) -> bool:
        return any(one.was_distilled for one in self.threads.values())

    async def are_named_by(self, state: Json, written_at: str) -> bool:
        """Return whether a memory's metadata says that it came from one of these sources."""
        said = state["metadata"]
        if str(said.get("decomposed_from")) in self.memory_ids:
            return True
        match said:
            case {"thread_id": str(name), "message_range": [int(first), int(last)]}:
                if thread := self.threads.get(name):
                    return await thread.may_be_source_of(first, last, time_of(written_at))
        return False

    async def caused(self, before: Json, after: Json) -> bool:
        """Return whether a change between two revisions is a merge from one of these sources."""
        if after["content"] == before["content"]:
            return False
        if after["metadata"].get("merged_from") == before["content_hash"]:
            return await self.are_named_by(after, after["updated_at"])
        # A near copy overwrites the text and leaves the metadata alone.
        if not is_merge(before, after):
            return False
        texts, time = (before["content"], after["content"]), time_of(after["updated_at"])
        recent = [
            one.text for one in self.split_texts if one.time <= time <= one.time + LONGEST_RUN
        ]
        return explains_change(recent, *texts) or any(
            [await thread.may_have_merged(*texts, time) for thread in self.threads.values()]
        )

    def add_memory(self, head: Json) -> None:
        self.memory_ids.add(head["id"])
        if head["status"] != "active" and not marks.began_as_placeholder(head):
            self.split_texts.add(UserText(time_of(head["created_at"]), head["content"]))


async def find_traces(
    api: Api, sources: UserSources, deadline: float
) -> tuple[list[str], list[str]]:
    """Return the ids of the traces that can be erased, and of those that the LLM may still split.

    The call waits for the LLM until the deadline, since pieces that are cut later would outlive the
    erasure.
    """
    while True:
        found = await _find(api, sources)
        busy = [raw["id"] for raw in found if _may_be_split(raw)]
        if not busy or anyio.current_time() >= deadline:
            return [raw["id"] for raw in found if raw["id"] not in busy], busy
        await anyio.sleep(POLL_INTERVAL)


def _may_be_split(head: Json) -> bool:
    """Return whether the LLM may still split a memory. It ends by archiving or summarising it."""
    is_new = datetime.now(UTC) - time_of(head["created_at"]) < LONGEST_RUN
    is_distilled = head["user_id"] is None and "decomposed_from" not in head["metadata"]
    return is_new and is_distilled and head["status"] == "active" and not head["abstract"]


async def _find(api: Api, sources: UserSources) -> list[Json]:
    heads = await _listed(api, widely=sources.has_distilled_threads)
    # A memory that the LLM has split is archived, and its pieces lead to it.
    for source_id in {raw["source_memory_id"] for raw in heads.values()} - {None, *heads}:
        if source := await memories(api).find(source_id):
            heads[source_id] = source
    others = [raw for raw in heads.values() if raw["user_id"] != sources.user_id]
    for raw in heads.values():
        if raw["user_id"] == sources.user_id:
            sources.add_memory(raw)
    found = {raw["id"]: raw for raw in others if await _is_trace(api, raw, sources)}
    # A piece is stored after the memory that it was cut from, and so fits no run of the distiller.
    # The pieces of a memory that someone else wrote were cut before any merge, and are clean.
    pieces = [raw for raw in others if raw["source_memory_id"] in found]
    for piece in pieces:
        if await _is_server_made(api, heads[piece["source_memory_id"]]):
            found[piece["id"]] = piece
    return list(found.values())


async def _listed(api: Api, *, widely: bool) -> dict[str, Json]:
    """Return the workspace's memories by id. `widely` also looks for archived ownerless ones.

    On SQLite only a caller with no user finds those, so that search goes without the authority.
    Where the server sees a user in every request, they are missed.
    """
    if widely and api.authority is not None:
        nobody = attrs.evolve(api, authority=None)
        with contextlib.suppress(AuthenticationError, PermissionDeniedError):
            if not await has_user(nobody):
                return {raw["id"]: raw async for raw in list_all(nobody, [None])}
    return {raw["id"]: raw async for raw in list_all(api, [None])}


async def _is_trace(api: Api, head: Json, sources: UserSources) -> bool:
    # Each history takes a request, so it is read only if a merge is possible.
    may_have_merged = sources.has_distilled_threads or bool(sources.split_texts)
    is_suspect = may_have_merged or "merged_from" in head["metadata"]
    states = await _history(api, head) if is_suspect else [head]
    if await sources.are_named_by(states[0], head["created_at"]):
        return True
    return any([await sources.caused(*change) for change in pairwise(states)])


async def _history(api: Api, head: Json) -> list[Json]:
    """Return a memory's states, oldest first."""
    states = []
    if head["revision"] > 1:
        with contextlib.suppress(NotFoundError):
            states = await memories(api).revisions(head["id"], page_size=MAX_PAGE).collect()
    return states[::-1] or [head]


async def _is_server_made(api: Api, head: Json) -> bool:
    """Return whether the server derived this memory from a thread or from another memory."""
    said = (await _history(api, head))[0]["metadata"]
    is_distilled = head["user_id"] is None and said.get("source") == "chat_history"
    return is_distilled or head["source_memory_id"] is not None


async def erase_traces(api: Api, user_id: str, found: list[str]) -> list[str]:
    """Erase these traces and any that earlier calls noted, and describe what is left."""
    refusals, merged = [], []
    for memory_id in dict.fromkeys([*reversed(found), *await claims.leads(api, "memory", user_id)]):
        if (head := await memories(api).find(memory_id)) is None:
            continue
        if not (head["deleted_at"] or marks.is_blanked(head) or await _is_server_made(api, head)):
            merged.append(memory_id)
        elif why := await erase(api, memory_id):
            refusals.append(why)
    label = "the user's words, which the server merged into these memories of others:"
    return refusals + describe(label, merged)
