"""What of a thread a model should see: its opening, the latest summary and what fits after that."""

import json
from collections.abc import Callable

import attrs

from .._core.ids import digest
from .._core.retry import logger
from .._errors import StaleHistoryError
from .._messages.message import ChatMessage
from .._messages.parts import FilePart, ImagePart, TextPart, ToolCallPart, ToolResultPart
from .memory import ThreadMemory
from .reading import SPARE_ROWS, messages_of, read_back, shortfall
from .rows.ordering import Transcript, by_index, resolve
from .rows.row import Row
from .situation import SUMMARY_KEY, edited_id, is_summary
from .table import BATCH_ROWS, Listing, Table

Count = Callable[[ChatMessage], int]

# Once the budget is full, a summary is looked for no further back than this.
_ROWS_SEARCHED_FOR_A_SUMMARY = 3 * BATCH_ROWS
_OPENING_ROWS = 8
_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_ATTACHMENT = 1500


def estimate_tokens(message: ChatMessage) -> int:
    size, attachments = 0, 0
    for part, data in zip(message.content, message.to_dict()["content"], strict=True):
        if isinstance(part, ImagePart | FilePart):
            attachments += 1
        else:
            text = part.text if isinstance(part, TextPart) else json.dumps(data, ensure_ascii=False)
            size += len(text.encode(errors="replace"))
    return _TOKENS_PER_MESSAGE - (-size // _BYTES_PER_TOKEN) + attachments * _TOKENS_PER_ATTACHMENT


@attrs.frozen
class Selection:
    """`complete` says that older messages would not change it."""

    messages: list[ChatMessage]
    complete: bool
    has_summary: bool


def select(
    messages: list[ChatMessage], opening: int, budget: int | None, count: Count, *, whole: bool
) -> Selection:
    """Choose from a thread's end. The first `opening` messages are its opening system messages."""
    ids = {message.id: n for n, message in enumerate(messages)}
    summaries = [message for message in messages if is_summary(message)]
    # A summary of a message that has left the thread would bring its text back.
    summary = [s for s in summaries if s.meta[SUMMARY_KEY] in ids or not whole][-1:]
    through = ids.get(summary[0].meta[SUMMARY_KEY]) if summary else None
    shown = _with_edits(messages, whole=whole)
    fixed = [message for n, message in shown if n < opening] + summary
    blocks = _exchanges([(n, m) for n, m in shown if n >= opening and not is_summary(m)])
    covered = 0 if through is None else sum(block[-1][0] <= through for block in blocks)
    turns = [n for n, block in enumerate(blocks) if _is_users_turn(block[0][1])]
    spoken = [n for n, block in enumerate(blocks) if any(_is_users_turn(m) for _, m in block)]
    asked = [n for n in spoken[-1:] if n >= covered]
    # The user may have spoken in the middle of an exchange, which then needs the turn before it.
    opener = [] if summary else [n for n in turns if asked and n <= asked[0]][-1:]
    kept = {*asked, *opener, *range(covered, len(blocks))[-1:]}

    def cost(number: int) -> int:
        return 0 if budget is None else sum(count(message) for _, message in blocks[number])

    left = 0 if budget is None else budget - sum(map(count, fixed)) - sum(map(cost, kept))
    if left < 0 and summary:
        without = select(
            [m for m in messages if not is_summary(m)], opening, budget, count, whole=whole
        )
        if sum(map(count, without.messages)) <= (budget or 0):
            return attrs.evolve(without, has_summary=True)
    is_full = False
    for number in reversed(range(covered, len(blocks))):
        if number not in kept:
            left -= cost(number)
            if is_full := left < 0:
                break
            kept.add(number)
    start = 0 if summary else min((n for n in turns if n in kept), default=0)
    body = [message for n in sorted(kept) if n >= start for _, message in blocks[n]]
    has_start = through is not None or (is_full and bool(asked and (summary or opener)))
    complete = whole or (has_start and _has_its_calls(body))
    return Selection(fixed + body, complete, bool(summary))


def _with_edits(messages: list[ChatMessage], *, whole: bool) -> list[tuple[int, ChatMessage]]:
    """Return each message with its number, and the latest edit in the place of what it edits."""
    places: dict[str, int] = {}
    shown: dict[int, ChatMessage] = {}
    for number, message in enumerate(messages):
        target = edited_id(message)
        if target is None or target in places or whole:
            places[message.id] = places.get(target or "", number)
            shown[places[message.id]] = message
    return list(shown.items())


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
    said = not kinds.isdisjoint((TextPart, ImagePart, FilePart))
    return message.role == "user" and said and ToolResultPart not in kinds


def _opens(row: Row) -> bool:
    return bool(row.message and row.message.role == "system" and not is_summary(row.message))


async def read_context(
    table: Table, memory: ThreadMemory, budget: int | None, count: Count
) -> tuple[list[ChatMessage], Listing, Listing | None]:
    """Return the context, with the reads of the thread's end and of its start that gave it."""
    counts: dict[tuple[str, int], int] = {}

    def counted(message: ChatMessage) -> int:
        if (key := (message.id, id(message))) not in counts:
            counts[key] = count(message)
        return counts[key]

    head: Listing | None = None
    moved: list[Row] = []  # Updated opening messages that this Store has found before.
    searched = 0

    def choose(found: Listing, transcript: Transcript) -> tuple[Selection, list[Row], bool]:
        rows, sure = transcript.rows, True
        if found.floor:
            rows, sure = _opening_of([*(head.rows if head else ()), *moved], found)
            sure |= found.floor <= searched
            rows += [row for row in transcript.rows if row.place.position >= found.floor]
        opening = next((n for n, row in enumerate(rows) if not _opens(row)), len(rows))
        messages = [row.message for row in rows if row.message]
        selection = select(messages, opening, budget, counted, whole=not found.floor)
        chosen = {message.id for message in selection.messages}
        body = [row for row in rows[opening:] if row.message_id in chosen]
        return selection, rows[rows.index(body[0]) :] if body else rows[opening:], sure

    def need(found: Listing, transcript: Transcript) -> int:
        selection, rows, sure = choose(found, transcript)
        if not selection.complete or not sure:
            return max(len(found.rows) // 5, BATCH_ROWS)
        if selection.has_summary:
            return shortfall(found, rows)
        return max(_ROWS_SEARCHED_FOR_A_SUMMARY - len(found.rows), shortfall(found, rows[-1:]))

    found = await table.before(None, 0, BATCH_ROWS)
    if found.floor:
        head = await table.span(0, _OPENING_ROWS)
        while head.ceiling is not None and all(map(_opens, head.rows)):
            head = head.overlaid(await table.span(head.ceiling, 2 * len(head.rows)))
        if not _opening_of(head.rows, found)[1] and (earlier := memory.opening(len(head.rows) + 1)):
            indexes, searched = earlier
            for index in indexes:
                if head.ceiling is not None and head.ceiling <= index < found.floor:
                    moved += [row for row in (await table.span(index, 2)).rows if row.mark.place]
    found, transcript = await read_back(table, 0, need, found)
    selection, rows, _ = choose(found, transcript)
    await messages_of(table, rows, skip_unreadable=False)
    if budget is not None and (total := sum(map(counted, selection.messages))) > budget:
        text = "thread %r: the least context that is valid has %d tokens, and max_tokens is %d"
        logger.warning(text, table.thread_id, total, budget)
    return selection.messages, found, head if head and head.ceiling and found.floor else None


def _opening_of(first: list[Row], found: Listing) -> tuple[list[Row], bool]:
    """Return the opening system messages, and whether each hole among them is accounted for.

    An updated one has left a hole, and is further on in the thread.
    """
    rows = sorted((row for row in first if row.index < found.floor), key=by_index) + found.rows
    live = resolve(rows, found.count).rows
    opening = live[: next((n for n, row in enumerate(live) if not _opens(row)), len(live))]
    explained = {row.index for row in rows} | {row.place.position for row in rows}
    explained |= {position for row in rows for _, position in row.mark.retires.values()}
    end = live[len(opening)].place.position if len(opening) < len(live) else found.floor
    opening = [row for row in opening if row.place.position < found.floor]
    return opening, all(index in explained for index in range(min(end, found.floor)))


async def summary_for(table: Table, text: str, through: str) -> tuple[ChatMessage, bool]:
    """Return the message that stores a summary, and whether it is the latest one already."""

    def need(found: Listing, transcript: Transcript) -> int:
        row = next((row for row in transcript.rows if row.message_id == through), None)
        return 0 if row and row.place.position >= found.floor else max(len(found.rows), BATCH_ROWS)

    rows = (await read_back(table, 4 * SPARE_ROWS, need))[1].rows
    if all(row.message_id != through for row in rows):
        raise StaleHistoryError(table.thread_id, f"it has no message {through!r}")
    latest = next((row.message for row in reversed(rows) if is_summary(row.message)), None)
    if latest and (latest.meta[SUMMARY_KEY], latest.text) == (through, text):
        return latest, True
    # Those who repeat the call derive the same id, so the summary is stored once.
    name = f"summary_{digest(through, text, latest and latest.id)}"
    return ChatMessage.system(text, id=name, meta={SUMMARY_KEY: through}), False
