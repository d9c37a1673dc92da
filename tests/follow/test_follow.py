import contextlib
import gc
import sqlite3
import warnings

import anyio
import httpx
import pytest

from memorylayer_client import (
    AuthenticationError,
    HttpTransport,
    MessageAdded,
    MessageRemoved,
    PermissionDeniedError,
    Store,
    UnreadableMessageError,
)
from memorylayer_client._follow import follower as internals
from tests.support import (
    Scripted,
    append_raw,
    foreign_row,
    gather,
    ids,
    local_server,
    numbered,
    reply,
    strand_rows,
)

pytestmark = pytest.mark.anyio


def follow(store, **options):
    return store.follow("t", interval=0.01, max_interval=0.03, **options)


def name(event):
    return event.message.id if isinstance(event, MessageAdded) else f"-{event.message_id}"


def set_count(server, workspace, count):
    """Do to the database what a slow append does when it finishes after many others."""
    with contextlib.closing(sqlite3.connect(server.database)) as database, database:
        database.execute(
            "UPDATE chat_threads SET message_count = ? WHERE workspace_id = ?", (count, workspace)
        )


async def take(events, count):
    """The next `count` events, and any more that follow at once."""
    with anyio.fail_after(30):
        taken = [name(await anext(events)) for _ in range(count)]
    with anyio.move_on_after(0.3):
        async for event in events:
            taken.append(name(event))
    return taken


async def test_the_window_comes_first_and_then_each_change(new_store, store):
    sent = numbered(14)
    await store.save_history("t", sent[:12])
    events = follow(new_store(window=4))
    assert await anext(events) == MessageAdded(sent[8])
    assert await take(events, 3) == ["m10", "m11", "m12"]
    await store.save_history("t", sent)
    assert await take(events, 2) == ["m13", "m14"]
    await store.remove_messages("t", ["m2", "m10"])
    assert await anext(events) == MessageRemoved("m10")
    await store.remove_messages("t", ["m11"])
    await store.append_messages("t", numbered(1, "n"))
    assert await take(events, 2) == ["-m11", "n1"]


@pytest.mark.parametrize(("after", "first"), [("m798", 798), ("m800", 800), ("m3", 3), ("gone", 0)])
async def test_following_resumes_after_a_known_message(store, after, first):
    await store.save_history("t", numbered(800))
    assert await take(follow(store, after=after), 800 - first) == ids(numbered(800))[first:]


@pytest.mark.parametrize("before", [0, 700])
async def test_each_message_of_eight_writers_is_seen_once(new_store, store, before):
    async def write(prefix):
        writer, messages = new_store(), numbered(50, prefix)
        for start in range(0, 50, 2):
            await writer.append_messages("t", messages[start : start + 2])

    await store.save_history("t", numbered(before, "old"))
    events = follow(new_store(window=4))
    await take(events, min(before, 4))
    seen, *_ = await gather(take(events, 400), *map(write, "abcdefgh"))
    assert len(seen) == 400
    for prefix in "abcdefgh":
        assert [one for one in seen if one[0] == prefix] == ids(numbered(50, prefix))


async def test_a_burst_larger_than_the_window_is_seen_whole(new_store, store):
    events = follow(new_store(window=4))
    assert await take(events, 0) == []
    await store.save_history("t", numbered(2300))
    assert await take(events, 2300) == ids(numbered(2300))


@pytest.mark.parametrize("joins_late", [False, True])
async def test_messages_far_below_the_highest_index_are_seen(store, raw, joins_late):
    await store.save_history("t", numbered(3))
    events = follow(store)
    if not joins_late:
        await take(events, 3)
    strand_rows(raw, "t", ids(numbered(1500, "s")))
    assert (await take(events, 200 if joins_late else 1500))[-1] == "s1500"
    for prefix in "ab":
        await store.append_messages("t", numbered(2, prefix))
        assert await take(events, 2) == [f"{prefix}1", f"{prefix}2"]


async def test_messages_are_seen_when_the_count_falls_far_back_between_polls(
    store, server, workspace
):
    await store.save_history("t", numbered(1200))
    events = follow(store)
    await take(events, 200)
    set_count(server, workspace, 10)
    await store.append_messages("t", numbered(300, "n"))
    assert await take(events, 300) == ids(numbered(300, "n"))


async def test_a_removal_anywhere_in_a_large_window_is_reported(new_store, store):
    await store.save_history("t", numbered(900))
    events = follow(new_store(window=800))
    await take(events, 800)
    await store.remove_messages("t", ["m101"])
    assert await take(events, 1) == ["-m101"]


async def test_a_second_copy_of_a_message_is_no_event(store, raw):
    append_raw(raw, "t", foreign_row("a"))
    events = follow(store)
    assert await take(events, 1) == ["a"]
    append_raw(raw, "t", foreign_row("a"), foreign_row("b"))
    assert await take(events, 1) == ["b"]
    await store.remove_messages("t", ["a"])
    assert await take(events, 1) == ["-a"]


@pytest.mark.parametrize("method", ["delete_history", "delete_thread"])
@pytest.mark.parametrize("count", [3, 700])
async def test_a_clear_or_a_delete_is_reported_and_following_goes_on(
    new_store, store, method, count
):
    await store.save_history("t", numbered(count))
    events = follow(new_store(window=None))
    shown = await take(events, count)
    await getattr(store, method)("t")
    assert await take(events, count) == [f"-{one}" for one in shown]
    await store.save_history("t", numbered(2))
    assert await take(events, 2) == ["m1", "m2"]


async def test_a_follower_forgets_old_rows_without_repeating_them(store, raw, monkeypatch):
    monkeypatch.setattr(internals, "REMEMBERED_MESSAGES", 40)
    events = follow(store)
    await take(events, 0)
    await store.save_history("t", numbered(900))
    await take(events, 900)
    strand_rows(raw, "t", ["s1"])
    assert await take(events, 1) == ["s1"]
    assert len(events._shown._notes) == 200


async def test_an_undecodable_row_ends_following_unless_it_is_skipped(store, raw):
    await store.save_history("t", numbered(1))
    strict, lenient = follow(store), follow(store, skip_unreadable=True)
    assert await take(strict, 1) == await take(lenient, 1) == ["m1"]
    append_raw(raw, "t", {"role": "user", "content": '[{"a": 1}]'})
    await store.save_history("t", numbered(2))
    assert await take(lenient, 1) == ["m2"]
    with pytest.raises(UnreadableMessageError):
        await take(strict, 1)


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


@pytest.mark.parametrize(
    ("status", "kind"), [(401, AuthenticationError), (403, PermissionDeniedError)]
)
async def test_following_ends_on_an_error_that_will_not_pass(new_store, status, kind):
    transport = Scripted(reply(503, b""), reply(429, b""), reply(status, {"detail": "no"}))
    with pytest.raises(kind):
        await anext(follow(new_store(transport)))
    assert len(transport.requests) == 3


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
