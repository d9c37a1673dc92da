"""Single decisions of the plan and the loop, on a model whose commits and rollbacks are at hand."""

import json

import anyio
import attrs
import pytest
import trio.testing

from memorylayer_client import ChatMessage, Request, Retry, StaleHistoryError, Store, TransportError
from memorylayer_client._transcript.rows.row import row_id
from memorylayer_client._transcript.write import loop
from memorylayer_client._transcript.write.plan import next_step
from tests.simulator.network import DirectTransport, finish
from tests.support import Killed, foreign_row, ids, is_append, numbered, reply

pytestmark = pytest.mark.anyio

# With no text open to the server's LLM, every counted request is about the thread's rows.
ONLY_ROWS = {"workspace": "w", "extract_memories": False}


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


class Wire:
    """`before["POST 2"]` runs before that request, and may give the reply in the model's stead."""

    def __init__(self):
        self.server = DirectTransport(pace=5)
        self.model, self.other = self.server.model, Store(self.server, **ONLY_ROWS)
        self.start()

    def start(self, **before):
        self.requests, self.before = [], before

    def store(self, **options):
        return Store(self, **ONLY_ROWS, **options)

    async def send(self, request):
        if request.path.startswith("/v1/threads/user/"):  # It asks who is calling, once.
            return self.server.answer(request)
        self.requests.append(request)
        assert len(self.requests) < 500
        number = sum(one.method == request.method for one in self.requests)
        hook = self.before.get(f"{request.method}_{number}")
        answer = await hook(request) if hook else None
        return answer if hasattr(answer, "status") else self.server.answer(request)

    def appending(self, names, thread="t"):
        """The statements of another writer's append, under the ids that this package derives."""
        rows = [{**foreign_row(n, f"text {n[1:]}"), "id": row_id("w", "t", n)} for n in names]
        body, query = json.dumps({"messages": rows}).encode(), (("workspace_id", "w"),)
        path = f"/v1/threads/{thread}/messages"
        return self.model.serve(Request("POST", path, query=query, body=body))

    @property
    def rows(self):
        return [row.json for row in self.model.rows_of((None, "t"))]

    @property
    def stored(self):
        return [row["metadata"]["scitrera"]["message_id"] for row in self.rows]

    @property
    def signposts(self):
        return [row["message_index"] for row in self.rows if "signpost" in json.dumps(row)]


@pytest.fixture
def wire():
    return Wire()


async def test_a_list_may_be_newer_than_the_stores_copy(wire):
    store = wire.store()
    await store.save_history("t", numbered(1))
    await wire.other.append_messages("t", numbered(1, "x"))
    history = await wire.other.load_history("t")
    result = await store.save_history("t", history + numbered(1, "n"))
    assert (result.appended, result.replaced) == (("n1",), ())


async def test_no_change_is_sent_on_the_word_of_a_cached_copy(wire):
    store = wire.store()
    await store.save_history("t", history := numbered(2))
    await wire.other.remove_messages("t", ["m1"])
    wire.start()
    await store.save_history(
        "t", [attrs.evolve(history[0], content="new"), history[1]], update=True
    )
    assert not any(map(is_append, wire.requests))


async def test_a_loser_that_has_begun_to_take_its_rows_back_stores_nothing(wire):
    async def intrude(_):
        await wire.other.append_messages("t", numbered(1, "x"))

    async def leave(_):
        wire.model._delete(wire.model.rows[row_id("w", "t", "x1")])

    await wire.other.save_history("t", numbered(1))
    wire.start(POST_1=intrude, DELETE_1=leave)
    with pytest.raises(StaleHistoryError):
        await wire.store().save_history("t", numbered(3), exclusive=True)
    assert wire.stored == ["m1"]


async def test_a_stale_turn_leaves_no_text_in_a_cleared_thread(wire):
    store = wire.store()
    await store.save_history("t", history := numbered(1))
    await wire.other.delete_history("t")
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", history + numbered(1, "n"))
    assert "n1" not in wire.stored


