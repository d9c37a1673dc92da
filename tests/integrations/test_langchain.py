import asyncio
import contextlib
import datetime
import json

import attrs
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    after_agent,
    after_model,
    before_agent,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
)
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from memorylayer_client import (
    ChatMessage,
    ImagePart,
    StaleHistoryError,
    ToolCallPart,
    ToolResultPart,
)
from memorylayer_client.integrations.langchain import MemoryLayerMiddleware
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from tests.integrations.comparison import Run, compare, transcript
from tests.support import Meter, gather, stored_rows

pytestmark = pytest.mark.anyio

CONFIG = {"configurable": {"thread_id": "t"}}
PNG = "iVBORw0KGgo="


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


class Model(BaseChatModel):
    """Gives its replies, or raises its errors, in turn, and notes what it was shown."""

    run: object
    replies: object

    @property
    def _llm_type(self):
        return "fake"

    def bind_tools(self, tools, **options):
        return self

    def _reply(self, messages):
        self.run.model_saw(described(messages))
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        return AIMessage(reply) if isinstance(reply, str) else reply

    def _generate(self, messages, *_, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(self, messages, *_, **options):
        reply = self._reply(messages)
        for word in reply.content.split():
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=reply.tool_calls))


def described(messages):
    """With `repr`, so that a value which comes back as another type is a difference."""
    return [repr(message) for message in messages]


def calling(*names, **args):
    calls = [{"name": name, "args": args, "id": f"{name}-{len(args)}"} for name in names]
    return AIMessage("", tool_calls=calls)


@tool
def weather():
    """Look at the sky."""
    return "Sun"


@tool
def pay(amount: int = 0):
    """Spend money."""
    return f"Paid {amount}"


def agent(run, *replies, before=(), after=(), tools=(weather, pay), **options):
    """An agent on the run's storage, whose middleware goes between `before` and `after`."""
    ours, checkpointer = run.storage()
    model, middleware = Model(run=run, replies=list(replies)), [*before, *ours, *after]
    return create_agent(model, tools, middleware=middleware, checkpointer=checkpointer, **options)


async def say(run, given, *replies, config=CONFIG, **options):
    given = given if given is None or isinstance(given, Command) else {"messages": given}
    result = await agent(run, *replies, **options).ainvoke(given, config)
    run.returned(described(result.pop("messages")))
    run.returned(result)


def turn(question, answer=None):
    return [f"user: {question}", f"assistant: {answer or question.upper()}"]


def turns(questions):
    return [line for question in questions for line in turn(question)]


WEATHER = ["assistant: weather()", "tool: Sun"]


@pytest.fixture
def storage(make):
    """Makes the function that gives our middleware and a checkpointer for a Store."""

    def choose(beside):
        in_memory = InMemorySaver()
        checkpointers = {
            "alone": lambda: None,
            "InMemorySaver": lambda: in_memory,
            "MemoryLayerSaver": lambda: make(MemoryLayerSaver),
        }
        return lambda store: ([MemoryLayerMiddleware(store)], checkpointers[beside]())

    return choose


@pytest.fixture
def check(storage, new_store, beside):
    async def run_both(scenario, said):
        options = {"reference": ([], InMemorySaver()), "ours": storage(beside), "said": said}
        return await compare(scenario, new_store=new_store, **options)

    return run_both


@pytest.fixture
def run(storage, new_store, beside):
    """Our side alone, for what has no counterpart on a checkpointer."""
    ours = storage(beside)
    return Run(lambda: ours(new_store()))


def last_input(run):
    return run.notes["input"][-1]


def mentions(lines, *texts):
    return len(lines) == len(texts) and all(t in line for t, line in zip(texts, lines, strict=True))


def besides(*kinds):
    return pytest.mark.parametrize("beside", kinds)


alone = besides("alone")
with_or_without = besides("alone", "InMemorySaver")
checkpointed = besides("InMemorySaver")
either_order = pytest.mark.parametrize("side", ["before", "after"])
# Each storage and each order once, where all four pairs would take the same paths.
either_way = pytest.mark.parametrize(
    ("beside", "side"), [("alone", "before"), ("InMemorySaver", "after")]
)


@besides("alone", "MemoryLayerSaver")
async def test_streaming_gives_only_the_new_reply(check):
    async def scenario(run):
        for replies in (["A"], [calling("weather", "pay"), "B"], ["C D"]):
            graph = agent(run, *replies)
            events = graph.astream({"messages": "again"}, CONFIG, stream_mode="messages")
            for message in sorted([message async for message, _ in events], key=lambda m: m.text):
                run.streamed([message.type, message.text])

    tools = ["assistant: weather()", "assistant: pay()", "tool: Sun", "tool: Paid 0"]
    said = [*turn("again", "A"), "user: again", *tools, "assistant: B", *turn("again", "CD")]
    await check(scenario, said)


@besides("MemoryLayerSaver")
async def test_synchronous_invoke_works_too(check):
    async def scenario(run):
        for _ in range(2):
            graph = agent(run, calling("weather"), "rude", before=[after_agent(by_id)])
            run.returned(described(graph.invoke({"messages": "a"}, CONFIG)["messages"]))

    await check(scenario, ["user: a", *WEATHER, "assistant: Blocked"] * 2)


