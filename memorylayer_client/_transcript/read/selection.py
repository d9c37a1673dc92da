"""Which messages a model should see: the opening, the latest summary and what fits after that."""

import json
from collections.abc import Callable, Mapping
from itertools import pairwise

import attrs

from ..._messages.message import ChatMessage
from ..._messages.parts import FilePart, ImagePart, TextPart, ToolCallPart, ToolResultPart
from ..._messages.unfinished import is_draft
from ..rows.roles import SUMMARY_KEY, edited_id, is_summary

CountTokens = Callable[[ChatMessage], int]

_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_ATTACHMENT = 1500
# A context that has to be trimmed fills this share of its room, unless that leaves too few starts
# to choose from. It fills more than half in any case.
_USUAL_FILL = 0.75
_LEAST_STARTS = 4


def estimate_tokens(message: ChatMessage) -> int:
    size, attachments, data = 0, 0, None
    for number, part in enumerate(message.content):
        if isinstance(part, ImagePart | FilePart):
            attachments += 1
        elif isinstance(part, TextPart):
            size += len(part.text.encode(errors="replace"))
        else:
            data = data or message.to_dict()["content"]
            size += len(json.dumps(data[number], ensure_ascii=False).encode(errors="replace"))
    return _TOKENS_PER_MESSAGE - (-size // _BYTES_PER_TOKEN) + attachments * _TOKENS_PER_ATTACHMENT


@attrs.frozen
class Selection:
    """`is_complete` says that older messages would not change it, unless they hold a summary.

    `follows` is the id of the last message that the summary covers or that did not fit.
    """

    messages: list[ChatMessage]
    is_complete: bool
    has_summary: bool
    follows: str | None


def select(
    opening: list[ChatMessage],
    rest: list[ChatMessage],
    positions: Mapping[str, int],
    budget: int | None,
    count_tokens: CountTokens,
    *,
    whole: bool,
) -> Selection:
    """Choose from the opening system messages and a thread's end. `whole` says that they meet."""
    messages = opening + rest
    numbers = {message.id: n for n, message in enumerate(messages)}
    summaries = [message for message in rest if is_summary(message)]
    # A summary of a message that has left the thread would bring its text back.
    summary = [s for s in summaries if s.meta[SUMMARY_KEY] in numbers][-1:]
    through = numbers[summary[0].meta[SUMMARY_KEY]] if summary else -1
    shown, has_every_target = _with_edits(messages)
    fixed = [message for n, message in shown if n < len(opening)] + summary
    ordinary = [
        (n, m) for n, m in shown if n >= len(opening) and not (is_summary(m) or is_draft(m))
    ]
    blocks = _exchanges(ordinary)
    covered = sum(block[-1][0] <= through for block in blocks)
    turns = [n for n, block in enumerate(blocks) if _is_users_turn(block[0][1])]
    spoken = [n for n, block in enumerate(blocks) if any(_is_users_turn(m) for _, m in block)]
    asked = [n for n in spoken[-1:] if n >= covered]
    # The user may have spoken in the middle of an exchange, which then needs the turn before it.
    opener = [] if summary else [n for n in turns if asked and n <= asked[0]][-1:]
    required = {*asked, *opener, *range(covered, len(blocks))[-1:]}

    def cost(number: int) -> int:
        return 0 if budget is None else sum(count_tokens(message) for _, message in blocks[number])

    room = 0 if budget is None else budget - sum(map(count_tokens, fixed))
    used = sum(map(cost, required))
    is_certain = has_every_target and summary == summaries[-1:]
    if used > room and summary:
        plain = [message for message in rest if not is_summary(message)]
        without = select(opening, plain, positions, budget, count_tokens, whole=whole)
        is_certain &= without.is_complete
        if sum(map(count_tokens, without.messages)) <= (budget or 0):
            return attrs.evolve(without, is_complete=whole or is_certain, has_summary=True)
    used_from: dict[int, int] = {}  # By the first block of each run that fits.
    for number in reversed(range(covered, len(blocks))):
        used += 0 if number in required else cost(number)
        if used > room and number not in required:
            break
        used_from[number] = used
    first = min(used_from, default=covered)
    is_full = first > covered
    follows = (
        messages[blocks[first - 1][-1][0] if is_full else through].id
        if is_full or summary
        else None
    )
    if is_full:
        starts = [n for n in turns if n >= first and not summary] or sorted(used_from)
        first = _steady_start(
            {n: positions[messages[blocks[n][0][0]].id] for n in starts}, used_from, room
        )
    kept = sorted({*required, *range(first, len(blocks))})
    start = min(set(turns).intersection(kept), default=0) if is_full and not summary else 0
    body = [message for n in kept if n >= start for _, message in blocks[n]]
    has_start = through >= len(opening) or (is_full and bool(asked and (summary or opener)))
    fitting = [message for block in blocks[min(used_from, default=0) :] for _, message in block]
    is_complete = whole or (
        is_certain and has_start and _has_its_calls(body) and _has_its_calls(fitting)
    )
    return Selection(fixed + body, is_complete, bool(summary), follows)


def _steady_start(positions: dict[int, int], used_from: dict[int, int], room: int) -> int:
    """Choose where a trimmed context begins, so that later turns and other processes agree.

    A provider's prompt cache holds only while the start stays the same. The choice is the start
    that is followed by the roundest position in binary, which wins until it no longer fits.
    """
    roundness = {a: (positions[a] ^ positions[b]).bit_length() for a, b in pairwise(positions)}
    starts = [n for n in positions if used_from[n] > room / 2]
    full_enough = sum(used_from[n] >= room * _USUAL_FILL for n in starts)
    starts = starts[: max(full_enough, _LEAST_STARTS)]
    return max(starts, key=lambda n: roundness.get(n, 0), default=min(positions))


def _with_edits(messages: list[ChatMessage]) -> tuple[list[tuple[int, ChatMessage]], bool]:
    """Return each message with its number, and the latest edit in the place of what it edits.

    An edit of a message that is not there keeps its own place, and makes the second result False.
    """
    places: dict[str, int] = {}
    shown: dict[int, ChatMessage] = {}
    has_every_target = True
    for number, message in enumerate(messages):
        target = edited_id(message)
        has_every_target &= target is None or target in places
        places[message.id] = places.get(target or "", number)
        shown[places[message.id]] = message
    return list(shown.items()), has_every_target


def _exchanges(messages: list[tuple[int, ChatMessage]]) -> list[list[tuple[int, ChatMessage]]]:
    """Split the messages wherever that parts no call from its result."""
    starts: list[int] = []
    called_at: dict[str, int] = {}
    for position, (_, message) in enumerate(messages):
        starts.append(position)
        for part in message.content:
            if isinstance(part, ToolCallPart):
                called_at[part.id] = position
            elif isinstance(part, ToolResultPart):
                while starts[-1] > called_at.get(part.call_id, position):
                    starts.pop()
    return [messages[a:b] for a, b in zip(starts, [*starts[1:], len(messages)], strict=False)]


def _has_its_calls(messages: list[ChatMessage]) -> bool:
    parts = [part for message in messages for part in message.content]
    calls = {part.id for part in parts if isinstance(part, ToolCallPart)}
    return all(part.call_id in calls for part in parts if isinstance(part, ToolResultPart))


def _is_users_turn(message: ChatMessage) -> bool:
    kinds = {type(part) for part in message.content}
    has_content = not kinds.isdisjoint((TextPart, ImagePart, FilePart))
    return message.role == "user" and has_content and ToolResultPart not in kinds
