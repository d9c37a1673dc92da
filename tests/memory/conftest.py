"""A server as people run it: with users, and with an LLM, whose part a script plays here."""

import contextlib
import json
import re
import sqlite3
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from memorylayer_client import Authority, HttpTransport, Recaller
from tests.support import local_server


def answer(instructions, prompt):
    """Split a text into its sentences, distil what users said, and summarise by repeating."""
    if "fact decomposition assistant" in instructions:
        sentences = re.split(r"(?<=\.)\s+", prompt.split("---")[1].strip())
        return json.dumps([{"content": f"Fact: {sentence}"} for sentence in sentences])
    if "conversation excerpt" in instructions:
        said = dict.fromkeys(re.findall(r"^user: (.*)", prompt, re.M))
        return json.dumps([{"content": text, "type": "semantic"} for text in said])
    return prompt[-200:]


class ScriptedModel(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        text = answer(messages[0]["content"], messages[-1]["content"])
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        body = json.dumps({"model": "script", "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def llm_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm-server")
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        env = {
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_PROVIDER": "openai",
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_BASE_URL": f"http://127.0.0.1:{model.server_port}",
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_MODEL": "script",
            "MEMORYLAYER_LLM_PROFILE_DEFAULT_API_KEY": "none",
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).with_name("watch")),
            "ROLLBACK_LOG": str(folder / "rollbacks"),
        }
        with local_server(folder, users=True, env=env) as started:
            started.database, started.rollbacks = folder / "memorylayer.db", folder / "rollbacks"
            yield started
        model.shutdown()


@pytest.fixture
def rollbacks(llm_server):
    """Gives the rollbacks since it was last asked. One that nobody asks about fails the test."""

    def take():
        noted = llm_server.rollbacks.read_text()
        llm_server.rollbacks.write_text("")
        return noted

    llm_server.rollbacks.write_text("")
    yield take
    assert take() == ""


@pytest.fixture
async def llm_transport(llm_server, rollbacks, anyio_backend):
    async with HttpTransport(llm_server.url) as opened:
        yield opened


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
