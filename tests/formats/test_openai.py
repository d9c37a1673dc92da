"""Chat Completions as the hosts that copy it really speak it."""

import attrs
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from memorylayer_client import ChatMessage, ImagePart, ReasoningPart, TextPart
from memorylayer_client.formats import from_openai, to_anthropic, to_openai
from tests.formats.rules import check_openai
from tests.formats.threads import PDF, PDF_URL, PNG_URL, function

LINK = "https://example.com/a.pdf"


def streamed(*deltas):
    state = ChatCompletionStreamState()
    for delta in deltas:
        choices = [{"index": 0, "delta": delta}]
        state.handle_chunk(ChatCompletionChunk.construct(model="m", choices=choices))
    return state.get_final_completion()


@pytest.mark.parametrize("role", [{}, {"role": "assistant"}])
def test_a_stream_may_name_its_role_never_or_in_every_chunk(role):
    reply = streamed(*({"content": word, "channel": "final"} | role for word in ("One", " two")))
    for given in (reply, [reply.choices[0].message]):
        assert to_openai(from_openai(given)) == [{"role": "assistant", "content": "One two"}]


def test_labels_that_a_stream_repeats_are_stored_once():
    def delta(piece):
        detail = {"index": 0, "type": "reasoning.text", "format": "v1", "id": "r", "text": "ha"}
        return {"reasoning_details": [detail], "tool_calls": [function("c1", piece, index=0)]}

    message, _ = to_openai(from_openai(streamed(delta('{"q":'), delta("1}"))))
    assert message["tool_calls"] == [function("c1", '{"q":1}')]
    [detail] = message["reasoning_details"]
    assert (detail["format"], detail["id"], detail["text"]) == ("v1", "r", "haha")


@pytest.mark.parametrize(("call_id", "name"), [("c1", "yoyo"), ("11", "look"), ("", "yoyo")])
def test_a_label_that_only_looks_repeated_is_left(call_id, name):
    [message] = from_openai([{"tool_calls": [{"id": call_id, "function": {"name": name}}]}])
    assert (message.content[0].id, message.content[0].name) == (call_id, name)


@pytest.mark.parametrize(
    ("given", "sent"),
    [({}, "{}"), ({"arguments": None}, "{}"), ({"arguments": {"q": 1}}, '{"q":1}')],
)
def test_a_host_may_leave_fields_out_or_fill_them_with_nothing(given, sent):
    call = {"id": "a", "function": {"name": "look"} | given, "custom": {"name": "", "input": ""}}
    reply = {
        "role": "assistant",
        "refusal": "",
        "audio": {"id": "", "transcript": ""},
        "function_call": {"name": "", "arguments": ""},
        "tool_calls": [call],
    }
    expected = {"role": "assistant", "content": None, "tool_calls": [function("a", sent)]}
    assert to_openai(from_openai([reply]))[0] == expected


def test_thinking_chunks_are_reasoning_and_go_back_as_they_came_or_were_edited():
    chunks = [{"type": "text", "text": text} for text in ("Hm", "So", "Four")]
    reply = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": chunks[:2]}, chunks[2]],
    }
    [message] = from_openai([reply])
    assert [type(part) for part in message.content] == [ReasoningPart, TextPart]
    assert to_openai([message]) == [reply]
    edited = ChatMessage.assistant(attrs.evolve(message.content[0], text="[Removed]"), "Four")
    assert to_openai([edited])[0]["content"][0]["thinking"] == [
        {"type": "text", "text": "[Removed]"}
    ]


@pytest.mark.parametrize(
    ("block", "url"),
    [
        ({"type": "file", "file": {"file_data": LINK, "filename": "a.pdf"}}, LINK),
        ({"type": "document_url", "document_url": PDF_URL}, PDF_URL),
        ({"type": "video_url", "video_url": {"url": "https://a.test/v"}}, "https://a.test/v"),
    ],
)
def test_a_hosts_own_kind_of_attachment_is_a_file_and_goes_back_unchanged(block, url):
    given = [{"role": "user", "content": [block]}]
    [message] = from_openai(given)
    assert message.content[0].uri == url
    assert to_openai([message]) == given
    assert (PDF if url == PDF_URL else url) in str(to_anthropic([message]))


def test_a_generated_image_and_a_parsed_file_go_back_to_their_host():
    reply = {
        "role": "assistant",
        "content": "Here",
        "images": [{"type": "image_url", "image_url": {"url": PNG_URL}}],
        "annotations": [{"type": "file", "file": {"hash": "h"}}],
    }
    [message] = from_openai([reply])
    assert isinstance(message.content[1], ImagePart)
    assert to_openai([message]) == [reply]


def test_a_hosts_additions_go_back_only_to_its_own_family_of_models():
    thinking = {"type": "thinking", "thinking": "Hm"}
    reply = {
        "role": "assistant",
        "content": [thinking, {"type": "text", "text": "Looking"}],
        "reasoning_content": "Hm",
        "reasoning_details": [{"text": "Hm"}],
        "tool_calls": [function("c" * 50, "{}", extra_content={"signature": "s"})],
    }
    thread = from_openai({"model": "mistral-large-2411", "choices": [{"message": reply}]})
    thread.append(ChatMessage.tool("c" * 50, "Seen"))
    assert to_openai(thread, model="mistral-large-latest")[0] == reply
    said, result = to_openai(thread, model="gpt-4o")
    call = function(result["tool_call_id"], "{}")
    assert said == {"role": "assistant", "content": "Looking", "tool_calls": [call]}
    check_openai([said, result])


def test_a_refusal_beside_text_is_text():
    reply = {"role": "assistant", "content": "Well", "refusal": "No."}
    assert to_openai(from_openai([reply])) == [{"role": "assistant", "content": "Well\nNo."}]


def test_a_completion_with_several_choices_is_refused():
    with pytest.raises(ValueError, match="2 choices"):
        from_openai({"choices": [{"message": {"content": text}} for text in "ab"]})
