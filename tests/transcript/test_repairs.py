"""Saves beside deletes, rollbacks and late requests, on the real server."""

import json
import sqlite3
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from memorylayer_client import (
    ChatMessage,
    NotFoundError,
    Retry,
    SaveResult,
    ToolCallPart,
    TransportError,
)
from memorylayer_client.testing import FaultyTransport
from tests.support import (
    ONCE,
    Killed,
    Via,
    append_raw,
    dying,
    foreign_row,
    gather,
    ids,
    is_append,
    numbered,
    reply,
    stored_rows,
    strand_rows,
)

pytestmark = pytest.mark.anyio

REFUSED = reply(500, {"detail": "Failed to append messages"})


def is_delete(request):
    return request.method == "DELETE" and "/ml" in request.path


def late_delete(transport):
    return FaultyTransport(transport, script=["delay"], delay_by=1000, when=is_delete)


async def test_a_repairs_delete_that_lands_late_loses_nothing(transport, new_store, stored):
    faulty = late_delete(transport)
    store = new_store(faulty)
    await new_store().save_history("t", numbered(5)[3:])
    await store.save_history("t", numbered(5))
    await faulty.flush()
    await store.save_history("t", numbered(6))
    assert faulty.faults["delay"] == 1
    assert await stored() == ids(numbered(6))


@pytest.mark.parametrize("gave_up", [False, True])
async def test_a_message_saved_again_outlives_its_late_delete(
    transport, new_store, stored, gave_up
):
    faulty = late_delete(transport)
    store = new_store(faulty, **{"retry": ONCE} if gave_up else {})
    await store.save_history("t", numbered(2))
    if gave_up:
        with pytest.raises(TransportError):
            await store.remove_messages("t", ["m2"])
    else:
        assert await store.remove_messages("t", ["m2"]) == ["m2"]
    await store.append_messages("t", numbered(2))
    await faulty.flush()
    assert await stored() == ["m1", "m2"]


async def test_a_thread_deleted_between_two_batches_is_saved_whole(transport, new_store, stored):
    async def send(request):
        appends.extend([request] * is_append(request))
        if len(appends) == 2 and is_append(request):
            await new_store().delete_thread("t")
        return await transport.send(request)

    appends, store = [], new_store(Via(send))
    assert await store.save_history("t", numbered(150)) == SaveResult(tuple(ids(numbered(150))))
    assert await store.save_history("t", numbered(150)) == SaveResult()
    assert await stored() == ids(numbered(150))


@pytest.mark.parametrize("repeated_by", ["the same Store", "a new one"])
async def test_a_failed_save_to_a_deleted_thread_is_put_in_order(
    transport, new_store, stored, repeated_by
):
    faulty = FaultyTransport(transport, script=[None, "lose_reply"], when=is_append)
    store = new_store(faulty, retry=ONCE)
    await store.save_history("t", numbered(4))
    await new_store().delete_thread("t")
    with pytest.raises(TransportError):
        await store.save_history("t", numbered(5))
    store = store if repeated_by == "the same Store" else new_store()
    assert (await store.save_history("t", numbered(5))).misplaced == ()
    assert await stored() == ids(numbered(5))


@pytest.mark.parametrize("noticed_by", ["verify", "a load", "a save with nothing new"])
async def test_a_thread_refilled_to_the_same_count_gets_the_whole_transcript(
    new_store, stored, noticed_by
):
    store, other = new_store(verify=noticed_by == "verify"), new_store()
    await store.save_history("t", numbered(3))
    await other.delete_thread("t")
    await other.save_history("t", numbered(3, "x"))
    if noticed_by == "a load":
        await store.load_history("t")
    elif noticed_by != "verify":
        await store.save_history("t", numbered(3))
    await store.save_history("t", numbered(4))
    assert await stored() == ids(numbered(3, "x") + numbered(4))


@pytest.mark.parametrize("failures", [1, 2, 3, 4, 5])
async def test_passing_failures_are_waited_out_under_the_usual_row_id(
    transport, new_store, stored, monkeypatch, failures
):
    async def send(request):
        appends.extend([request] * is_append(request))
        failing = is_append(request) and len(appends) <= failures
        return REFUSED if failing else await transport.send(request)

    async def sleep(seconds):
        waits.append(seconds)

    await new_store().save_history("t", numbered(1, "old"))
    appends, waits = [], []
    with monkeypatch.context() as patches:
        patches.setattr(anyio, "sleep", sleep)
        result = await new_store(Via(send), retry=Retry()).append_messages("t", numbered(2))
    assert result == SaveResult(("m1", "m2"))
    assert len([wait for wait in waits if 0.05 <= wait <= 1]) >= failures
    await new_store().append_messages("t", numbered(2))
    assert await stored() == ["old1", "m1", "m2"]


