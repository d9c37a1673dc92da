"""A real SQLite server that rolls back at the very statement that a test names."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from tests.support import local_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interfering-server")
    (plan := folder / "interference").write_text("[]")
    env = {"PYTHONPATH": str(Path(__file__).with_name("hook")), "INTERFERENCE": str(plan)}
    with local_server(folder, env=env) as started:
        started.database, started.plan = folder / "memorylayer.db", plan
        yield started


@pytest.fixture
def interfering(server):
    """Has the server take some steps during a block, and checks that it took them all."""

    def plan(steps):
        server.plan.with_suffix(".next").write_text(json.dumps(steps))
        server.plan.with_suffix(".next").replace(server.plan)

    @contextlib.contextmanager
    def during(steps):
        plan(steps)
        try:
            yield
            assert json.loads(server.plan.read_text()) == []
        finally:
            plan([])

    return during


@pytest.fixture
def committed(server):
    """Runs a query on a connection of its own, which sees only what is committed."""

    def run(statement, *values):
        with contextlib.closing(sqlite3.connect(server.database, timeout=60)) as db:
            return db.execute(statement, values).fetchall()

    return run
