"""What every named memory offers."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import attrs


@attrs.frozen(kw_only=True)
class MemoryInfo:
    """What a memory is, as `describe` gives it."""

    name: str
    """The name that keeps it apart from other memories in the same place."""
    description: str
    """What it is for, or empty."""
    type: str
    """The kind of backend, such as `file` or `memorylayer`."""
    session_id: str | None
    """The session whose scope this is, or None for the shared scope."""
    location: str
    """The file or the workspace where it lives."""


class KeyValueMemory(Protocol):
    """JSON values under case-sensitive text keys, in one scope of one named memory.

    A key has up to 1,024 characters, and a value up to 256 KiB of JSON. A value comes back exactly
    as it was given. One that would not, such as a tuple, raises `ValueError`.
    """

    def for_session(self, session_id: str | None) -> Self:
        """Return the separate scope of one session, or the shared scope for None."""

    async def get(self, key: str, default: Any = None) -> Any:
        """Return the value, or `default` if there is none."""

    async def set(self, key: str, value: Any) -> None:
        """Store the value, whatever was there."""

    async def create(self, key: str, value: Any) -> bool:
        """Store the value only if the key is absent, and return whether this call stored it."""

    async def update(self, key: str, function: Callable[[Any], Any], default: Any = None) -> Any:
        """Store and return `function` of the value, or of `default` if there is none.

        If another writer gets in between, the function is called again with the newer value.
        """

    async def delete(self, key: str) -> bool:
        """Remove the key, and return whether it existed."""

    async def list(self, prefix: str = "", limit: int | None = None) -> list[str]:
        """Return the keys that start with `prefix`, sorted, or the first `limit` of them."""

    async def search(self, text: str) -> dict[str, Any]:
        """Return the entries whose key or value contains `text` in the same case, sorted by key."""

    async def clear(self) -> None:
        """Remove every key of this scope."""

    async def describe(self) -> MemoryInfo:
        """Return the memory's name, scope and location."""
