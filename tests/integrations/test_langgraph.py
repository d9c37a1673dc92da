import asyncio
import base64
import contextlib
import itertools
import operator
import random
import sqlite3
import subprocess
import sys
import zlib
from typing import Annotated, TypedDict

import attrs
import ormsgpack
import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from memorylayer_client import (
    Authority,
    ChatMessage,
    DecodeError,
    HttpTransport,
    Recaller,
    Store,
    TransportError,
)
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from memorylayer_client.testing import FaultyTransport
from tests.conflicts import conflicts
from tests.integrations.comparison import compare
from tests.support import ONCE, Meter, Via, gather, is_append, reply

pytestmark = pytest.mark.anyio

CONFIG = {"configurable": {"thread_id": "t"}}
ROOT = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}


@pytest.fixture
def new_saver(make):
    return lambda via=None, **options: make(MemoryLayerSaver, via, **options)


@pytest.fixture
def stored(server, edition, workspace):
    """The text of the rows that the server's database has for the saver."""

    def read():
        if edition == "postgresql":
            query = f"""SELECT content::text || messages.metadata::text FROM messages
                JOIN threads ON thread = row_id WHERE workspace_id = '{workspace}.checkpoints'"""
            return [text for [text] in server.sql(query)]
        query = "SELECT content || metadata FROM chat_messages WHERE workspace_id = ?"
        with contextlib.closing(sqlite3.connect(server.database)) as database:
            return [text for (text,) in database.execute(query, [f"{workspace}.checkpoints"])]

    return read


@pytest.fixture
def unpacked(make, workspace):
    """Everything in the saver's rows, with base64 and compression undone."""

    async def read():
        store = make(Store, workspace=f"{workspace}.checkpoints", window=None)
        rows = [m async for t in store.list_threads() for m in await store.load_history(t.id)]
        return [zlib.decompress(base64.b64decode(m.meta["langgraph"]["data"])) for m in rows]

    return read


def noise(seed, size=2000):
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()[:size]


def chain(*nodes, state=MessagesState, saver=None):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, nodes[0].__name__).compile(checkpointer=saver)


def answer(state):
    return {"messages": [AIMessage(noise(len(state["messages"]), 400))]}


async def put(saver, number, config=ROOT, **values):
    checkpoint = generate_checkpoint(checkpoint_id=f"{number:05}", channel_values=values)
    return await saver.aput(config, checkpoint, {"step": number}, {})


async def latest(saver, config=ROOT):
    found = await saver.aget_tuple(config)
    return found and found.checkpoint["channel_values"]