async def test_a_replacement_that_is_under_way_is_given_time_to_finish(wire):
    async def let_a_rival_in(_):
        tasks.start_soon(rival)
        await anyio.sleep(0.5)

    async def rival():
        with pytest.raises(StaleHistoryError):
            await wire.other.replace_messages("t", ["m1"], numbered(1, "x"))

    await wire.other.save_history("t", numbered(1))
    wire.start(POST_2=let_a_rival_in)
    async with anyio.create_task_group() as tasks:
        await wire.store().replace_messages("t", ["m1"], numbered(2, "n", text="x" * 200_000))
    assert wire.stored == ["n1", "n2"]


async def test_ids_that_another_thread_has_are_passed_over_by_every_store(wire):
    finish(wire.appending(["m1", "m2"], thread="squatter"))
    await wire.store().save_history("t", numbered(1))
    wire.start()
    await wire.store().save_history("t", numbered(2))
    assert sum(map(is_append, wire.requests)) == 1
    assert [row["id"][:5] for row in wire.rows] == ["mlo1_", "mlo1_"]


@pytest.mark.parametrize("verify", [False, True])
async def test_a_long_save_ends_with_a_signpost(wire, verify):
    await wire.store(verify=verify).save_history("t", numbered(250))
    assert wire.signposts == [249]


async def test_turns_leave_a_signpost_in_a_hundred_rows_and_read_nothing_for_others(wire):
    store = wire.store(verify=False)
    await store.load_history("t")
    wire.start()
    for turn in range(125):
        await store.append_messages("t", numbered(2, f"{turn}-"))
    assert len(wire.signposts) == 2 and len(wire.requests) < 135


async def test_a_thread_without_signposts_is_not_searched_on_every_turn(wire):
    for start in range(0, 420, 3):
        finish(wire.appending([f"m{start + n}" for n in range(3)]))
    await wire.store().append_messages("t", numbered(1, "x"))
    assert len(wire.requests) == 3


@pytest.mark.parametrize("is_counted", [False, True])
async def test_a_row_that_another_has_not_committed_is_made_durable(wire, is_counted):
    await wire.other.save_history("t", numbered(1))
    if is_counted:  # A slow append has read the count before a quick one raised it.
        slow = wire.appending(["m2", "m3"])
        for _ in range(2):
            next(slow)
        finish(wire.appending(["x1"]))
        next(slow)
    else:
        finish(wire.appending(["m2", "m2"]))
    await wire.store().save_history("t", numbered(2))
    wire.model.roll_back()
    assert "m2" in wire.stored


async def test_a_message_that_another_stored_first_is_not_reported_as_added(wire):
    async def get_there_first(_):
        await wire.other.save_history("t", numbered(2), exclusive=True)

    store = wire.store()
    await store.save_history("t", numbered(1))
    wire.start(POST_1=get_there_first)
    assert (await store.save_history("t", numbered(3))).appended == ("m3",)


async def test_a_message_that_another_updates_at_once_is_still_reported_and_remembered(wire):
    async def update(_):
        await wire.other.update_message("t", ChatMessage.user("theirs", id="m1"))

    store, history = wire.store(), numbered(1)
    await wire.other.save_history("t", numbered(1, "x"))
    wire.start(GET_2=update)
    assert (await store.append_messages("t", history)).appended == ("m1",)
    await wire.other.delete_history("t")
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", history)


async def test_an_append_that_finds_its_thread_missing_is_repeated(wire):
    async def miss(_):
        return reply(404, {"detail": "Thread t not found in workspace w"})

    wire.start(POST_1=miss)
    await wire.store().save_history("t", numbered(1))
    assert wire.stored == ["m1"]


async def test_failures_without_a_gain_end_the_call(wire):
    async def fail(_):
        raise TransportError("down", maybe_delivered=False)

    store = wire.store(retry=Retry(attempts=3))
    await store.load_history("t")
    wire.start(**{f"POST_{n}": fail for n in range(1, 99)})
    with pytest.raises(TransportError):
        await store.save_history("t", numbered(1))
    assert len(wire.requests) == 3


async def test_a_remover_that_lost_its_reply_to_a_rival_reports_nothing(wire):
    async def overtake(request):
        await wire.other.append_messages("t", numbered(1, "x"))
        await wire.other.remove_messages("t", ["m2"])
        raise TransportError("lost")

    await wire.other.save_history("t", numbered(2))
    wire.start(POST_1=overtake)
    assert await wire.store().remove_messages("t", ["m2"]) == []


