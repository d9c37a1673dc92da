"""Named memories from a mapping or a TOML file."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from .._core.converter import structure
from .._core.retry import logger
from .._transport.protocol import Transport
from ._drivers import DriverContext, find_driver
from ._protocol import KeyValueMemory
from ._scopes import restricted_to

_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{(\w+)\}|%([A-Za-z_]\w{2,})%", re.ASCII)


class Memories(Mapping[str, KeyValueMemory]):
    """Memories by name. Closing it closes the connections that their drivers opened."""

    def __init__(self) -> None:
        self._memories: dict[str, KeyValueMemory] = {}
        self._cleanup = contextlib.AsyncExitStack()

    def __getitem__(self, name: str) -> KeyValueMemory:
        return self._memories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._memories)

    def __len__(self) -> int:
        return len(self._memories)

    async def aclose(self) -> None:
        """Close what the drivers opened. A transport that the caller gave stays open."""
        await self._cleanup.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def open_memories(
    config: Mapping[str, Any] | str | os.PathLike[str], *, transport: Transport | None = None
) -> Memories:
    """Return the memories that a mapping or a TOML file defines, one table to a name.

    A table holds `type`, `config` and perhaps `description`. Any mistake raises a `ValueError`
    that names the memory and the key. The two built-in types take these keys in `config`:

    - `file` takes `folder`, which is relative to the file. Both kinds of slash separate its parts.
      `~`, `$NAME`, `${NAME}` and `%NAME%` are expanded, and `$$` is a dollar sign. A folder that
      exists under the unexpanded name is used instead, with a warning.
    - `memorylayer` takes `workspace`, and perhaps `url` and `api_key_env`, which names the
      environment variable that holds the key. With neither of those two it uses `transport`, or
      else `HttpTransport.from_env()`.
    """
    if isinstance(config, Mapping):
        definitions, base, source = config, Path.cwd(), ""
    else:
        path = Path(config).expanduser().absolute()
        definitions, base, source = _read(path), path.parent, f"{path}: "
    memories = Memories()
    for name, definition in definitions.items():
        try:
            _check_keys("", definition, required=["type"], optional=["description", "config"])
            table = structure({"description": "", "config": {}, **definition}, _Definition)
            driver = find_driver(table.type)
            context = DriverContext(
                name=name,
                description=table.description,
                transport=transport,
                on_close=memories._cleanup.push_async_callback,
            )
            settings = _settings(driver.config, table.config, base)
            memory = driver.open(settings, context)
            memories._memories[name] = restricted_to(driver.scopes, memory, name)
        except ValueError as error:
            raise ValueError(f"{source}memory {name!r}: {error}") from error.__cause__
    return memories


@attrs.frozen
class _Definition:
    type: str
    description: str
    config: Any


def _read(path: Path) -> dict[str, Any]:
    try:
        definitions = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if not definitions:
        raise ValueError(f"{path} defines no memories")
    return definitions


def _check_keys(
    prefix: str, table: object, *, required: Iterable[str], optional: Iterable[str]
) -> None:
    if not isinstance(table, Mapping):
        raise ValueError(f"{prefix.rstrip('.') or 'it'} must be a table")
    known = [*required, *optional]
    for key in table:
        if key not in known:
            raise ValueError(f"unknown key '{prefix}{key}'; known: {known}")
    for key in required:
        if key not in table:
            raise ValueError(f"missing key '{prefix}{key}'")


def _settings(kind: Any, values: Any, base: Path) -> Any:
    fields = attrs.fields(attrs.resolve_types(kind))
    required = [field.name for field in fields if field.default is attrs.NOTHING]
    optional = [field.name for field in fields if field.name not in required]
    _check_keys("config.", values, required=required, optional=optional)
    paths = {
        field.name: _path(field.name, values[field.name], base)
        for field in fields
        if field.type in (Path, Path | None) and values.get(field.name) is not None
    }
    return structure({**values, **paths}, kind)


def _path(key: str, value: object, base: Path) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    # In double quotes, TOML reads the \n of "data\notes" as a line break.
    if not isinstance(text, str) or not text.strip() or any(char < " " for char in text):
        raise ValueError(
            f"'config.{key}' must be a path; put one with backslashes in single quotes"
        )
    text = text.replace("\\", "/")
    literal = base / Path(text).expanduser()
    if isinstance(value, os.PathLike) or not _VARIABLE.search(text):
        return literal
    # Release 0.1 expanded nothing, so its data may be in a folder that is really named $HOME.
    if literal.exists():
        logger.warning("%s exists, so 'config.%s' is taken as written, unexpanded", literal, key)
        return literal

    def expand(match: re.Match[str]) -> str:
        if match.lastindex is None:
            return "$"
        if not (setting := os.environ.get(name := match[match.lastindex])):
            raise ValueError(f"'config.{key}' uses the variable {name}, which is unset or empty")
        return setting

    return base / Path(_VARIABLE.sub(expand, text)).expanduser()
