"""The manual's recipes for `context` and `tools`, each with its framework and a scripted model."""

import json
import re
import runpy
from pathlib import Path

import agents
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from claude_agent_sdk import InMemorySessionStore, project_key_for_directory
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from memorylayer_client.integrations.langchain import MemoryLayerMiddleware
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore
from tests.integrations.test_claude_agent_sdk_program import program as program
from tests.memory.helpers import texts
from tests.support import stored_rows

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "recall.md").read_text()
QUESTION = "Are there peanuts in a satay?"


def recipe(framework):
    return runpy.run_path(ROOT / "examples" / "recipes" / f"{framework}_memory.py")


def from_the_page(name, **names):
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)
    (block,) = [block for block in blocks if f"def {name}(" in block]
    exec(re.sub(r"^(await|store =) .*", "", block, flags=re.M), names)
    return names[name]


class Turn:
    """A turn in which the model calls each tool, and one of them badly."""

    def __init__(self, recaller, memories, doomed):
        self.recaller, self.memories, self.tools = recaller, memories, recaller.tools()
        self.calls = [
            ("remember", {"text": "Plays the cello."}),
            ("recall", {"query": "cello"}),
            ("forget", {"memory_id": ".."}),
            ("forget", {"memory_id": doomed.id}),
        ]

    async def check(self, *, prompts, last_request, stored):
        assert len(prompts) == len(self.calls) + 1
        assert all("Be brief." in prompt and self.memories in prompt for prompt in prompts)
        for answer in ("Saved with the id", "<memories>", "Call recall", "Erased."):
            assert answer in str(last_request)
        assert await texts(self.recaller, "") == ["Plays the cello.", "Is allergic to {peanuts}."]
        assert QUESTION in str(stored)
        assert "allergic" not in str(stored)


@pytest.fixture
async def turn(acting_for):
    recaller = acting_for("alice")
    await recaller.remember("Is allergic to {peanuts}.")
    doomed = await recaller.remember("Plays the harp.")
    memories = await recaller.context(QUESTION, max_tokens=500)
    assert "allergic" in memories
    return Turn(recaller, memories, doomed)


async def test_with_a_plain_store(recaller, store, raw):
    async def model(messages):
        sent.extend(messages)
        return "Yes."

    sent = []
    await recaller.remember("Is allergic to peanuts.")
    await from_the_page("take_turn", store=store, recaller=recaller)(model, QUESTION)
    (shown,) = re.findall(r"^```text\n(.*?)\n```", PAGE, re.S | re.M)
    assert sent[0] == {"role": "system", "content": f"Be brief. {shown}"}
    assert len(rows := stored_rows(raw, "chat-1")) == 2
    assert "allergic" not in str(rows)


async def test_with_the_openai_agents_sdk(turn, store, raw):
    steps = [[function_call(*call, call_id=f"c{n}")] for n, call in enumerate(turn.calls)]
    model = ScriptedModel([*steps, [assistant_message("Yes.")]])
    await agents.Runner.run(
        recipe("openai_agents")["openai_agent"](model, turn.memories, turn.tools),
        QUESTION,
        session=MemoryLayerSession(store, "t"),
        run_config=agents.RunConfig(tracing_disabled=True),
    )
    await turn.check(
        prompts=[call.system_instructions for call in model.calls],
        last_request=model.calls[-1].input,
        stored=stored_rows(raw, "t"),
    )


async def test_with_langchain(turn, store, raw):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *args, **options):
            sent.append(messages)
            return super()._generate(messages, *args, **options)

    sent, saver = [], InMemorySaver()
    calls = [{"name": n, "args": args, "id": f"c{at}"} for at, (n, args) in enumerate(turn.calls)]
    model = Model(messages=iter([*(AIMessage("", tool_calls=[call]) for call in calls), "Yes."]))
    options = {"middleware": [MemoryLayerMiddleware(store)], "checkpointer": saver}
    agent = recipe("langchain")["langchain_agent"](model, turn.memories, turn.tools, **options)
    await agent.ainvoke({"messages": [QUESTION]}, {"configurable": {"thread_id": "t"}})
    await turn.check(
        prompts=[messages[0].text for messages in sent],
        last_request=sent[-1][1:],
        stored=[stored_rows(raw, "t"), list(saver.list(None))],
    )


async def test_with_google_adk(turn):
    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            sent.append(llm_request)
            yield LlmResponse(content=types.ModelContent(replies.pop(0)))

    sent = []
    replies = [types.Part.from_function_call(name=name, args=args) for name, args in turn.calls]
    replies.append("Yes.")
    runner = InMemoryRunner(
        recipe("google_adk")["adk_agent"](Model(model="m"), turn.memories, turn.tools)
    )
    await runner.run_debug(QUESTION, user_id="u", session_id="t", quiet=True)
    place = {"app_name": runner.app_name, "user_id": "u", "session_id": "t"}
    await turn.check(
        prompts=[request.config.system_instruction for request in sent],
        last_request=[content.model_dump() for content in sent[-1].contents],
        stored=(await runner.session_service.get_session(**place)).model_dump(),
    )


async def test_with_pydantic_ai(turn, store, raw):
    def model(messages, info):
        sent.append((info.instructions, [message.parts for message in messages]))
        return ModelResponse([replies.pop(0)])

    sent, replies = [], [*(ToolCallPart(*call) for call in turn.calls), TextPart("Yes.")]
    agent = recipe("pydantic_ai")["pydantic_agent"](FunctionModel(model), turn.memories, turn.tools)
    result = await agent.run(QUESTION, conversation=Conversation(conversation_id="t"))
    await MemoryLayerConversationStore(store).save(result)
    await turn.check(
        prompts=[prompt for prompt, _ in sent],
        last_request=sent[-1][1],
        stored=[stored_rows(raw, "t"), json.loads(result.all_messages_json())],
    )


async def test_with_the_claude_agent_sdk(turn, program):
    calls = [
        [{"id": f"toolu_{at}", "name": f"mcp__memory__{name}", "input": args}]
        for at, (name, args) in enumerate(turn.calls)
    ]
    made, sessions = (
        recipe("claude_agent_sdk")["claude_options"](turn.memories, turn.tools),
        InMemorySessionStore(),
    )
    names = ("system_prompt", "mcp_servers", "allowed_tools")
    options = {name: getattr(made, name) for name in names}
    session_id = await program.turn(sessions, QUESTION, *calls, ["Yes."], tools=[], **options)
    key = {"project_key": project_key_for_directory(program.cwd), "session_id": session_id}
    await turn.check(
        prompts=[request["system"][-1]["text"] for request in program.endpoint.requests],
        last_request=program.endpoint.requests[-1]["messages"],
        stored=await sessions.load(key),
    )