@pytest.mark.parametrize("overtakers", [[], ["x2", "x3", "x4"]])
async def test_the_rows_that_a_refused_batch_left_are_reported_as_added(wire, overtakers):
    async def take_the_last(request):
        finish(wire.appending(["m3"]))
        refusal = wire.server.answer(request)
        for name in overtakers:
            finish(wire.appending([name]))
        return refusal

    store = wire.store()
    await store.save_history("t", numbered(1, "x"))
    wire.start(POST_1=take_the_last)
    assert (await store.append_messages("t", numbered(3))).appended[:2] == ("m1", "m2")


async def test_an_acknowledged_row_that_shares_its_index_needs_no_commit(wire):
    async def overlap(request):
        slow = wire.model.serve(request)
        for _ in range(2):
            next(slow)
        finish(wire.appending(["x1"]))
        return finish(slow)

    store = wire.store()
    await store.save_history("t", numbered(1))
    wire.start(POST_1=overlap)
    await store.append_messages("t", numbered(1, "n"))
    assert [request.method for request in wire.requests] == ["POST", "GET"]


async def test_a_row_that_is_listed_far_from_the_end_is_not_sent_again(wire):
    async def set_the_count_back(request):
        key, count = (None, "t"), wire.model.threads[None, "t"]["message_count"]
        wire.model.threads[key] = wire.model.threads[key] | {"message_count": 5}
        answer = wire.server.answer(request)
        wire.model.threads[key] = wire.model.threads[key] | {"message_count": count}
        return answer

    for turn in range(30):
        await wire.other.append_messages("t", numbered(2, f"{turn}-"))
    store = wire.store()
    await store.load_history("t", window=None)
    wire.start(POST_1=set_the_count_back)
    await store.append_messages("t", numbered(1))
    assert sum(map(is_append, wire.requests)) == 1


async def test_a_clear_of_a_very_long_thread_goes_over_each_row_about_once(wire, monkeypatch):
    async def die(_):
        raise Killed

    def counted(now):
        planned_on.append(len(now.copy.rows))
        return next_step(now)

    planned_on = []
    monkeypatch.setattr(loop, "next_step", counted)
    for start in range(0, 9000, 100):
        finish(wire.appending([f"m{start + n}" for n in range(100)]))
    wire.start(DELETE_1=die)
    with pytest.raises(Killed):
        await wire.store().delete_history("t")
    assert len(wire.requests) < 22 and ids(await wire.other.load_history("t")) == []
    assert sum(planned_on) < 4 * 9000, planned_on


def undoing(wire):
    """Have the server acknowledge an append, and keep none of it."""

    async def hook(request):
        answer = wire.server.answer(request)
        for row in json.loads(answer.body)["messages"]:
            wire.model._delete(wire.model.rows[row["id"]])
        return answer

    return hook


def batch_sizes(wire):
    return [len(json.loads(one.body)["messages"]) for one in wire.requests if is_append(one)]


@pytest.mark.parametrize(("call", "sizes"), [("save", [4, 2, 2]), ("exclusive", [4, 4])])
async def test_a_batch_that_was_dropped_is_halved_unless_it_races(wire, call, sizes):
    await wire.other.save_history("t", numbered(1))
    wire.start(POST_1=undoing(wire))
    await wire.store().save_history("t", numbered(5), exclusive=call == "exclusive")
    assert (batch_sizes(wire), wire.stored) == (sizes, ids(numbered(5)))


async def test_updates_that_were_dropped_are_halved_too(wire):
    await wire.other.save_history("t", numbered(2))
    wire.start(POST_1=undoing(wire))
    await wire.store().save_history("t", numbered(2, text="new"), update=True)
    assert batch_sizes(wire) == [2, 1, 1]


async def test_a_refused_append_is_repeated_after_a_pause_and_at_no_cost(wire):
    async def refuse(_):
        return reply(500, {"detail": "Failed to append messages"})

    wire.start(POST_1=refuse)
    started = anyio.current_time()
    await wire.store(retry=Retry(attempts=1)).save_history("t", numbered(1))
    assert anyio.current_time() > started and wire.stored == ["m1"]


@pytest.mark.parametrize("fault", ["lost", "no rows"])
async def test_an_append_with_an_unknown_outcome_is_followed_by_a_read(wire, fault):
    async def hook(request):
        wire.server.answer(request)
        if fault == "lost":
            raise TransportError("lost")
        return reply(201, {"messages": [], "new_message_count": 0})

    wire.start(POST_1=hook)
    result = await wire.store().save_history("t", numbered(1))
    assert batch_sizes(wire) == [1] and (fault != "lost" or result.appended == ("m1",))


