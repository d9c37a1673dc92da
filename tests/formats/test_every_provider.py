"""What holds alike for Chat Completions, Responses and Anthropic."""

import cProfile
import json
import pstats

import pytest

from memorylayer_client import ChatMessage, ReasoningPart, ToolCallPart
from memorylayer_client.formats import (
    for_model,
    from_anthropic,
    from_openai,
    from_responses,
    to_anthropic,
    to_openai,
    to_responses,
)
from tests.formats.rules import check_anthropic, check_openai, check_responses
from tests.formats.threads import RESPONSES, function

user, assistant = ChatMessage.user, ChatMessage.assistant
WRITERS = [to_openai, to_responses, to_anthropic]
USAGE = {"input_tokens": 3, "output_tokens": 5}


def turns(write, thread):
    written = write(thread)
    return written["messages"] if write is to_anthropic else written


def text(words, **rest):
    return {"type": "text", "text": words, **rest}


@pytest.mark.parametrize("write", [*WRITERS, for_model])
def test_a_draft_is_left_out(write):
    question = user("Hi")
    draft = assistant("Half a th", meta={"reply_status": "streaming"})
    assert write([question, draft]) == write([question])


@pytest.mark.parametrize("status", ["stopped", "failed", "cancelled"])
@pytest.mark.parametrize(
    "content",
    [
        [],
        [""],
        ["\n"],
        ["Half a "],
        [ReasoningPart("Hm", extra={"anthropic": {"signature": ""}})],
        from_responses([RESPONSES[2]])[0].content,
        ["Looking", ToolCallPart(id="a", name="look")],
    ],
)
def test_a_reply_that_was_cut_short_leaves_a_valid_history(status, content):
    cut = assistant(*content, meta={"reply_status": status})
    for thread in ([user("Hi"), cut], [user("Hi"), cut, user("Again"), assistant("Done")]):
        checks = (check_openai, check_responses, check_anthropic)
        for write, check in zip(WRITERS, checks, strict=True):
            check(written := write(thread))
            assert cut.text.strip() in json.dumps(written)
            assert status not in json.dumps(written)


@pytest.mark.parametrize("write", WRITERS)
def test_blank_text_still_parts_two_words(write):
    thread = [user("How many?"), assistant("9 euros", "\n\n", "12 boats")]
    _, answer = turns(write, thread)
    blocks = [text("9 euros\n\n"), text("12 boats")]
    assert answer["content"] == (blocks if write is to_anthropic else "9 euros\n\n12 boats")


@pytest.mark.parametrize("write", [to_openai, to_responses])
def test_a_sentence_that_citations_cut_up_is_one_message(write):
    cited = text("9 euros", citations=[{"type": "web_search_result_location", "url": "u"}])
    reply = {"role": "assistant", "content": [text("It costs ("), cited, text(").")]}
    expected = {"role": "assistant", "content": "It costs (9 euros)."}
    assert write(from_anthropic([reply])) == [expected]


@pytest.mark.parametrize("write", [to_openai, to_responses])
def test_a_tools_search_results_are_text_for_other_providers(write):
    found = {"type": "search_result", "source": "wiki", "title": "Fares", "content": [text("9 €")]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [found]}
    thread = [
        assistant(ToolCallPart(id="a", name="look")),
        *from_anthropic([{"role": "user", "content": [result]}]),
    ]
    assert "[Search result: Fares, wiki]\n9 €" in write(thread)[-1].values()


@pytest.mark.parametrize(
    ("arguments", "args"),
    [('{"a": "b', {"input": '{"a": "b'}), ("", {}), ("null", {}), ("[1]", {"input": [1]})],
)
def test_arguments_that_are_no_object_are_stored_as_they_came_and_sent_as_one(arguments, args):
    thread = from_openai([{"role": "assistant", "tool_calls": [function("a", arguments)]}])
    assert thread[0].content[0].extra["arguments"] == arguments
    assert json.loads(to_openai(thread)[0]["tool_calls"][0]["function"]["arguments"]) == args
    assert json.loads(to_responses(thread)[0]["arguments"]) == args


@pytest.mark.parametrize(
    ("read", "reply"),
    [
        (from_openai, {"choices": [{"message": {"content": "Hi"}, "finish_reason": "cut"}]}),
        (from_anthropic, {"role": "assistant", "content": "Hi", "stop_reason": "cut"}),
        (
            from_responses,
            {
                "status": "incomplete",
                "incomplete_details": {"reason": "cut"},
                "output": [{"role": "assistant", "content": "Hi"}],
            },
        ),
    ],
)
def test_a_whole_replys_usage_model_and_stop_reason_are_kept_and_not_sent(read, reply):
    reply = reply | {"id": "r", "model": "m", "usage": USAGE}
    for given in (reply, [reply]):
        [message] = read(given)
        assert message.meta == {"model": "m", "usage": USAGE, "stop_reason": "cut"}
    for write in WRITERS:
        assert turns(write, [user("Hi"), message])[1] == {"role": "assistant", "content": "Hi"}


def calls(count):
    return [ToolCallPart(id=f"c{n}", name="look") for n in range(count)]


@pytest.mark.parametrize(
    ("convert", "make"),
    [
        (to_openai, lambda count: [assistant(*[ToolCallPart(id="a", name="look")] * count)]),
        (to_anthropic, lambda count: [assistant("One", *[" "] * count)]),
        *[
            (
                write,
                lambda count: [
                    *map(assistant, calls(count)),
                    *(ChatMessage.tool(call.id, 1) for call in calls(count)),
                ],
            )
            for write in WRITERS
        ],
        (from_responses, lambda count: [RESPONSES[4]] * count),
    ],
)
def test_work_grows_in_proportion(convert, make):
    def work(count):
        given = make(count)
        with cProfile.Profile() as profile:
            convert(given)
        return pstats.Stats(profile).total_calls

    assert work(800) < 4.5 * work(200)
