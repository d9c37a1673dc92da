"""A cache that keeps a value while it is in use or was recently. Any thread may use it."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

# For short changes to state that threads share. A fork waits for it, so that the child's is free.
shared_state = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=shared_state.acquire, after_in_parent=shared_state.release)
    os.register_at_fork(after_in_child=shared_state._at_fork_reinit)  # type: ignore[attr-defined]


class LruCache(Generic[V]):
    """Holds the values used last, up to a total weight. One in use stays the same object."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._kept: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[Hashable, V] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        """Return the key's value, or a new one, which lasts past its use only if it is kept."""
        with shared_state:
            value = self._alive.get(key)
            if value is None:
                self._alive[key] = value = make()
            return value

    def keep(self, key: Hashable, value: V, weight: int = 1) -> list[V]:
        """Mark a value as just used, and return those that had to make room for it."""
        dropped = []
        with shared_state:
            self._room += self._kept.pop(key, (value, 0))[1] - weight
            self._kept[key] = value, weight
            while self._room < 0:
                oldest, freed = self._kept.popitem(last=False)[1]
                self._room += freed
                dropped.append(oldest)
        return dropped

    def items(self) -> list[tuple[Hashable, V]]:
        with shared_state:
            return list(self._alive.items())
