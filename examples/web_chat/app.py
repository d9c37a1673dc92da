"""One conversation in any number of browser tabs: `python examples/web_chat/app.py [port]`."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from memorylayer_client import ChatMessage, HttpTransport, MessageAdded, Store
from memorylayer_client.local import LocalServer

HERE = Path(__file__).parent


async def page(request: Request) -> Response:
    return FileResponse(HERE / "index.html")


async def threads(request: Request) -> Response:
    store: Store = request.state.store
    if request.method == "POST":
        return JSONResponse({"id": (await store.create_thread()).id})
    return JSONResponse([{"id": thread.id, "title": thread.title} for thread in store.threads])


async def messages(request: Request) -> Response:
    store: Store = request.state.store
    thread_id = request.path_params["id"]
    if request.method == "DELETE":
        await store.delete_history(thread_id)
    else:
        body = await request.json()
        # The page chooses the id, so a request that it repeats is stored once.
        await store.append_messages(thread_id, [ChatMessage.user(body["text"], id=body["id"])])
        await store.touch_thread(thread_id, body["text"])
    return Response(status_code=204)


async def events(request: Request) -> Response:
    changes = request.state.store.follow(request.path_params["id"])

    async def stream() -> AsyncIterator[str]:
        yield "retry: 1000\n\n"
        async for event in changes:
            if isinstance(event, MessageAdded):
                yield f"event: added\ndata: {json.dumps(event.message.to_dict())}\n\n"
            else:
                yield f"event: removed\ndata: {json.dumps(event.message_id)}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream")


@contextlib.asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Store]]:
    async with LocalServer() as server, HttpTransport(server.url) as transport:
        store = Store(transport, workspace="web-chat")
        await store.refresh()
        env = {**os.environ, "MEMORYLAYER_URL": server.url}
        worker = [sys.executable, str(HERE / "worker.py")]
        with subprocess.Popen(worker, env=env, stdin=subprocess.PIPE, start_new_session=True):
            yield {"store": store}


app = Starlette(
    lifespan=lifespan,
    routes=[
        Route("/", page),
        Route("/threads", threads, methods=["GET", "POST"]),
        Route("/threads/{id}/messages", messages, methods=["POST", "DELETE"]),
        Route("/threads/{id}/events", events),
    ],
    exception_handlers={ValueError: lambda request, error: Response(str(error), 400)},
)

if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, timeout_graceful_shutdown=1)
