import asyncio
import dataclasses
import itertools
import json

import attrs
import pytest
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunCancelled,
    RunContext,
    Tool,
    ToolReturn,
    UserError,
)
from pydantic_ai import messages as pai
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.conversation import Conversation, ConversationTypeAdapter
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from memorylayer_client import (
    ChatMessage,
    FilePart,
    ImagePart,
    ToolCallPart,
    ToolResultPart,
    TransportError,
)
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore, _codec
from tests.integrations.comparison import compare, transcript
from tests.support import ONCE, Meter, Via, gather, is_append

pytestmark = pytest.mark.anyio


def model(messages, info):
    if len(messages) == 1:
        return pai.ModelResponse([pai.ToolCallPart("weather", '{"city":  "Oslo"}', "c1")])
    return pai.ModelResponse([pai.TextPart("Sunny.")])


def weather(city: str) -> str:
    return f"Sun in {city}"


AGENT = Agent(FunctionModel(model), tools=[weather])
FORECAST = ["user: Weather?", "assistant: weather()", "tool: Sun in Oslo", "assistant: Sunny."]
PNG = pai.BinaryContent(b"\x89PNG\xff\xfe\xfd", media_type="image/png")


@pytest.fixture
def fresh(new_store):
    return lambda via=None: MemoryLayerConversationStore(new_store(via))


async def turn(conversations, name="c", prompt="Weather?", **options):
    conversation = await conversations.load(name) or Conversation(conversation_id=name)
    result = await AGENT.run(prompt, conversation=conversation)
    await conversations.save(result, **options)
    return result


def prompts(conversation):
    parts = [part for message in conversation.messages for part in message.parts]
    return [part.content for part in parts if isinstance(part, pai.UserPromptPart)]


@pytest.mark.parametrize("turns_before", [0, 1])
async def test_of_racing_saves_one_wins_and_the_rest_leave_nothing(fresh, store, turns_before):
    async def save(result):
        try:
            return bool(await fresh().save(result))
        except ConversationConflict:
            return False

    if turns_before:
        await turn(fresh())
    loaded = [await fresh().load("c") or Conversation(conversation_id="c") for _ in range(4)]
    results = [await AGENT.run(f"Racer {n}", conversation=one) for n, one in enumerate(loaded)]
    won = await gather(*map(save, results))
    assert sum(won) == 1
    said = ["Weather?"] * turns_before + [f"Racer {won.index(True)}"]
    assert prompts(await fresh().load("c")) == said
    shown = [line for line in await transcript(store, "c") if line.startswith("user")]
    assert shown == [f"user: {text}" for text in said]


async def test_a_save_cannot_revive_a_conversation_deleted_in_its_midst(fresh, transport):
    async def send(request):
        if is_append(request) and b"pydantic_ai.commit" in request.body:
            await fresh().delete("c")
        return await transport.send(request)

    await turn(fresh())
    with pytest.raises(ConversationConflict):
        await turn(fresh(Via(send)))
    assert await fresh().load("c") is None


@pytest.mark.parametrize("before", [b"Secret", b"pydantic_ai.commit"])
@pytest.mark.parametrize("erase", ["delete_thread", "delete_history"])
async def test_a_save_that_crosses_an_erasure_conflicts_and_leaves_nothing(
    fresh, store, overtaken, erase, before
):
    via = overtaken(lambda: getattr(store, erase)("c"), lambda r: is_append(r) and before in r.body)
    await turn(fresh())
    with pytest.raises(ConversationConflict):
        await turn(fresh(via), prompt="Secret")
    assert await store.load_history("c") == []
    assert (await store.get_thread("c") is None) == (erase == "delete_thread")
    await turn(fresh())
    assert await transcript(store, "c") == FORECAST


async def test_a_commit_that_was_removed_does_not_keep_its_number_from_the_next(fresh, store):
    await turn(fresh())
    await fresh().update("c", title="Old")
    await store.remove_messages("c", ["pydantic_ai.commit.2"])
    await fresh().update("c", title="New")
    assert (await fresh().read_record("c")).title == "New"


