import gzip
import io
import itertools
import json
import re
import stat

import attrs
import pytest

import memorylayer_client as ml
from memorylayer_client.admin import export_workspace, import_workspace
from memorylayer_client.keyvalue import RemoteMemory
from tests.admin.helpers import HERE, known_as, memories_of, threads_of
from tests.support import Killed, Meter, Via, get, is_write, numbered, texts

pytestmark = pytest.mark.anyio

SAMPLE = HERE / "sample.jsonl"
LINES = SAMPLE.read_text().splitlines(keepends=True)


async def assert_holds_the_sample(make, raw, workspace):
    empty, ticket = await threads_of(make(ml.Store, workspace=workspace))
    for thread in (empty, ticket):
        # The PostgreSQL edition's note on a title shows after a rename that was cut short.
        thread[2].pop("title_source", None)
    assert empty == ("empty", "Nothing yet", {}, False, [], [])
    assert ticket[:4] == ("ticket-42", "Café order", {"priority": 2}, True)
    held = [attrs.evolve(message, revision=None).to_dict() for message in ticket[4]]
    assert held == [json.loads(text)["message"] for text in LINES[2:4]]
    assert [(child[1], texts(child[4])) for child in ticket[5]] == [("Research", ["Look it up"])]
    memories = await memories_of(make(ml.Recaller, workspace=workspace))
    assert memories == [
        ("Likes tea. Dislikes coffee.", "semantic", ("drinks",), "alice", True, "chat")
    ]
    assert await make(RemoteMemory, workspace=workspace).search("") == {"plan": ["look", 2.5]}
    [note] = await make(ml.PromptNoteProvider, workspace=workspace).load()
    [skill] = get(raw, "/v1/skills", workspace_id=workspace)["skills"]
    file = raw.get(
        f"/v1/skills/{skill['id']}/files/assets/rate.txt", params={"workspace_id": workspace}
    )
    assert (note.content, skill["enabled"], file.text) == ("Be brief", False, "19%")


async def test_an_import_that_is_killed_after_any_write_is_finished_by_the_next(
    transport, make, raw, workspace
):
    async def send(request):
        response = await transport.send(request)
        if is_write(request) and not request.path.endswith("/recall") and next(writes) == last:
            raise Killed
        return response

    for last in itertools.count():
        target, writes = f"{workspace}-{last}", itertools.count()
        try:
            await import_workspace(make(ml.Store, Via(send), workspace=target), SAMPLE)
            break
        except Killed:
            await import_workspace(make(ml.Store, workspace=target), SAMPLE)
        await assert_holds_the_sample(make, raw, target)
    assert last >= 20


async def test_an_import_whose_replies_are_lost_doubles_nothing(make, forgetful, raw, workspace):
    await import_workspace(make(ml.Store, forgetful), SAMPLE)
    await assert_holds_the_sample(make, raw, workspace)


@pytest.mark.parametrize("kind", [io.StringIO, io.BytesIO])
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_open_file_of_text_or_bytes_serves_and_stays_open(
    store, copy, kind, anyio_backend
):
    await store.save_history("t", messages := numbered(2, text="é"))
    seen = []
    await export_workspace(store, file := kind(), progress=seen.append)
    file.seek(0)
    await import_workspace(copy, file, progress=seen.append)
    assert (await copy.load_history("t"), file.closed) == (messages, False)
    assert seen == ["thread", "message", "message"] * 2


async def test_a_failed_export_leaves_the_last_one_and_only_its_owner_can_read_one(
    store, new_store, transport, path
):
    async def send(request):
        if "skills" in request.path:
            raise ml.TransportError("down", permanent=True)
        return await transport.send(request)

    await store.save_history("t", numbered(1))
    await export_workspace(store, str(path))
    before = path.read_text()
    with pytest.raises(ml.TransportError):
        await export_workspace(new_store(via=Via(send)), path)
    assert (path.read_text(), list(path.parent.iterdir())) == (before, [path])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.both_editions
@pytest.mark.parametrize("user", [None, "alice"])
async def test_an_export_of_a_misspelt_workspace_says_so_and_creates_nothing(
    door, path, workspace, user
):
    meter = Meter(known_as(user, door))
    with pytest.raises(ml.NotFoundError, match=f"'{workspace}x' does not exist"):
        await export_workspace(ml.Store(meter, workspace=f"{workspace}x"), path)
    assert not path.exists()
    assert not any(map(is_write, meter.requests))


