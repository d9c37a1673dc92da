"""`import`: check the whole file, make sure of each owner, and then add what is missing.

It keeps no journal. Each step looks at what the server holds, so any run finishes an earlier one.
"""

import contextlib
import logging
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO

import anyio.lowlevel
import attrs
from rich.progress import Progress

from .._errors import TransportError
from .._messages.message import ChatMessage
from .._transport.protocol import Request, Response
from .access import Access, CommandError
from .backup import (
    End,
    MemoryRecord,
    MessageRecord,
    Omission,
    ThreadKey,
    ThreadRecord,
    at_line,
    read_records,
)
from .reading import DiskSet
from .restoring import PLACEHOLDER, MemoryRestorer, ThreadRestorer, remember
from .terminal import Terminal

_PROBE_THREAD = "memorylayer-client-import-probe"
_CHECK_BYTES = 100_000


async def import_file(access: Access, terminal: Terminal, *, path: str) -> None:
    # What a save would log is reported below, in words that fit a command.
    terminal.setLevel(logging.ERROR)
    with _rereadable(path) as file, terminal.progress() as progress:
        contents = await _check(file, progress)
        caller, views = await _views_by_owner(access, contents)
        added = await _restore(file, views, caller, contents, terminal, progress)
    if caller is not None and None in views:
        terminal.note(f"what had no owner is now the caller's, {caller!r}")
    if added["revived"]:
        terminal.note(f"archived memories that are active again: {added['revived']}")
    terminal.say(f"Added {End.of(added)} (the file has {End.of(contents.kinds)})")


@contextlib.contextmanager
def _rereadable(path: str) -> Iterator[IO[bytes]]:
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield copy


class _Accepted(Exception):
    """The call had no objection to its input."""


class _DryRun:
    """A transport that stops a call before it writes. By then it has checked its input."""

    async def send(self, request: Request) -> Response:
        if request.method == "GET" and request.path.endswith("/messages"):
            return Response(200, body=b'{"messages": [], "total_count": 0}')  # A save looks first.
        raise _Accepted


@attrs.define
class _Contents:
    kinds: Counter[str] = attrs.Factory(Counter)
    threads: set[ThreadKey] = attrs.Factory(set)
    memory_owners: set[str | None] = attrs.Factory(set)


_DRY = Access(_DryRun(), "none")


async def _check(file: IO[bytes], progress: Progress) -> _Contents:
    """Return what the file holds, or raise at a line that could not be restored."""
    contents, task = _Contents(), progress.add_task("Checking", total=None)
    batch: dict[int, ChatMessage] = {}
    batch_start = 0
    with contextlib.closing(DiskSet()) as seen:
        for number, record in read_records(file):
            if not isinstance(record, MessageRecord) or file.tell() - batch_start > _CHECK_BYTES:
                await _check_messages(batch)
                await anyio.lowlevel.checkpoint()  # Lets Ctrl+C in.
                batch, batch_start = {}, file.tell()
            contents.kinds[record.kind] += 1
            progress.advance(task)
            with at_line(number), contextlib.suppress(_Accepted):
                match record:
                    case ThreadRecord():
                        contents.threads.add(record.key)
                        await _DRY.store().update_thread(record.id, metadata=record.metadata)
                    case MessageRecord():
                        message = batch[number] = ChatMessage.from_dict(record.message)
                        if not seen.add([record.user_id, record.thread_id, message.id]):
                            raise ValueError(f"the thread has message {message.id!r} twice")
                    case MemoryRecord():
                        contents.memory_owners.add(record.user_id)
                        await remember(_DRY.recaller(), record)
    progress.remove_task(task)
    return contents


async def _check_messages(by_line: dict[int, ChatMessage]) -> None:
    """Try them together, which is quicker, and one by one only to find the line at fault."""

    async def attempt(*messages: ChatMessage) -> None:
        with contextlib.suppress(_Accepted):
            await _DRY.store().save_history("none", messages, strict=False)

    try:
        await attempt(*by_line.values())
    except ValueError:
        for number, message in by_line.items():
            with at_line(number):
                await attempt(message)
        raise


async def _views_by_owner(
    access: Access, contents: _Contents
) -> tuple[str | None, dict[str | None, Access]]:
    """Return the caller's user id, and for each owner an access that is proven to write as them."""
    caller = await _user_of(access)
    for owner, thread_id in contents.threads:
        if owner is None and caller is not None and (caller, thread_id) in contents.threads:
            raise CommandError(
                f"the file has two threads {thread_id!r}, of no user and of the caller, "
                f"{caller!r}, which would become one; import as another caller"
            )
    owners = {owner for owner, _ in contents.threads}
    # A caller who is no user may write anyone's memories.
    views = dict.fromkeys(owners | contents.memory_owners, access)
    for owner in sorted(filter(None, owners if caller is None else views.keys() - {caller})):
        views[owner] = access.acting_for(owner)
        await views[owner].store().ping()  # A refused key or grant must not pass for "no user".
        try:
            acts_for = await _user_of(views[owner])
        except TransportError:
            # If a proxy drops the grant, the probe is the caller's, and only it can delete that.
            await access.store().delete_thread(_PROBE_THREAD)
            raise
        if acts_for != owner:
            raise CommandError(
                f"the server does not act for {owner!r}: it has no users, or a proxy drops the "
                "grant. Their data would go to someone else, so nothing was imported"
            )
    return caller, views


async def _user_of(access: Access) -> str | None:
    """Only a thread's record says whom the server writes as. A killed run's is used again."""
    if not await access.has_user():
        return None
    store = access.store()
    try:
        await store.append_messages(_PROBE_THREAD, [PLACEHOLDER])
        return (await store.touch_thread(_PROBE_THREAD)).user_id
    finally:
        await store.delete_thread(_PROBE_THREAD)


async def _restore(
    file: IO[bytes],
    views: dict[str | None, Access],
    caller: str | None,
    contents: _Contents,
    terminal: Terminal,
    progress: Progress,
) -> Counter[str]:
    """Restore each record, and return how many of each kind were new."""
    added: Counter[str] = Counter()
    threads = ThreadRestorer(views, added, terminal.warn)
    memories = MemoryRestorer(views, added, caller, terminal.warn)
    tasks = {
        kind: progress.add_task(name, total=contents.kinds[kind])
        for kind, name in [("thread", "Threads"), ("message", "Messages"), ("memory", "Memories")]
    }
    with contextlib.closing(threads):
        for _, record in read_records(file):
            match record:
                case ThreadRecord():
                    await threads.begin(record)
                case MessageRecord():
                    # With a revision, a save would refuse a thread that was cleared or deleted.
                    message = ChatMessage.from_dict(record.message)
                    await threads.add(attrs.evolve(message, revision=None))
                case MemoryRecord():
                    await memories.restore(record)
                case Omission():
                    terminal.warn(f"the export was incomplete: {record.reason}")
                case End():
                    await threads.finish()
            if record.kind in tasks:
                progress.advance(tasks[record.kind])
    return added
