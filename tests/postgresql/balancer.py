"""A load balancer on loopback, which picks a replica for each request."""

import asyncio
import contextlib
import random
import re
import time

import anyio.from_thread

# Only these routes are kept in PostgreSQL. The rest is in the first replica's SQLite.
_SHARED_ROUTE = re.compile(rb"\w+ /v1/(threads|workspaces(/[^/? ]+)?[? ])")
_SUBJECT_HEADER = re.compile(rb"(?i)\r\nx-aether-subject-id:([^\r]*)")
_CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
# A replica closes a connection that has been idle for five seconds.
_REUSE_SECONDS = 1


class Balancer:
    def __init__(self, ports):
        self._ports, self._chance = ports, random.Random(0)

    @contextlib.contextmanager
    def serving(self):
        """Serve from a thread, and give the URL."""
        with anyio.from_thread.start_blocking_portal() as portal:
            listener = portal.call(asyncio.start_server, self._serve_client, "127.0.0.1", 0)
            try:
                yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            finally:
                portal.call(listener.close)

    async def _serve_client(self, requests, client):
        upstreams = {}
        ended = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        try:
            with contextlib.suppress(*ended):
                while (first := await requests.readexactly(1)).isalpha():
                    # A client sends its next request only once it has the whole reply.
                    for upstream in upstreams.values():
                        upstream.client = None
                    head = first + await requests.readuntil(b"\r\n\r\n")
                    length = _CONTENT_LENGTH.search(head)
                    body = await requests.readexactly(int(length[1]) if length else 0)
                    upstream = await self._choose(head, upstreams)
                    upstream.forward(self._forwarded(head) + body, client)
                # Such as a TLS handshake, whose head would never end.
                client.write(b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n")
        finally:
            client.close()
            for upstream in upstreams.values():
                upstream.close()

    def _forwarded(self, head):
        # The rate limit counts by this header.
        return _SUBJECT_HEADER.sub(rb"\g<0>\r\nx-aether-user-id:\1", head)

    async def _choose(self, head, upstreams):
        is_shared = _SHARED_ROUTE.match(head)
        *preferred, last = self._chance.sample(self._ports, 2) if is_shared else self._ports[:1]
        for port in preferred:
            with contextlib.suppress(ConnectionError):
                return await _connect(port, upstreams)
        return await _connect(last, upstreams)


async def _connect(port, upstreams):
    """Give the client's connection to that replica, opening one unless the last can be reused."""
    if old := upstreams.get(port):
        if old.is_reusable():
            return old
        old.close()
    loop = asyncio.get_running_loop()
    _, upstreams[port] = await loop.create_connection(_Upstream, "127.0.0.1", port)
    return upstreams[port]


class _Upstream(asyncio.Protocol):
    """A connection to a replica. It passes its reply, and its end, to the client that awaits it."""

    client = None
    _reusable_until = 0

    def connection_made(self, transport):
        self._transport = transport

    def forward(self, request, client):
        self.client, self._reusable_until = client, time.monotonic() + _REUSE_SECONDS
        self._transport.write(request)

    def data_received(self, data):
        # After an error that no route has handled, a replica hangs up without saying so.
        if data.startswith(b"HTTP/1.1 5"):
            self._reusable_until = 0
        if self.client:
            self.client.write(data)

    def connection_lost(self, error):
        if self.client:
            self.client.close()

    def is_reusable(self):
        return not self._transport.is_closing() and time.monotonic() < self._reusable_until

    def close(self):
        self.client = None
        self._transport.close()
