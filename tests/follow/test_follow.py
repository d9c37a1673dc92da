import contextlib
import itertools
import json
import sqlite3

import anyio
import attrs
import pytest

from memorylayer_client import (
    AuthenticationError,
    MessageAdded,
    MessageRemoved,
    MessageUpdated,
    PermissionDeniedError,
    Store,
    UnreadableMessageError,
)
from memorylayer_client._follow import follower as internals
from tests.follow.support import delete_plainly, follow, take
from tests.support import (
    Scripted,
    Via,
    append_raw,
    foreign_row,
    ids,
    numbered,
    reply,
    strand_rows,
)

pytestmark = pytest.mark.anyio


def set_count(server, workspace, count):
    """Do to the database what a slow append does when it finishes after many others."""
    with contextlib.closing(sqlite3.connect(server.database)) as database, database:
        database.execute(
            "UPDATE chat_threads SET message_count = ? WHERE workspace_id = ?", (count, workspace)
        )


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


async def test_a_burst_larger_than_the_window_is_seen_whole(new_store, store):
    events = follow(new_store(window=4))
    assert await take(events, 0) == []
    await store.save_history("t", numbered(1300))
    assert await take(events, 1300) == ids(numbered(1300))


@pytest.mark.parametrize("joins_late", [False, True])
@pytest.mark.sqlite_only("it leaves rows of a refused batch")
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


@pytest.mark.sqlite_only("it changes SQLite's tables")
async def test_messages_are_seen_when_the_count_falls_far_back_between_polls(
    store, server, workspace
):
    await store.save_history("t", numbered(1200))
    events = follow(store)
    await take(events, 200)
    set_count(server, workspace, 10)
    await store.append_messages("t", numbered(300, "n"))
    assert await take(events, 300) == ids(numbered(300, "n"))


async def test_a_removal_anywhere_in_a_large_window_is_reported(new_store, store, raw):
    await store.save_history("t", numbered(900))
    events = follow(new_store(window=800))
    await take(events, 800)
    await store.remove_messages("t", ["m101"])
    assert await take(events, 1) == ["-m101"]
    delete_plainly(raw, "t", "m102")
    assert await take(events, 1) == ["-m102"]


async def test_a_second_copy_of_a_message_is_no_event(store, raw):
    append_raw(raw, "t", foreign_row("a"))
    events = follow(store)
    assert await take(events, 1) == ["a"]
    append_raw(raw, "t", foreign_row("a"), foreign_row("b"))
    assert await take(events, 1) == ["b"]
    await store.remove_messages("t", ["a"])
    assert await take(events, 1) == ["-a"]


@pytest.mark.parametrize(
    ("method", "count"), [("delete_history", 30), ("delete_thread", 3), ("delete_thread", 700)]
)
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


@pytest.mark.sqlite_only("it needs a row that only SQLite accepts")
async def test_an_undecodable_row_ends_following_unless_it_is_skipped(store, raw):
    await store.save_history("t", numbered(1))
    strict, lenient = follow(store), follow(store, skip_unreadable=True)
    assert await take(strict, 1) == await take(lenient, 1) == ["m1"]
    append_raw(raw, "t", {"role": "user", "content": '[{"a": 1}]'})
    await store.save_history("t", numbered(2))
    assert await take(lenient, 1) == ["m2"]
    with pytest.raises(UnreadableMessageError):
        await take(strict, 1)


@pytest.mark.parametrize(
    ("status", "kind"), [(401, AuthenticationError), (403, PermissionDeniedError)]
)
async def test_following_ends_on_an_error_that_will_not_pass(new_store, status, kind):
    transport = Scripted(reply(503, b""), reply(429, b""), reply(status, {"detail": "no"}))
    with pytest.raises(kind):
        await anext(follow(new_store(transport)))
    assert len(transport.requests) == 3


async def test_an_update_is_a_kind_of_addition_and_its_cursor_is_no_part_of_its_value(store):
    [old, _] = sent = numbered(2)
    await store.save_history("t", sent)
    events = follow(store)
    await take(events, 2)
    await store.update_message("t", new := attrs.evolve(old, meta={"rating": 5}))
    event = await anext(events)
    assert event == MessageUpdated(new) != MessageAdded(new)
    assert isinstance(event, MessageAdded)
    assert event.cursor
    assert MessageUpdated.__match_args__ == ("message",)
    assert MessageRemoved.__match_args__ == ("message_id",)
    assert await take(events, 0) == []


async def test_an_update_from_before_the_window_is_no_event(new_store, store):
    await store.save_history("t", sent := numbered(40))
    events = follow(new_store(window=4))
    await take(events, 4)
    for message in (sent[0], sent[35], sent[36]):
        await store.update_message("t", attrs.evolve(message, content="new"))
    assert await take(events, 1) == ["~m37"]


async def test_a_replacement_is_reported_though_its_writer_never_tidies(
    transport, new_store, store
):
    async def never_deletes(request):
        return reply(403, b"") if request.method == "DELETE" else await transport.send(request)

    await store.save_history("t", numbered(3))
    events = follow(store)
    await take(events, 3)
    with pytest.raises(PermissionDeniedError):
        await new_store(Via(never_deletes)).replace_messages("t", ["m2", "m3"], numbered(1, "n"))
    assert await take(events, 3) == ["-m2", "-m3", "n1"]
    await store.replace_messages("t", ["n1"], [])
    assert await take(events, 1) == ["-n1"]


