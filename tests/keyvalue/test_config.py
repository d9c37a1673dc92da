import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from memorylayer_client import TransportError
from memorylayer_client.keyvalue import installed_drivers, open_memories
from memorylayer_client.keyvalue._drivers import _BUILT_IN

pytestmark = pytest.mark.anyio

TOML = """\
[notes]
type = "file"
description = "Café notes"
config.folder = 'data/notes'
"""


@pytest.mark.parametrize(
    "saved",
    [TOML.encode(), TOML.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig")],
    ids=["unix", "windows"],
)
async def test_a_folder_is_relative_to_the_file_however_it_was_saved(tmp_path, saved):
    (tmp_path / "memories.toml").write_bytes(saved)
    info = await open_memories(tmp_path / "memories.toml")["notes"].describe()
    assert (info.name, info.description) == ("notes", "Café notes")
    assert info.location == str(tmp_path / "data" / "notes" / "memories.sqlite3")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TOML.encode("utf-16"), "save it as UTF-8"),
        (TOML.replace("'data/notes'", '"data\\notes"').encode(), "single quotes"),
        (TOML.replace('"file"', "file").encode(), "line 2"),
        (b"", "defines no memories"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, saved, cause):
    (tmp_path / "memories.toml").write_bytes(saved)
    with pytest.raises(ValueError, match=rf"memories\.toml.*{cause}"):
        open_memories(tmp_path / "memories.toml")


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("file", "must be a table"),
        ({"config": {}}, "missing key 'type'"),
        ({"type": "redis"}, "unknown type 'redis'.*'file', 'memorylayer'"),
        ({"type": "file", "folder": "x"}, "unknown key 'folder'"),
        ({"type": "file"}, "missing key 'config.folder'"),
        ({"type": "file", "config": {"folder": "x", "mode": 1}}, "unknown key 'config.mode'"),
        ({"type": "file", "config": {"folder": 5}}, "'config.folder' must be a path"),
        ({"type": "memorylayer", "config": {"workspace": 5}}, "workspace"),
        (
            {"type": "memorylayer", "config": {"workspace": "w", "api_key_env": "NO_"}},
            "api_key_env",
        ),
    ],
)
def test_a_mistake_names_the_memory_and_the_key(definition, cause):
    with pytest.raises(ValueError, match=f"memory 'notes': .*{cause}"):
        open_memories({"notes": definition})


async def folder_of(folder):
    memories = open_memories({"notes": {"type": "file", "config": {"folder": folder}}})
    return Path((await memories["notes"].describe()).location).parent


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("$HOME/state", "home/state"),
        ("${HOME}-2/state", "home-2/state"),
        ("%HOME%\\state", "home/state"),
        ("~/state", "home/state"),
        ("$$HOME/5$/100%", "$HOME/5$/100%"),
        (Path("$HOME"), "$HOME"),
    ],
)
async def test_variables_in_a_folder_are_expanded(tmp_path, monkeypatch, written, meant):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert await folder_of(written) == tmp_path / meant


@pytest.mark.parametrize("name", ["NOT_SET", "EMPTY"])
async def test_a_variable_without_a_value_is_an_error(monkeypatch, name):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(ValueError, match=f"'notes': 'config.folder' uses the variable {name}"):
        await folder_of(f"${name}/state")


@pytest.mark.parametrize("scope", ["shared", "session"])
async def test_a_scope_that_a_driver_lacks_is_refused(tmp_path, monkeypatch, scope):
    monkeypatch.setitem(_BUILT_IN, "file", attrs.evolve(_BUILT_IN["file"], scopes=(scope,)))
    memory = open_memories({"a": {"type": "file", "config": {"folder": tmp_path}}})["a"]
    uses = {"shared": lambda: memory.for_session(None), "session": lambda: memory.for_session("s")}
    assert await uses.pop(scope)().update("k", lambda n: n + 1, 0) == 1
    [(lacking, use)] = uses.items()
    with pytest.raises(ValueError, match=f"memory 'a' .*no {lacking} scope"):
        await use().set("k", 2)


@pytest.mark.parametrize("scopes", [(), "shared", ("user",)])
def test_a_driver_must_declare_real_scopes(scopes):
    with pytest.raises(ValueError, match="scopes"):
        attrs.evolve(_BUILT_IN["file"], scopes=scopes)


async def test_only_the_transports_that_it_made_are_closed(server, transport, workspace):
    config = {
        "borrowed": {"type": "memorylayer", "config": {"workspace": workspace}},
        "own": {"type": "memorylayer", "config": {"workspace": workspace, "url": server.url}},
    }
    async with open_memories(config, transport=transport) as memories:
        for name, memory in memories.items():
            await memory.set("k", name)
    assert await memories["borrowed"].get("k") == "borrowed"
    with pytest.raises(TransportError, match="closed"):
        await memories["own"].get("k")


PLUGIN = """
from __future__ import annotations
from pathlib import Path
import attrs
from memorylayer_client.keyvalue import Driver, FileMemory

@attrs.frozen
class Config:
    root: Path
    shard: int = 0

def open_sharded(config, context):
    return FileMemory(config.root / str(config.shard), name=context.name)

driver = Driver(config=Config, open=open_sharded, scopes=("shared",))
"""


async def test_another_package_adds_a_type_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "sharded.py").write_text(PLUGIN)
    (info := tmp_path / "sharded-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sharded\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[memorylayer_client.keyvalue]\nsharded = sharded:driver\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert list(installed_drivers()) == ["file", "memorylayer", "sharded"]
    assert installed_drivers()["sharded"].scopes == ("shared",)
    (tmp_path / "m.toml").write_text('[a]\ntype = "sharded"\nconfig = {root = "data", shard = 3}')
    await open_memories(tmp_path / "m.toml")["a"].set("k", 1)
    assert (tmp_path / "data" / "3" / "memories.sqlite3").exists()


def test_those_who_do_not_import_it_do_not_load_it():
    code = "import sys; from memorylayer_client import *; print(*sys.modules)"
    assert "keyvalue" not in subprocess.check_output([sys.executable, "-c", code], text=True)
