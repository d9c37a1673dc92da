"""What 0.1 remembered, edited and recorded is still found, and its operations still replay."""

import functools
import json
from pathlib import Path

import pytest

import memorylayer_client as ml
from tests.compat import resources_program as program
from tests.support import Via, get, ids

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def written_by_0_1(raw):
    """Sends 0.1's own requests again, with the ids and ETags that this server gives."""
    renamed = {}

    def rename(text):
        return functools.reduce(lambda text, pair: text.replace(*pair), renamed.items(), text)

    for line in Path(__file__).with_name("resources-0.1.jsonl").read_text().splitlines():
        method, path, headers, body, then = json.loads(line)
        headers = {name: rename(value) for name, value in headers.items()}
        reply = raw.request(method, rename(path), headers=headers, content=rename(body))
        if then["id"]:
            now = next(value for value in reply.json().values() if type(value) is dict)
            renamed |= {then[name].strip('"'): now[name].strip('"') for name in then}


async def test_remembering_again_finds_each_text(make, raw):
    before = get(raw, "/v1/memories")["memories"]
    stored = [memory["id"] for memory in before if memory["tags"] == ["a"]]
    assert ids(await program.remember(make)) == stored[::-1]
    assert len(get(raw, "/v1/memories")["memories"]) == len(before)
    assert (await make(ml.Recaller).recall("changed mind"))[0].content == "Changed their mind"


async def test_every_edit_and_record_replays_and_a_deleted_key_stays_taken(make, transport):
    async def send(request):
        response = await transport.send(request)
        # The server says this only after a rollback.
        assert b"or scoped" not in response.body
        return response

    assert [result.replayed for result in await program.refine(make)] == [True] * 28
    for kind in ("memory", "skill"):
        editor = make(ml.RefinementResourceEditor, Via(send))
        with pytest.raises(ml.ConflictError):
            await editor.apply("another", program.creation(kind, "spare"))