async def test_branches_forks_details_and_deletes_match_the_reference(fresh):
    async def story(new):
        await turn(new(), prompt="One", scope="alice")
        left = (await turn(new(), prompt="Two")).conversation
        await new().update("c", title="Title", expected_title=None)
        await new().branch("c", at=4, expected_revision=left.revision)
        await turn(new(), prompt="Three")
        record = await new().read_record("c")
        await new().fork("c", from_entry=record.branches[0], new_conversation_id="fork")
        seen = [record.title, prompts(await new().load("c")), await new().load("c", scope="bob")]
        seen.append([one.conversation_id for one in await new().read_records(scope="alice")])
        seen.append((await new().read_entry(record.head_id)).message.parts)
        await new().delete("c")
        await turn(new(), "fork", "Four")
        return [*seen, await new().load("c"), prompts(await new().load("fork"))]

    reference = InMemoryConversationStore()
    assert await story(fresh) == await story(lambda: reference)


async def test_a_frontends_messages_are_part_of_the_history(fresh, store, frontend_messages):
    await store.save_history("c", frontend_messages)
    await turn(fresh(), prompt="One")
    await store.append_messages("c", [ChatMessage.user("Between turns")])
    result = await AGENT.run("Two", conversation=await fresh().load("c"))
    await store.append_messages("c", [ChatMessage.user("During a turn", id="during")])
    await fresh().save(result)
    conversation = await fresh().load("c")
    assert prompts(conversation) == ["From the web", "One", "Between turns", "During a turn", "Two"]
    assert conversation.messages[1].parts[1].args == {"city": "Rome"}
    await store.remove_messages("c", ["during"])
    assert "During a turn" not in prompts(await fresh().load("c"))


async def test_the_commit_is_a_fixed_format(fresh, store):
    await turn(fresh())
    *entries, commit = await store.load_history("c")
    [part], names = commit.content, [entry.id for entry in entries]
    assert (commit.id, part.kind) == ("pydantic_ai.commit.1", "pydantic_ai.commit")
    assert (part.payload["format"], part.payload["number"]) == (1, 1)
    assert part.payload["links"] == dict(zip(names, [None, *names], strict=False))
    assert json.loads(part.payload["record"])["head_id"] == names[-1]
    assert json.loads(entries[0].meta["pydantic_ai"]["json"])[0]["kind"] == "request"


@pytest.fixture
def same(new_store, lossy):
    """Holds a scenario to the in-memory store, while every other reply to a write is lost."""
    return lambda scenario, said: compare(
        scenario,
        reference=InMemoryConversationStore(),
        ours=MemoryLayerConversationStore,
        new_store=lambda: new_store(lossy),
        said=said,
        thread="c",
        varying=("timestamp", "request_timestamp", "duration"),
    )


def agent_that(note, *steps, **options):
    """An agent whose model notes its input, and gives the steps in turn."""
    script = list(steps)

    def answer(messages, info):
        note(messages)
        step = script.pop(0)
        return pai.ModelResponse([pai.TextPart(step) if isinstance(step, str) else step])

    async def stream(messages, info):
        for word in answer(messages, info).text:
            yield word

    return Agent(FunctionModel(answer, stream_function=stream), **options)


async def play(run, agent, prompt=None, limit=None, **options):
    loaded = await run.storage().load("c", limit=limit) or Conversation(conversation_id="c")
    result = await agent.run(prompt, conversation=loaded, **options)
    await run.storage().save(result)
    stored = await run.storage().load("c")
    run.returned([result.output, stored.messages, stored.usage, stored.deferred_tool_requests])
    return result


def call(name, args=None):
    return pai.ToolCallPart(name, args, "c1")


def refund() -> str:
    return "Refunded"


APPROVAL = {
    "tools": [Tool(refund, requires_approval=True)],
    "output_type": [str, DeferredToolRequests],
}


async def test_turns_with_tools_a_stream_and_a_window(same):
    async def scenario(run):
        ask = call("weather", '{"city":  "Oslo"}')
        agent = agent_that(
            run.model_saw, ask, *["Sunny."] * 3, tools=[weather], system_prompt="Be brief."
        )
        await play(run, agent, "Weather?")
        async with agent.run_stream(
            "Weather?", conversation=await run.storage().load("c")
        ) as reply:
            run.streamed([text async for text in reply.stream_text(debounce_by=None)])
        await run.storage().save(reply.result)
        await play(run, agent, "Weather?", limit=3)

    await same(scenario, FORECAST + ["user: Weather?", "assistant: Sunny."] * 2)


