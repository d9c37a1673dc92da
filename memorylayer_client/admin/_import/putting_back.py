"""The two writes of a restore, which unlike a save bring back messages that were removed.

Both take the roles and statuses that other clients store and the spec does not list.
"""

from collections.abc import Mapping

from ..._messages.message import ChatMessage
from ..._store import Store, home_of
from ..._transcript.read.reader import everything
from ..._transcript.rows.ordering import Transcript
from ..._transcript.rows.roles import is_summary, keeps_its_place

# Up to this many later messages are written again, so that other clients see the order too.
_MOST_REWRITTEN = 200


async def append(store: Store, thread_id: str, messages: list[ChatMessage]) -> int:
    """Add messages at the thread's end, and return how many were new."""
    return len((await home_of(store).changes(thread_id).append(messages, strict=False)).appended)


async def insert(store: Store, thread_id: str, runs: Mapping[str | None, list[ChatMessage]]) -> int:
    """Put messages back between existing ones, and return how many were new.

    Each list in `runs` goes behind the message whose id is its key, or at the start if the key is
    None. A message that another has replaced stays out. The whole thread is read into memory.
    """
    home = home_of(store)
    thread = (await home.source(thread_id).read(everything)).transcript
    line = _from_the_first_gap(thread, runs)
    if len(line) - sum(map(len, runs.values())) > _MOST_REWRITTEN:
        is_new = [message.id not in thread.live for message in line]
        line = [one for at, one in enumerate(line) if any(is_new[max(at - 1, 0) : at + 1])]
    return len((await home.changes(thread_id).insert(line)).appended) if line else 0


def _from_the_first_gap(
    thread: Transcript, runs: Mapping[str | None, list[ChatMessage]]
) -> list[ChatMessage]:
    """Return the thread as it should be, from the first message that it lacks."""
    line: list[ChatMessage] = []
    has_diverged = False
    for row in [None, *thread.rows]:
        if line and row and row.message and keeps_its_place(row.message):
            line.append(row.message)
        for message in runs.get(row.message_id if row else None, ()):
            retirement = thread.retired.get(message.id)
            if retirement and not retirement.is_removal:
                has_diverged = True
            elif message.id not in thread.live and not (has_diverged and is_summary(message)):
                line.append(message)
    return line