async def test_wrong_arguments_are_named(store, path):
    await store.save_history("t", numbered(1))
    for call, fault in [
        (export_workspace(path, store), "store must be a Store"),
        (export_workspace(store, None), "file must be a path"),
        (export_workspace(store, path, shared=False), "this caller is no user"),
        (import_workspace(store, b"{}"), "file must be a path"),
        (import_workspace(store, SAMPLE, grants={"alice": "grant"}), "grants must map"),
    ]:
        with pytest.raises(ValueError, match=fault):
            await call


def edited(number, old, new):
    assert old in LINES[number - 1]
    return "".join([*LINES[: number - 1], LINES[number - 1].replace(old, new), *LINES[number:]])


FAULTS = {
    "the file is empty": "",
    "line 11: the file was cut short": "".join(LINES[:-1]),
    "line 11: it is not JSON": "".join(LINES)[:-130],
    "line 1: it is not JSON (Expecting value: column 2); each line must be one JSON object": (
        "[\n" + ",".join(LINES) + "]"
    ),
    "line 8: its importance must be a number, not str": edited(8, "0.8", '"n/a"'),
    "line 1: this is not the header": "".join(LINES[1:]),
    "line 1: this release reads versions 1 and 2, not 3": edited(1, '"version":2', '"version":3'),
    "line 1: it is not UTF-8": gzip.compress("".join(LINES).encode(), mtime=0),
    "line 13: there is more after the end": "".join(LINES * 2),
    "line 4: a second export begins": "".join(LINES[:3] + LINES),
    "line 11: the end says": "".join(LINES[:2] + LINES[3:]),
    "line 4: the thread has message 'm1' twice": edited(4, '"m2"', '"m1"'),
    "line 7: thread 'ticket-42' is in the file twice": edited(7, '"empty"', '"ticket-42"'),
    "line 5: its owner has no thread": edited(5, '"user_id":null', '"user_id":"bob"'),
    "line 3: the message is not under its thread": edited(3, '"user_id":null', '"user_id":"bob"'),
    "line 2: a thread needs the field 'user_id'": edited(2, '"user_id":null,', ""),
    "line 2: its archived must be bool, not str": edited(2, "true", '"false"'),
    "line 2: metadata.priority is nan": edited(2, ":2}", ":NaN}"),
    "line 2: its place must be one of": edited(2, '"workspace"', '"home"'),
    "line 2: a user's own thread needs a user_id": edited(2, '"workspace"', '"own"'),
    "line 2: its expires_at must be in ISO 8601 with a time zone": edited(
        2, '"expires_at":null', '"expires_at":"2030-01-02 10:00"'
    ),
    "line 7: thread id 'a/b'": edited(7, '"empty"', '"a/b"'),
    "line 7: its user_id must not be blank": edited(7, '"user_id":null', '"user_id":""'),
    "line 4: a required field is missing @ ChatMessage.content": edited(
        4, '"name":"find_order",', ""
    ),
    "line 4: message 'm2': meta['scitrera']": edited(4, '"model"', '"scitrera"'),
    "line 8: importance must be from 0 to 1": edited(8, "0.8", "8"),
    "line 8: its kind must be one of": edited(8, '"memory"', '"note"'),
    "line 9: name must not be empty": edited(9, '"default"', '""'),
    "line 10: the content of a skill needs the field 'body'": edited(10, '"body"', '"text"'),
    "line 10: its enabled must be bool": edited(10, "false", '"false"'),
    "line 10: file 'assets/rate.txt' is not in base64": edited(10, "MTkl", "19%"),
    "line 10: each part of a file's path '..'": edited(10, "assets/", "../"),
    "line 11: a prompt_note has no owner": edited(11, '"user_id":null', '"user_id":"bob"'),
    "line 12: prompt note 'tone' is in the file twice": "".join(LINES[:11] + LINES[10:]),
    "line 12: its counts must be": edited(12, '"thread":3', '"thread":"3"'),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_file_is_refused_by_its_line_before_any_request(transport, path, fault):
    content, meter = FAULTS[fault], Meter(transport)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=re.escape(fault)):
        await import_workspace(ml.Store(meter, workspace="w"), path)
    assert meter.requests == []


async def test_a_file_as_an_editor_on_windows_saves_it_imports(store, make, raw, workspace, path):
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(json.loads(x), ensure_ascii=False) for x in LINES)
    path.write_bytes(text.encode())
    await import_workspace(store, path)
    await assert_holds_the_sample(make, raw, workspace)


async def test_an_archived_memory_comes_back_active_and_that_is_said(store, make, path):
    path.write_text(edited(8, '"archived":false', '"archived":true'))
    report = await import_workspace(store, path)
    assert report.notes == ("archived memories that are active again: 1",)
    assert [hit.archived async for hit in make(ml.Recaller).memories(user_id="alice")] == [False]