@pytest.mark.parametrize(("approved", "prompt"), [(True, None), (False, "Send a voucher")])
async def test_a_run_resumes_after_an_approval(same, approved, prompt):
    async def scenario(run):
        agent = agent_that(run.model_saw, call("refund"), "Done.", **APPROVAL)
        await play(run, agent, "Refund")
        results = DeferredToolResults(approvals={"c1": approved})
        await play(run, agent, prompt, deferred_tool_results=results)

    said = (
        ["tool: Refunded"] if approved else ["tool: The tool call was denied.", f"user: {prompt}"]
    )
    await same(scenario, ["user: Refund", "assistant: refund()", *said, "assistant: Done."])


async def test_a_prompt_sent_with_results_is_a_message_of_its_own(fresh, store):
    agent = agent_that(lambda messages: None, call("refund"), "Done.", **APPROVAL)
    paused = await agent.run("Refund", conversation=Conversation(conversation_id="c"))
    approval = DeferredToolResults(approvals={"c1": True})
    done = await agent.run(
        "Secret", conversation=paused.conversation, deferred_tool_results=approval
    )
    entries = await fresh().save(done)
    _, _, results, prompt, *_ = await store.load_history("c")
    assert (results.id, prompt.id) == (f"{entries[2].id}.results", entries[2].id)
    await fresh().fork("c", new_conversation_id="fork")
    assert await fresh().load_entries("fork") == entries
    await store.update_message("c", attrs.evolve(prompt, content="Redacted"))
    parts = [part for message in (await fresh().load("c")).messages for part in message.parts]
    assert [part.content for part in parts[2:]] == ["Refunded", "Redacted", "Done."]


async def test_a_cancelled_run_is_saved_and_goes_on(same):
    async def scenario(run):
        async def refund(context: RunContext):
            context.cancel()
            await asyncio.Event().wait()

        agent = agent_that(run.model_saw, call("refund"), "Stopped.", tools=[refund])
        with pytest.raises(RunCancelled) as cancelled:
            await play(run, agent, "Refund")
        await run.storage().save(cancelled.value.conversation)
        await play(run, agent, "Never mind")

    said = ["user: Refund", "assistant: refund()", "user: Never mind", "assistant: Stopped."]
    await same(scenario, said)


async def test_retries_and_a_summarised_history_do_not_pose_as_the_user(same):
    async def summarise(messages):
        summary = await Agent("test").run("Summarise", message_history=messages[:-1])
        return [*summary.new_messages(), *messages[-1:]]

    def insist(output: str) -> str:
        if output == "Hm":
            raise ModelRetry("Say more")
        return output

    async def scenario(run):
        agent = agent_that(run.model_saw, "Hm", "Sunny.")
        agent.output_validator(insist)
        await play(run, agent, "Weather?")
        for _ in range(2):
            brief = agent_that(run.model_saw, "Yes.", capabilities=[ProcessHistory(summarise)])
            await play(run, brief, "Sure?")

    first = ["user: Weather?", "assistant: Hm", "assistant: Sunny."]
    await same(scenario, first + ["user: Sure?", "assistant: Yes."] * 2)


async def test_attachments_and_a_tools_artifacts(same):
    def chart():
        return ToolReturn(["Drawn", PNG], content="A chart", metadata={"rows": [1]})

    async def scenario(run):
        agent = agent_that(run.model_saw, call("chart"), "Alike.", "Welcome.", tools=[chart])
        await play(run, agent, [PNG, pai.DocumentUrl("https://example.com/a.pdf")])
        await play(run, agent, "Thanks")

    drawn = ["assistant: chart()", "tool: ['Drawn']", "tool: <image>", "tool: A chart"]
    drawn.append("assistant: Alike.")
    await same(
        scenario, ["user: <image>", "user: <file>", *drawn, "user: Thanks", "assistant: Welcome."]
    )


@pytest.mark.parametrize(("back", "reply"), [(False, "Second"), (True, "First")])
async def test_frontends_see_only_the_current_branch(same, back, reply):
    async def scenario(run):
        agent = agent_that(run.model_saw, "First", "Second", "Welcome.")
        revision = (await play(run, agent, "Hi")).conversation.revision
        await run.storage().branch("c", at=0, expected_revision=revision)
        revision = (await play(run, agent, "Hi")).conversation.revision
        if back:
            [left] = (await run.storage().read_record("c")).branches
            await run.storage().branch("c", from_entry=left, expected_revision=revision)
        await play(run, agent, "Thanks")

    await same(scenario, ["user: Hi", f"assistant: {reply}", "user: Thanks", "assistant: Welcome."])


