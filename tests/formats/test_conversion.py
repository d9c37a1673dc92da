import anthropic.types
import attrs
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionMessage, ParsedChatCompletionMessage
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter
from pydantic_ai import Agent
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from pydantic_ai.ui.vercel_ai.request_types import UIMessage

from memorylayer_client import ChatMessage, FilePart, ImagePart
from memorylayer_client.formats import (
    from_anthropic,
    from_openai,
    from_responses,
    from_ui_messages,
    to_anthropic,
    to_openai,
    to_responses,
    to_ui_messages,
)
from tests.formats.threads import ANTHROPIC, OPENAI, PNG, PNG_URL, RESPONSES, UI, function
from tests.support import without_revision

pytestmark = pytest.mark.anyio

CLAUDE_REPLY = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 1, "output_tokens": 1},
    "content": ANTHROPIC["messages"][1]["content"],
}


@pytest.mark.parametrize(
    ("read", "write", "original"),
    [
        (from_openai, to_openai, OPENAI),
        (from_responses, to_responses, RESPONSES),
        (from_anthropic, to_anthropic, ANTHROPIC),
        (from_ui_messages, to_ui_messages, UI),
    ],
)
async def test_a_conversation_comes_back_from_the_server_as_it_was(
    new_store, read, write, original
):
    await new_store().save_history("t", read(original))
    assert write(map(without_revision, await new_store().load_history("t"))) == original


async def test_repeats_are_stored_though_the_provider_gives_them_one_id(store):
    turn = [{"role": "user", "content": "Again"}, CLAUDE_REPLY]
    for _ in range(2):
        await store.save_history("t", await store.load_history("t") + from_anthropic(turn))
    assert [m.role for m in await store.load_history("t")] == ["user", "assistant"] * 2


def test_the_sdks_objects_convert_as_their_dicts_do():
    def content(messages):
        return [message.content for message in messages]

    reply = anthropic.types.Message.model_validate(CLAUDE_REPLY)
    expected = content(from_anthropic([CLAUDE_REPLY]))
    assert content(from_anthropic([reply])) == content(from_anthropic(reply)) == expected
    assert content(from_anthropic([{"role": "assistant", "content": reply.content}])) == expected
    items = [*RESPONSES[2:6], RESPONSES[-1]]
    output = TypeAdapter(list[ResponseOutputItem]).validate_python(items)
    assert content(from_responses(output)) == content(from_responses(items))
    message = ChatCompletionMessage.model_validate(OPENAI[2])
    assert content(from_openai([message])) == content(from_openai([OPENAI[2]]))


def test_what_only_a_reply_may_hold_is_not_sent_back():
    reply = ParsedChatCompletionMessage[dict](
        role="assistant", content="{}", parsed={}, refusal=None, annotations=[], tool_calls=None
    )
    assert to_openai(from_openai([reply])) == [{"role": "assistant", "content": "{}"}]


def test_one_providers_signatures_do_not_reach_another():
    assert "sig" not in str(to_openai(from_anthropic(ANTHROPIC)))
    assert "sig" not in str(to_anthropic(from_openai(OPENAI)))
    assert "gAAA" not in str(to_anthropic(from_responses(RESPONSES)))


def test_an_image_crosses_between_providers_also_in_a_tool_result():
    thread = from_anthropic(ANTHROPIC)
    image = {"type": "image_url", "image_url": {"url": PNG_URL}}
    _, question, _, result, _, attached, *_ = to_openai(thread)
    assert (question["content"][0], result["content"]) == (image, "A chart")
    assert attached["content"][1:] == [image]
    assert to_anthropic(from_openai(OPENAI))["messages"][0]["content"][1]["source"]["data"] == PNG


def test_an_attachment_that_a_provider_cannot_take_is_named_to_the_model():
    thread = [
        ChatMessage.user(ImagePart(vfs_ref="vfs://1", alt_text="A cat")),
        ChatMessage.user(FilePart(uri="data:text/csv,a%2Cb", file_name="a.csv")),
    ]
    expected = [
        "[Attached image: A cat, vfs://1. It cannot be shown here.]",
        "[Attached file: a.csv, text/csv]\na,b",
    ]
    assert [message["content"] for message in to_openai(thread)] == expected
    assert [message["content"] for message in to_responses(thread)] == expected


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        (ImagePart(uri="https://example.com/a", mime="image/*"), "image"),
        (ImagePart(data_uri="data:image/jpg;base64,AAAA"), "image"),
        (FilePart(uri="https://example.com/a.pdf"), "document"),
    ],
)
def test_an_attachment_with_a_loose_media_type_is_still_given(part, kind):
    assert to_anthropic([ChatMessage.user(part)])["messages"][0]["content"][0]["type"] == kind


