"""Guessing whose text a merge came from, where the server has not recorded its source."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from .._core.offsets import with_zone

# If the server's LLM has not finished with a text in this time, it has failed or never began.
LONGEST_RUN = timedelta(minutes=5)


class UserText(NamedTuple):
    """A text that the user stored, and the time at which the server got it."""

    time: datetime
    text: str


def time_of(text: str) -> datetime:
    return with_zone(datetime.fromisoformat(text))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def explains_change(texts: Iterable[str], old: str, new: str) -> bool:
    """Return whether these texts have at least half of the words that a change added."""
    added = _words(new) - _words(old)
    return 2 * len(added & _words(" ".join(texts))) >= len(added) > 0
