"""A TCP proxy on loopback that stands for a network: it counts traffic and can add latency."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import attrs

from .servers import port_of

_CHUNK_SIZE = 1 << 20


@attrs.define
class Link:
    """The counts are of everything on the wire, so the bytes include HTTP's headers."""

    server_port: int
    latency: float
    url: str = ""
    requests: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0

    def reset(self) -> None:
        self.requests = self.bytes_sent = self.bytes_received = 0

    async def serve(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        from_server, server = await asyncio.open_connection("127.0.0.1", self.server_port)
        is_answered = True

        async def pass_requests() -> None:
            nonlocal is_answered
            with contextlib.closing(server):
                while data := await from_client.read(_CHUNK_SIZE):
                    self.bytes_sent += len(data)
                    # These clients send a request only when the last one has been answered.
                    if is_answered:
                        is_answered = False
                        self.requests += 1
                        await asyncio.sleep(self.latency)
                    server.write(data)

        async def pass_replies() -> None:
            nonlocal is_answered
            with contextlib.closing(client):
                while data := await from_server.read(_CHUNK_SIZE):
                    is_answered = True
                    self.bytes_received += len(data)
                    client.write(data)

        with contextlib.suppress(OSError):
            await asyncio.gather(pass_requests(), pass_replies())

    async def rates(self, seconds: float) -> tuple[float, float]:
        """Watch for that long, and return the requests and the kB, both ways, in a second."""
        self.reset()
        started = time.perf_counter()
        await asyncio.sleep(seconds)
        elapsed = time.perf_counter() - started
        return self.requests / elapsed, (self.bytes_sent + self.bytes_received) / 1000 / elapsed


@contextlib.asynccontextmanager
async def link_to(url: str, *, latency: float = 0) -> AsyncIterator[Link]:
    """Give a link whose `url` leads to the server, with `latency` seconds added to each request."""
    link = Link(port_of(url), latency)
    async with await asyncio.start_server(link.serve, "127.0.0.1", 0) as listener:
        link.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield link
