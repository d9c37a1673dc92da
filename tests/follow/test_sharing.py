"""What followers cost, and how they bear on each other. Times are on the virtual clock."""

import gc
import weakref

import anyio
import attrs
import pytest

from memorylayer_client import Authority, ChatMessage, PermissionDeniedError, Store
from tests.follow.support import blocking, delete_plainly, follow, running, take
from tests.support import Meter, Via, ids, numbered, reply

pytestmark = pytest.mark.anyio

LARGE = "x" * 600_000


@pytest.fixture
def meter(transport):
    return Meter(transport)


@pytest.fixture
def backend(new_store, meter):
    return new_store(meter)


async def idle_cost(meter, seconds):
    """Return the requests and bytes a second."""
    await anyio.sleep(4)
    meter.reset()
    await anyio.sleep(seconds)
    return len(meter.requests) / seconds, meter.bytes / seconds


async def test_many_followers_of_a_thread_cost_what_one_does(new_store, store, meter):
    await store.save_history("t", numbered(300))
    await new_store(meter).load_history("t", window=20)
    one_load, backend = meter.bytes, new_store(meter, window=20)
    meter.reset()
    async with running(*(follow(backend) for _ in range(50))) as seen:
        await anyio.sleep(0.05)
        assert meter.bytes < one_load + 1000
        requests, size = await idle_cost(meter, 6)
        assert requests < 1.5
        assert size < 1500  # A poll receives two rows, with their marks.
        await store.append_messages("t", numbered(1, "n"))
        await anyio.sleep(0.8)
        await store.remove_messages("t", ["m290"])
        await anyio.sleep(0.8)
    assert seen == [[*ids(numbered(300))[-20:], "n1", "-m290"]] * 50


async def test_polls_are_quick_after_a_change_and_slow_down(store, backend, meter):
    await store.save_history("t", numbered(1))
    async with running(follow(backend)):
        await anyio.sleep(0.5)
        assert len(meter.requests) == 4
        assert (await idle_cost(meter, 7.5))[0] == 10 / 7.5


async def test_appends_and_updates_cause_no_second_read_of_the_window(
    store, backend, meter, edition
):
    await store.save_history("t", sent := numbered(200))
    events = follow(backend)
    await take(events, 200)
    window = meter.bytes
    meter.reset()
    for message in numbered(5, "n"):
        await store.append_messages("t", [message])
        await store.update_message("t", attrs.evolve(sent[100], content=message.id))
        assert await take(events, 2, quiet=0) == ["~m101", message.id]
    await store.replace_messages("t", ["n5"], numbered(1, "r"))
    assert await take(events, 2) == ["-n5", "r1"]
    # PostgreSQL shows that a row has left its batch only by sending the rest of that batch.
    assert meter.bytes < (window / 2 if edition == "sqlite" else window)


@pytest.mark.parametrize(("before", "delete_shows_in"), [(2, 0.8), (0, 30)])
async def test_a_large_last_message_is_not_read_again_and_again(
    store, raw, backend, meter, before, delete_shows_in
):
    await store.save_history("t", [*numbered(before), ChatMessage.user(LARGE, id="large")])
    async with running(follow(backend)) as [seen]:
        assert (await idle_cost(meter, 30))[1] < 30_000
        delete_plainly(raw, "t", "large")
        await anyio.sleep(delete_shows_in)
        assert seen[-1] == "-large"
        for message in (ChatMessage.user(LARGE, id="again"), ChatMessage.user("", id="small")):
            await store.append_messages("t", [message])
            await anyio.sleep(0.8)
            assert seen[-1] == message.id


@pytest.mark.sqlite_only("PostgreSQL cannot be asked for one row of a batch")
async def test_updating_an_answer_does_not_read_the_large_message_before_it(store, backend, meter):
    await store.save_history("t", [ChatMessage.user(LARGE), ChatMessage.assistant("", id="a")])
    await take(events := follow(backend), 2)
    meter.reset()
    for text in "xy":
        await store.update_message("t", ChatMessage.assistant(text, id="a"))
        assert await take(events, 1, quiet=0) == ["~a"]
    assert meter.bytes < 10_000


