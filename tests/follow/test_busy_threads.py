"""Threads that are written to between any two of a follower's requests."""

import itertools

import anyio
import pytest

from memorylayer_client import ChatMessage
from tests.follow.support import delete_plainly, follow, running, take
from tests.support import Meter, Via, ids, numbered

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]


@pytest.fixture
def busy(transport, store):
    async def send(request):
        await anyio.sleep(0.3)
        await store.append_messages("t", [ChatMessage.user("Hi", id=f"n{next(numbers)}")])
        return await transport.send(request)

    numbers = itertools.count(1)
    return Meter(Via(send))


async def test_a_follower_of_a_long_one_keeps_up_without_reading_it_again(store, new_store, busy):
    await store.save_history("t", numbered(2200))
    events = follow(new_store(busy, window=None))
    seen = await take(events, 2200, quiet=0)
    busy.reset()
    seen += await take(events, 40, quiet=0)
    assert seen == ids(numbered(2200) + numbered(len(seen) - 2200, "n"))
    assert busy.bytes < 200_000


async def test_a_plain_delete_is_noticed_all_the_same(store, new_store, busy, raw):
    await store.save_history("t", numbered(100))
    async with running(follow(new_store(busy))) as [seen]:
        await anyio.sleep(5)
        delete_plainly(raw, "t", "m50")
        await anyio.sleep(30)
    assert [name for name in seen if name.startswith("-")] == ["-m50"]


async def test_a_new_follower_is_not_given_what_was_deleted_before_it_came(
    store, new_store, busy, raw
):
    await store.save_history("t", numbered(100))
    backend = new_store(busy)
    async with running(follow(backend)):
        await anyio.sleep(5)
        delete_plainly(raw, "t", "m50")
        taken = await take(follow(backend), 99, quiet=0)
    assert taken[:99] == [name for name in ids(numbered(100)) if name != "m50"]
