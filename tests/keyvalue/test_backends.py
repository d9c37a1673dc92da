import contextlib
import hashlib
import sqlite3
import subprocess
import sys
import time

import anyio
import pytest

from memorylayer_client import DecodeError, PromptNoteProvider, Recaller
from memorylayer_client.keyvalue import FileMemory, RemoteMemory
from memorylayer_client.testing import FaultyTransport
from tests.support import get

pytestmark = pytest.mark.anyio


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "memories.sqlite3")) as connection:
        return connection.execute(statement).fetchall()


async def test_the_folder_is_private_and_made_by_the_first_write(tmp_path):
    memory = FileMemory(tmp_path / "a b#?" / "state")
    assert (await memory.get("k"), list(tmp_path.iterdir())) == (None, [])
    await memory.set("k", 1)
    folder = tmp_path / "a b#?" / "state"
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_every_spelling_of_a_folder_shares_one_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("real")
    memories = [FileMemory(path) for path in ("real", "./real/", "link", tmp_path / "x/../real")]
    assert len({id(memory._database) for memory in memories}) == 1


async def test_the_file_format_is_fixed(tmp_path):
    await FileMemory(tmp_path, name="state", session_id="s").set("é", {"a": 1})
    assert sql(tmp_path, "PRAGMA user_version") == [(1,)]
    rows = sql(tmp_path, "SELECT scope, key, value FROM entries")
    assert rows == [('["state", "s"]', '"\\u00e9"', '{"a":1}')]
    sql(tmp_path, "PRAGMA user_version = 2")
    with pytest.raises(DecodeError, match="format 2"):
        await FileMemory(tmp_path).get("k")


@pytest.mark.parametrize("keep", [0, 50, 5000, "garbage"])
async def test_a_damaged_file_is_named_and_left_as_it_is(tmp_path, keep):
    memory, path = FileMemory(tmp_path), tmp_path / "memories.sqlite3"
    await memory.set("k", "x" * 20_000)
    damaged = b"not a database" * 99 if keep == "garbage" else path.read_bytes()[:keep]
    path.write_bytes(damaged)
    for call in (lambda: memory.get("k"), memory.list, lambda: memory.set("k", 1), memory.clear):
        with pytest.raises(DecodeError, match=r"memories\.sqlite3 is damaged"):
            await call()
    assert path.read_bytes() == damaged


WRITER = """
import itertools, sys, anyio
from memorylayer_client.keyvalue import FileMemory

async def main():
    for n in itertools.count():
        await FileMemory(sys.argv[1]).set("k", [n] * 20_000)
        print(n, flush=True)

anyio.run(main)
"""


async def test_a_killed_writer_leaves_a_whole_value(tmp_path):
    for pause in (0.001, 0.004, 0.009, 0.02):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE
        ) as writer:
            first = writer.stdout.readline()
            time.sleep(pause)
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        value = await FileMemory(tmp_path).get("k")
        assert value in ([acknowledged] * 20_000, [acknowledged + 1] * 20_000)


FORKER = """
import asyncio, os, signal, sys, threading
from memorylayer_client.keyvalue import FileMemory

memory, busy = FileMemory(sys.argv[1]), threading.Event()

async def read_on():
    while True:
        await memory.get("k")
        busy.set()

asyncio.run(memory.set("k", 0))
threading.Thread(target=asyncio.run, args=[read_on()], daemon=True).start()
for _ in range(10):
    busy.clear()
    busy.wait()
    if not os.fork():
        signal.alarm(30)
        asyncio.run(memory.update("k", lambda n: n + 1))
        os._exit(0)
    assert os.wait()[1] == 0
os._exit(0)
"""


async def test_a_child_that_is_forked_beside_a_busy_thread_can_write(tmp_path):
    subprocess.run([sys.executable, "-Wignore", "-c", FORKER, tmp_path], check=True)
    assert await FileMemory(tmp_path).get("k") == 10


async def test_waiting_for_another_writer_does_not_block_the_event_loop(tmp_path):
    memory = FileMemory(tmp_path)
    await memory.set("k", 1)
    with contextlib.closing(sqlite3.connect(tmp_path / "memories.sqlite3")) as other:
        other.execute("BEGIN EXCLUSIVE")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(memory.set, "k", 2)
            await anyio.sleep(0.1)
            other.rollback()
    assert await memory.get("k") == 2


async def test_the_remote_format_is_fixed_and_stays_out_of_the_workspace(
    make, store, raw, workspace
):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    await store.ensure_workspace()
    memory = make(RemoteMemory, name="state", session_id="s")
    await memory.set("city", {"a": "Oslo"})
    view = f"/v1/workspaces/{workspace}.named-memory/views/" + digest('["state","s"]')
    record = f"{view}/observations/" + digest('["\\"city\\""]')
    assert get(raw, view)["view"]["metadata"] == {"format": 1, "name": "state", "session_id": "s"}
    await memory.delete("city")
    assert [
        one["observation"]["metadata"] for one in get(raw, f"{record}/revisions")["revisions"]
    ] == [
        {"format": 1, "key": '"city"', "value": None},
        {"format": 1, "key": '"city"', "value": '{"a":"Oslo"}'},
    ]
    assert await make(Recaller).recall("Oslo") == await make(PromptNoteProvider).load() == []
    assert get(raw, f"/v1/workspaces/{workspace}/views")["views"] == []


async def test_remote_get_and_set_take_the_same_requests_however_many_keys(make, transport):
    recorder = FaultyTransport(transport)
    memory = make(RemoteMemory, recorder)
    for n in range(110):
        await memory.set(f"k{n}", n)
    assert len(await memory.list()) == 110
    recorder.requests.clear()
    await memory.set("k0", await memory.get("k1"))
    assert [request.method for request in recorder.requests] == ["GET", "GET", "PUT"]
    assert all(request.route.endswith("{observer_id}") for request in recorder.requests)
