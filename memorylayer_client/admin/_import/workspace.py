"""`import_workspace`: check the whole file, make sure of each owner, and add what is missing.

It keeps no journal. Each step looks at what the server holds, so any run finishes an earlier one.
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

# The server will say the same next time, so these do not keep the other records from coming back.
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

    A fault in the file is a `ValueError` that names its line, before anything is written. What has
    been changed since the export stays so. It then restores the rest and raises
    `IncompleteBackupError`, as it does if the export was incomplete. It is always safe to repeat.

    The options are as for `export_workspace`. What had no owner becomes the caller's, if the
    server lets a user store nothing else.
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
    """Hands each record to what restores its kind."""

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
