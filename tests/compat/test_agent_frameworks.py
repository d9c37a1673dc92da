"""Each fixture has the rows that release 0.1 wrote, and what that release read from them."""

import json
from pathlib import Path

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessagesTypeAdapter

from memorylayer_client import Store
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore
from tests.support import append_raw

pytestmark = pytest.mark.anyio


@pytest.fixture
async def workspace(transport):
    """The rows' ids are derived from it."""
    await Store(transport, workspace="frameworks-0.1").ensure_workspace()
    return "frameworks-0.1"


def restore(raw, name):
    path = Path(__file__).parent / "agent_frameworks" / f"{name}.json"
    fixture = json.loads(path.read_text(encoding="utf-8"))
    append_raw(raw, name, *fixture["rows"]).raise_for_status()
    return fixture["read"]


async def test_an_agents_session_opens_and_goes_on(raw, store):
    items, session = restore(raw, "openai_agents"), MemoryLayerSession(store, "openai_agents")
    assert await session.get_items() == items
    await session.add_items(items[:1])
    assert await session.get_items(3) == [*items[-2:], items[0]]


async def test_a_pydantic_conversation_opens_and_goes_on(raw, store):
    messages, conversations = restore(raw, "pydantic_ai"), MemoryLayerConversationStore(store)
    conversation = await conversations.load("pydantic_ai", scope="alice")
    assert json.loads(ModelMessagesTypeAdapter.dump_json(conversation.messages)) == messages
    result = await Agent("test").run("Three", conversation=conversation)
    await conversations.save(result)
    assert len((await conversations.load("pydantic_ai")).messages) == len(messages) + 2
    [record] = await conversations.list_conversations(scope="alice")
    left = await conversations.branch(
        "pydantic_ai", from_entry=record.branches[0], expected_revision=record.revision
    )
    assert (record.title, left.messages[-2].parts[0].content) == ("Title", "Left")
