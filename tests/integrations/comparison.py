"""The standard that every integration is held to: it behaves as the framework's own storage does.

A scenario is an async function of a `Run`. It drives the real framework with a fake model, asks
`run.storage()` for its storage on every turn, and notes what it saw. `compare` plays it twice.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import attrs
from pydantic_core import to_jsonable_python

from memorylayer_client import Store, TextPart, ToolCallPart, ToolResultPart

_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_CLOCK_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|\+00:00)")


@attrs.define
class Run:
    """One playing of a scenario. A note is copied at once, as frameworks change things in place."""

    storage: Callable[[], Any]
    varying: tuple[str, ...] = ()
    notes: dict[str, list] = attrs.Factory(lambda: {"input": [], "stream": [], "result": []})

    def model_saw(self, value):
        self._note("input", value)

    def streamed(self, value):
        self._note("stream", value)

    def returned(self, value):
        self._note("result", value)

    def _note(self, kind, value):
        plain = to_jsonable_python(value, bytes_mode="hex", fallback=repr)
        self.notes[kind].append(json.loads(json.dumps(plain), object_hook=self._steady))

    def _steady(self, fields):
        return {name: value for name, value in fields.items() if name not in self.varying}

    def seen(self):
        """The notes without their times, and with random ids numbered as they first appear."""
        numbers = {}

        def number(match):
            return f"<id {numbers.setdefault(match[0], len(numbers))}>"

        text = _CLOCK_TIME.sub("<time>", json.dumps(self.notes, sort_keys=True))
        return json.loads(_RANDOM_ID.sub(number, text))


async def compare(scenario, *, reference, ours, new_store, said, thread="t", varying=()):
    """Play a scenario on the framework's storage and on ours, and return our `Run`.

    `reference` is that storage, kept for the whole scenario. `ours(store)` makes ours, and is given
    a fresh Store each time. `said` is the `transcript` that the thread must end with. `varying`
    names the fields, such as durations, that differ between any two runs.
    """
    expected = Run(lambda: reference, varying)
    actual = Run(lambda: ours(new_store()), varying)
    await scenario(expected)
    await scenario(actual)
    wanted, got = expected.seen(), actual.seen()
    assert wanted["input"], "the scenario noted no input of the model"
    for kind in wanted:
        _assert_same(kind, got[kind], wanted[kind])
    _assert_same("thread", await transcript(new_store(), thread), said)
    return actual


async def transcript(store: Store, thread="t"):
    """The thread as a frontend shows it, with a line such as "user: Hello" for each part.

    A call reads "assistant: weather()", a result "tool: " and its output, and any other part has
    its type in angle brackets. Dynamic parts, which frontends skip, are left out.
    """
    return [
        f"{message.role}: {_shown(part)}"
        for message in await store.load_history(thread, window=None)
        for part in message.content
        if part.type != "dynamic"
    ]


def _shown(part):
    if isinstance(part, TextPart):
        return part.text
    if isinstance(part, ToolCallPart):
        return f"{part.name}()"
    if isinstance(part, ToolResultPart):
        return part.output_text if part.output is None else part.output
    return f"<{part.type}>"


def _assert_same(what, got, wanted):
    # pytest explains a failed assert only in test modules.
    for at, (one, other) in enumerate(zip(got, wanted, strict=False)):
        assert one == other, f"{what} {at} differs\n     got: {one}\n  wanted: {other}"
    shared = min(len(got), len(wanted))
    assert len(got) == len(wanted), f"{what}: extra {got[shared:]}, missing {wanted[shared:]}"
