"""langchain-0.1.json holds what release 0.1 left after one turn: its rows, the messages that the
caller got, and the last checkpoint of the InMemorySaver beside it."""

import base64
import json
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import messages_to_dict
from langgraph.checkpoint.memory import InMemorySaver

from memorylayer_client.integrations.langchain import MemoryLayerMiddleware
from tests.support import append_raw, stored_rows

pytestmark = pytest.mark.anyio

OLD = json.loads(Path(__file__).with_name("langchain-0.1.json").read_text())
CONFIG = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}


def old_checkpointer():
    saver, (kind, data) = InMemorySaver(), OLD["checkpoint"]
    checkpoint, metadata = saver.serde.loads_typed((kind, base64.b64decode(data)))
    saver.put(CONFIG, checkpoint, metadata, checkpoint["channel_versions"])
    return saver


@pytest.mark.parametrize("checkpointer", [lambda: None, old_checkpointer])
async def test_a_conversation_of_0_1_goes_on_with_its_rows_untouched(store, raw, checkpointer):
    append_raw(raw, "t", *OLD["rows"]).raise_for_status()
    before = stored_rows(raw, "t")
    model = GenericFakeChatModel(messages=iter(["One", "Two"]))
    middleware = [MemoryLayerMiddleware(store)]
    agent = create_agent(model, middleware=middleware, checkpointer=checkpointer())
    for _ in range(2):
        result = await agent.ainvoke({"messages": "More"}, CONFIG)
    assert messages_to_dict(result["messages"][:-4]) == OLD["messages"]
    assert stored_rows(raw, "t")[:-4] == before
