"""The server that a benchmark runs on: SQLite, or two replicas of the PostgreSQL stand-in."""

import argparse
import contextlib
import itertools
import json
import os
import signal
import sqlite3
import tempfile
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from memorylayer_client.local import LocalServer
from tests.postgresql.stand_in import running_stand_in


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--edition", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--server-python")


def in_order(rows: Iterable[tuple[str, str, int, str]]) -> list[str]:
    """A row that was written again, as one that carries a removal's mark is, says its place."""
    found = []
    for row_id, written, index, metadata in rows:
        own = json.loads(metadata).get("scitrera", {})
        when, *rest = own.get("memorylayer_client_mark", {}).get("place", [written, int(index), 0])
        found.append((datetime.fromisoformat(when), *rest, own.get("message_id", row_id)))
    return [row[-1] for row in sorted(found)]


class Sqlite:
    def __init__(self, stack: contextlib.ExitStack, python: str | None) -> None:
        self.stack, self.python = stack, python
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._start(port=0)

    def _start(self, port: int) -> None:
        server = LocalServer(self.folder, python=self.python, port=port, startup_timeout=180)
        self.server = self.stack.enter_context(server)
        self.url = server.url

    def crash(self) -> None:
        """Kill the server, and return once it runs again."""
        os.kill(self.server.pid, signal.SIGKILL)
        time.sleep(0.5)
        self._start(port_of(self.url))

    def message_ids(self) -> list[str]:
        """The id in each stored row, in order, straight from the database."""
        query = "SELECT id, created_at, message_index, metadata FROM chat_messages"
        with contextlib.closing(sqlite3.connect(self.folder / "memorylayer.db")) as database:
            return in_order(database.execute(query))


class Postgresql:
    def __init__(self, stack: contextlib.ExitStack, python: str | None) -> None:
        self.stand_in = stack.enter_context(running_stand_in(python))
        self.url, self.victims = self.stand_in.url, itertools.cycle([0, 1])

    def crash(self) -> None:
        """Kill each replica in its turn. The other one serves until it runs again."""
        self.stand_in.crash(next(self.victims))

    def message_ids(self) -> list[str]:
        query = "SELECT id, created_at::text, message_index, metadata::text FROM messages"
        return in_order(self.stand_in.sql(query))


Server = Sqlite | Postgresql


@contextlib.contextmanager
def running(options: argparse.Namespace) -> Iterator[Server]:
    with contextlib.ExitStack() as stack:
        yield (Sqlite if options.edition == "sqlite" else Postgresql)(stack, options.server_python)


def port_of(url: str) -> int:
    return int(url.rpartition(":")[2])
