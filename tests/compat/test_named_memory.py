"""named_memory/ holds a file that release 0.1 wrote, and the writes that it sent to a server."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

from memorylayer_client.keyvalue import RemoteMemory, SessionNote, open_memories

pytestmark = pytest.mark.anyio

DATA = Path(__file__).with_name("named_memory")


async def assert_whole_and_writable(memory):
    assert await memory.search("") == {
        "a/b ?é": "日本\n\x00",
        "editor": {"name": "vim", "tabs": [2, 4.5, None, True]},
        "runs": 2,
    }
    assert await SessionNote(memory, "s 1").read() == "# Progress\n"
    assert await memory.update("runs", lambda runs: runs + 1) == 3
    assert await memory.create("gone", 2)


async def test_a_file_opens_even_from_a_folder_named_after_a_variable(tmp_path, caplog):
    (folder := tmp_path / "$HOME" / "state").mkdir(parents=True)
    shutil.copy(DATA / "memories.sqlite3", folder)
    (tmp_path / "m.toml").write_text('[state]\ntype = "file"\nconfig.folder = "$HOME/state"')
    memory = open_memories(tmp_path / "m.toml")["state"]
    assert (await memory.describe()).location == str(folder / "memories.sqlite3")
    assert "unexpanded" in caplog.text
    await assert_whole_and_writable(memory)


async def test_records_on_a_server_open(server, transport):
    etags = {}
    with httpx.Client(base_url=server.url, timeout=60) as raw:
        for line in (DATA / "requests.jsonl").read_text().splitlines():
            method, target, headers, body = json.loads(line).values()
            if "if-match" in headers:
                headers["if-match"] = etags[target]
            reply = raw.request(method, target, headers=headers, json=body).raise_for_status()
            etags[target] = reply.headers.get("etag")
    await assert_whole_and_writable(
        RemoteMemory(transport, workspace="written-by-0.1", name="state")
    )