async def test_it_passes_the_whole_conformance_suite_under_faults(new_saver, transport, workspace):
    via, numbers = FaultyTransport(transport, drop=0.05, lose_reply=0.05), itertools.count()

    @checkpointer_test(name="MemoryLayerSaver")
    async def saver():
        yield new_saver(via, workspace=f"{workspace}-{next(numbers)}")

    results = (await validate(saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert all(result.passed for result in results)
    assert sum(result.tests_passed for result in results) >= 81
    assert min(via.faults["drop"], via.faults["lose_reply"]) > 20


class Tally(TypedDict):
    items: Annotated[list, operator.add]


def extend(items, batches):
    return [*items, *itertools.chain(*batches)]


class DeltaTally(TypedDict):
    items: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


def noting(run):
    def think(state):
        run.model_saw(state)
        return {"items": [noise(len(state["items"]), 300)]}

    return think


def ask(state):
    return {"items": [interrupt("First?"), interrupt("Second?")]}


async def play(run, graph, given, config=CONFIG, **options):
    async for event in graph().astream(given, config, subgraphs=True, **options):
        run.streamed(event)
    run.returned(await graph().aget_state(CONFIG, subgraphs=True))


async def approvals_in_a_subgraph(run):
    def graph():
        builder = StateGraph(Tally).add_node("inner", chain(noting(run), ask, state=Tally))
        return builder.add_edge(START, "inner").compile(checkpointer=run.storage())

    for given in [{"items": ["go"]}, Command(resume="yes"), Command(resume="no"), {"items": []}]:
        await play(run, graph, given)


async def time_travel(run):
    def graph():
        return chain(noting(run), state=Tally, saver=run.storage())

    for word in "abc":
        await play(run, graph, {"items": [word]})
    past = [state async for state in graph().aget_state_history(CONFIG)]
    await play(run, graph, None, past[4].config)
    await play(run, graph, None, await graph().aupdate_state(past[7].config, {"items": ["z"]}))
    run.returned([state async for state in graph().aget_state_history(CONFIG)])
    options = {"before": past[1].config, "filter": {"source": "loop"}, "limit": 3}
    run.returned([state async for state in graph().aget_state_history(CONFIG, **options)])


async def a_failed_branch_is_all_that_runs_again(run):
    failures = [OSError("down")] * 2

    async def work(item):
        run.model_saw(item)
        if item == 3 and failures:
            for _ in range(100):
                await asyncio.sleep(0)  # Lets the other branches finish.
            raise failures.pop()
        return {"items": [item]}

    def graph():
        retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=OSError)
        builder = StateGraph(Tally).add_node(work, retry_policy=retry)
        builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(12)])
        return builder.compile(checkpointer=run.storage())

    with pytest.raises(OSError, match="down"):
        await graph().ainvoke({"items": []}, CONFIG)
    run.returned(await graph().ainvoke(None, CONFIG))


async def a_delta_channel_in_each_durability(run):
    def graph():
        return chain(noting(run), state=DeltaTally, saver=run.storage())

    for durability in ["async", "sync", "exit"] * 2:
        await play(run, graph, {"items": [durability]}, durability=durability)


async def synchronous_calls_under_a_running_loop(run):
    def graph():
        return chain(noting(run), ask, state=DeltaTally, saver=run.storage())

    for given in [{"items": ["go"]}, Command(resume="yes"), Command(resume="no")]:
        run.returned(graph().invoke(given, CONFIG))
    run.returned(list(graph().get_state_history(CONFIG)))
    run.storage().delete_thread("t")
    run.returned(graph().get_state(CONFIG).values)


@pytest.mark.parametrize(
    "scenario",
    [
        approvals_in_a_subgraph,
        time_travel,
        a_failed_branch_is_all_that_runs_again,
        a_delta_channel_in_each_durability,
        synchronous_calls_under_a_running_loop,
    ],
)
async def test_a_graph_runs_as_on_the_in_memory_saver(scenario, new_saver, new_store):
    options = {"reference": InMemorySaver(), "ours": lambda _: new_saver(), "said": []}
    await compare(scenario, new_store=new_store, **options)


PAUSING = """
import sys
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from memorylayer_client import HttpTransport
from memorylayer_client.integrations.langgraph import MemoryLayerSaver

def build(saver):
    builder = StateGraph(str).add_node("pay", lambda bill: f"{bill}: {interrupt('Pay?')}")
    return builder.add_edge(START, "pay").compile(checkpointer=saver)

if __name__ == "__main__":
    saver = MemoryLayerSaver(HttpTransport(sys.argv[1]), workspace=sys.argv[2])
    build(saver).invoke("rent", {"configurable": {"thread_id": "t"}})
"""


async def test_a_run_paused_in_one_process_resumes_in_another(server, workspace, new_saver):
    subprocess.run([sys.executable, "-c", PAUSING, server.url, workspace], check=True, timeout=300)
    exec(PAUSING, program := {"__name__": "worker"})
    graph = program["build"](new_saver())
    assert (await graph.aget_state(CONFIG)).interrupts[0].value == "Pay?"
    assert await graph.ainvoke(Command(resume="paid"), CONFIG) == "rent: paid"


