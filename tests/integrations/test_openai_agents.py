import asyncio
import contextlib
import json
import random
from types import SimpleNamespace

import attrs
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
    RunState,
    SessionSettings,
    SQLiteSession,
    ToolOutputImage,
    function_tool,
    output_guardrail,
)
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession, Session
from agents.testing import ScriptedModel, assistant_message, function_call
from cryptography.fernet import InvalidToken

from memorylayer_client import ChatMessage, ToolCallPart, ToolResultPart, TransportError
from memorylayer_client.formats import to_anthropic
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from tests.integrations.comparison import compare, transcript
from tests.support import ONCE, Meter, Via, gather, is_append, is_write

pytestmark = pytest.mark.anyio

PNG = "data:image/png;base64,iVBORw0KGgo="
SUMMARY = {"type": "compaction", "id": "cmp", "encrypted_content": "gAAA"}
COMPACTED = [{"role": "user", "content": "Weather?"}, SUMMARY]
ASK = function_call("weather", {"city": "Oslo"}, call_id="c1")
FORECAST = ["user: Weather?", "assistant: weather()", "tool: Sun in Oslo", "assistant: Sunny."]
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


@function_tool(needs_approval=True)
def refund() -> str:
    """Pay back."""
    return "Refunded"


@function_tool
def chart() -> ToolOutputImage:
    """Draw."""
    return ToolOutputImage(image_url=PNG)


async def test_it_answers_as_the_sqlite_session_does(new_store, lossy):
    chance = random.Random(7)
    sessions = [MemoryLayerSession(new_store(lossy), "t"), SQLiteSession("t")]
    assert isinstance(sessions[0], Session)
    calls = [
        chance.choice(
            [
                ("add_items", chance.choices(ITEMS, k=chance.randrange(6))),
                ("pop_item",),
                ("get_items", chance.choice([None, -1, 0, 1, 2, 7])),
            ]
        )
        for _ in range(30)
    ]
    calls[20:20] = [("clear_session",), ("pop_item",)]
    calls += [("add_items", ITEMS * 36), ("get_items",), ("get_items", 205), ("get_items", 5000)]
    for step, (name, *args) in enumerate(calls):
        ours, theirs = [await getattr(session, name)(*args) for session in sessions]
        assert ours == theirs, (step, name)
    sessions[1].close()


async def test_a_frontends_messages_are_normal_items(store, frontend_messages):
    await store.save_history("t", frontend_messages)
    session = MemoryLayerSession(store, "t")
    items = [
        {"role": "user", "content": "From the web"},
        {"role": "assistant", "content": "Checking"},
        {
            "type": "function_call",
            "call_id": "w1",
            "name": "weather",
            "arguments": '{"city":"Rome"}',
        },
        {"type": "function_call_output", "call_id": "w1", "output": '{"sky": "clear"}'},
    ]
    assert await session.get_items() == items
    limited = MemoryLayerSession(store, "t", session_settings=SessionSettings(limit=1))
    assert await limited.get_items() == items[-1:]
    assert [await session.pop_item() for _ in range(5)] == [*items[::-1], None]


@pytest.mark.both_editions
async def test_workers_that_pop_at_once_get_an_item_each(new_store):
    items = [{"role": "user", "content": str(number)} for number in range(6)]
    await MemoryLayerSession(new_store(), "t").add_items(items)
    popped = await gather(*(MemoryLayerSession(new_store(), "t").pop_item() for _ in range(4)))
    assert sorted(popped, key=str) == items[2:]
    assert await MemoryLayerSession(new_store(), "t").get_items() == items[:2]


@pytest.mark.parametrize("rival_pops", [1, 2, 3])
@pytest.mark.parametrize("held_in", ["messages", "one message", "a compaction"])
async def test_a_pop_that_is_overtaken_takes_the_next_item(
    store, new_store, overtaken, held_in, rival_pops
):
    async def pop_first():
        taken.extend([await rival.pop_item() for _ in range(rival_pops)])

    rival, taken = MemoryLayerSession(store, "t"), []
    items = [{"role": "assistant", "content": text} for text in "abc"]
    await rival.add_items(ITEMS[:1])
    if held_in == "messages":
        await rival.add_items(items)
    elif held_in == "one message":
        await store.append_messages("t", [ChatMessage.assistant(*"abc")])
    else:
        await rival._atomic_replace_items(ITEMS[:1] + items)
    before = await rival.get_items()
    assert len(before) == 4
    last = await MemoryLayerSession(new_store(overtaken(pop_first)), "t").pop_item()
    assert [*await rival.get_items(), last, *taken[::-1]] == before


