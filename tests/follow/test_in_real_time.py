"""What the other files' virtual clock and one-at-a-time transport cannot show."""

import asyncio
import contextlib
import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from memorylayer_client import HttpTransport, Store
from tests.follow import support
from tests.support import gather, ids, local_server, numbered

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def follow(store):
    return store.follow("t", interval=0.01, max_interval=0.03)


async def take(events, count):
    return await support.take(events, count, quiet=0.2)


@pytest.mark.parametrize("before", [0, 700])
async def test_each_message_of_eight_writers_is_seen_once(new_store, store, before):
    async def write(prefix):
        writer, messages = new_store(), numbered(20, prefix)
        for start in range(0, 20, 2):
            await writer.append_messages("t", messages[start : start + 2])

    await store.save_history("t", numbered(before, "old"))
    events = follow(new_store(window=4))
    await take(events, min(before, 4))
    seen, *_ = await gather(take(events, 160), *map(write, "abcdefgh"))
    assert len(seen) == 160
    for prefix in "abcdefgh":
        assert [one for one in seen if one[0] == prefix] == ids(numbered(20, prefix))


async def test_following_rides_out_a_restart(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        async with local_server(tmp_path) as first:
            url = first.url
            store = Store(await stack.enter_async_context(HttpTransport(url)), workspace="w")
            await store.save_history("t", numbered(1))
            events = follow(store)
            assert await take(events, 1) == ["m1"]
        assert await take(events, 0) == []
        await stack.enter_async_context(local_server(tmp_path, port=httpx.URL(url).port))
        await store.save_history("t", numbered(2))
        assert await take(events, 1) == ["m2"]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_breaking_out_of_a_loop_leaves_nothing_behind(store):
    await store.save_history("t", numbered(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async for _ in store.follow("t"):
            break
        async for _ in store.messages("t"):
            break
        gc.collect()
        await anyio.wait_all_tasks_blocked()
    assert [warning for warning in caught if "generator" in str(warning.message)] == []


def test_followers_of_one_store_work_on_any_loop_thread_or_fork(server, workspace):
    def first_two():
        return asyncio.run(take(follow(store), 2))

    async def in_a_fork():
        events = follow(store)
        await take(events, 2)
        if not (child := os.fork()):
            with ThreadPoolExecutor(1) as pool:
                os._exit(pool.submit(asyncio.run, take(events, 0)).result() != [])
        return os.waitpid(child, 0)[1], await take(events, 0)

    store = Store(HttpTransport(server.url), workspace=workspace)
    asyncio.run(store.save_history("t", numbered(1)))
    travelling = follow(store)
    assert asyncio.run(take(travelling, 1)) == ["m1"]
    asyncio.run(store.save_history("t", numbered(2)))
    assert asyncio.run(take(travelling, 1)) == ["m2"]
    with ThreadPoolExecutor(3) as pool:
        assert [job.result() for job in [pool.submit(first_two) for _ in "abc"]] == [
            ["m1", "m2"]
        ] * 3
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert asyncio.run(in_a_fork()) == (0, [])


async def test_closing_ends_a_follower(store):
    await store.save_history("t", numbered(2))
    async with contextlib.aclosing(follow(store)) as events:
        await anext(events)
    assert [event async for event in events] == []
