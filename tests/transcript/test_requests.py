"""The requests that each kind of call makes, one by one. A change here is a change in cost."""

import contextlib
import gc
import json

import attrs
import pytest

from memorylayer_client import ChatMessage, MemoryLayerError, MessageRef, Retry, TransportError
from memorylayer_client._transcript.rows.row import row_id
from tests.support import (
    Killed,
    Via,
    append_raw,
    foreign_row,
    gather,
    ids,
    is_append,
    numbered,
    reply,
    stored_ids,
    stored_rows,
    strand_rows,
    texts,
)

pytestmark = pytest.mark.anyio


def describe(request):
    query = dict(request.query)
    if is_append(request):
        rows = json.loads(request.body)["messages"]
        names = [row["metadata"]["scitrera"]["message_id"] for row in rows]
        owned = " owned" * rows[0]["id"].startswith("mlo")
        return f"append {names[0]}{f'..{names[-1]}' * (len(names) > 1)}{owned}"
    if request.method != "GET":
        last = request.path.rpartition("/")[2]
        return last if last in ("commit", "restore") else "delete"
    if query["order"] == "desc":
        return f"back {query['limit']}"
    return f"{'from' if query['limit'] == '1000' else 'at'} {int(query.get('after_index', -1)) + 1}"


class Wire:
    """Records requests. `faults` maps a request's number, from 1, to what happens to it."""

    def __init__(self, transport):
        self.transport, self.seen, self.faults = transport, [], {}

    async def send(self, request):
        self.seen.append(describe(request))
        fault = self.faults.get(len(self.seen))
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
def costs(wire):
    async def check(call, expected, faults=None):
        wire.seen, wire.faults = [], faults or {}
        with contextlib.suppress(Killed):
            try:
                await call
            except MemoryLayerError as error:
                wire.seen.append(type(error).__name__)
        wire.faults = {}
        assert ", ".join(wire.seen) == expected

    return check


def edited(name):
    return ChatMessage.user("edited", id=name)


async def test_saves_of_a_new_store(store, wired, costs):
    prompt, history = ChatMessage.system("Be brief.", id="p"), numbered(260)
    await costs(
        wired().save_history("t", [prompt, *history]),
        "back 275, append p..m99, append m100..m199, append m200..m260",
    )
    await costs(wired().save_history("t", history[-3:] + numbered(1, "a")), "back 18, append a1")
    await costs(wired().save_history("t", history[-40:-38]), "back 16, back 102")
    await costs(
        wired().save_history("t", [prompt, *history[-3:], *numbered(1, "b")]),
        "back 19, at 0, append b1",
    )
    await costs(
        wired().save_history("t", [prompt, *numbered(1, "c")]),
        "back 16, back 102, back 117, back 232, append c1",
    )
    await costs(
        wired().save_history("t", [ChatMessage.system("", id="q"), *history[-3:]]),
        "back 18, at 0, back 102, back 119, back 236, append q",
    )
    await costs(
        wired().save_history("t", [history[5], *history[-3:]]),
        "back 18, back 102, back 119, back 236",
    )
    await costs(
        wired().save_history("t", [history[-1], *numbered(1, "d")], exclusive=True),
        "back 16, StaleHistoryError",
    )


