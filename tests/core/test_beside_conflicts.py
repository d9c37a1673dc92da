"""Writes with default arguments, while another client makes the server roll back without pause."""

import pytest

import memorylayer_client as ml
from memorylayer_client.keyvalue import RemoteMemory
from tests.conflicts import conflicts

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only("only SQLite shares a connection")]


@pytest.fixture
def recaller(transport, workspace):
    return ml.Recaller(transport, workspace=workspace)


async def contents(recaller):
    return sorted([(hit.id, hit.content) async for hit in recaller.memories()])


async def test_every_remembered_text_is_stored_once(server, recaller):
    with conflicts(server.url):
        stored = [await recaller.remember(f"fact{n}") for n in range(100)]
    assert await contents(recaller) == sorted((hit.id, f"fact{n}") for n, hit in enumerate(stored))


async def test_no_update_or_forget_is_undone(server, recaller):
    stored = [await recaller.remember(f"fact{n}") for n in range(30)]
    with conflicts(server.url):
        for hit in stored[:15]:
            await recaller.update(hit.id, f"new{hit.content}")
        for hit in stored[15:]:
            assert await recaller.forget(hit.id)
    assert await contents(recaller) == sorted((hit.id, f"new{hit.content}") for hit in stored[:15])


async def test_no_increment_is_lost_or_doubled(server, transport, workspace):
    memory = RemoteMemory(transport, workspace=workspace)
    with conflicts(server.url):
        counts = [await memory.update("runs", lambda runs: runs + 1, 0) for _ in range(200)]
    assert counts == list(range(1, 201))
    assert await memory.get("runs") == 200


async def test_every_thread_is_created_once_and_then_deleted(server, transport, workspace):
    store = ml.Store(transport, workspace=workspace)
    with conflicts(server.url):
        threads = [await store.create_thread() for _ in range(80)]
        assert await store.list_threads().collect() == threads[::-1]
        for thread in threads:
            await store.delete_thread(thread.id)
    assert await store.list_threads().collect() == []


async def test_a_workspace_is_erased(server, transport, workspace, recaller):
    store, values = (kind(transport, workspace=workspace) for kind in (ml.Store, RemoteMemory))
    await store.create_thread()
    await recaller.remember("tea")
    await values.set("colour", "red")
    with conflicts(server.url):
        await store.delete_workspace()
    await values.set("size", 3)
    assert await values.list() == ["size"]
    assert await store.list_threads().collect() == await contents(recaller) == []
