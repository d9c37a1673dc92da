import contextlib
import json
import sqlite3
from datetime import timedelta

import pytest

from memorylayer_client import Authority, Recaller
from memorylayer_client._core.ids import digest


@pytest.fixture
def recaller(make):
    return make(Recaller)


@pytest.fixture
def acting_for(make):
    """Makes a client that acts for a user."""

    def build(user, kind=Recaller, via=None):
        return make(kind, via, authority=Authority(grant_id="grant", subject_id=user))

    return build


@pytest.fixture
def stored_by_0_2(raw):
    """Stores a text with the request of that release's `remember`, and gives the memory's id."""

    def store(text, user_id=None):
        fields = {"content": text, "type": "semantic", "tags": [], "user_id": user_id}
        fields |= {"importance": 0.5, "metadata": {}}
        key = "remember/" + digest(fields, 0)
        headers = {"Idempotency-Key": key, "If-None-Match": "*"}
        made = raw.post("/v1/memories", json=fields | {"logical_key": key}, headers=headers)
        return made.raise_for_status().json()["memory"]["id"]

    return store


@pytest.fixture
def stored_plainly(raw):
    """Stores a text as other clients do, with no key, and gives the id that the server chose."""

    def store(text, **fields):
        body = {"content": text, "type": "semantic", **fields}
        return raw.post("/v1/memories", json=body).raise_for_status().json()["memory"]["id"]

    return store


@pytest.fixture
def sql(server):
    """Runs a statement on the server's database."""

    def run(statement, *values):
        with contextlib.closing(sqlite3.connect(server.database, timeout=60)) as db, db:
            return db.execute(statement, values).fetchall()

    return run


@pytest.fixture
def decay(sql):
    """Does to a memory what the server's decay does after 90 days."""
    statement = "UPDATE memories SET status = 'archived', importance = 0.1 WHERE id = ?"
    return lambda memory: sql(statement, memory.id)


@pytest.fixture
def multiply(sql):
    """Adds copies of a memory, each a microsecond later, faster than requests could."""

    def add(memory, count, status="active"):
        times = [memory.created_at + timedelta(microseconds=n + 1) for n in range(count)]
        same = "workspace_id, user_id, content, content_hash, memories.type, embedding"
        sql(
            f"INSERT INTO memories (id, created_at, status, {same.replace('memories.', '')}) "
            f"SELECT memories.id || '-' || key, value, ?, {same} "
            "FROM memories, json_each(?) WHERE memories.id = ?",
            status,
            json.dumps([time.isoformat(timespec="microseconds") for time in times]),
            memory.id,
        )
        copies = "SELECT id, workspace_id, content FROM memories WHERE id LIKE ?"
        sql(f"INSERT INTO memories_fts {copies}", f"{memory.id}-%")

    return add
