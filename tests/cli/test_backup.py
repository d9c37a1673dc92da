import gzip
import itertools
import json
import re
import subprocess
from pathlib import Path

import attrs
import pytest

from memorylayer_client import ChatMessage, Recaller, TextPart, UnknownPart
from memorylayer_client._cli.access import Access, CommandError
from memorylayer_client._cli.exporting import _originals
from memorylayer_client._cli.importing import import_file
from memorylayer_client._cli.restoring import ORIGIN
from memorylayer_client._cli.terminal import Terminal
from tests.support import (
    Killed,
    Meter,
    Via,
    append_raw,
    foreign_row,
    ids,
    is_write,
    numbered,
    stored_ids,
    stored_rows,
    texts,
)

pytestmark = pytest.mark.anyio

SAMPLE = Path(__file__).with_name("sample.jsonl")
LINES = SAMPLE.read_text().splitlines(keepends=True)


async def threads_of(store, parent=None):
    """All that an import carries of the threads, in the order of their list."""
    return [
        (
            thread.id if parent is None else None,
            thread.title,
            {name: value for name, value in thread.metadata.items() if name != ORIGIN},
            thread.archived,
            await store.load_history(thread.id, window=None),
            await threads_of(store, thread.id),
        )
        async for thread in store.list_threads(parent_id=parent, include_archived=True)
    ]


async def memories_of(recaller):
    return [
        (hit.content, hit.type, hit.tags, hit.user_id, hit.pinned, hit.metadata.get("source"))
        async for hit in recaller.memories()
    ]


async def assert_holds_the_sample(store, recaller):
    empty, ticket = await threads_of(store)
    for thread in (empty, ticket):
        # The PostgreSQL edition's note on a title shows after a rename that was cut short.
        thread[2].pop("title_source", None)
    assert empty == ("empty", "Nothing yet", {}, False, [], [])
    assert ticket[:4] == ("ticket-42", "Café order", {"priority": 2}, True)
    held = [attrs.evolve(message, revision=None).to_dict() for message in ticket[4]]
    assert held == [json.loads(text)["message"] for text in LINES[2:4]]
    assert [(child[1], texts(child[4])) for child in ticket[5]] == [("Research", ["Look it up"])]
    assert await memories_of(recaller) == [
        ("Likes tea. Dislikes coffee.", "semantic", ("drinks",), "alice", True, "chat")
    ]


@pytest.mark.both_editions
async def test_a_workspace_comes_back_whole_in_another_and_is_not_doubled_in_its_own(
    cli, backup, store, make, workspace
):
    odd = ChatMessage.user(TextPart("é\x1b\u2028\0"), UnknownPart("x", extra={"a": 1}), id="odd")
    await store.save_history("long", [*numbered(510), odd])
    await store.update_message("long", ChatMessage.user("edited", id="m3"))
    await store.replace_messages("long", ["m510"], [ChatMessage.assistant("again")])
    parent = await store.create_thread("Parent", metadata={"a": [1, None]})
    child = await store.create_thread("Twin", parent_id=parent.id)
    await store.create_thread("Twin", parent_id=parent.id)
    grandchild = await store.create_thread(parent_id=child.id, metadata={"deep": True})
    await store.save_history(grandchild.id, numbered(2))
    await store.archive_thread(grandchild.id)
    recaller = make(Recaller)
    await recaller.remember("Likes tea", user_id="alice", tags=["a"], metadata={"source": "one"})
    await recaller.remember("Likes tea", user_id="alice", tags=["a"], metadata={"source": "two"})
    await recaller.remember("Likes tea", user_id="bob", type="episodic", pinned=True)
    await recaller.recall("tea")
    before = await threads_of(store), await memories_of(recaller)

    path, copy = await backup(), f"{workspace}-copy"
    first = await cli("import", path, "-w", copy)
    assert "Added threads: 5, messages: 513, memories: 3" in first.err
    for target in (copy, workspace):
        again = await cli("import", path, "-w", target)
        assert "Added threads: 0, messages: 0, memories: 0" in again.err
        assert await threads_of(store.using(workspace=target)) == before[0]
        assert await memories_of(recaller.using(workspace=target)) == before[1]
    back = await cli("import", await backup("-w", copy))
    assert "Added threads: 0, messages: 0, memories: 0" in back.err


