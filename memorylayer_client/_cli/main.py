"""The command line's arguments, and how each way of ending is reported."""

import argparse
import functools
import io
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import anyio

from .._errors import MemoryLayerError
from .._transport.http import HttpTransport
from .._version import __version__
from . import viewing
from .administering import erase, export, import_file
from .checking import check
from .target import CommandError, Target, read_grants
from .terminal import Terminal

_FAILED, _INCOMPLETE = 1, 3
# What a shell reports for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141

_Command = Callable[..., Awaitable[None]]

_EPILOG = """\
environment:
  MEMORYLAYER_URL        the server's address
  MEMORYLAYER_API_KEY    the key, if the server wants one
  MEMORYLAYER_WORKSPACE  the default for --workspace, except in erase
  MEMORYLAYER_GRANT_ID   a grant to act for any user

exit status:
  0    done
  1    an error, or an erasure that left something
  2    wrong arguments
  3    done, but a warning names something that was left out or differs
  130  interrupted with Ctrl+C
  141  the output's pipe was closed
"""
_ABOUT_GRANTS = (
    'a JSON file of each user\'s grant, such as {"alice": "grant-17", '
    '"room:42": {"grant_id": "grant-18", "subject_type": "group"}}'
)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m memorylayer_client",
        description="Read, back up, restore and erase data on the server at MEMORYLAYER_URL.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: _Command, summary: str) -> Callable[..., object]:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run, user=None)
        option = command.add_argument
        workspace = os.environ.get("MEMORYLAYER_WORKSPACE") or ("_default" if run is check else "")
        about = "the workspace; the default is MEMORYLAYER_WORKSPACE"
        if run is erase:  # A variable that was set for another job must not choose what is erased.
            workspace, about = "", "the workspace; it has no default here"
        option("-w", "--workspace", default=workspace, required=not workspace, help=about)
        option("--grants", type=Path, metavar="FILE", help=_ABOUT_GRANTS)
        if run is not import_file:
            option("--user", required=run is erase, help="act for this user, which takes a grant")
        return option

    as_json: dict[str, Any] = {"dest": "as_json", "action": "store_true"}
    option = add("threads", viewing.threads, "list the threads, newest first")
    option("--json", **as_json, help="write one JSON object for each thread")
    option("--parent", metavar="THREAD", help="list this thread's sub-threads")
    option("--archived", action="store_true", help="include archived threads")
    option = add("show", viewing.show, "print a thread")
    option("--json", **as_json, help="write one JSON object for each message, with nothing cut")
    option("thread_id", metavar="THREAD")
    option("-n", "--last", type=_count, metavar="N", help="print only the newest N messages")
    option = add("tail", viewing.tail, "print a thread's end, and then each change to it")
    about = (
        'write one JSON object for each change: its "event" is "added" or "updated" with a '
        '"message", or "removed" with a "message_id"'
    )
    option("--json", **as_json, help=about)
    option("thread_id", metavar="THREAD")
    option("-n", "--last", type=_count, metavar="N", default=10, help="start with N messages (10)")
    option = add("export", export, "back up the workspace, or with --user what is theirs")
    about = "replace this file once the export has finished; the default is standard output"
    option("-o", "--output", type=Path, metavar="FILE", help=about)
    about = "whether a user's export also has what belongs to no user"
    option("--shared", action=argparse.BooleanOptionalAction, help=about)
    option("--secrets", action="store_true", help="write the MCP servers too, with their keys")
    option = add("import", import_file, "restore an export; run it again to resume")
    option("path", metavar="FILE", help="an export, or - for standard input")
    option = add("erase", erase, "erase what one user has stored, for good")
    option("--yes", action="store_true", help="do not ask for the user's id to be typed first")
    add("check", check, "say what is wrong with the set-up")
    return parser


async def _run(
    terminal: Terminal,
    *,
    run: _Command,
    workspace: str,
    grants: Path | None,
    user: str | None,
    **options: Any,
) -> None:
    try:
        transport = HttpTransport.from_env()
    except ValueError as error:
        raise CommandError(str(error).replace("base_url", "MEMORYLAYER_URL")) from None
    async with transport:
        target = Target(transport, workspace, read_grants(grants) if grants else {}, user)
        await run(target, terminal, **options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = vars(_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    terminal, logger = Terminal(), logging.getLogger("memorylayer_client")
    logger.addHandler(terminal)
    try:
        anyio.run(functools.partial(_run, terminal, **options))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Otherwise Python complains when it flushes the rest on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CommandError, MemoryLayerError, ValueError, OSError) as error:
        terminal.say(str(error), "error", "bold red")
        return _FAILED
    finally:
        logger.removeHandler(terminal)
    return _INCOMPLETE if terminal.is_incomplete else 0
