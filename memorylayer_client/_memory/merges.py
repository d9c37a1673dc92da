"""Telling a writer's edits from the server's merges, in a memory's revisions. No I/O.

The server stores a plain write, or a fact from its LLM, by overwriting any memory that is similar,
whoever owns it. That makes a revision much like the one of a plain update, but:

- From 85% similarity, the revision's metadata has `merged_from`. From 95% it has no mark.
- A plain update reads the memory first, which counts as a use. A merge does not.
- A search may have used the memory just before a merge. Then only the likeness of the texts tells.

So another client's plain update of a keyed memory is taken for a merge if it keeps half the words
of a user's text, or nine in ten of a shared one. The conditional route is never mistaken.
"""

import math
import re
from collections import Counter
from datetime import datetime, timedelta
from itertools import pairwise

from .._core.offsets import with_zone
from .._core.revisions import Json
from .marks import is_sealed

_PLAIN_OPERATION = re.compile(r"op_[0-9a-f]+")
# Between an update's read and its write, the server waits for the embedder.
_LONGEST_UPDATE = timedelta(seconds=60)
# On the default embedder every unmarked merge is above the first. The second leaves room for other
# embedders, since in a user's memory a missed edit does less harm than another user's words.
_ALIKE_IF_SHARED, _ALIKE_IF_OWNED = 0.9, 0.5


def is_plain(state: Json) -> bool:
    """Whether a revision was made with no idempotency key."""
    return _PLAIN_OPERATION.fullmatch(state["operation_id"]) is not None


def is_merge(before: Json, after: Json) -> bool:
    if after["content"] == before["content"] or not is_plain(after):
        return False
    if after["metadata"].get("merged_from") == before["content_hash"]:
        return True
    if not _was_just_used(before, after):
        return True
    if after["logical_key"] is None:
        return False  # A plain update is the only way to edit it.
    least = _ALIKE_IF_SHARED if after["user_id"] is None else _ALIKE_IF_OWNED
    return _likeness(before["content"], after["content"]) >= least


def _was_just_used(before: Json, after: Json) -> bool:
    if after["access_count"] <= before["access_count"] or not after["last_accessed_at"]:
        return False
    used, written = (
        with_zone(datetime.fromisoformat(after[name]))
        for name in ("last_accessed_at", "updated_at")
    )
    return written - used <= _LONGEST_UPDATE


def _likeness(one: str, other: str) -> float:
    """Return the cosine of two texts' word counts, as the default embedder has it."""
    first, second = (Counter(re.findall("[a-z0-9]+", text.lower())) for text in (one, other))
    lengths = math.hypot(*first.values()) * math.hypot(*second.values())
    return sum(first[word] * second[word] for word in first) / lengths if lengths else 0


def without_merges(raw: Json, states: list[Json]) -> Json:
    """Return a memory with the text and tags that its writers gave it.

    `states` are its revisions, oldest first.
    """
    own: str | None = None
    added_tags: set[str] = set()
    for before, after in pairwise(
        state for state in states if state["revision"] <= raw["revision"]
    ):
        if is_merge(before, after):
            own = own or before["content"]
            added_tags |= {*after["tags"]} - {*before["tags"]}
        elif after["content"] != before["content"] or is_sealed(after):
            own = None
    tags = [tag for tag in raw["tags"] if tag not in added_tags]
    return raw | {"content": own or raw["content"], "tags": tags}