async def test_saves_of_a_warm_store(new_store, wired, costs):
    store = wired()
    await store.save_history("t", numbered(30))
    await costs(store.save_history("t", numbered(30)), "from 29")
    await costs(store.save_history("t", numbered(31)[-5:]), "append m31")
    await new_store().append_messages("t", numbered(2, "x"))
    await costs(store.save_history("t", numbered(32)), "append m32, from 30")
    await costs(
        store.save_history("t", numbered(33)), "append m33, from 33, append m33", {1: "drop"}
    )
    await costs(store.save_history("t", numbered(34)), "append m34, append m34", {1: "unsent"})
    await costs(store.save_history("t", numbered(35)), "append m35, from 35", {1: "unanswered"})
    await costs(
        store.save_history("t", numbered(39)),
        "append m36..m39, append m36..m37, append m38..m39",
        {1: 413},
    )
    await costs(store.save_history("t", numbered(40)), "append m40, PayloadTooLargeError", {1: 413})
    await costs(
        store.save_history("t", numbered(40)), "append m40, PermissionDeniedError", {1: 403}
    )
    await costs(
        store.save_history("t", numbered(40)),
        "from 40, append m40, from 40, append m40, from 40",
        {2: 500},
    )
    await costs(store.save_history("t", numbered(41), exclusive=True), "from 41, append m41")
    await costs(
        store.save_history("t", numbered(45), exclusive=True),
        "from 42, append m42..m45, append m42..m43, append m44..m45",
        {2: 413},
    )
    await gather(*[store.load_history(f"other{n}") for n in range(32)])
    await costs(store.save_history("t", [*numbered(44), edited("m45")]), "from 46")


async def test_appends(new_store, wired, costs):
    store = wired()
    await costs(store.append_messages("t", numbered(130)), "append m1..m100, append m101..m130")
    await new_store().append_messages("t", numbered(2, "x"))
    await costs(store.append_messages("t", numbered(1, "a")), "append a1")
    await costs(store.append_messages("t", numbered(1, "a")), "from 132")
    await costs(
        store.append_messages("t", numbered(1, "b")), "append b1, from 132", {1: "unanswered"}
    )
    await costs(
        wired().append_messages("t", numbered(110, "c")),
        "append c1..c100, back 114, append c1..c100, append c101..c110",
        {1: "drop"},
    )
    await costs(
        wired().append_messages("t", numbered(1)),
        "append m1, back 15, append m1, back 15, back 102, back 116, back 230, commit, from 243",
    )
    await costs(
        wired(verify=True).append_messages("t", numbered(1, "d")), "back 15, append d1, from 243"
    )
    await store.replace_messages("t", ["d1"], numbered(1, "e"))
    await costs(store.append_messages("t", numbered(1, "d")), "from 245")
    await new_store().delete_history("t")
    await costs(store.append_messages("t", numbered(1, "d")), "from 245, back 15, append d1")


async def test_verified_writes(wired, costs):
    store = wired(verify=True)
    await costs(store.save_history("t", numbered(2)), "back 16, append m1..m2, from 0")
    await costs(
        store.save_history("t", numbered(3)), "append m3, from 1, commit, from 2", {1: "unanswered"}
    )
    await costs(wired(verify=True).save_history("t", numbered(3)), "back 17, commit, from 2")
    await costs(store.remove_messages("t", ["m3"]), "from 2, delete, from 1")
    await costs(
        store.remove_messages("t", ["m2"]), "from 1, delete, from 0, delete, from 0", {2: "ignored"}
    )
    await store.save_history("t", numbered(2))
    await costs(
        store.update_message("t", edited("m2")),
        "from 3, append m2, from 3, delete, from 4, from 3, delete, from 4, from 3",
        {4: "ignored"},
    )


async def test_changes_far_from_the_end(new_store, wired, costs):
    store = wired()
    await store.save_history("t", numbered(150))
    await costs(
        store.update_message("t", edited("m10")), "from 149, at 9, append m10, from 149, delete"
    )
    await costs(
        store.update_message("t", edited("m145")),
        "from 150, from 144, append m145, from 150, delete",
    )
    await costs(
        wired().update_message("t", attrs.evolve(edited("m10"), meta={"a": 1})),
        "back 16, at 9, append m10, from 151, delete",
    )
    await costs(
        wired().update_message("t", edited("m100")),
        "back 16, back 102, append m100, from 152, delete",
    )
    await costs(
        wired().update_message("t", edited("absent")),
        "back 16, back 102, back 117, StaleHistoryError",
    )
    await costs(
        store.remove_messages("t", ["m20", "m30"]),
        "from 151, at 19, at 29, at 99, from 150, delete, delete",
    )
    await costs(
        store.remove_messages("t", ids(numbered(5))),
        "from 153, from 0, delete, delete, delete, delete, delete",
    )
    await costs(
        wired().remove_messages("t", ["m150"]),
        "back 15, delete, delete, from 149",
        {2: "unanswered"},
    )
    await costs(
        wired().replace_messages("t", ["m50"], numbered(1, "n")),
        "back 16, back 102, append n1",
        {3: "killed"},
    )
    await costs(
        wired().remove_messages("t", ["n1"]), "back 15, back 102, commit, from 154, delete, delete"
    )
    await costs(
        wired().replace_messages("t", ["m60"], numbered(1, "o")),
        "back 16, back 102, append o1",
        {3: "killed"},
    )
    await costs(
        wired().replace_messages("t", ["m60"], numbered(1, "o")),
        "back 16, back 102, commit, from 155, delete",
    )
    await costs(
        wired().update_message("t", edited("o1")),
        "back 16, append o1, from 155, delete, from 156, from 155, delete",
        {4: "drop"},
    )


