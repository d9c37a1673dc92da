"""Telling whose words a merge brought, where the server has left no mark of their source."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from .._core.offsets import with_zone

# The server's work on a text that has not ended by then has failed, or was never begun.
LONGEST_RUN = timedelta(minutes=5)


class UserText(NamedTuple):
    """A text of the user's, and when the server got it."""

    time: datetime
    text: str


def time_of(text: str) -> datetime:
    return with_zone(datetime.fromisoformat(text))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def explains_change(texts: Iterable[str], old: str, new: str) -> bool:
    """Whether these texts have the words that a change added. An LLM may add some of its own."""
    added = _words(new) - _words(old)
    return 2 * len(added & _words(" ".join(texts))) >= len(added) > 0
