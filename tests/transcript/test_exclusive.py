import contextlib

import pytest

from memorylayer_client import ChatMessage, HttpTransport, MessageRef, SaveResult, StaleHistoryError
from memorylayer_client.testing import FaultyTransport
from tests.support import ONCE, Killed, Via, gather, ids, is_append, is_write, numbered, stored_rows

pytestmark = pytest.mark.anyio


async def wins(store, transcript, thread="t"):
    try:
        await store.save_history(thread, transcript, exclusive=True)
    except StaleHistoryError:
        return False
    return True


def rebuilt(messages):
    return [ChatMessage.from_dict(message.to_dict()) for message in messages]


@pytest.mark.parametrize("before", [0, 3])
async def test_of_racers_exactly_one_wins_whole_and_may_repeat(new_store, store, stored, before):
    for race in range(3):
        thread, history = f"t{race}", numbered(before)
        await store.save_history(thread, history)
        turns = [history + numbered(3, name) for name in "abcdef"]
        won = await gather(*[wins(new_store(), turn, thread) for turn in turns])
        assert sum(won) == 1
        winner = turns[won.index(True)]
        assert await stored(thread) == ids(winner)
        await store.append_messages(thread, numbered(1, "later"))
        assert await new_store().save_history(thread, winner, exclusive=True) == SaveResult()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("before", "new"), [(0, 2), (3, 2), (1100, 150)])
async def test_it_takes_three_requests(new_store, meter, before, new, warm):
    store = new_store(meter)
    await (store if warm else new_store()).save_history("t", numbered(before))
    meter.reset()
    result = await store.save_history("t", numbered(before) + numbered(new, "n"), exclusive=True)
    assert result == SaveResult(tuple(ids(numbered(new, "n"))))
    assert len(meter.requests) == 3


