import asyncio
import contextlib
import gzip
import socket
import ssl
import subprocess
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
    Retry,
    Store,
    TransportError,
)
from memorylayer_client.aiohttp import AiohttpTransport
from tests.support import ONCE, free_port, gather, numbered

pytestmark = pytest.mark.anyio
both_kinds = pytest.mark.parametrize("kind", [HttpTransport, AiohttpTransport])

KEY = "sk-very-secret-key"


class Handler(BaseHTTPRequestHandler):
    """Gives the replies that MemoryLayer never would."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append(self.headers)
        self.server.lines.append((self.path, self.client_address[1]))
        status, headers, body = 200, {"Set-Cookie": "user=alice"}, b"{}"
        if "/hang-up" in self.path:
            self.close_connection = True
            return
        if "/trickle" in self.path:
            self.close_connection = True
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
                while self.wfile.write(b" "):
                    time.sleep(0.01)
            return
        if "/stalls" in self.path:
            if "/late" in self.path:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
            return
        if "/drips" in self.path:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 15\r\n\r\n")
            for _ in range(15):
                time.sleep(0.1)
                self.wfile.write(b".")
            return
        if "/sips" in self.path:
            for _ in range(15):
                time.sleep(0.1)
                self.rfile.read(1_000_000)
        if "/goodbye" in self.path:
            self.close_connection = True
        if self.command == "CONNECT" or "/needs-proxy-login" in self.path:
            status = 407
        elif "/unauthorized" in self.path:
            status = 401
        elif "/slow" in self.path:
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

    do_CONNECT = do_DELETE = do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lines, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["ours", "aiohttp", "httpx", "httpx2"])
async def connect(request, anyio_backend):
    """Makes transports on our own connections, or on a caller's client."""
    if request.param in ("ours", "aiohttp"):
        yield HttpTransport if request.param == "ours" else AiohttpTransport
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


@pytest.mark.parametrize(("keys", "sent"), [("aab", "a"), ("abc", "ab")])
async def test_after_a_401_a_new_key_is_tried_once(peer, connect, keys, sent):
    async def next_key():
        return next(remaining)

    remaining = iter(keys)
    async with connect(peer.url, api_key=next_key) as transport:
        assert (await transport.send(Request("GET", "/unauthorized"))).status == 401
    assert [seen["Authorization"] for seen in peer.seen] == [f"Bearer {key}" for key in sent]


async def test_a_trickling_reply_and_a_hanging_key_function_meet_a_deadline(peer, connect):
    async with connect(peer.url, timeout=0.25) as transport:
        with pytest.raises(TransportError, match=r"within 1 s|Timeout") as caught:
            await transport.send(Request("GET", "/trickle"))
    assert (caught.value.maybe_delivered, caught.value.permanent) == (True, False)
    async with connect(peer.url, timeout=0.01, api_key=anyio.sleep_forever) as transport:
        with pytest.raises(TransportError, match="api_key function gave no key") as caught:
            await transport.send(Request("GET", "/"))
    assert (caught.value.maybe_delivered, caught.value.permanent) == (False, False)


@both_kinds
async def test_each_request_times_out_by_its_own_silence(peer, kind):
    async def stall(path):
        with pytest.raises(TransportError, match="Timeout") as caught:
            await transport.send(Request("GET", path))
        assert (caught.value.maybe_delivered, caught.value.permanent) == (True, False)

    async with kind(peer.url, timeout=1) as transport:
        slow, _ = await gather(transport.send(Request("GET", "/drips")), stall("/stalls"))
    assert slow.body == b"." * 15
    async with kind(peer.url, timeout=0.25) as transport:
        await stall("/stalls")
        await stall("/stalls/late")


async def test_aiohttp_lets_a_large_body_take_longer_than_the_timeout(peer):
    async with AiohttpTransport(peer.url, timeout=1) as transport:
        response = await transport.send(Request("POST", "/sips", body=b"." * 15_000_000))
    assert response.status == 200


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/stalls", "no reply began within 0.5 s"),
        ("/stalls/late", "the reply paused for 0.5 s"),
        ("/trickle", "no whole reply within 2 s"),
    ],
)
async def test_aiohttp_says_which_time_ran_out(peer, path, reason):
    async with AiohttpTransport(peer.url, timeout=0.5) as transport:
        with pytest.raises(TransportError, match=f"{reason}$"):
            await transport.send(Request("GET", path))


