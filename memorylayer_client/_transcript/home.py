"""A Store's state: where its threads are, its options, and what it remembers of them.

The Store's methods check their arguments and call this. Other parts of the package that need more
than a Store's public methods get it from `_store.home_of`.
"""

import contextlib
from collections.abc import AsyncIterator, Hashable

import attrs

from .._core.api import Api
from .._core.identity import api_for_threads
from .._core.retry import logger, summary
from .._errors import MemoryLayerError
from .._threads import records
from .._threads.records import Thread
from .._threads.snapshot import Snapshot, Snapshots
from .read.cache import Cache
from .read.source import Source
from .write.changes import Changes
from .write.requests import Receipt


@attrs.frozen(eq=False, repr=False)
class Home:
    """The threads of one caller in one workspace. The options are the Store's.

    A copy that is made with `attrs.evolve` shares `cache` and `snapshots`.
    """

    given_api: Api  # It has the workspace that the Store was given.
    ownership: str
    verify: bool
    extract_memories: bool | None
    cache: Cache = attrs.Factory(Cache)
    snapshots: Snapshots = attrs.Factory(Snapshots)
    api: Api = attrs.field(init=False)  # It has the workspace that holds the threads.
    snapshot: Snapshot = attrs.field(init=False)

    @api.default
    def _api_of_the_threads(self) -> Api:
        return api_for_threads(self.given_api, self.ownership)

    @snapshot.default
    def _callers_snapshot(self) -> Snapshot:
        return self.snapshots.get(self._key(self.api.workspace))

    def _key(self, workspace: str) -> tuple[str, Hashable]:
        # A user's grant is renewed now and then, and what is known of their threads outlasts it.
        who = self.api.authority
        return workspace, who and (who.subject_type, who.subject_id)

    def source(self, thread_id: str, api: Api | None = None) -> Source:
        """Return one call's way to read a thread. `api` can give it another retry policy."""
        key = self._key(self.api.workspace), thread_id
        return Source(api or self.api, thread_id, self.cache, key)

    def changes(self, thread_id: str, api: Api | None = None) -> Changes:
        """Return one call's way to write to a thread. `writing` also keeps the snapshot current."""
        origin = self.given_api.workspace if self.ownership == "user" else None
        return Changes(self.source(thread_id, api), origin, self.verify, self.extract_memories)

    @contextlib.asynccontextmanager
    async def writing(self, thread_id: str, api: Api | None = None) -> AsyncIterator[Changes]:
        """Give a block the thread's `Changes`, and then note in the snapshot what it appended."""
        changes = self.changes(thread_id, api)
        yield changes
        await self._note_append(thread_id, changes.receipt)

    async def get_thread(self, thread_id: str) -> Thread | None:
        """Read a thread's record, and note it in the snapshot."""
        thread = await records.get_thread(self.api, thread_id)
        self.snapshot.put(thread_id, thread)
        return thread

    def note(self, thread: Thread) -> Thread:
        """Put a thread's new record in the snapshot, and return it."""
        self.snapshot.put(thread.id, thread)
        return thread

    async def _note_append(self, thread_id: str, receipt: Receipt | None) -> None:
        if receipt is None:
            return
        if known := self.snapshot.get(thread_id):
            time, count = receipt.rows[0].time, receipt.next_index
            self.note(attrs.evolve(known, updated_at=time, message_count=count, archived=False))
        elif self.snapshot.filled:
            try:
                await self.get_thread(thread_id)
            except MemoryLayerError as error:
                # The messages are stored, so the save must not be reported as failed.
                logger.warning("thread %r is not in the snapshot: %s", thread_id, summary(error))

    def forget(self, *workspaces: str) -> None:
        """Drop every cached message, and the caller's thread lists in these workspaces."""
        self.cache.forget()
        for workspace in workspaces:
            self.snapshots.get(self._key(workspace)).empty()
