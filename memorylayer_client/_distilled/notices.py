"""Notices that some of a thread's rows were deleted. This is a stored format.

The server's LLM may have read those rows already, and may store what it distils from them minutes
later. No request stops that or shows that it is under way. So a deletion leaves a notice, as a
memory in the workspace `<workspace>.deletions`, and a recall leaves out what a notice covers.
"""

import uuid
from datetime import datetime, timedelta
from typing import NamedTuple

import attrs

from .._core.api import Api
from .._core.ids import digest
from .._core.offsets import with_zone
from .._core.revisions import Json
from .._core.workspaces import companion
from .._memory.requests import list_active, memories
from .._memory.unconditional import overwrite

# A memory that is stored this long after a notice is taken to come from the remaining rows.
_LONGEST_DISTILLING = timedelta(minutes=15)

RESTORED_PREFIX = "distilled-from-"

Span = tuple[int, int]
"""The first and the last of some indexes of a thread."""


class Provenance(NamedTuple):
    """The rows that a memory was distilled from, and when the LLM last wrote to the memory."""

    thread_id: str
    span: Span
    time: datetime


def provenance_of(memory: Json) -> Provenance | None:
    """Return where a memory's text was distilled from, or None if it was not distilled."""
    metadata = memory["metadata"]
    is_merged = "merged_from" in metadata
    if memory["logical_key"] or memory["user_id"] or metadata.get("source") != "chat_history":
        return None
    match metadata.get("thread_id"), metadata.get("message_range"):
        case str(thread_id), [int(first), int(last)] if is_merged or memory["source_thread_id"]:
            time = datetime.fromisoformat(memory["updated_at" if is_merged else "created_at"])
            return Provenance(thread_id, (min(first, last), max(first, last)), with_zone(time))
    return None


@attrs.frozen
class Notice:
    """A record that the rows in `spans` were deleted at `time`.

    `clean_from` is the thread's next index once those rows had gone. It is None while the notice is
    open.
    """

    id: str
    spans: list[Span]
    time: datetime
    clean_from: int | None = None

    def covers(self, provenance: Provenance) -> bool:
        if provenance.time > self.time + _LONGEST_DISTILLING:
            return False
        if self.clean_from is not None and provenance.span[1] >= self.clean_from:
            return False  # The LLM read a row that came after these had gone.
        return overlaps(provenance.span, self.spans)


def restored_tag(thread_id: str) -> str:
    """Return the tag of a memory that was distilled from this thread, and has been imported."""
    return RESTORED_PREFIX + digest(thread_id)


def overlaps(span: Span, others: list[Span]) -> bool:
    return any(first <= span[1] and span[0] <= last for first, last in others)


def _notices_api(api: Api) -> Api:
    return attrs.evolve(api, workspace=companion(api.workspace, "deletions"))


def _notice(raw: Json) -> Notice:
    spans = [(int(first), int(last)) for first, last in raw["metadata"]["spans"]]
    time = with_zone(datetime.fromisoformat(raw["created_at"]))
    return Notice(raw["id"], spans, time, raw["metadata"].get("clean_from"))


async def notices_for(api: Api, thread_id: str) -> list[Notice]:
    return [_notice(raw) async for raw in list_active(_notices_api(api), tag=digest(thread_id))]


async def open_notice(api: Api, thread_id: str, spans: list[Span]) -> Notice:
    key = uuid.uuid4().hex
    body = {
        "workspace_id": _notices_api(api).workspace,
        "logical_key": key,
        "content": key,
        "type": "working",
        "pinned": True,
        "tags": [digest(thread_id)],
        "metadata": {"spans": spans},
    }
    return _notice((await memories(_notices_api(api)).create(body, key=key)).resource)


async def close_notice(api: Api, notice: Notice, count: int) -> None:
    metadata = {"spans": [list(span) for span in notice.spans], "clean_from": count}
    await overwrite(_notices_api(api), notice.id, {"metadata": metadata})


@attrs.define
class NoticeCache:
    """The notices that one call has read, so that it asks about each thread only once."""

    api: Api
    _notices: dict[tuple[str, str], list[Notice]] = attrs.Factory(dict)

    async def covers(self, memory: Json) -> bool:
        """Return whether a memory was distilled from text that has been deleted."""
        if (provenance := provenance_of(memory)) is None:
            return False
        key = memory["workspace_id"], provenance.thread_id
        if key not in self._notices:
            self._notices[key] = await notices_for(attrs.evolve(self.api, workspace=key[0]), key[1])
        return any(notice.covers(provenance) for notice in self._notices[key])
