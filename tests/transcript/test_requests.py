"""The requests that each kind of call makes, one by one. A change here is a change in cost."""

import contextlib
import json

import attrs
import pytest

from memorylayer_client import ChatMessage, MemoryLayerError, Retry, TransportError
from tests.support import (
    Killed,
    append_raw,
    foreign_row,
    gather,
    ids,
    is_append,
    numbered,
    reply,
    strand_rows,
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
    await costs(wired(verify=True).append_messages("t", numbered(1, "d")), "append d1, from 244")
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
