"""Each fixture has the rows that release 0.1 or 0.2 wrote, and what that release read from them."""

import json
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessagesTypeAdapter

from memorylayer_client import Store
from memorylayer_client.integrations.langchain import MemoryLayerMiddleware
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore
from tests.support import append_raw

pytestmark = pytest.mark.anyio


of_0_2 = pytest.mark.parametrize("release", ["0.2"])


@pytest.fixture
def release():
    return "0.1"


@pytest.fixture
async def workspace(transport, release):
    """The rows' ids are derived from it."""
    await Store(transport, workspace=f"frameworks-{release}").ensure_workspace()
    return f"frameworks-{release}"


def restore(raw, name, suffix=""):
    path = Path(__file__).parent / "agent_frameworks" / f"{name}{suffix}.json"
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


@of_0_2
async def test_an_agents_session_stays_compacted(raw, store):
    items = restore(raw, "openai_agents", "-0.2")
    session = MemoryLayerSession(store, "openai_agents")
    assert await session.get_items() == items
    assert [await session.pop_item() for _ in range(4)] == [*items[::-1], None]


@of_0_2
async def test_what_langchain_summarised_or_trimmed_stays_hidden(raw, store):
    texts, middleware = restore(raw, "langchain", "-0.2"), MemoryLayerMiddleware(store, "langchain")
    agent = create_agent(GenericFakeChatModel(messages=iter("F")), middleware=[middleware])
    result = await agent.ainvoke({"messages": "f"})
    assert [message.text for message in result["messages"]] == [*texts, "f", "F"]


@of_0_2
async def test_a_shelved_pydantic_branch_can_be_returned_to(raw, store):
    texts, conversations = restore(raw, "pydantic_ai", "-0.2"), MemoryLayerConversationStore(store)
    conversation = await conversations.load("pydantic_ai", scope="alice")
    assert [message.parts[0].content for message in conversation.messages] == texts
    [left] = (await conversations.read_record("pydantic_ai")).branches
    await conversations.branch(
        "pydantic_ai", from_entry=left, expected_revision=conversation.revision
    )
    assert [m.text for m in await store.load_history("pydantic_ai") if m.text] == ["Hi", "Left"]