@with_or_without
async def test_a_conversation_may_open_with_a_greeting_and_notifications(check):
    async def scenario(run):
        news = HumanMessage("Job done", additional_kwargs={"lc_source": "jobs"})
        await say(run, [SystemMessage("Be kind"), AIMessage("Hello"), "a"], "A")
        await say(run, [news], "Good")

    opening = ["system: Be kind", "assistant: Hello"]
    await check(scenario, [*opening, *turn("a"), "system: Job done", "assistant: Good"])


def summariser(run, keep):
    model = Model(run=run, replies=["Notes"] * 9)
    return SummarizationMiddleware(model, trigger=("messages", 6), keep=("messages", keep))


SUMMARY = "system: Here is a summary of the conversation to date:\n\nNotes"


@either_way
async def test_a_summary_in_mid_run_loses_nothing(check, side, store):
    async def scenario(run):
        calls = [calling("weather", **dict.fromkeys("abcd"[:n])) for n in range(5)]
        await say(run, "a", *calls, "A", **{side: [summariser(run, keep=1)]})
        await say(run, "b", "B")

    steps = [*WEATHER * 3, SUMMARY, *WEATHER * 2, SUMMARY]
    await check(scenario, ["user: a", *steps, "assistant: A", *turn("b")])


@alone
async def test_many_turns_take_the_same_summaries_as_on_a_checkpointer(check, store):
    async def scenario(run):
        for number, text in enumerate("abcdefgh"):
            given = [text] if number else [SystemMessage("Be brief"), text]
            await say(run, given, text.upper(), after=[summariser(run, keep=2)])

    said = ["system: Be brief", *turns("ab")]
    for pair in ("cd", "ef", "gh"):
        said += [SUMMARY, *turns(pair)]
    await check(scenario, said)
    context = [message.text for message in await store.load_context("t")]
    summary = (await store.load_context("t"))[1]
    ids = {message.text: message.id for message in await store.load_history("t")}
    assert summary.meta["summary_through"] == ids["f"]
    assert summary.meta["langchain_first_kept"] == ids["F"]
    assert context == ["Be brief", SUMMARY.removeprefix("system: "), *"FgGhH"]


@before_model
def keep_the_first_and_last(state, runtime):
    first, *rest = state["messages"]
    return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), first, *rest[-1:]]}


@after_model
def drop_the_oldest(state, runtime):
    return {"messages": [RemoveMessage(state["messages"][0].id)]}


@after_agent
def drop_the_oldest_at_the_end(state, runtime):
    return {"messages": [RemoveMessage(state["messages"][0].id)]}


@pytest.mark.parametrize(
    ("beside", "trim"),
    [
        ("alone", keep_the_first_and_last),
        ("alone", drop_the_oldest_at_the_end),
        ("InMemorySaver", drop_the_oldest),
    ],
)
async def test_trimming_is_for_the_model_and_people_still_see_everything(check, trim):
    async def scenario(run):
        for text in "abc":
            await say(run, text, text.upper(), before=[trim])
        await say(run, "d", "D")

    await check(scenario, turns("abcd"))


@checkpointed
async def test_a_message_removed_from_the_state_stays_gone_and_an_edit_is_stored(check):
    async def scenario(run):
        for text in "ab":
            await say(run, text, text.upper())
        a, big_a, _, big_b = (await agent(run).aget_state(CONFIG)).values["messages"]
        changes = [RemoveMessage(a.id), RemoveMessage(big_a.id), AIMessage("B2", id=big_b.id)]
        await agent(run).aupdate_state(CONFIG, {"messages": changes})
        for text in "cd":
            await say(run, text, text.upper())

    await check(scenario, [*turn("a"), *turn("b", "B2"), *turns("cd")])


async def moment(run, test):
    """The config of the thread's earliest checkpoint whose state passes the test."""
    states = [state async for state in agent(run).aget_state_history(CONFIG)]
    return next(state.config for state in reversed(states) if test(state))


def texts(state):
    return "".join(message.text for message in state.values.get("messages", ()))


@checkpointed
async def test_time_travel_abandons_a_turn_and_can_return_to_it(check, store):
    async def scenario(run):
        for text in "abc":
            await say(run, text, text.upper())
        after_a = await moment(run, lambda state: texts(state) == "aA" and not state.next)
        after_c = await moment(run, lambda state: texts(state) == "aAbBcC" and not state.next)
        await say(run, "x", "X", config=after_a)
        await say(run, "y", "Y")
        between.append(await transcript(store))
        await say(run, "d", "D", config=after_c)

    between = []
    await check(scenario, turns("abcd"))
    assert between[-1] == turns("axy")


@checkpointed
@pytest.mark.parametrize("asked", ["a", "aAbSun"])
async def test_replaying_a_step_replaces_its_answer(check, asked):
    async def scenario(run):
        await say(run, "a", "A")
        await say(run, "b", calling("weather"), "B")
        await say(run, None, "again", config=await moment(run, lambda s: texts(s) == asked))
        await say(run, "c", "C")

    whole = [*turn("a"), "user: b", *WEATHER]
    kept = whole[: {"a": 1, "aAbSun": 5}[asked]]
    await check(scenario, [*kept, "assistant: again", *turn("c")])


@checkpointed
async def test_the_first_question_can_be_asked_differently(check):
    async def scenario(run):
        for text in "ab":
            await say(run, text, text.upper())
        await say(run, "x", "X", config=await moment(run, lambda state: True))
        await say(run, "y", "Y")

    await check(scenario, turns("xy"))


