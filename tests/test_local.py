import os
import socket
import subprocess
import sys
import time
import venv

import httpx
import pytest

from memorylayer_client import Authority, HttpTransport, Store
from memorylayer_client.local import LocalServerError
from tests.support import SERVER_PYTHON, local_server, numbered

pytestmark = pytest.mark.anyio


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_server_ignores_inherited_settings_and_stops_with_its_block(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMORYLAYER_STORAGE_BACKEND", "production")
    monkeypatch.chdir(tmp_path)
    async with local_server("data") as server, HttpTransport(server.url) as transport:
        await Store(transport, workspace="w").save_history("t", numbered(1))
        pid = server.pid
        assert os.getpgid(pid) != os.getpgrp(), "Ctrl+C would stop the server first"
    assert not is_running(pid)
    assert (tmp_path / "data" / "memorylayer.db").exists()


async def test_a_failed_start_shows_the_log_and_names_the_way_out(tmp_path):
    venv.create(tmp_path)
    with pytest.raises(LocalServerError, match=r"(?s)exited.*(\[server\]|Python 3.12)"):
        await local_server(python=tmp_path / "bin" / "python").__aenter__()


async def test_a_start_that_times_out_leaves_no_child(tmp_path):
    hang = tmp_path / "hang"
    hang.write_text("#!/bin/sh\necho pid $$\nexec sleep 100\n")
    hang.chmod(0o700)
    with pytest.raises(LocalServerError, match="not ready after 1 s") as caught:
        await local_server(python=hang, startup_timeout=1).__aenter__()
    assert not is_running(int(str(caught.value).split()[-1]))


async def test_a_port_in_use_is_refused_rather_than_mistaken_for_the_server():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(LocalServerError, match="in use"),
    ):
        await local_server(port=taken.getsockname()[1]).__aenter__()


def wait_until_stopped(url):
    with pytest.raises(httpx.TransportError):
        for _ in range(600):
            httpx.get(f"{url}/v1/workspaces", verify=False)
            time.sleep(0.1)


async def test_the_command_serves_users_and_stops_when_a_script_kills_it(tmp_path):
    # A script's background job ignores SIGINT.
    script = '"$@" & read -r _; kill $!; wait $!'
    command = [sys.executable, "-m", "memorylayer_client.local", "--users"]
    command += ["--python", SERVER_PYTHON or sys.executable]
    with subprocess.Popen(
        ["sh", "-c", script, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    ) as shell:
        url = shell.stdout.readline().strip().removeprefix("MEMORYLAYER_URL=")
        async with HttpTransport(url) as transport:
            nobody = Store(transport, workspace="w")
            alice, bob = (
                nobody.using(authority=Authority(grant_id="any", subject_id=name))
                for name in ("alice", "bob")
            )
            await alice.save_history("t", sent := numbered(1))
            assert [await one.load_history("t") for one in (alice, bob, nobody)] == [sent, [], []]
        shell.stdin.close()
        assert shell.wait(60) == 0
    wait_until_stopped(url)
    assert list(tmp_path.iterdir()) == []


FORKING_PARENT = """
import os, sys
from memorylayer_client.local import LocalServer

with LocalServer(python=sys.argv[1], startup_timeout=180) as server:
    if not os.fork():
        sys.exit()  # This worker leaves the block.
    os.wait()
    if os.fork():
        print(server.url, flush=True)
    sys.stdin.read()  # This one outlives its parent.
"""


def test_a_server_outlasts_a_forked_worker_but_not_its_killed_parent(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", FORKING_PARENT, SERVER_PYTHON or sys.executable],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    ) as parent:
        url = parent.stdout.readline().strip()
        assert httpx.get(f"{url}/v1/workspaces", verify=False).status_code == 200
        assert list(tmp_path.glob("*/memorylayer.db"))
        parent.kill()
        wait_until_stopped(url)
