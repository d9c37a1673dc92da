"""The storage backend: the server's own for SQLite, with chat and workspaces in PostgreSQL."""

import json
import os

import asyncpg
from memorylayer_server.services.storage.base import StoragePluginBase
from memorylayer_server.services.storage.sqlite import SQLiteStorageBackend

from tests.postgresql.memories import Memories
from tests.postgresql.plugin.messages import Messages
from tests.postgresql.plugin.threads import Threads
from tests.postgresql.plugin.workspaces import Workspaces


class Storage(Memories, Messages, Threads, Workspaces, SQLiteStorageBackend):
    async def connect(self):
        async def use_json(connection):
            await connection.set_type_codec(
                "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
            )

        async def keep_session(connection):
            """No statement changes a session, so the pool's reset would waste a round trip."""

        url = os.environ["STAND_IN_DATABASE"]
        self.pool = await asyncpg.create_pool(
            url, min_size=2, max_size=30, init=use_json, reset=keep_session
        )
        await super().connect()

    async def disconnect(self):
        self.pool.terminate()
        await super().disconnect()


class StoragePlugin(StoragePluginBase):
    PROVIDER_NAME = "stand-in"

    def initialize(self, v, logger):
        return Storage(os.environ["MEMORYLAYER_SQLITE_STORAGE_PATH"], v)
