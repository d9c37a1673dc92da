"""What each kind of write makes of faults and of other writers, within a bound on requests."""

import json
from collections import Counter

import attrs
import pytest

from memorylayer_client import (
    ChatMessage,
    MessageRef,
    PayloadTooLargeError,
    PermissionDeniedError,
    Retry,
    SaveResult,
    StaleHistoryError,
    TransportError,
)
from memorylayer_client._transcript.rows.row import row_id
from tests.support import (
    Killed,
    Via,
    append_raw,
    foreign_row,
    ids,
    is_about_rows,
    is_append,
    numbered,
    reply,
    stored_ids,
    stored_rows,
    texts,
)

pytestmark = pytest.mark.anyio


class Wire:
    """Records the requests about rows. `faults` says what happens to some, such as "append 2"."""

    def __init__(self, transport):
        self.transport = transport
        self.start({})

    def start(self, faults):
        self.seen, self.numbers, self.faults = [], Counter(), faults

    async def send(self, request):
        if not is_about_rows(request):
            return await self.transport.send(request)
        self.seen.append(request)
        kind = "read" if request.method == "GET" else "append" if is_append(request) else "delete"
        self.numbers[kind] += 1
        fault = self.faults.get(f"{kind} {self.numbers[kind]}")
        if callable(fault):
            await fault()
        elif isinstance(fault, int):
            return reply(fault, {"detail": "Failed to append messages"})
        elif fault == "ignored":
            return reply(204, b"")
        elif fault in ("drop", "unsent"):
            raise TransportError("injected", maybe_delivered=fault == "drop")
        response = await self.transport.send(request)
        if fault in ("unanswered", "killed"):
            raise Killed if fault == "killed" else TransportError("injected")
        return response


@pytest.fixture
def wire(transport):
    return Wire(transport)


@pytest.fixture
def wired(new_store, wire):
    return lambda **options: new_store(wire, retry=Retry(attempts=4, initial_delay=0), **options)


@pytest.fixture
def within(wire):
    """Make a call under these faults, and return its result if it took at most `most` requests."""

    async def check(most, call, faults=None):
        wire.start(faults or {})
        try:
            return await call
        finally:
            wire.faults = {}
            assert len(wire.seen) <= most

    return check


def edited(name):
    return ChatMessage.user("edited", id=name)


async def test_a_new_store_reads_back_only_to_what_it_is_given(wired, within, stored):
    prompt, history = ChatMessage.system("Be brief.", id="p"), numbered(260)
    await within(8, wired().save_history("t", [prompt, *history]))
    for most, messages, appended in [
        (3, history[-3:] + numbered(1, "a"), ("a1",)),
        (2, history[-40:-38], ()),
        (5, [prompt, *history[-3:], *numbered(1, "b")], ("b1",)),
        (6, [prompt, *numbered(1, "c")], ("c1",)),
        (7, [ChatMessage.system("", id="q"), *history[-3:]], ("q",)),
        (5, [history[5], *history[-3:]], ()),
    ]:
        assert (await within(most + 1, wired().save_history("t", messages))).appended == appended
    assert await stored() == ["p", *ids(history), "a1", "b1", "c1", "q"]


@pytest.mark.parametrize(
    ("fault", "most"), [("drop", 3), ("unsent", 2), ("unanswered", 2), (413, 3), (500, 4)]
)
@pytest.mark.parametrize("call", ["save", "exclusive", "append", "cold append"])
async def test_a_failed_append_costs_a_look_and_a_repeat(wired, within, stored, call, fault, most):
    store, sent = wired(), numbered(34)
    await store.save_history("t", sent[:30])
    await store.load_history("t")
    if "append" in call:
        write = (wired() if "cold" in call else store).append_messages("t", sent[30:])
    else:
        write = store.save_history("t", sent, exclusive=call == "exclusive")
    result = await within(most + 4, write, {"append 1": fault})
    assert result == SaveResult(tuple(ids(sent[30:])))
    assert await stored() == ids(sent)


