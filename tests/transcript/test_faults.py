import contextlib
import json
import os
import random
import signal
import uuid

import anyio
import httpx
import pytest

from memorylayer_client import HttpTransport, Retry, Store, TransportError
from memorylayer_client.testing import FaultyTransport
from tests.support import (
    ONCE,
    QUICK,
    Via,
    gather,
    ids,
    is_append,
    local_server,
    numbered,
    reply,
    stored_ids,
)

pytestmark = pytest.mark.anyio


def unreliable(transport, seed):
    return FaultyTransport(
        transport, drop=0.1, lose_reply=0.1, delay=0.1, when=is_append, seed=seed
    )


async def save_turns(store, messages):
    for end in range(2, len(messages) + 1, 2):
        await store.save_history("t", messages[:end])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("method", ["save", "append"])
async def test_dropped_unanswered_and_late_appends_store_once(transport, new_store, raw, method):
    faulty, sent = unreliable(transport, seed=1), numbered(200)
    store = new_store(faulty)
    for end in range(2, 201, 2):
        if method == "save":
            result = await store.save_history("t", sent[:end])
        else:
            result = await store.append_messages("t", sent[end - 2 : end])
        assert list(result.appended) == ids(sent[end - 2 : end])
    await faulty.flush()
    assert min(faulty.faults[kind] for kind in ("drop", "lose_reply", "delay")) >= 5
    assert stored_ids(raw, "t") == ids(sent)


@pytest.mark.parametrize("delay_by", [0, 1, 2, 100])
async def test_an_append_that_lands_after_its_retry_leaves_one_copy(
    transport, new_store, raw, delay_by
):
    faulty = FaultyTransport(transport, script=["delay"], delay_by=delay_by, when=is_append)
    await new_store(faulty).save_history("t", numbered(3))
    await faulty.flush()
    assert stored_ids(raw, "t") == ["m1", "m2", "m3"]


@pytest.mark.parametrize("turns", [False, True])
async def test_four_stores_saving_one_transcript_store_it_once(server, new_store, raw, turns):
    sent = numbered(80 if turns else 450)

    async def work(seed):
        async with HttpTransport(server.url) as own:
            faulty = unreliable(own, seed)
            store = new_store(faulty)
            await (save_turns(store, sent) if turns else store.save_history("t", sent))
            await faulty.flush()

    await gather(*map(work, range(4)))
    assert stored_ids(raw, "t") == ids(sent)
    assert await new_store().load_history("t", window=None) == sent


async def test_ten_tasks_on_two_clients_start_one_thread_in_a_new_workspace(new_store, raw):
    stores, sent = [new_store(retry=Retry()), new_store(retry=Retry())], numbered(10)
    await gather(*[stores[n % 2].save_history("t", [m]) for n, m in enumerate(sent)])
    assert sorted(stored_ids(raw, "t")) == sorted(ids(sent))
    assert ids(await stores[0].list_threads().collect()) == ["t"]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_cancelled_saves_double_and_lose_nothing(store, raw):
    chance, sent, cancelled = random.Random(2), numbered(600), 0
    for end in range(15, 601, 15):
        with anyio.move_on_after(chance.uniform(0, 0.01)) as scope:
            await store.save_history("t", sent[:end])
        cancelled += scope.cancelled_caught
    await store.save_history("t", sent)
    assert cancelled > 0
    assert stored_ids(raw, "t") == ids(sent)


async def test_a_save_that_gave_up_can_be_made_again(transport, new_store, raw):
    faulty = FaultyTransport(transport, script=["lose_reply"], when=is_append)
    store = new_store(faulty, retry=ONCE)
    with pytest.raises(TransportError):
        await store.save_history("t", numbered(2))
    assert (await store.save_history("t", numbered(4))).appended == ("m3", "m4")
    assert stored_ids(raw, "t") == ids(numbered(4))


