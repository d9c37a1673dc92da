"""What every named memory offers."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import attrs


@attrs.frozen(kw_only=True)
class MemoryInfo:
    """What a memory is. `session_id` is None in the shared scope; `location` is where it lives."""

    name: str
    description: str
    type: str
    session_id: str | None
    location: str


class KeyValueMemory(Protocol):
    """JSON values under case-sensitive text keys, in one scope of one named memory.

    A value comes back exactly as given, or is refused with `ValueError`.
    """

    def for_session(self, session_id: str | None) -> Self:
        """Return this memory's scope that is private to a session, or the shared one for None."""

    async def get(self, key: str, default: Any = None) -> Any:
        """Return the value, or `default` if there is none."""

    async def set(self, key: str, value: Any) -> None:
        """Store the value, whatever was there."""

    async def create(self, key: str, value: Any) -> bool:
        """Store the value only if the key is absent, and say whether it was. One racer wins."""

    async def update(self, key: str, function: Callable[[Any], Any], default: Any = None) -> Any:
        """Store and return `function` of the value, or of `default` if there is none.

        If another writer gets in between, the function is called again with the newer value.
        """

    async def delete(self, key: str) -> bool:
        """Remove the key, and say whether it existed."""

    async def list(self, prefix: str = "", limit: int | None = None) -> list[str]:
        """Return the keys that start with `prefix`, sorted, or the first `limit` of them."""

    async def search(self, text: str) -> dict[str, Any]:
        """Return the entries whose key or value contains `text`, case and all, sorted by key."""

    async def clear(self) -> None:
        """Remove every key of this scope."""

    async def describe(self) -> MemoryInfo:
        """Return the memory's name, scope and whereabouts."""
