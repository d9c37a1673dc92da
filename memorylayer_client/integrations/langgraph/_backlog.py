"""Catching up with a graph whose nodes are faster than the server.

A run hands over a checkpoint only once the saver has returned from the one before, so at a round
trip each it would fall ever further behind. But its tasks' writes do not wait. Once one has come
for a later checkpoint, the run has that checkpoint in line, and will wait for it before it ends.
The saver can then return at once, and send the earlier checkpoint together with the later.

So the last checkpoint in line is never held. With `durability="sync"`, or outside a run, each is
the last.
"""

import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterator

import attrs
from langchain_core.runnables import RunnableConfig
from langgraph.runtime import Runtime

from ._rows import Entries

# In case making them ready is itself slower than the graph.
_MOST_HELD = 100


@attrs.define
class _Backlog:
    config: RunnableConfig  # Keeps the run's `id` from being used again.
    newest: str = ""  # The highest checkpoint id that a write has named.
    unstored: list[str] = attrs.Factory(list)  # The checkpoint of each write not yet stored.
    has_failed: bool = False
    held: Entries = attrs.Factory(Entries)

    def is_sure_of_one_after(self, checkpoint_id: str) -> bool:
        # If a write to a `DeltaChannel` fails, the run hands over no later checkpoint.
        return min([self.newest, *self.unstored]) > checkpoint_id

    def release(self) -> Entries:
        held, self.held = self.held, Entries()
        return held


class Backlogs:
    """A run has one while a checkpoint of its is being stored, or more are known to be in line."""

    def __init__(self) -> None:
        self._by_run: dict[Hashable, _Backlog] = {}

    @contextlib.contextmanager
    def writing(self, config: RunnableConfig) -> Iterator[None]:
        """Note a task's writes, which the block stores."""
        backlog = self._by_run.get(run := run_of(config)) or _Backlog(config)
        checkpoint_id = config["configurable"]["checkpoint_id"]
        backlog.newest = max(backlog.newest, checkpoint_id)
        backlog.unstored.append(checkpoint_id)
        try:
            yield
        except BaseException:
            backlog.has_failed = True
            if not backlog.held.records:
                self._by_run.pop(run, None)
            raise
        backlog.unstored.remove(checkpoint_id)

    async def put(
        self,
        config: RunnableConfig,
        checkpoint_id: str,
        make: Callable[[], Entries],
        store: Callable[[Entries], Awaitable[None]],
    ) -> None:
        """Store a checkpoint behind those that are held, or else hold it too."""
        if (run := run_of(config)) is None:
            return await store(make())
        backlog = self._by_run.pop(run, None) or _Backlog(config)
        try:
            backlog.held.add(make())
        except Exception:
            await store(backlog.release())  # The run ends here.
            raise
        self._by_run[run] = backlog
        goes_on = False
        try:
            has_room = len(backlog.held.records) < _MOST_HELD
            if not (has_room and backlog.is_sure_of_one_after(checkpoint_id)):
                await store(backlog.release())
            goes_on = bool(backlog.held.records) or (
                backlog.newest > checkpoint_id and not backlog.has_failed
            )
        finally:
            if not goes_on:
                self._by_run.pop(run, None)


def run_of(config: RunnableConfig) -> Hashable | None:
    """Return what tells a run from any other, or None if the call is not a graph's."""
    place = config["configurable"]
    runs = [id(value) for value in place.values() if isinstance(value, Runtime)]
    return (*runs, str(place["thread_id"]), place.get("checkpoint_ns", "")) if runs else None
