"""The two writes of a restore, which unlike a save bring back messages that were removed.

Both take the roles and statuses that other clients store and the spec does not list.
"""

from collections.abc import Mapping

from ..._messages.message import ChatMessage
from ..._store import Store
from ..._transcript.read.reader import everything
from ..._transcript.rows.ordering import Transcript
from ..._transcript.rows.roles import is_summary, keeps_its_place
from ..._transcript.write.steps import CatchUp, Wanted

# Up to this many later messages are written again, so that other clients see the order too.
_MOST_REWRITTEN = 200


async def append(store: Store, thread_id: str, messages: list[ChatMessage]) -> int:
    """Add messages at the thread's end, and return how many were new."""
    wanted = Wanted(store._source(thread_id).home, messages, only_appends=True)
    return await _write(store, wanted, None)


async def insert(store: Store, thread_id: str, runs: Mapping[str | None, list[ChatMessage]]) -> int:
    """Put each run behind the message that is its key, or for None first. Return how many were new.

    It holds the whole thread. A message that another has replaced stays out.
    """
    source = store._source(thread_id)
    thread = (await source.read(everything)).transcript
    line = _from_the_first_gap(thread, runs)
    if len(line) - sum(map(len, runs.values())) > _MOST_REWRITTEN:
        is_new = [message.id not in thread.live for message in line]
        line = [one for at, one in enumerate(line) if any(is_new[max(at - 1, 0) : at + 1])]
    # As for a replacement of nothing, each new message gets its place before the one that follows.
    wanted = Wanted(source.home, line, replaces=[])
    return await _write(store, wanted, CatchUp.IN_FULL) if line else 0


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


async def _write(store: Store, wanted: Wanted, first: CatchUp | None) -> int:
    changes = store._changes(wanted.home[1])
    async with changes.source.cached.writing():
        done, _ = await changes._run(wanted, first, strict=False)
    return len(done.result.appended)