@pytest.mark.both_editions
async def test_an_import_that_is_killed_after_any_write_is_finished_by_the_next(
    transport, store, make, workspace
):
    async def send(request):
        response = await transport.send(request)
        if is_write(request) and not request.path.endswith("/recall") and next(writes) == last:
            raise Killed
        return response

    for last in itertools.count():
        target, writes = f"{workspace}-{last}", itertools.count()
        try:
            await import_file(Access(Via(send), target), Terminal(), path=SAMPLE)
            break
        except Killed:
            await import_file(Access(transport, target), Terminal(), path=SAMPLE)
        await assert_holds_the_sample(
            store.using(workspace=target), make(Recaller, workspace=target)
        )
    assert last >= 10


async def test_a_repeated_import_writes_to_no_thread(cli, transport, workspace):
    await cli("import", SAMPLE)
    meter = Meter(transport)
    await import_file(Access(meter, workspace), Terminal(), path=SAMPLE)
    assert not [one for one in meter.requests if is_write(one) and "/threads" in one.path]


async def test_a_long_thread_that_was_half_imported_is_finished_in_order(
    cli, backup, store, workspace, monkeypatch
):
    monkeypatch.setattr("memorylayer_client._cli.restoring._BATCH_MESSAGES", 5)
    await store.save_history("t", messages := numbered(22))
    copy = store.using(workspace=f"{workspace}-copy")
    await copy.save_history("t", messages[:7])
    result = await cli("import", await backup(), "-w", f"{workspace}-copy")
    assert "messages: 15," in result.err
    assert await copy.load_history("t", window=None) == messages


async def test_other_clients_rows_are_carried_as_they_are(cli, backup, store, raw, workspace):
    call = {"type": "tool_call", "data": {"id": "c", "name": "f", "status": "queued"}}
    rows = [{"role": "developer", "content": "Be brief"}, {"role": "assistant", "content": [call]}]
    append_raw(raw, "t", *rows, foreign_row("twice"), foreign_row("twice"))
    path, held = await backup(), stored_ids(raw, "t")
    await cli("import", path, "-w", f"{workspace}-copy")
    await cli("import", path)
    copied = await store.using(workspace=f"{workspace}-copy").load_history("t")
    assert [message.role for message in copied] == ["developer", "assistant", "user"]
    assert copied == await store.load_history("t")
    assert stored_ids(raw, "t") == held


@pytest.mark.both_editions
async def test_what_cannot_be_read_is_reported_by_the_export_and_again_by_the_import(
    cli, backup, store, raw, workspace
):
    bad = {"role": "user", "content": [{"type": "tool_call", "data": {"id": 7}}]}
    append_raw(raw, "t", foreign_row("a"), bad, bad, foreign_row("b"))
    append_raw(raw, "user", foreign_row("c"))
    exported = await cli("export", status=3)
    assert "skipped 2 unreadable rows" in exported.err
    imported = await cli("import", await backup(status=3), "-w", f"{workspace}-copy", status=3)
    for err in (exported.err, imported.err):
        assert "thread 't': the row at position 1 is unreadable" in err
        assert "thread 'user' is left out" in err
    assert ids(await store.using(workspace=f"{workspace}-copy").load_history("t")) == ["a", "b"]


async def test_an_import_keeps_what_was_written_since_and_names_each_difference(cli, backup, store):
    await store.save_history("t", numbered(5))
    path = await backup()
    await store.remove_messages("t", ["m2"])
    await store.update_message("t", ChatMessage.user("edited", id="m3"))
    await store.replace_messages("t", ["m5"], numbered(1, "new"))
    await store.update_thread("t", metadata={"later": 1})
    err = (await cli("import", path, status=3)).err
    assert "['m3'] keep their content" in err
    assert "['m2', 'm5'] have been removed or replaced" in err
    held = await store.load_history("t")
    assert (ids(held), held[1].text) == (["m1", "m3", "m4", "new1"], "edited")
    assert (await store.get_thread("t")).metadata == {"later": 1}


async def test_a_message_that_comes_back_out_of_place_is_named_at_a_batchs_end_too(
    cli, backup, store, raw, monkeypatch
):
    monkeypatch.setattr("memorylayer_client._cli.restoring._BATCH_MESSAGES", 2)
    await store.save_history("t", numbered(5))
    path = await backup()
    await store.append_messages("t", numbered(1, "later"))
    # Another client's delete leaves no mark, so the message is merely missing.
    raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[2]['id']}").raise_for_status()
    assert "['m3'] were missing" in (await cli("import", path, status=3)).err


