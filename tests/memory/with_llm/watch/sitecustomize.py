"""Loaded by a test's server, to note each rollback of its database in a file."""

import os
import traceback

import aiosqlite

roll_back = aiosqlite.Connection.rollback


async def noting_it(connection):
    with open(os.environ["ROLLBACK_LOG"], "a") as log:
        log.write(traceback.format_stack(limit=2)[0])
    await roll_back(connection)


aiosqlite.Connection.rollback = noting_it
