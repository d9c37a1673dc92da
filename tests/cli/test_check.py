import socket

import pytest

from memorylayer_client._cli.checking import check
from memorylayer_client._cli.target import CommandError, Target
from memorylayer_client._cli.terminal import Terminal
from tests.support import Scripted, reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def closed_url():
    """The address of a port that is ours, and takes no connection."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{ours.getsockname()[1]}"


@pytest.mark.both_editions
async def test_a_sound_set_up_passes_and_its_key_is_not_shown(cli, monkeypatch):
    monkeypatch.setenv("MEMORYLAYER_API_KEY", "the-secret-key")
    out = (await cli("check")).out
    parts = [text.split()[1] for text in out.splitlines()]
    assert parts == ["server", "key", "workspace", "version", "identity"]
    assert "the-secret-key" not in out


@pytest.mark.sqlite_only("the stand-in's balancer does not answer a TLS greeting")
async def test_a_wrong_address_is_named(cli, server, closed_url, monkeypatch):
    for url, finding in {
        "": "set MEMORYLAYER_URL",
        "localhost:61001": "MEMORYLAYER_URL must look like http://host:port",
        closed_url: "no server answers",
        server.url.replace("http", "https"): "TLS fails",
        f"{server.url}/v1": "MEMORYLAYER_URL is not the root",
    }.items():
        monkeypatch.setenv("MEMORYLAYER_URL", url)
        assert finding in (await cli("check", status=1)).err


async def test_a_dead_proxy_is_named(cli, closed_url, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", closed_url)
    assert "through the proxy in HTTP_PROXY" in (await cli("check", status=1)).err


@pytest.mark.parametrize(
    ("replies", "finding"),
    [
        ([reply(401, {})], "the server wants a key"),
        ([reply(403, {})], "may not read the workspace"),
        ([reply(407, {})], "the proxy wants credentials"),
        ([reply(502, b"Bad Gateway")], "is down or overloaded"),
        ([reply(200, b"<html>")], "is not the root"),
        ([reply(200, {"threads": []}), reply(404, {"detail": "Not Found"})], "older than 0.2"),
    ],
)
async def test_a_refusal_is_explained(replies, finding):
    with pytest.raises(CommandError, match=finding):
        await check(Target(Scripted(*replies), "w"), Terminal())
