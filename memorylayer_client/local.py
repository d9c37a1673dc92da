"""The real MemoryLayer server as a child process, for development and tests.

`python -m memorylayer_client.local` keeps one running, and prints its `MEMORYLAYER_URL`. It takes
`--data-dir`, `--port`, `--python` and `--no-users`.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

import anyio.to_thread
import httpx

from ._errors import MemoryLayerError

__all__ = ["LocalServer", "LocalServerError"]

_HOST = "127.0.0.1"
_POLL_INTERVAL = 0.1
_STOP_TIMEOUT = 10.0

_children: set["subprocess.Popen[bytes]"] = set()


def _leave_children_to_parent() -> None:
    # A server stops when its standard input closes, which a forked worker's copy would prevent.
    while _children:
        if pipe := _children.pop().stdin:
            pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_children_to_parent)


class LocalServerError(MemoryLayerError):
    """The server did not start. The message ends with the last lines of its log."""


class LocalServer:
    """Runs `memorylayer-server` on loopback for the length of a `with` or `async with` block.

    Data and `server.log` go to `data_dir`, or else to a folder that is removed afterwards.
    `python` is an interpreter that has the `[server]` extra, by default this one. The server's
    settings come from `env` alone: inherited `MEMORYLAYER_*` and `AETHER_*` variables are dropped.

    A request that has an `authority` runs as its subject, whatever the grant, and any other runs
    with no user. `users=False` gives the server's own default mode, which has no users.

    The server needs Python 3.12 or later and pins its dependencies exactly, so it is often best
    installed apart. It stops with the block, and also if your process is killed. Ctrl+C reaches
    only your program, which can still save as it shuts down. Workers that you fork neither stop
    the server nor keep it alive.

    Where `sqlite3` cannot load extensions, as in most pyenv builds, the server searches memories in
    Python, which is slower. Do not swap in `pysqlite3`: on it, the server can crash or return
    another workspace's rows when a request rolls back.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        python: str | os.PathLike[str] | None = None,
        port: int = 0,
        env: Mapping[str, str] | None = None,
        startup_timeout: float = 60.0,
        users: bool = True,
    ) -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {port}")
        self._data_dir = data_dir
        self._python = os.fspath(python or sys.executable)
        self._wanted_port = self._port = port
        self._env = dict(env or {})
        self._startup_timeout = startup_timeout
        self._users = users
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()

    @property
    def url(self) -> str:
        """The base URL of the running server."""
        self._running()
        return f"http://{_HOST}:{self._port}"

    @property
    def pid(self) -> int:
        """The process id of the running server."""
        return self._running().pid

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            raise LocalServerError("the server is not running; use `with LocalServer()`")
        return self._process

    def __enter__(self) -> Self:
        with self._starting() as is_ready:
            while not is_ready():
                time.sleep(_POLL_INTERVAL)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # A forked worker leaves the block too, but the server and its folder are the parent's.
        if self._process in _children:
            self._cleanup.close()

    async def __aenter__(self) -> Self:
        with self._starting() as is_ready:
            while not await anyio.to_thread.run_sync(is_ready):
                await anyio.sleep(_POLL_INTERVAL)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.__exit__)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[Callable[[], bool]]:
        """Start the process and give a test for readiness. Any failure stops it again."""
        if self._process is not None:
            raise LocalServerError("this server is running already")
        deadline = time.monotonic() + self._startup_timeout
        with contextlib.ExitStack() as cleanup:
            try:
                folder = self._data_dir or tempfile.mkdtemp()
                if not self._data_dir:
                    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                log = self._spawn(Path(folder).expanduser().resolve())
            except OSError as error:
                raise LocalServerError(f"the server could not be started: {error}") from error
            cleanup.callback(self._stop)
            yield lambda: self._is_ready(deadline, log)
            self._cleanup = cleanup.pop_all()

    def _spawn(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server((_HOST, self._wanted_port)) as free:
            self._port = free.getsockname()[1]
        env = {k: v for k, v in os.environ.items() if not k.startswith(("AETHER_", "MEMORYLAYER_"))}
        env |= {
            "MEMORYLAYER_AETHER_SERVICE_CONNECTION": "disabled",
            "MEMORYLAYER_DATA_DIR": str(folder),
            "MEMORYLAYER_SQLITE_STORAGE_PATH": str(folder / "memorylayer.db"),
        }
        # -P keeps this package's folder off the child's import path.
        program = str(Path(__file__).with_name("_server_main.py"))
        command = [self._python, "-P", program, _HOST, str(self._port)]
        if self._users:
            command.append("--users")
            env["MEMORYLAYER_AUTHENTICATION_SERVICE"] = "aether"
        log = folder / "server.log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env | self._env,
                # Ctrl+C must reach only the program, which may still have something to save.
                start_new_session=True,
            )
        _children.add(self._process)
        return log

    def _is_ready(self, deadline: float, log: Path) -> bool:
        if (status := self._running().poll()) is not None:
            problem = f"exited with status {status}"
        elif time.monotonic() > deadline:
            problem = f"was not ready after {self._startup_timeout:g} s"
        else:
            return _serves_data(self.url)
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        raise LocalServerError(f"the server {problem}. Its log ends:\n{tail}")

    def _stop(self) -> None:
        process, self._process = self._running(), None
        _children.discard(process)
        with process:
            process.terminate()
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_TIMEOUT)
            finally:
                process.kill()


def _serves_data(url: str) -> bool:
    # /health says OK even when the database is unusable. Plain HTTP needs no certificate store.
    with contextlib.suppress(httpx.TransportError):
        headers = {"X-Auth-Tenant-ID": "_default"}
        reply = httpx.get(f"{url}/v1/workspaces", headers=headers, trust_env=False, verify=False)
        return reply.is_success
    return False


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m memorylayer_client.local", description="Run MemoryLayer on loopback."
    )
    parser.add_argument("--data-dir", help="where to keep the data (default: a temporary folder)")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--python", help="an interpreter that has the [server] extra")
    parser.add_argument(
        "--users",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="run requests as their authority",
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalServer(**vars(parser.parse_args())) as server:
            print(f"MEMORYLAYER_URL={server.url}", flush=True)
            sys.exit(f"the server exited with status {server._running().wait()}")
    except KeyboardInterrupt:
        pass
    except (LocalServerError, ValueError) as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    _main()
