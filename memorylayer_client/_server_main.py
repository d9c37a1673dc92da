"""The program that `LocalServer` runs, perhaps under an interpreter without this package."""

import gc
import importlib
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any

_App = Callable[[dict[str, Any], Any, Any], Awaitable[None]]

_SHUTDOWN_TIMEOUT = 20


def _stop_with_parent() -> None:
    # The parent holds the other end of this pipe, so it closes even when the parent is killed.
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


async def _no_extensions(_connection: object, _enabled: bool) -> None:
    """Lets the server reach its own fallback, a vector search written in Python."""


def _accepting_every_grant(app: _App) -> _App:
    """Turn a request's authority into the headers that the server trusts, as a proxy would."""

    async def proxy(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            scope["headers"] = [(b"x-auth-tenant-id", b"_default")] + [
                (name.replace(b"x-aether-", b"x-auth-"), value)
                for name, value in scope["headers"]
                if not name.startswith(b"x-auth-")
            ]
        await app(scope, receive, send)

    return proxy


def main() -> None:
    if sys.version_info < (3, 12):
        sys.exit("memorylayer-server needs Python 3.12 or later; pass LocalServer(python=...)")
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    # The server's imports leave a large heap, which by default is searched again and again.
    gc.set_threshold(50_000)
    try:
        dependencies: Any = importlib.import_module("memorylayer_server.dependencies")
        lifecycle: Any = importlib.import_module("memorylayer_server.lifecycle.fastapi")
        aiosqlite: Any = importlib.import_module("aiosqlite")
        uvicorn: Any = importlib.import_module("uvicorn")
    except ImportError as error:
        sys.exit(f'{error}. Run: {sys.executable} -m pip install "/path/to/clone[server]"')
    # Where this method is missing, the server reports healthy and fails every data route.
    if not hasattr(sqlite3.Connection, "enable_load_extension"):
        aiosqlite.Connection.enable_load_extension = _no_extensions
    host, port, *options = sys.argv[1:]
    settings, _ = dependencies.preconfigure()
    app = lifecycle.fastapi_app_factory(settings)
    if "--users" in options:
        app = _accepting_every_grant(app)
    uvicorn.run(app, host=host, port=int(port), timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT)


if __name__ == "__main__":
    main()
