"""Which text is open to the server's LLM, and which of that a write takes out.

What the LLM distils from a thread belongs to no user, and is merged into anyone's memories.
"""

from collections.abc import Iterator

from ..._core.api import Api
from ..._core.identity import has_user
from ..._distilled.deletion import Deletion
from ..read.copy import SPARE_ROWS
from ..read.listing import Listing
from ..rows.row import Row
from .situation import Situation


async def exposes_text(api: Api, extract_memories: bool | None) -> bool:
    return not await has_user(api) if extract_memories is None else extract_memories


async def prepare_to_delete(api: Api, thread_id: str, extract_memories: bool | None) -> None:
    """Erase what was distilled from a thread. Its first rows show how it was written."""
    first = await Listing(api, thread_id, newest_first=False).page(0, SPARE_ROWS)
    is_exposed = any(row.is_exposed for row in first.rows)
    if first.next_index and (is_exposed or await exposes_text(api, extract_memories)):
        await Deletion(api, thread_id).prepare([(0, first.next_index)])


def spans_of_deleted_text(situation: Situation) -> Iterator[tuple[int, int]]:
    """Yield the first and last indexes of the rows whose exposed text the call takes out."""
    if situation.wanted.clears and any(row.is_exposed for row in situation.copy.rows):
        yield 0, max(situation.copy.next_index - 1, *(row.index for row in situation.copy.rows))
    updates = {message.id: message for message, _ in situation.updates}
    for row in situation.rewritten:
        old, new = row.message, updates.get(row.message_id)
        is_regenerated = (
            old and old.role != "user" and row.message_id in (situation.wanted.replaces or ())
        )
        is_kept = old and new and old.text in new.text
        if row.is_exposed and not (is_regenerated or is_kept):
            yield from _spans_of_versions(row)


def _spans_of_versions(row: Row) -> list[tuple[int, int]]:
    """A row names only its first version's index and its predecessor's."""
    indexes = [row.index, row.position, *([] if row.mark.over is None else [row.mark.over])]
    if row.mark.version > 2:
        return [(min(indexes), max(indexes))]
    return [(index, index) for index in indexes]