async def test_writes_beside_others(new_store, wired, costs, raw):
    other, store = new_store(), wired()
    await store.save_history("t", numbered(230))
    meanwhile = {2: lambda: other.update_message("t", edited("m230"))}
    await costs(
        store.remove_messages("t", ["m230"]), "from 229, delete, from 229, delete", meanwhile
    )
    meanwhile = {3: lambda: other.remove_messages("t", ["m229"])}
    await costs(
        wired().remove_messages("t", ["m228", "m229"]), "back 16, delete, delete", meanwhile
    )
    strand_rows(raw, "t", ["s1", "s2"])
    await costs(
        wired().update_message("t", edited("m227")),
        "back 16, back 202, append m227, from 31, delete",
    )
    await costs(
        store.update_message("t", edited("m226")),
        "from 228, back 16, back 202, append m226, from 32, delete",
    )
    append_raw(raw, "t", *map(foreign_row, ids(numbered(20, "f"))))
    await costs(wired().remove_messages("t", ["f20"]), "back 15, back 389, delete")
    [row] = append_raw(raw, "t", {"role": "user", "content": "official"}).json()["messages"]
    await costs(wired().remove_messages("t", [row["id"]]), "back 15, delete")


async def test_a_clear_leaves_what_is_appended_meanwhile(new_store, wired, costs, stored):
    await new_store().save_history("t", numbered(3))
    meanwhile = {2: lambda: new_store().append_messages("t", numbered(1, "x"))}
    await costs(
        wired(verify=True).delete_history("t"), "back 14, delete, delete, delete, from 0", meanwhile
    )
    assert await stored() == ["x1"]


async def test_row_ids_that_another_thread_has_taken(new_store, wired, costs, raw, stored, wire):
    await new_store().save_history("t", numbered(5))
    taken = raw.get("/v1/threads/t/messages").json()["messages"]
    await new_store().delete_thread("t")
    append_raw(raw, "squatter", *[{**foreign_row("x"), "id": row["id"]} for row in taken])
    store = wired()
    await costs(
        store.save_history("t", numbered(2)),
        "back 16, append m1..m2, from 0, append m1..m2, back 16, restore, from 0, append "
        "m1 owned, from 0, append m1, from 0, append m2 owned, from 0",
    )
    await costs(wired().save_history("t", numbered(3)), "back 17, restore, from 1, append m3 owned")
    await store.delete_history("t")
    await costs(store.save_history("t", numbered(4)), "append m1..m4 owned")
    assert await stored() == ids(numbered(4))
    await costs(
        wired().append_messages("t2", numbered(1)),
        "append m1, back 15, append m1, back 15, restore, from 0, append m1, from 0",
        {1: 500, 3: 500},
    )


async def cool(store):
    await gather(*[store.load_history(f"other{n}") for n in range(32)])
    gc.collect()