@pytest.mark.sqlite_only("only there does one request's conflict undo another's write")
async def test_no_run_lacks_a_checkpoint_beside_another_clients_conflicts(
    server, transport, workspace
):
    async def history(saver, config):
        found = [one async for one in saver.alist(config)]
        return [(one.metadata["step"], len(one.pending_writes)) for one in found]

    configs = [{"configurable": {"thread_id": number}} for number in range(40)]
    await chain(answer, saver=(reference := InMemorySaver())).ainvoke({"messages": ["Hi"]}, CONFIG)
    graph = chain(answer, saver=MemoryLayerSaver(transport, workspace=workspace))
    with conflicts(server.url) as rival:
        results = [await graph.ainvoke({"messages": ["Hi"]}, config) for config in configs]
    assert rival.conflicts > 40
    saver, whole = (
        MemoryLayerSaver(transport, workspace=workspace),
        await history(reference, CONFIG),
    )
    assert [await history(saver, config) for config in configs] == [whole] * 40
    assert [(await latest(saver, c))["messages"] for c in configs] == [
        result["messages"] for result in results
    ]


async def test_a_checkpoint_takes_three_requests_and_a_prune_one_for_each_row(new_saver, transport):
    saver = new_saver(meter := Meter(transport))
    for number in range(30):
        meter.reset()
        await put(saver, number, same=noise(0), n=number)
        assert number < 2 or len(meter.requests) <= 3
    meter.reset()
    await saver.aprune(["t"])
    assert len(meter.requests) <= 30 + 24


async def test_a_checkpoint_whose_reply_is_lost_goes_with_a_thread_deleted_meanwhile(
    new_saver, transport, stored
):
    async def send(request):
        response = await transport.send(request)
        if is_append(request) and deletes:
            await deletes.pop()("t")
            raise TransportError("the reply was lost")
        return response

    saver, deletes = new_saver(Via(send)), []
    await put(saver, 1, same=noise(0))
    deletes.append(new_saver().adelete_thread)
    await put(saver, 2, same=noise(0), secret="hunter2")
    assert stored() == []
    await put(saver, 3, same=noise(0))
    assert await latest(new_saver()) == {"same": noise(0)}


async def test_bytes_grow_with_the_conversation_and_reads_stay_few(new_saver, transport, stored):
    saver, config, items, sizes = new_saver(), ROOT, [], []
    for turn in range(40):
        items.append({"text": noise(turn, 3000)})
        config = await put(saver, turn, config, items=items)
        if turn % 5 == 4:
            sizes.append(sum(map(len, stored())))
            counted = Meter(transport)
            assert await latest(new_saver(counted)) == {"items": items}
            assert len(counted.requests) <= 4
    assert sizes[-1] < 2.5 * sizes[3] < 5 * 3000 * 40


async def test_a_long_history_of_a_small_state_is_not_read(new_saver, transport):
    saver, rows = new_saver(), []
    await put(saver, 0, {"configurable": {"thread_id": "t", "checkpoint_ns": "idle"}}, n="idle")
    for number in range(1, 110):
        await put(saver, number, n=number, text=noise(number, 4000))

    async def count(request):
        response = await transport.send(request)
        rows.append(response.body.count(b'"message_index"'))
        return response

    assert (await latest(new_saver(Via(count))))["n"] == 109
    new = {"configurable": {"thread_id": "t", "checkpoint_ns": "new"}}
    assert await latest(new_saver(Via(count)), new) is None
    assert max(rows) < 100
    new["configurable"]["checkpoint_ns"] = "idle"
    assert await latest(new_saver(), new) == {"n": "idle"}