CHANGES = {
    "'x1' has been added": lambda other: other.append_messages("t", numbered(1, "x")),
    "'m1' is stored with other content": lambda other: other.update_message(
        "t", ChatMessage.user("new", id="m1")
    ),
    "'m2' is no longer in it": lambda other: other.replace_messages("t", ["m2"], numbered(1, "r")),
    "'m3' is no longer in it": lambda other: other.remove_messages("t", ["m3"]),
    "has been cleared": lambda other: other.delete_history("t"),
    "has been deleted": lambda other: other.delete_thread("t"),
    "'edit' has been added": lambda other: other.append_messages(
        "t", [ChatMessage(id="edit", role="user", content="x", ref=MessageRef(edits_id="m2"))]
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.parametrize("saver", ["loaded it", "is new", "got it as JSON"])
async def test_any_change_by_another_makes_it_stale(new_store, store, meter, reason, saver):
    await new_store().save_history("t", numbered(3))
    metered = new_store(meter)
    history = await (store if saver == "is new" else metered).load_history("t")
    await CHANGES[reason](new_store())
    history = rebuilt(history) if saver == "got it as JSON" else history
    meter.reset()
    with pytest.raises(StaleHistoryError, match=reason):
        await metered.save_history("t", history + numbered(1, "n"), exclusive=True)
    assert len(meter.requests) <= 3 and not any(map(is_write, meter.requests))
    assert await wins(metered, await metered.load_history("t") + numbered(1, "n"))


async def test_a_clear_counts_though_the_store_has_read_the_empty_thread_since(store, stored):
    await store.save_history("t", numbered(2))
    history = await store.load_history("t")
    await store.delete_history("t")
    assert await store.load_history("t") == []
    assert not await wins(store, history + numbered(1, "answer"))
    assert await wins(store, numbered(2))
    assert await stored() == ["m1", "m2"]


async def test_a_prompt_with_a_fixed_id_opens_a_cleared_thread_again(store, stored):
    prompt = ChatMessage.system("Be brief.", id="prompt")
    assert await wins(store, [prompt, *numbered(1)])
    await store.delete_history("t")
    assert await wins(store, [prompt, *numbered(1, "n")])
    assert await stored() == ["prompt", "n1"]


async def test_a_summary_or_new_meta_is_no_change(new_store, store):
    await store.save_history("t", numbered(3))
    await new_store().compact("t", "gist", through="m2")
    await new_store().update_message("t", ChatMessage.user("text 1", id="m1", meta={"liked": 1}))
    assert await wins(store, numbered(4))


async def test_a_redelivered_job_with_another_answer_loses(new_store, store):
    assert await wins(store, [*numbered(1), ChatMessage.assistant("one", id="a")])
    assert not await wins(new_store(), [*numbered(1), ChatMessage.assistant("two", id="a")])
    assert not await wins(new_store(), [*numbered(1), ChatMessage.assistant("two", id="b")])


@pytest.mark.parametrize("fault", ["drop", "lose_reply", "delay"])
async def test_a_winner_whose_request_goes_unanswered_still_wins(
    transport, new_store, stored, fault
):
    faulty = FaultyTransport(transport, script=[None, fault], when=is_append)
    store = new_store(faulty)
    await store.save_history("t", numbered(1))
    assert (await store.save_history("t", numbered(3), exclusive=True)).appended == ("m2", "m3")
    await faulty.flush()
    assert await stored() == ids(numbered(3))


@pytest.mark.parametrize("exclusive", [False, True])
async def test_a_writer_between_the_read_and_the_append_wins(
    transport, new_store, store, stored, exclusive
):
    async def send(request):
        if is_append(request):
            await store.save_history("t", numbered(2), exclusive=exclusive)
        return await transport.send(request)

    await store.save_history("t", numbered(1))
    assert not await wins(new_store(Via(send), retry=ONCE), numbered(1) + numbered(2, "n"))
    assert await stored() == ["m1", "m2"]


async def test_a_late_delete_of_the_last_winner_spares_the_next(transport, new_store, stored):
    faulty = FaultyTransport(
        transport, script=["delay"], delay_by=100, when=lambda request: request.method == "DELETE"
    )
    await new_store().save_history("t", numbered(1))
    assert await wins(new_store(), numbered(2))
    await new_store(faulty).remove_messages("t", ["m2"])
    assert await wins(new_store(), numbered(1) + numbered(1, "n"))
    await faulty.flush()
    assert await stored() == ["m1", "n1"]


@pytest.mark.parametrize("saver", ["loaded it", "is new", "got it as JSON"])
async def test_it_does_not_undo_anothers_update(new_store, store, seen, saver):
    await new_store().save_history("t", numbered(2))
    history = await store.load_history("t")
    await new_store().update_message("t", ChatMessage.user("redacted", id="m1"))
    history = rebuilt(history) if saver == "got it as JSON" else history
    store = new_store() if saver == "is new" else store
    with pytest.raises(StaleHistoryError, match="'m1' is stored with other content"):
        await store.save_history("t", history + numbered(1, "n"), update=True, exclusive=True)
    assert [message.text for message in await seen()] == ["redacted", "text 2"]


async def test_of_two_exclusive_updates_one_wins(transport, new_store, store, seen):
    def rewrite(writer, text):
        return writer.save_history(
            "t", [ChatMessage.user(text, id="m1")], update=True, exclusive=True
        )

    async def send(request):
        if is_append(request):
            await rewrite(store, "first")
        return await transport.send(request)

    await store.save_history("t", numbered(1))
    with pytest.raises(StaleHistoryError):
        await rewrite(new_store(Via(send)), "second")
    assert [message.text for message in await seen()] == ["first"]


async def test_it_can_update_as_well(store, seen):
    await store.save_history("t", numbered(2))
    edited = [*numbered(1), ChatMessage.user("goes on", id="m2"), *numbered(1, "n")]
    result = await store.save_history("t", edited, update=True, exclusive=True)
    assert result == SaveResult(("n1",), updated=("m2",))
    assert [message.text for message in await seen()] == ["text 1", "goes on", "text 1"]


@pytest.mark.parametrize("loaded", ["before it", "while it was early", "after its writer died"])
async def test_a_turn_that_a_slow_replica_sorts_early_is_not_taken_twice(
    postgresql, new_store, seen, loaded
):
    async def dies_before_its_repair(request):
        if is_append(request) and sent and loaded != "while it was early":
            raise Killed
        if is_append(request) and sent:
            history.extend(await second.load_history("t"))
        sent.extend([request] * is_append(request))
        return await slow.send(request)

    async with (
        HttpTransport(postgresql.replicas[0].url) as slow,
        HttpTransport(postgresql.replicas[1].url) as fast,
    ):
        with postgresql.skewed(1.5):
            second, sent = new_store(fast), []
            await second.save_history("t", numbered(2))
            history = await second.load_history("t") if loaded == "before it" else []
            with contextlib.suppress(Killed):
                await new_store(Via(dies_before_its_repair)).save_history(
                    "t", numbered(3), exclusive=loaded != "before it"
                )
            history = history or await second.load_history("t")
            assert history[-1].id == "m2"
            assert not await wins(second, history + numbered(1, "again"))
            if loaded == "before it":  # Its next try sees the turn, early, and moves it.
                assert not await wins(second, await second.load_history("t") + numbered(1, "again"))
            assert await wins(second, await second.load_history("t") + numbered(1, "n"))
    assert ids(await seen()) == ["m1", "m2", "m3", "n1"]


@pytest.mark.parametrize("lost", ["n1", "n2", "n1, and the worker"])
async def test_a_turn_that_a_rollback_tore_is_made_whole(
    transport, new_store, store, raw, seen, lost
):
    async def send(request):
        response = await transport.send(request)
        if is_append(request) and torn:
            row = stored_rows(raw, "t")[int(torn.pop()[1])]
            raw.delete(f"/v1/threads/t/messages/{row['id']}")
            assert await wins(store, await store.load_history("t") + numbered(1, "x"))
            if "worker" in lost:
                raise Killed
        return response

    await store.save_history("t", numbered(1))
    torn, turn = [lost], numbered(1) + numbered(2, "n")
    with contextlib.suppress(Killed):
        assert await wins(new_store(Via(send)), turn)
    assert await wins(new_store(), turn)
    assert ids(await seen()) == ["m1", "n1", "n2", "x1"]
