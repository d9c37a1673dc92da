import asyncio
import random

import pytest
from agents import Agent, RunConfig, Runner, SessionSettings, SQLiteSession, function_tool
from agents.memory import Session
from agents.testing import ScriptedModel, assistant_message, function_call

from memorylayer_client.integrations.openai_agents import MemoryLayerSession

pytestmark = pytest.mark.anyio

ITEMS = [
    {"role": "user", "content": "again"},
    {"role": "developer", "content": [{"type": "input_text", "text": "\x00\ud83d"}]},
    {
        "type": "function_call",
        "id": "__fake_id__",
        "call_id": "c",
        "name": "f",
        "arguments": "{ bad",
    },
    {"type": "function_call_output", "call_id": "c", "output": '[{"a": 1}]'},
    {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "==", "novel": None},
    {"type": "unheard_of"},
]


@function_tool
def weather(city: str) -> str:
    """Look at the sky."""
    return f"Sun in {city}"


async def test_it_answers_as_the_sqlite_session_does(new_store, lossy):
    chance = random.Random(7)
    sessions = [MemoryLayerSession(new_store(lossy), "s"), SQLiteSession("s")]
    assert isinstance(sessions[0], Session)
    longest = 0
    for step in range(200):
        name, *args = chance.choice(
            [("add_items", chance.choices(ITEMS, k=chance.randrange(12)))] * 2
            + [("get_items", chance.choice([None, -1, 0, 1, 2, 7, 205, 5000])), ("pop_item",)]
        )
        if step in (5, 190):
            name, args = "clear_session", []
        ours, theirs = [await getattr(session, name)(*args) for session in sessions]
        assert ours == theirs, (step, name)
        longest = max(longest, len(ours) if name == "get_items" else 0)
    assert longest > 200
    sessions[1].close()


async def two_turns_with_a_restart(new_session):
    first = [
        [function_call("weather", {"city": "Oslo"}, call_id="c1")],
        [assistant_message("Sunny.")],
    ]
    for steps in (first, [[assistant_message("Sunny.")]]):
        agent = Agent(name="a", model=ScriptedModel(steps), tools=[weather])
        config = RunConfig(tracing_disabled=True)
        await Runner.run(agent, "Weather?", session=new_session(), run_config=config)
    return agent.model.calls[-1].input, await new_session().get_items()


async def test_a_disturbed_run_equals_an_undisturbed_one(new_store, lossy, shown, two_turns):
    reference = SQLiteSession("s")
    disturbed = await two_turns_with_a_restart(lambda: MemoryLayerSession(new_store(lossy), "s"))
    assert disturbed == await two_turns_with_a_restart(lambda: reference)
    assert lossy.faults["lose_reply"] > 1
    assert await shown("s") == two_turns
    reference.close()


async def test_a_frontends_messages_are_normal_items(store, frontend_messages):
    await store.save_history("s", frontend_messages)
    session = MemoryLayerSession(store, "s")
    items = [
        {"role": "user", "content": "From the web"},
        {"role": "assistant", "content": "Checking"},
        {
            "type": "function_call",
            "call_id": "w1",
            "name": "weather",
            "arguments": '{"city": "Rome"}',
        },
        {"type": "function_call_output", "call_id": "w1", "output": '{"sky": "clear"}'},
    ]
    assert await session.get_items() == items
    limited = MemoryLayerSession(store, "s", session_settings=SessionSettings(limit=1))
    assert await limited.get_items() == items[-1:]
    assert [await session.pop_item() for _ in range(5)] == [*items[::-1], None]


async def test_a_cancelled_write_finishes_first(store):
    session = MemoryLayerSession(store, "s")
    task = asyncio.create_task(session.add_items(ITEMS))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await session.get_items() == ITEMS