async def test_a_shelved_entry_is_a_fixed_format(fresh, store):
    revision = (await turn(fresh())).conversation.revision
    answer = (await store.load_history("c"))[3]
    await fresh().branch("c", at=3, expected_revision=revision)
    shelved = (await store.load_history("c"))[3]
    assert (shelved.id, shelved.role, shelved.content[0].kind) == (
        answer.id,
        "system",
        "pydantic_ai.shelved",
    )
    held = attrs.evolve(answer, revision=None).to_dict()
    assert shelved.content[0].payload == {"format": 1, "message": held}


@pytest.mark.parametrize("error", [TransportError, asyncio.CancelledError])
async def test_a_save_stopped_before_its_commit_shows_once_when_retried(
    fresh, new_store, store, transport, error
):
    async def send(request):
        if is_append(request) and b"pydantic_ai.commit" in request.body:
            raise error("stopped")
        return await transport.send(request)

    result = await AGENT.run("Weather?", conversation=Conversation(conversation_id="c"))
    with pytest.raises(error):
        await MemoryLayerConversationStore(new_store(Via(send), retry=ONCE)).save(result)
    assert await fresh().load("c") is None
    await fresh().save(result)
    assert await transcript(store, "c") == FORECAST


async def test_a_thread_that_a_frontend_began_is_in_no_scope_until_it_is_claimed(fresh, store):
    await store.save_history("c", [ChatMessage.user("Weather?")])
    assert await fresh().load("c", scope="bob") is None
    await fresh().delete("c", scope="bob")
    with pytest.raises(ConversationConflict, match=r"call claim\('c'"):
        await fresh().save(Conversation(conversation_id="c"), scope="bob")
    for _ in range(2):
        assert (await fresh().claim("c", scope="alice")).scope == "alice"
    with pytest.raises(ConversationConflict, match="another scope"):
        await fresh().claim("c", scope="bob")
    with pytest.raises(UserError, match="not in the store"):
        await fresh().claim("unknown", scope="bob")
    alices = await fresh().load("c", scope="alice")
    await fresh().save(await AGENT.run(conversation=alices), scope="alice")
    assert await fresh().load("c", scope="bob") is None
    assert len(await fresh().list_conversations(scope="alice")) == 1
    assert await transcript(store, "c") == FORECAST


async def test_a_save_does_not_undo_a_claim_that_overtakes_it(fresh, overtaken):
    await turn(fresh())
    await turn(fresh(overtaken(lambda: fresh().claim("c", scope="alice"))))
    assert (await fresh().read_record("c")).scope == "alice"


async def test_a_draft_is_no_part_of_the_conversation(fresh, store):
    await turn(fresh())
    draft = ChatMessage.assistant("Hal", meta={"reply_status": "streaming"})
    await store.append_messages("c", [draft])
    assert len((await fresh().load("c")).messages) == 4


async def test_another_writers_thread_is_made_valid(fresh, store):
    first, second = (ToolCallPart(id=name, name="weather", args={"city": "Rome"}) for name in "ab")
    files = [ImagePart(data_uri=PNG.data_uri), FilePart(uri="https://x.org/a", mime="text/csv")]
    whole = ChatMessage.assistant(first, ToolResultPart(call_id="a", output="Rain"), "Wet", second)
    await store.save_history("c", [ChatMessage.user(*files), whole])
    for _ in range(2):
        seen = (await turn(fresh())).all_messages()
        [image, table], *rest = [getattr(p, "content", "call") for m in seen for p in m.parts]
        assert (image.data, table.media_type) == (PNG.data, "text/csv")
        assert rest[:4] == ["call", "Rain", "Wet", "call"]
        assert "interrupted" in rest[4]
    assert "interrupted" not in str(await store.load_history("c"))
    entries = await fresh().load_entries("c")
    assert [await fresh().read_entry(entry.id) for entry in entries[:5]] == entries[:5]


async def test_an_approval_survives_a_frontends_message(fresh, store):
    agent = agent_that(lambda messages: None, call("refund"), "Done.", **APPROVAL)
    await fresh().save(await agent.run("Refund", conversation=Conversation(conversation_id="c")))
    await store.append_messages("c", [ChatMessage.user("Any news?")])
    approval = DeferredToolResults(approvals={"c1": True})
    await fresh().save(
        await agent.run(conversation=await fresh().load("c"), deferred_tool_results=approval)
    )
    parts = [part for message in (await fresh().load("c")).messages for part in message.parts]
    assert [part.content for part in parts[2:]] == ["Refunded", "Any news?", "Done."]