@pytest.mark.parametrize(
    ("status", "kind"), [(413, PayloadTooLargeError), (403, PermissionDeniedError)]
)
async def test_a_refusal_that_will_not_pass_is_not_repeated(wired, within, status, kind):
    with pytest.raises(kind):
        await within(2, wired().append_messages("t", numbered(1)), {"append 1": status})


async def test_an_append_knows_of_a_replacement_until_the_thread_is_cleared(
    new_store, store, stored
):
    await store.append_messages("t", numbered(1))
    await store.replace_messages("t", ["m1"], numbered(1, "n"))
    assert (await store.append_messages("t", numbered(1))).replaced == ("m1",)
    await new_store().delete_history("t")
    assert (await store.append_messages("t", numbered(1))).appended == ("m1",)
    assert await stored() == ["m1"]


async def test_a_write_makes_sure_of_its_deletes(wired, within, stored):
    store = wired()
    await within(3, store.save_history("t", numbered(3)))
    await within(9, store.remove_messages("t", ["m3"]), {"delete 1": "ignored"})
    await within(9, store.update_message("t", edited("m2")), {"delete 1": "ignored"})
    assert await stored() == ["m1", "m2"]
    with pytest.raises(TransportError, match="undid a delete"):
        ignored = {f"delete {n}": "ignored" for n in range(9)}
        await within(20, store.remove_messages("t", ["m1"]), ignored)


@pytest.mark.parametrize("verify", [False, True])
async def test_a_message_that_arrives_cut_short_is_sent_again(transport, new_store, seen, verify):
    async def send(request):
        body = request.body.replace(b"middle", b"") if is_append(request) and not sent else None
        sent.extend([request] * is_append(request))
        return await transport.send(attrs.evolve(request, body=body) if body else request)

    sent, message = [], ChatMessage.user("start middle end")
    result = await new_store(Via(send), verify=verify).save_history("t", [message])
    assert result == SaveResult((message.id,))
    assert await seen() == [message]


async def test_an_acknowledgement_without_rows_is_no_success(transport, new_store, stored):
    async def send(request):
        if is_append(request) and empty:
            return reply(201, {"messages": [], "new_message_count": empty.pop()})
        return await transport.send(request)

    empty = [0]
    await new_store(Via(send)).append_messages("t", numbered(2))
    assert await stored() == ["m1", "m2"]


async def test_changes_far_from_the_end_leave_one_row_each(wired, within, seen, raw):
    store = wired()
    await store.save_history("t", numbered(150))
    await within(7, store.update_message("t", edited("m10")))
    await within(7, wired().update_message("t", attrs.evolve(edited("m10"), meta={"a": 1})))
    with pytest.raises(StaleHistoryError):
        await within(4, wired().update_message("t", edited("absent")))
    await within(8, store.remove_messages("t", ["m20", "m30"]))
    assert await within(12, wired().remove_messages("t", ["m150"]), {"delete 1": "unanswered"}) == [
        "m150"
    ]
    for old, new, then in [("m50", "n", "remove"), ("m60", "o", "repeat")]:
        with pytest.raises(Killed):
            await within(
                5, wired().replace_messages("t", [old], numbered(1, new)), {"append 1": "killed"}
            )
        if then == "remove":
            await within(12, wired().remove_messages("t", ["n1"]))
        else:
            await within(7, wired().replace_messages("t", [old], numbered(1, new)))
    await within(10, wired().update_message("t", edited("o1")), {"delete 1": "drop"})
    expected = [name for name in ids(numbered(149)) if name not in ("m20", "m30", "m50")]
    expected[expected.index("m60")] = "o1"
    assert ids(await seen()) == expected
    assert sorted(stored_ids(raw, "t")) == sorted(expected)


@pytest.mark.parametrize("write", ["append", "save", "update", "remove"])
async def test_any_write_finishes_the_tidying_of_the_one_before(wired, within, raw, write):
    await wired().save_history("t", sent := numbered(300))
    with pytest.raises(Killed):
        await within(9, wired().update_message("t", edited("m1")), {"append 1": "killed"})
    await {
        "append": lambda: wired().append_messages("t", numbered(1, "n")),
        "save": lambda: wired().save_history("t", sent[-1:] + numbered(1, "n")),
        "update": lambda: wired().update_message("t", edited("m300")),
        "remove": lambda: wired().remove_messages("t", ["m300"]),
    }[write]()
    assert stored_ids(raw, "t").count("m1") == 1


