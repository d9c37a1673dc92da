"""Thread records and workspaces."""

import pytest

import memorylayer_client as ml
from memorylayer_client.keyvalue import RemoteMemory
from tests.conflicts import rival
from tests.core.rollbacks.steps import uncommitted, undone
from tests.support import Via, ids, numbered

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only("only SQLite shares a connection")]

INSERT, UPDATE = "INSERT INTO chat_threads", "UPDATE chat_threads"
DELETE = "DELETE FROM chat_threads"


@pytest.fixture
def tables_with_rows(committed, workspace):
    def find():
        tables = committed(
            "SELECT t.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table' AND c.name = 'workspace_id'"
        )
        places = [("workspaces", "id"), *((name, "workspace_id") for (name,) in tables)]
        query = "SELECT 1 FROM {} WHERE {} LIKE ?"
        return [one[0] for one in places if committed(query.format(*one), f"{workspace}%")]

    return find


async def test_a_thread_is_created_once(store, interfering):
    with interfering(undone(INSERT) * 2):
        thread = await store.create_thread("Plans")
    assert await store.list_threads().collect() == [thread]


async def test_a_thread_that_is_found_uncommitted_is_kept(
    new_store, store, server, forgetful, interfering
):
    with rival(server.url) as other:
        with interfering(uncommitted(INSERT)):
            thread = await new_store(forgetful).create_thread("Plans")
        other.roll_back()
    assert await store.list_threads().collect() == [thread]


async def test_each_change_to_a_record_is_kept(store, interfering):
    thread = await store.create_thread("Plans", metadata={"done": 1})
    changes = [
        (lambda: store.rename_thread(thread.id, "Trip"), lambda now: now.title == "Trip"),
        (
            lambda: store.update_thread(thread.id, metadata={"done": True}),
            lambda now: now.metadata["done"] is True,
        ),
        (lambda: store.touch_thread(thread.id), lambda now: now.updated_at > thread.updated_at),
        (lambda: store.archive_thread(thread.id), lambda now: now.archived),
        (lambda: store.restore_thread(thread.id), lambda now: not now.archived),
    ]
    for make_change, shows in changes:
        with interfering(undone(UPDATE)):
            returned = await make_change()
        assert shows(returned) and returned == await store.get_thread(thread.id)
        thread = returned


@pytest.mark.parametrize("spared", range(3))
async def test_a_delete_leaves_no_member_of_the_family(
    store, interfering, tables_with_rows, spared
):
    await store.save_history("t", numbered(2))
    child = await store.create_thread(parent_id="t")
    await store.create_thread(parent_id=child.id)
    with interfering([(DELETE, "wait")] * spared + undone(DELETE)):
        await store.delete_thread("t")
    assert not {"chat_threads", "chat_messages"} & set(tables_with_rows())


async def test_a_delete_that_is_seen_uncommitted_is_kept(store, raw, server, interfering):
    await store.save_history("t", numbered(1))
    with rival(server.url) as other:
        with interfering(uncommitted(DELETE)):
            raw.delete("/v1/threads/t").raise_for_status()
        await store.delete_thread("t")
        other.roll_back()
    assert await store.get_thread("t") is None


@pytest.mark.parametrize("is_reply_lost", [False, True])
async def test_a_thread_made_anew_after_the_delete_stays(
    store, new_store, transport, is_reply_lost
):
    async def send(request):
        response = await transport.send(request)
        if request.method == "DELETE" and not saved:
            saved.append(await new_store().save_history("t", numbered(1, "new")))
            if is_reply_lost:
                raise ml.TransportError("the reply was lost")
        return response

    saved = []
    await store.save_history("t", numbered(1, "old"))
    await new_store(Via(send)).delete_thread("t")
    assert ids(await new_store().load_history("t")) == ["new1"]


async def test_a_workspace_is_created(store, interfering, tables_with_rows):
    with interfering(undone("INSERT INTO workspaces") * 2):
        await store.ensure_workspace()
    assert "workspaces" in tables_with_rows()


@pytest.mark.parametrize(
    "steps",
    [
        undone("DELETE FROM workspaces"),
        [("DELETE FROM workspaces", "roll back")],
        [('DELETE FROM "memory_operations"', "commit"), ('DELETE FROM "skills"', "roll back")],
        [('DELETE FROM "skills"', "commit"), ("DELETE FROM workspaces", "roll back")],
    ],
    ids=["all undone", "the workspace alone goes", "revisions stay", "views stay"],
)
@pytest.mark.parametrize("holds", ["a forgotten memory", "a named value"])
async def test_a_torn_erasure_leaves_no_row(
    make, store, interfering, tables_with_rows, steps, holds
):
    if holds == "a named value":
        await make(RemoteMemory).set("colour", "red")
    else:
        recaller = make(ml.Recaller)
        await recaller.forget((await recaller.remember("tea")).id, erase=False)
    with interfering(steps):
        await store.delete_workspace()
    assert tables_with_rows() == []


async def test_what_outlived_the_creation_of_its_workspace_is_erased(
    raw, store, interfering, tables_with_rows
):
    with interfering(undone("INSERT INTO workspaces")):
        raw.post("/v1/memories", json={"content": "tea"}).raise_for_status()
    assert "workspaces" not in tables_with_rows()
    await store.delete_workspace()
    assert tables_with_rows() == []