@checkpointed
async def test_time_travel_to_before_a_summary_takes_it_back(check):
    async def scenario(run):
        for text in "abcd":
            await say(run, text, text.upper(), after=[summariser(run, keep=2)])
        config = await moment(run, lambda state: texts(state) == "aA" and not state.next)
        await say(run, "x", "X", config=config)

    await check(scenario, turns("ax"))


@besides("MemoryLayerSaver")
async def test_copied_checkpoints_go_on_in_a_transcript_of_their_own(run, store):
    await say(run, "a", "A")
    await run.storage()[1].acopy_thread("t", "copy")
    await say(run, "b", "B", config={"configurable": {"thread_id": "copy"}})
    assert [await transcript(store, name) for name in ("t", "copy")] == [turn("a"), turns("ab")]


@alone
async def test_runs_at_once_on_one_thread_keep_each_others_messages(run, store):
    await gather(*(say(run, text, calling("weather"), text.upper()) for text in "abc"))
    assert sorted(await transcript(store)) == sorted(turns("abc") + WEATHER * 3)


@with_or_without
async def test_what_is_changed_through_the_store_stays_changed(run, store):
    for text in "ab":
        await say(run, text, text.upper())
    a, big_a, _, big_b = await store.load_history("t")
    await store.remove_messages("t", [a.id, big_b.id])
    await store.update_message("t", attrs.evolve(big_a, content="edited"))
    await say(run, "c", "C")
    assert mentions(last_input(run), "'edited'", "'b'", "'c'")
    assert await transcript(store) == ["assistant: edited", "user: b", *turn("c")]
    await store.compact("t", "Notes", through=big_a.id)
    await say(run, "d", "D")
    assert mentions(last_input(run), "SystemMessage(content='Notes'", "'b'", "'c'", "'C'", "'d'")
    await store.delete_thread("t")
    await say(run, "e", "E")
    assert mentions(last_input(run), "'e'")
    assert await transcript(store) == turn("e")


@checkpointed
async def test_a_branch_that_is_returned_to_stands_where_the_other_stood(run, store):
    for text in "ab":
        await say(run, text, text.upper())
    after_a = await moment(run, lambda state: texts(state) == "aA" and not state.next)
    after_b = await moment(run, lambda state: texts(state) == "aAbB" and not state.next)
    await say(run, "x", "X", config=after_a)
    await store.append_messages("t", [ChatMessage.user("From the web")])
    await say(run, "c", "C", config=after_b)
    assert await transcript(store) == [*turns("ab"), "user: From the web", *turn("c")]
    assert mentions(last_input(run), "'a'", "'A'", "'b'", "'B'", "'From the web'", "'c'")


async def erase(store, how, text="secret"):
    """Get rid of a message's text, as a person does in a frontend."""
    message = next(one for one in await store.load_history("t") if one.text == text)
    if how == "redact":
        await store.update_message("t", attrs.evolve(message, content="Redacted"))
    elif how == "remove":
        await store.remove_messages("t", [message.id])
    else:
        await getattr(store, how)("t")


def at_rest(said):
    return lambda state: texts(state) == said and not state.next


async def last_before(run, step):
    """The config of the thread's latest checkpoint from which that step would run."""
    states = [state async for state in agent(run).aget_state_history(CONFIG)]
    return next(state.config for state in states if state.next == (step,))


OPENING = "MemoryLayerMiddleware.before_agent"


@checkpointed
@pytest.mark.parametrize("how", ["redact", "remove", "delete_history"])
async def test_new_input_on_an_old_checkpoint_brings_back_nothing_erased(run, store, how):
    await say(run, "secret", "A")
    old = await moment(run, at_rest("secretA"))
    await erase(store, how)
    await say(run, "b", "B")
    await say(run, "x", "X", config=old)
    left = {"redact": turn("Redacted", "A"), "remove": ["assistant: A"]}.get(how, [])
    assert await transcript(store) == [*left, *turn("x")]
    assert mentions(last_input(run), *(repr(line.split()[1]) for line in left), "'x'")


@checkpointed
@pytest.mark.parametrize("how", ["redact", "remove"])
@pytest.mark.parametrize("step", [START, "model"])
async def test_a_replay_brings_back_nothing_erased(run, store, how, step):
    await say(run, "a", "A")
    await say(run, "secret", "B")
    old = await last_before(run, step)
    await erase(store, how)
    await say(run, "c", "C")
    await say(run, None, "again", config=old)
    left = ["Redacted"] * (how == "redact")
    assert mentions(last_input(run), "'a'", "'A'", *left)
    asked = [f"user: {text}" for text in left]
    assert await transcript(store) == [*turn("a"), *asked, "assistant: again"]


@checkpointed
@pytest.mark.parametrize(
    ("how", "since", "step"),
    [
        ("remove", "b", "model"),
        ("delete_history", "b", "model"),
        ("delete_thread", "", "model"),
        ("delete_history", "b", START),
        ("delete_thread", "", OPENING),
    ],
)
async def test_a_replay_with_nothing_left_raises_and_changes_nothing(run, store, how, since, step):
    await say(run, "secret", "A")
    old = await last_before(run, step)
    await erase(store, how)
    for text in since:
        await say(run, text, text.upper())
    before = await transcript(store)
    with pytest.raises(StaleHistoryError, match="send new input"):
        await say(run, None, "again", config=old)
    assert await transcript(store) == before


