"""The rules of the Responses API about which items may stand together in a request."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from .._parts import others
from .._reading import Json
from . import BUILT_IN_CALLS, CALLS, TEXT_CALLS

# Items that are refused without each other, and that shaping does not see as calls and results.
# Release 0.2 stored the first two so even where the caller ran them.
_ANSWERS = {
    "local_shell_call": "local_shell_call_output",
    "tool_search_call": "tool_search_output",
    "mcp_approval_request": "mcp_approval_response",
    "program": "program_output",
    "clock_call": "clock_call_output",
    "video_metadata_call": "video_metadata_call_output",
    "video_read_call": "video_read_call_output",
}
_NEED_NO_ID = ("message", *TEXT_CALLS, *TEXT_CALLS.values())
_BUILT_IN_HALVES = (*BUILT_IN_CALLS, *BUILT_IN_CALLS.values())
_UNDER_WAY = ("in_progress", "searching", "interpreting", "calling")


def valid_items(items: list[Json]) -> list[Json]:
    """Return the items without those that would have the request refused.

    The API ties reasoning to the item that it led to by their ids, and takes neither alone. So
    where reasoning is left out, what the model said after it goes without its id.
    """
    refused = _unpaired(items) | _repeated_or_unfinished(items)
    valid: list[Json] = []
    thoughts: list[int] = []
    is_untied = False
    for at, item in enumerate(items):
        if item.get("type") == "reasoning":
            thoughts.append(at)
            continue
        if thoughts:
            is_untied = not refused.isdisjoint([*thoughts, at]) or not _led_to(items[at - 1], item)
            valid += [] if is_untied else [items[thought] for thought in thoughts]
            thoughts = []
        is_untied = is_untied and _is_models(item)
        if (is_untied or at in refused) and item.get("type") in _NEED_NO_ID:
            valid += _without_id(item)
        elif at not in refused:
            valid.append(item)
    return list(_with_calls_last(valid))


def _is_models(item: Json) -> bool:
    is_answer = item.get("type") in (*CALLS.values(), "mcp_approval_response")
    return item.get("role", "assistant") == "assistant" and not is_answer


def _led_to(reasoning: Json, item: Json) -> bool:
    # Hosts that show the reasoning's own text need it back, and check no ids.
    is_tied = "id" in reasoning and not reasoning.get("content")
    return _is_models(item) and ("id" in item or not is_tied)


def _without_id(item: Json) -> list[Json]:
    """Return the item as a caller could have written it, unless it says nothing."""
    if item["type"] != "message":
        return [others(item, "id", "status")]
    text = "".join(block.get("text") or block.get("refusal", "") for block in item["content"])
    bare = others({"role": "assistant", "content": text, "phase": item.get("phase")})
    return [bare] if text else []


def _repeated_or_unfinished(items: list[Json]) -> set[int]:
    """An id may occur once, and an item from a stream that broke off was never stored under its."""
    first: dict[str, int] = {}
    refused = set()
    for at, item in enumerate(items):
        kind = item.get("type")
        if kind in _BUILT_IN_HALVES and item.get("execution") != "server":
            continue  # Its other half has to stay.
        is_repeat = "id" in item and first.setdefault(item["id"], at) != at
        is_spent = kind == "compaction_trigger" and at < len(items) - 1
        if is_repeat or is_spent or item.get("status") in _UNDER_WAY:
            refused.add(at)
    return refused


def _unpaired(items: list[Json]) -> set[int]:
    waiting: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    unpaired = set()
    for at, item in enumerate(items):
        kind = item.get("type", "")
        if kind in _ANSWERS:
            waiting[_ANSWERS[kind], _pair_id(item)].append(at)
        elif kind in _ANSWERS.values():
            if calls := waiting[kind, _pair_id(item)]:
                calls.pop()
            else:
                unpaired.add(at)
    for item in items:
        # A program goes on once the calls that it made have their results.
        waiting.pop(("program_output", (item.get("caller") or {}).get("caller_id", "")), None)
    unanswered = (at for calls in waiting.values() for at in calls)
    return unpaired | {at for at in unanswered if items[at].get("execution") != "server"}


def _pair_id(item: Json) -> str | None:
    if item["type"].startswith("tool_search"):
        return item.get("call_id")  # The provider's own searches have none, and pair in order.
    return item.get("call_id") or item.get("approval_request_id") or item.get("id")


def _with_calls_last(items: list[Json]) -> Iterator[Json]:
    """Some hosts refuse text between a call and its output. Items with ids keep their order."""

    def is_movable(item: Json) -> bool:
        is_said = item.get("role") == "assistant" or item.get("type") in TEXT_CALLS
        return is_said and "id" not in item

    for are_movable, run in itertools.groupby(items, is_movable):
        yield from sorted(run, key=lambda item: are_movable and "call_id" in item)