async def test_what_a_store_has_let_go_of_is_read_again(new_store, wired, costs):
    store = wired()
    await new_store().save_history("t", numbered(40))
    await new_store().compact("t", "gist", through="m40")
    await new_store().compact("t", "newer", through="m40")
    await store.load_history("t")
    await cool(store)
    await costs(
        store.save_history("t", numbered(41)[-2:], exclusive=True), "from 41, from 39, append m41"
    )
    await costs(
        store.save_history("t", [edited("m1")], update=True),
        "from 42, at 0, append m1, from 42, delete",
    )
    await costs(store.append_messages("t", numbered(2)[1:]), "from 43, at 1")
    await new_store().remove_messages("t", ["m3"])
    await costs(store.append_messages("t", numbered(3)[2:]), "from 43, at 2, back 15, append m3")


async def test_an_opening_message_is_changed_only_after_a_search_for_its_updates(
    new_store, wired, costs
):
    prompt, history = ChatMessage.system("Be brief.", id="p"), numbered(130)
    await new_store().save_history("t", [prompt, *history])
    changed = [attrs.evolve(prompt, content="Be kind."), *history[-2:-1], edited("m130")]
    await costs(
        wired().save_history("t", changed, update=True),
        "back 17, at 0, back 102, back 118, append p..m130, from 130, delete, delete",
    )
    await costs(wired().delete_history("t"), "back 14, back 102, back 115" + ", delete" * 131)


async def test_failures_are_charged_to_one_budget_that_each_gain_renews(new_store, wired, costs):
    every_other = dict.fromkeys(range(2, 12, 2), "unsent")
    await costs(
        wired().append_messages("t", numbered(450)),
        "append m1..m100, append m101..m200, append m101..m200, append m201..m300, append"
        " m201..m300, append m301..m400, append m301..m400, append m401..m450, append "
        "m401..m450",
        every_other,
    )
    thrice = dict.fromkeys([2, 3, 4, 6, 7, 8], "unsent")
    await costs(
        wired().save_history("t", numbered(450)[250:251]),
        "back 15, back 102, back 102, back 102, back 102, back 116, back 116, back 116, back 116",
        thrice,
    )
    await costs(
        wired().remove_messages("t", ["m448", "m449", "m450"]),
        "back 17, delete, delete, delete, delete, delete, delete, delete, delete, delete",
        thrice,
    )
    await costs(
        wired().append_messages("t", numbered(101, "a")),
        "append a1..a100, append a101, PermissionDeniedError",
        {2: 403},
    )
    four_times = dict.fromkeys(range(2, 6), "unsent")
    await costs(
        wired().append_messages("t", numbered(101, "b")),
        "append b1..b100, append b101, append b101, append b101, append b101, TransportError",
        four_times,
    )
    ignored = dict.fromkeys(range(2, 40, 2), "ignored")
    await costs(
        wired(verify=True).remove_messages("t", ["b100"]),
        "back 15, delete, from 648, delete, from 648, delete, from 648, delete, from 648,"
        " TransportError",
        ignored,
    )


async def test_a_long_gap_is_read_a_page_at_a_time(wired, costs, raw):
    store = wired()
    await store.save_history("t", numbered(1))
    append_raw(raw, "t", *map(foreign_row, ids(numbered(2010, "x"))))
    thrice = dict.fromkeys([1, 2, 3, 5, 6, 7, 9, 10], "unsent")
    await costs(
        store.save_history("t", numbered(1)),
        "from 0, from 0, from 0, from 0, from 999, from 999, from 999, from 999, from "
        "1998, from 1998, from 1998",
        thrice,
    )


async def test_batches_stop_at_a_surprise_unless_they_are_appends(new_store, wired, costs):
    meanwhile = {2: lambda: new_store().append_messages("t", numbered(1, "x"))}
    await costs(
        wired().append_messages("t", numbered(201)),
        "append m1..m100, append m101..m200, append m201",
        meanwhile,
    )
    meanwhile = {2: lambda: new_store().append_messages("t", numbered(1, "y"))}
    await costs(
        wired().save_history("t", numbered(302)[200:]),
        "back 116, append m202..m301, from 201, append m302",
        meanwhile,
    )
    await costs(
        wired().save_history("t", [edited("m302"), *numbered(1, "z")], update=True),
        "back 16, append m302..z1, from 303, delete",
    )