async def test_it_answers_as_the_in_memory_saver_whatever_the_order_of_writes(new_saver, transport):
    chance, reference = random.Random(3), InMemorySaver()
    late = FaultyTransport(transport, drop=0.05, lose_reply=0.05, delay=0.05, when=is_append)
    savers = [new_saver(late), new_saver(late)]
    for step in range(60):
        namespace, number = chance.choice(["", "", "sub"]), f"{step + chance.randrange(30):05}"
        place = {"thread_id": "t", "checkpoint_ns": namespace}
        config = {"configurable": {**place, "checkpoint_id": number}}
        value = [noise(chance.randrange(40), 4000), noise(step, 6000)]
        if chance.random() < 0.5:
            versions = {"value": step}
            checkpoint = generate_checkpoint(
                checkpoint_id=number, channel_values={"value": value}, channel_versions=versions
            )
            name, args = "aput", ({"configurable": place}, checkpoint, {}, versions)
        else:
            channel, task = chance.choice(["value", "__interrupt__"]), chance.choice("ab")
            name, args = "aput_writes", (config, [(channel, value)], task, task)
        for saver in (reference, chance.choice(savers)):
            await getattr(saver, name)(*args)
        if step % 8 == 0:
            place["checkpoint_id"] = chance.choice([None, f"{chance.randrange(step + 1):05}"])
            asked = {"configurable": place}
            assert await new_saver().aget_tuple(asked) == reference.get_tuple(asked)
    everything = sorted(reference.list(CONFIG), key=repr)
    assert sorted([found async for found in new_saver().alist(None)], key=repr) == everything


async def test_subgraphs_share_the_conversations_bytes(new_saver, stored):
    builder = StateGraph(MessagesState).add_node("agent", chain(answer))
    graph = builder.add_edge(START, "agent").compile(checkpointer=new_saver())
    await graph.ainvoke({"messages": [noise(0, 200_000)]}, CONFIG)
    await graph.ainvoke({"messages": ["More"]}, CONFIG)
    before = sum(map(len, stored()))
    await graph.ainvoke({"messages": ["More"]}, CONFIG)
    assert sum(map(len, stored())) - before < 30_000


async def test_a_large_state_passes_a_proxys_limit_row_by_row(new_saver, stored):
    picture = random.Random(0).randbytes(2_000_000)
    await put(new_saver(), 1, picture=picture)
    assert await latest(new_saver()) == {"picture": picture}
    assert max(map(len, stored())) < 2**20


@pytest.mark.parametrize("thread_id", ["a/b", "user", "..", "é" * 3000, 7])
async def test_any_thread_id_works(new_saver, thread_id):
    config = {"configurable": {"thread_id": thread_id}}
    await put(new_saver(), 1, config, n=1)
    assert await latest(new_saver(), config) == {"n": 1}


async def test_state_is_in_no_thread_list_transcript_or_recall(new_saver, store, make, transport):
    seen = Meter(transport)
    await chain(answer, saver=new_saver(seen)).ainvoke({"messages": ["zebra crossing"]}, CONFIG)
    assert await store.list_threads().collect() == await store.load_history("t") == []
    assert await make(Recaller).recall("zebra crossing") == []
    # The server rolls back only under writes to memories, skills and the like.
    assert {request.route.split("/")[2] for request in seen.requests} <= {"threads", "workspaces"}


async def test_the_workspace_is_created_where_a_write_does_not_do_it(new_saver, transport):
    async def strict(request):
        sent.append((request.method, request.path))
        if is_append(request) and ("POST", "/v1/workspaces") not in sent:
            return reply(404, {"detail": "Workspace not found"})
        return await transport.send(request)

    sent = []
    await put(new_saver(Via(strict)), 1, n=1)
    assert await latest(new_saver()) == {"n": 1}


@pytest.mark.parametrize("known_by", ["client", "proxy"])
async def test_users_with_one_thread_id_keep_apart(server, new_saver, known_by):
    def saver_of(user):
        authority = Authority(grant_id="g", subject_id=user)
        if known_by == "client":
            return shared.using(authority=authority)
        return new_saver(Via(lambda sent: door.send(attrs.evolve(sent, authority=authority))))

    async with HttpTransport(server.url) as door:
        shared = new_saver(door)
        savers = {user: saver_of(user) for user in ("alice", "bob")}
        for number, (user, saver) in enumerate([*savers.items()] * 2):
            await put(saver, number, user=user, same=noise(0))
        assert [found async for found in shared.alist(None)] == []
        await savers["alice"].adelete_thread("t")
        assert await latest(savers["alice"]) is None
        listed = [found.checkpoint["channel_values"] async for found in savers["bob"].alist(None)]
        assert listed == [{"user": "bob", "same": noise(0)}] * 2


