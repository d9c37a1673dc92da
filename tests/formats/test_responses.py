import pytest

from memorylayer_client import ChatMessage, ImagePart, ToolCallPart, UnknownPart
from memorylayer_client.formats import from_responses, to_openai, to_responses
from tests.formats.rules import check_responses
from tests.formats.threads import LOCAL_SHELL, PNG, PNG_URL, TOOL_SEARCH

user, assistant = ChatMessage.user, ChatMessage.assistant
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": []}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "b", "name": "look", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "b", "output": "Seen"}
BUILT_IN = {"id": "x_1", "call_id": "a", "status": "completed"}
SHELL = BUILT_IN | {"type": "shell_call", "action": {"commands": ["ls"]}}
PATCH = BUILT_IN | {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}}
APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_1", "name": "look", "arguments": "{}"}


def said(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return item | {"content": content} | fields


def bare(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([assistant("Sorry")], [bare("Sorry")]),
        (
            from_responses([THOUGHT | {"id": "rs_2"}, said("Hi")]),
            [THOUGHT | {"id": "rs_2"}, said("Hi")],
        ),
        (from_responses([said("Hi")]), [THOUGHT, said("Hi")]),
    ],
)
def test_reasoning_is_sent_only_with_the_item_that_it_led_to(later, expected):
    assert to_responses([*from_responses([THOUGHT]), *later]) == expected


def test_a_response_that_ended_in_reasoning_led_to_no_later_one():
    first, second = ({"status": "incomplete", "output": [item]} for item in (THOUGHT, said("Hi")))
    assert to_responses(from_responses([first, second])) == [said("Hi")]


def test_a_response_with_no_output_still_has_its_usage():
    [message] = from_responses({"status": "failed", "output": [], "usage": {"input_tokens": 3}})
    assert message.meta == {"usage": {"input_tokens": 3}, "stop_reason": "failed"}


@pytest.mark.parametrize(
    "items",
    [
        [THOUGHT | {"content": [{"type": "reasoning_text", "text": "Hm"}]}, bare("Hi")],
        [THOUGHT, said(""), CALL, OUTPUT],
        [bare("One "), bare("Two")],
        [TOOL_SEARCH | {"execution": "server"}, CALL, OUTPUT],
        [TOOL_SEARCH, {"type": "tool_search_output", "call_id": "a", "tools": []}],
        [LOCAL_SHELL, {"type": "local_shell_call_output", "call_id": "a", "output": "a.txt"}],
        [APPROVAL, {"type": "mcp_approval_response", "approval_request_id": "mcpr_1"}],
        [{"type": "program", "call_id": "p"}, CALL | {"caller": {"caller_id": "p"}}, OUTPUT],
        [CALL | {"async": True}, {"role": "user", "content": "Meanwhile"}],
        [CALL | {"async": True}, {"role": "user", "content": "Meanwhile"}, OUTPUT],
        [
            {
                "role": "user",
                "content": [{"type": "input_audio", "audio_url": "data:audio/wav;base64,AA"}],
            }
        ],
    ],
)
def test_what_the_api_accepts_goes_back_as_it_came(items):
    assert to_responses(from_responses(items)) == items


@pytest.mark.parametrize("call", [LOCAL_SHELL, TOOL_SEARCH, SHELL, PATCH])
def test_an_unanswered_built_in_call_is_closed_in_its_own_shape(call):
    items = to_responses([*from_responses([THOUGHT, call]), user("Well?")])
    check_responses(items)
    assert items[:2] == [THOUGHT, call]
    assert to_openai(from_responses([call]))[0]["tool_calls"][0]["id"] == "a"


@pytest.mark.parametrize(
    "refused",
    [
        APPROVAL,
        LOCAL_SHELL,
        {"type": "program", "id": "p_1", "call_id": "p"},
        {"type": "clock_call_output", "id": "c_1", "call_id": "c"},
        {"type": "web_search_call", "id": "ws_1", "status": "searching"},
        {"type": "compaction_trigger"},
    ],
)
def test_an_item_that_would_be_refused_goes_with_its_reasoning_and_the_ids_tied_to_that(refused):
    [reply] = from_responses([THOUGHT, said("Hi")])
    opaque = UnknownPart("responses", extra={"responses": refused})
    assert to_responses([assistant(reply.content[0], opaque, reply.content[1])]) == [bare("Hi")]


def test_an_id_that_repeats_or_was_never_finished_is_not_sent():
    thread = [*from_responses([said("One")]), *from_responses([THOUGHT, said("Two")])]
    assert to_responses(thread) == [said("One"), bare("Two")]
    assert to_responses(from_responses([THOUGHT, said("Ha", status="in_progress")])) == [bare("Ha")]


def test_no_text_of_your_own_stands_between_a_call_and_its_output():
    reply = assistant(ToolCallPart(id="a", name="look"), "And", ToolCallPart(id="b", name="look"))
    kinds = [item.get("type") for item in to_responses([reply])]
    assert kinds == [None, *["function_call"] * 2, *["function_call_output"] * 2]


def test_a_generated_image_is_an_image_and_is_stored_once():
    item = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": PNG}
    item |= {"output_format": "png", "revised_prompt": "A cat"}
    [message] = from_responses([THOUGHT, item | {"action": "generate"}])
    image = message.content[1]
    assert (type(image), image.data_uri, image.alt_text) == (ImagePart, PNG_URL, "A cat")
    assert str(message.to_dict()).count(PNG) == 1
    assert to_responses([message]) == [THOUGHT, item]
    attached = {"type": "input_image", "image_url": PNG_URL, "detail": "auto"}
    assert to_responses([user(image)])[0]["content"] == [attached]


def test_a_file_whose_data_is_a_link_is_sent_as_one():
    block = {"type": "input_file", "file_data": "https://example.com/a.pdf"}
    [item] = to_responses(from_responses([{"role": "user", "content": [block]}]))
    assert item["content"] == [{"type": "input_file", "file_url": block["file_data"]}]