@both_kinds
@pytest.mark.filterwarnings("error:Sending a large body")
async def test_an_upload_that_is_never_read_leaves_no_socket_open(kind, caplog):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        async with kind(f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.25) as transport:
            connections = (await transport._pools.current()).connections
            with pytest.raises(TransportError, match=r"Timeout|no whole reply within 1 s"):
                await transport.send(Request("POST", "/", body=b"." * 20_000_000))
            await anyio.sleep(0.05)
            assert connections.sockets() == []
    assert not caplog.records


@both_kinds
async def test_a_connection_that_is_never_accepted_has_delivered_nothing(kind):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address):
            async with kind(f"http://127.0.0.1:{address[1]}", timeout=0.5) as transport:
                with pytest.raises(TransportError, match=r"Connect.*Timeout") as caught:
                    await transport.send(Request("GET", "/"))
    assert (caught.value.maybe_delivered, caught.value.permanent) == (False, False)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_connection_that_the_server_closed_is_not_used_again(peer):
    async with HttpTransport(peer.url) as transport:
        for path in ("/", "/goodbye", "/"):
            assert (await transport.send(Request("GET", path))).status == 200
            await anyio.sleep(0.2)
    first, second, third = (port for _, port in peer.lines)
    assert first == second != third


@both_kinds
async def test_a_delete_is_sent_once_and_no_cookie_is_kept(peer, kind):
    async with kind(peer.url.replace("127.0.0.1", "localhost")) as transport:
        await transport.send(Request("GET", "/"))
        with pytest.raises(TransportError):
            await transport.send(Request("DELETE", "/hang-up"))
    assert [seen["Cookie"] for seen in peer.seen] == [None, None]


@both_kinds
async def test_closing_lets_a_request_in_flight_finish(peer, kind):
    async def close():
        while not peer.seen:
            await anyio.sleep(0.01)
        await transport.aclose()

    transport = kind(peer.url)
    response, _ = await gather(transport.send(Request("GET", "/slow")), close())
    assert response.status == 200


@both_kinds
async def test_a_retrys_log_line_gives_the_cause(kind, caplog):
    async with kind(f"http://127.0.0.1:{free_port()}") as transport:
        with pytest.raises(TransportError):
            await Store(transport, workspace="w", retry=Retry(attempts=2)).get_thread("t")
    assert "Connection refused); retrying" in caplog.text