async def test_deleting_a_thread_or_the_workspace_leaves_no_row(new_saver, stored, store):
    await chain(answer, saver=new_saver()).ainvoke({"messages": ["secret"]}, CONFIG)
    assert stored()
    await new_saver().adelete_thread("t")
    assert stored() == []
    await put(new_saver(), 1, n=1)
    await store.delete_workspace()
    assert stored() == []


async def test_pruning_erases_the_text_that_only_old_checkpoints_had(new_saver, unpacked):
    saver = new_saver()
    await put(saver, 1, kept=noise(1), secret="hunter2 " * 100)
    await put(saver, 2, kept=noise(1))
    assert b"hunter2" in b"".join(await unpacked())
    new_saver().prune(["t"])
    assert b"hunter2" not in b"".join(await unpacked())
    assert await latest(new_saver()) == {"kept": noise(1)}


async def test_a_prune_cut_short_at_any_request_loses_nothing(new_saver, transport, unpacked):
    for survived in itertools.count():
        saver = new_saver()
        await saver.adelete_thread("t")
        await put(saver, 1, kept=noise(1), secret="hunter2 " * 100)
        config = await put(saver, 2, kept=noise(1))
        for question in ["old?", "new?"]:
            await saver.aput_writes(config, [("__interrupt__", question)], "task")
        expected = await saver.aget_tuple(ROOT)
        dying = FaultyTransport(transport, script=[None] * survived + ["drop"] * 50)
        with contextlib.suppress(Exception):
            await new_saver(dying, retry=ONCE).aprune(["t"])
        assert await new_saver().aget_tuple(ROOT) == expected
        await new_saver().aprune(["t"])
        assert [found async for found in saver.alist(ROOT)] == [expected]
        assert b"hunter2" not in b"".join(await unpacked())
        if not dying.faults:
            break
    assert survived > 8


@pytest.mark.parametrize("erase", ["keep_latest", "delete"])
async def test_a_run_goes_on_while_another_process_erases(new_saver, erase):
    async def run():
        for number in range(30):
            await put(saver, number, same=noise(0), n=number)

    async def prune():
        for _ in range(4):
            await new_saver().aprune(["t"], strategy=erase)

    saver = new_saver()
    await gather(run(), prune())
    assert erase == "delete" or (await latest(new_saver()))["n"] == 29
    await put(saver, 30, same=noise(0), n=30)
    await new_saver().aprune(["t"], strategy=erase)
    await put(saver, 31, same=noise(0), n=30)
    assert await latest(new_saver()) == {"same": noise(0), "n": 30}


async def test_pruning_and_copying_keep_what_a_delta_channel_needs(new_saver):
    def agree(state):
        return {"items": ["ok"]}

    graph = chain(agree, state=DeltaTally, saver=(saver := new_saver()))
    for number in range(7):
        result = await graph.ainvoke({"items": [number]}, CONFIG)
    await saver.aprune(["t"])
    saver.copy_thread("t", "copy")
    assert 1 < len(list(saver.list(CONFIG))) < 10
    for thread_id in ("t", "copy"):
        state = await graph.aget_state({"configurable": {"thread_id": thread_id}})
        assert (state.values, state.config["configurable"]["thread_id"]) == (result, thread_id)


async def test_a_thread_moved_from_another_saver_goes_on(new_saver):
    old, new = InMemorySaver(), new_saver()
    await chain(answer, saver=old).ainvoke({"messages": ["One"]}, CONFIG)
    for found in old.list(CONFIG):
        await new.aput(found.parent_config or ROOT, found.checkpoint, found.metadata, {})
    result = await chain(answer, saver=new).ainvoke({"messages": ["Two"]}, CONFIG)
    assert [message.type for message in result["messages"]] == ["human", "ai"] * 2


