"""Checking a whole file before anything is written, and collecting its outline on the way.

To check a record by the same rules as the real write, the checker makes the real call on a
transport that raises at the first request.
"""

import contextlib
from typing import IO

import anyio.lowlevel

from ..._core.jsonable import jsonable
from ..._messages.message import ChatMessage
from ..._store import Store
from ..._threads.records import check_thread_id
from ..._transcript.rows.codec import encode_row
from ..._transcript.write.changes import distinct
from ..._transport.protocol import Request, Response
from .._access import WorkspaceAccess
from .._parsing import at_line, parse_time, read_records
from .._reading import DiskMap
from .._records import (
    Header,
    MemoryRecord,
    MessageRecord,
    NamedValue,
    Record,
    Resource,
    SkillRecord,
    ThreadRecord,
)
from .._skill_files import content_hash, encoded_path
from .memories import remember
from .outline import Outline

_LINES_AT_A_TIME = 200


class _Accepted(Exception):
    """The call reached its first request, so it found nothing wrong with its input."""


class _DryRun:
    """A transport that stops a call at its first request. By then it has checked its input."""

    async def send(self, request: Request) -> Response:
        raise _Accepted


async def check(file: IO[bytes]) -> Outline:
    """Return what the file holds, or raise `ValueError` at a line that could not be restored."""
    outline, dry_run = Outline(), WorkspaceAccess(Store(_DryRun(), workspace="none"), {}, None)
    with contextlib.closing(DiskMap()) as seen:
        for number, record in read_records(file):
            if number % _LINES_AT_A_TIME == 0:
                await anyio.lowlevel.checkpoint()
            with at_line(number), contextlib.suppress(_Accepted):
                await _check(record, seen, dry_run)
            if isinstance(record, Header):
                outline.exported_at = parse_time("exported_at", record.exported_at)
            elif isinstance(record, ThreadRecord):
                outline.threads[record.key] = record
            if isinstance(record, ThreadRecord | MemoryRecord | Resource):
                outline.owners.add(record.user_id)
    return outline


async def _check(record: Record, seen: DiskMap, dry_run: WorkspaceAccess) -> None:
    match record:
        case ThreadRecord():
            check_thread_id(record.id)
            jsonable(record.metadata, "metadata")
        case MessageRecord():
            message = ChatMessage.from_dict(record.message)
            encode_row(distinct([message])[0], "", strict=False)
            if not seen.add([*record.thread_key, message.id]):
                raise ValueError(f"the thread has message {message.id!r} twice")
        case MemoryRecord():
            await remember(dry_run, record)
        case NamedValue():
            await dry_run.named_memory(record.name, record.session_id).set(record.key, record.value)
        case Resource():
            jsonable(record.content, "content")
            if not seen.add([record.kind, record.user_id, record.key]):
                raise ValueError(f"{record.label} is in the file twice")
            for file in record.files if isinstance(record, SkillRecord) else ():
                content_hash(file)
                encoded_path(file["path"])