@pytest.mark.both_editions
@pytest.mark.parametrize("erase", ["delete_thread", "delete_history"])
async def test_a_backup_restores_threads_that_were_deleted_or_cleared_each_time(
    cli, store, make, erase
):
    await cli("import", SAMPLE)
    for _ in range(2):
        for thread_id in ("ticket-42", "empty"):
            await getattr(store, erase)(thread_id)
        await cli("import", SAMPLE)
        assert "Added threads: 0, messages: 0" in (await cli("import", SAMPLE)).err
        await store.touch_thread("empty")  # The file has it first in the list.
        await assert_holds_the_sample(store, make(Recaller))


@pytest.mark.parametrize("instead", [0, 1])
@pytest.mark.parametrize("removed", [range(7), range(1, 7), range(2, 6), range(4)])
async def test_removed_messages_stay_out_and_are_named_once_however_few_are_left(
    cli, backup, store, workspace, monkeypatch, removed, instead
):
    monkeypatch.setattr("memorylayer_client._cli.restoring._BATCH_MESSAGES", 2)
    await store.save_history("t", messages := numbered(7))
    path, gone = await backup(), [messages[at].id for at in removed]
    await store.replace_messages("t", gone, numbered(instead, "new"))
    left = await store.load_history("t")
    for _ in range(2):
        err = (await cli("import", path, status=3)).err
        assert re.findall(r"'(m\d)'", err) == gone
        assert "import into another workspace" in err
        assert await store.load_history("t") == left
    await cli("import", path, "-w", f"{workspace}-copy")
    assert await store.using(workspace=f"{workspace}-copy").load_history("t") == messages


async def test_a_missing_message_is_added_behind_ones_that_were_all_removed(
    cli, backup, store, workspace
):
    await store.save_history("t", numbered(3))
    copy = store.using(workspace=f"{workspace}-copy")
    await copy.save_history("t", numbered(2))
    await copy.remove_messages("t", ["m1", "m2"])
    await cli("import", await backup(), "-w", f"{workspace}-copy", status=3)
    assert ids(await copy.load_history("t")) == ["m3"]


async def test_an_import_stops_and_says_so_if_its_thread_is_cleared_meanwhile(
    cli, backup, store, transport, workspace, monkeypatch
):
    async def send(request):
        if is_write(request) and b"text 4" in (request.body or b"") and clears:
            await clears.pop()("t")
        return await transport.send(request)

    monkeypatch.setattr("memorylayer_client._cli.restoring._BATCH_MESSAGES", 2)
    await store.save_history("t", numbered(5))
    path, clears = await backup(), [store.delete_history]
    await store.delete_thread("t")
    with pytest.raises(CommandError, match="'t' was cleared or deleted during the import"):
        await import_file(Access(Via(send), workspace), Terminal(), path=path)
    assert await store.load_history("t") == []
    await cli("import", path)
    assert ids(await store.load_history("t")) == ids(numbered(5))


async def test_an_export_has_no_revisions_and_an_import_ignores_them(cli, store, tmp_path):
    await store.save_history("t", numbered(1))
    [loaded], exported = await store.load_history("t"), await cli("export")
    assert "revision" not in exported.out
    assert loaded.revision not in exported.out
    exported.records[2]["message"] = loaded.to_dict()
    (path := tmp_path / "backup").write_text("\n".join(map(json.dumps, exported.records)))
    await store.delete_thread("t")
    await cli("import", path)
    assert await store.load_history("t") == [loaded]


async def test_a_later_export_over_an_earlier_copy_names_the_answers_that_it_replaced(
    cli, backup, store, workspace, monkeypatch
):
    monkeypatch.setattr("memorylayer_client._cli.restoring._NAMED_EXTRAS", 2)
    copy = f"{workspace}-copy"
    await store.save_history("t", numbered(4))
    await cli("import", await backup(), "-w", copy)
    await store.replace_messages("t", ["m2", "m3", "m4"], numbered(1, "new"))
    err = (await cli("import", await backup(), "-w", copy, status=3)).err
    assert "['m2', 'm3'] and 1 more are not in the file" in err
    held = await store.using(workspace=copy).load_history("t")
    assert ids(held) == ["m1", "m2", "m3", "m4", "new1"]


