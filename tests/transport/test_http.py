import asyncio
import contextlib
import gzip
import socket
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import httpx
import pytest

from memorylayer_client import (
    APIError,
    Authority,
    HttpTransport,
    ReplyTooLargeError,
    Request,
    Store,
    TransportError,
)
from tests.support import ONCE, gather, numbered

pytestmark = pytest.mark.anyio
both_backends = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])

KEY = "sk-very-secret-key"


class Handler(BaseHTTPRequestHandler):
    """Gives the replies that MemoryLayer never would."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append(self.headers)
        self.server.lines.append((self.path, self.client_address[1]))
        status, headers, body = 200, {}, b"{}"
        if "/hang-up" in self.path:
            self.close_connection = True
            return
        if "/slow" in self.path:
            time.sleep(0.5)
        elif "/moved" in self.path:
            status, headers = 307, {"Location": "/elsewhere"}
        elif "/echo" in self.path:
            status, body = 400, self.headers["Authorization"].encode()
        elif "/bomb" in self.path:
            headers, body = {"Content-Encoding": "gzip"}, gzip.compress(b"0" * 100_000)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        with contextlib.suppress(OSError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lines, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["ours", "httpx", "httpx2"])
async def connect(request, anyio_backend):
    """Makes transports on our own connections, or on a caller's client."""
    if request.param == "ours":
        yield HttpTransport
        return
    async with pytest.importorskip(request.param).AsyncClient(follow_redirects=True) as client:
        yield lambda url, **options: HttpTransport(url, client=client, **options)
        assert not client.is_closed


async def test_the_prefix_key_headers_and_authority_are_sent(peer, connect):
    authority = Authority(grant_id="g1", subject_id="alice")
    async with connect(f"{peer.url}/ml/", api_key=f"{KEY}\n", headers={"X-Team": "a"}) as transport:
        await transport.send(Request("GET", "/v1/a%23b", query=(("q", "&é"),), authority=authority))
    assert peer.lines[0][0] == "/ml/v1/a%23b?q=%26%C3%A9"
    assert {
        "authorization": f"Bearer {KEY}",
        "x-team": "a",
        "x-aether-authority-mode": "on_behalf_of",
        "x-aether-grant-id": "g1",
        "x-aether-subject-type": "user",
        "x-aether-subject-id": "alice",
    }.items() <= {name.lower(): value for name, value in peer.seen[0].items()}.items()


async def test_a_callers_client_keeps_its_own_parameters_and_timeout(peer):
    async with httpx.AsyncClient(params={"route": "eu"}, timeout=0.1) as client:
        with pytest.raises(TransportError, match="ReadTimeout"):
            request = Request("GET", "/slow", query=(("workspace_id", "w"),))
            await HttpTransport(peer.url, client=client).send(request)
    assert peer.lines[0][0] == "/slow?route=eu&workspace_id=w"


async def test_a_rotating_key_is_fetched_for_each_request(peer):
    async def next_key():
        return keys.pop(0)

    keys = ["one", "two"]
    async with HttpTransport(peer.url, api_key=next_key) as transport:
        for _ in range(2):
            await transport.send(Request("GET", "/"))
        with pytest.raises(TransportError, match="api_key function") as caught:
            await transport.send(Request("GET", "/"))
    assert [seen["Authorization"] for seen in peer.seen] == ["Bearer one", "Bearer two"]
    assert not caught.value.maybe_delivered


async def test_a_redirect_is_not_followed(peer, connect):
    async with connect(f"{peer.url}/moved", api_key=KEY) as transport:
        with pytest.raises(APIError, match=r"307.*not followed"):
            await Store(transport, workspace="w").load_history("t")
    assert len(peer.seen) == 1


