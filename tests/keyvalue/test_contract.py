"""What both backends promise. The remote one runs with one reply in five lost."""

import json
import subprocess
import sys

import pytest

from memorylayer_client.keyvalue import FileMemory, RemoteMemory, SessionNote
from memorylayer_client.testing import FaultyTransport
from tests.support import gather

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("backend", ["file", "memorylayer"])]


@pytest.fixture
def new_memory(backend, make, transport, tmp_path, workspace):
    def build(name="state", place=workspace):
        if backend == "file":
            return FileMemory(tmp_path / place, name=name, description="Notes")
        return make(RemoteMemory, lossy, name=name, workspace=place, description="Notes")

    lossy = FaultyTransport(transport, lose_reply=0.2)
    return build


@pytest.fixture
def memory(new_memory):
    return new_memory()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_key_is_set_created_updated_and_deleted(memory):
    assert (await memory.get("k"), await memory.get("k", 5), await memory.list()) == (None, 5, [])
    for _ in range(3):
        assert not await memory.delete("k")
        assert [await memory.create("k", value) for value in (None, 2)] == [True, False]
        assert await memory.get("k", "absent") is None
        await memory.set("k", [1])
        assert await memory.update("k", lambda old: [*old, 2]) == await memory.get("k") == [1, 2]
        assert await memory.delete("k")


async def test_values_come_back_exactly(memory, new_memory):
    values = [
        " a\r\n",
        "",
        "\x00\ud83d日本😀",
        2**80,
        1.0,
        1,
        True,
        -0.0,
        {"b": 1, "a": [None, {}]},
    ]
    for value in [*values, "x" * (256 * 1024 - 2)]:
        await memory.set("k", value)
        assert repr(await new_memory().get("k")) == repr(value)


@pytest.mark.parametrize(
    "value", [b"x", (1,), {1: 2}, float("nan"), {1}, "x" * 256 * 1024], ids=type
)
async def test_a_value_that_would_not_come_back_is_refused(memory, value):
    await memory.set("k", 1)
    with pytest.raises(ValueError, match="the value for 'k'"):
        await memory.update("k", lambda _: value)
    assert await memory.get("k") == 1


async def test_keys_are_any_text_and_case_sensitive(memory):
    keys = [
        "",
        " ",
        "..",
        "../x",
        "A",
        "a",
        "a/b",
        "a\x00",
        "50%_",
        "CON",
        "é",
        "e\u0301",
        "\ud83d",
    ]
    for number, key in enumerate(keys):
        await memory.set(key, number)
    assert [await memory.get(key) for key in keys] == list(range(len(keys)))
    assert await memory.list() == sorted(keys)
    assert await memory.list("a", limit=2) == ["a", "a\x00"]
    with pytest.raises(ValueError, match="1024"):
        await memory.get("k" * 1025)


async def test_search_is_a_plain_substring_match(memory):
    entries = {"city": {"name": "Tromsø"}, "quote": 'say "100%"', "n": 1234}
    for key, value in entries.items():
        await memory.set(key, value)
    for text, keys in [("msø", ["city"]), ('"100%', ["quote"]), ("23", ["n"]), ("cit", ["city"])]:
        assert await memory.search(text) == {key: entries[key] for key in keys}
    assert await memory.search("TROM") == await memory.search(".*") == {}


async def test_names_scopes_and_places_are_apart_and_clear_keeps_to_its_own(
    memory, new_memory, workspace
):
    others = [memory.for_session(name) for name in ("s1", "S1", "null")]
    others += [new_memory("State"), new_memory(place=workspace + "x")]
    for number, one in enumerate([*others, memory]):
        assert await one.create("k", number)
    await memory.clear()
    assert await memory.list() == await others[0].for_session(None).list() == []
    assert [await one.search("") for one in others] == [{"k": number} for number in range(5)]


async def test_describe_says_what_and_where(memory, backend, workspace):
    info = await memory.for_session("s").describe()
    assert (info.name, info.description, info.type, info.session_id) == (
        "state",
        "Notes",
        backend,
        "s",
    )
    assert workspace in info.location


async def test_of_racing_creators_one_wins_and_none_sees_an_empty_note(new_memory):
    notes = [SessionNote(new_memory(), "s") for _ in range(8)]
    texts = await gather(*[note.open(f"# Template {n}") for n, note in enumerate(notes)])
    assert len(set(texts)) == 1
    assert texts[0].startswith("# Template")
    await gather(*[note.update(lambda text: text + "!") for note in notes])
    assert await notes[0].open() == await notes[1].read() == texts[0] + "!" * 8


async def test_a_note_starts_from_the_default_and_an_emptied_one_stays_empty(memory):
    note = SessionNote(memory, "s")
    assert await note.read() is None
    assert (await note.open()).startswith("# Session note")
    await note.update(lambda _: "")
    assert await note.open("new") == ""
    assert await SessionNote(memory, "other").read() is None


COUNTER = """
import json, os, sys, anyio
from memorylayer_client.keyvalue import open_memories

async def main():
    async with open_memories({"state": json.loads(sys.argv[1])}) as memories:
        for _ in range(8):
            await memories["state"].update("n", lambda n: n + 1, 0)

# Forking after the import spares each process that, and starts them all together.
for _ in range(8):
    if not os.fork():
        anyio.run(main)
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(8)]))
"""


async def test_eight_processes_adding_to_one_key_lose_nothing(
    memory, backend, server, tmp_path, workspace
):
    config = {"url": server.url, "workspace": workspace}
    if backend == "file":
        config = {"folder": str(tmp_path / workspace)}
    command = [sys.executable, "-c", COUNTER, json.dumps({"type": backend, "config": config})]
    subprocess.run(command, check=True)
    assert await memory.get("n") == 64
