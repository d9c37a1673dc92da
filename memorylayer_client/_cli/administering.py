"""`export`, `import` and `erase`, which call `admin` and say what came of it."""

import logging
import sys
from collections.abc import Awaitable
from pathlib import Path

import anyio.to_thread

from .. import admin
from ..admin._export.workspace import require_workspace
from .target import CommandError, Target
from .terminal import Terminal

_ALWAYS_SHOWN = {"thread": 0, "message": 0, "memory": 0}


async def export(
    target: Target, terminal: Terminal, *, output: Path | None, shared: bool | None, secrets: bool
) -> None:
    # With --user, the other users in a file of grants are not asked for.
    grants = None if target.user else target.grants
    with terminal.progress(hidden=output is None and terminal.out.is_terminal) as progress:
        call = admin.export_workspace(
            target.store(),
            output or sys.stdout,
            grants=grants,
            grant_id=target.grant_id,
            shared=shared,
            secrets=secrets,
            progress=progress,
        )
        report = await _report_of(call)
    _tell(terminal, "Exported", report)


async def import_file(target: Target, terminal: Terminal, *, path: str) -> None:
    # What a write would log is in the report, in words that fit a command.
    terminal.setLevel(logging.ERROR)
    with terminal.progress() as progress:
        call = admin.import_workspace(
            target.store(),
            sys.stdin.buffer if path == "-" else path,
            grants=target.grants,
            grant_id=target.grant_id,
            progress=progress,
        )
        report = await _report_of(call)
    _tell(terminal, "Added", report)


async def _report_of(call: Awaitable[admin.BackupReport]) -> admin.BackupReport:
    try:
        return await call
    except admin.IncompleteBackupError as error:
        return error.report


def _tell(terminal: Terminal, verb: str, report: admin.BackupReport) -> None:
    for note in report.notes:
        terminal.note(note)
    for reason in report.left_out:
        terminal.warn(reason)
    counts = _ALWAYS_SHOWN | dict(report.counts)
    plurals = {kind: kind.replace("_", " ").replace("memory", "memorie") + "s" for kind in counts}
    terminal.say(f"{verb} {', '.join(f'{plurals[kind]}: {n:,}' for kind, n in counts.items())}")


async def erase(target: Target, terminal: Terminal, *, yes: bool) -> None:
    store = target.store()
    await store.ping()
    await require_workspace(store)  # Erasing nothing under a misspelt name is no all-clear.
    server = getattr(target.transport, "base_url", "the server")
    description = f"user {target.user!r} in workspace {target.workspace!r} at {server}"
    if not yes:
        if not sys.stdin.isatty():
            raise CommandError(
                f"nothing was erased; to erase {description} without asking, pass --yes"
            )
        terminal.say(f"This erases {description}, and their own threads. It cannot be undone.")
        terminal.say("To go on, type the user's id:")
        answer = await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
        if answer.strip() != target.user:
            raise CommandError("that is not the user's id, so nothing was erased")
    if await admin.erase_user(store):
        terminal.say(f"Erased {description}")
    else:
        terminal.say(f"Found nothing of {description}. Unless it is erased, check the spelling")