async def test_a_failure_says_whether_the_request_may_have_run(peer, connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for url, path, verdict in [
            (refusing, "/", False),
            (peer.url, "/hang-up", True),
            (peer.url, "/slow", True),
        ]:
            async with connect(url, timeout=0.2) as transport:
                with pytest.raises(TransportError) as caught:
                    await transport.send(Request("GET", path))
            assert (caught.value.maybe_delivered, caught.value.permanent) == (verdict, False)


async def test_the_reply_cap_counts_decompressed_bytes(peer, connect):
    async with connect(peer.url, max_reply_bytes=10_000) as transport:
        with pytest.raises(ReplyTooLargeError, match="max_reply_bytes"):
            await transport.send(Request("GET", "/bomb"))
        assert (await transport.send(Request("GET", "/"))).body == b"{}"


async def test_secrets_stay_out_of_reprs_and_errors(peer):
    url = peer.url.replace("//", f"//bob:{KEY}@")
    async with (
        HttpTransport(url) as basic,
        HttpTransport(f"{peer.url}/echo", api_key=KEY) as bearer,
    ):
        await basic.send(Request("GET", "/"))
        assert peer.seen[0]["Authorization"].startswith("Basic ")
        with pytest.raises(APIError) as echoed:
            await Store(bearer, workspace="w").load_history("t")
    with pytest.raises(ValueError, match="authorization") as refused:
        HttpTransport(peer.url, api_key=f"{KEY}\r\nX: y")
    request = Request(
        "GET", "/", headers={"a": KEY}, authority=Authority(grant_id=KEY, subject_id="s")
    )
    errors = [traceback.format_exception(caught.value) for caught in (echoed, refused)]
    assert KEY not in repr([basic, bearer, request, errors])


async def test_the_environments_proxy_is_used_as_httpx_would(peer, server, monkeypatch):
    monkeypatch.setenv("http_proxy", peer.url)
    for no_proxy, trust_env in [("other", True), ("127.0.0.1", True), ("other", False)]:
        monkeypatch.setenv("no_proxy", no_proxy)
        async with HttpTransport(server.url, trust_env=trust_env) as transport:
            await transport.send(Request("GET", "/v1/workspaces"))
    assert [path for path, _ in peer.lines] == [f"{server.url}/v1/workspaces"]


async def test_a_connection_is_reused_but_not_near_the_servers_idle_limit(peer):
    async with HttpTransport(peer.url) as transport:
        for pause in (0, 3.2, 0):
            await transport.send(Request("GET", "/"))
            await anyio.sleep(pause)
    first, second, third = [port for _, port in peer.lines]
    assert first == second != third


async def test_from_env_and_a_closed_transport(peer, monkeypatch):
    monkeypatch.delenv("MEMORYLAYER_URL", raising=False)
    with pytest.raises(ValueError, match="MEMORYLAYER_URL"):
        HttpTransport.from_env()
    monkeypatch.setenv("MEMORYLAYER_URL", peer.url)
    monkeypatch.setenv("MEMORYLAYER_API_KEY", KEY)
    async with HttpTransport.from_env() as transport:
        await transport.send(Request("GET", "/"))
    assert peer.seen[0]["Authorization"] == f"Bearer {KEY}"
    with pytest.raises(TransportError, match="closed"):
        await Store(transport, workspace="w").load_history("t")


@pytest.mark.parametrize("url", ["", "localhost:61001", "ftp://host", "http://", "http://h/?a=1"])
def test_a_bad_base_url_is_refused(url):
    with pytest.raises(ValueError, match="base_url"):
        HttpTransport(url)


@pytest.mark.parametrize(
    ("anyio_backend", "way"), [("asyncio", "wait_for"), ("asyncio", "scope"), ("trio", "scope")]
)
async def test_a_storm_of_cancellations_leaves_every_connection_usable(server, new_store, way):
    async def cancel_loads(number):
        for attempt in range(40):
            limit = 0.0005 * ((number + attempt) % 20)
            with contextlib.suppress(TimeoutError):
                if way == "wait_for":
                    await asyncio.wait_for(store.load_history("t"), limit)
                else:
                    with anyio.fail_after(limit):
                        await store.load_history("t")

    async with HttpTransport(server.url, max_connections=4, timeout=None) as few:
        store = new_store(few, retry=ONCE)
        await store.save_history("t", numbered(2))
        await gather(*map(cancel_loads, range(30)))
        assert few._slots.value == 4
        with anyio.fail_after(60):
            loads = await gather(*[store.load_history("t") for _ in range(8)])
    assert [len(load) for load in loads] == [2] * 8


@both_backends
async def test_a_thousand_loads_at_once_all_succeed(new_store):
    store, sent = new_store(retry=ONCE), numbered(2)
    await store.save_history("t", sent)
    assert await gather(*[store.load_history("t") for _ in range(1000)]) == [sent] * 1000
