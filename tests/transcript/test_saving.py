import gc
import json
import sys

import attrs
import pytest

from memorylayer_client import (
    ChatMessage,
    PayloadTooLargeError,
    SaveResult,
    StaleHistoryError,
    ToolCallPart,
)
from memorylayer_client.testing import FaultyTransport
from tests.support import (
    Via,
    append_raw,
    foreign_row,
    gather,
    ids,
    is_about_rows,
    is_append,
    is_write,
    numbered,
    reply,
    stored_ids,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def recorder(transport):
    return FaultyTransport(transport)


def rebuilt(messages):
    return [ChatMessage.from_dict(message.to_dict()) for message in messages]


@pytest.mark.parametrize("warmed_by", ["save", "load", "both"])
@pytest.mark.parametrize("prepare", [list, rebuilt])
async def test_a_warm_turn_is_an_append_and_a_read(new_store, recorder, warmed_by, prepare):
    store, history = new_store(recorder), numbered(450)
    await (new_store() if warmed_by == "load" else store).save_history("t", history)
    if warmed_by != "save":
        window = await store.load_history("t")
        history = window if warmed_by == "load" else history
    for turn in "ab":
        recorder.requests.clear()
        history += numbered(2, turn)
        assert await store.save_history("t", prepare(history)) == SaveResult(
            (f"{turn}1", f"{turn}2")
        )
        request, _ = filter(is_about_rows, recorder.requests)
        assert len(json.loads(request.body)["messages"]) == 2


async def test_a_turn_stays_warm_while_many_other_threads_are_used(new_store, recorder):
    await new_store().save_history("t", numbered(5))
    store = new_store(recorder)
    history = await store.load_history("t")
    await gather(*[store.load_history(f"other{n}") for n in range(100)])
    recorder.requests.clear()
    await store.save_history("t", history + numbered(1, "n"))
    assert sum(map(is_about_rows, recorder.requests)) == 2


async def test_a_transcript_that_is_built_anew_each_turn_stays_warm_too(new_store, recorder):
    store = new_store(recorder)
    await store.save_history("t", numbered(5))
    await gather(*[store.load_history(f"other{n}") for n in range(40)])
    gc.collect()
    recorder.requests.clear()
    assert await store.save_history("t", numbered(6)) == SaveResult(("m6",))
    assert len(recorder.requests) == 2


async def test_a_save_catches_up_with_thousands_of_others_messages(new_store, store, raw):
    await store.save_history("t", numbered(1))
    append_raw(raw, "t", *map(foreign_row, ids(numbered(2100, "x"))), foreign_row("m2", "text 2"))
    assert await store.save_history("t", numbered(3)) == SaveResult(("m3",))
    assert ids(await new_store().load_history("t", window=3)) == ["x2100", "m2", "m3"]


async def test_a_new_client_that_saves_a_long_thread_again_writes_nothing(new_store, recorder):
    await new_store().save_history("t", numbered(1250))
    store = new_store(recorder)
    await store.load_history("t")
    assert await store.save_history("t", numbered(1250)) == SaveResult()
    assert await new_store(recorder).save_history("t", numbered(1250)) == SaveResult()
    assert not any(map(is_write, recorder.requests))


async def test_a_shorter_transcript_deletes_nothing(store, raw):
    await store.save_history("t", numbered(5))
    await store.save_history("t", numbered(2))
    await store.save_history("t", [])
    assert stored_ids(raw, "t") == ids(numbered(5))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ChatMessage.user("a", id=""), ChatMessage.user("b", id="")], "blank"),
        ([ChatMessage.user("a", id="x"), ChatMessage.user("b", id="x")], "two different.*'x'"),
        ([{"role": "user", "content": "hi"}], "from_dict"),
        (ChatMessage.user("alone"), "must be a list"),
    ],
)
async def test_ids_that_cannot_tell_messages_apart_are_refused(
    new_store, recorder, messages, cause
):
    for method in (new_store(recorder).save_history, new_store(recorder).append_messages):
        with pytest.raises(ValueError, match=cause):
            await method("t", messages)
    assert recorder.requests == []


async def test_an_id_used_again_later_in_a_warm_transcript_is_refused(store):
    history = numbered(3)
    await store.save_history("t", history)
    assert await store.save_history("t", history + history) == SaveResult()
    with pytest.raises(ValueError, match="two different"):
        await store.save_history("t", [*history, ChatMessage.user("other", id="m1")])


@pytest.mark.parametrize("client", ["same", "new", "appending", "cooled"])
async def test_a_change_to_a_stored_message_is_reported(new_store, store, raw, caplog, client):
    call = ToolCallPart(id="c", name="secret_tool")
    await store.save_history("t", [ChatMessage.assistant(call, id="a1")])
    done = [ChatMessage.assistant(attrs.evolve(call, status="completed"), id="a1")]
    other = store if client == "same" else new_store()
    if client == "cooled":
        await other.load_history("t")
        await gather(*[other.load_history(f"other{n}") for n in range(40)])
    save = other.append_messages if client == "appending" else other.save_history
    assert await save("t", done) == SaveResult(changed=("a1",))
    assert stored_ids(raw, "t") == ["a1"]
    assert "['a1'] with other content," in caplog.text
    assert "secret_tool" not in caplog.text


