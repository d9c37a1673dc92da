"""Writing to the terminal, so that no stored text can act as a control sequence there."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

# Control characters but tab and newline, separators, reordering marks, and lone surrogates.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def block(text: str, style: str = "") -> Text:
    """Return the text with its line breaks, and with what a terminal would obey spelled out."""
    text = text.replace("\r\n", "\n")
    return Text(_ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text), style)


def line(text: str, style: str = "") -> Text:
    """Like `block`, on one line."""
    return block(text.replace("\n", "\\n").replace("\t", "\\t"), style)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # For `main`, which treats rich's output and JSON alike.


class Terminal(logging.Handler):
    """Writes results to standard output, and all else, such as warnings, to standard error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.out = _Console(soft_wrap=True)
        self.err = _Console(soft_wrap=True, stderr=True)
        self.is_incomplete = False

    def write_json(self, value: Any) -> None:
        # Pure ASCII holds no escape for a terminal, and is the same in every encoding.
        sys.stdout.write(json.dumps(value, separators=(",", ":")) + "\n")

    def say(self, text: str, label: str = "", style: str = "") -> None:
        self.err.print(Text.assemble((label and f"{label}: ", style), line(text)))

    def warn(self, text: str) -> None:
        """Report something that the command left out, which also sets its exit status."""
        self.is_incomplete = True
        self.say(text, "warning", "bold yellow")

    def note(self, text: str) -> None:
        self.say(text, "note", "bold")

    def emit(self, record: logging.LogRecord) -> None:
        self.note(record.getMessage())

    @contextlib.contextmanager
    def progress(self, *, hidden: bool = False) -> Iterator[Callable[[str], None]]:
        """Give a function that counts one more record, on a line that shows while this lasts."""
        display = Progress(
            SpinnerColumn(),
            TextColumn("{task.completed:,} records"),
            TimeElapsedColumn(),
            console=self.err,
            transient=True,
            redirect_stdout=False,
            disable=hidden or not self.err.is_terminal,
        )
        task = display.add_task("", total=None)
        with display:
            yield lambda _kind: display.advance(task)
