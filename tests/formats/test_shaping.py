import re

import pytest

from memorylayer_client import (
    ApprovalRequestPart,
    ChatMessage,
    ControlPart,
    FeedbackPart,
    ToolCallPart,
    ToolFailure,
    ToolResultPart,
)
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


def asked(status, **fields):
    return ApprovalRequestPart(id="p", tool="look", status=status, **fields)


@pytest.mark.parametrize(
    ("later", "told"),
    [
        ([assistant(asked("denied", extra={"call_id": "b"}))], "denied"),
        ([assistant(asked("denied", args={"q": 2}, reason="Private"))], "denied.*Private"),
        ([assistant(asked("expired", args={"q": 2}))], "did not run"),
        (
            [
                assistant(asked("pending", args={"q": 2})),
                user(ControlPart(kind="deny", request_id="p")),
            ],
            "denied",
        ),
        (
            [
                assistant(
                    ToolResultPart(call_id="b", error=ToolFailure(type="denied", message="No"))
                )
            ],
            "denied.*No",
        ),
        (
            [
                assistant(asked("pending", args={"q": 2})),
                user(ControlPart(kind="deny", request_id="p", payload={"reason": "Too dear"})),
                user(ControlPart(kind="approve", request_id="p")),
            ],
            "denied.*Too dear",
        ),
        ([assistant(asked("approved", args={"q": 2}))], "may or may not"),
        ([assistant(asked("denied"))], "may or may not"),
        ([assistant(asked("denied", args={"q": 2})), tool("b", "Ran anyway")], "Ran anyway"),
    ],
)
def test_a_model_is_told_of_a_denial_only_for_the_call_that_was_denied(later, told):
    calls = [ToolCallPart(id=name, name="look", args={"q": n}) for n, name in enumerate("ab", 1)]
    _, *results = for_model([assistant(*calls), *later])
    texts = {message.content[0].call_id: message.content[0].output_text for message in results}
    assert re.search(told, texts["b"])
    assert "may or may not" in texts["a"]
