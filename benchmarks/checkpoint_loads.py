"""MemoryLayerSaver under heavy loads: python -m benchmarks.checkpoint_loads [name ...]"""

import asyncio
import contextlib
import operator
import os
import random
import subprocess
import sys
import time
import tracemalloc
from typing import Annotated, TypedDict

from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from memorylayer_client import HttpTransport
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from memorylayer_client.local import LocalServer

CONFIG = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}, "recursion_limit": 10_000}
STEPS = 200


class Counted:
    def __init__(self, transport):
        self.transport, self.requests, self.bytes = transport, 0, 0

    async def send(self, request):
        response = await self.transport.send(request)
        self.requests += 1
        self.bytes += len(response.body)
        return response


def counter(saver, at_the_last=lambda: None):
    """A graph that counts, in steps of 5 ms."""

    def after(number):
        if number + 1 == STEPS:
            at_the_last()
        return number + 1

    def count(number):
        time.sleep(0.005)
        return after(number)

    async def acount(number):
        await asyncio.sleep(0.005)
        return after(number)

    builder = StateGraph(int).add_node("count", RunnableLambda(count, acount))
    builder.add_conditional_edges("count", lambda number: "count" if number < STEPS else END)
    return builder.add_edge(START, "count").compile(checkpointer=saver)


def die(url, workspace, method):
    graph = counter(MemoryLayerSaver(HttpTransport(url), workspace=workspace), lambda: os._exit(0))
    if method == "ainvoke":
        asyncio.run(graph.ainvoke(0, CONFIG))
    else:
        graph.invoke(0, CONFIG | ({} if method == "invoke" else {"max_concurrency": 64}))


async def kill(url, transport):
    stored = {"ainvoke": [], "invoke": [], "invoke on 64 threads": []}
    for number, method in enumerate([*stored] * 3):
        workspace = f"kill-{number}"
        command = [sys.executable, "-m", __spec__.name, "die", url, workspace, method]
        subprocess.run(command, check=True)
        found = await MemoryLayerSaver(transport, workspace=workspace).aget_tuple(CONFIG)
        stored[method].append(found.metadata["step"])
    return f"processes that died in step {STEPS} had stored the steps {stored}"


async def run(url, transport):
    saver, start = MemoryLayerSaver(counted := Counted(transport), workspace="run"), time.time()
    await counter(saver).ainvoke(0, CONFIG)
    return f"{STEPS} steps took {counted.requests} requests and {time.time() - start:.1f} s"


class Answers(TypedDict):
    answers: Annotated[list, operator.add]


async def subgraphs(url, transport):
    def graph(via):
        inner = StateGraph(Answers).add_node("ask", lambda _: {"answers": [interrupt("Go on?")]})
        builder = StateGraph(Answers).add_node("inner", inner.add_edge(START, "ask").compile())
        builder.add_conditional_edges(START, lambda state: [Send("inner", state)] * 50)
        return builder.compile(checkpointer=MemoryLayerSaver(via, workspace="subgraphs"))

    paused = await graph(transport).ainvoke({"answers": []}, CONFIG)
    resume = Command(resume={question.id: "yes" for question in paused["__interrupt__"]})
    result = await graph(counted := Counted(transport)).ainvoke(resume, CONFIG)
    assert result["answers"] == ["yes"] * 50
    return f"resuming 50 read {counted.bytes / 1e6:.1f} MB in {counted.requests} requests"


async def large(url, transport):
    saver, figures = MemoryLayerSaver(transport, workspace="large"), []
    for version in range(6):
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"data": random.Random(version).randbytes(10_000_000)}
        await saver.aput(CONFIG, checkpoint, {}, {})
        tracemalloc.start()
        await MemoryLayerSaver(counted := Counted(transport), workspace="large").aget_tuple(CONFIG)
        figures.append(f"{counted.bytes / 1e6:.0f}/{tracemalloc.get_traced_memory()[1] / 1e6:.0f}")
        tracemalloc.stop()
    return f"MB read/held for the latest of 1 to 6 unrelated 10 MB states: {' '.join(figures)}"


@contextlib.asynccontextmanager
async def stalls():
    """Gives a list of the CPU times for which the loop's thread ran no other task."""

    async def watch():
        while True:
            start = time.thread_time()
            await asyncio.sleep(0.001)
            found.append(time.thread_time() - start)

    found, watcher = [], asyncio.create_task(watch())
    yield found
    await asyncio.sleep(0.01)
    watcher.cancel()


async def listing(url, transport):
    saver, state = MemoryLayerSaver(transport, workspace="listing"), []
    for _ in range(20):
        checkpoints = []
        for _ in range(100):
            state = [*state[-99:], {"text": random.randbytes(100).hex()}]
            checkpoints.append(empty_checkpoint() | {"channel_values": {"state": state}})
        await asyncio.gather(*(saver.aput(CONFIG, one, {}, {}) for one in checkpoints))
    async with stalls() as found:
        count = 0
        async for _ in MemoryLayerSaver(transport, workspace="listing").alist(CONFIG):
            count += 1
    return f"{count} checkpoints held the loop for {max(found):.2f} s at most"


async def main(names):
    random.seed(0)
    async with LocalServer() as server, HttpTransport(server.url) as transport:
        for load in (kill, run, subgraphs, large, listing):
            if load.__name__ in names or not names:
                print(f"{load.__name__}: {await load(server.url, transport)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["die"]:
        die(*sys.argv[2:])
    else:
        asyncio.run(main(sys.argv[1:]))
