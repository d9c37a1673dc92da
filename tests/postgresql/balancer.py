"""A load balancer on loopback, which picks a replica for each request."""

import asyncio
import contextlib
import random
import re

import anyio.from_thread

# Only these routes are kept in PostgreSQL. The rest is in the first replica's SQLite.
_SHARED_ROUTE = re.compile(rb"\w+ /v1/(threads|workspaces(/[^/? ]+)?[? ])")
_SUBJECT_HEADER = re.compile(rb"(?i)\r\nx-aether-subject-id:([^\r]*)")
_CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")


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
        replica = relay = None
        ended = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(client), contextlib.suppress(*ended):
            while True:
                try:
                    first = await requests.readexactly(1)
                finally:
                    # A client sends its next request only once it has the whole reply.
                    if relay:
                        relay.cancel()
                        replica.close()
                if not first.isalpha():  # Such as a TLS handshake, whose head would never end.
                    client.write(b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n")
                    return
                head = first + await requests.readuntil(b"\r\n\r\n")
                length = _CONTENT_LENGTH.search(head)
                body = await requests.readexactly(int(length[1]) if length else 0)
                replies, replica = await self._connect(head)
                replica.write(self._forwarded(head) + body)
                relay = asyncio.create_task(_relay(replies, client))

    def _forwarded(self, head):
        # The rate limit counts by this header.
        return _SUBJECT_HEADER.sub(rb"\g<0>\r\nx-aether-user-id:\1", head)

    async def _connect(self, head):
        is_shared = _SHARED_ROUTE.match(head)
        *preferred, last = self._chance.sample(self._ports, 2) if is_shared else self._ports[:1]
        for port in preferred:
            with contextlib.suppress(ConnectionError):
                return await asyncio.open_connection("127.0.0.1", port)
        return await asyncio.open_connection("127.0.0.1", last)


async def _relay(replies, client):
    with contextlib.suppress(OSError):
        while data := await replies.read(1 << 20):
            client.write(data)
            await client.drain()
    client.close()