async def test_a_long_repair_is_finished_for_other_clients_too(new_store, wired, costs, stored):
    await new_store().save_history("t", numbered(102)[100:])
    await costs(
        wired().save_history("t", numbered(102)),
        "back 116, append m1..m100, from 1, append m101..m102, from 101, delete, delete",
    )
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


async def test_a_message_that_this_call_put_at_the_end_vouches_for_no_other(wired, wire, raw):
    async def remove_the_last_one():
        raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[-3]['id']}")

    append_raw(raw, "t", *map(foreign_row, ["m2", *ids(numbered(30, "x"))]))
    store = wired(verify=True)
    await store.load_history("t")
    wire.seen, wire.faults = [], {2: remove_the_last_one}
    await store.save_history("t", [*numbered(1), ChatMessage.user("text", id="m2"), numbered(3)[2]])
    assert stored_ids(raw, "t").count("m2") == 1


async def test_an_append_leaves_tidying_to_a_call_that_reads(wired, costs):
    await wired().save_history("t", numbered(40))
    await costs(
        wired().update_message("t", edited("m1")),
        "back 16, back 102, append m1, from 39",
        {4: "killed"},
    )
    await costs(
        wired().update_message("t", edited("m2")), "back 16, back 102, append m2", {3: "killed"}
    )
    store = wired()
    await store.load_history("t")
    await costs(store.append_messages("t", numbered(1, "n")), "append n1")
    again = wired().update_message("t", ChatMessage.user("again", id="m2"))
    await costs(
        again,
        "back 16, at 1, append m2, from 42, append m2, back 16, at 1, restore, from 42, "
        "append m2, from 42, delete, delete",
        {3: 500, 5: 500},
    )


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


async def test_an_exclusive_save_is_refused_by_the_server_itself(new_store, wired, costs, stored):
    await new_store().save_history("t", numbered(1))
    meanwhile = {2: lambda: new_store().save_history("t", numbered(2), exclusive=True)}
    turn = numbered(1) + numbered(2, "n")
    await costs(
        wired().save_history("t", turn, exclusive=True),
        "back 17, append n1..n2, from 0, StaleHistoryError",
        meanwhile,
    )
    meanwhile = {2: lambda: new_store().append_messages("t", numbered(1, "x")), 5: "unanswered"}
    turn = numbered(2) + numbered(2, "n")
    await costs(
        wired().save_history("t", turn, exclusive=True),
        "back 18, append n1..n2, from 1, delete, delete, delete, from 3, StaleHistoryError",
        meanwhile,
    )
    assert sorted(await stored()) == ["m1", "m2", "x1"]
    await costs(
        wired().save_history("t", [edited("m1")], exclusive=True, update=True),
        "back 15, StaleHistoryError",
    )
    await costs(wired().save_history("t", numbered(2), exclusive=True, update=True), "back 16")


async def test_an_exclusive_save_does_not_restore_a_removed_message(new_store, wired, costs):
    await new_store().save_history("t", numbered(3))
    await new_store().remove_messages("t", ["m2"])
    await costs(
        wired().save_history("t", numbered(4), exclusive=True), "back 18, StaleHistoryError"
    )


async def test_the_first_turn_is_exclusive_though_its_row_id_is_taken(wired, costs, raw, workspace):
    append_raw(raw, "squatter", {**foreign_row("x"), "id": row_id(workspace, "t", ["first", None])})
    await costs(
        wired().save_history("t", numbered(1), exclusive=True),
        "back 15, append m1, from 0, append m1, back 15, restore, from 0, append m1 "
        "owned, from 0, append m1, from 0",
    )
    await costs(
        wired().update_message("t", edited("m1")),
        "back 16, restore, from 0, append m1, from 0, append m1, back 16, append m1, from"
        " 0, delete",
        {4: 500, 6: 500},
    )


