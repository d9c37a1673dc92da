import json

import pytest
from pydantic_ai import Agent
from pydantic_ai import messages as pai
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore
from pydantic_ai.models.function import FunctionModel

from memorylayer_client import ChatMessage
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore
from tests.support import Via, gather, is_append

pytestmark = pytest.mark.anyio


def model(messages, info):
    if len(messages) == 1:
        return pai.ModelResponse([pai.ToolCallPart("weather", '{"city":  "Oslo"}', "c1")])
    return pai.ModelResponse([pai.TextPart("Sunny.")])


def weather(city: str) -> str:
    return f"Sun in {city}"


AGENT = Agent(FunctionModel(model), tools=[weather])


@pytest.fixture
def fresh(new_store):
    return lambda via=None: MemoryLayerConversationStore(new_store(via))


async def turn(conversations, name="c", prompt="Weather?", **options):
    conversation = await conversations.load(name) or Conversation(conversation_id=name)
    result = await AGENT.run(prompt, conversation=conversation)
    await conversations.save(result, **options)
    return result


def as_json(messages, without=()):
    text = pai.ModelMessagesTypeAdapter.dump_json(messages)
    return json.loads(text, object_hook=lambda d: {k: d[k] for k in d if k not in without})


def prompts(conversation):
    parts = [part for message in conversation.messages for part in message.parts]
    return [part.content for part in parts if isinstance(part, pai.UserPromptPart)]


async def test_a_disturbed_run_equals_an_undisturbed_one(fresh, lossy, shown, two_turns):
    reference = InMemoryConversationStore()
    for _ in range(2):
        result = await turn(fresh(lossy))
        await turn(reference)
    ours, theirs = await fresh().load("c"), await reference.load("c")
    assert as_json(ours.messages) == as_json(result.all_messages())
    varying = ("timestamp", "request_timestamp", "duration", "run_id")
    assert as_json(ours.messages, varying) == as_json(theirs.messages, varying)
    assert ours.usage == theirs.usage
    assert (await fresh().load("c", limit=2)).messages == ours.messages[-2:]
    assert lossy.faults["lose_reply"] > 1
    assert await shown("c") == two_turns


@pytest.mark.parametrize("turns_before", [0, 1])
async def test_of_racing_saves_one_wins_and_the_rest_leave_nothing(fresh, shown, turns_before):
    async def save(result):
        try:
            return bool(await fresh().save(result))
        except ConversationConflict:
            return False

    if turns_before:
        await turn(fresh())
    loaded = [await fresh().load("c") or Conversation(conversation_id="c") for _ in range(6)]
    results = [await AGENT.run(f"Racer {n}", conversation=one) for n, one in enumerate(loaded)]
    won = await gather(*map(save, results))
    assert sum(won) == 1
    said = ["Weather?"] * turns_before + [f"Racer {won.index(True)}"]
    assert prompts(await fresh().load("c")) == said
    assert [text for role, text in await shown("c") if role == "user"] == said


async def test_a_save_cannot_revive_a_conversation_deleted_in_its_midst(fresh, transport):
    async def send(request):
        if is_append(request) and b"pydantic_ai.commit" in request.body:
            await fresh().delete("c")
        return await transport.send(request)

    await turn(fresh())
    with pytest.raises(ConversationConflict):
        await turn(fresh(Via(send)))
    assert await fresh().load("c") is None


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
    assert json.loads(entries[0].meta["pydantic_ai"])[0]["kind"] == "request"
