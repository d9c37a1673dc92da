"""checkpoints-0.2.json has the rows that release 0.2 left after `begin`, and what it read back."""

import json
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from memorylayer_client.integrations.langgraph import MemoryLayerSaver

pytestmark = pytest.mark.anyio

CONFIG = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
WORKSPACE = "checkpoints-of-0.2"
# Long enough for a second segment, and it compresses well.
NOTES = ["".join(f"{turn}-{line:<2000}" for line in range(60)) for turn in range(5)]


def extend(items, batches):
    return [*items, *(item for batch in batches for item in batch)]


class State(TypedDict):
    answers: Annotated[list, DeltaChannel(extend)]
    notes: str


def graph_on(saver):
    builder = StateGraph(State).add_node("ask", lambda state: {"answers": [interrupt("Go on?")]})
    return builder.add_edge(START, "ask").compile(checkpointer=saver)


async def begin(saver):
    other = {"configurable": {"thread_id": "t", "checkpoint_ns": "other"}}
    for checkpoint_id in "12":  # So that the prune has one to erase.
        await saver.aput(other, {"id": checkpoint_id, "channel_values": {}}, {}, {})
    for turn, notes in enumerate(NOTES):
        if turn:
            await graph_on(saver).ainvoke(Command(resume=f"yes {turn}"), CONFIG)
        await graph_on(saver).ainvoke({"notes": notes}, CONFIG)
        if turn == 0:
            await saver.aprune(["t"])


async def history(saver):
    return [
        [state.metadata["step"], state.values["answers"], state.values.get("notes", "")[:3]]
        async for state in graph_on(saver).aget_state_history(CONFIG)
    ]


async def test_a_graph_that_0_2_paused_goes_on(transport, raw):
    old = json.loads(Path(__file__).with_name("checkpoints-0.2.json").read_text())
    path, place = f"/v1/threads/{old['thread']}", {"workspace_id": f"{WORKSPACE}.checkpoints"}
    raw.post(f"{path}/messages", params=place, json={"messages": old["rows"]}).raise_for_status()
    raw.put(path, params=place, json={"title": old["title"]}).raise_for_status()
    saver = MemoryLayerSaver(transport, workspace=WORKSPACE)
    assert await history(saver) == old["history"]
    result = await graph_on(saver).ainvoke(Command(resume="no"), CONFIG)
    assert result == {"answers": ["yes 1", "yes 2", "yes 3", "yes 4", "no"], "notes": NOTES[-1]}
    await saver.aprune(["t"])
    assert (await graph_on(saver).aget_state(CONFIG)).values == result