async def test_threads_whose_messages_share_ids_do_not_mix(fresh, store):
    names, conversations = [f"c{number}" for number in range(6)], fresh()
    for name in names:
        await store.save_history(name, [ChatMessage.user(name, id="m1")])
    forks = await gather(*map(conversations.fork, names))
    loaded = await gather(*[conversations.load(fork.conversation_id) for fork in forks])
    assert [prompts(conversation) for conversation in loaded] == [[name] for name in names]


async def test_a_warm_turn_reads_what_is_new_yet_notices_changes(fresh, store, transport):
    meter = Meter(transport)
    costs, conversations = [], fresh(meter)
    for number in range(7):
        meter.reset()
        await turn(conversations, prompt=f"Turn {number:02}")
        costs.append(meter.bytes)
    assert costs[6] < 1.05 * costs[3]
    first, second, *_ = [m for m in await store.load_history("c") if m.role == "user"]
    await store.remove_messages("c", [second.id])
    assert prompts(await conversations.load("c"))[:2] == ["Turn 00", "Turn 02"]
    await store.update_message("c", attrs.evolve(first, content="Redacted"))
    assert prompts(await conversations.load("c"))[0] == "Redacted"


async def test_listing_reads_only_the_end_of_each_thread(fresh, transport, edition):
    async def send(request):
        response = await transport.send(request)
        received.append(response.body)
        return response

    # PostgreSQL lists a batch's rows in any order, so there the opening must be batches away.
    distance = 250 if edition == "postgresql" else 60
    received, filler = [], [pai.ModelRequest.user_text_prompt("Later")] * distance
    for name in ("old", "new"):
        messages = [pai.ModelRequest.user_text_prompt("Opening"), *filler]
        await fresh().save(Conversation(conversation_id=name, messages=messages))
    records = await fresh(Via(send)).list_conversations()
    assert [record.conversation_id for record in records] == ["new", "old"]
    assert b"Opening" not in b"".join(received)
    assert await fresh().list_conversations(limit=1) == records[:1]


async def erase(store, how, text):
    [message] = [one for one in await store.load_history("c") if one.text == text]
    if how == "remove":
        await store.remove_messages("c", [message.id])
    else:
        await store.update_message("c", attrs.evolve(message, content="Redacted"))


async def as_0_2_stored_it(store):
    for message in await store.load_history("c"):
        if "pydantic_ai_covers" in message.meta:
            meta = {"pydantic_ai": message.meta["pydantic_ai"]}
            await store.update_message("c", attrs.evolve(message, meta=meta))


def summarising(seen):
    def summarise(messages):
        said = [part.content for message in messages[:-1] for part in message.parts]
        summary = [pai.ModelRequest.user_text_prompt(f"Summary of {said}")] if said else []
        return [*summary, messages[-1]]

    return agent_that(seen.append, *["Yes."] * 9, capabilities=[ProcessHistory(summarise)])


async def say(conversations, agent, prompt, scope=None):
    loaded = await conversations.load("c", scope=scope) or Conversation(conversation_id="c")
    await conversations.save(await agent.run(prompt, conversation=loaded), scope=scope)


@pytest.mark.parametrize(
    ("how", "when"),
    [("remove", "later"), ("redact", "later"), ("redact", "in a run"), ("redact", "from 0.2")],
)
async def test_a_processors_summary_goes_with_a_message_that_it_covers(fresh, store, how, when):
    seen, conversations = [], fresh()
    agent = summarising(seen)
    for prompt in ("Secret", "Two"):
        await say(conversations, agent, prompt)
    if when == "from 0.2":
        await as_0_2_stored_it(store)
    loaded = await conversations.load("c")
    assert prompts(loaded) == ["Secret", "Summary of ['Secret', 'Yes.']", "Two"]
    result = await agent.run("Three", conversation=loaded)
    await erase(store, how, "Secret")
    if when == "in a run":
        await conversations.save(result)
    for prompt in ("Four", "Five"):
        await say(fresh(), agent, prompt)
    assert "Secret" not in repr([seen[-2:], await store.load_history("c")])
    await fresh().fork("c", new_conversation_id="fork")
    for name in ("c", "fork"):
        assert prompts(await fresh().load(name))[-2].startswith("Summary")


