"""The real MemoryLayer server as a child process, for development and tests.

`python -m memorylayer_client.local` keeps one running.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import anyio

from ._errors import MemoryLayerError, TransportError
from ._transport.http import HttpTransport
from ._transport.protocol import Request

__all__ = ["LocalServer", "LocalServerError"]

_HOST = "127.0.0.1"
# A data route, because /health says OK even when the database is unusable.
_PROBE = Request("GET", "/v1/workspaces", headers={"X-Auth-Tenant-ID": "_default"})


class LocalServerError(MemoryLayerError):
    """The server did not start. The message ends with the last lines of its log."""


class LocalServer:
    """Runs `memorylayer-server` on loopback for the length of an `async with` block.

    Data and `server.log` go to `data_dir`, or else to a folder that is removed afterwards.
    `python` is an interpreter that has the `[server]` extra, by default this one. The server's
    settings come from `env` alone: inherited `MEMORYLAYER_*` and `AETHER_*` variables are dropped.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        python: str | os.PathLike[str] | None = None,
        port: int = 0,
        env: Mapping[str, str] | None = None,
        startup_timeout: float = 60.0,
    ) -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {port}")
        self._data_dir = data_dir
        self._python = os.fspath(python or sys.executable)
        self._wanted_port = self._port = port
        self._env = dict(env or {})
        self._startup_timeout = startup_timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.AsyncExitStack()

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
            raise LocalServerError("the server is not running; use `async with LocalServer()`")
        return self._process

    async def __aenter__(self) -> Self:
        if self._process is not None:
            raise LocalServerError("this server is running already")
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                given = self._data_dir or cleanup.enter_context(tempfile.TemporaryDirectory())
                log = self._spawn(Path(given).expanduser().resolve())
            except OSError as error:
                raise LocalServerError(f"the server could not be started: {error}") from error
            cleanup.push_async_callback(self._stop)
            if problem := await self._wait_until_ready():
                tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
                raise LocalServerError(f"the server {problem}. Its log ends:\n{tail}")
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._cleanup.aclose()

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
        command = [self._python, "-P", str(Path(__file__).with_name("_server_main.py"))]
        log = folder / "server.log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "serve", "--host", _HOST, "--port", str(self._port)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env | self._env,
            )
        return log

    async def _wait_until_ready(self) -> str | None:
        async with HttpTransport(self.url, trust_env=False) as transport:
            with anyio.move_on_after(self._startup_timeout):
                while (status := self._running().poll()) is None:
                    with contextlib.suppress(TransportError):
                        if (await transport.send(_PROBE)).status == 200:
                            return None
                    await anyio.sleep(0.1)
                return f"exited with status {status}"
        return f"was not ready after {self._startup_timeout:g} s"

    async def _stop(self) -> None:
        process, self._process = self._running(), None
        process.terminate()
        try:
            with anyio.move_on_after(10, shield=True):
                while process.poll() is None:
                    await anyio.sleep(0.02)
        finally:
            with process:
                process.kill()


async def _serve() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m memorylayer_client.local", description="Run MemoryLayer on loopback."
    )
    parser.add_argument("--data-dir", help="where to keep the data (default: a temporary folder)")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--python", help="an interpreter that has the [server] extra")
    async with LocalServer(**vars(parser.parse_args())) as server:
        print(f"MEMORYLAYER_URL={server.url}", flush=True)
        while server._running().poll() is None:
            await anyio.sleep(0.2)
        raise LocalServerError("the server exited")


if __name__ == "__main__":
    import signal

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        anyio.run(_serve)
    except KeyboardInterrupt:
        pass
    except (LocalServerError, ValueError) as failure:
        sys.exit(str(failure))
