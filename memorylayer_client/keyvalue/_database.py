"""The SQLite file behind a folder's memories. SQLite does the locking and the crash recovery."""

import contextlib
import os
import sqlite3
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import anyio.to_thread

from .._errors import DecodeError, MemoryLayerError
from ._base import FORMAT

_SCHEMA = f"""
CREATE TABLE entries (
    scope TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (scope, key)
);
PRAGMA user_version = {FORMAT};
"""
_LOCK_TIMEOUT = 60.0


class Database:
    """Runs one statement at a time, in a worker thread, on a connection of its own."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "memories.sqlite3"
        # SQLite would make this process's threads take turns too, but by sleeping and polling.
        self.lock = threading.Lock()

    async def read(self, statement: str, *values: str) -> list[Any]:
        rows, _ = await anyio.to_thread.run_sync(self._run, statement, values, False)
        return rows

    async def write(self, statement: str, *values: str) -> bool:
        """Return whether the statement changed anything."""
        _, changes = await anyio.to_thread.run_sync(self._run, statement, values, True)
        return changes > 0

    def _run(self, statement: str, values: tuple[str, ...], create: bool) -> tuple[list[Any], int]:
        try:
            with self.lock:
                try:
                    self.path.stat()
                except FileNotFoundError:
                    if not create:
                        return [], 0
                    self._create()
                return self._execute(statement, values)
        except (OSError, sqlite3.OperationalError) as error:
            raise MemoryLayerError(f"{self.path} cannot be used: {error}") from error
        except sqlite3.DatabaseError as error:
            raise DecodeError(f"{self.path} is damaged: {error}") from None

    def _execute(self, statement: str, values: tuple[str, ...]) -> tuple[list[Any], int]:
        uri = f"{self.path.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_TIMEOUT, isolation_level=None)
        with contextlib.closing(connection):
            # SQLite takes an emptied file for a new database, but its version is then 0.
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version != FORMAT:
                problem = f"has format {version}; upgrade this package" if version else "is damaged"
                raise DecodeError(f"{self.path} {problem}")
            connection.execute("PRAGMA secure_delete = ON")
            return connection.execute(statement, values).fetchall(), connection.total_changes

    def _create(self) -> None:
        """Put a complete, private database in place, unless another process is quicker."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.chmod(0o700)
        descriptor, draft = tempfile.mkstemp(dir=self.path.parent, suffix=".tmp")
        os.close(descriptor)
        try:
            with contextlib.closing(sqlite3.connect(draft)) as connection:
                connection.executescript(_SCHEMA)
            with contextlib.suppress(FileExistsError):
                os.link(draft, self.path)
        finally:
            os.unlink(draft)


_databases: weakref.WeakValueDictionary[Path, Database] = weakref.WeakValueDictionary()
_databases_lock = threading.Lock()


def database_in(folder: str | os.PathLike[str]) -> Database:
    resolved = Path(folder).expanduser().resolve()
    with _databases_lock:
        return _databases.setdefault(resolved, Database(resolved))


_held_for_fork = contextlib.ExitStack()


def _pause_for_fork() -> None:
    # A child that was forked in the middle of a statement would inherit its locks for good.
    _databases_lock.acquire()
    for database in list(_databases.values()):
        _held_for_fork.enter_context(database.lock)


def _resume_after_fork() -> None:
    _held_for_fork.close()
    _databases_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_for_fork,
        after_in_parent=_resume_after_fork,
        after_in_child=_resume_after_fork,
    )