@checkpointed
@pytest.mark.parametrize("how", ["redact", "remove", "delete_history"])
async def test_a_branch_comes_back_without_what_was_erased_from_it(run, store, how):
    await say(run, "a", "A")
    await say(run, "secret", "B")
    fork, branch = await moment(run, at_rest("aA")), await moment(run, at_rest("aAsecretB"))
    await say(run, "x", "X", config=fork)
    await say(run, "c", "C", config=branch)
    await erase(store, how)
    await say(run, "y", "Y", config=fork)
    await say(run, "d", "D", config=branch)
    left = [] if how == "delete_history" else [*turn("a"), "assistant: B"]
    assert await transcript(store) == [*left, *turn("d")]
    assert "secret" not in str(last_input(run))


@checkpointed
async def test_a_branch_comes_back_whole_around_another_writers_message(run, store):
    for text in "ab":
        await say(run, text, text.upper())
    await store.append_messages("t", [ChatMessage.user("w")])
    await say(run, "c", "C")
    branch = await moment(run, at_rest("aAbBwcC"))
    left = [row.id for row in await store.load_history("t") if row.text in list("bBcC")]
    await say(run, "x", "X", config=await moment(run, at_rest("aA")))
    shelf = (await store.load_history("t"))[2]
    assert (shelf.role, list(shelf.content)) == ("system", [])
    assert shelf.meta == {"langchain_shelved": sorted(left)}
    await say(run, "d", "D", config=branch)
    assert await transcript(store) == [*turns("abc"), "user: w", *turn("d")]
    assert mentions(last_input(run), *map(repr, "aAbBwcCd"))


@besides("MemoryLayerSaver")
async def test_input_in_an_old_checkpoint_is_new_only_if_update_state_put_it_there(run, store):
    await say(run, "secret", "A")
    old = await last_before(run, OPENING)
    await store.delete_history("t")
    await asyncio.to_thread(agent(run, "X").invoke, {"messages": "x"}, old)
    assert await transcript(store) == turn("x")
    instead = {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("y")]}
    await say(run, None, "Y", config=await agent(run).aupdate_state(old, instead))
    assert await transcript(store) == turn("y")


@checkpointed
async def test_a_replay_from_the_input_keeps_the_question_as_guardrails_left_it(check):
    async def scenario(run):
        options = {"after": [PIIMiddleware("email")]}
        for answer in "AB":
            await say(run, "al@example.com", "first", **options)
            await say(run, None, answer, config=await last_before(run, START), **options)

    await check(scenario, [*turn("[REDACTED_EMAIL]", "A"), *turn("[REDACTED_EMAIL]", "B")])


APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@checkpointed
@pytest.mark.parametrize("how", ["redact", "remove"])
async def test_what_is_erased_during_a_pause_reaches_no_later_model_call(run, store, how):
    options = {"after": [HumanInTheLoopMiddleware({"pay": True})]}
    await say(run, "secret", "A")
    await say(run, "b", calling("pay"), **options)
    await erase(store, how)
    await store.append_messages("t", [ChatMessage.user("From the web")])
    graph = agent(run, calling("weather"), "B", **options)
    await asyncio.to_thread(graph.invoke, APPROVE, CONFIG)
    first = [*["'Redacted'"] * (how == "redact"), "'A'", "'b'", "pay", "Paid", "From the web"]
    assert mentions(run.notes["input"][-2], *first)
    assert mentions(last_input(run), *first, "weather", "Sun")


@checkpointed
@pytest.mark.parametrize("is_redacted", [False, True])
async def test_a_resumed_run_keeps_no_summary_of_what_was_erased(run, store, is_redacted):
    options = {"after": [HumanInTheLoopMiddleware({"pay": True}), summariser(run, keep=2)]}
    await store.append_messages("t", [ChatMessage.user("w")])
    await say(run, "secret", "A")
    await say(run, "b", calling("pay"), **options)
    if is_redacted:
        await erase(store, "redact")
    await say(run, APPROVE, "B", **options)
    first = ["'w'", "'Redacted'", "'A'", "'b'"] if is_redacted else ["Notes"]
    assert mentions(last_input(run), *first, "pay", "Paid")
    await say(run, "c", "C")
    assert mentions(last_input(run), *first, "pay", "Paid", "'B'", "'c'")
    assert (SUMMARY in await transcript(store)) != is_redacted


@checkpointed
@pytest.mark.parametrize("how", ["delete_history", "delete_thread"])
async def test_a_run_whose_thread_is_erased_during_a_pause_cannot_resume(run, store, how):
    options = {"after": [HumanInTheLoopMiddleware({"pay": True})]}
    await say(run, "secret", calling("pay"), **options)
    await erase(store, how)
    with pytest.raises(StaleHistoryError, match="send new input"):
        await say(run, APPROVE, "A", **options)
    await say(run, "b", "B", **options)
    assert mentions(last_input(run), "'b'")
    assert await transcript(store) == turn("b")


@besides("MemoryLayerSaver")
@pytest.mark.parametrize("advice", ["prune", "delete_thread"])
async def test_removed_text_can_be_erased_from_old_checkpoints(run, store, advice):
    async def is_kept():
        return any(["secret" in repr(one) async for one in saver.alist(CONFIG)])

    saver = run.storage()[1]
    await say(run, "secret", "A")
    await erase(store, "remove")
    await say(run, "b", "B")
    assert await is_kept()
    await (saver.aprune(["t"]) if advice == "prune" else saver.adelete_thread("t"))
    assert not await is_kept()
    await say(run, "c", "C")
    assert mentions(last_input(run), *map(repr, "AbBc"))


