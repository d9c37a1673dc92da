"""What each provider refuses: the types of its SDK, and the rules of its documentation."""

import functools
import json
import re
from collections.abc import Iterator

from anthropic.types.beta import BetaMessageParam, BetaTextBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

adapter = functools.cache(TypeAdapter)


def validate(kind, value):
    """Pydantic checks the SDKs' `Iterable` fields only as they are read, so read them all."""

    def read(checked):
        if isinstance(checked, dict):
            checked = list(checked.values())
        for item in checked if isinstance(checked, list | Iterator) else ():
            read(item)

    read(adapter(kind).validate_python(json.loads(json.dumps(value))))


def check_openai(messages):
    waiting, seen = set(), []
    validate(list[ChatCompletionMessageParam], messages)
    for message in messages:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        calls = message.get("tool_calls", ())
        assert message["content"] or calls
        for function in filter(None, (call.get("function") for call in calls)):
            assert function["name"]
            assert isinstance(json.loads(function["arguments"]), dict)
        seen += [call["id"] for call in calls]
        waiting = {call["id"] for call in calls}
    assert not waiting
    assert len(seen) == len(set(seen))
    assert all(0 < len(call_id) <= 40 for call_id in seen)


def check_responses(items):
    waiting, seen = {}, []
    validate(list[ResponseInputItemParam], items)
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=False):
        kind = item.get("type", "message")
        if item.get("execution") == "server":
            continue
        if kind.endswith("_output"):
            assert kind.startswith(waiting.pop(item["call_id"]).removesuffix("_call"))
        elif "call_id" in item:
            waiting[item["call_id"]] = kind
            seen.append(item["call_id"])
            assert kind != "function_call" or isinstance(json.loads(item["arguments"]), dict)
        elif kind == "reasoning":
            assert following.get("role", "assistant") == "assistant"
            assert "id" in following or item.get("content")
        elif item.get("role", "assistant") != "assistant":
            assert not waiting
    assert not waiting
    assert len(seen) == len(set(seen))
    assert all(0 < len(call_id) <= 64 for call_id in seen)
    ids = [item["id"] for item in items if "id" in item]
    assert len(ids) == len(set(ids))


def check_anthropic(request):
    waiting, seen, server_calls = [], [], set()
    validate(list[BetaMessageParam], request["messages"])
    validate(str | list[BetaTextBlockParam], request["system"])
    messages = [message for message in request["messages"] if "content" in message]
    roles = "".join(message["role"][0] for message in messages)
    # A system message that only sets options may stand anywhere, also within a turn.
    is_split = len(messages) < len(request["messages"])
    assert re.fullmatch(r"(u+s*a+)*(u+s*)?" if is_split else r"(us*a)*(us*)?", roles)
    for message in messages:
        blocks = message["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        assert blocks[-1]["type"] not in ("thinking", "redacted_thinking")
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        results = [block for block in blocks if block["type"] == "tool_result"]
        assert results == blocks[: len(results)]
        assert sorted(result["tool_use_id"] for result in results) == sorted(waiting)
        assert all(result["content"] for result in results if result.get("is_error"))
        server_calls |= {block["id"] for block in blocks if block["type"].endswith("_tool_use")}
        assert {b["tool_use_id"] for b in blocks if "_tool_result" in b["type"]} <= server_calls
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        seen += waiting
    assert not waiting
    assert len(seen) == len(set(seen))
    assert all(re.fullmatch(r"[\w-]+", call_id) for call_id in seen)
