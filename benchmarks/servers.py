"""The servers that benchmarks run on: SQLite, or two replicas of the PostgreSQL stand-in.

Each runs for the length of a `with` block, and starts with the clients' workspace and nothing else.
"""

import contextlib
import itertools
import json
import os
import signal
import sqlite3
import tempfile
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from memorylayer_client.local import LocalServer
from tests.postgresql.stand_in import running_stand_in
from tests.support import create_workspace

WORKSPACE = "bench"


def port_of(url: str) -> int:
    return int(url.rpartition(":")[2])


def _ids_in_order(rows: Iterable[tuple[str, str, int, str]]) -> list[str]:
    """A row that was written again, as one that carries a removal's mark is, says its place."""
    found = []
    for row_id, written, index, metadata in rows:
        own = json.loads(metadata).get("scitrera", {})
        when, *rest = own.get("memorylayer_client_mark", {}).get("place", [written, int(index), 0])
        found.append((datetime.fromisoformat(when), *rest, own.get("message_id", row_id)))
    return [row[-1] for row in sorted(found)]


class Server:
    """`python` is an interpreter that has the server, by default this one."""

    url: str

    def __init__(self, python: str | None) -> None:
        self._python, self._cleanup = python, contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
            create_workspace(self.url, WORKSPACE)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def _start(self) -> None:
        raise NotImplementedError

    def crash(self) -> None:
        """Kill a server process, and return once it runs again."""
        raise NotImplementedError

    def message_ids(self) -> list[str]:
        """Return the message id of every stored row, in order, straight from the database."""
        raise NotImplementedError


class Sqlite(Server):
    def _start(self) -> None:
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._listen(port=0)

    def _listen(self, port: int) -> None:
        server = LocalServer(self._folder, python=self._python, port=port, startup_timeout=180)
        self._server = self._cleanup.enter_context(server)
        self.url = server.url

    def crash(self) -> None:
        os.kill(self._server.pid, signal.SIGKILL)
        time.sleep(0.5)
        self._listen(port_of(self.url))

    def message_ids(self) -> list[str]:
        query = "SELECT id, created_at, message_index, metadata FROM chat_messages"
        return _ids_in_order(self._sql(query))

    def database_bytes(self) -> int:
        [(size,)] = self._sql(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        return size

    def _sql(self, query: str) -> list[Any]:
        with contextlib.closing(sqlite3.connect(self._folder / "memorylayer.db")) as database:
            return database.execute(query).fetchall()


class Postgresql(Server):
    def _start(self) -> None:
        self._stand_in = self._cleanup.enter_context(running_stand_in(self._python))
        self.url, self._victims = self._stand_in.url, itertools.cycle([0, 1])

    def crash(self) -> None:
        """The replicas are killed by turns, and the other one serves meanwhile."""
        self._stand_in.crash(next(self._victims))

    def message_ids(self) -> list[str]:
        query = "SELECT id, created_at::text, message_index, metadata::text FROM messages"
        return _ids_in_order(self._stand_in.sql(query))

    def index_messages(self) -> None:
        """Add the index that docs/scale.md recommends, which the edition does not ship."""
        self._stand_in.sql("CREATE INDEX ON messages (thread, created_at); ANALYZE messages")


EDITIONS = {"sqlite": Sqlite, "postgresql": Postgresql}
