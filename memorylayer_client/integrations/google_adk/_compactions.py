"""Telling when one of ADK's summaries would give the model text that was removed or changed.

A compaction's message has a digest of what was said in its period. A stored format.
"""

import bisect
from collections.abc import Sequence
from operator import itemgetter

import attrs
from google.adk.events import Event

from ..._messages.message import ChatMessage
from .._conversation import StoredItem, digest

_COVERS = "google_adk_covers"

# Each event's time, its place in the thread and a digest of its parts, sorted.
_Timeline = list[tuple[float, int, str]]


def with_coverage(
    message: ChatMessage, compaction: Event, stored: Sequence[StoredItem[Event]]
) -> ChatMessage:
    """Return the message for a compaction that is to follow `stored`."""
    covered = _coverage(compaction, _timeline(stored), len(stored))
    return attrs.evolve(message, meta=message.meta | {_COVERS: covered})


def outdated_compactions(stored: Sequence[StoredItem[Event]]) -> set[str]:
    compactions = [
        (place, one.item, one.message.meta[_COVERS])
        for place, one in enumerate(stored)
        if one.message and _COVERS in one.message.meta
    ]
    timeline = _timeline(stored) if compactions else []
    return {
        event.id
        for place, event, covered in compactions
        if covered != _coverage(event, timeline, place)
    }


def _timeline(stored: Sequence[StoredItem[Event]]) -> _Timeline:
    return sorted(
        (one.item.timestamp, place, digest(one.message.to_dict()["content"]))
        for place, one in enumerate(stored)
        if one.message and one.message.content
    )


def _coverage(compaction: Event, timeline: _Timeline, before: int) -> str | None:
    if (period := compaction.actions.compaction) is None:
        return None
    start = bisect.bisect_left(timeline, period.start_timestamp, key=itemgetter(0))
    end = bisect.bisect_right(timeline, period.end_timestamp, key=itemgetter(0))
    return digest([parts for _, place, parts in timeline[start:end] if place < before])
