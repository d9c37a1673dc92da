"""The checkpointer under fast nodes, many branches, large states and a restored database."""

import asyncio
import contextlib
import random
import sqlite3
import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, interrupt

from memorylayer_client import StaleHistoryError, TransportError
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from tests.integrations.test_langgraph import CONFIG, DeltaTally, Tally, latest, noise, put
from tests.support import ONCE, Meter, Via, gather, is_append

pytestmark = pytest.mark.anyio


@pytest.fixture
def new_saver(make):
    return lambda via=None, **options: make(MemoryLayerSaver, via, **options)


def counter(saver, steps, during=None, state=Tally):
    """A graph that adds a number to its items in each step."""

    async def count(values):
        update = await during(len(values["items"])) if during else None
        return update or {"items": [len(values["items"])]}

    def route(values):
        return "count" if len(values["items"]) < steps else END

    builder = StateGraph(state).add_node(count).add_edge(START, "count")
    return builder.add_conditional_edges("count", route).compile(checkpointer=saver)


async def history(saver, state=Tally):
    found = counter(saver, 0, state=state).aget_state_history(CONFIG)
    return [
        (one.metadata["step"], one.values, [t.result for t in one.tasks]) async for one in found
    ]


class Outrun:
    """Holds up the first append until the graph is in its last step, and fails a later one."""

    def __init__(self, transport, steps, failing=None):
        self.transport, self.steps, self.failing = transport, steps, failing
        self.appends, self.is_ahead = 0, asyncio.Event()

    async def during(self, step):
        if step == self.steps - 1:
            self.is_ahead.set()

    async def send(self, request):
        if is_append(request):
            self.appends += 1
            await self.is_ahead.wait()
            if self.appends == self.failing:
                raise TransportError("down")
        return await self.transport.send(request)


@pytest.mark.parametrize("state", [Tally, DeltaTally])
async def test_it_catches_up_with_a_graph_in_a_few_appends(new_saver, transport, state):
    slow, reference = Outrun(transport, 40), InMemorySaver()
    await counter(new_saver(slow), 40, slow.during, state).ainvoke({"items": []}, CONFIG)
    await counter(reference, 40, state=state).ainvoke({"items": []}, CONFIG)
    assert await history(new_saver(), state) == await history(reference, state)
    assert slow.appends <= 8


def blocking_counter(saver, steps, during, state):
    def count(values):
        during(len(values["items"]))
        return {"items": [len(values["items"])]}

    builder = StateGraph(state).add_node(count).add_edge(START, "count")
    builder.add_conditional_edges("count", lambda s: "count" if len(s["items"]) < steps else END)
    return builder.compile(checkpointer=saver)


@pytest.mark.parametrize("state", [Tally, DeltaTally])
async def test_it_catches_up_with_a_synchronous_graph_on_a_few_threads(new_saver, transport, state):
    async def send(request):
        if is_append(request):
            appends.append(request)
            await asyncio.to_thread(is_ahead.wait)
        return await transport.send(request)

    appends, is_ahead, reference = [], threading.Event(), InMemorySaver()
    graph = blocking_counter(new_saver(Via(send)), 40, lambda n: n == 39 and is_ahead.set(), state)
    await asyncio.to_thread(graph.invoke, {"items": []}, CONFIG | {"max_concurrency": 4})
    await counter(reference, 40, state=state).ainvoke({"items": []}, CONFIG)
    assert await history(new_saver(), state) == await history(reference, state)
    assert len(appends) <= 8


@pytest.mark.parametrize("failing", [1, 2])
async def test_a_failed_append_fails_the_run_and_leaves_no_gap(new_saver, transport, failing):
    slow = Outrun(transport, 20, failing)
    graph = counter(new_saver(slow, retry=ONCE), 20, slow.during, DeltaTally)
    with pytest.raises(TransportError, match="down"):
        await graph.ainvoke({"items": []}, CONFIG)
    stored = [found[:2] for found in await history(new_saver(), DeltaTally)][::-1]
    assert stored == [(n, {"items": list(range(n))}) for n in range(-1, len(stored) - 1)]


async def test_what_was_queued_is_stored_if_a_later_state_cannot_be(new_saver, transport):
    async def during(step):
        await slow.during(step)
        return {"items": [object()]} if step == 10 else None

    slow = Outrun(transport, 11)
    with pytest.raises(TypeError, match="serializable"):
        await counter(new_saver(slow), 20, during).ainvoke({"items": []}, CONFIG)
    assert (await latest(new_saver()))["items"] == list(range(10))


async def test_a_run_stores_no_checkpoint_behind_writes_that_were_lost(new_saver, transport):
    slow = Outrun(transport, 1, failing=1)
    saver = new_saver(slow, retry=ONCE)
    run = {"configurable": {"thread_id": "t", "checkpoint_id": "00000", "runtime": Runtime()}}
    first, second = (asyncio.create_task(saver.aput_writes(run, [("n", 1)], t)) for t in "ab")
    await first  # The second call answers for both.
    slow.is_ahead.set()
    with pytest.raises(TransportError, match="down"):
        await second
    with pytest.raises(TransportError, match="down"):
        await put(saver, 1, run, n=2)
    assert await latest(new_saver()) is None


