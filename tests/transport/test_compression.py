"""Compressed replies, from a server on loopback that sends whatever it is told to."""

import contextlib
import gzip
import itertools
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from memorylayer_client import HttpTransport, ReplyTooLargeError, Request, TransportError
from memorylayer_client.aiohttp import AiohttpTransport

pytestmark = pytest.mark.anyio

LIMIT = 100_000
EMPTY_BLOCKS = b"\x00\x00\x00\xff\xff" * 1000
GZIP_HEADER = gzip.compress(b"")[:10]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.accepted = self.headers["accept-encoding"]
        self.send_response(200)
        self.send_header("content-encoding", self.server.encoding)
        self.end_headers()
        with contextlib.suppress(OSError):
            for chunk in self.server.chunks:
                self.wfile.write(chunk)

    def log_message(self, *args):
        pass


@pytest.fixture(params=["ours", "aiohttp", "borrowed"])
async def fetch(request, anyio_backend):
    """Returns the body that a transport makes of these chunks."""

    async def get(encoding, chunks):
        peer.encoding, peer.chunks = encoding, chunks
        response = await transport.send(Request("GET", "/"))
        assert peer.accepted == "gzip"
        return response.body

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as peer:
        threading.Thread(target=peer.serve_forever, args=[0.01], daemon=True).start()
        kind = AiohttpTransport if request.param == "aiohttp" else HttpTransport
        async with httpx.AsyncClient(verify=False) as client:
            options = {"client": client} if request.param == "borrowed" else {}
            url = f"http://127.0.0.1:{peer.server_port}"
            async with kind(url, max_reply_bytes=LIMIT, **options) as transport:
                yield get
        peer.shutdown()


async def test_a_reply_is_inflated_up_to_the_limit(fetch):
    assert await fetch("gzip", [gzip.compress(b"0" * LIMIT)]) == b"0" * LIMIT
    with pytest.raises(ReplyTooLargeError):
        await fetch("gzip", [gzip.compress(b"0" * (LIMIT + 1))])


@pytest.mark.parametrize("encoding", ["gzip", "gzip, gzip"])
async def test_a_bomb_is_an_error_before_it_takes_much_memory(fetch, encoding):
    await fetch("identity", [b"{}"])
    bomb = gzip.compress(bytes(20_000_000))
    bomb = bomb if encoding == "gzip" else gzip.compress(bomb)
    tracemalloc.start()
    try:
        with pytest.raises(TransportError) as caught:
            await fetch(encoding, [bomb])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert caught.value.permanent
    assert peak < 20 * LIMIT


@pytest.mark.parametrize("start", [GZIP_HEADER, gzip.compress(b"{}")], ids=["inside", "after"])
async def test_endless_bytes_that_inflate_to_nothing_are_an_error(fetch, start):
    with pytest.raises(ReplyTooLargeError):
        await fetch("gzip", itertools.chain([start], itertools.repeat(EMPTY_BLOCKS)))


@pytest.mark.parametrize("body", [gzip.compress(b"{}")[:-4], b"{}"], ids=["cut", "plain"])
async def test_a_damaged_reply_may_be_asked_for_again(fetch, body):
    with pytest.raises(TransportError, match="gzip") as caught:
        await fetch("gzip", [body])
    assert (caught.value.maybe_delivered, caught.value.permanent) == (True, False)
