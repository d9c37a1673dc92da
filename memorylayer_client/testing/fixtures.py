"""Pytest fixtures that give each test a fresh workspace on a real server.

Turn them on in the root `conftest.py`. They need the `[server]` extra.

    pytest_plugins = ["memorylayer_client.testing.fixtures"]

The fixtures are synchronous, so they serve plain tests and those of any async plugin. The server
starts when a test first needs it. Under pytest-xdist, each worker has a server of its own.

From the moment that pytest loads this plugin, `MEMORYLAYER_URL` names the test server, and
`MEMORYLAYER_API_KEY` is empty. An application that calls `HttpTransport.from_env()` therefore
reaches the test server, even if it does so on import, and never the one that the shell had named.
"""

import contextlib
import gc
import os
import socket
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .._memory.recaller import Recaller
from .._store import Store
from .._transport.direct import DirectTransport
from .._transport.http import HttpTransport
from .._transport.protocol import Authority
from ..local import LocalServer, LocalServerError

__all__ = [
    "memorylayer_authority",
    "memorylayer_recaller",
    "memorylayer_server",
    "memorylayer_server_options",
    "memorylayer_store",
    "memorylayer_transport",
    "memorylayer_workspace",
]

_HOST = "127.0.0.1"
_RESERVED_PORT = pytest.StashKey[socket.socket]()


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # This is the only hook that runs before pytest imports the next conftest.py, and with it
    # perhaps the application.
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)
    _refuse_existing_transports()
    # The socket does not listen. It keeps the port for the server, which may never be needed.
    reserved = config.stash[_RESERVED_PORT] = socket.socket()
    config.add_cleanup(reserved.close)
    reserved.bind((_HOST, 0))
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv("MEMORYLAYER_URL", f"http://{_HOST}:{reserved.getsockname()[1]}")
    # `load_dotenv()` would fill in a variable that is missing, but it leaves an empty one alone.
    environment.setenv("MEMORYLAYER_API_KEY", "")
    if proxies := urllib.request.getproxies_environment():
        exempt = proxies.get("no")
        environment.setenv("no_proxy", f"{exempt},{_HOST}" if exempt else _HOST)


def _refuse_existing_transports() -> None:
    """Stop the run if the application has read the shell's `MEMORYLAYER_URL` already."""
    if not os.environ.get("MEMORYLAYER_URL"):
        return
    with contextlib.suppress(ValueError):
        url = HttpTransport.from_env().base_url
        gc.collect()
        for thing in gc.get_objects():
            if DirectTransport in type(thing).__mro__ and thing.base_url == url:
                raise pytest.UsageError(
                    f"{thing!r} was made before pytest loaded {__name__}, so tests could reach "
                    "that server. Import your application inside a fixture or a test module, or "
                    f'load the plugin first with addopts = "-p {__name__}"'
                )


@pytest.fixture(scope="session")
def memorylayer_server_options() -> dict[str, Any]:
    """Arguments for `LocalServer`, other than `port`. Override this fixture to give some."""
    return {}


@pytest.fixture(scope="session")
def memorylayer_server(
    memorylayer_server_options: dict[str, Any],
    pytestconfig: pytest.Config,
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[LocalServer]:
    """The session's server. Its database and `server.log` stay in pytest's temporary folder."""
    with pytestconfig.stash[_RESERVED_PORT] as reserved:
        port = reserved.getsockname()[1]
    options = {"data_dir": tmp_path_factory.mktemp("memorylayer"), **memorylayer_server_options}
    with contextlib.ExitStack() as running:
        try:
            server = running.enter_context(LocalServer(port=port, **options))
        except LocalServerError as error:
            raise pytest.fail.Exception(f"MemoryLayer: {error}", pytrace=False) from None
        yield server


class _SessionTransport(HttpTransport):
    async def aclose(self) -> None:
        """Stay open for the next test. Each event loop closes its own connections as it ends."""


@pytest.fixture(scope="session")
def memorylayer_transport(memorylayer_server: LocalServer) -> HttpTransport:
    """A transport to the test server. It works on any event loop, and closing it has no effect."""
    return _SessionTransport(memorylayer_server.url, trust_env=False)


@pytest.fixture
def memorylayer_workspace(memorylayer_server: LocalServer) -> Iterator[str]:
    """The name of an empty workspace for this test. `MEMORYLAYER_WORKSPACE` holds it meanwhile."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("MEMORYLAYER_WORKSPACE", name)
        # Something may have overwritten these since, such as `load_dotenv(override=True)`.
        environment.setenv("MEMORYLAYER_URL", memorylayer_server.url)
        environment.setenv("MEMORYLAYER_API_KEY", "")
        yield name


@pytest.fixture
def memorylayer_store(memorylayer_transport: HttpTransport, memorylayer_workspace: str) -> Store:
    """A `Store` for this test's workspace, with no user."""
    return Store(memorylayer_transport, workspace=memorylayer_workspace)


@pytest.fixture
def memorylayer_recaller(
    memorylayer_transport: HttpTransport, memorylayer_workspace: str
) -> Recaller:
    """A `Recaller` for this test's workspace, with no user."""
    return Recaller(memorylayer_transport, workspace=memorylayer_workspace)


@pytest.fixture
def memorylayer_authority(memorylayer_workspace: str) -> Callable[[str], Authority]:
    """A function that takes a name, and returns the `Authority` to act as that user.

    The user's id is the name followed by this test's workspace. Each test thus has users of its
    own, and also finds their threads with `ownership="user"` empty.
    """

    def authority(name: str) -> Authority:
        return Authority(grant_id="test", subject_id=f"{name}-{memorylayer_workspace}")

    return authority