async def test_a_removal_takes_a_message_that_is_updated_meanwhile(
    new_store, wired, within, stored
):
    await new_store().save_history("t", numbered(3))
    meanwhile = {"append 1": lambda: new_store().update_message("t", edited("m3"))}
    assert await within(8, wired().remove_messages("t", ["m3"]), meanwhile) == ["m3"]
    assert await stored() == ["m1", "m2"]


async def test_a_clear_leaves_what_is_appended_meanwhile(new_store, wired, within, stored):
    await new_store().save_history("t", numbered(3))
    meanwhile = {"delete 1": lambda: new_store().append_messages("t", numbered(1, "x"))}
    await within(9, wired().delete_history("t"), meanwhile)
    assert await stored() == ["x1"]


async def test_row_ids_that_another_thread_has_taken(new_store, wired, within, raw, stored):
    await new_store().save_history("t", numbered(5))
    taken = stored_rows(raw, "t")
    await new_store().delete_thread("t")
    append_raw(raw, "squatter", *[{**foreign_row("x"), "id": row["id"]} for row in taken])
    store = wired()
    await within(14, store.save_history("t", numbered(2)))
    await within(5, wired().save_history("t", numbered(3)))
    await within(4, store.save_history("t", numbered(4)))
    assert await stored() == ids(numbered(4))
    assert {row["id"][:5] for row in stored_rows(raw, "t")} == {"mlo1_"}


async def test_an_opening_message_is_changed_in_its_place(new_store, wired, within, seen):
    prompt, history = ChatMessage.system("Be brief.", id="p"), numbered(330)
    await new_store().save_history("t", [prompt, *history])
    changed = [attrs.evolve(prompt, content="Be kind."), *history[-2:-1], edited("m330")]
    result = await within(13, wired().save_history("t", changed, update=True))
    assert result == SaveResult(updated=("p", "m330"))
    assert await seen() == [changed[0], *history[:-1], changed[-1]]


async def test_failures_are_charged_to_one_budget_that_each_gain_renews(wired, within, raw):
    def unsent(kind, *numbers):
        return {f"{kind} {number}": "unsent" for number in numbers}

    await within(16, wired().append_messages("t", numbered(450)), unsent("append", 2, 4, 6, 8))
    thrice = 2, 3, 4, 6, 7, 8
    await within(11, wired().save_history("t", numbered(450)[250:251]), unsent("read", *thrice))
    await within(
        28, wired().remove_messages("t", ["m448", "m449", "m450"]), unsent("delete", *thrice)
    )
    assert stored_ids(raw, "t") == ids(numbered(447))
    with pytest.raises(TransportError):
        await within(
            9, wired().append_messages("t", numbered(101, "b")), unsent("append", 2, 3, 4, 5)
        )


async def test_another_writer_between_two_batches_moves_neither(new_store, wired, within, stored):
    meanwhile = {"append 2": lambda: new_store().append_messages("t", numbered(1, "x"))}
    await within(8, wired().append_messages("t", sent := numbered(201)), meanwhile)
    assert await stored() == [*ids(sent[:100]), "x1", *ids(sent[100:])]


async def test_a_long_repair_is_finished_for_other_clients_too(new_store, wired, within, stored):
    await new_store().save_history("t", numbered(102)[100:])
    await within(8, wired().save_history("t", numbered(102)))
    assert await stored() == ids(numbered(102))


async def test_a_repair_keeps_what_is_stored_and_passes_over_summaries(store, seen):
    await store.save_history("t", numbered(3)[1:2])
    missing = [ChatMessage.system("Be brief.", id="p"), *numbered(1)]
    result = await store.save_history("t", [*missing, edited("m2")])
    assert (result.appended, result.changed, result.misplaced) == (("p", "m1"), ("m2",), ())
    assert texts(await seen()) == ["Be brief.", "text 1", "text 2"]
    summary = await store.compact("t", "gist", through="m1")
    assert (await store.save_history("t", [*numbered(1, "n"), summary])).appended == ("n1",)
    assert ids(await seen())[-2:] == [summary.id, "n1"]


