"""The rules of the Messages API about the order of turns, and about blocks that need others.

A turn here has a `role` and a list of blocks as its `content`. The functions may change them.
"""

from collections.abc import Iterable, Iterator

from .._parts import others
from .._reading import Json, blocks_of
from . import THINKING

_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_MAX_CACHE_MARKS = 4
_OPENING = "(The conversation so far follows.)"
GO_ON = "(Go on.)"


def valid_turns(turns: list[Json]) -> list[Json]:
    """Return turns that alternate, with each system message where the API takes one."""
    turns = _since_compaction(turns)
    _drop_unpaired_server_blocks(turns)
    _mend_citations(turns)
    for turn in turns:
        # The API refuses a message that ends in thinking, as one that was cut short does.
        while turn["content"] and turn["content"][-1]["type"] in THINKING:
            turn["content"].pop()
    turns = _arranged(turn for turn in turns if turn["content"] or "output_config" in turn)
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    first = next((turn for turn in turns if turn["content"]), None)
    if first and first["role"] == "assistant" and not _is_compaction(first["content"][0]):
        turns.insert(0, {"role": "user", "content": blocks_of(_OPENING)})
    if turns and turns[-1]["role"] == "assistant" and "text" in (last := turns[-1]["content"][-1]):
        last["text"] = last["text"].rstrip()  # The model goes on from it, but not from a space.
    return turns


def _arranged(turns: Iterable[Json]) -> list[Json]:
    """A system message with content must follow a user's turn, and only a reply may follow it."""
    arranged: list[Json] = []
    held: list[Json] = []

    def place_held() -> None:
        if held and (not arranged or arranged[-1]["role"] != "user"):
            arranged.append({"role": "user", "content": blocks_of(GO_ON)})
        arranged.extend(held)
        held.clear()

    for turn in turns:
        role = turn["role"]
        if role == "system":
            (held if held or turn["content"] else arranged).append(turn)
            continue
        if role == "assistant":
            place_held()
        if arranged and arranged[-1]["role"] == role:
            arranged[-1]["content"] += turn["content"]
        else:
            arranged.append(turn)
    place_held()
    return arranged


def _is_compaction(block: Json) -> bool:
    """Whether it is a summary that was asked for, which must be first in a request."""
    return block["type"] == "compaction" and bool(block.get("signature"))


def _since_compaction(turns: list[Json]) -> list[Json]:
    starts = [at for at, turn in enumerate(turns) if any(map(_is_compaction, turn["content"][:1]))]
    return turns[max(starts, default=0) :]


def _drop_unpaired_server_blocks(turns: list[Json]) -> None:
    """The API goes on with an open call of one of its own tools, unless something came between."""
    waiting, answered, abandoned = set[str](), set[str](), set[str]()
    for turn in turns:
        for block in turn["content"]:
            kind, call_id = block["type"], block.get("tool_use_id")
            if kind in _SERVER_CALLS:
                waiting.add(block["id"])
            elif call_id in waiting or call_id in abandoned:
                answered.add(call_id)
            elif kind == "fallback" or (turn["role"] != "assistant" and kind != "tool_result"):
                abandoned |= waiting
                waiting.clear()
    sound = waiting | answered
    for turn in turns:
        turn["content"] = [
            block if _caller_id(block) in sound else _without_server_caller(block)
            for block in turn["content"]
            if (call_id := _server_call_id(block)) is None or call_id in sound
        ]


def _server_call_id(block: Json) -> str | None:
    if block["type"] in _SERVER_CALLS:
        return str(block["id"])
    return None if block["type"] == "tool_result" else block.get("tool_use_id")


def _caller_id(block: Json) -> str | None:
    """Return the id of the code execution that made this call, if the model did not itself."""
    caller: Json = block.get("caller") or {}
    return caller.get("tool_id")


def _without_server_caller(block: Json) -> Json:
    return others(block, "caller") if _caller_id(block) else block


def _mend_citations(turns: list[Json]) -> None:
    """A citation may not count past the request's documents, nor have a reply's `file_id`."""
    counts = {"document": 0, "search_result": 0}
    for block in _nested(turn["content"] for turn in turns):
        if block["type"] in counts:
            counts[block["type"]] += 1
        elif block["type"] == "text" and (citations := block.pop("citations", None)):
            sound = [
                {key: value for key, value in citation.items() if key != "file_id"}
                for citation in citations
                if all(citation.get(f"{kind}_index", -1) < count for kind, count in counts.items())
            ]
            block.update({"citations": sound} if sound else {})


def _nested(contents: Iterable[object]) -> Iterator[Json]:
    """Yield every block, each after those in its own `content`."""
    for content in contents:
        if isinstance(content, list):
            yield from _nested(content)
        elif isinstance(content, dict) and "type" in content:
            yield from _nested([content.get("content")])
            yield content


def limit_cache_marks(system: list[Json], turns: list[Json]) -> None:
    """Leave as many as a request may have: those of `system`, and then the newest.

    A mark for an hour is refused after one for five minutes, so it becomes one of those.
    """
    blocks = list(_nested(turn["content"] for turn in turns))
    for block in [one for one in blocks + system if one.get("cache_control")][:-_MAX_CACHE_MARKS]:
        del block["cache_control"]
    is_brief = False
    for mark in filter(None, (block.get("cache_control") for block in system + blocks)):
        if is_brief and mark.get("ttl") == "1h":
            del mark["ttl"]
        is_brief = mark.get("ttl") != "1h"
