"""A named memory in a local folder."""

import json
import os

from ._base import BaseMemory, Rewrite
from ._database import database_in

_ONE_ENTRY = "WHERE scope = ? AND key = ?"


class FileMemory(BaseMemory):
    """A `KeyValueMemory` in `folder`, which any number of memories and processes may share.

    The values are in one SQLite file, `memories.sqlite3`, so the folder must be on a local disk.
    The first write creates the folder if need be, and makes the folder and the file private to the
    current user. Each write is atomic. A damaged file raises a `DecodeError` that names it.
    """

    _type = "file"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str = "default",
        session_id: str | None = None,
        description: str = "",
    ) -> None:
        super().__init__(name, session_id, description)
        if not os.fspath(folder):
            raise ValueError("folder must not be empty")
        self._database = database_in(folder)

    @property
    def _location(self) -> str:
        return str(self._database.path)

    @property
    def _scope(self) -> str:
        return json.dumps([self._name, self._session_id])

    async def _read(self, key: str) -> str | None:
        statement = f"SELECT value FROM entries {_ONE_ENTRY}"
        rows = await self._database.read(statement, self._scope, key)
        return rows[0][0] if rows else None

    async def _rewrite(self, key: str, rewrite: Rewrite) -> tuple[str | None, str | None]:
        # The caller's function runs without a lock, so start again if another writer was quicker.
        while True:
            old = await self._read(key)
            new = rewrite(old)
            if new == old or await self._compare_and_swap(key, old, new):
                return old, new

    async def _compare_and_swap(self, key: str, old: str | None, new: str | None) -> bool:
        write, scope = self._database.write, self._scope
        if old is None:
            statement = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?)"
            return await write(statement, scope, key, new or "")
        if new is None:
            return await write(f"DELETE FROM entries {_ONE_ENTRY} AND value = ?", scope, key, old)
        statement = f"UPDATE entries SET value = ? {_ONE_ENTRY} AND value = ?"
        return await write(statement, new, scope, key, old)

    async def _entries(self) -> dict[str, str]:
        statement = "SELECT key, value FROM entries WHERE scope = ?"
        return dict(await self._database.read(statement, self._scope))

    async def clear(self) -> None:
        await self._database.write("DELETE FROM entries WHERE scope = ?", self._scope)
