"""A chat backend for any number of browser tabs: `python examples/web_chat/app.py [port]`.

This file has the routes and the event stream, `agent.py` writes the answers, and `page/` is the
page. The app starts a local server, unless `MEMORYLAYER_URL` names one, and uses the workspace
`web-chat`. It has no log-in, so it listens on loopback only.

Each answer here is one stored message, so events are converted one by one and keep their cursors.
An app that stores tool results as messages of their own should use `to_ui_events` instead.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import agent
import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import State
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from memorylayer_client import (
    ChatMessage,
    FollowReset,
    HttpTransport,
    MemoryLayerError,
    MessageAdded,
    MessageRemoved,
    MessageUpdated,
    StaleHistoryError,
    Store,
)
from memorylayer_client.formats import to_ui_messages
from memorylayer_client.local import LocalServer, LocalServerError

HERE = Path(__file__).parent
PAGE_SIZE = 50
HEARTBEAT = 5.0
Event = MessageAdded | MessageRemoved | FollowReset


def thread_of(request: Request) -> tuple[Store, str]:
    """With a log-in, this is the place for `store.using(authority=...)`."""
    return request.app.state.store, request.path_params["id"]


async def question_in(request: Request) -> ChatMessage:
    match await request.json():
        # The page chooses the id, so a request that it repeats is stored once.
        case {"id": str(message_id), "text": str(text)} if text.strip():
            return ChatMessage.user(text, id=message_id)
    raise ValueError("A message needs an id, and text that is not blank.")


async def send(request: Request) -> Response:
    store, thread_id = thread_of(request)
    question = await question_in(request)
    await store.append_messages(thread_id, [question])
    await store.touch_thread(thread_id, question.text)
    return Response(status_code=204)


async def edit(request: Request) -> Response:
    """Replace a question and all that follows it."""
    store, thread_id = thread_of(request)
    question = await question_in(request)
    ids = [message.id for message in await store.load_history(thread_id, window=None)]
    if (old_id := request.path_params["message"]) not in ids:
        raise StaleHistoryError(thread_id, "it has no such question")
    await store.replace_messages(thread_id, ids[ids.index(old_id) :], [question])
    if old_id == ids[0]:  # The title quotes the old text.
        await store.rename_thread(thread_id, "")
        await store.touch_thread(thread_id, question.text)
    return Response(status_code=204)


async def regenerate(request: Request) -> Response:
    await agent.regenerate(*thread_of(request), request.path_params["message"])
    return Response(status_code=204)


async def stop(request: Request) -> Response:
    store, thread_id = thread_of(request)
    await store.stop_reply(thread_id)
    return Response(status_code=204)


async def clear(request: Request) -> Response:
    store, thread_id = thread_of(request)
    if await store.get_thread(thread_id):
        await store.rename_thread(thread_id, "")  # First, so that the next message gives a title.
        await store.delete_history(thread_id)
    return Response(status_code=204)


async def delete(request: Request) -> Response:
    store, thread_id = thread_of(request)
    await store.delete_thread(thread_id)
    return Response(status_code=204)


async def scroll_back(request: Request) -> Response:
    store, thread_id = thread_of(request)
    pager = store.messages(thread_id, newest_first=True, page_size=PAGE_SIZE, skip_unreadable=True)
    page = await pager.page(request.query_params.get("token") or None)
    shown = [one for message in page.items for one in to_ui_messages([message])]
    return JSONResponse({"messages": shown, "token": page.next_token})


async def events(request: Request) -> Response:
    store, thread_id = thread_of(request)
    # A browser that reconnects by itself sends the header. A new EventSource cannot set one.
    cursor = request.headers.get("last-event-id") or request.query_params.get("cursor") or None
    follower = store.follow(thread_id, cursor=cursor, skip_unreadable=True)
    stream = with_threads_and_health(changes(follower), store, request.app.state)
    return StreamingResponse(stream, media_type="text/event-stream")


def sse(name: str, data: object, cursor: str | None = None) -> str:
    return (f"id: {cursor}\n" if cursor else "") + f"event: {name}\ndata: {json.dumps(data)}\n\n"


async def changes(follower: AsyncIterator[Event]) -> AsyncIterator[str]:
    async for event in follower:
        if isinstance(event, MessageAdded):
            name = "updated" if isinstance(event, MessageUpdated) else "added"
            for shown in to_ui_messages([event.message]):  # A system message gives none.
                yield sse(name, shown, event.cursor)
        elif isinstance(event, MessageRemoved):
            yield sse("removed", event.message_id, event.cursor)
        else:
            yield sse("reset", None, event.cursor)


async def with_threads_and_health(
    changes: AsyncIterator[str], store: Store, state: State
) -> AsyncIterator[str]:
    """Add the thread list and the store's health, since a browser allows only six connections."""
    listed, problem, next_beat = None, None, 0.0
    change = asyncio.ensure_future(anext(changes))
    try:
        while not state.is_stopping():
            if (threads := [{"id": t.id, "title": t.title} for t in store.threads]) != listed:
                yield sse("threads", listed := threads)
            if state.problem != problem or anyio.current_time() > next_beat:
                problem, next_beat = state.problem, anyio.current_time() + HEARTBEAT
                yield "retry: 1000\n" + sse("health", problem)
            await asyncio.wait([change], timeout=0.25)
            if change.done():
                yield change.result()
                change = asyncio.ensure_future(anext(changes))
    finally:
        change.cancel()


