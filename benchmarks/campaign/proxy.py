"""An HTTP proxy on loopback that loses, delays and refuses some requests."""

import asyncio
import contextlib
import random
import re
from collections import Counter

ODDS = {"drop": 3, "lost reply": 3, "late": 3, "429": 2, "503 before": 1, "503 after": 1, "": 87}


async def read_message(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?im)^content-length: *(\d+)", head)
    return head + await reader.readexactly(int(length[1]) if length else 0)


async def forward(port: int, request: bytes) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request)
        return await read_message(reader)


def refusal(status: str) -> bytes:
    return f"HTTP/1.1 {status} Sorry\r\nRetry-After: 0\r\nContent-Length: 0\r\n\r\n".encode()


class FaultyProxy:
    def __init__(self, upstream_port: int, seed: int) -> None:
        self.upstream_port = upstream_port
        self.chance = random.Random(seed)
        self.faults: Counter[str] = Counter()
        self.connections: set[asyncio.Task | None] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio holds tasks weakly, and a late delivery outlives its connection.
        self.connections.add(asyncio.current_task())
        # At the campaign's end, asyncio would log a cancelled connection as an error.
        endings = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*endings):
            while True:
                request = await read_message(reader)
                [fault] = self.chance.choices(list(ODDS), list(ODDS.values()))
                self.faults[fault or "none"] += 1
                if fault == "late":
                    writer.close()
                    await asyncio.sleep(self.chance.uniform(0.01, 1))
                reply = (
                    b""
                    if fault in ("drop", "429", "503 before")
                    else await forward(self.upstream_port, request)
                )
                if fault in ("drop", "lost reply", "late"):
                    return
                writer.write(refusal(fault[:3]) if fault else reply)