@pytest.mark.parametrize("last", ["foreign", "unreadable", "followed by another"])
async def test_rows_that_are_not_a_failed_saves_are_not_rewritten(store, raw, last):
    rows = [{**foreign_row(name, "text"), "id": f"mlr1_{raw.params}{name}"} for name in "bcx"]
    if last == "foreign":
        del rows[1]["id"]
    elif last == "unreadable":
        rows[1]["content"] = [{"type": "tool_call", "data": {"name": 5}}]
    append_raw(raw, "t", *rows[: 3 if last == "followed by another" else 2])
    result = await store.save_history("t", [ChatMessage.user("text", id=name) for name in "abc"])
    assert result.misplaced == ("a",)


async def test_a_repair_does_not_reach_past_this_calls_rows_into_older_batches(new_store, store):
    await store.save_history("t", numbered(3))
    await new_store().delete_thread("t")
    for message in numbered(3)[1:]:
        await new_store().append_messages("t", [message])
    assert (await store.save_history("t", numbered(4))).misplaced == ("m1",)


async def test_a_repeated_append_fills_the_hole_that_a_rollback_left(new_store, raw, stored):
    await new_store().append_messages("t", numbered(3))
    raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[0]['id']}")
    assert (await new_store().append_messages("t", numbered(3))).misplaced == ()
    assert await stored() == ["m1", "m2", "m3"]


async def test_a_transcript_that_ends_inside_the_batch_fills_the_hole_too(new_store, raw, seen):
    await new_store().save_history("t", numbered(3))
    raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[0]['id']}")
    assert (await new_store().save_history("t", numbered(2))).misplaced == ()
    assert ids(await seen()) == ["m1", "m2", "m3"]


async def test_a_message_that_this_call_put_at_the_end_vouches_for_no_other(wired, wire, raw):
    async def remove_the_last_one():
        raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[-3]['id']}")

    append_raw(raw, "t", *map(foreign_row, ["m2", *ids(numbered(30, "x"))]))
    store = wired(verify=True)
    await store.load_history("t")
    wire.start({"append 1": remove_the_last_one})
    await store.save_history("t", [*numbered(1), ChatMessage.user("text", id="m2"), numbered(3)[2]])
    assert stored_ids(raw, "t").count("m2") == 1


async def test_an_edit_of_a_message_that_the_caller_lacks_is_no_news(store):
    edit = ChatMessage(id="e", role="user", content="x", ref=MessageRef(edits_id="m1"))
    await store.save_history("t", [*numbered(2), edit])
    assert (await store.save_history("t", numbered(3)[1:], exclusive=True)).appended == ("m3",)


async def test_a_new_message_that_is_also_named_as_old_is_stored(store, stored, raw):
    await store.save_history("t", numbered(1))
    assert (await store.replace_messages("t", ["m1", "m2"], numbered(2)[1:])).appended == ("m2",)
    assert await stored() == ["m2"]
    mark = stored_rows(raw, "t")[0]["metadata"]["scitrera"]["memorylayer_client_mark"]
    assert (mark["life"], mark["retires"]) == (0, {"m1": [0, 0]})


async def test_an_exclusive_save_is_refused_by_the_server_itself(new_store, wired, within, stored):
    await new_store().save_history("t", numbered(1))
    for held, rival, more in [
        (1, lambda: new_store().save_history("t", numbered(2), exclusive=True), {}),
        (2, lambda: new_store().append_messages("t", numbered(1, "x")), {"delete 2": "unanswered"}),
    ]:
        save = wired().save_history("t", numbered(held) + numbered(2, "n"), exclusive=True)
        with pytest.raises(StaleHistoryError):
            await within(8, save, {"append 1": rival, **more})
    assert await stored() == ["m1", "m2", "x1"]


async def test_an_exclusive_save_does_not_restore_a_removed_message(new_store, wired, within):
    await new_store().save_history("t", numbered(3))
    await new_store().remove_messages("t", ["m2"])
    with pytest.raises(StaleHistoryError):
        await within(1, wired().save_history("t", numbered(4), exclusive=True))


