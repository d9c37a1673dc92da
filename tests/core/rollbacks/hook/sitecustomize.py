"""Loaded by a test's server, to do between two statements what another request could.

The file named by `INTERFERENCE` lists steps, each a statement's words and what to do before it.
A step is crossed out when it has run.
"""

import json
import os
from pathlib import Path

import aiosqlite

execute, commit = aiosqlite.Connection.execute, aiosqlite.Connection.commit
plan = Path(os.environ["INTERFERENCE"])


def due(statement):
    steps = json.loads(plan.read_text())
    if not steps or steps[0][0] not in " ".join(statement.split()):
        return None
    plan.with_suffix(".new").write_text(json.dumps(steps[1:]))
    plan.with_suffix(".new").replace(plan)
    return steps[0][1]


async def interfere(connection, action):
    if action == "roll back":
        await connection.rollback()
    elif action == "commit":
        await commit(connection)


@aiosqlite.context.contextmanager
async def executing(connection, statement, *values):
    await interfere(connection, due(statement))
    return await execute(connection, statement, *values)


async def committing(connection):
    await interfere(connection, action := due("COMMIT"))
    if action != "skip":
        await commit(connection)


aiosqlite.Connection.execute, aiosqlite.Connection.commit = executing, committing
