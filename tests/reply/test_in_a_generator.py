"""A block that yields, as the generator behind a streaming HTTP response does."""

import asyncio
import contextlib

import anyio
import pytest
from starlette.responses import StreamingResponse

from memorylayer_client._messages import unfinished
from tests.reply.support import question, said

pytestmark = pytest.mark.anyio


async def tokens(store, words=("one", " two", " three")):
    async with store.reply("t", [question()], in_generator=True) as reply:
        for word in words:
            await reply.write(word)
            yield word
    yield "stopped" if reply.stopped else "done"


async def once_cancelled(store):
    with anyio.fail_after(60):
        async for event in store.follow("t"):
            if event.message.meta.get("reply_status") == "cancelled":
                break
    return await said(store)


async def test_a_stop_leaves_a_slow_reader_alone_and_frees_the_turn_at_once(store, new_store):
    stream = tokens(store)
    assert await anext(stream) == "one"
    assert await new_store().stop_reply("t")
    await anyio.sleep(5)
    assert await said(new_store()) == ["q?", ("one", "stopped")]
    assert [token async for token in stream] == ["stopped"]


async def test_a_reader_that_is_slower_than_a_drafts_lease_gets_all(store, new_store):
    async for _ in tokens(store, ["one"]):
        await anyio.sleep(15)
        assert not unfinished.is_abandoned((await new_store().load_history("t"))[-1])
    assert await said(new_store()) == ["q?", "one"]


async def test_each_token_may_be_read_by_another_task_under_a_timeout(store, new_store):
    async def read():
        with anyio.fail_after(60):
            got.append(await anext(stream))

    got, stream = [], tokens(store)
    for _ in range(4):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
    assert got == ["one", " two", " three", "done"]
    assert await said(new_store()) == ["q?", "one two three"]


async def test_a_reader_that_is_cancelled_and_closes_it_keeps_the_text(store, new_store):
    stream = tokens(store)
    with anyio.move_on_after(2):
        async for _ in stream:
            await anyio.sleep_forever()
    await stream.aclose()
    assert await said(new_store()) == ["q?", ("one", "cancelled")]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_generator_that_is_dropped_keeps_the_text(store, new_store, anyio_backend):
    await asyncio.ensure_future(anext(tokens(store)))
    assert await once_cancelled(new_store()) == ["q?", ("one", "cancelled")]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_browser_that_leaves_a_streaming_response_frees_the_turn(
    store, new_store, anyio_backend
):
    async def send(message):
        if message.get("body"):
            has_left.set()
            await anyio.sleep_forever()

    async def receive():
        await has_left.wait()
        return {"type": "http.disconnect"}

    has_left = anyio.Event()
    response = StreamingResponse(tokens(store))  # While it is held, its generator is not closed.
    await response({"type": "http"}, receive, send)
    assert await once_cancelled(new_store()) == ["q?", ("one", "cancelled")]
    await response.body_iterator.aclose()


async def test_a_stop_passes_the_generators_own_handler_and_task_group(store, new_store):
    async def guarded():
        async with store.reply("t", [question()], in_generator=True) as reply:
            yield "begun"
            with contextlib.suppress(Exception):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(reply.finish, [])
            yield "went on"
        await reply.write("ignored")

    stream = guarded()
    await anext(stream)
    await new_store().stop_reply("t")
    assert [token async for token in stream] == []
    assert await said(store) == ["q?", ("", "stopped")]


async def test_a_context_manager_that_wraps_the_block_is_still_cancelled(store, new_store):
    @contextlib.asynccontextmanager
    async def wrapped():
        async with contextlib.AsyncExitStack() as stack:
            yield await stack.enter_async_context(store.reply("t", [question()]))

    async with wrapped() as reply:
        await new_store().stop_reply("t")
        await anyio.sleep(3)
        raise AssertionError
    assert reply.stopped
