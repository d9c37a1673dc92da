"""A model's context, as a function of copies of a thread's two ends."""

import functools
from itertools import takewhile
from typing import NamedTuple

from ..._core.retry import logger
from ..._messages.message import ChatMessage
from ..rows.ordering import resolve
from ..rows.roles import is_summary
from ..rows.row import Row
from .copy import BATCH_ROWS, Copy
from .reader import Reader
from .selection import CountTokens, select
from .signposts import leaves_alone, unread_part
from .source import Source
from .window import certainty_need

_OPENING_ROWS = 8


class Context(NamedTuple):
    """The rows to give a model. They are valid only if `more`, the rows still to read, is 0."""

    more: int
    rows: list[Row]
    unreadable: list[Row]


def opening_of(start: Copy, end: Copy) -> tuple[list[Row], Row | None]:
    """Return the system messages that open the thread, and the row after them."""
    if end.is_whole:
        live = end.transcript.rows
    else:
        live = resolve(
            {row.key: row for row in start.rows + end.marked}.values(), end.next_index
        ).rows
    opening = list(takewhile(_opens, live))
    return opening, live[len(opening)] if len(opening) < len(live) else None


def _opens(row: Row) -> bool:
    return bool(row.message and row.message.role == "system" and not is_summary(row.message))


def _opening_need(end: Copy, start: Copy) -> int:
    after = opening_of(start, end)[1]
    return start.shortfall([after.place]) if after else max(len(start.rows), _OPENING_ROWS)


async def read_start(reader: Reader, start: Copy | None, end: Copy) -> tuple[Copy, int]:
    """Return the thread's start as it is now, past its opening, and the thread's next index."""
    holds, next_index = await reader.probe(start) if start and start.rows else (False, None)
    start = start if start and holds else Copy(newest_first=False)
    longer = await reader.satisfy(start, functools.partial(_opening_need, end))
    return longer, longer.next_index if next_index is None or not holds else next_index


def context_of(
    start: Copy | None, end: Copy, budget: int | None, count_tokens: CountTokens
) -> Context:
    further = Context(max(len(end.rows) // 5, BATCH_ROWS), [], [])
    if end.is_whole:
        opening = opening_of(end, end)[0]
        rest = end.transcript.rows[len(opening) :]
    elif start is None:
        return further
    else:
        opening, after = opening_of(start, end)
        if after is None or start.shortfall([after.place]) or after.position >= end.floor:
            return further
        if not leaves_alone(end, after.position):
            return further
        rest = [
            row for row in end.transcript.rows if row.position >= end.floor or not row.mark.place
        ]
    rows = {row.message_id: row for row in opening + rest}
    positions = {name: row.position for name, row in rows.items()}
    first, last = ([row.message for row in some if row.message] for some in (opening, rest))
    chosen = select(first, last, positions, budget, count_tokens, whole=end.is_whole)
    if not chosen.is_complete or (not chosen.has_summary and unread_part(end).has_summary):
        return further
    ids = [row.message_id for row in rest]
    rest = rest[ids.index(chosen.follows) :] if chosen.follows in ids else rest
    names = {message.id for message in chosen.messages}
    # A long tool loop is opened by a user's message from further back.
    decisive = rest + [rows[name] for name in names.intersection(ids)]
    unreadable = [row for row in rest if row.message is None]
    more = 0 if end.is_whole else certainty_need(end, decisive)
    return Context(more, [rows[message.id] for message in chosen.messages], unreadable)


async def read_context(
    source: Source, budget: int | None, count_tokens: CountTokens
) -> list[ChatMessage]:
    tokens: dict[int, tuple[ChatMessage, int]] = {}

    def counted(message: ChatMessage) -> int:
        if id(message) not in tokens:
            tokens[id(message)] = message, count_tokens(message)
        return tokens[id(message)][1]

    reader, cached = source.reader, source.cached
    writes, start = cached.writes, None
    # The end of a short thread soon reaches its start, which then takes no requests of its own.
    end = await source.read(lambda copy: BATCH_ROWS * (copy.is_unread or copy.floor < BATCH_ROWS))
    held = len(end.rows)
    if not end.is_whole:
        start, next_index = await read_start(reader, cached.start, end)
        if (
            next_index != end.next_index
        ):  # An update may have moved a row from the start to the end.
            end = await reader.catch_up(end, next_index=next_index, only_the_end=True)
    context = functools.lru_cache(1)(lambda copy: context_of(start, copy, budget, counted))
    end = await reader.satisfy(end, lambda copy: context(copy).more)
    cached.start = None if end.is_whole else start
    source.offer(end, writes, len(end.rows) if len(end.rows) > held else 0)
    cached.start_is_current = cached.start is not None and cached.writes == writes
    _, rows, unreadable = context(end)
    messages = await source.messages_of(end, unreadable or rows)
    total = 0 if budget is None else sum(counted(row.message) for row in rows if row.message)
    if budget is not None and total > budget:
        text = "thread %r: the least context that is valid has %d tokens, and max_tokens is %d"
        logger.warning(text, source.thread_id, total, budget)
    source.note_load(messages)
    return messages
