"""A chat under the server's limit of 100 requests a minute. Times are on the virtual clock."""

import contextlib
from collections import Counter

import anyio
import attrs
import pytest

from memorylayer_client import ChatMessage, Store
from tests.follow.support import running
from tests.support import Via, gather, ids, numbered, reply

pytestmark = pytest.mark.anyio


class Limited:
    """Starts the server's minutes by the virtual clock, and counts each one's requests."""

    def __init__(self, postgresql, transport, workspace):
        self._postgresql, self._transport, self._workspace = postgresql, transport, workspace
        self.requests, self.refusals = Counter(), 0
        self.shows_headers, self._transports = True, {}
        self._began, self._minute = anyio.current_time(), None

    def store(self, role):
        """A Store with default settings. All of one role share a transport."""

        async def send(request):
            minute = int(anyio.current_time() - self._began) // 60
            if minute != self._minute:
                self._minute = minute
                self._postgresql.start_a_new_minute()
            response = await self._transport.send(request)
            self.requests[role, minute] += 1
            self.refusals += response.status == 429
            return response if self.shows_headers else attrs.evolve(response, headers={})

        return Store(self._transports.setdefault(role, Via(send)), workspace=self._workspace)

    def most_a_minute(self, role):
        return max(count for (who, _), count in self.requests.items() if who == role)


@pytest.fixture
async def limited(postgresql, transport, workspace):
    return Limited(postgresql, transport, workspace)


async def until(condition, seconds):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.1)


async def test_a_chat_goes_on_unhindered_beside_its_followers(postgresql, limited):
    writer, sent = limited.store("writer"), numbered(18)
    # Separate Stores, so that they share nothing but the user's limit.
    followers = [limited.store("polls").follow("t") for _ in range(3)]
    with postgresql.rate_limited(100):
        async with running(*followers, limited.store("polls").follow_threads()) as seen:
            for message in sent:
                history = await writer.load_history("t")
                await writer.save_history("t", [*history, message])
                await anyio.sleep(8)
            await until(lambda: seen[:3] == [ids(sent)] * 3, 60)
    assert limited.refusals == 0
    assert limited.most_a_minute("polls") <= 60


async def test_a_follower_of_a_busy_chat_is_never_long_behind(postgresql, limited, store):
    await store.save_history("t", numbered(20, "old"))
    writer, lags = limited.store("writer"), []
    with postgresql.rate_limited(100):
        async with running(limited.store("polls").follow("t")) as [seen]:
            for number, message in enumerate(numbered(30), 21):
                await writer.save_history("t", [*await writer.load_history("t"), message])
                await anyio.sleep(4)
                lags.append(number - len(seen))
    assert limited.refusals == 0 and max(lags) <= 5


async def test_a_clear_of_150_messages_waits_out_each_minute(postgresql, limited, store):
    await store.save_history("t", numbered(150))
    writer = limited.store("writer")
    with postgresql.rate_limited(100):
        async with running(limited.store("polls").follow("t")) as [seen]:
            await until(lambda: len(seen) == 150, 5)
            await writer.delete_history("t")
            await writer.append_messages("t", [ChatMessage.user("Hello", id="next")])
            await until(lambda: len(seen) == 301, 120)
    assert limited.refusals > 0
    assert ids(await store.load_history("t")) == ["next"]
    assert "next" in seen


async def test_calls_at_once_that_need_three_minutes_all_succeed(postgresql, limited):
    store = limited.store("writer")
    with postgresql.rate_limited(20):
        assert await gather(*(store.get_thread("t") for _ in range(55))) == [None] * 55


async def test_many_followed_threads_leave_room_and_still_get_their_messages(
    postgresql, limited, store
):
    names = [f"t{number}" for number in range(20)]
    for name in names:
        await store.append_messages(name, numbered(1))
    backend, writer = limited.store("polls"), limited.store("writer")
    with postgresql.rate_limited(100):
        async with running(*map(backend.follow, names)) as seen:
            await until(lambda: all(seen), 180)
            await anyio.sleep(60)
            await writer.append_messages("t3", numbered(1, "n"))
            await until(lambda: seen[3] == ["m1", "n1"], 15)
    assert limited.refusals == 0
    assert limited.most_a_minute("polls") <= 60


async def test_a_follower_that_is_cancelled_every_second_gets_its_turn(postgresql, limited, store):
    await store.save_history("t", numbered(1))
    backend, seen = limited.store("polls"), []
    events = backend.follow("t")
    with postgresql.rate_limited(30):
        async with running(backend.follow("a"), backend.follow("b")):
            await anyio.sleep(20)
            for _ in range(60):
                with anyio.move_on_after(1):
                    seen.append((await anext(events)).message.id)
    assert seen == ["m1"]


@pytest.mark.parametrize(
    ("shows_headers", "refusals", "recovery"), [(True, 0, 16), (False, 1, 800)]
)
async def test_polls_slow_down_under_a_limit_and_speed_up_when_it_is_lifted(
    postgresql, limited, shows_headers, refusals, recovery
):
    limited.shows_headers = shows_headers
    with contextlib.ExitStack() as limit:
        limit.enter_context(postgresql.rate_limited(20))
        async with running(limited.store("polls").follow("t", interval=2, max_interval=2)):
            await anyio.sleep(240)
            assert limited.refusals == refusals
            assert 4 <= limited.requests["polls", 3] <= 15
            limit.close()
            await anyio.sleep(recovery)
            before = limited.requests.total()
            await anyio.sleep(20)
            assert limited.requests.total() - before >= 9


async def test_a_refusal_now_and_then_is_not_taken_for_a_limit(transport, new_store, store):
    async def send(request):
        times.append(anyio.current_time())
        if len(times) % 20 == 0:
            return reply(429, b"", {"retry-after": "0"})
        return await transport.send(request)

    times = []
    await store.save_history("t", numbered(1))
    async with running(new_store(Via(send)).follow("t", interval=0.1, max_interval=0.1)):
        await anyio.sleep(40)
    assert sum(time > times[-1] - 10 for time in times) > 50


async def test_a_long_reply_leaves_room_for_its_follower_and_its_last_save(postgresql, limited):
    store = limited.store("chat")
    with postgresql.rate_limited(100):
        async with running(store.follow("t")) as [seen]:
            async with store.reply("t", numbered(1)) as answer:
                for _ in range(600):
                    await answer.write("word ")
                    await anyio.sleep(0.25)
                ended = anyio.current_time()
            assert anyio.current_time() == ended
    assert limited.refusals == 0 and limited.most_a_minute("chat") <= 80
    assert len(seen) >= 10
    assert [message.text for message in answer.messages] == ["word " * 600]
