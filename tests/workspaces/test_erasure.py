"""Deleting a workspace, also where the server leaves that to the client."""

import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

import memorylayer_client as ml
from memorylayer_client.keyvalue import RemoteMemory
from tests.samples import VIEW, creation, observation, refinement
from tests.support import Via, append_raw, foreign_row, get, numbered, reply

pytestmark = pytest.mark.anyio

ALICE = ml.Authority(grant_id="grant", subject_id="alice")


def sql(server, statement, *values):
    with contextlib.closing(sqlite3.connect(server.database, timeout=60)) as db, db:
        return db.execute(statement, values).fetchall()


async def remains(store):
    with pytest.raises(ml.MemoryLayerError, match="incomplete") as caught:
        await store.delete_workspace()
    assert not isinstance(caught.value, ml.APIError)
    return str(caught.value)


@pytest.mark.both_editions
async def test_threads_memories_and_checkpoints_are_erased(
    make, store, raw, server, edition, workspace
):
    recaller, checkpoints = make(ml.Recaller), store.using(workspace=f"{workspace}.checkpoints")
    for home, thread_id in [(store, "t"), (store, "archived"), (checkpoints, "graph")]:
        await home.save_history(thread_id, numbered(2, text=workspace))
    await store.archive_thread("archived")
    child = await store.create_thread("Child", parent_id="t")
    await store.save_history(child.id, numbered(1, text=workspace))
    for number in range(105):
        append_raw(raw, f"t{number}", foreign_row("a"))
    past = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    raw.post("/v1/threads", json={"expires_at": past}).raise_for_status()
    await recaller.remember("live", user_id="alice")
    archived = await recaller.remember("archived", user_id="bob")
    sql(server, "UPDATE memories SET status = 'archived' WHERE id = ?", archived.id)
    await recaller.forget((await recaller.remember("forgotten")).id)
    mail = {"name": "mail", "transport": "stdio", "command": "mail"}
    raw.post("/v1/mcp-servers", json=mail).raise_for_status()
    raw.post("/v1/sessions", json={"working_memory": {"a": "b"}}).raise_for_status()

    for _ in range(2):
        await store.delete_workspace()

    for table in ("memories", "memory_revisions", "mcp_servers", "sessions", "chat_threads"):
        assert not sql(server, f"SELECT * FROM {table} WHERE workspace_id LIKE '{workspace}%'")
    if edition == "postgresql":
        assert server.sql(f"SELECT id FROM threads WHERE workspace_id ~ '{workspace}'") == []
        assert server.sql(f"SELECT id FROM messages WHERE content::text ~ '{workspace}'") == []


async def test_what_the_server_keeps_is_hidden_and_named_for_as_long_as_it_is_there(
    postgresql, make, store, raw, workspace
):
    for kind in ("prompt_note", "agent_specification", "skill"):
        made = creation(kind, kind.replace("_", "-"))
        await make(ml.RefinementResourceEditor).apply(kind, made)
    raw.post("/v1/skills", json={"name": "foreign", "description": "x"}).raise_for_status()
    await make(ml.RefinementRecordStore).append("op", refinement("r1"))
    await make(ml.WorkspaceViewPublisher).publish(VIEW, observation())
    await make(RemoteMemory).set("colour", "red")

    for _ in range(2):
        left = await remains(store)
        for name in ["prompt-note", "agent-specification", "skill", "foreign", "r1", "main"]:
            assert repr(name) in left
        assert "earlier values the server keeps (1)" in left
        assert "perhaps" not in left
    assert (await make(ml.CatalogProvider).load()).skills == ()
    assert get(raw, "/v1/prompt-notes")["notes"] == []
    assert get(raw, "/v1/agent-specifications")["specifications"] == []
    assert raw.get(f"/v1/workspaces/{workspace}/views/main").status_code == 404
    assert await make(RemoteMemory).get("colour") is None

    assert await make(RemoteMemory).create("colour", "blue")
    await make(ml.WorkspaceViewPublisher).publish(VIEW, observation(2))


async def test_threads_that_only_their_owner_can_delete_are_named(postgresql, make):
    async with ml.HttpTransport(postgresql.url) as transport:
        nobody, alice = make(ml.Store, transport), make(ml.Store, transport, authority=ALICE)
        for store in (nobody, alice):
            await store.save_history("t", numbered(1))
        assert "'alice'" in await remains(nobody)
        assert await nobody.load_history("t") == []
        assert "of others" in await remains(alice)
        assert await alice.load_history("t") == []
        await nobody.delete_workspace()


async def test_one_kind_that_is_refused_is_named_and_the_rest_is_erased(
    postgresql, make, new_store, transport
):
    async def guarded(request):
        if request.route == "/v1/sessions":
            return reply(403, {"detail": "Access denied"})
        return await transport.send(request)

    await (recaller := make(ml.Recaller)).remember("tea")
    assert "sessions (GET /v1/sessions answered 403" in await remains(new_store(Via(guarded)))
    assert await recaller.recall("tea") == []


async def test_a_delete_that_was_acknowledged_and_undone_is_repeated(store, new_store, transport):
    async def undoing(request):
        if request.method == "DELETE" and not undone:
            undone.append(request)
            return reply(204, b"")
        return await transport.send(request)

    undone = []
    await store.save_history("t", numbered(1))
    await new_store(Via(undoing)).delete_workspace()
    assert undone
    assert await new_store().load_history("t") == []


async def test_a_companion_outside_the_grant_is_named(server, make, workspace):
    headers = {"X-Aether-Workspace-Scope": workspace}
    async with ml.HttpTransport(server.url) as transport:
        await make(ml.Store, transport).ensure_workspace()
    async with ml.HttpTransport(server.url, headers=headers) as transport:
        store = make(ml.Store, transport, authority=ALICE)
        await store.save_history("t", numbered(1))
        assert f"{workspace}.checkpoints" in await remains(store)
        assert await store.load_history("t") == []