@pytest.mark.parametrize("change", ["replay", "edit"])
async def test_a_run_goes_on_if_a_message_is_removed_as_it_is_replaced_or_edited(
    storage, store, new_store, overtaken, change
):
    ours = storage("InMemorySaver")
    run = Run(lambda: ours(store))
    await say(run, "a", "A")
    _, answer = await store.load_history("t")
    via = overtaken(lambda: store.remove_messages("t", [answer.id]))
    late = Run(lambda: ours(new_store(via)))
    if change == "replay":
        await say(late, None, "again", config=await moment(run, lambda state: texts(state) == "a"))
        assert await transcript(store) == turn("a", "again")
    else:
        await agent(run).aupdate_state(CONFIG, {"messages": [AIMessage("Edited", id=answer.id)]})
        await say(late, "b", "B")
        assert await transcript(store) == ["user: a", *turn("b")]


@with_or_without
@pytest.mark.parametrize("how", ["delete_thread", "delete_history"])
async def test_the_rest_of_a_run_is_not_stored_once_its_thread_is_erased(run, store, how):
    @tool
    async def forget(secret: str):
        """Stands for the user, who erases the thread while a tool runs."""
        await getattr(store, how)("t")
        return secret

    await say(run, "a", calling("forget", secret="hunter2"), "A", tools=[forget])
    assert await store.load_history("t") == []
    assert (await store.get_thread("t") is None) == (how == "delete_thread")
    await say(run, "b", "B")
    assert mentions(last_input(run), "'b'")
    assert await transcript(store) == turn("b")


def in_place(state, runtime):
    state["messages"][-1].content = "Blocked"


def by_id(state, runtime):
    return {"messages": [AIMessage("Blocked", id=state["messages"][-1].id)]}


def with_another(state, runtime):
    return {"messages": [RemoveMessage(state["messages"][-1].id), AIMessage("Blocked")]}


@pytest.mark.parametrize(
    ("beside", "side", "guardrail"),
    [
        ("alone", "before", after_agent(by_id)),
        ("InMemorySaver", "before", after_agent(with_another)),
        ("alone", "after", after_agent(with_another)),
        ("InMemorySaver", "before", after_model(by_id)),
    ],
)
async def test_the_thread_ends_with_what_a_guardrail_let_through(check, side, guardrail, raw):
    async def scenario(run):
        await say(run, "a", "rude", **{side: [guardrail]})
        assert "rude" not in raw.get("/v1/threads/t/messages").text
        await say(run, "b", "B")

    await check(scenario, [*turn("a", "Blocked"), *turn("b")])


def refuse(state, runtime):
    raise PermissionError("blocked")


@either_order
@with_or_without
@pytest.mark.parametrize("guardrail", [by_id, refuse])
async def test_a_reply_that_a_guardrail_blocks_is_never_sent(
    storage, beside, new_store, transport, store, side, guardrail
):
    meter, ours = Meter(transport), storage(beside)
    run = Run(lambda: ours(new_store(meter)))
    with pytest.raises(PermissionError) if guardrail is refuse else contextlib.nullcontext():
        await say(run, "a", "rude", **{side: [after_agent(guardrail)]})
    await say(run, "b", "B")
    first = ["user: a"] if guardrail is refuse else turn("a", "Blocked")
    assert await transcript(store) == [*first, *turn("b")]
    assert "rude" not in str([last_input(run), *(request.body for request in meter.requests)])


@checkpointed
@pytest.mark.parametrize("is_blocking", [False, True])
@pytest.mark.parametrize("stop", ["pause", "failure"])
async def test_a_reply_is_stored_once_its_last_guardrail_is_resumed(run, store, stop, is_blocking):
    @after_agent
    def review(state, runtime):
        if stop == "pause":
            interrupt("Fit to send?")
        elif not is_resumed:
            raise OSError
        return by_id(state, runtime)

    async def invoke(given):
        graph = agent(run, "rude", before=[review])
        if is_blocking:
            return await asyncio.to_thread(graph.invoke, given, CONFIG)
        return await graph.ainvoke(given, CONFIG)

    is_resumed = False
    with contextlib.suppress(OSError):
        await invoke({"messages": "a"})
    assert await transcript(store) == ["user: a"]
    is_resumed = True
    await invoke(Command(resume=True) if stop == "pause" else None)
    assert await transcript(store) == turn("a", "Blocked")


@alone
async def test_a_run_that_returns_no_messages_stores_its_reply_or_says_why_not(run, store):
    async def invoke(**options):
        await agent(run, "rude", **options).ainvoke({"messages": "a"}, CONFIG, output_keys=[])

    await invoke(after=[after_agent(by_id)])
    with pytest.raises(ValueError, match="list MemoryLayerMiddleware first"):
        await invoke(before=[after_agent(by_id)])
    assert await transcript(store) == [*turn("a", "Blocked"), "user: a"]


@checkpointed
async def test_a_redaction_outlasts_a_guardrails_rewrite_in_the_checkpoint(run, store):
    await say(run, "a", "rude", before=[after_agent(by_id)])
    _, reply = await store.load_history("t")
    await store.update_message("t", attrs.evolve(reply, content="Redacted"))
    await say(run, "b", "B")
    assert await transcript(store) == [*turn("a", "Redacted"), *turn("b")]
    assert mentions(last_input(run), "'a'", "'Redacted'", "'b'")


