"""A memory as callers see it."""

from datetime import datetime
from typing import Any, Literal

import attrs

from .._core.converter import decode
from .._core.create_mark import without_create_mark
from .._core.revisions import Json

MemoryType = Literal["episodic", "semantic", "procedural", "working"]


@attrs.frozen(kw_only=True)
class MemoryHit:
    """A memory, with its place in a search if one found it."""

    id: str
    """The server's id, for `get`, `update` and `forget`."""
    content: str
    """The text."""
    score: float | None
    """What a search ranks by. It may exceed 1, and is None where there was no query."""
    relevance: float | None
    """How well it matches, from 0 to 1, or None where there was no query."""
    type: MemoryType
    """An event, a fact, a way of doing something, or a passing note."""
    tags: tuple[str, ...]
    """In lower case, and sorted."""
    user_id: str | None
    """The memory's owner, or None for a shared memory."""
    workspace_id: str
    """Where it is kept."""
    metadata: dict[str, Any]
    """What the writer attached, and what the server has derived, such as `entities`."""
    created_at: datetime
    """When it was first stored."""
    subtype: str | None = None
    """A finer class that another writer gave it, such as "preference"."""
    importance: float = attrs.field(default=0.5, eq=False)
    """From 0 to 1. Being recalled raises it and decay lowers it, so equality ignores it."""
    pinned: bool = False
    """Whether it is safe from decay."""
    archived: bool = False
    """Whether the server has archived it. `recall` then gives it only if `remember` made it."""
    source_id: str | None = None
    """The memory that the server cut this one from, if it is such a piece."""
    etag: str = ""
    """Names this version, for `update(expected_etag=...)`."""


def to_hit(raw: Json, *, archived: bool = False) -> MemoryHit:
    fields = raw | {
        "score": raw.get("boosted_score"),
        "relevance": raw.get("relevance_score"),
        "metadata": without_create_mark(raw.get("metadata") or {}),
        "source_id": raw.get("source_memory_id"),
        "archived": archived,
    }
    return decode(fields, MemoryHit, f"memory {raw.get('id')}")
