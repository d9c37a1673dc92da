"""What a conversation costs on MemoryLayerSaver as it grows: python -m benchmarks.checkpoints

Each turn is a question, a tool call, its result and an answer, 1,200 characters that do not repeat.
"""

import asyncio
import contextlib
import random
import sqlite3
import string
import tempfile
from pathlib import Path

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from memorylayer_client import HttpTransport
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from memorylayer_client.local import LocalServer
from memorylayer_client.testing import FaultyTransport

CONFIG = {"configurable": {"thread_id": "t"}}
TURNS = 200


def text():
    return "".join(random.choices(string.ascii_lowercase + " ", k=400))


def call(state):
    return {"messages": AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "c"}])}


def search(state):
    return {"messages": ToolMessage(text(), tool_call_id="c")}


def answer(state):
    return {"messages": AIMessage(text())}


def stored_bytes(folder):
    with contextlib.closing(sqlite3.connect(Path(folder) / "memorylayer.db")) as database:
        query = "SELECT sum(length(content) + length(metadata)) FROM chat_messages"
        return database.execute(query).fetchone()[0]


async def main():
    random.seed(0)
    builder = StateGraph(MessagesState).add_sequence([call, search, answer]).add_edge(START, "call")
    with tempfile.TemporaryDirectory() as folder:
        async with LocalServer(data_dir=folder) as server, HttpTransport(server.url) as transport:
            savers = [MemoryLayerSaver(transport, workspace="w"), reference := InMemorySaver()]
            graphs = [builder.compile(checkpointer=saver) for saver in savers]
            most_requests = 0
            print("turns  stored kB  InMemorySaver's values, kB  most requests for the latest")
            for turn in range(1, TURNS + 1):
                for graph in graphs:
                    await graph.ainvoke({"messages": text()}, CONFIG)
                counted = FaultyTransport(transport)
                await MemoryLayerSaver(counted, workspace="w").aget_tuple(CONFIG)
                most_requests = max(most_requests, len(counted.requests))
                if turn in (25, 50, 100, 200):
                    ours = stored_bytes(folder) // 1000
                    theirs = sum(len(data) for _, data in reference.blobs.values()) // 1000
                    print(f"{turn:5}  {ours:9}  {theirs:26}  {most_requests:28}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