async def test_with_sync_durability_no_step_begins_before_the_last_is_stored(new_saver):
    async def during(step):
        if step:
            seen.append((await latest(new_saver()))["items"])

    seen = []
    await counter(new_saver(), 5, during).ainvoke({"items": []}, CONFIG, durability="sync")
    assert seen == [list(range(step)) for step in range(1, 5)]


async def test_a_cancelled_call_does_not_take_along_those_that_it_was_sending(new_saver, transport):
    async def send(request):
        response = await transport.send(request)
        if is_append(request) and not calls[0].done():
            calls[0].cancel()
        elif is_append(request) and not calls[1].done():
            calls[1].cancel()  # It is sending its own checkpoint and the other two.
        await asyncio.sleep(0)
        return response

    saver = new_saver(Via(send))
    calls = [asyncio.create_task(put(saver, number, n=number)) for number in range(4)]
    await asyncio.wait(calls)
    assert [call.cancelled() for call in calls] == [True, True, False, False]
    listed = [found.metadata["step"] async for found in new_saver().alist(CONFIG)]
    assert listed == [3, 2, 1, 0]


async def test_resuming_many_subgraphs_reads_the_log_a_few_times(new_saver, transport):
    def graph(saver):
        inner = StateGraph(Tally).add_node("ask", ask).add_edge(START, "ask").compile()
        builder = StateGraph(Tally).add_node("inner", inner)
        builder.add_conditional_edges(START, lambda state: [Send("inner", state)] * 30)
        return builder.compile(checkpointer=saver)

    async def ask(state):
        return {"items": [interrupt("Go on?")]}

    paused = await graph(new_saver()).ainvoke({"items": []}, CONFIG)
    resume = Command(resume={question.id: "yes" for question in paused["__interrupt__"]})
    result = await graph(new_saver(meter := Meter(transport))).ainvoke(resume, CONFIG)
    assert result == {"items": ["yes"] * 30}
    whole = Meter(transport)
    assert len([one async for one in new_saver(whole).alist(CONFIG)]) > 90
    assert meter.bytes < 4 * whole.bytes
    assert len(meter.requests) < 90


async def test_earlier_large_states_are_not_read_with_the_latest(new_saver, transport):
    saver = new_saver()
    for number in range(3):
        picture = random.Random(number).randbytes(200_000)
        config = await put(saver, number, picture=picture)
        # Enough rows that a first read ends among them.
        await gather(*(saver.aput_writes(config, [("n", n)], "task") for n in range(250)))
    assert await latest(new_saver(meter := Meter(transport))) == {"picture": picture}
    assert meter.bytes < 1_000_000


async def test_a_listing_lets_other_tasks_run(new_saver):
    saver, turns = new_saver(), []
    await gather(*(put(saver, number, n=number) for number in range(20)))
    async for _ in saver.alist(CONFIG):
        assert not turns or turns[-1].done()
        turns.append(asyncio.create_task(asyncio.sleep(0)))
    assert len(turns) == 20


@pytest.fixture
def backup(server, workspace):
    """Copies the saver's tables, and gives a function that puts the copy back."""

    def run(query, *values):
        with contextlib.closing(sqlite3.connect(server.database, timeout=60)) as db, db:
            return db.execute(query, values).fetchall()

    def take():
        def restore():
            for table, rows in copy.items():
                run(f"DELETE FROM {table} WHERE workspace_id = ?", home)
                for row in rows:
                    run(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", *row)

        home, tables = f"{workspace}.checkpoints", ("chat_threads", "chat_messages")
        copy = {t: run(f"SELECT * FROM {t} WHERE workspace_id = ?", home) for t in tables}
        return restore

    return take


@pytest.mark.sqlite_only("it sets the database back")
@pytest.mark.parametrize(
    ("kept", "written_since"), [(0, 0), (1, 0), (3, 0), (3, 1), (3, 3), (3, 5)]
)
async def test_checkpoints_after_a_restore_are_readable(new_saver, backup, kept, written_since):
    """With (3, 3), the other saver brings the count of rows back to what this one expects."""
    saver, items = new_saver(), []
    for number in range(8):
        if number == kept:
            restore = backup()
        if number == 6:
            restore()
            for _ in range(written_since):
                await put(new_saver(), kept, items=[])
        items.append(noise(number))
        await put(saver, number, items=items)
        assert await latest(new_saver()) == {"items": items}


@pytest.mark.sqlite_only("it sets the database back")
@pytest.mark.parametrize("copied_in", [2, 4])
async def test_a_run_raises_if_a_restore_takes_what_its_delta_channel_needs(
    new_saver, backup, copied_in
):
    async def during(step):
        if step == copied_in:
            restores.append(backup())
        if step == 6:
            restores.pop()()

    restores, graph = [], counter(new_saver(), 9, state=DeltaTally)
    with pytest.raises(StaleHistoryError, match="restore of the database"):
        await counter(new_saver(), 9, during, DeltaTally).ainvoke(
            {"items": []}, CONFIG, durability="sync"
        )
    assert (await graph.aget_state(CONFIG)).values == {"items": list(range(copied_in))}
    assert await graph.ainvoke(None, CONFIG) == {"items": list(range(9))}


async def test_a_copy_for_another_workspace_has_its_own_checkpoints(new_saver, workspace):
    saver = new_saver()
    await put(saver.using(workspace=f"{workspace}-2").using(), 1, n=1)
    assert await latest(saver) is None
    assert await latest(new_saver(workspace=f"{workspace}-2")) == {"n": 1}