@pytest.mark.parametrize("sub_threads", [False, True])
async def test_many_threads_share_a_poll_of_their_list(store, raw, backend, meter, sub_threads):
    parent = (await store.create_thread()).id if sub_threads else None
    names = [(await store.create_thread(parent_id=parent)).id for _ in range(16)]
    for name in names:
        await store.append_messages(name, numbered(1))
    async with running(*map(backend.follow, [*names, "to come"])) as seen:
        assert (await idle_cost(meter, 3))[0] < 12
        for name in [*names[:12], "to come"]:
            await store.append_messages(name, numbered(1, "n"))
        await store.update_message(names[12], ChatMessage.user("new", id="m1"))
        await backend.remove_messages(names[13], ["m1"])
        delete_plainly(raw, names[14], "m1")
        await anyio.sleep(0.8)
        assert seen[:14] == [["m1", "n1"]] * 12 + [["m1", "~m1"], ["m1", "-m1"]]
        assert seen[-1] == ["n1"]
        await anyio.sleep(2.2)
        assert seen[14:-1] == [["m1", "-m1"], ["m1"]]


async def test_a_refusal_ends_the_followers_of_many_threads_at_once(transport, new_store):
    async def send(request):
        return reply(403, {"detail": "no"}) if refusing else await transport.send(request)

    async def until_refused(events):
        with pytest.raises(PermissionDeniedError):
            await anext(events)

    refusing, backend = False, new_store(Via(send))
    with anyio.fail_after(3):
        async with anyio.create_task_group() as tasks:
            for number in range(30):
                tasks.start_soon(until_refused, backend.follow(f"t{number}"))
            await anyio.sleep(1)
            refusing = True


async def test_a_follower_that_stops_reading_holds_up_no_other_and_misses_nothing(new_store, store):
    await store.save_history("t", numbered(2, "old"))
    backend = new_store(window=4)
    slow, quick = follow(backend), follow(backend)
    assert await take(slow, 2) == await take(quick, 2)
    await store.save_history("t", sent := numbered(1000))
    await store.remove_messages("t", ["old1"])
    assert await take(quick, 1001, quiet=7) == ["-old1", *ids(sent)]
    assert quick._poller.reader.state.copy.floor > 200
    assert await take(slow, 1001) == ["-old1", *ids(sent)]


async def test_a_follower_cancelled_in_mid_poll_hands_over(transport, new_store, store):
    async def slowly(request):
        await anyio.sleep(0.2)
        return await transport.send(request)

    async def impatient():
        while True:
            with anyio.move_on_after(0.1):
                await anext(events)

    await store.save_history("t", numbered(1))
    backend = new_store(Via(slowly))
    events = follow(backend)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(impatient)
        await anyio.sleep(0.05)
        with anyio.fail_after(0.3):
            assert await take(follow(backend), 1, quiet=0) == ["m1"]
        tasks.cancel_scope.cancel()


async def test_a_new_follower_starts_from_the_thread_as_it_is_now(store):
    await store.save_history("t", numbered(2))
    await take(paused := follow(store), 2)
    await store.remove_messages("t", ["m1"])
    assert await take(follow(store), 1) == ["m2"]
    assert await take(paused, 1) == ["-m1"]


async def test_nothing_is_kept_once_the_last_follower_is_dropped(store):
    await store.save_history("t", numbered(1))
    events = follow(store)
    message = weakref.ref((await anext(events)).message)
    del events
    gc.collect()
    assert message() is None


async def test_nothing_is_shared_between_users_grants_or_workspaces(server, workspace):
    async def checking_grants(request):
        is_good = request.authority.grant_id == "good"
        return await transport.send(request) if is_good else reply(403, {"detail": "no"})

    with blocking(server.url) as transport:
        store = Store(Via(checking_grants), workspace=workspace)
        alice, bob, revoked = (
            store.using(authority=Authority(grant_id=grant, subject_id=user))
            for grant, user in [("good", "alice"), ("good", "bob"), ("old", "alice")]
        )
        elsewhere = alice.using(workspace=f"{workspace}-2")
        for one, prefix in [(alice, "a"), (bob, "b"), (elsewhere, "e")]:
            await one.save_history("t", numbered(1, prefix))
        await bob.rename_thread("t", "Bob's")
        lists = alice.follow_threads(), bob.follow_threads()
        async with running(*map(follow, [alice, bob, elsewhere]), *lists) as seen:
            await anyio.sleep(1)
            for events in (follow(revoked), revoked.follow_threads()):
                with pytest.raises(PermissionDeniedError):
                    await anext(events)
        assert seen == [["a1"], ["b1"], ["e1"], ["t"], ["Bob's"]]
        cursor = (await anext(follow(alice))).cursor
        assert await take(follow(bob, cursor=cursor), 2) == ["reset", "b1"]
