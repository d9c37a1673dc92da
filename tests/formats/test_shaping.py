import pytest

from memorylayer_client import ChatMessage, FeedbackPart, ToolCallPart, ToolResultPart
from memorylayer_client.formats import for_model

user, assistant, tool = ChatMessage.user, ChatMessage.assistant, ChatMessage.tool
OWN = {"own": True}


def call(call_id):
    return ToolCallPart(id=call_id, name="look")


def outline(messages):
    def word(part):
        if isinstance(part, ToolResultPart):
            return f"{part.call_id}={'!' if part.is_error else part.output}"
        return f"{part.id}()" if isinstance(part, ToolCallPart) else part.text

    return " | ".join(" ".join(map(word, message.content)) for message in messages)


@pytest.mark.parametrize(
    ("thread", "expected"),
    [
        (
            [assistant("Wait", call("a"), ToolResultPart(call_id="a", output=1), "One")],
            "Wait a() | a=1 | One",
        ),
        ([assistant(call("a")), user("News?"), tool("a", 1)], "a() | a=1 | News?"),
        ([assistant(call("a"), call("b")), tool("b", 2), user("Hi")], "a() b() | b=2 | a=! | Hi"),
        ([tool("a", 1), user(FeedbackPart(sentiment=1)), user("Hi")], "Hi"),
        ([assistant(call("a")), tool("a", 1), tool("a", 2)], "a() | a=1"),
        (
            [assistant(call("a")), assistant(call("b")), tool("a", 1), tool("b", 2)],
            "a() b() | a=1 | b=2",
        ),
        ([assistant(call("a")), assistant(call("b")), tool("b", 2)], "a() | a=! | b() | b=2"),
        (
            [assistant(call("a"), ToolResultPart(call_id="a", output=1), meta=OWN), user("Hi")],
            "a() a=1 | Hi",
        ),
        ([user("Hi", meta=OWN), assistant(call("a"), meta=OWN)], "Hi | a()"),
        ([assistant(call("a"), meta=OWN), user("Hi")], "a() | a=! | Hi"),
        ([assistant(call("a"), meta=OWN), tool("a", 1)], "a() | a=1"),
        ([assistant(call("a"), meta=OWN), user("Hi"), tool("a", 1, meta=OWN)], "a() | a=1 | Hi"),
    ],
)
def test_each_call_is_followed_by_one_result(thread, expected):
    assert outline(for_model(thread, keep=lambda message: "own" in message.meta)) == expected


def test_a_result_answers_the_latest_attempt_that_used_its_id():
    killed, closed, repeated, answer = for_model(
        [assistant(call("a")), assistant(call("a")), tool("a", 1)]
    )
    assert killed.content[0].id == closed.content[0].call_id == "a"
    assert "interrupted" in closed.content[0].output_text
    assert repeated.content[0].id == answer.content[0].call_id != "a"
    assert answer.content[0].output_text == "1"