@pytest.mark.parametrize(
    ("how", "saver"),
    list(itertools.product(["remove", "redact", None], ["same", "another"])),
)
async def test_no_summary_is_stored_of_a_frontends_message_erased_in_mid_run(
    fresh, store, how, saver
):
    conversations, agent = fresh(), summarising([])
    await say(conversations, agent, "One")
    await store.append_messages("c", [ChatMessage.user("Secret"), ChatMessage.assistant("Noted")])
    result = await agent.run("Two", conversation=await conversations.load("c"))
    if how:
        await erase(store, how, "Secret")
    await (conversations if saver == "same" else fresh()).save(result)
    assert ("Secret" in repr(await store.load_history("c"))) == (how is None)
    said = prompts(await fresh().load("c"))
    assert said[-1] == "Two"
    assert any(text.startswith("Summary") for text in said) == (how is None)


async def test_no_summary_is_stored_of_the_newest_message_removed_between_two_tasks(fresh, store):
    conversations, agent = fresh(), summarising([])
    await say(conversations, agent, "One")
    await store.append_messages("c", [ChatMessage.assistant("Secret")])
    loaded = await asyncio.create_task(conversations.load("c"))
    result = await agent.run("Two", conversation=loaded)
    await erase(store, "remove", "Secret")
    await asyncio.create_task(conversations.save(result))
    assert "Secret" not in repr(await store.load_history("c"))
    assert prompts(await fresh().load("c")) == ["One", "Two"]


@pytest.mark.parametrize("how", ["remove", "redact"])
async def test_a_save_that_compares_histories_does_not_bring_back_erased_text(fresh, store, how):
    agent = agent_that(lambda messages: None, *["Yes."] * 3)
    for prompt in ("One", "Secret"):
        await say(fresh(), agent, prompt)
    result = await agent.run("Three", conversation=await fresh().load("c"))
    await erase(store, how, "Secret")
    with pytest.raises(ConversationConflict, match="removed or changed"):
        await fresh().save(dataclasses.replace(result.conversation, new_message_index=None))
    assert "Secret" not in repr(await store.load_history("c"))
    rewritten = await fresh().load("c")
    rewritten.messages[0] = pai.ModelRequest.user_text_prompt("Secret")
    await fresh().save(rewritten)
    assert prompts(await fresh().load("c"))[0] == "Secret"


def serialised(conversation):
    return ConversationTypeAdapter.validate_json(ConversationTypeAdapter.dump_json(conversation))


def without_last_turn(conversation):
    """Cut it as Pydantic AI's UI adapters do to regenerate a turn."""
    kept = conversation.messages[:-2]
    return dataclasses.replace(conversation, messages=kept, new_message_index=None)


async def a_frontend_wrote_it(conversations, store, agent):
    await say(conversations, agent, "One")
    said = [ChatMessage.user("Secret"), ChatMessage.assistant("Noted"), ChatMessage.user("Two")]
    await store.append_messages("c", [*said, ChatMessage.assistant("Yes.")])


async def a_frontend_wrote_it_before_a_turn(conversations, store, agent):
    await say(conversations, agent, "One")
    await store.append_messages("c", [ChatMessage.user("Secret")])
    for prompt in ("Merged with it", "Two"):
        await say(conversations, agent, prompt)


async def release_0_2_wrote_it(conversations, store, agent):
    for prompt in ("One", "Secret", "Two"):
        await say(conversations, agent, prompt)
    for message in await store.load_history("c"):
        if message.id.startswith("pydantic_ai.commit"):
            [part] = message.content
            old = {key: part.payload[key] for key in ("format", "number", "nonce", "links")}
            old["record"] = json.dumps(json.loads(part.payload["record"]) | {"revision": "old"})
            content = [attrs.evolve(part, payload=old)]
            await store.update_message("c", attrs.evolve(message, content=content))


