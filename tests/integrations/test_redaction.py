"""An edit of a message's parts leaves no copy of the old ones, whichever framework wrote it."""

import json

import attrs
import pytest
from google.adk.events import Event
from langchain_core import messages as lc
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic_ai import messages as pai

from memorylayer_client import ChatMessage, TextPart, ToolCallPart
from memorylayer_client._messages.hidden_copies import without_outdated_copies
from memorylayer_client.formats import from_responses
from memorylayer_client.integrations._conversation import Conversation
from memorylayer_client.integrations.claude_agent_sdk._codec import LINES, Line
from memorylayer_client.integrations.google_adk._events import EventCodec
from memorylayer_client.integrations.langchain._codec import LangChainCodec
from memorylayer_client.integrations.openai_agents._codec import AgentsCodec
from memorylayer_client.integrations.pydantic_ai._codec import PydanticCodec
from tests.support import stored_rows

pytestmark = pytest.mark.anyio

PRETTY = json.dumps({"card": "Secret"}, indent=2)
CALL = {"type": "function_call", "name": "pay", "call_id": "c", "arguments": PRETTY}


def line(role, block, **fields):
    return Line({"type": role, "message": {"role": role, "content": [block]}, **fields})


def event(kind, **fields):
    part = {kind: {"id": "c", "name": "pay", **fields}}
    return Event(author="clerk", content={"parts": [part]}, custom_metadata={"raw": "A Secret"})


EXCHANGES = {
    AgentsCodec(): [CALL, {"type": "function_call_output", "call_id": "c", "output": "Secret"}],
    PydanticCodec(): [
        pai.ModelResponse([pai.ToolCallPart("pay", PRETTY, "c")]),
        pai.ModelRequest([pai.ToolReturnPart("pay", "Secret", "c", metadata="A Secret")]),
    ],
    LangChainCodec(JsonPlusSerializer()): [
        lc.AIMessage("", tool_calls=[{"name": "pay", "args": {"card": "Secret"}, "id": "c"}]),
        lc.ToolMessage("Secret", tool_call_id="c", artifact={"raw": "A Secret"}),
    ],
    LINES: [
        line("assistant", {"type": "tool_use", "id": "c", "name": "pay", "input": {"a": "Secret"}}),
        line(
            "user",
            {"type": "tool_result", "tool_use_id": "c", "content": "Secret"},
            toolUseResult={"stdout": "Secret\n"},
        ),
    ],
    EventCodec(): [
        event("function_call", args={"card": "Secret"}),
        event("function_response", response={"card": "Secret"}),
    ],
}


def redacted(message):
    [part] = message.content
    change = {"args": {"card": "Redacted"}} if isinstance(part, ToolCallPart) else {"output": "Out"}
    return attrs.evolve(message, content=[attrs.evolve(part, **change)])


@pytest.mark.parametrize("codec", EXCHANGES, ids=lambda codec: codec.name)
async def test_a_redaction_takes_the_old_text_off_the_server(store, raw, codec):
    conversation = Conversation(store, "t", codec)
    await conversation.append(map(codec.encode, EXCHANGES[codec]))
    call, result = map(redacted, await store.load_history("t"))
    await store.update_message("t", call)
    await store.save_history("t", [call, result], update=True)
    assert "Secret" not in json.dumps(stored_rows(raw, "t"))
    call, result = (await conversation.load()).items
    assert "Redacted" in repr(call)
    assert "Out" in repr(result)


@pytest.mark.parametrize("is_loaded", [False, True])
async def test_a_list_goes_on_after_its_redaction(store, raw, is_loaded):
    mine = AgentsCodec().encode(CALL, meta={"pinned": True})
    await store.save_history("t", [mine])
    edited = redacted((await store.load_history("t"))[0] if is_loaded else mine)
    assert (await store.save_history("t", [edited], update=True)).updated == (mine.id,)
    result = await store.save_history("t", [edited, ChatMessage.user("Next", id="next")])
    assert (result.appended, result.changed, result.updated) == (("next",), (), ())
    again = attrs.evolve(edited, content="Gone")
    assert (await store.save_history("t", [again], update=True)).updated == (mine.id,)
    await store.replace_messages("t", ["next"], [attrs.evolve(edited, id="resent")])
    assert "Secret" not in json.dumps(stored_rows(raw, "t"))
    assert (await store.load_history("t"))[0].meta["pinned"]


@pytest.mark.parametrize("arguments", [PRETTY, "", " ", "null", "[ 1 ]", '{"a":', '{"a": NaN}'])
def test_copies_that_match_stay(arguments):
    item = CALL | {"arguments": arguments}
    for message in (AgentsCodec().encode(item), *from_responses([item])):
        assert without_outdated_copies(message) is message


def test_what_0_1_stored_goes_too_and_the_callers_own_meta_stays():
    own = {"note": '{"said": "Secret"}', "pydantic_ai": "yes"}
    message = ChatMessage.user("Secret", meta={"langchain": '{"said": "Secret"}', **own})
    assert without_outdated_copies(message) is message
    edited = without_outdated_copies(attrs.evolve(message, content=[TextPart("Redacted")]))
    assert edited.meta == {"langchain": {"format": 2, "parts": None}, **own}
