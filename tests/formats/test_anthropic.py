import pytest

from memorylayer_client import ChatMessage
from memorylayer_client.formats import from_anthropic, to_anthropic, to_openai
from tests.formats.rules import check_anthropic

THINKING = {"type": "thinking", "thinking": "Hm", "signature": "sig"}
CALL = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words, **rest):
    return {"type": "text", "text": words, **rest}


def result(content, **rest):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **rest}


def sent(*messages):
    return to_anthropic(from_anthropic(messages))["messages"]


@pytest.mark.parametrize(
    "later",
    [
        [
            QUESTION,
            {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"},
            ANSWER,
        ],
        [{"role": "system", "output_config": {"effort": "low"}}, QUESTION],
    ],
)
def test_a_later_system_message_keeps_its_place_and_its_options(later):
    request = {"system": "Be brief.", "messages": [QUESTION, ANSWER, *later]}
    assert to_anthropic(from_anthropic(request)) == request


@pytest.mark.parametrize(
    ("stored", "expected"),
    [("uasu", "uaus"), ("uas", "uaus"), ("uasa", "uausa"), ("usu", "us"), ("ussa", "ussa")],
)
def test_a_later_system_message_stands_between_a_users_turn_and_the_reply(stored, expected):
    make = {"u": ChatMessage.user, "a": ChatMessage.assistant, "s": ChatMessage.system}
    request = to_anthropic([make[letter](letter) for letter in stored], system_in_place=True)
    check_anthropic(request)
    assert "".join(message["role"][0] for message in request["messages"]) == expected


def test_by_default_every_system_message_goes_into_system_as_older_models_need():
    later = {"role": "system", "content": "Hurry."}
    request = {"system": "Be brief.", "messages": [QUESTION, ANSWER, later, QUESTION]}
    assert to_anthropic(from_anthropic(request)) == {
        "system": [text("Be brief."), text("Hurry.")],
        "messages": [QUESTION, ANSWER, QUESTION],
    }


def test_a_user_asks_for_the_rest_of_a_reply_that_was_cut_short_as_newer_models_need():
    stopped = ChatMessage.assistant("A", meta={"reply_status": "stopped"})
    request = to_anthropic([ChatMessage.user("Q"), stopped])
    assert request["messages"] == [QUESTION, ANSWER, {"role": "user", "content": "(Go on.)"}]


def test_of_a_model_that_declined_only_the_text_and_finished_searches_go_back():
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    kept = [text("One"), SEARCH, FOUND]
    reply = assistant(THINKING, *kept, SEARCH | {"id": "t"}, CALL, fallback, THINKING, text("Two"))
    assert sent(QUESTION, reply) == [QUESTION, assistant(*kept, fallback, THINKING, text("Two"))]


@pytest.mark.parametrize("signed", [{}, {"signature": "sig"}])
def test_a_signed_compaction_stands_first_in_place_of_what_it_covers(signed):
    since = [assistant({"type": "compaction", "content": "So far"} | signed), QUESTION]
    assert sent(QUESTION, *since) == (since if signed else [QUESTION, *since])


def test_nothing_points_to_a_server_call_that_is_not_sent():
    assert sent(QUESTION, assistant(FOUND, text("A"))) == [QUESTION, ANSWER]
    call = CALL | {"caller": {"type": "code_execution_20250825", "tool_id": "s"}}
    running = [QUESTION, assistant(SEARCH, call), user(result("Seen"))]
    assert sent(*running) == running
    assert sent(*running, QUESTION)[1] == assistant(CALL)


def test_a_citation_goes_back_only_with_its_document():
    citation = {"type": "char_location", "document_index": 0, "cited_text": "A"}
    document = user({"type": "document", "source": {"type": "file", "file_id": "f"}})
    reply = assistant(text("A", citations=[citation | {"file_id": "f"}]))
    assert sent(document, reply)[1] == assistant(text("A", citations=[citation]))
    assert sent(QUESTION, reply)[1] == ANSWER


def test_a_mark_for_an_hour_never_follows_a_briefer_one():
    brief, long = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
    [turn] = sent(user(*(text("Q", cache_control=mark) for mark in (long, brief, long))))
    assert [block["cache_control"] for block in turn["content"]] == [long, brief, brief]


def test_a_running_calls_last_result_reaches_every_provider():
    started, failed = result("Started", status="running"), result("Broke", status="failed")
    messages = [QUESTION, assistant(CALL), user(started), ANSWER, user(failed, text("Well?"))]
    assert sent(*messages) == messages
    contents = [message["content"] for message in to_openai(from_anthropic(messages))]
    assert contents == ["Q", None, "Broke", "A", "Well?"]