async def test_a_cancelled_write_finishes_first(store):
    session = MemoryLayerSession(store, "t")
    task = asyncio.create_task(session.add_items(ITEMS))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await session.get_items() == ITEMS


@pytest.fixture
def same(new_store, lossy):
    """Holds a scenario to `SQLiteSession`, while every other reply to a write is lost."""

    async def check(scenario, said, **options):
        with contextlib.closing(SQLiteSession("t", **options)) as reference:
            await compare(
                scenario,
                reference=reference,
                ours=lambda store: MemoryLayerSession(store, "t", **options),
                new_store=lambda: new_store(lossy),
                said=said,
            )

    return check


def agent_that(*steps, **options):
    script = [[assistant_message(step) if isinstance(step, str) else step] for step in steps]
    options = {"name": "a", "tools": [weather, refund, chart], **options}
    return Agent(model=ScriptedModel(script), **options)


async def turn(run, agent, said, *, session=None, stream=False, **config):
    options = {
        "session": session or run.storage(),
        "run_config": RunConfig(tracing_disabled=True, **config),
    }
    try:
        if stream:
            result = Runner.run_streamed(agent, said, **options)
            run.streamed([event.type async for event in result.stream_events()])
        else:
            result = await Runner.run(agent, said, **options)
    finally:
        run.model_saw([call.input for call in agent.model.calls])
    run.returned([result.final_output, await run.storage().get_items(100)])
    return result


