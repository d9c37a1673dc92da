"""Refusing the use of a scope that a memory's driver does not declare."""

from typing import Any, cast

from ._protocol import KeyValueMemory

_OPERATIONS = {"get", "set", "create", "update", "delete", "list", "search", "clear"}


class _SingleScopeMemory:
    """Wraps a memory that has only `scope`, and raises `ValueError` if the other one is used."""

    def __init__(self, memory: KeyValueMemory, name: str, scope: str, in_session: bool) -> None:
        self._memory = memory
        self._name = name
        self._scope = scope
        self._in_session = in_session

    def for_session(self, session_id: str | None) -> "_SingleScopeMemory":
        in_session = session_id is not None
        if in_session and self._scope == "shared":
            raise ValueError(f"memory {self._name!r} is of a type that has no session scope")
        return _SingleScopeMemory(
            self._memory.for_session(session_id), self._name, self._scope, in_session
        )

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        if attribute in _OPERATIONS and self._scope == "session" and not self._in_session:
            raise ValueError(f"memory {self._name!r} has no shared scope; use for_session(id)")
        return getattr(self._memory, attribute)


def restricted_to(scopes: tuple[str, ...], memory: KeyValueMemory, name: str) -> KeyValueMemory:
    """Return the memory, in a wrapper if it has only one of the two scopes."""
    if len(set(scopes)) > 1:
        return memory
    return cast(KeyValueMemory, _SingleScopeMemory(memory, name, scopes[0], in_session=False))
