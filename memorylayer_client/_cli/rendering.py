"""How threads and messages look."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import attrs
from rich.console import Console
from rich.text import Text

from .._messages.message import ChatMessage
from .._messages.parts import (
    FilePart,
    ImagePart,
    Part,
    ReasoningPart,
    TextPart,
    TodoPart,
    ToolCallPart,
    ToolResultPart,
)
from .._threads.records import Thread
from .._transcript.rows.roles import covered_id
from .terminal import block, line

_ROLE_COLOURS = {"user": "green", "assistant": "blue", "system": "magenta", "tool": "yellow"}
_TODO_MARKS = {"completed": "x", "in_progress": "~", "cancelled": "-"}
_INDENT = "  "
_MAX_DATA = 1000
_MAX_COLUMN = 40


def thread_table(threads: list[Thread]) -> Iterator[Text]:
    """Yield one unwrapped line for each thread, so that an id can be copied whole."""
    rows = [[Text(name, "bold") for name in ("Thread", "Updated", "Owner", "Title")]]
    rows += [
        [line(one.id, "cyan"), _time(one.updated_at), line(one.user_id or "-"), _title(one)]
        for one in threads
    ]
    widths = [min(max(row[n].cell_len for row in rows), _MAX_COLUMN) for n in range(3)]
    for row in rows:
        for cell, width in zip(row, widths, strict=False):
            cell.pad_right(max(width - cell.cell_len, 0))
        yield Text("  ").join(row)


def thread_heading(thread: Thread, children: Iterable[Thread]) -> Iterator[Text]:
    yield Text(" ").join(filter(None, [line(thread.id, "bold cyan"), _title(thread)]))
    facts = {"owner": thread.user_id, "parent": thread.parent_id, "metadata": thread.metadata}
    yield from (line(f"{name}: {_data(value)}", "dim") for name, value in facts.items() if value)
    for child in children:
        yield Text.assemble(("sub-thread: ", "dim"), line(child.id, "cyan"), " ", _title(child))


def print_message(console: Console, message: ChatMessage, label: str = "") -> None:
    """Print a message. Its text is indented, so that it cannot pass for another heading."""
    through = covered_id(message)
    heading = [
        line(message.role, f"bold {_ROLE_COLOURS.get(message.role, 'cyan')}"),
        line(label, "bold yellow"),
        line(f"summary through {through}" if through else "", "yellow"),
        _stamp(message.created_at),
        line(message.id, "dim"),
    ]
    lines = [Text(), Text("  ").join(filter(None, heading))]
    for text in map(_part, message.content):
        width = console.width - len(_INDENT)
        rows = text.wrap(console, width) if console.is_terminal else text.split(allow_blank=True)
        lines += [Text(_INDENT) + row for row in rows]
    console.print(Text("\n").join(lines))


def _part(part: Part) -> Text:
    match part:
        case TextPart():
            return block(part.text)
        case ReasoningPart():
            return block(f"thinking: {part.text or '(withheld)'}", "dim italic")
        case ToolCallPart():
            name, call = line(f"→ {part.name}", "yellow"), line(f" [{part.id}]", "dim")
            return Text.assemble(name, block(f"({_data(part.args) if part.args else ''})"), call)
        case ToolResultPart():
            output = part.output_text if part.output is None else part.output
            failure = part.error and ": ".join(filter(None, [part.error.type, part.error.message]))
            shown = " ".join(_data(one) for one in (failure, output) if one is not None)
            failed = part.is_error or part.error is not None
            name = line(f"← {part.name or 'result'}{' failed' * failed}")
            name.stylize("bold red" if failed else "yellow")
            return Text.assemble(name, line(f" [{part.call_id}] ", "dim"), block(shown))
        case TodoPart():
            items = [f"[{_TODO_MARKS.get(one.status, ' ')}] {one.content}" for one in part.items]
            return block("\n".join([f"to do: {part.title or ''}", *items]))
        case ImagePart() | FilePart():
            called = part.alt_text if isinstance(part, ImagePart) else part.file_name
            uri = None if (part.uri or "").startswith("data:") else part.uri
            facts = filter(None, [part.type, called, part.mime, uri, part.vfs_ref])
            return line(f"[{' '.join(facts)}]", "cyan")
    fields = attrs.asdict(part, filter=lambda _, value: value not in (None, {}, ()))
    fields = {name: value for name, value in fields.items() if name != "type"}
    fields |= fields.pop("extra", {})
    return Text.assemble(line(f"[{part.type}] ", "cyan"), block(_data(fields)))


def _data(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _MAX_DATA:
        return text
    return f"{text[:_MAX_DATA]}… ({len(text) - _MAX_DATA:,} more characters in --json)"


def _title(thread: Thread) -> Text:
    title = line("" if thread.title == thread.id else thread.title or "")
    return Text(" ").join(filter(None, [title, Text("(archived)" * thread.archived, "dim")]))


def _time(time: datetime) -> Text:
    return Text(f"{time.astimezone():%Y-%m-%d %H:%M}", "dim")


def _stamp(written: str | None) -> Text:
    """Return a message's time, which may be any text that its writer put there."""
    try:
        return _time(datetime.fromisoformat(written or ""))
    except (ValueError, OverflowError):
        return line(written or "", "dim")
