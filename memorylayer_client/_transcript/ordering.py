"""From rows as the server lists them to a transcript."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from .._messages.parts import ToolCallPart, ToolResultPart
from .rows import Row


def is_regular(rows: Sequence[Row], count: int) -> bool:
    """Whether indexes can be trusted: none repeats, and none is about to be used again."""
    return not rows or (
        rows[-1].index < count and all(a.index < b.index for a, b in pairwise(rows))
    )


def in_order(rows: list[Row], count: int) -> list[Row]:
    """Return rows in the order written. Clocks can step back, so time is the second choice."""
    return rows if is_regular(rows, count) else sorted(rows, key=lambda row: row.order)


def first_copies(rows: Iterable[Row]) -> list[Row]:
    """Return one row for each message id, and every row whose id is unknown."""
    first: dict[object, Row] = {}
    for row in rows:
        first.setdefault(row.message_id or object(), row)
    return list(first.values())


def newest(rows: list[Row], window: int | None, *, more_before: bool) -> list[Row]:
    """Return the last `window` rows, less an opening tool exchange that has lost a call.

    Model providers reject a result without its call.
    """
    if window is None or (len(rows) <= window and not more_before):
        return rows
    rows = rows[-window:]
    start, answered = 0, False
    calls: set[str] = set()
    for position, row in enumerate(rows):
        parts = row.message.content if row.message else ()
        called = {part.id for part in parts if isinstance(part, ToolCallPart)}
        results = {part.call_id for part in parts if isinstance(part, ToolResultPart)}
        if not results and (answered or not called):
            break
        calls |= called
        if results:
            answered = results <= calls
            if not answered:
                start, calls = position + 1, set()
    return rows[start:]