@pytest.mark.parametrize("method", ["save_history", "append_messages"])
@pytest.mark.parametrize("then", ["nothing", "a lost reply", "a false 404", "death"])
async def test_a_batch_that_lost_its_first_row_is_put_in_order(
    transport, new_store, raw, stored, method, then
):
    async def send(request):
        if hiding and request.method == "GET":
            return reply(404, {"detail": f"Thread {hiding.pop()} not found"})
        response = await transport.send(request)
        if is_append(request) and armed and armed.pop():
            raw.delete(f"/v1/threads/t/messages/{json.loads(request.body)['messages'][0]['id']}")
            hiding.extend("t" * (then == "a false 404"))
            if then in ("a lost reply", "death"):
                raise Killed if then == "death" else TransportError("lost")
        return response

    armed, hiding, store = [], [], new_store(Via(send), verify=True)
    await store.save_history("t", numbered(3))
    armed.append(True)
    messages = numbered(6)[0 if method == "save_history" else 3 :]
    if then == "death":
        with pytest.raises(Killed):
            await getattr(store, method)("t", messages)
    assert (await getattr(store, method)("t", messages)).misplaced == ()
    assert await stored() == ids(numbered(6))


async def test_a_repair_that_is_killed_at_any_request_loses_nothing(transport, new_store, seen):
    for after in range(1, 8):
        thread = f"t{after}"
        await new_store().save_history(thread, numbered(5)[3:])
        try:
            await new_store(dying(transport, after)).save_history(thread, numbered(5))
        except Killed:
            assert ids(await seen(thread)) in (["m4", "m5"], ids(numbered(5)))
        await new_store().save_history(thread, numbered(5))
        assert ids(await seen(thread)) == ids(numbered(5))


async def test_a_message_that_cannot_have_its_place_is_named(store, stored, caplog):
    await store.save_history("t", numbered(2))
    transcript = [ChatMessage.system("Be brief.", id="s"), *numbered(3)]
    assert await store.save_history("t", transcript) == SaveResult(("s", "m3"), misplaced=("s",))
    assert "holds ['s'] later than the transcript" in caplog.text
    assert await store.save_history("t", transcript) == SaveResult(misplaced=("s",))
    assert await stored() == ["m1", "m2", "s", "m3"]


async def test_a_new_transcript_saved_after_a_clear_is_in_order(new_store, store, stored):
    await store.save_history("t", numbered(2))
    await new_store().delete_history("t")
    for end in (3, 4):
        await store.save_history("t", numbered(end))
    assert await new_store().save_history("t", numbered(5)) == SaveResult(("m5",))
    assert await stored() == ids(numbered(5))


async def test_a_stored_order_is_never_changed_to_suit_a_transcript(store, stored):
    await store.save_history("t", numbered(2))
    assert await store.save_history("t", numbered(2)[::-1]) == SaveResult(misplaced=("m2",))
    assert await stored() == ["m1", "m2"]


def set_count(server, workspace, count):
    with sqlite3.connect(server.database, timeout=30) as database:
        query = "UPDATE chat_threads SET message_count = ? WHERE workspace_id = ?"
        database.execute(query, (count, workspace))
    database.close()


@pytest.fixture
async def overlapped(server, workspace, store, raw, anyio_backend):
    """A batch of 25, and a later message that got its first index. The batch finished last."""
    await store.save_history("t", numbered(30))
    append_raw(raw, "t", *map(foreign_row, ids(numbered(25, "b"))))
    set_count(server, workspace, 30)
    append_raw(raw, "t", foreign_row("single"))
    set_count(server, workspace, 55)
    return [*ids(numbered(30) + numbered(25, "b")), "single"]


@pytest.mark.sqlite_only("it changes SQLite's tables")
async def test_a_window_ends_with_a_message_that_an_overlap_put_far_down(new_store, overlapped):
    for size in (1, 10, 26, 27):
        assert ids(await new_store().load_history("t", window=size)) == overlapped[-size:]
    page = await new_store().messages("t", page_size=10, newest_first=True).page()
    assert ids(page.items) == overlapped[:-11:-1]


@pytest.mark.parametrize("removed", ["b1", "single"])
@pytest.mark.sqlite_only("it changes SQLite's tables")
async def test_removing_a_message_that_shared_an_index_moves_no_other(
    new_store, overlapped, seen, removed
):
    await new_store().remove_messages("t", [removed])
    assert ids(await seen()) == [name for name in overlapped if name != removed]


