"""Objects that an event loop's tasks share, such as locks, and that no other loop may use."""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from anyio.lowlevel import RunVar

T = TypeVar("T")

_in_use: "RunVar[weakref.WeakValueDictionary[Hashable, Any]]" = RunVar("in_use")


def one_per_loop(key: Hashable, make: Callable[[], T]) -> T:
    """Return the running loop's object for the key, which lasts for as long as someone holds it."""
    if (in_use := _in_use.get(None)) is None:
        _in_use.set(in_use := weakref.WeakValueDictionary())
    found: T | None = in_use.get((key, os.getpid()))
    if found is None:
        found = in_use[key, os.getpid()] = make()
    return found
