"""`import_workspace`, which checks a file and each owner's grant, and adds what is missing.

An import keeps no journal. Each step looks at what the server already holds, so a second run
finishes one that was interrupted.
"""

import contextlib
from collections.abc import Callable, Mapping

from ..._errors import (
    ConflictError,
    InvalidRequestError,
    PayloadTooLargeError,
    PermissionDeniedError,
)
from ..._store import Store
from ..._transport.protocol import Authority
from .._access import WorkspaceAccess
from .._files import File, rereadable
from .._parsing import read_records
from .._records import (
    End,
    McpServerRecord,
    MemoryRecord,
    MessageRecord,
    NamedValue,
    Omission,
    Record,
    RefinementStep,
    Resource,
    ThreadRecord,
    ViewRecord,
    is_counted,
)
from .._report import BackupReport, Tally
from . import resources
from .checking import check
from .editable import EditableRestorer
from .memories import MemoryRestorer
from .outline import Outline
from .owners import Owners, find_owners
from .threads import ThreadRestorer

# A retry would be refused too, so a record that meets one of these is named and skipped.
_REFUSALS = ConflictError, InvalidRequestError, PayloadTooLargeError, PermissionDeniedError


async def import_workspace(
    store: Store,
    file: File,
    *,
    grants: Mapping[str, Authority] | None = None,
    grant_id: str | None = None,
    progress: Callable[[str], object] | None = None,
) -> BackupReport:
    """Add what an export has and the Store's workspace lacks, even if it was deleted there.

    The call reads the whole file before it writes, and raises a `ValueError` that names the line of
    any fault. It is always safe to repeat, but run only one import into a workspace at a time.
    `grants`, `grant_id` and `progress` are as for `export_workspace`. The call tests each owner's
    grant by writing and deleting the thread `memorylayer-client-import-probe`, and imports nothing
    if one fails. If the caller is a user, the threads, memories and MCP servers that had no owner
    become theirs.

    Whatever has been changed or added since the export stays as it is. If that leaves anything
    different from the file, or the export was incomplete, the call restores the rest and raises
    `IncompleteBackupError`. For an exact copy, import into an empty workspace. A memory counts as
    present if one has the same owner, text, type and tags.

    Restored data differs from the original in these ways:

    - Sub-threads and threads that expire get new ids, which `BackupReport.new_thread_ids` lists.
      So do memories, skills, notes, specifications and records. The import updates the links
      between them, but not an id inside a text, a tool's data, `meta` or a checkpoint.
    - The server's timestamps are new. A message keeps its id and `created_at`.
    - A thread that has expired is not restored, and an archived memory is active again.
    - A thread gets the caller's tenant, and the server's default scope, context and observer.
    - A memory that was distilled from a thread is erased when any of that thread's text is
      deleted. A server with an LLM distils again the threads that were open to it.
    - Other clients see one control message in a restored empty thread. If a message goes back in
      front of more than 200 others, they see it at the thread's end.
    """
    access = WorkspaceAccess(store, grants or {}, grant_id)
    tally = Tally(progress or (lambda _kind: None))
    with rereadable(file) as opened:
        outline = await check(opened)
        owners = await find_owners(access, outline)
        with contextlib.closing(_Restorer(access, outline, owners, tally)) as restorer:
            for _, record in read_records(opened):
                await restorer.restore(record)
                if is_counted(record):
                    tally.progress(record.kind)
    if owners.caller is not None and None in outline.owners:
        tally.notes.append(
            f"any threads, memories and MCP servers that had no owner are now the caller's, "
            f"{owners.caller!r}"
        )
    return tally.conclude("the import is done, but it is incomplete")


class _Restorer:
    """Passes each record to the restorer for its kind."""

    def __init__(
        self, access: WorkspaceAccess, outline: Outline, owners: Owners, tally: Tally
    ) -> None:
        self._access, self._owners, self._tally = access, owners, tally
        new_ids: dict[str, str] = {}
        self._threads = ThreadRestorer(outline, owners, tally)
        self._memories = MemoryRestorer(owners, tally, new_ids)
        self._editable = EditableRestorer(owners, tally, new_ids)
        self._refinements = resources.RefinementRestorer(access.api, tally, new_ids)

    async def restore(self, record: Record) -> None:
        match record:
            case ThreadRecord():
                await self._threads.begin(record)
            case MessageRecord():
                await self._threads.add(record)
            case MemoryRecord():
                await self._memories.restore(record)
            case NamedValue():
                await resources.restore_named_value(self._access, self._tally, record)
            case Resource():
                try:
                    await self._restore_resource(record)
                except _REFUSALS as error:
                    self._tally.leave_out(record.user_id, f"{record.label} is refused: {error}")
            case Omission():
                self._tally.leave_out(None, f"the export was incomplete: {record.reason}")
            case End():
                await self._threads.finish()
                self._memories.finish()

    async def _restore_resource(self, record: Resource) -> None:
        match record:
            case RefinementStep():
                await self._refinements.restore(record)
            case ViewRecord():
                await resources.restore_view(self._access.api, self._tally, record)
            case McpServerRecord():
                await resources.restore_mcp_server(self._owners, self._tally, record)
            case _:
                await self._editable.restore(record)

    def close(self) -> None:
        self._threads.close()
