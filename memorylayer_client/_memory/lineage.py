"""What a memory says and whether it may be recalled, after the server has merged or split it.

The server cuts *pieces* from a long memory, their *source*, when that is created. It never looks at
them again, so they outlive an edit or a delete of the source. With an LLM it also archives the
source, and no request can undo that. So after an edit the pieces are *stale*, and the source is
recalled again even though it is archived. `merges` deals with overwritten texts.
"""

import attrs

from .._core.api import Api
from .._core.revisions import MAX_PAGE, Json
from .._distilled.notices import NoticeCache
from .._errors import NotFoundError
from . import marks
from .merges import is_plain, without_merges
from .requests import links_of, memories


def _is_edit(state: Json) -> bool:
    """Whether a new text came from a writer, and not from the server as it split the memory."""
    # The server's merges look like plain writes, but it splits no piece and nothing archived.
    is_unsplit = state["status"] != "active" or state["source_memory_id"] is not None
    return is_unsplit or not is_plain(state)


def _without_spaces(raw: Json) -> str:
    return "".join(raw["content"].split())


@attrs.define
class Lineage:
    """Answers questions about memories during one call, and reads each history only once."""

    api: Api
    _deleted: NoticeCache = attrs.Factory(lambda self: NoticeCache(self.api), takes_self=True)
    _heads: dict[str, Json | None] = attrs.Factory(dict)
    _histories: dict[str, list[Json]] = attrs.Factory(dict)

    async def as_written(self, raw: Json) -> Json:
        """Return a memory without what the server has merged into it from other texts."""
        if raw.get("revision", 1) <= 1 or marks.is_sealed(raw) or marks.is_blanked(raw):
            return raw
        written = without_merges(raw, await self._history(raw))
        # A memory with no owner and no key keeps its merges, unless one brought a user's words.
        is_open = raw["user_id"] is None and raw["logical_key"] is None
        if is_open and written != raw and not await self._has_a_users_fact(raw):
            return raw
        return written

    async def _has_a_users_fact(self, raw: Json) -> bool:
        """Whether the server has merged in a fact that it split from a user's memory."""
        links = await links_of(self.api_for(raw), raw["id"])
        sources = [link["target_id"] for link in links if link["relationship"] == "part_of"]
        sources += [state["metadata"].get("decomposed_from") for state in await self._history(raw)]
        for source_id in sources:
            if isinstance(source_id, str) and source_id != raw["source_memory_id"]:
                source = await self._head(raw, source_id)
                if source is None or source["user_id"] is not None:
                    return True
        return False

    async def source(self, piece: Json) -> Json | None:
        """Return the memory that a piece was cut from, unless that is gone."""
        head = await self._head(piece, piece["source_memory_id"])
        if head is None or head["deleted_at"] or marks.is_blanked(head):
            return None
        return await self.as_written(head)

    async def is_of_deleted_text(self, raw: Json) -> bool:
        """Whether it, or its source, was distilled from messages that had just been deleted."""
        if "logical_key" not in raw:
            return False  # A server before 0.2 lacks the fields that tell.
        if raw["source_memory_id"] and (source := await self.source(raw)):
            raw = source
        return await self._deleted.covers(raw)

    async def is_stale(self, raw: Json) -> bool:
        """Whether it is a piece of a text that has been forgotten or changed."""
        if not raw.get("source_memory_id"):
            return False
        source = await self.source(raw)
        if source is None:
            return True
        if await self._was_edited(raw):
            return False
        if "source_span_start" in raw["metadata"]:
            return _without_spaces(raw) not in _without_spaces(source)
        return await self._was_edited(source)

    async def is_archived(self, raw: Json) -> bool:
        """Return whether the server has archived it, and nobody has pinned or edited it."""
        return raw["status"] != "active" and not raw["pinned"] and not await self._was_edited(raw)

    async def is_recallable(self, raw: Json) -> bool:
        """Return whether a recall may give it. A remembered text is given even once archived."""
        if marks.is_blanked(raw) or await self.is_stale(raw):
            return False
        return marks.is_remembered(raw) or not await self.is_archived(raw)

    def api_for(self, raw: Json) -> Api:
        """Return an `Api` for the workspace that holds this memory."""
        return attrs.evolve(self.api, workspace=raw["workspace_id"])

    async def _head(self, beside: Json, memory_id: str) -> Json | None:
        if memory_id not in self._heads:
            self._heads[memory_id] = await memories(self.api_for(beside)).find(memory_id)
        return self._heads[memory_id]

    async def _history(self, raw: Json) -> list[Json]:
        """Return the revisions that have a text, oldest first."""
        if raw["id"] not in self._histories:
            pager = memories(self.api_for(raw)).revisions(raw["id"], page_size=MAX_PAGE)
            try:
                states = [state async for state in pager if not marks.has_placeholder(state)]
            except NotFoundError:
                states = []  # It has just been erased.
            self._histories[raw["id"]] = states[::-1]
        return self._histories[raw["id"]]

    async def _was_edited(self, raw: Json) -> bool:
        """Whether a writer has given it another text than its first."""
        if raw.get("revision", 1) <= 1 + marks.began_as_placeholder(raw):
            return False
        states = await self._history(raw)
        is_new = bool(states) and raw["content"] != states[0]["content"]
        return is_new and any(_is_edit(s) for s in states if s["content"] == raw["content"])
