"""Server-sent events from several sources on one connection. Browsers allow a host only six."""

import json
from collections.abc import AsyncIterator

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send


def sse(name: str, data: object, cursor: str | None = None) -> str:
    """Return one event. The browser sends the last cursor back as `Last-Event-ID`."""
    return (f"id: {cursor}\n" if cursor else "") + f"event: {name}\ndata: {json.dumps(data)}\n\n"


class EventStream(Response):
    """Sends what the sources yield, until one of them ends or the browser leaves."""

    def __init__(self, *sources: AsyncIterator[str]) -> None:
        self.sources, self.background = sources, None
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-store"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def forward(source: AsyncIterator[str]) -> None:
            async for text in source:
                await write(text)
            tasks.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await write("retry: 1000\n\n")
        async with anyio.create_task_group() as tasks:
            for source in self.sources:
                tasks.start_soon(forward, source)
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()
        await send({"type": "http.response.body"})