async def test_the_first_turn_is_exclusive_though_its_row_id_is_taken(
    wired, within, raw, workspace, seen
):
    append_raw(raw, "squatter", {**foreign_row("x"), "id": row_id(workspace, "t", ["first", None])})
    await within(12, wired().save_history("t", numbered(1), exclusive=True))
    await within(12, wired().update_message("t", edited("m1")), {"append 1": 500, "append 2": 500})
    assert texts(await seen()) == ["edited"]


async def test_ids_that_deletes_have_spent_are_passed_over(wired, within, raw, workspace):
    store = wired()
    for _ in range(2):
        await store.append_messages("t", numbered(1))
        await within(6, store.remove_messages("t", ["m1"]), {"delete 1": "unanswered"})
        await store.delete_thread("t")
    await store.append_messages("t", numbered(1))
    assert stored_rows(raw, "t")[0]["id"] == row_id(workspace, "t", ["again", "m1", 2])


async def test_a_removal_whose_reply_is_lost_is_still_reported(wired, wire):
    await wired().save_history("t", numbered(1))
    wire.start({"append 1": "unanswered"})
    assert await wired().remove_messages("t", ["m1"]) == ["m1"]


async def test_a_replacement_brings_back_what_an_earlier_one_took_out(
    new_store, wired, within, stored
):
    await new_store().save_history("t", numbered(2))
    await within(6, wired().replace_messages("t", ["m1", "m2"], numbered(1, "n")))
    result = await new_store().save_history("t", numbered(2) + numbered(1, "n"))
    assert result.replaced == ("m1", "m2")
    await within(6, wired().replace_messages("t", ["n1"], numbered(1)))
    assert await stored() == ["m1"]


async def test_an_unreadable_row_cannot_carry_a_mark(store, raw):
    append_raw(raw, "t", {"role": "user", "content": [{"type": "tool_call", "data": {"name": 5}}]})
    await store.append_messages("t", numbered(1))
    await store.replace_messages("t", ["m1"], [])
    assert [row["content"][0]["type"] for row in stored_rows(raw, "t")] == ["tool_call", "control"]


async def test_only_a_removal_deletes_another_clients_second_copy(wired, within, raw):
    append_raw(raw, "t", *map(foreign_row, "aabbc"))
    await within(8, wired().remove_messages("t", ["b"]))
    assert stored_ids(raw, "t") == ["a", "a", "c"]


async def test_a_batch_ends_before_it_outgrows_aethers_chunks(wired, wire, stored):
    await wired().append_messages("t", numbered(3, text="x" * 100_000))
    assert max(len(request.body) for request in wire.seen) < 256 * 1024
    assert await stored() == ids(numbered(3))


async def test_a_row_that_the_spec_does_not_allow_can_be_copied_and_carry_a_mark(
    store, raw, stored
):
    await store.save_history(
        "t", [ChatMessage(id="odd", role="narrator"), *numbered(1)], strict=False
    )
    await store.replace_messages("t", ["m1"], [])
    assert await stored() == ["odd"]


async def test_a_batch_that_the_server_drops_is_halved(wired, wire, within, raw, stored):
    async def drop_all():
        for row in stored_rows(raw, "t"):
            raw.delete(f"/v1/threads/t/messages/{row['id']}")

    await within(12, wired(verify=True).save_history("t", numbered(4)), {"read 2": drop_all})
    sizes = [len(json.loads(one.body)["messages"]) for one in wire.seen if is_append(one)]
    assert sizes[0] == 4 and max(sizes[1:]) == 2
    assert await stored() == ids(numbered(4))


@pytest.mark.sqlite_only("it leaves rows of a refused batch")
async def test_rows_of_another_writer_are_not_claimed_after_a_refusal(wired, raw, workspace):
    store = wired()
    await store.save_history("t", numbered(1))
    rows = [
        {**foreign_row(m.id, m.text), "id": row_id(workspace, "t", m.id)} for m in numbered(3)[1:]
    ]
    assert append_raw(raw, "t", *rows, rows[0]).status_code == 500
    assert (await store.save_history("t", numbered(3))).appended == ()