@pytest.mark.parametrize(
    ("beside", "when"), [("alone", "runs"), ("InMemorySaver", "runs"), ("InMemorySaver", "waits")]
)
async def test_a_reply_that_is_removed_while_its_tool_runs_or_waits_stays_gone(run, store, when):
    async def remove_the_reply():
        await store.remove_messages("t", [(await store.load_history("t"))[-1].id])

    @tool("pay")
    async def slow_pay(amount: int):
        """Stands for a moderator too."""
        if when == "runs":
            await remove_the_reply()
        return "Paid"

    options = {"tools": [slow_pay], "after": [HumanInTheLoopMiddleware({"pay": when == "waits"})]}
    await say(run, "a", calling("pay", amount=9), "A", **options)
    if when == "waits":
        await remove_the_reply()
        await say(run, Command(resume={"decisions": [{"type": "approve"}]}), "A", **options)
    await say(run, "b", "B")
    assert await transcript(store) == ["user: a", "tool: Paid", "assistant: A", *turn("b")]
    assert mentions(last_input(run), "'a'", "'A'", "'b'")


@checkpointed
async def test_what_a_failed_run_left_in_its_checkpoint_does_not_outlast_a_clear(run, store):
    with pytest.raises(OSError):
        await say(run, "a", calling("weather"), OSError())
    await store.delete_history("t")
    await say(run, "b", "B")
    assert await transcript(store) == turn("b")


@with_or_without
@pytest.mark.parametrize("earlier", [0, 300])
async def test_a_turn_with_no_tools_takes_at_most_eight_requests(
    storage, beside, new_store, transport, earlier
):
    meter, ours = Meter(transport), storage(beside)
    store = new_store(meter)
    run, costs = Run(lambda: ours(store)), []
    await store.save_history("t", [ChatMessage.user(str(number)) for number in range(earlier)])
    for text in "abc":
        meter.reset()
        await say(run, text, text.upper())
        costs.append(len(meter.requests))
    assert max(costs) <= 8


@checkpointed
@either_order
async def test_a_reply_rewritten_in_place_stays_so_though_a_checkpointer_misses_it(
    run, side, store
):
    await say(run, "a", "rude", **{side: [after_agent(in_place)]})
    await say(run, "b", "B")
    assert mentions(last_input(run), "'a'", "'Blocked'", "'b'")
    assert await transcript(store) == [*turn("a", "Blocked"), *turn("b")]


@with_or_without
async def test_a_guardrail_may_end_the_run_before_the_model(check):
    @before_agent(can_jump_to=["end"])
    def refuse(state, runtime):
        return {"messages": [AIMessage("No")], "jump_to": "end"}

    async def scenario(run):
        await say(run, "a", before=[refuse])
        await say(run, "b", after=[refuse])
        await say(run, "c", "C")

    await check(scenario, [*turn("a", "No"), *turn("b", "No"), *turn("c")])


@either_order
async def test_redacted_text_is_never_sent_and_lost_replies_change_nothing(
    storage, new_store, lossy, side
):
    @tool
    def lookup():
        """Find an address."""
        return "bo@example.com"

    async def scenario(run):
        pii = PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True)
        replies = [calling("lookup"), "cy@example.com"]
        await say(run, "al@example.com", *replies, tools=[lookup], **{side: [pii]})
        await say(run, "b", "B")

    hidden = "[REDACTED_EMAIL]"
    said = [f"user: {hidden}", "assistant: lookup()", f"tool: {hidden}", f"assistant: {hidden}"]
    options = {"reference": ([], InMemorySaver()), "ours": storage("alone")}
    await compare(scenario, new_store=lambda: new_store(lossy), said=said + turn("b"), **options)
    assert not any(b"@example" in request.body for request in lossy.requests)
    assert lossy.faults["lose_reply"] >= 3


@with_or_without
async def test_input_that_a_guardrail_refuses_is_not_stored(run, store):
    with pytest.raises(Exception, match="email"):
        await say(run, "al@example.com", after=[PIIMiddleware("email", strategy="block")])
    await say(run, "b", "B")
    assert await transcript(store) == turn("b")


@pytest.mark.parametrize(
    ("beside", "decision", "result"),
    [
        ("MemoryLayerSaver", {"type": "approve"}, "Paid 9"),
        (
            "InMemorySaver",
            {"type": "reject", "message": "No"},
            "User rejected the tool call for `pay` with reason: No",
        ),
    ],
)
async def test_a_paused_run_is_stored_so_far_and_resumes(check, store, decision, result):
    async def scenario(run):
        options = {"after": [HumanInTheLoopMiddleware({"pay": True})]}
        await say(run, "a", calling("weather"), calling("pay", amount=9), **options)
        paused.append(await transcript(store))
        await say(run, Command(resume={"decisions": [decision]}), "A", **options)
        await say(run, "b", "B")

    paused, so_far = [], ["user: a", *WEATHER, "assistant: pay()"]
    await check(scenario, [*so_far, f"tool: {result}", "assistant: A", *turn("b")])
    assert paused[-1] == so_far


@pytest.mark.parametrize(("beside", "cause"), [("InMemorySaver", "model"), ("alone", "limit")])
async def test_a_failed_run_leaves_its_trace(check, cause):
    async def scenario(run):
        limit = ModelCallLimitMiddleware(run_limit=1, exit_behavior="error")
        with pytest.raises(Exception, match=cause):
            options = {"before": [limit] if cause == "limit" else []}
            await say(run, "a", calling("weather"), OSError("model"), **options)
        await say(run, "b", "B")

    await check(scenario, ["user: a", *WEATHER, *turn("b")])


