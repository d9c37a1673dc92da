"""The front doors that the contract is run through."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import anyio
import pytest
from scitrera_aether_client import AsyncServiceClient

from memorylayer_client import HttpTransport, Request, TransportError
from memorylayer_client.aether import AetherTransport
from memorylayer_client.aiohttp import AiohttpTransport
from tests.support import free_port, local_server, serving

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def relay():
    command = [sys.executable, HERE / "aether_relay.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"127.0.0.1:{int(process.stdout.readline())}"


@pytest.fixture(scope="session")
def guarded_server(relay):
    """A server that takes its callers' identity from the front door."""
    env = {
        "MEMORYLAYER_AUTHENTICATION_SERVICE": "aether",
        "MEMORYLAYER_AETHER_SERVICE_CONNECTION": "aether-service",
        "MEMORYLAYER_AETHER_LIVENESS_ENABLED": "false",
        "AETHER_GATEWAY_ADDR": relay,
        "AETHER_AUTH": "none",
        "SCITRERA_TENANT": "acme",
    }
    with local_server(env=env, users=False) as server:
        yield server


@pytest.fixture(scope="session")
def nginx(request, tmp_path_factory):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        pytest.skip("nginx is not installed")
    upstream = request.getfixturevalue("guarded_server").url
    port, folder = free_port(), tmp_path_factory.mktemp("nginx")
    config, address = folder / "nginx.conf", f"127.0.0.1:{port}"
    config.write_text((HERE / "nginx.conf").read_text().replace("ADDRESS", address))
    sample = (HERE.parent.parent / "examples" / "nginx.conf").read_text()
    sample = sample.replace("127.0.0.1:8080", address).replace("http://127.0.0.1:61001", upstream)
    (folder / "sample.conf").write_text(sample.replace("_default", "acme"))
    (folder / "memorylayer-tokens.map").write_text(
        "".join(f'"Bearer token-of-{name}" {name};' for name in ("alice", "bob", "worker"))
    )
    (folder / "memorylayer-grants.map").write_text(
        "".join(f'"worker grant-for-{name}" "user {name}";' for name in ("alice", "bob"))
    )
    with serving([program, "-p", config.parent, "-c", config, "-e", "stderr"], port) as url:
        yield url


@contextlib.asynccontextmanager
async def connected_client(relay):
    def handle(loop, context):
        # gRPC's one poller may still hold events for the loop of the test before.
        if str(context.get("exception")) != "Event loop is closed":
            report(loop, context)

    report = asyncio.get_running_loop().get_exception_handler()
    asyncio.get_running_loop().set_exception_handler(handle)
    client = AsyncServiceClient("tests", uuid.uuid4().hex)
    await client.connect(relay)
    try:
        with anyio.fail_after(60):
            while True:
                with contextlib.suppress(TransportError):
                    await AetherTransport(client).send(Request("GET", "/v1/workspaces"))
                    break
                await anyio.sleep(0.1)
        yield client
    finally:
        await client.close()
        await anyio.sleep(0.05)


@pytest.fixture
async def aether_client(relay, guarded_server, anyio_backend):
    async with connected_client(relay) as client:
        yield client


@pytest.fixture
def opened_door(request, door):
    if door == "aether":
        request.getfixturevalue("guarded_server")
        return aether_door(request.getfixturevalue("relay"))
    if door.endswith("nginx"):
        kind = AiohttpTransport if door == "aiohttp-nginx" else HttpTransport
        return kind(f"{request.getfixturevalue('nginx')}/memory", api_key="token-of-worker")
    kind = AiohttpTransport if door == "aiohttp" else HttpTransport
    return kind(request.getfixturevalue("server").url)


@contextlib.asynccontextmanager
async def aether_door(relay):
    async with connected_client(relay) as client:
        yield AetherTransport(client)


@pytest.fixture
async def transport(opened_door, anyio_backend):
    async with opened_door as opened:
        yield opened
