"""Divides a `UIMessage` into the stored messages that it stands for, as its layout says."""

import itertools
from typing import Any, NamedTuple

from ..._messages.message import ChatMessage
from .._reading import Json
from .layout import METADATA_KEY, Share
from .parts import STEP_START, is_tool, read_part, without
from .tools import ToolUse, answers, read_tool


class Piece(NamedTuple):
    """What a share holds, and apart from that the answers that a browser has given to its calls."""

    message: ChatMessage
    answers: list[ChatMessage]


def divide(role: str, parts: list[Json], metadata: Any, shares: list[Share]) -> list[Piece]:
    """Return a piece for each share. `metadata` is the browser's own."""
    items = [read_tool(part) if is_tool(part) else part for part in parts]
    uses = [item for item in items if isinstance(item, ToolUse)]
    results = [[_take_result(uses, number) for number in share.results] for share in shares]
    speakers = [share for share in shares if not share.results]
    if not speakers or speakers[0] is not shares[0]:
        raise ValueError("its metadata does not begin with the message itself; load it again")
    pieces, rest = [], iter(items)
    for share, content in zip(shares, results, strict=True):
        fields: Json = {"role": "tool", "content": content}
        found = [one for n, what in share.awaits.items() for one in _take(uses, n, what, share)]
        if not share.results:
            own = list(itertools.islice(rest, None if share is speakers[-1] else share.parts))
            fields = _said(role, own, metadata if share is shares[0] else None, share)
        fields |= {"id": share.id, "created_at": share.created_at}
        pieces.append(Piece(ChatMessage.from_dict(fields), found))
    return pieces


def _use(uses: list[ToolUse], number: int) -> ToolUse:
    if not 0 <= number < len(uses):
        raise ValueError("a tool's part that it was sent with is missing")
    return uses[number]


def _take_result(uses: list[ToolUse], number: int) -> Json:
    use = _use(uses, number)
    result, use.result = use.result, None
    if result is None:
        raise ValueError("a tool's result that it was sent with is missing")
    return result


def _take(uses: list[ToolUse], number: str, awaited: str, share: Share) -> list[ChatMessage]:
    """Return the answers to a call, and put the call back as it was sent."""
    use = _use(uses, int(number))
    found, use.result = answers(use, awaited, share.id), None
    if awaited == "approval" and use.approval:
        use.approval |= {"status": "pending", "reason": None}
    return found


def _said(role: str, items: list[Json | ToolUse], metadata: Any, share: Share) -> Json:
    # With a browser's metadata it will count as a UI's message, and so needs steps of its own.
    drops_steps = share.has_added_steps and metadata is None
    content: list[Json | None] = []
    results: list[Json | None] = []
    for item in items:
        if isinstance(item, ToolUse):
            content += [item.call, item.approval]
            results.append(item.result)
            continue
        content += results  # Calls in a row were made together, so their results follow the last.
        results = []
        if not drops_steps:
            content.append(read_part(item))
        elif item["type"] != STEP_START["type"]:
            content.append(read_part(without(item, "state")))
    begins_a_step = bool(items) and isinstance(items[0], dict) and without(items[0]) == STEP_START
    needs_a_mark = role == "assistant" and not (share.has_added_steps or begins_a_step)
    meta = {METADATA_KEY: metadata} if metadata is not None or needs_a_mark else {}
    return {"role": role, "content": list(filter(None, content + results)), "meta": meta}
