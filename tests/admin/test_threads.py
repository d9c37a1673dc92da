from datetime import UTC, datetime, timedelta

import pytest

from memorylayer_client import ChatMessage, MessageRef, SubagentPart, TextPart, UnknownPart
from memorylayer_client.admin import export_workspace, import_workspace
from tests.admin.helpers import left_out_by, records_of, threads_of
from tests.support import (
    Meter,
    Via,
    append_raw,
    foreign_row,
    get,
    ids,
    is_write,
    numbered,
    stored_ids,
    stored_rows,
    texts,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("memorylayer_client.admin._import.messages._BATCH_MESSAGES", 2)


def link(thread, message_id="link"):
    return ChatMessage.assistant(SubagentPart(id="s", name="n", thread_id=thread.id), id=message_id)


async def linked_texts(store, thread_id):
    """What loads from each link of a thread."""
    parts = [part for one in await store.load_history(thread_id) for part in one.content]
    links = [part.thread_id for part in parts if isinstance(part, SubagentPart)]
    return [texts(await store.load_history(name)) for name in links]


@pytest.mark.both_editions
async def test_threads_come_back_whole_in_another_workspace_and_are_not_doubled_in_their_own(
    store, copy, path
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
    before, counts = await threads_of(store), {"thread": 5, "message": 513}

    assert (await export_workspace(store, path)).counts == counts
    assert (await import_workspace(copy, path)).counts == counts
    for target in (copy, store):
        assert (await import_workspace(target, path)).counts == {}
        assert await threads_of(target) == before
    await export_workspace(copy, path)
    assert (await import_workspace(store, path)).counts == {}


@pytest.mark.both_editions
async def test_links_between_threads_lead_to_the_restored_ones(store, copy, path):
    parent = await store.create_thread()
    first, second = [await store.create_thread(parent_id=parent.id) for _ in range(2)]
    deep = await store.create_thread(parent_id=second.id)
    await store.save_history(parent.id, [link(first), link(deep, "deep")])
    await store.save_history(first.id, numbered(1, text="first"))
    await store.save_history("other", [*numbered(1), link(first)])
    ref = MessageRef(parent_thread_id=second.id)
    await store.save_history(deep.id, [ChatMessage(id="d", role="user", content="deep", ref=ref)])
    await store.touch_thread(parent.id)  # So "other" links to a family that is later in the file.
    await export_workspace(store, path)

    for counts in ({"thread": 5, "message": 6}, {}):
        report = await import_workspace(copy, path)
        assert report.counts == counts
        assert await linked_texts(copy, parent.id) == [["first 1"], ["deep"]]
        assert await linked_texts(copy, "other") == [["first 1"]]
        [message] = await copy.load_history(report.new_thread_ids[deep.id])
        assert message.ref.parent_thread_id == report.new_thread_ids[second.id] != second.id


@pytest.mark.both_editions
async def test_a_link_to_a_deleted_sub_thread_is_mended_each_time_and_its_summary_stays(
    store, path
):
    await store.save_history("t", numbered(1))
    child = await store.create_thread(parent_id="t")
    await store.save_history(child.id, numbered(1, text="found"))
    await store.append_messages("t", [link(child), *numbered(1, "later")])
    await store.compact("t", "So far", through="link")
    before = ids(await store.load_history("t"))
    await export_workspace(store, path)
    for _ in range(2):
        [child] = await store.list_threads(parent_id="t").collect()
        await store.delete_thread(child.id)
        await import_workspace(store, path)
        assert await linked_texts(store, "t") == [["found 1"]]
        assert ids(await store.load_history("t")) == before


@pytest.mark.both_editions
async def test_a_thread_keeps_its_expiry_and_one_that_has_expired_stays_gone(
    store, copy, path, raw
):
    soon, late = (datetime.now(UTC) + timedelta(days=days) for days in (1, 2))
    gone, kept = [await store.create_thread(expires_at=time) for time in (soon, late)]
    for thread in (gone, kept):
        await store.save_history(thread.id, numbered(1))
        await store.create_thread("Child", parent_id=thread.id)
    raw.put(f"/v1/threads/{kept.id}", json={"idle_action": "delete"}).raise_for_status()
    await export_workspace(store, path)
    path.write_text(path.read_text().replace(soon.isoformat(), "2020-01-01T00:00:00+00:00"))

    for counts in ({"thread": 2, "message": 1}, {}):
        report = await import_workspace(copy, path)
        [thread] = await copy.list_threads().collect()
        assert (report.counts, thread.expires_at) == (counts, late)
        assert report.new_thread_ids[kept.id] == thread.id
        assert f"thread {gone.id!r} has expired" in " ".join(report.notes)
        assert f"thread {kept.id!r} is now {thread.id!r}" in " ".join(report.notes)
    record = get(raw, f"/v1/threads/{thread.id}", workspace_id=thread.workspace_id)["thread"]
    assert record["idle_action"] == "delete"
    assert (await import_workspace(store, path)).new_thread_ids == {}


async def test_text_that_was_kept_from_the_llm_is_kept_from_it_after_a_restore(
    store, new_store, path, raw
):
    await new_store(extract_memories=False).save_history("private", numbered(1))
    await store.save_history("open", numbered(1))
    await export_workspace(store, path)
    for name in ("private", "open"):
        await store.delete_thread(name)
    await import_workspace(store, path)
    blocks = [stored_rows(raw, name)[0]["content"][0] for name in ("private", "open")]
    assert [block.get("text") for block in blocks] == [None, "text 1"]


async def test_a_repeated_import_writes_to_no_thread(store, new_store, transport, path):
    await store.save_history("t", numbered(2))
    await store.create_thread(parent_id="t")
    await export_workspace(store, path)
    await import_workspace(new_store(via=(meter := Meter(transport))), path)
    assert not [one for one in meter.requests if is_write(one)]


async def test_a_long_thread_that_was_half_imported_is_finished_in_order(
    store, copy, path, small_batches
):
    await store.save_history("t", messages := numbered(12))
    await copy.save_history("t", messages[:5])
    await export_workspace(store, path)
    assert (await import_workspace(copy, path)).counts == {"message": 7}
    assert await copy.load_history("t") == messages


async def test_other_clients_rows_are_carried_as_they_are(store, copy, path, raw):
    call = {"type": "tool_call", "data": {"id": "c", "name": "f", "status": "queued"}}
    rows = [{"role": "developer", "content": "Be brief"}, {"role": "assistant", "content": [call]}]
    append_raw(raw, "t", *rows, foreign_row("twice"), foreign_row("twice"))
    await export_workspace(store, path)
    held, before = stored_ids(raw, "t"), await store.load_history("t")
    for target in (copy, store):
        await import_workspace(target, path)
        assert await target.load_history("t") == before
    assert [message.role for message in before] == ["developer", "assistant", "user"]
    assert stored_ids(raw, "t") == held
    await store.remove_messages("t", [before[0].id])
    await import_workspace(store, path)
    assert await store.load_history("t") == before


@pytest.mark.both_editions
async def test_what_cannot_be_read_is_named_by_the_export_and_again_by_the_import(
    store, copy, path, raw
):
    bad = {"role": "user", "content": [{"type": "tool_call", "data": {"id": 7}}]}
    append_raw(raw, "t", foreign_row("a"), bad, bad, foreign_row("b"))
    append_raw(raw, "user", foreign_row("c"))
    for call in (export_workspace(store, path), import_workspace(copy, path)):
        left_out = await left_out_by(call)
        assert "thread 't': the row at position 1 is unreadable" in left_out
        assert "thread 'user' is left out" in left_out
    assert ids(await copy.load_history("t")) == ["a", "b"]


@pytest.mark.both_editions
@pytest.mark.parametrize("later", [0, 2])
@pytest.mark.parametrize(
    "removed", [range(7), range(4), [2, 3, 5], range(4, 7), "delete_history", "delete_thread"]
)
async def test_what_was_removed_comes_back_in_its_place_each_time(
    store, new_store, path, raw, small_batches, removed, later
):
    await store.save_history("t", messages := numbered(7))
    await export_workspace(store, path)
    for _ in range(2):
        if isinstance(removed, str):
            await getattr(store, removed)("t")
        else:
            await store.remove_messages("t", [messages[at].id for at in removed])
        await store.append_messages("t", since := numbered(later, "later"))
        await import_workspace(store, path)
        assert (await import_workspace(store, path)).counts == {}
        for reader in (store, new_store()):
            assert ids(await reader.load_history("t")) == ids(messages + since)
        # Other clients go by the order of the rows.
        shown = [name for name in stored_ids(raw, "t") if not name.startswith("tombstone")]
        assert shown == ids(messages + since)


@pytest.mark.both_editions
async def test_a_message_goes_back_into_a_long_thread_without_rewriting_all_that_follows(
    store, new_store, transport, path
):
    await store.save_history("t", messages := numbered(450))
    await export_workspace(store, path)
    await store.remove_messages("t", ids(messages[:120] + messages[200:201]))
    await import_workspace(new_store(via=(meter := Meter(transport))), path)
    assert await new_store().messages("t", page_size=50).collect() == messages
    assert await new_store().load_history("t", window=300) == messages[-300:]
    assert sum(request.method == "DELETE" for request in meter.requests) < 10


async def test_a_message_that_another_client_deleted_comes_back_in_its_place(store, path, raw):
    await store.save_history("t", messages := numbered(5))
    await export_workspace(store, path)
    raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[2]['id']}").raise_for_status()
    await import_workspace(store, path)
    assert await store.load_history("t") == messages


@pytest.mark.both_editions
async def test_restoring_one_thread_undoes_no_later_change_to_another(store, path):
    for thread_id in ("lost", "renamed", "closed", "reopened"):
        await store.save_history(thread_id, numbered(2))
        await store.update_thread(thread_id, metadata={"status": "open", "team": "a"})
        await store.rename_thread(thread_id, "Old")
    for thread_id in ("lost", "reopened"):
        await store.archive_thread(thread_id)
    await export_workspace(store, path)
    await store.delete_thread("lost")
    await store.rename_thread("renamed", "New")
    await store.update_thread("closed", metadata={"status": "closed"})
    await store.remove_messages("closed", ["m2"])
    await store.archive_thread("closed")
    await store.restore_thread("reopened")

    left_out = await left_out_by(import_workspace(store, path))

    assert {
        one.id: (one.title, one.metadata["status"], one.metadata["team"], one.archived)
        async for one in store.list_threads(include_archived=True)
    } == {
        "lost": ("Old", "open", "a", True),
        "renamed": ("New", "open", "a", False),
        "closed": ("Old", "closed", "a", True),
        "reopened": ("Old", "open", "a", False),
    }
    assert ids(await store.load_history("closed")) == ["m1", "m2"]
    for named in ("'renamed': its title", "its metadata key 'status'", "'reopened': its archived"):
        assert named in left_out
    assert "'lost'" not in left_out


@pytest.mark.parametrize("change", ["edit", "regenerate"])
async def test_what_was_changed_since_stays_and_is_named_with_the_summary_of_it(
    store, path, change
):
    await store.save_history("t", numbered(4))
    summary = await store.compact("t", "So far", through="m3")
    await export_workspace(store, path)
    await store.remove_messages("t", ["m1"])
    if change == "edit":
        await store.update_message("t", ChatMessage.user("new 1", id="m2"))
    else:
        await store.replace_messages("t", ["m2"], numbered(1, "new", "new"))
    await store.update_thread("t", metadata={"later": 1})
    for _ in range(2):
        left_out = await left_out_by(import_workspace(store, path))
        assert ("'m2'" in left_out, summary.id in left_out, "'m1'" in left_out) == (1, 1, 0)
        assert texts(await store.load_history("t")) == ["text 1", "new 1", "text 3", "text 4"]
    assert (await store.get_thread("t")).metadata == {"later": 1}


async def test_a_clear_during_the_import_is_named_and_the_next_import_mends_it(
    store, new_store, transport, path, small_batches
):
    async def send(request):
        if is_write(request) and b"text 4" in request.body and clears:
            await clears.pop()("t")
        return await transport.send(request)

    await store.save_history("t", messages := numbered(5))
    await export_workspace(store, path)
    await store.delete_thread("t")
    clears = [store.delete_history]
    left_out = await left_out_by(import_workspace(new_store(via=Via(send)), path))
    assert "'m1', 'm2' were not brought back" in left_out
    await import_workspace(store, path)
    assert await store.load_history("t") == messages


async def test_an_export_has_no_revisions_and_an_import_ignores_them(store, path):
    await store.save_history("t", numbered(1))
    [loaded] = await store.load_history("t")
    await export_workspace(store, path)
    assert "revision" not in records_of(path)[2]["message"]
    marked = path.read_text().replace('"role"', f'"revision":"{loaded.revision}","role"')
    path.write_text(marked)
    await store.delete_thread("t")
    await import_workspace(store, path)
    assert await store.load_history("t") == [loaded]


async def test_a_later_export_over_an_earlier_copy_names_the_answers_that_it_replaced(
    store, copy, path
):
    await store.save_history("t", numbered(3))
    await export_workspace(store, path)
    await import_workspace(copy, path)
    await store.replace_messages("t", ["m2", "m3"], numbered(1, "new"))
    await export_workspace(store, path)
    assert "'m2', 'm3' are not in the file" in await left_out_by(import_workspace(copy, path))
    assert ids(await copy.load_history("t")) == ["m1", "new1", "m2", "m3"]
