"""Every operation of a named memory, on top of a backend's read and conditional write."""

import abc
import builtins
import copy
import json
from collections.abc import Callable
from typing import Any, Self

from .._core.paging import check_count
from .._errors import DecodeError
from ._protocol import KeyValueMemory, MemoryInfo

FORMAT = 1

# A value is escaped twice on its way to the server, and the largest still fits a 1 MiB request.
MAX_VALUE_BYTES = 256 * 1024
_MAX_KEY_LENGTH = 1024

# Backends hold keys and values as ASCII JSON text, which nothing on the way can alter.
Rewrite = Callable[[str | None], str | None]


def _encode_key(key: str, what: str = "a key") -> str:
    if not isinstance(key, str) or len(key) > _MAX_KEY_LENGTH:
        raise ValueError(f"{what} must be text of at most {_MAX_KEY_LENGTH} characters")
    return json.dumps(key)


def _check_name(what: str, name: str) -> str:
    if _encode_key(name, what) == '""':
        raise ValueError(f"{what} must not be empty")
    return name


def _encode_value(key: str, value: Any) -> str:
    name = f"the value for {key!r:.80}"
    try:
        plain = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if len(plain.encode(errors="surrogatepass")) > MAX_VALUE_BYTES:
        raise ValueError(f"{name} is over the limit of {MAX_VALUE_BYTES} bytes of JSON")
    text = json.dumps(value, separators=(",", ":"))
    if json.loads(text) != value:
        raise ValueError(f"{name} would not come back the same: use lists, and text for dict keys")
    return text


def _contains(value: Any, text: str) -> bool:
    pending = [value]
    for item in pending:
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
        elif text in (item if isinstance(item, str) else json.dumps(item)):
            return True
    return False


class BaseMemory(KeyValueMemory, abc.ABC):
    """The base of both backends. `KeyValueMemory` documents the public methods."""

    _type: str

    def __init__(self, name: str, session_id: str | None, description: str) -> None:
        self._name = _check_name("name", name)
        self._session_id = None if session_id is None else _check_name("session_id", session_id)
        self._description = description

    @property
    @abc.abstractmethod
    def _location(self) -> str: ...

    @abc.abstractmethod
    async def _read(self, key: str) -> str | None: ...

    @abc.abstractmethod
    async def _rewrite(self, key: str, rewrite: Rewrite) -> tuple[str | None, str | None]:
        """Replace a key's text with `rewrite(text)` atomically, and return both. None is absent."""

    @abc.abstractmethod
    async def _entries(self) -> dict[str, str]: ...

    def _decode(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError):
            raise DecodeError(f"{self._location} is damaged: an entry is not JSON") from None

    def for_session(self, session_id: str | None) -> Self:
        clone = copy.copy(self)
        BaseMemory.__init__(clone, self._name, session_id, self._description)
        return clone

    async def get(self, key: str, default: Any = None) -> Any:
        text = await self._read(_encode_key(key))
        return default if text is None else self._decode(text)

    async def set(self, key: str, value: Any) -> None:
        text = _encode_value(key, value)
        await self._rewrite(_encode_key(key), lambda _: text)

    async def create(self, key: str, value: Any) -> bool:
        text = _encode_value(key, value)
        old, _ = await self._rewrite(_encode_key(key), lambda old: text if old is None else old)
        return old is None

    async def update(self, key: str, function: Callable[[Any], Any], default: Any = None) -> Any:
        def rewrite(old: str | None) -> str:
            # The function may change its argument, and may be called again.
            value = copy.deepcopy(default) if old is None else self._decode(old)
            return _encode_value(key, function(value))

        _, new = await self._rewrite(_encode_key(key), rewrite)
        return self._decode(new or "")

    async def delete(self, key: str) -> bool:
        old, _ = await self._rewrite(_encode_key(key), lambda _: None)
        return old is not None

    async def list(self, prefix: str = "", limit: int | None = None) -> builtins.list[str]:
        if limit is not None:
            check_count("limit", limit)
        keys = map(self._decode, await self._entries())
        return sorted(key for key in keys if key.startswith(prefix))[:limit]

    async def search(self, text: str) -> dict[str, Any]:
        entries = {self._decode(k): self._decode(v) for k, v in (await self._entries()).items()}
        return {
            key: entries[key] for key in sorted(entries) if _contains([key, entries[key]], text)
        }

    async def clear(self) -> None:
        for key in await self._entries():
            await self._rewrite(key, lambda _: None)

    async def describe(self) -> MemoryInfo:
        return MemoryInfo(
            name=self._name,
            description=self._description,
            type=self._type,
            session_id=self._session_id,
            location=self._location,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._location!r}, name={self._name!r})"