async def test_without_verify_a_turn_is_one_request(wire):
    store = wire.store(verify=False)
    await store.save_history("t", numbered(1))
    wire.start()
    await store.save_history("t", numbered(2))
    assert len(wire.requests) == 1


async def test_each_batch_is_read_back_before_the_next_is_sent(wire):
    await wire.other.save_history("t", numbered(1, "x"))
    wire.start(POST_1=undoing(wire))
    await wire.store().append_messages("t", numbered(250))
    assert wire.stored == ["x1", *ids(numbered(250))]
    assert not any("place" in json.dumps(row) for row in wire.rows)


async def test_a_delete_that_was_undone_is_sent_again(wire):
    async def ignore(_):
        return reply(204, b"")

    await wire.other.save_history("t", numbered(1))
    wire.start(DELETE_1=ignore)
    await wire.store().update_message("t", ChatMessage.user("new", id="m1"))
    assert wire.stored == ["m1"]


async def test_each_gain_renews_the_budget(wire):
    async def fail(_):
        raise TransportError("down", maybe_delivered=False)

    store = wire.store(retry=Retry(attempts=2))
    wire.start(**{f"POST_{n}": fail for n in (2, 4, 6)})
    await store.append_messages("t", numbered(400))
    wire.start(**{f"DELETE_{n}": fail for n in (2, 4, 6)})
    await store.remove_messages("t", ids(numbered(400))[-5:])
    assert wire.stored == ids(numbered(395))


async def test_an_id_that_a_delete_may_still_reach_is_not_used_again(wire):
    async def delay(request):
        late.append(request)
        raise TransportError("timed out")

    store, late = wire.store(), []
    await store.append_messages("t", numbered(1))
    wire.start(DELETE_1=delay)
    await store.remove_messages("t", ["m1"])
    await store.delete_thread("t")
    await store.append_messages("t", numbered(1))
    wire.server.answer(*late)
    assert wire.stored == ["m1"]


@pytest.mark.parametrize("has_landed", [False, True])
async def test_a_clear_whose_reply_is_lost_takes_effect_at_one_instant(wire, has_landed):
    async def lose(request):
        if has_landed:
            wire.server.answer(request)
        for message in numbered(2, "x"):
            await wire.other.append_messages("t", [message])
        raise TransportError("lost")

    await wire.other.save_history("t", numbered(1))
    wire.start(POST_1=lose)
    await wire.store().delete_history("t")
    assert await wire.other.load_history("t") == [] or has_landed
    assert (wire.stored == ["x1", "x2"]) == has_landed


@pytest.mark.parametrize("removal", ["delete_history", "delete_thread"])
async def test_a_row_that_is_dead_on_arrival_is_sent_again_at_no_cost(wire, removal):
    store = wire.store(retry=Retry(attempts=1))
    await store.append_messages("t", numbered(1))
    await getattr(wire.other, removal)("t")
    await store.append_messages("t", numbered(1, "x"))
    assert wire.stored == ["x1"]


async def test_an_id_that_only_seemed_taken_is_used_after_all(wire):
    async def refuse(_):
        return reply(500, {"detail": "Failed to append messages"})

    await wire.other.save_history("t", numbered(1, "x"))
    wire.start(POST_1=refuse, POST_2=refuse)
    await wire.store().append_messages("t", numbered(1))
    assert wire.rows[-1]["id"] == row_id("w", "t", "m1")


async def test_reading_further_back_does_not_vouch_for_the_cached_rows(wire):
    for message in numbered(60):
        await wire.other.append_messages("t", [message])
    history, store = await wire.other.load_history("t"), wire.store()
    await store.load_history("t", window=30)
    wire.model._delete(wire.model.rows[row_id("w", "t", "m40")])
    assert (await store.save_history("t", history)).replaced == ("m40",)


async def test_each_hundredth_row_is_a_signpost(wire):
    store = wire.store()
    for turn in range(125):
        await store.append_messages("t", numbered(2, f"{turn}-"))
    assert wire.signposts == [99, 199]