async def watch_health(store: Store, state: State) -> None:
    """A follower waits out an outage without an event, so it takes a ping to tell the page."""
    while True:
        try:
            with anyio.fail_after(HEARTBEAT):
                await store.ping()
            state.problem = ""
        except (MemoryLayerError, TimeoutError):
            state.problem = "The message store is not answering."
        await anyio.sleep(2)


@contextlib.asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with HttpTransport.from_env() as transport, anyio.create_task_group() as tasks:
        # One Store for all requests, so that their followers share its polls.
        store = Store(transport, workspace="web-chat", window=PAGE_SIZE)
        app.state.store, app.state.problem = store, ""
        tasks.start_soon(agent.serve, store)  # Its following also keeps `store.threads` current.
        tasks.start_soon(watch_health, store, app.state)
        yield
        tasks.cancel_scope.cancel()


def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ValueError):
        return Response(str(error), 400, media_type="text/plain")
    if isinstance(error, StaleHistoryError):  # Another tab was first to regenerate, edit or clear.
        return Response("The conversation has changed meanwhile.", 409, media_type="text/plain")
    print(f"{request.method} {request.url.path}: {error}", file=sys.stderr)
    return Response("The message store is not working.", 502, media_type="text/plain")


app = Starlette(
    lifespan=lifespan,
    routes=[
        Route("/threads/{id}", delete, methods=["DELETE"]),
        Route("/threads/{id}/events", events),
        Route("/threads/{id}/messages", scroll_back),
        Route("/threads/{id}/messages", send, methods=["POST"]),
        Route("/threads/{id}/messages", clear, methods=["DELETE"]),
        Route("/threads/{id}/messages/{message:path}", edit, methods=["PUT"]),
        Route("/threads/{id}/messages/{message:path}", regenerate, methods=["POST"]),
        Route("/threads/{id}/stop", stop, methods=["POST"]),
        Mount("/", StaticFiles(directory=HERE / "page", html=True)),
    ],
    exception_handlers={ValueError: refuse, MemoryLayerError: refuse},
)
app.state.is_stopping = lambda: False


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the web chat and its agent on loopback.")
    parser.add_argument("port", type=int, nargs="?", default=8000)
    parser.add_argument("--data-dir", default=HERE / "data", help="unless MEMORYLAYER_URL is set")
    args = parser.parse_args()
    server = uvicorn.Server(uvicorn.Config(app, port=args.port, access_log=False))
    app.state.is_stopping = lambda: server.should_exit  # uvicorn waits for every stream to end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        if not os.environ.get("MEMORYLAYER_URL"):
            print(f"Starting MemoryLayer, with its data in {args.data_dir}", flush=True)
            try:
                local = running.enter_context(LocalServer(args.data_dir))
            except LocalServerError as error:
                sys.exit(str(error))
            os.environ["MEMORYLAYER_URL"] = local.url
        server.run()


if __name__ == "__main__":
    main()