@with_or_without
async def test_a_call_that_failed_is_closed_for_the_model_only(run, store):
    @tool
    async def broken():
        """Fail once the other tool has finished."""
        await finished.wait()
        raise OSError("the tool broke")

    @wrap_tool_call
    async def tell(request, handler):
        result = await handler(request)
        finished.set()
        return result

    finished = asyncio.Event()
    with pytest.raises(OSError, match="broke"):
        await say(run, "a", calling("weather", "broken"), tools=[weather, broken], before=[tell])
    so_far = ["user: a", "assistant: weather()", "assistant: broken()", "tool: Sun"]
    assert await transcript(store) == so_far
    await say(run, "b", "B")
    assert mentions(last_input(run), "'a'", "broken", "'Sun'", "interrupted", "'b'")
    assert await transcript(store) == [*so_far, *turn("b")]
    await store.remove_messages("t", [(await store.load_history("t"))[1].id])
    await say(run, "c", "C")
    assert mentions(last_input(run), "'a'", "'b'", "'B'", "'c'")


@alone
async def test_frontends_see_a_run_in_progress_and_a_cancelled_one(run, store):
    @tool
    async def slow():
        """Never finish."""
        seen.append(await transcript(store))
        running.cancel()
        await asyncio.Event().wait()

    seen, replies = [], [calling("weather"), calling("slow")]
    running = asyncio.create_task(say(run, "a", *replies, tools=[weather, slow]))
    with contextlib.suppress(asyncio.CancelledError):
        await running
    assert seen == [await transcript(store)] == [["user: a", *WEATHER, "assistant: slow()"]]


@alone
@either_order
async def test_retries_store_one_attempt(check, side):
    async def scenario(run):
        @tool("weather")
        def flaky():
            """Fail once."""
            if failures:
                raise failures.pop()
            return "Sun"

        failures, delay = [OSError()], {"initial_delay": 0, "jitter": False, "retry_on": (OSError,)}
        retries = [ModelRetryMiddleware(**delay), ToolRetryMiddleware(**delay)]
        await say(run, "a", OSError(), calling("weather"), "A", tools=[flaky], **{side: retries})
        await say(run, "b", "B")

    await check(scenario, ["user: a", *WEATHER, "assistant: A", *turn("b")])


@alone
async def test_a_hook_finds_its_run_from_inside_another_middlewares_runnable(run, store):
    @wrap_model_call
    async def nest(request, handler):
        return await RunnableLambda(handler, name="model").ainvoke(request)

    await say(run, "a", calling("weather"), "A", before=[nest])
    assert await transcript(store) == ["user: a", *WEATHER, "assistant: A"]


class Forecast(BaseModel):
    sky: str


@alone
async def test_structured_output_and_a_malformed_call_come_back(check):
    async def scenario(run):
        bad = {"name": "weather", "args": "{ bad", "id": "x", "error": None}
        await say(run, "a", AIMessage("", invalid_tool_calls=[bad]))
        for text in "bc":
            shape = ToolStrategy(Forecast, tool_message_content="Done")
            await say(run, text, calling("Forecast", sky="blue"), response_format=shape)

    said = ["assistant: Forecast()", "tool: Done"]
    excuse = "Tool call weather with id x could not be executed - arguments were malformed or"
    first = ["user: a", "assistant: weather()", f"tool: {excuse} truncated."]
    await check(scenario, [*first, "user: b", *said, "user: c", *said])


@alone
async def test_media_artifacts_and_odd_blocks_come_back_as_from_a_checkpointer(check, store):
    @tool(response_format="content_and_artifact")
    def search():
        """Find a document."""
        found = [{"type": "text", "text": "Found"}, picture]
        return found, [Document("page"), b"\xff", datetime.date(2026, 1, 2), (1, 2), {3: {4}}]

    async def scenario(run):
        pdf = {"type": "file", "base64": PNG, "mime_type": "application/pdf"}
        linked = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
        thought = {"type": "reasoning", "reasoning": "Hm", "extras": {"signature": b"\x00"}}
        reply = AIMessage([thought, {"type": "text"}, {"type": "text", "text": "A"}])
        given = HumanMessage([picture, pdf, linked])
        with_artifacts = agent(run, calling("search"), reply, tools=[search])
        await with_artifacts.ainvoke({"messages": given}, CONFIG)
        await say(run, "b", "B")

    picture = {"type": "image", "base64": PNG, "mime_type": "image/png"}
    said = ["user: <image>", "user: <file>", "user: <image>", "assistant: search()", "tool: Found"]
    said += ["tool: <image>", "assistant: <reasoning>", "assistant: A", *turn("b")]
    await check(scenario, said)
    shown = (await store.load_history("t"))[0].content[0]
    assert shown == ImagePart(mime="image/png", data_uri=f"data:image/png;base64,{PNG}")


class Signed(AIMessage):
    signer: str = "me"


async def test_a_class_of_ones_own_is_built_only_by_a_serde_that_allows_it(store):
    async def last_reply(**options):
        run = Run(lambda: ([MemoryLayerMiddleware(store, **options)], None))
        result = await agent(run, Signed("A")).ainvoke({"messages": "a"}, CONFIG)
        return result["messages"][1]

    await last_reply()
    assert (type(reply := await last_reply()), reply.text, reply.signer) == (AIMessage, "A", "me")
    trusting = JsonPlusSerializer(allowed_msgpack_modules=[Signed])
    assert type(await last_reply(serde=trusting)) is Signed