async def test_a_delete_with_an_unknown_outcome_is_followed_by_a_read(wire):
    async def lose(request):
        wire.server.answer(request)
        raise TransportError("lost")

    await wire.other.save_history("t", numbered(1))
    wire.start(DELETE_1=lose)
    await wire.store().update_message("t", ChatMessage.user("new", id="m1"))
    assert sum(request.method == "DELETE" for request in wire.requests) == 1


async def test_a_thread_that_a_stale_append_made_is_deleted_once(wire):
    store = wire.store()
    await store.append_messages("t", numbered(1))
    await wire.other.delete_thread("t")
    wire.start()
    await store.append_messages("t", numbered(1, "x"))
    assert sum(request.method == "DELETE" for request in wire.requests) == 1


async def test_a_remover_whose_rival_is_rolled_back_reports_the_message(wire):
    async def overtake(request):
        body = json.loads(request.body)
        body["messages"][0]["id"] = "mlr2_" + "0" * 32
        rival = wire.model.serve(attrs.evolve(request, body=json.dumps(body).encode()))
        while len(wire.rows) == 2:
            next(rival)
        raise TransportError("lost")

    async def roll_back(_):
        wire.model.roll_back()

    await wire.other.save_history("t", numbered(2))
    wire.start(POST_1=overtake, DELETE_1=roll_back)
    assert await wire.store().remove_messages("t", ["m2"]) == ["m2"]
    assert wire.stored == ["m1"]


async def test_a_message_that_was_dead_on_arrival_and_stored_by_another_is_not_reported(wire):
    async def begin_again(request):
        answer = wire.server.answer(request)
        await wire.other.append_messages("t", numbered(1, "x"))
        return answer

    store = wire.store()
    await store.append_messages("t", numbered(1))
    await wire.other.delete_thread("t")
    wire.start(DELETE_1=begin_again)
    assert (await store.append_messages("t", numbered(1, "x"))).appended == ()
    assert wire.stored == ["x1"]


async def test_a_list_as_it_was_loaded_is_not_compared_again(wire, monkeypatch):
    def counted(now):
        compared.extend(now.messages)
        return next_step(now)

    await wire.other.save_history("t", numbered(50))
    store, compared = wire.store(), []
    history = await store.load_history("t", window=40)
    monkeypatch.setattr(loop, "next_step", counted)
    await store.save_history("t", history + numbered(1, "n"))
    assert set(ids(compared)) == {"n1"}


async def test_a_loaded_message_that_was_changed_in_place_is_noticed(wire):
    await wire.other.save_history("t", numbered(3))
    store = wire.store()
    history = await store.load_history("t")
    history[1].meta["rating"] = 5
    with pytest.raises(ValueError, match="you have changed message 'm2'"):
        await store.save_history("t", history + numbered(1, "n"))


async def test_a_torn_winner_is_mended_though_others_have_gone_on(wire):
    history = numbered(3)
    await wire.other.save_history("t", history[:1])
    # A torn save never returns, so it sets no revision on the list that is saved again.
    await wire.other.save_history("t", list(map(attrs.evolve, history)), exclusive=True)
    await wire.other.append_messages("t", numbered(1, "x"))
    wire.model._delete(next(r for r in wire.model.rows.values() if r.json["message_index"] == 1))
    await wire.store().save_history("t", history, exclusive=True)
    assert ids(await wire.other.load_history("t")) == ["m1", "m2", "m3", "x1"]


async def test_a_clear_is_done_once_its_first_attempt_has_landed(wire):
    async def delay(request):
        late.append(request)
        await wire.other.append_messages("t", numbered(1, "x"))
        raise TransportError("timed out")

    async def lose(_):
        wire.server.answer(*late)
        await wire.other.append_messages("t", numbered(1, "y"))
        raise TransportError("lost")

    late = []
    await wire.other.save_history("t", numbered(1))
    wire.start(POST_1=delay, POST_2=lose)
    await wire.store().delete_history("t")
    assert ids(await wire.other.load_history("t")) == ["y1"]


async def test_a_thread_of_streamed_replies_keeps_its_signposts(wire):
    store, context = wire.store(), []
    for number in range(120):
        async with store.reply("t", [*context, ChatMessage.user(f"{number}?")]) as answer:
            await answer.write("word")
        context = answer.messages
        wire.start()
    assert len(wire.signposts) >= 2