def shift_times(server, workspace, seconds):
    """As if the server's clock had been that far ahead until now."""
    with sqlite3.connect(server.database, timeout=30) as database:
        query = "SELECT id, created_at FROM chat_messages WHERE workspace_id = ?"
        for name, text in database.execute(query, (workspace,)).fetchall():
            time = (datetime.fromisoformat(text) + timedelta(seconds=seconds)).isoformat()
            database.execute("UPDATE chat_messages SET created_at = ? WHERE id = ?", (time, name))
    database.close()


@pytest.mark.parametrize("seconds", [1.9, 3600])
@pytest.mark.sqlite_only("it changes SQLite's tables")
async def test_a_clock_that_steps_back_does_not_reorder(
    server, workspace, new_store, seen, seconds
):
    await new_store().save_history("t", numbered(3))
    shift_times(server, workspace, seconds)
    store = new_store()
    for end in (5, 6):
        assert (await store.save_history("t", numbered(end))).misplaced == ()
    assert ids(await seen()) == ids(numbered(6))


async def test_no_window_has_a_result_whose_call_is_cut_off_whatever_lies_between(store):
    call = ChatMessage.assistant(ToolCallPart(id="c", name="f"))
    sent = [*numbered(30), call, *numbered(20, "news"), ChatMessage.tool("c", 1), *numbered(2, "z")]
    await store.save_history("t", sent)
    for size in (1, 2, 3, 4, 23, 24, 25):
        expected = sent[-size:] if size < 3 or size > 23 else sent[-2:]
        assert await store.load_history("t", window=size) == expected


async def test_a_result_that_never_had_a_call_does_not_shorten_a_window(store):
    sent = [*numbered(30), ChatMessage.tool("elsewhere", 1), *numbered(2, "z")]
    await store.save_history("t", sent)
    assert await store.load_history("t", window=5) == sent[-5:]


async def test_of_two_stores_that_remove_one_message_one_reports_it(new_store, store):
    await store.save_history("t", numbered(6))
    for name in ids(numbered(6)):
        reports = await gather(*[new_store().remove_messages("t", [name]) for _ in range(2)])
        assert sorted(reports) == [[], [name]]


@pytest.mark.parametrize("distance", [150, 600])
async def test_removing_finds_the_copies_that_go_leaves_far_apart(store, raw, distance):
    rows = list(map(foreign_row, ids(numbered(distance))))
    append_raw(raw, "t", *rows)
    append_raw(raw, "t", *(rows if distance == 150 else [*rows[-20:], rows[0]]))
    assert await store.remove_messages("t", ["m1"]) == ["m1"]
    assert ids(await store.load_history("t", window=None)) == ids(numbered(distance))[1:]


@pytest.mark.sqlite_only("it leaves rows of a refused batch")
async def test_rows_that_another_writer_stranded_are_committed_before_they_count(
    new_store, raw, meter
):
    await new_store().save_history("t", numbered(1, "old"))
    strand_rows(raw, "t", ["m1"])
    sent = [*numbered(1, "old"), ChatMessage.user("text", id="m1")]
    assert await new_store(meter).save_history("t", sent) == SaveResult()
    assert [request.method for request in meter.requests] == ["GET", "DELETE", "GET"]
    assert len(stored_rows(raw, "t")) == 2


@pytest.mark.both_editions
@pytest.mark.parametrize("write", ["save_history", "append_messages"])
async def test_saving_to_an_expired_thread_says_so(new_store, meter, raw, write):
    past = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    thread = raw.post("/v1/threads", json={"expires_at": past}).json()["thread"]["id"]
    store = new_store(meter)
    with pytest.raises(NotFoundError, match=r"thread expired at .* delete it"):
        await getattr(store, write)(thread, numbered(1))
    assert sum(map(is_append, meter.requests)) == 2
    await store.delete_thread(thread)
    assert (await store.save_history(thread, numbered(1))).appended == ("m1",)


@pytest.mark.parametrize("attempts", [1, 3])
async def test_one_retry_budget_covers_a_whole_call(transport, new_store, attempts):
    faulty = FaultyTransport(transport, script=[None], drop=1)
    with pytest.raises(TransportError):
        await new_store(faulty, retry=Retry(attempts=attempts, initial_delay=0)).save_history(
            "t", numbered(1)
        )
    assert faulty.faults["drop"] == attempts


async def test_a_long_save_earns_a_new_budget_with_each_batch(transport, new_store, raw):
    faulty = FaultyTransport(transport, script=["drop", None] * 4, when=is_append)
    store = new_store(faulty, retry=Retry(attempts=2, initial_delay=0))
    assert len((await store.save_history("t", numbered(400))).appended) == 400
