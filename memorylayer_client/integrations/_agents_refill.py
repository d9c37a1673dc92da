"""Tells the Agents SDK's compaction from a user's clear.

Where the SDK finds no hook on a session, it compacts by calling `clear_session` and then
`add_items`. Taken at its word, that erases the conversation and whatever others have added, and
leaves nothing if the worker dies in between. Only the call stack shows that the two are one step.
"""

import inspect
import traceback
from types import FrameType
from typing import Any

from agents.memory import OpenAIResponsesCompactionSession

_RESTORE = "restore"


class Refill:
    """One session's clear that is put off, to be done with the `add_items` that follows it.

    While `is_owed`, the session counts as empty. It stays so if there was nothing to refill with.
    `stored` has the items so far, since a subclass may add them in several calls.
    """

    def __init__(self) -> None:
        self.is_owed = False
        self.stored: list[Any] = []
        self._caller: FrameType | None = None

    def begins(self) -> bool:
        """Whether the running clear is a compaction's. One that is not recognised is a user's."""
        calls = _calls_in_wrapper()
        is_compacting = _any_named(calls, "run_compaction") or _any_named(calls, _RESTORE)
        # A clear that the wrapper did not ask for comes from a callback, such as the user's client.
        if not is_compacting or "clear_session" not in calls[0].f_code.co_names:
            return False
        self._caller, self.is_owed, self.stored = calls[0], True, []
        return True

    def is_running(self) -> bool:
        """Whether the running `add_items` comes from the call whose clear was put off."""
        return self._caller is not None and self._caller in _calls_in_wrapper()


def is_restoring() -> bool:
    """Whether the SDK is putting the old items back after a failure, as it does in a new task."""
    return _any_named(_calls_in_wrapper(), _RESTORE)


def _any_named(calls: list[FrameType], word: str) -> bool:
    return any(word in call.f_code.co_name for call in calls)


def _calls_in_wrapper() -> list[FrameType]:
    module = OpenAIResponsesCompactionSession.__module__
    stack = traceback.walk_stack(inspect.currentframe())
    return [frame for frame, _ in stack if frame.f_globals.get("__name__") == module]