class Scrambler:
    """Like a real cipher, it never gives the same bytes twice."""

    keys = itertools.cycle(range(1, 256))

    def encrypt(self, plaintext):
        key = next(self.keys)
        return "xor", bytes([key, *(byte ^ key for byte in plaintext)])

    def decrypt(self, name, ciphertext):
        return bytes(byte ^ ciphertext[0] for byte in ciphertext[1:])


async def test_encrypted_state_is_unreadable_and_still_shared(new_saver, stored, unpacked):
    saver = new_saver(serde=EncryptedSerializer(Scrambler()))
    for number in range(10):
        await put(saver, number, text=noise(0, 20_000))
    assert await latest(saver) == {"text": noise(0, 20_000)}
    assert sum(map(len, stored())) < 3 * 20_000
    with pytest.raises(zlib.error):
        await unpacked()
    with pytest.raises(DecodeError, match="pass the EncryptedSerializer"):
        await latest(new_saver())


async def test_a_checkpoint_that_lost_a_row_is_left_out_aloud(new_saver, make, workspace, caplog):
    saver, store = new_saver(), make(Store, workspace=f"{workspace}.checkpoints")
    for number, text in enumerate(["first", noise(1), noise(1), noise(1)]):
        await put(saver, number, text=text)
    (thread,) = await store.list_threads().collect()
    await store.remove_messages(
        thread.id, [m.id for m in await store.load_history(thread.id)][1:-1]
    )
    assert await latest(new_saver()) == {"text": "first"}
    assert "('', '00003')] lack data" in caplog.text


async def test_bad_arguments_are_named(new_saver):
    with pytest.raises(ValueError, match="thread_ids must be a list"):
        await new_saver().aprune("t")
    with pytest.raises(ValueError, match="strategy must be"):
        await new_saver().aprune(["t"], strategy="oldest")


LOG = "langgraph-2d06b2c705025d0ac359b8c29837bdd2"


async def test_the_stored_format_is_pinned(new_saver, make, workspace, unpacked):
    config = {"configurable": {"thread_id": "t", "checkpoint_ns": "ns", "checkpoint_id": "0"}}
    saver, text = new_saver(), b"a" * 300
    config = await saver.aput(config, {"id": "1", "channel_values": {"text": text}}, {}, {})
    await saver.aput_writes(config, [("count", 7)], "task", "path")
    store = make(Store, workspace=f"{workspace}.checkpoints")
    for message in await store.load_history(LOG):
        assert (message.role, message.content) == ("system", ())
        assert message.meta["langgraph"].items() >= {"version": 1, "cipher": None}.items()
    rows = [ormsgpack.unpackb(row) for row in await unpacked()]
    assert {len(row[3].pop(0)) for row in rows} == {8}
    values = [
        ["checkpoint", ["msgpack", 0, b"\x81\xa2id\xa11"]],
        ["metadata", ["msgpack", 0, b"\x80"]],
        ["text", ["bytes", 1, bytes.fromhex("9835fa6bf4e20a9b9ea812506302e989")]],
    ]
    writes = [["count", ["msgpack", 0, b"\x07"]]]
    assert rows == [
        [0, 0, [text], ["t", "ns", "1", values, 300, "0", None, "", False], None],
        [0, 1, [], ["t", "ns", "1", writes, 0, None, "task", "path", False], None],
    ]
    for number in range(80):
        await saver.aput_writes(config, [("count", number)], "task")
    marks = [row[4] for row in map(ormsgpack.unpackb, await unpacked())]
    ((at, mark),) = [(at, mark) for at, mark in enumerate(marks) if mark]
    assert mark == [(await store.load_history(LOG))[at - 1].id, {"ns": "1"}]
    await put(saver, 2, config)
    await saver.aprune(["t"])
    assert (await store.get_thread(LOG)).title == "era 1"
    await store.append_messages(LOG, [ChatMessage.system(meta={"langgraph": {"version": 2}})])
    with pytest.raises(DecodeError, match="version 2; upgrade"):
        await latest(saver)
