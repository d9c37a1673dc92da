"""Runs pytest on a user's project, with the fixtures turned on."""

import os
import socket
import subprocess
import sys
import venv

import pytest

from tests.support import SERVER_PYTHON

PLUGIN = "memorylayer_client.testing.fixtures"
APP = """
from memorylayer_client import HttpTransport, Store

store = Store(HttpTransport.from_env(), workspace="support")
"""
CONFTEST = """
import pytest

pytest_plugins = [{plugin!r}]

@pytest.fixture(scope="session")
def memorylayer_server_options():
    return {{"python": {python!r}, "startup_timeout": 180}}
"""
TESTS = """
import asyncio
import os

import pytest

import app
from memorylayer_client import ChatMessage, HttpTransport, Retry, Store, TransportError

HELLO = ChatMessage.user("Hello", id="hello")

def test_no_server_is_reached_until_a_test_asks_for_one():
    store = Store(HttpTransport.from_env(), workspace="support", retry=Retry(attempts=1))
    with pytest.raises(TransportError):
        asyncio.run(store.ping())

@pytest.mark.anyio
@pytest.mark.parametrize("again", range(2))
async def test_a_workspace_starts_empty(memorylayer_store, memorylayer_recaller, again):
    assert await memorylayer_store.load_history("t") == []
    assert await memorylayer_recaller.recall("tea") == []
    await memorylayer_store.append_messages("t", [HELLO])
    await memorylayer_recaller.remember("I like tea")
    assert await memorylayer_store.load_history("t") == [HELLO]
    assert len(await memorylayer_recaller.recall("tea")) == 1

@pytest.mark.anyio
async def test_a_users_home_starts_empty_and_is_private(
    memorylayer_transport, memorylayer_workspace, memorylayer_authority
):
    async with memorylayer_transport as transport:
        home = Store(transport, workspace=memorylayer_workspace, ownership="user")
        alice, again, bob = (
            home.using(authority=memorylayer_authority(name)) for name in ("alice", "alice", "bob")
        )
        assert await alice.load_history("t") == []
        await alice.append_messages("t", [HELLO])
        assert [await again.load_history("t"), await bob.load_history("t")] == [[HELLO], []]

def test_an_app_that_read_the_environment_on_import_is_served(memorylayer_store):
    assert os.environ["MEMORYLAYER_API_KEY"] == ""
    store = app.store.using(workspace=os.environ["MEMORYLAYER_WORKSPACE"])
    asyncio.run(store.append_messages("t", [HELLO]))
    assert asyncio.run(memorylayer_store.load_history("t")) == [HELLO]
"""


@pytest.fixture
def run_pytest(tmp_path):
    """Runs a project in a shell that names a server and a proxy, neither of which may be called."""

    def run(files, *options):
        for name, text in {"app.py": APP, "pytest.ini": "[pytest]", **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-m", "pytest", "-q", "-p", "anyio.pytest_plugin", *options]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    with socket.create_server(("127.0.0.1", 0)) as forbidden:
        url = f"http://127.0.0.1:{forbidden.getsockname()[1]}"
        env = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
        env |= {"MEMORYLAYER_URL": url, "MEMORYLAYER_API_KEY": "production"}
        env |= {"http_proxy": url, "no_proxy": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        yield run
        forbidden.setblocking(False)
        with pytest.raises(BlockingIOError):
            forbidden.accept()


def test_a_users_tests_each_get_a_fresh_workspace_on_the_test_server(run_pytest):
    files = {
        "conftest.py": CONFTEST.format(plugin=PLUGIN, python=SERVER_PYTHON),
        "tests/conftest.py": "import app",
        "tests/test_app.py": TESTS,
    }
    result = run_pytest(files, "-Werror")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert "8 passed" in result.stdout


def test_an_app_that_has_the_shells_server_already_stops_the_run(run_pytest):
    files = {
        "conftest.py": f"import app\npytest_plugins = [{PLUGIN!r}]",
        "test_app.py": "def test_nothing(): pass",
    }
    result = run_pytest(files)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"-p {PLUGIN}" in result.stderr
    assert run_pytest(files, "-p", PLUGIN).returncode == 0


def test_a_missing_server_extra_is_named(run_pytest, tmp_path_factory):
    venv.create(bare := tmp_path_factory.mktemp("bare"))
    files = {
        "conftest.py": CONFTEST.format(plugin=PLUGIN, python=str(bare / "bin" / "python")),
        "test_app.py": "def test_nothing(memorylayer_store): pass",
    }
    advice = "[server]" if sys.version_info >= (3, 12) else "Python 3.12"
    output = run_pytest(files).stdout
    assert advice in output
    assert "Traceback" not in output
