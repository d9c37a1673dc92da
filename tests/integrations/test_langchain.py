import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, messages_to_dict
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from memorylayer_client.integrations.langchain import MemoryLayerMiddleware

pytestmark = pytest.mark.anyio

CONFIG = {"configurable": {"thread_id": "t"}}


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@tool(response_format="content_and_artifact")
def weather(city: str):
    """Look at the sky."""
    return f"Sun in {city}", {"kelvin": 290}


async def ask(*replies, **options):
    agent = create_agent(Model(messages=iter(replies)), [weather], **options)
    return (await agent.ainvoke({"messages": [("user", "Weather?")]}, CONFIG))["messages"]


async def two_turns_with_a_restart(options):
    call = {"name": "weather", "args": {"city": "Oslo"}, "id": "c1"}
    signed = [{"type": "text", "text": "Sunny.", "extras": {"signature": "=="}}]
    first = await ask(AIMessage("", tool_calls=[call]), AIMessage(signed), **options())
    second = await ask(AIMessage("Sunny."), **options())
    assert messages_to_dict(second[:4]) == messages_to_dict(first)
    return [message.model_dump(exclude={"id"}) for message in second]


@pytest.mark.parametrize("checkpointer", [None, InMemorySaver])
async def test_a_disturbed_run_equals_an_undisturbed_one(
    new_store, lossy, shown, two_turns, checkpointer
):
    def ours():
        window = 2 if checkpointer else 200
        middleware = MemoryLayerMiddleware(new_store(lossy, window=window))
        return {"middleware": [middleware], "checkpointer": saver}

    saver, reference = checkpointer and checkpointer(), InMemorySaver()
    disturbed = await two_turns_with_a_restart(ours)
    assert disturbed == await two_turns_with_a_restart(lambda: {"checkpointer": reference})
    assert lossy.faults["lose_reply"] > 0
    assert await shown("t") == two_turns


async def test_a_frontends_messages_are_normal_and_not_saved_back(store, frontend_messages, caplog):
    await store.save_history("fixed", frontend_messages)
    messages = await ask(AIMessage("Clear."), middleware=[MemoryLayerMiddleware(store, "fixed")])
    assert [message.type for message in messages] == ["human", "ai", "tool", "human", "ai"]
    assert messages[0] == HumanMessage("From the web", id=frontend_messages[0].id)
    assert messages[1].tool_calls[0]["args"] == {"city": "Rome"}
    stored = await store.load_history("fixed")
    assert (stored[:4], len(stored)) == (frontend_messages, 6)
    assert "other content" not in caplog.text
