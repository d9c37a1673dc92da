"""Whatever a thread holds, each format gives a history that its provider accepts."""

import copy
import functools
import json
import re
from collections.abc import Iterator

from anthropic.types import MessageParam, TextBlockParam
from hypothesis import given, settings
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from memorylayer_client import TextPart
from memorylayer_client.formats import for_model, to_anthropic, to_openai, to_responses
from tests.formats.threads import threads

many = settings(max_examples=150)
adapter = functools.cache(TypeAdapter)


def validate(kind, value):
    """Pydantic checks the SDKs' `Iterable` fields only as they are read, so read them all."""

    def read(checked):
        if isinstance(checked, dict):
            checked = list(checked.values())
        for item in checked if isinstance(checked, list | Iterator) else ():
            read(item)

    read(adapter(kind).validate_python(json.loads(json.dumps(value))))


@many
@given(threads)
def test_chat_completions_accepts_any_thread(thread):
    messages, waiting, seen = to_openai(thread), set(), []
    validate(list[ChatCompletionMessageParam], messages)
    for message in messages:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        assert message["content"] or message["tool_calls"]
        seen += [call["id"] for call in message.get("tool_calls", ())]
        waiting = {call["id"] for call in message.get("tool_calls", ())}
    assert not waiting
    assert len(seen) == len(set(seen))
    assert all(0 < len(call_id) <= 40 for call_id in seen)


@many
@given(threads)
def test_responses_accepts_any_thread(thread):
    items, waiting, seen = to_responses(thread), {}, []
    validate(list[ResponseInputItemParam], items)
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=False):
        kind = item.get("type", "message")
        if kind.endswith("_output"):
            assert f"{waiting.pop(item['call_id'])}_output" == kind
        elif "call_id" in item:
            waiting[item["call_id"]] = kind
            seen.append(item["call_id"])
        elif kind == "reasoning":
            assert following.get("role", "assistant") == "assistant"
        elif item.get("role", "assistant") != "assistant":
            assert not waiting
    assert not waiting
    assert len(seen) == len(set(seen))
    assert all(0 < len(call_id) <= 64 for call_id in seen)


@many
@given(threads)
def test_anthropic_accepts_any_thread(thread):
    request, waiting, seen = to_anthropic(thread), [], []
    validate(list[MessageParam], request["messages"])
    validate(str | list[TextBlockParam], request["system"])
    for number, message in enumerate(request["messages"]):
        assert message["role"] == ("assistant" if number % 2 else "user")
        blocks = message["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        assert blocks[-1]["type"] not in ("thinking", "redacted_thinking")
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        results = [block for block in blocks if block["type"] == "tool_result"]
        assert results == blocks[: len(results)]
        assert sorted(result["tool_use_id"] for result in results) == sorted(waiting)
        assert all(result["content"] for result in results if result.get("is_error"))
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        seen += waiting
    assert not waiting
    assert len(seen) == len(set(seen))
    assert all(re.fullmatch(r"[\w-]+", call_id) for call_id in seen)


@given(threads)
def test_shaping_keeps_what_was_said_in_order_and_changes_nothing_twice(thread):
    def said(messages):
        parts = [part for m in messages if m.role != "tool" for part in m.content]
        return [part.text for part in parts if isinstance(part, TextPart) and part.text.strip()]

    before, shaped = copy.deepcopy(thread), for_model(thread)
    assert said(shaped) == said(thread)
    assert for_model(shaped) == shaped
    assert len({message.id for message in shaped}) == len(shaped)
    assert thread == before


@given(threads)
def test_a_thread_of_only_kept_messages_is_left_as_it_is(thread):
    assert for_model(thread, keep=lambda message: True) == thread
