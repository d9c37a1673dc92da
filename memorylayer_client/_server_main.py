"""The program that `LocalServer` runs, perhaps under an interpreter without this package."""

import importlib
import os
import signal
import sqlite3
import sys
import threading


def _stop_with_parent() -> None:
    # The parent holds the other end of this pipe, so it closes even when the parent is killed.
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    if sys.version_info < (3, 12):
        sys.exit("memorylayer-server needs Python 3.12 or later; pass LocalServer(python=...)")
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        # Without SQLite extensions the server reports healthy and fails every data route.
        if not hasattr(sqlite3.Connection, "enable_load_extension"):
            sys.modules["sqlite3"] = importlib.import_module("pysqlite3")
        command = importlib.import_module("memorylayer_server.cli")
    except ImportError as error:
        sys.exit(
            f"{error}. Install memorylayer-async-client[server] for {sys.executable}. The server "
            "needs pysqlite3, or a Python whose sqlite3 can load extensions."
        )
    command.cli()


if __name__ == "__main__":
    main()
