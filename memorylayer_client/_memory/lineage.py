"""Which memories still count, after the server has split them and writers have changed them.

The server cuts pieces from a long memory when it is created, and never looks at them again: they
outlive an edit and a delete. With an LLM it also archives the source, and no request can undo
that. So after an edit the pieces are stale, and the source counts again even if it is archived.
"""

import re

import attrs

from .._core.api import Api
from .._core.revisions import MAX_PAGE, Json
from .requests import memories

_SERVERS_OWN_OPERATION = re.compile(r"op_[0-9a-f]+")


def _is_edit(state: Json) -> bool:
    """Whether a new text came from a writer, and not from the server as it split the memory."""
    # The server's merges look like plain writes, but it splits no piece and nothing archived.
    is_plain = _SERVERS_OWN_OPERATION.fullmatch(state["operation_id"])
    return not is_plain or state["status"] != "active" or state["source_memory_id"] is not None


def _squeezed(raw: Json) -> str:
    return "".join(raw["content"].split())


@attrs.define
class Lineage:
    """Answers for the length of one call, and asks the server about each memory once."""

    api: Api
    _sources: dict[str, Json | None] = attrs.Factory(dict)
    _edited: dict[str, bool] = attrs.Factory(dict)

    async def source(self, piece: Json) -> Json | None:
        """Return the memory that a piece was cut from, unless that is gone."""
        source_id = piece["source_memory_id"]
        if source_id not in self._sources:
            head = await memories(self.home(piece)).find(source_id)
            self._sources[source_id] = None if head is None or head["deleted_at"] else head
        return self._sources[source_id]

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
            return _squeezed(raw) not in _squeezed(source)
        return await self._was_edited(source)

    async def is_archived(self, raw: Json) -> bool:
        """Whether the server has put it away, and nobody has shown that it still matters."""
        return raw["status"] != "active" and not raw["pinned"] and not await self._was_edited(raw)

    async def counts(self, raw: Json) -> bool:
        """Whether a recall may give it."""
        return not await self.is_archived(raw) and not await self.is_stale(raw)

    def home(self, raw: Json) -> Api:
        return attrs.evolve(self.api, workspace=raw["workspace_id"])

    async def _was_edited(self, raw: Json) -> bool:
        """Whether a writer has given it another text than its first."""
        if raw.get("revision", 1) > 1 and raw["id"] not in self._edited:
            history = memories(self.home(raw)).revisions(raw["id"], page_size=MAX_PAGE)
            states = await history.collect()
            others = [state for state in states if state["content"] != states[-1]["content"]]
            causes = [state for state in others if state["content"] == raw["content"]]
            self._edited[raw["id"]] = any(map(_is_edit, causes))
        return self._edited.get(raw["id"], False)