async def test_a_save_rides_out_a_killed_server(tmp_path):
    sent, third_batch, appends = numbered(600), anyio.Event(), []

    async def send(request):
        appends.extend([request] * is_append(request))
        if len(appends) == 3:
            third_batch.set()
        return await transport.send(request)

    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(local_server(tmp_path))
        url = first.url
        transport = await stack.enter_async_context(HttpTransport(url))
        patient = Retry(attempts=1000, total_time=180, max_delay=0.3)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Store(Via(send), workspace="w", retry=patient).save_history, "t", sent)
            await third_batch.wait()
            await anyio.sleep(0.005)
            os.kill(first.pid, signal.SIGKILL)
            await first.__aexit__()
            await stack.enter_async_context(local_server(tmp_path, port=httpx.URL(url).port))
        with httpx.Client(base_url=url, params={"workspace_id": "w"}) as raw:
            assert stored_ids(raw, "t") == ids(sent)


@pytest.mark.sqlite_only("only SQLite rolls back")
async def test_rows_left_by_a_refused_batch_are_made_permanent(store, raw):
    def create_memory():
        memory = {"content": "x", "type": "semantic", "logical_key": "taken"}
        headers = {"Idempotency-Key": uuid.uuid4().hex, "If-None-Match": "*"}
        return raw.post("/v1/memories", json=memory, headers=headers).status_code

    assert create_memory() == 201
    await store.append_messages("t", numbered(1, "old"))
    await store.append_messages("t", numbered(1, "new") + numbered(1, "old"))
    assert create_memory() == 409  # Rolls back whatever is uncommitted.
    assert stored_ids(raw, "t") == ["old1", "new1"]


async def test_a_row_that_a_read_lists_twice_is_not_deleted_as_a_copy(transport, new_store, raw):
    async def send(request):
        response = await transport.send(request)
        if request.method != "GET" or response.status != 200:
            return response
        page = json.loads(response.body)
        return reply(200, page | {"messages": page["messages"] + page["messages"][-1:]})

    await new_store(Via(send), verify=True).save_history("t", numbered(2))
    assert stored_ids(raw, "t") == ["m1", "m2"]


async def test_a_server_that_keeps_dropping_a_row_is_an_error(transport, new_store, raw):
    async def send(request):
        response = await transport.send(request)
        if is_append(request):
            first = json.loads(response.body)["messages"][0]["id"]
            raw.delete(f"/v1/threads/t/messages/{first}").raise_for_status()
        return response

    retry = Retry(attempts=3, initial_delay=0)
    with pytest.raises(TransportError, match="acknowledged messages and then dropped them"):
        await new_store(Via(send), verify=True, retry=retry).save_history("t", numbered(2))
    await new_store().save_history("t", numbered(2))
    assert stored_ids(raw, "t") == ["m1", "m2"]


async def save_beside_conflicts(url, workspace, sent):
    """Return how many rollbacks there were, and what was stored."""

    async def conflict():
        memory = {"content": "x", "type": "semantic", "logical_key": "taken"}
        async with httpx.AsyncClient(base_url=url, params={"workspace_id": workspace}) as other:
            while not saved.is_set():
                headers = {"Idempotency-Key": uuid.uuid4().hex, "If-None-Match": "*"}
                reply = await other.post("/v1/memories", json=memory, headers=headers)
                statuses.append(reply.status_code)

    statuses, saved = [], anyio.Event()
    async with HttpTransport(url) as transport, anyio.create_task_group() as tasks:
        store = Store(transport, workspace=workspace, retry=QUICK, verify=True)
        await store.ensure_workspace()
        tasks.start_soon(conflict)
        tasks.start_soon(conflict)
        for end in range(3, len(sent) + 1, 3):
            await store.save_history("t", sent[:end])
        saved.set()
    with httpx.Client(base_url=url, params={"workspace_id": workspace}) as raw:
        return statuses.count(409), stored_ids(raw, "t")


@pytest.mark.sqlite_only("only SQLite rolls back")
async def test_verify_loses_nothing_beside_conflicting_creates(server, workspace):
    sent = numbered(90)
    conflicts, stored = await save_beside_conflicts(server.url, workspace, sent)
    assert stored == ids(sent)
    assert conflicts > 30