async def test_pydantic_ais_ui_messages_convert_both_ways():
    def look() -> str:
        return "Seen"

    def kinds(messages):
        return [part.part_kind for message in messages for part in message.parts]

    said = (await Agent("test", tools=[look]).run("Hi")).all_messages()
    thread = from_ui_messages(VercelAIAdapter.dump_messages(said))
    assert [m["role"] for m in to_openai(thread)] == ["user", "assistant", "tool", "assistant"]
    shown = [UIMessage.model_validate(message) for message in to_ui_messages(thread)]
    assert kinds(VercelAIAdapter.load_messages(shown)) == kinds(said)


def test_arguments_are_stored_once_and_an_edit_of_them_shows():
    calls = [function("a", '{"q":"long"}'), function("b", '{"q": "long"}'), function("c", "{ }")]
    [message] = from_openai([{"role": "assistant", "tool_calls": calls}])
    assert str(message.to_dict()).count("long") == 2
    edited = ChatMessage.assistant(attrs.evolve(message.content[2], args={"q": 1}))
    assert to_openai([edited])[0]["tool_calls"][0]["function"]["arguments"] == '{"q":1}'


def test_anthropic_gets_a_summary_as_the_opening_turn():
    summary = ChatMessage.system("They want a refund.", meta={"summary_through": "m9"})
    thread = [ChatMessage.system("Be brief."), summary, ChatMessage.assistant("Refunded. ")]
    assert to_anthropic(thread) == {
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": "They want a refund."},
            {"role": "assistant", "content": "Refunded."},
        ],
    }


@pytest.mark.parametrize(
    ("convert", "given", "cause"),
    [
        (from_openai, OPENAI[0], "must be a list, not dict"),
        (from_openai, ChatCompletionMessage(role="assistant"), "must be a list"),
        (from_openai, [ChatCompletion.model_construct(choices=[])], r"choices\[0\].message"),
        (from_openai, [OPENAI[0], {"role": "tool", "content": "1"}], r"\[1\].*'tool_call_id'"),
        (from_openai, [{"role": "user", "content": [{"type": "text", "text": 1}]}], "be a str"),
        (from_openai, [CLAUDE_REPLY], "from_anthropic"),
        (from_openai, UI, "'content' is missing"),
        (from_responses, OPENAI[2:], "from_openai"),
        (from_anthropic, OPENAI[2:], "from_openai"),
        (from_anthropic, OPENAI[1:2], "'image_url' is for from_openai"),
        (from_responses, ANTHROPIC["messages"], "'image' is for from_anthropic"),
        (from_anthropic, ["Hi"], "it is a str"),
        (from_ui_messages, OPENAI, "'id' is missing"),
        (from_ui_messages, [UI[0] | {"id": ""}], "generateMessageId"),
        (from_ui_messages, [UI[0], UI[0]], "an earlier message has its id"),
        (to_openai, OPENAI, "must be a ChatMessage"),
    ],
)
def test_bad_input_is_refused_with_its_cause(convert, given, cause):
    with pytest.raises(ValueError, match=cause):
        convert(given)


@pytest.mark.parametrize(
    "message",
    [*OPENAI[:4], *RESPONSES[2:], CLAUDE_REPLY, UI[0], ChatCompletionMessage(role="assistant")],
)
def test_from_dict_points_a_providers_message_to_formats(message):
    with pytest.raises(ValueError, match=r"memorylayer_client\.formats"):
        ChatMessage.from_dict(message)


def test_only_a_server_tool_call_that_a_user_interrupted_is_left_out():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    question = {"role": "user", "content": "News?"}
    paused = [question, {"role": "assistant", "content": [{"type": "text", "text": "Hm"}, search]}]
    assert to_anthropic(from_anthropic(paused))["messages"] == paused
    interrupted = to_anthropic(from_anthropic([*paused, question]))
    assert interrupted["messages"][1] == {"role": "assistant", "content": "Hm"}
    resumed = from_anthropic([*paused, {"role": "assistant", "content": [found]}, question])
    assert to_anthropic(resumed)["messages"][1]["content"][1:] == [search, found]


def test_anthropic_gets_the_systems_cache_mark_and_the_newest_others():
    def marked(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": marked("Seen")}
    contents = [marked("a"), [call], [result], *map(marked, "bcd")]
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    request = to_anthropic(from_anthropic({"system": marked("Be brief"), "messages": turns}))
    assert (request["system"], request["messages"][3:]) == (marked("Be brief"), turns[3:])
    assert "cache_control" not in str(request["messages"][:3])


def test_a_computers_screenshot_is_an_image_for_every_provider():
    shot = {"type": "computer_screenshot", "image_url": PNG_URL, "detail": "original"}
    items = [
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "c", "output": shot},
    ]
    messages = from_responses(items)
    assert to_responses(messages) == items
    [image] = to_anthropic(messages)["messages"][-1]["content"][0]["content"]
    assert image["source"]["data"] == PNG
    assert to_openai(messages)[-1]["content"][-1]["image_url"] == {"url": PNG_URL}