@alone
async def test_a_large_result_is_stored_once(run, raw):
    @tool(response_format="content_and_artifact")
    def read():
        """Read a book."""
        return "Война и мир. " * 16_000, b"cover"

    await say(run, "a", calling("read"), "Мир. " * 16_000, tools=[read])
    size = len(json.dumps(stored_rows(raw, "t"), ensure_ascii=False).encode())
    assert size < 1.02 * len(("Война и мир. Мир. " * 16_000).encode())


@with_or_without
async def test_an_agent_that_a_tool_calls_does_not_pose_as_the_user(check):
    async def scenario(run):
        @tool
        async def expert():
            """Ask another agent."""
            model = Model(run=run, replies=["Sun"])
            inner = create_agent(model, middleware=run.storage()[0])
            return (await inner.ainvoke({"messages": "Look up"}))["messages"][-1].text

        for text in "ab":
            await say(run, text, calling("expert"), text.upper(), tools=[expert])

    steps = ["assistant: expert()", "tool: Sun"]
    await check(scenario, ["user: a", *steps, "assistant: A", "user: b", *steps, "assistant: B"])


@with_or_without
async def test_agents_that_are_nodes_of_one_graph_share_the_thread(check):
    async def scenario(run):
        for text in "ab":
            ours, checkpointer = run.storage()
            builder = StateGraph(MessagesState).add_edge(START, "1").add_edge("1", "2")
            for name in "12":
                model = Model(run=run, replies=[text + name])
                builder.add_node(name, create_agent(model, middleware=ours))
            await builder.compile(checkpointer).ainvoke({"messages": text}, CONFIG)

    said = [*turn("a", "a1"), "assistant: a2", *turn("b", "b1"), "assistant: b2"]
    await check(scenario, said)


@with_or_without
async def test_other_writers_messages_are_shaped_and_not_saved_back(run, store, frontend_messages):
    whole = ChatMessage.assistant(
        ToolCallPart(id="c", name="pay"), ToolResultPart(call_id="c", output="Paid"), "Done"
    )
    picture = ChatMessage.user(ImagePart(data_uri=f"data:image/png;base64,{PNG}"))
    unanswered = ChatMessage.assistant(ToolCallPart(id="u", name="pay"))
    await store.save_history("t", frontend_messages)
    await say(run, "a", "A")
    await store.append_messages("t", [whole, picture, unanswered])
    before = await store.load_history("t")
    await say(run, "b", "B")
    first = ["'From the web'", "Rome", "clear", "'a'", "'A'"]
    assert mentions(last_input(run), *first, "pay", "'Paid'", "'Done'", PNG, "pay", "interr", "'b'")
    assert (await store.load_history("t"))[:-2] == before


@with_or_without
async def test_a_long_thread_is_cut_to_the_stores_window(storage, beside, new_store, store):
    await store.save_history("t", [ChatMessage.user(str(number)) for number in range(9)])
    ours = storage(beside)
    run = Run(lambda: ours(new_store(window=2)))
    for text in "abc":
        await say(run, text, text.upper())
    older = [] if beside == "alone" else ["'7'", "'8'", "'a'", "'A'"]
    assert mentions(last_input(run), *older, "'b'", "'B'", "'c'")


@checkpointed
async def test_what_a_window_left_out_does_not_creep_back(storage, beside, new_store, store):
    ours = storage(beside)
    run = Run(lambda: ours(new_store(window=2)))
    await say(run, [SystemMessage("Rules"), "a"], "A")
    await store.append_messages("t", [ChatMessage.user(str(number)) for number in range(9)])
    await say(run, "b", "B")
    assert mentions(last_input(run), "Rules", *map(repr, "78b"))
    await erase(store, "remove", "8")
    for text in "cd":
        await say(run, text, text.upper())
    assert mentions(last_input(run), "Rules", *map(repr, "7bBcCd"))


@checkpointed
async def test_the_stored_format_is_pinned(run, store):
    given = [HumanMessage("a", id="1"), AIMessage("A", id="2"), HumanMessage("b", id="3")]
    reply = AIMessage("B", id="4", additional_kwargs={"raw": b"\x00"})
    await say(run, given, reply, before=[drop_the_oldest])
    ledger = (await agent(run).aget_state(CONFIG)).values["memorylayer_ledger"]
    seen, lineage = ledger.pop("seen"), ledger.pop("lineage")
    assert list(ledger.pop("waiting")) == ["4"]
    assert ledger == {"thread_id": "t", "floor": None, "borrowed": [], "ends": {}}
    assert (list(seen), {len(digest) for digest in seen.values()}) == (["1", "2", "3"], {16})
    *_, asked, answered = [message.meta for message in await store.load_history("t")]
    assert json.loads(asked.pop("langchain")["json"])["type"] == "human"
    assert list(json.loads(answered.pop("langchain")["json"])) == ["serde", "base64", "data"]
    assert asked == {"langchain_lineage": lineage}
    hides = {"format": 1, "framework": "langchain", "hides": ["1"], "items": "[]", "said": None}
    assert answered == {"langchain_lineage": lineage, "memorylayer_hides": hides}


async def test_a_thread_id_is_needed_and_may_be_fixed(store):
    run = Run(lambda: ([MemoryLayerMiddleware(store)], None))
    with pytest.raises(ValueError, match="give a thread_id"):
        await say(run, "a", "A", config=None)
    run = Run(lambda: ([MemoryLayerMiddleware(store, "fixed")], None))
    await say(run, "a", "A", config=None)
    assert await transcript(store, "fixed") == turn("a")
