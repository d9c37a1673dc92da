import json

import anyio
import pytest

from tests.follow.support import running, take
from tests.support import Meter, Via, numbered, reply

pytestmark = pytest.mark.anyio


async def threads(store, count):
    return [(await store.create_thread(f"t{number}")).id for number in range(count)]


@pytest.mark.parametrize("count", [5, 20, 45])
@pytest.mark.both_editions
async def test_the_list_comes_first_and_then_every_change(new_store, store, count):
    async def expect(*names):
        assert await take(events, len(names), quiet=0.5) == list(names)
        assert backend.threads == tuple(await store.list_threads().collect())

    made, backend = await threads(store, count), new_store()
    events = backend.follow_threads()
    await expect(*(f"t{number}" for number in reversed(range(count))))
    await store.create_thread("sub-thread", parent_id=made[0])
    await store.save_history("new", numbered(1))
    await store.rename_thread(made[0], "renamed")
    await expect("renamed", "new")
    await store.append_messages(made[1], numbered(1))
    await expect("t1")
    await store.delete_thread("new")
    await expect("-new")
    await store.archive_thread(made[3])
    await expect(f"-{made[3]}")
    await store.restore_thread(made[3])
    await store.delete_thread(made[4])
    await expect(f"-{made[4]}", "t3")


@pytest.mark.sqlite_only("a list by creation has to be read whole")
async def test_any_number_of_idle_followers_make_one_small_request_a_poll(
    transport, new_store, store
):
    await threads(store, 60)
    backend = new_store(meter := Meter(transport))
    async with running(*(backend.follow_threads() for _ in range(50))) as seen:
        await anyio.sleep(3)
        meter.reset()
        await anyio.sleep(12 * 0.75)
        assert len(meter.requests) == 12
        assert meter.bytes < 12 * 12_000
        await threads(store, 25)
        await anyio.sleep(1.5)
    assert {len(names) for names in seen} == {85}


@pytest.mark.both_editions
async def test_this_stores_own_changes_show_at_the_next_poll_and_are_never_undone(store):
    made = await threads(store, 30)
    async with running(store.follow_threads()) as [seen]:
        for thread_id in made[:4]:
            await anyio.sleep(0.8)
            await store.archive_thread(thread_id)
            await anyio.sleep(0.8)
            assert seen[-1] == f"-{thread_id}"
            assert thread_id not in [thread.id for thread in store.threads]


async def test_one_short_page_removes_no_thread(transport, new_store, store):
    async def send(request):
        response = await transport.send(request)
        if lies and lies.pop():
            return reply(200, {"threads": json.loads(response.body)["threads"][:1]})
        return response

    await threads(store, 3)
    lies, events = [], new_store(Via(send)).follow_threads()
    await take(events, 3)
    lies.append(True)
    assert await take(events, 0) == []
    assert not lies


async def test_in_a_long_list_by_creation_every_change_is_found(
    postgresql, store, new_store, workspace
):
    await store.create_thread("first")
    postgresql.sql(f"""
        INSERT INTO threads (id, title, workspace_id, tenant_id, metadata, message_count,
            context_id, last_decomposed_index, ownership, created_at, updated_at)
        SELECT 't' || n, 't' || n, workspace_id, tenant_id, metadata, 0, context_id, 0, ownership,
            created_at - n * interval '1 s', created_at - n * interval '1 s'
        FROM threads, generate_series(1, 620) n WHERE workspace_id = '{workspace}'
    """)
    backend = new_store()
    async with running(backend.follow_threads()) as [seen]:
        await anyio.sleep(0.1)
        assert len(seen) == 621
        await store.append_messages("t150", numbered(1))
        await backend.archive_thread("t610")
        await anyio.sleep(1.2)
        assert seen[621:] == ["-t610", "t150"]
        await store.append_messages("t600", numbered(1))
        postgresql.sql(f"""
            UPDATE threads SET expires_at = now() WHERE workspace_id = '{workspace}' AND id = 't5'
        """)
        await anyio.sleep(4)
        assert sorted(seen[623:]) == ["-t5", "t600"]
    assert backend.threads == tuple(await store.list_threads().collect())