async def test_what_another_kind_of_client_stored_is_not_sent_again(store, raw):
    append_raw(raw, "t", foreign_row("m1", "text 1"))
    assert await store.save_history("t", numbered(2)) == SaveResult(("m2",))
    assert stored_ids(raw, "t") == ["m1", "m2"]


async def test_what_another_store_added_meanwhile_is_not_claimed(new_store, store, raw):
    await store.save_history("t", numbered(1))
    await new_store().save_history("t", numbered(2))
    assert await store.save_history("t", numbered(3)) == SaveResult(("m3",))
    assert stored_ids(raw, "t") == ["m1", "m2", "m3"]


async def test_our_copy_goes_when_another_client_got_there_first(store, raw):
    await store.save_history("t", numbered(1))
    append_raw(raw, "t", foreign_row("m2", "text 2"))
    assert await store.save_history("t", numbered(3)) == SaveResult(("m3",))
    assert stored_ids(raw, "t") == ["m1", "m2", "m3"]


async def test_a_thread_deleted_behind_a_warm_store_is_saved_again_in_order(new_store, store, raw):
    await store.save_history("t", numbered(3))
    await new_store().delete_thread("t")
    assert await store.save_history("t", numbered(5)) == SaveResult(tuple(ids(numbered(5))))
    assert stored_ids(raw, "t") == ids(numbered(5))


async def test_append_is_safe_to_repeat(new_store, recorder, raw):
    store = new_store(recorder)
    assert await store.append_messages("t", numbered(2)) == SaveResult(("m1", "m2"))
    assert sum(map(is_about_rows, recorder.requests)) == 3
    await store.append_messages("t", numbered(300, "filler"))
    assert await new_store().append_messages("t", numbered(3)) == SaveResult(("m3",))
    assert stored_ids(raw, "t") == ["m1", "m2", *ids(numbered(300, "filler")), "m3"]


async def test_append_stores_again_what_another_client_removed(new_store, store, raw):
    await store.save_history("t", numbered(2))
    await new_store().remove_messages("t", ["m2"])
    await store.append_messages("t", numbered(2)[1:])
    assert stored_ids(raw, "t") == ["m1", "m2"]


async def test_removing_takes_every_copy_and_lets_the_message_be_appended_again(store, raw):
    append_raw(raw, "t", foreign_row("m1"), foreign_row("m1"), foreign_row("keep"))
    assert await store.remove_messages("t", ["m1", "absent"]) == ["m1"]
    await store.append_messages("t", numbered(1))
    assert stored_ids(raw, "t") == ["keep", "m1"]
    with pytest.raises(ValueError, match="list of strings"):
        await store.remove_messages("t", "m1")


async def test_clearing_empties_a_long_thread_and_keeps_it(store, stored):
    await store.save_history("t", numbered(1050))
    await store.delete_history("t")
    assert await stored() == []
    assert await store.get_thread("t") is not None
    await store.save_history("t", numbered(2))
    assert await stored() == ["m1", "m2"]


async def test_a_load_that_overlaps_a_clear_does_not_make_a_later_save_skip(transport, new_store):
    async def send(request):
        response = await transport.send(request)
        if ("order", "desc") in request.query and not cleared:
            cleared.append(True)
            await store.delete_history("t")
        return response

    cleared, store = [], new_store(Via(send))
    await new_store().save_history("t", numbered(2))
    history = await store.load_history("t")
    with pytest.raises(StaleHistoryError, match="has been cleared"):
        await store.save_history("t", history)


@pytest.mark.parametrize("limit", [2**20, 100_000])
async def test_large_saves_pass_a_proxys_body_limit(transport, new_store, raw, limit):
    async def send(request):
        if len(request.body) > limit:
            return reply(413, b"<html>Request Entity Too Large</html>")
        appends.extend([request] * is_append(request))
        if is_append(request) and len(appends) == 2:
            return reply(502, b"<html>Bad Gateway</html>")
        return await transport.send(request)

    appends, sent = [], numbered(230, text="x" * 20_000)
    await new_store(Via(send)).save_history("t", sent)
    assert stored_ids(raw, "t") == ids(sent)
    with pytest.raises(PayloadTooLargeError):
        await new_store(Via(send)).append_messages("t", [ChatMessage.user("x" * limit)])


async def test_memory_levels_off_across_ten_thousand_threads(transport, new_store):
    # One real reply, replayed, because 20,000 round trips are slow.
    async def send(request):
        if not request.path.endswith("/messages"):
            return await transport.send(request)
        if request.method not in replies:
            replies[request.method] = await transport.send(request)
        return replies[request.method]

    replies, sizes = {}, []
    store = new_store(Via(send), verify=False, extract_memories=True)
    for n in range(10_001):
        await store.save_history(f"t{n}", numbered(1))
        if n in (0, 2500, 10_000):
            gc.collect()
            sizes.append(sys.getallocatedblocks())
    start, early, late = sizes
    assert late - start < (early - start) * 1.2
