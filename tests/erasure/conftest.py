"""A server with users: on SQLite the one with the scripted LLM, or else the stand-in."""

import uuid

import pytest

from memorylayer_client import Authority
from tests.memory.conftest import decay, sql  # noqa: F401
from tests.memory.helpers import tables_holding
from tests.memory.with_llm.conftest import llm  # noqa: F401
from tests.memory.with_llm.conftest import server as llm_server  # noqa: F401


@pytest.fixture(scope="session")
def server(request, edition):
    if edition == "sqlite":
        return request.getfixturevalue("llm_server")
    return request.getfixturevalue("_stand_in")


@pytest.fixture
def user(make):
    """Makes a client for a user. Their homes outlast a test, so each test has users of its own."""

    def build(name, kind, via=None, **options):
        authority = Authority(grant_id="grant", subject_id=f"{name}-{suffix}")
        return make(kind, via, authority=authority, **options)

    suffix = uuid.uuid4().hex[:8]
    build.id = lambda name: f"{name}-{suffix}"
    return build


@pytest.fixture
def words():
    """A word that only Alice says, and one that only Bob says."""
    return [f"zq{uuid.uuid4().int % 10**12:012}" for _ in range(2)]


@pytest.fixture
def holding(sql, server, edition):  # noqa: F811
    """Gives the tables that hold a word, apart from the search index's stems."""

    def tables(word):
        found = tables_holding(sql, word) - {"memories_fts_data", "memories_fts_idx"}
        for table in ("threads", "messages", "workspaces") if edition == "postgresql" else ():
            if server.sql(f"SELECT 1 FROM {table} AS row WHERE row::text ~ '{word}'"):
                found.add(table)
        return found

    return tables