async def test_a_message_put_before_others_has_those_reported_again(new_store, store):
    sent = numbered(4)
    await store.save_history("t", sent[:1])
    await store.append_messages("t", sent[2:])
    events = follow(store)
    assert await take(events, 3) == ["m1", "m3", "m4"]
    await new_store().save_history("t", sent)
    assert await take(events, 5) == ["-m4", "-m3", "m2", "m3", "m4"]
    assert await store.load_history("t") == sent


@pytest.mark.sqlite_only("only SQLite answers so, beside a rollback")
@pytest.mark.parametrize("lie", ["no thread", "short page"])
@pytest.mark.parametrize("at_first", [True, False])
async def test_one_false_reply_changes_nothing(transport, new_store, store, lie, at_first):
    async def send(request):
        response = await transport.send(request)
        if not lies:
            return response
        if lies.pop() == "no thread":
            return reply(404, {"detail": "Thread t not found"})
        page = json.loads(response.body)
        return reply(200, page | {"messages": page["messages"][: 2 * at_first]})

    await store.save_history("t", numbered(30))
    lies = [lie] * at_first
    events = follow(new_store(Via(send), window=4))
    assert await take(events, 4) == ["m27", "m28", "m29", "m30"]
    lies += [lie] * (not at_first)
    assert await take(events, 0) == []
    assert not lies


async def test_a_thread_made_anew_between_polls_is_seen_from_its_start(new_store, store):
    await store.save_history("t", numbered(40))
    events = follow(new_store(window=2))
    await take(events, 2)
    await store.delete_thread("t")
    await store.save_history("t", numbered(50, "n"))
    assert await take(events, 52) == ["-m39", "-m40", *ids(numbered(50, "n"))]


async def test_a_thread_made_anew_with_as_many_rows_is_told_from_the_old_one(store, raw):
    await store.save_history("t", numbered(3))
    events = follow(store)
    await take(events, 3)
    await store.delete_thread("t")
    await store.save_history("t", numbered(3, "n"))
    delete_plainly(raw, "t", "n3")
    assert await take(events, 5) == ["-m1", "-m2", "-m3", "n1", "n2"]


async def test_one_plain_delete_has_every_remembered_message_checked(new_store, store, raw):
    events = follow(new_store(window=4))
    await take(events, 0)
    await store.save_history("t", sent := numbered(900))
    await take(events, 900)
    await store.update_message("t", attrs.evolve(sent[1], content="new"))
    assert await take(events, 1) == ["~m2"]
    delete_plainly(raw, "t", "m1", "m900")
    assert await take(events, 2) == ["-m1", "-m900"]


@pytest.mark.sqlite_only("it leaves rows of a refused batch")
async def test_old_messages_are_forgotten_and_not_repeated(new_store, store, raw, monkeypatch):
    monkeypatch.setattr(internals, "REMEMBERED_MESSAGES", 40)
    events = follow(new_store(window=4))
    await take(events, 0)
    await store.save_history("t", numbered(900))
    await take(events, 900)
    strand_rows(raw, "t", ["s1"])
    assert await take(events, 1) == ["s1"]
    assert await take(events, 0, quiet=6) == []
    assert len(events._reported._versions) == 40
    assert len(events._poller.reader.state.copy.rows) < 900


@pytest.mark.parametrize("options", [{"cursor": b"x"}, {"interval": 0}, {"interval": 1}])
async def test_bad_options_are_refused_at_the_call(store, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        store.follow("t", **options)


async def test_a_copy_of_an_old_message_stays_no_event_once_the_first_is_out_of_sight(
    new_store, store, raw
):
    append_raw(raw, "t", foreign_row("a"), foreign_row("b"))
    events = follow(new_store(window=1))
    assert await take(events, 1) == ["b"]
    await store.append_messages("t", numbered(300))
    append_raw(raw, "t", foreign_row("a"))
    await store.append_messages("t", numbered(650, "n"))
    assert await take(events, 950) == [*ids(numbered(300)), *ids(numbered(650, "n"))]
    assert await take(events, 0, quiet=6) == []
    assert not events._poller.reader.state.copy.is_whole


@pytest.mark.sqlite_only("it changes SQLite's tables")
async def test_a_clock_that_is_set_back_hides_no_message(new_store, store, server, workspace):
    await store.save_history("t", numbered(6))
    with contextlib.closing(sqlite3.connect(server.database)) as database, database:
        database.execute(
            "UPDATE chat_messages SET created_at = '2999-01-01T00:00:00+00:00' "
            "WHERE workspace_id = ?",
            (workspace,),
        )
    events = follow(new_store(window=1))
    cursor = (await anext(events)).cursor
    await new_store().append_messages("t", numbered(2, "n"))
    assert await take(events, 2) == ["n1", "n2"]
    assert await take(follow(store, cursor=cursor), 2) == ["n1", "n2"]


async def test_a_follower_catches_up_although_no_two_requests_in_a_row_succeed(
    transport, new_store, store
):
    async def every_other(request):
        if next(numbers) % 2:
            return reply(503, {})
        return await transport.send(request)

    numbers = itertools.count()
    await store.save_history("t", sent := numbered(20))
    events = follow(new_store(Via(every_other)))
    assert await take(events, 20) == ids(sent)
    await store.remove_messages("t", ["m3"])
    await store.update_message("t", attrs.evolve(sent[9], content="edited"))
    await store.append_messages("t", numbered(1, "n"))
    assert await take(events, 3) == ["-m3", "~m10", "n1"]


async def test_a_long_outage_is_logged_once_and_costs_one_request_a_poll(caplog):
    down = Scripted(reply(503, {}))
    with anyio.move_on_after(100):
        await anext(follow(Store(down, workspace="w")))
    assert 50 < len(down.requests) < 60
    assert [record.levelname for record in caplog.records] == ["WARNING"]