@both_kinds
async def test_an_unknown_certificate_is_a_permanent_failure(peer, kind, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    peer.socket = context.wrap_socket(peer.socket, server_side=True)
    url = peer.url.replace("http", "https")
    async with kind(url, trust_env=False) as transport:
        with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            await transport.send(Request("GET", "/"))
    assert (caught.value.maybe_delivered, caught.value.permanent) == (False, True)
    async with kind(url, verify=ssl.create_default_context(cafile=certificate)) as transport:
        assert (await transport.send(Request("GET", "/"))).status == 200


async def test_a_library_that_patches_httpx_sees_the_requests(peer, monkeypatch):
    async def mocked(self, request):
        return httpx.Response(200, text=request.url.path)

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", mocked)
    async with HttpTransport(peer.url) as transport:
        assert (await transport.send(Request("GET", "/v1"))).body == b"/v1"


@pytest.mark.parametrize("option", ["verify", "trust_env"])
def test_an_option_that_a_callers_client_would_ignore_is_refused(option):
    with pytest.raises(ValueError, match=f"{option}.*client="):
        HttpTransport("http://127.0.0.1", client=httpx.AsyncClient(), **{option: False})


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_aiohttp_on_trio_says_what_to_use_instead(peer):
    with pytest.raises(TransportError, match="needs asyncio; use HttpTransport"):
        await AiohttpTransport(peer.url).send(Request("GET", "/"))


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
            assert f"{path}: _" not in str(caught.value)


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


@both_kinds
@pytest.mark.parametrize(
    ("no_proxy", "trust_env", "proxied"),
    [
        ("other", True, True),
        ("other", False, False),
        ("127.0.0.1", True, False),
        ("other, 127.0.0.1/32", True, False),
        ("127.0.0.0/8", True, False),
        ("127.0.0.2/32", True, True),
        ("other,*", True, False),
        ("http://127.0.0.1", True, False),
        ("https://127.0.0.1", True, True),
    ],
)
async def test_the_environments_proxy_is_used_as_httpx_would(
    peer, monkeypatch, kind, no_proxy, trust_env, proxied
):
    monkeypatch.setenv("http_proxy", peer.url)
    monkeypatch.setenv("no_proxy", no_proxy)
    async with kind(peer.url, trust_env=trust_env) as transport:
        await transport.send(Request("GET", "/v1"))
    assert [path for path, _ in peer.lines] == [f"{peer.url}/v1" if proxied else "/v1"]


@both_kinds
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_wants_a_login_is_asked_once_and_named(peer, monkeypatch, kind, scheme):
    monkeypatch.setenv(f"{scheme}_proxy", peer.url.replace("//", f"//bob:{KEY}@"))
    monkeypatch.setenv("no_proxy", "other")
    async with kind(f"{scheme}://127.0.0.1:{peer.server_port}/needs-proxy-login") as transport:
        with pytest.raises((TransportError, APIError), match="407") as caught:
            await Store(transport, workspace="w").load_history("t")
    assert f"the proxy in {scheme.upper()}_PROXY" in str(caught.value)
    assert KEY not in "".join(traceback.format_exception(caught.value))
    assert [seen["Proxy-Authorization"][:5] for seen in peer.seen] == ["Basic"]


async def test_a_connection_is_reused_but_not_near_the_servers_idle_limit(peer):
    async def ports(kind):
        async with kind(peer.url) as transport:
            for pause in (0, 3.2, 0):
                await transport.send(Request("GET", f"/{kind.__name__}"))
                await anyio.sleep(pause)
        return [port for path, port in peer.lines if path == f"/{kind.__name__}"]

    for first, second, third in await gather(ports(HttpTransport), ports(AiohttpTransport)):
        assert first == second != third


@both_kinds
async def test_from_env_and_a_closed_transport(peer, monkeypatch, kind):
    monkeypatch.delenv("MEMORYLAYER_URL", raising=False)
    with pytest.raises(ValueError, match="MEMORYLAYER_URL"):
        kind.from_env()
    monkeypatch.setenv("MEMORYLAYER_URL", peer.url)
    monkeypatch.setenv("MEMORYLAYER_API_KEY", KEY)
    async with kind.from_env() as transport:
        await transport.send(Request("GET", "/"))
    assert peer.seen[0]["Authorization"] == f"Bearer {KEY}"
    with pytest.raises(TransportError, match="closed"):
        await Store(transport, workspace="w").load_history("t")


@pytest.mark.parametrize("url", ["", "localhost:61001", "ftp://host", "http://", "http://h/?a=1"])
def test_a_bad_base_url_is_refused(url):
    with pytest.raises(ValueError, match="base_url"):
        HttpTransport(url)


@pytest.mark.parametrize(
    ("anyio_backend", "kind", "way"),
    [
        ("asyncio", HttpTransport, "wait_for"),
        ("asyncio", HttpTransport, "scope"),
        ("trio", HttpTransport, "scope"),
        ("asyncio", AiohttpTransport, "wait_for"),
        ("asyncio", AiohttpTransport, "scope"),
    ],
)
async def test_a_storm_of_cancellations_leaves_every_connection_usable(
    server, new_store, kind, way
):
    async def cancel_loads(number):
        for attempt in range(40):
            limit = 0.0005 * ((number + attempt) % 20)
            with contextlib.suppress(TimeoutError):
                if way == "wait_for":
                    await asyncio.wait_for(store.load_history("t"), limit)
                else:
                    with anyio.fail_after(limit):
                        await store.load_history("t")

    async with kind(server.url, max_connections=4, timeout=None) as few:
        store = new_store(few, retry=ONCE)
        await store.save_history("t", numbered(2))
        await gather(*map(cancel_loads, range(30)))
        assert (await few._pools.current())._slots.value == 4
        with anyio.fail_after(60):
            loads = await gather(*[store.load_history("t") for _ in range(8)])
    assert [len(load) for load in loads] == [2] * 8


@pytest.mark.parametrize(
    ("anyio_backend", "kind"),
    [("asyncio", HttpTransport), ("trio", HttpTransport), ("asyncio", AiohttpTransport)],
)
async def test_hundreds_of_loads_at_once_all_succeed(server, new_store, kind):
    async with kind(server.url) as transport:
        store, sent = new_store(transport, retry=ONCE), numbered(2)
        await store.save_history("t", sent)
        assert await gather(*[store.load_history("t") for _ in range(300)]) == [sent] * 300
