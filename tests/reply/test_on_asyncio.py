"""asyncio's own cancellations come once, and pass through anyio's shields."""

import asyncio

import pytest

from tests.reply.support import question, said
from tests.support import Via, is_append

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(("moment", "left"), [("model", ("half", "cancelled")), ("save", "half")])
async def test_a_cancelled_task_keeps_the_text(new_store, transport, moment, left):
    async def send(request):
        if is_append(request) and b"half" in request.body:
            task.cancel()
            await asyncio.sleep(0.1)  # The task must not end before this save does.
        return await transport.send(request)

    async def work():
        async with new_store(Via(send)).reply("t", [question()]) as reply:
            await reply.write("half")
            if moment == "model":
                task.cancel()
                await asyncio.sleep(60)

    task = asyncio.create_task(work())
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await said(new_store()) == ["q?", left]


async def test_a_stop_ends_a_generator_and_leaves_its_task_usable(store, new_store):
    async def tokens():
        async with store.reply("t", [question()]) as reply:
            await reply.write("half")
            yield "half"
            await asyncio.sleep(60)
        yield "stopped" if reply.stopped else "done"

    got = []
    async for token in tokens():
        got.append(token)
        stopping = asyncio.create_task(new_store().stop_reply("t"))
    assert got == ["half", "stopped"]
    assert not await stopping
    assert asyncio.current_task().cancelling() == 0
    assert await said(store) == ["q?", ("half", "stopped")]
