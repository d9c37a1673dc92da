"""The types of memory that a configuration can name."""

import os
from collections.abc import Awaitable, Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

import attrs

from .._transport.http import HttpTransport
from .._transport.protocol import Transport
from ._file import FileMemory
from ._protocol import KeyValueMemory
from ._remote import RemoteMemory

_GROUP = "memorylayer_client.keyvalue"


@attrs.frozen(kw_only=True)
class DriverContext:
    """What a driver gets besides its config."""

    name: str
    """The memory's name, which is its table's."""
    description: str
    """The table's `description`, or empty."""
    transport: Transport | None
    """The transport given to `open_memories`, which stays the caller's to close."""
    on_close: Callable[[Callable[[], Awaitable[object]]], object]
    """Registers an async function to run when the memories are closed."""


@attrs.frozen(kw_only=True)
class Driver:
    """A type of memory that a configuration can name.

    Publish one under the entry point group `memorylayer_client.keyvalue`. The entry point's name
    is the `type` that configurations use.
    """

    config: type
    """An attrs class. Its `Path` fields are taken relative to the configuration file."""
    open: Callable[[Any, DriverContext], KeyValueMemory]
    """Makes the memory from an instance of `config`. It should do no I/O."""
    scopes: tuple[Literal["shared", "session"], ...] = attrs.field()
    """The scopes that the type keeps apart. Using another one raises `ValueError`."""
    description: str = ""
    """A line about the type, for people."""

    @scopes.validator
    def _check_scopes(self, _field: object, scopes: tuple[str, ...]) -> None:
        if not scopes or not set(scopes) <= {"shared", "session"}:
            raise ValueError("scopes must be a tuple of 'shared', 'session' or both")


@attrs.frozen
class FileConfig:
    folder: Path


@attrs.frozen
class RemoteConfig:
    workspace: str
    url: str | None = attrs.field(default=None, repr=False)
    api_key_env: str | None = None


def _open_file(config: FileConfig, context: DriverContext) -> KeyValueMemory:
    return FileMemory(config.folder, name=context.name, description=context.description)


def _open_remote(config: RemoteConfig, context: DriverContext) -> KeyValueMemory:
    options: dict[str, Any] = {}
    if config.api_key_env is not None:
        options["api_key"] = os.environ.get(config.api_key_env)
        if not options["api_key"]:
            # The name is not repeated, in case it is the key itself, put there by mistake.
            raise ValueError("api_key_env names an environment variable that is not set")
    transport = context.transport
    if config.url is not None or options or transport is None:
        url = config.url
        transport = (
            HttpTransport.from_env(**options) if url is None else HttpTransport(url, **options)
        )
        context.on_close(transport.aclose)
    return RemoteMemory(
        transport, workspace=config.workspace, name=context.name, description=context.description
    )


_BUILT_IN = {
    "file": Driver(
        config=FileConfig,
        open=_open_file,
        scopes=("shared", "session"),
        description="A folder on this machine",
    ),
    "memorylayer": Driver(
        config=RemoteConfig,
        open=_open_remote,
        scopes=("shared", "session"),
        description="A MemoryLayer server",
    ),
}


def _load(entry: EntryPoint) -> Driver:
    try:
        driver = entry.load()
    except Exception as error:
        raise ValueError(f"the driver {entry.name!r} failed to load: {error}") from error
    if not isinstance(driver, Driver) or not attrs.has(driver.config):
        raise ValueError(f"{entry.value} is not a Driver with an attrs class as its config")
    return driver


def find_driver(name: str) -> Driver:
    """Return one driver, without importing any other."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    entries = entry_points(group=_GROUP)
    if name not in entries.names:
        raise ValueError(
            f"unknown type {name!r}; installed: {sorted({*_BUILT_IN, *entries.names})}"
        )
    return _load(entries[name])


def installed_drivers() -> dict[str, Driver]:
    """Return the built-in drivers and those of other installed packages, by type name."""
    names = {*_BUILT_IN, *entry_points(group=_GROUP).names}
    return {name: find_driver(name) for name in sorted(names)}