@pytest.mark.parametrize("how", ["remove", "redact"])
@pytest.mark.parametrize("prepare", [serialised, without_last_turn])
@pytest.mark.parametrize(
    "write", [a_frontend_wrote_it, a_frontend_wrote_it_before_a_turn, release_0_2_wrote_it]
)
async def test_erased_text_stays_gone_whoever_wrote_it(fresh, store, write, prepare, how):
    agent = agent_that(lambda messages: None, *["Yes."] * 5)
    await write(fresh(), store, agent)
    result = await agent.run("Again", conversation=prepare(await fresh().load("c")))
    await erase(store, how, "Secret")
    with pytest.raises(ConversationConflict, match="Load it again"):
        await fresh().save(result)
    assert "Secret" not in repr(await store.load_history("c"))
    await fresh().save(await agent.run("Again", conversation=prepare(await fresh().load("c"))))
    assert prompts(await fresh().load("c"))[-1] == "Again"
    assert "Secret" not in repr(await store.load_history("c"))


@pytest.mark.parametrize("how", ["remove", "redact", None])
async def test_a_browsers_regeneration_does_not_undo_an_erasure(fresh, store, how):
    async def stream(messages, info):
        if how:
            await erase(store, how, "Secret")
        yield "Better."

    async def post(agent, trigger):
        asked = {"id": "u1", "role": "user", "parts": [{"type": "text", "text": "Three"}]}
        body = json.dumps({"trigger": trigger, "id": "c", "messages": [asked]}).encode()
        request = VercelAIAdapter.build_run_input(body)
        adapter = VercelAIAdapter(
            agent, request, manage_message_history="server", conversation_store=fresh()
        )
        return [chunk.type async for chunk in adapter.run_stream()]

    agent = agent_that(lambda messages: None, "Yes.", "First.")
    await a_frontend_wrote_it(fresh(), store, agent)
    await post(agent, "submit-message")
    sent = await post(Agent(FunctionModel(stream_function=stream)), "regenerate-message")
    assert ("error" in sent) == (how is not None)
    assert ("Secret" in repr(await store.load_history("c"))) == (how is None)
    answer = "First." if how else "Better."
    assert (await transcript(store, "c"))[-2:] == ["user: Three", f"assistant: {answer}"]


async def test_a_summary_that_was_removed_is_not_stored_again(fresh, store):
    for prompt in ("One", "Two"):
        await say(fresh(), summarising([]), prompt)
    loaded = serialised(await fresh().load("c"))
    [summary] = filter(_codec.is_summary, await store.load_history("c"))
    await store.remove_messages("c", [summary.id])
    with pytest.raises(ConversationConflict):
        await fresh().save(loaded)
    assert prompts(await fresh().load("c")) == ["One", "Two"]


async def test_a_conversation_saved_since_an_erasure_cannot_bring_the_text_back(fresh, store):
    agent = agent_that(lambda messages: None, *["Yes."] * 2)
    await a_frontend_wrote_it(fresh(), store, agent)
    result = await agent.run("Three", conversation=await fresh().load("c"))
    await erase(store, "remove", "Secret")
    await fresh().save(result)
    with pytest.raises(ConversationConflict):
        await fresh().save(serialised(result.conversation))
    assert "Secret" not in repr(await store.load_history("c"))


async def test_a_branch_that_crosses_an_erasure_cannot_bring_the_text_back(fresh, store):
    class Overtaken(MemoryLayerConversationStore):
        async def write_record(self, record, **options):
            await erase(store, "redact", "Secret")
            await super().write_record(record, **options)

    await a_frontend_wrote_it(fresh(), store, agent_that(lambda messages: None, "Yes."))
    revision = (await fresh().load("c")).revision
    branched = await Overtaken(store).branch("c", at=4, expected_revision=revision)
    with pytest.raises(ConversationConflict):
        await fresh().save(serialised(branched))
    assert "Secret" not in repr(await store.load_history("c"))


async def test_a_serialised_conversation_does_not_displace_a_frontends_new_message(fresh, store):
    await turn(fresh())
    result = await AGENT.run("Two", conversation=serialised(await fresh().load("c")))
    await store.append_messages("c", [ChatMessage.user("During")])
    with pytest.raises(ConversationConflict):
        await fresh().save(result)
    assert await transcript(store, "c") == [*FORECAST, "user: During"]