def compacting(session, meanwhile=None, output=COMPACTED, **options):
    async def compact(**request):
        if meanwhile:
            await meanwhile()
        return SimpleNamespace(output=output)

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    options = {"should_trigger_compaction": lambda context: True, **options}
    return OpenAIResponsesCompactionSession(
        "t", session, client=client, compaction_mode="input", **options
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_turns_with_tools_and_repeats(same, stream):
    async def scenario(run):
        for _ in range(2):
            await turn(run, agent_that(ASK, "Sunny."), "Weather?", stream=stream)

    await same(scenario, FORECAST * 2)


@pytest.mark.parametrize("verdict", ["approve", "reject"])
async def test_a_run_resumes_after_an_approval(same, verdict):
    async def scenario(run):
        agent = agent_that(function_call("refund", {}, call_id="c1"), "Done.")
        paused = await turn(run, agent, "Refund")
        state = await RunState.from_string(agent, paused.to_state().to_string())
        getattr(state, verdict)(state.get_interruptions()[0])
        await turn(run, agent, state)
        await turn(run, agent_that("Welcome."), "Thanks")

    outcome = "Refunded" if verdict == "approve" else "Tool execution was not approved."
    said = ["user: Refund", "assistant: refund()", f"tool: {outcome}", "assistant: Done."]
    await same(scenario, [*said, "user: Thanks", "assistant: Welcome."])


async def test_a_handoff_and_an_agent_as_a_tool(same):
    async def scenario(run):
        helper = agent_that("Oslo", name="helper").as_tool("locate", "Find the city")
        locate = function_call("locate", {"input": "?"}, call_id="c2")
        expert = agent_that(locate, "Sunny.", name="expert", tools=[helper])
        handoff = function_call("transfer_to_expert", {}, call_id="c1")
        await turn(
            run, agent_that(handoff, handoffs=[expert]), "Weather?", nest_handoff_history=True
        )
        await turn(run, agent_that("Welcome."), "Thanks")

    handoff = ["assistant: transfer_to_expert()", 'tool: {"assistant": "expert"}']
    answer = ["assistant: locate()", "tool: Oslo", "assistant: Sunny."]
    await same(
        scenario, ["user: Weather?", *handoff, *answer, "user: Thanks", "assistant: Welcome."]
    )


async def test_a_blocked_reply_a_failed_run_and_a_correction(same):
    @output_guardrail
    def block(context, agent, output):
        return GuardrailFunctionOutput(None, tripwire_triggered=True)

    async def scenario(run):
        with pytest.raises(OutputGuardrailTripwireTriggered):
            await turn(run, agent_that("Secret", output_guardrails=[block]), "Tell me")
        with pytest.raises(OSError):
            await turn(run, Agent(name="a", model=ScriptedModel([OSError()])), "Hello?")
        await turn(run, agent_that("Rain."), "Wether?")
        run.returned([await run.storage().pop_item() for _ in range(2)])
        await turn(run, agent_that(ASK, "Sunny."), "Weather?")

    await same(scenario, ["user: Tell me", "user: Hello?", *FORECAST])


async def test_images_from_the_user_and_from_a_tool(same):
    async def scenario(run):
        said = [{"role": "user", "content": [{"type": "input_image", "image_url": PNG}]}]
        await turn(run, agent_that(function_call("chart", {}, call_id="c1"), "Alike."), said)
        await turn(run, agent_that("Welcome."), "Thanks")

    drawn = ["assistant: chart()", "tool: None", "tool: <image>", "assistant: Alike."]
    await same(scenario, ["user: <image>", *drawn, "user: Thanks", "assistant: Welcome."])


@pytest.mark.parametrize("limit", [None, 2])
async def test_compaction_changes_the_models_input_and_not_what_was_said(same, limit):
    async def scenario(run):
        await turn(run, agent_that(ASK, "Sunny."), "Weather?")
        for _ in range(3):
            await turn(run, agent_that("Yes."), "Sure?", session=compacting(run.storage()))
        await compacting(run.storage()).run_compaction({"force": True})
        run.returned(await run.storage().pop_item())
        await turn(run, agent_that("Yes."), "Sure?")

    said = [*FORECAST, *["user: Sure?", "assistant: Yes."] * 4]
    await same(scenario, said, session_settings={"limit": limit})


async def test_a_message_appended_during_compaction_is_kept(same):
    async def scenario(run):
        def meanwhile():
            return run.storage().add_items([{"role": "user", "content": "Also"}])

        await turn(run, agent_that("Yes."), "Sure?", session=compacting(run.storage(), meanwhile))

    await same(scenario, ["user: Sure?", "assistant: Yes.", "user: Also"])


async def test_compaction_goes_on_after_another_writer_has_added_a_message(store):
    session, config = MemoryLayerSession(store, "t"), RunConfig(tracing_disabled=True)
    wrapped = compacting(session, should_trigger_compaction=lambda context: said == "Three")
    for said in ("One", "Two", "Three"):
        await Runner.run(agent_that("Yes."), said, session=wrapped, run_config=config)
        if said == "One":
            await store.append_messages("t", [ChatMessage.user("Also")])
    assert await session.get_items() == COMPACTED


async def test_a_message_that_lands_just_before_a_compaction_follows_it(
    store, new_store, transport
):
    async def send(request):
        if is_append(request):
            await store.append_messages("t", [ChatMessage.user("Also", id="also")])
        return await transport.send(request)

    await MemoryLayerSession(store, "t").add_items(ITEMS)
    await compacting(MemoryLayerSession(new_store(Via(send)), "t")).run_compaction({"force": True})
    items = await MemoryLayerSession(store, "t").get_items()
    assert items[1:] == [SUMMARY, {"role": "user", "content": "Also"}]


@pytest.mark.parametrize("lands", [False, True])
async def test_a_worker_that_dies_during_compaction_leaves_one_whole_history(
    store, new_store, transport, lands
):
    async def send(request):
        if not is_write(request):
            return await transport.send(request)
        if lands:
            await transport.send(request)
        raise TransportError("killed")

    await MemoryLayerSession(store, "t").add_items(ITEMS)
    dying = MemoryLayerSession(new_store(Via(send), retry=ONCE), "t")
    with contextlib.suppress(TransportError):
        await compacting(dying).run_compaction({"force": True})
    items = await MemoryLayerSession(store, "t").get_items()
    assert items == (COMPACTED if lands else ITEMS)
    if lands:
        *said, marker = await store.load_history("t")
        assert len(marker.meta["memorylayer_hides"].pop("said")) == 32
        assert marker.meta["memorylayer_hides"] == {
            "format": 1,
            "framework": "openai_agents",
            "hides": [message.id for message in said],
            "items": json.dumps(items),
        }


async def test_a_subclass_sees_what_compaction_stores(store):
    class Recording(MemoryLayerSession):
        async def add_items(self, items):
            added.extend(items)
            await super().add_items(items)

    added = []
    await MemoryLayerSession(store, "t").add_items(ITEMS)
    await compacting(Recording(store, "t")).run_compaction({"force": True})
    assert added == await MemoryLayerSession(store, "t").get_items()


async def test_another_writers_thread_is_made_valid(store):
    first, second = (ToolCallPart(id=name, name="look") for name in "ab")
    whole = ChatMessage.assistant(first, ToolResultPart(call_id="a", output="1"), "One", second)
    await store.save_history("t", [whole, ChatMessage.user("Well?")])
    session = MemoryLayerSession(store, "t")
    items = await session.get_items()
    pair = ["function_call", "function_call_output"]
    assert [item.get("type", item.get("content")) for item in items] == [
        *pair,
        "One",
        *pair,
        "Well?",
    ]
    assert "interrupted" in items.pop(4)["output"]
    assert [await session.pop_item() for _ in range(6)] == [*items[::-1], None]


async def test_an_approval_survives_a_frontends_message(store):
    agent = agent_that(function_call("refund", {}, call_id="c1"), "Done.")
    options = {
        "session": MemoryLayerSession(store, "t"),
        "run_config": RunConfig(tracing_disabled=True),
    }
    state = (await Runner.run(agent, "Refund", **options)).to_state()
    await store.append_messages("t", [ChatMessage.user("Any news?")])
    state.approve(state.get_interruptions()[0])
    await Runner.run(agent, state, **options)
    _, _, result, question, _ = await options["session"].get_items()
    assert (result["output"], question["content"]) == ("Refunded", "Any news?")


async def test_an_edit_and_a_summary_made_through_the_store_reach_the_model(store):
    session = MemoryLayerSession(store, "t")
    await session.add_items([{"role": "user", "content": text} for text in ("Old", "Secret")])
    old, secret = await store.load_history("t")
    await store.update_message("t", attrs.evolve(secret, content="Redacted"))
    await store.compact("t", "So far", through=old.id)
    assert [item["content"] for item in await session.get_items()] == ["So far", "Redacted"]
    assert "Secret" not in str(await store.load_history("t"))
    assert await transcript(store) == ["user: Old", "user: Redacted", "system: So far"]


async def test_a_large_result_is_sent_once_and_any_provider_can_read_it(new_store, transport):
    meter, text = Meter(transport), "Привет" * 30_000
    output = {"type": "function_call_output", "call_id": "c", "output": text}
    await MemoryLayerSession(new_store(meter), "t").add_items([ITEMS[2], output])
    assert sum(len(request.body or b"") for request in meter.requests) < 1.01 * len(text.encode())
    assert (
        to_anthropic(await new_store().load_history("t"))["messages"][-1]["content"][0]["content"]
        == text
    )


async def test_a_pop_takes_one_item_of_a_message_that_has_several(store):
    calls = [ToolCallPart(id=name, name="look") for name in "ab"]
    results = [ToolResultPart(call_id=name, output="Seen") for name in "ab"]
    texts = ChatMessage.assistant("9 euros", "\n\n", "12 boats")
    await store.save_history(
        "t", [ChatMessage.assistant(*calls), ChatMessage.user(*results, "A", "B"), texts]
    )
    session = MemoryLayerSession(store, "t")
    items = await session.get_items()
    assert len(items) > 5
    assert [await session.pop_item() for _ in range(len(items) + 1)] == [*items[::-1], None]


async def test_a_pop_with_the_wrong_key_raises_and_keeps_every_item(store):
    def encrypted(key):
        return EncryptedSession("t", MemoryLayerSession(store, "t"), key)

    await encrypted("right").add_items(COMPACTED)
    with pytest.raises(InvalidToken):
        await encrypted("wrong").pop_item()
    assert [await encrypted("right").pop_item() for _ in range(3)] == [*COMPACTED[::-1], None]