async def test_ids_that_deletes_have_spent_are_passed_over(wired, costs, raw, workspace):
    store = wired()
    for n in range(2):
        await store.save_history("t", numbered(1))
        await costs(
            store.remove_messages("t", ["m1"]),
            f"from {n}, delete, delete, from {n}",
            {2: "unanswered"},
        )
    await store.save_history("t", numbered(1))
    assert stored_rows(raw, "t")[0]["id"] == row_id(workspace, "t", ["again", "m1", 2])


async def test_a_removal_whose_reply_is_lost_is_still_reported(wired, wire):
    await wired().save_history("t", numbered(1))
    wire.seen, wire.faults = [], {2: "unanswered"}
    assert await wired().remove_messages("t", ["m1"]) == ["m1"]


async def test_a_replacement_retires_what_has_not_arrived_and_revives(
    new_store, wired, costs, stored
):
    await new_store().save_history("t", numbered(1))
    await costs(
        wired().replace_messages("t", ["m1", "m2"], numbered(1, "n")),
        "back 17, append n1, from 0, delete",
    )
    assert (await new_store().save_history("t", numbered(2))).replaced == ("m1", "m2")
    await costs(
        wired().replace_messages("t", ["n1"], numbered(1)), "back 16, append m1, from 1, delete"
    )
    assert await stored() == ["m1"]


async def test_an_unreadable_row_cannot_carry_a_mark(store, raw):
    append_raw(raw, "t", {"role": "user", "content": [{"type": "tool_call", "data": {"name": 5}}]})
    await store.append_messages("t", numbered(1))
    await store.replace_messages("t", ["m1"], [])
    assert len(stored_rows(raw, "t")) == 1


async def test_only_a_removal_deletes_another_clients_second_copy(wired, costs, raw):
    append_raw(raw, "t", *map(foreign_row, "aabb"))
    await costs(wired().remove_messages("t", ["b"]), "back 15, delete, delete")
    assert stored_ids(raw, "t") == ["a", "a"]


async def test_a_thread_that_never_holds_still_is_an_error(transport, new_store):
    async def send(request):
        missing = reply(404, {"detail": "Thread t not found"})
        return (
            await transport.send(request) if dict(request.query).get("order") != "asc" else missing
        )

    await new_store().save_history("t", numbered(1))
    store = new_store(Via(send), verify=True, retry=Retry(attempts=1))
    with pytest.raises(TransportError, match="keeps changing"):
        await store.save_history("t", numbered(1))


async def test_a_batch_ends_before_it_outgrows_a_proxy(wired, costs):
    await costs(
        wired().append_messages("t", numbered(3, text="x" * 400_000)), "append m1..m2, append m3"
    )


async def test_a_row_that_the_spec_does_not_allow_can_be_copied_and_carry_a_mark(
    store, raw, stored
):
    await store.save_history(
        "t", [ChatMessage(id="odd", role="narrator"), *numbered(1)], strict=False
    )
    await store.replace_messages("t", ["m1"], [])
    assert await stored() == ["odd"]


async def test_a_batch_that_the_server_drops_is_halved(wired, costs, raw):
    async def drop_all():
        for row in stored_rows(raw, "t"):
            raw.delete(f"/v1/threads/t/messages/{row['id']}")

    await costs(
        wired(verify=True).save_history("t", numbered(4)),
        "back 18, append m1..m4, from 0, back 18, append m1..m2, from 0, append m3, from "
        "5, append m4, from 6",
        {3: drop_all},
    )


async def test_rows_of_another_writer_are_not_claimed_after_a_refusal(wired, raw, workspace):
    store = wired()
    await store.save_history("t", numbered(1))
    rows = [
        {**foreign_row(m.id, m.text), "id": row_id(workspace, "t", m.id)} for m in numbered(3)[1:]
    ]
    assert append_raw(raw, "t", *rows, rows[0]).status_code == 500
    assert (await store.save_history("t", numbered(3))).appended == ()