@pytest.mark.parametrize("source", ["save", "branch", "fork"])
async def test_a_conversation_can_be_rewritten_without_a_load(fresh, store, source):
    agent = agent_that(lambda messages: None, *["Yes."] * 3)
    await a_frontend_wrote_it(fresh(), store, agent)
    held = (await agent.run("Three", conversation=await fresh().load("c"))).conversation
    await fresh().save(held)
    if source == "branch":
        held = await fresh().branch("c", at=6, expected_revision=held.revision)
    elif source == "fork":
        held = await fresh().fork("c", at=6, new_conversation_id="fork")
    result = await agent.run("Again", conversation=without_last_turn(serialised(held)))
    await fresh().save(result)
    assert prompts(await fresh().load(held.conversation_id)) == prompts(result.conversation)


async def test_a_frontends_changes_leave_revisions_equal(fresh, store):
    revision = serialised((await turn(fresh())).conversation).revision
    await erase(store, "redact", "Weather?")
    [listed], loaded = await fresh().list_conversations(), await fresh().load("c")
    assert revision == loaded.revision == listed.revision
    assert (await fresh().branch("c", at=1, expected_revision=revision)).revision != revision


@pytest.mark.parametrize("how", ["remove", "redact"])
@pytest.mark.parametrize("is_from_0_2", [False, True])
async def test_the_system_prompt_outlasts_the_first_message(
    fresh, store, monkeypatch, how, is_from_0_2
):
    seen = []
    agent = agent_that(seen.append, *["Yes."] * 3, system_prompt="No refunds")
    with monkeypatch.context() as patch:
        if is_from_0_2:
            patch.setattr(_codec, "system_prompt_of", lambda request, name: None)
        await say(fresh(), agent, "Secret")
    await say(fresh(), agent, "Two")
    first = (await fresh().load("c")).messages[0]
    assert [part.content for part in first.parts] == ["No refunds", "Secret"]
    await erase(store, how, "Secret")
    await say(fresh(), agent, "Three")
    opening = ["No refunds"] if how == "remove" else ["No refunds", "Redacted"]
    said = [part.content for message in seen[-1] for part in message.parts]
    assert said == [*opening, "Yes.", "Two", "Yes.", "Three"]
    assert "Secret" not in repr(await store.load_history("c"))


@pytest.mark.parametrize("since", [[], ["Private"]])
async def test_a_clear_does_not_change_whose_conversation_it_is(fresh, store, since):
    agent = agent_that(lambda messages: None, *["Yes."] * 5)
    await say(fresh(), agent, "One", "alice")
    await store.update_thread("c", metadata={"pinned": True})
    await say(fresh(), agent, "Two", "alice")
    await store.delete_history("c")
    await store.append_messages("c", map(ChatMessage.user, since))
    with pytest.raises(ConversationConflict, match="another scope"):
        await fresh().claim("c", scope="bob")
    with pytest.raises(ConversationConflict):
        await say(fresh(), agent, "Mine", "bob")
    assert len(await fresh().list_conversations(scope="alice")) == 1
    await say(fresh(), agent, "Three", "alice")
    assert prompts(await fresh().load("c", scope="alice")) == [*since, "Three"]
    assert (await store.get_thread("c")).metadata["pinned"]
    await store.delete_thread("c")
    await say(fresh(), agent, "Mine", "bob")
    assert prompts(await fresh().load("c", scope="bob")) == ["Mine"]


async def test_a_deferred_call_keeps_no_copy_of_its_arguments(fresh, store):
    def refund(card: str) -> str:
        return f"To {card}"

    options = APPROVAL | {"tools": [Tool(refund, requires_approval=True)]}
    agent = agent_that(lambda _: None, call("refund", '{"card":  "Secret"}'), "Done.", **options)
    await say(fresh(), agent, "Refund")
    await fresh().update("c", title="Title")
    [listed] = await fresh().list_conversations()
    assert listed.deferred_tool_requests.approvals[0].args == '{"card":  "Secret"}'
    assert listed.deferred_tool_requests.validated_args == {"c1": {"card": "Secret"}}
    asked = (await store.load_history("c"))[1]
    part = attrs.evolve(asked.content[0], args={"card": "Redacted"})
    await store.update_message("c", attrs.evolve(asked, content=[part]))
    assert "Secret" not in repr(await store.load_history("c"))
    loaded = await fresh().load("c")
    assert loaded.deferred_tool_requests.approvals[0].args == {"card": "Redacted"}
    approval = DeferredToolResults(approvals={"c1": True})
    await fresh().save(await agent.run(conversation=loaded, deferred_tool_results=approval))
    assert (await transcript(store, "c"))[-2:] == ["tool: To Redacted", "assistant: Done."]