async def test_the_old_text_of_an_edited_memory_does_not_come_back_beside_it(cli, backup, make):
    recaller = make(Recaller)
    fact = await recaller.remember("Refunds take five days")
    path = await backup()
    await recaller.update(fact.id, "Refunds take three days")
    assert f"{fact.id!r} has been edited" in (await cli("import", path, status=3)).err
    assert [hit.content async for hit in recaller.memories()] == ["Refunds take three days"]


async def test_an_export_of_a_misspelt_workspace_does_not_pass_for_a_backup(cli, workspace):
    result = await cli("export", status=3)
    assert f"found nothing in workspace {workspace!r}" in result.err
    assert [record["kind"] for record in result.records] == ["header", "end"]


def edited(number, old, new):
    assert old in LINES[number - 1]
    return "".join([*LINES[: number - 1], LINES[number - 1].replace(old, new), *LINES[number:]])


FAULTS = {
    "the file is empty": "",
    "line 8: the file was cut short": "".join(LINES[:-1]),
    "line 8: it is not JSON": "".join(LINES)[:-90],
    "line 1: this is not the header": "".join(LINES[1:]),
    "line 1: this release reads version 1, not 2": edited(1, '"version":1', '"version":2'),
    "line 1: it is not UTF-8": gzip.compress("".join(LINES).encode(), mtime=0),
    "line 10: there is more after the end": "".join(LINES * 2),
    "line 4: a second export begins": "".join(LINES[:3] + LINES),
    "line 8: the end says": "".join(LINES[:2] + LINES[3:]),
    "line 4: the thread has message 'm1' twice": edited(4, '"m2"', '"m1"'),
    "line 7: thread 'ticket-42' is in the file twice": edited(7, '"empty"', '"ticket-42"'),
    "line 5: its owner has no thread": edited(5, '"user_id":null', '"user_id":"bob"'),
    "line 3: the message is not under its thread": edited(3, '"user_id":null', '"user_id":"bob"'),
    "line 2: a thread needs the field 'user_id'": edited(2, '"user_id":null,', ""),
    "line 2: its archived must be bool, not str": edited(2, "true", '"false"'),
    "line 2: body.metadata.priority is nan": edited(2, ":2}", ":NaN}"),
    "line 7: thread id 'a/b'": edited(7, '"empty"', '"a/b"'),
    "line 7: its user_id must not be blank": edited(7, '"user_id":null', '"user_id":""'),
    "line 4: a required field is missing @ ChatMessage.content": edited(
        4, '"name":"find_order",', ""
    ),
    "line 4: message 'm2': meta['scitrera']": edited(4, '"model"', '"scitrera"'),
    "line 8: importance must be from 0 to 1": edited(8, "0.8", "8"),
    "line 8: its kind must be one of": edited(8, '"memory"', '"note"'),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_file_is_refused_by_its_line_before_any_write(cli, store, tmp_path, fault):
    path, content = tmp_path / "faulty", FAULTS[fault]
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert fault in (await cli("import", path, status=1)).err
    assert await threads_of(store) == []


async def test_a_file_as_an_editor_on_windows_saves_it_may_come_through_a_pipe(spawn, store, make):
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(json.loads(x), ensure_ascii=False) for x in LINES)
    process = spawn("import", "-", stdin=subprocess.PIPE)
    _, err = process.communicate(text.encode())
    assert process.returncode == 0, err
    await assert_holds_the_sample(store, make(Recaller))


async def test_an_archived_memory_comes_back_active_and_that_is_said(cli, make, tmp_path):
    (path := tmp_path / "backup").write_text(edited(8, '"archived":false', '"archived":true'))
    assert "archived memories that are active again: 1" in (await cli("import", path)).err
    assert [hit.archived async for hit in make(Recaller).memories()] == [False]


async def test_only_a_piece_that_repeats_its_source_is_left_out_of_an_export(make):
    source = await make(Recaller).remember("Likes tea.\nLives in Oslo.")
    pieces = [("cut", "tea. Lives", source.id), ("fact", "Norwegian", source.id), ("x", "tea", "?")]
    hits = [attrs.evolve(source, id=a, content=b, source_id=c) for a, b, c in pieces]
    assert ids(_originals({hit.id: hit for hit in [source, *hits]})) == [source.id, "fact", "x"]
