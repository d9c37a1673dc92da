"""A chat backend for any number of browser tabs: `python examples/web_chat/app.py [port]`."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import uvicorn
from sse import EventStream, sse
from starlette.applications import Starlette
from starlette.datastructures import State
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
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
from memorylayer_client.local import LocalServer, LocalServerError

HERE = Path(__file__).parent
PAGE_SIZE = 50
HEARTBEAT = 5.0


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


async def ask_again(request: Request) -> Response:
    """Edit, or with the same text regenerate: replace a question and all that follows it."""
    store, thread_id = thread_of(request)
    question = await question_in(request)
    old_ids = []
    async for message in store.messages(thread_id, newest_first=True, page_size=PAGE_SIZE):
        if message.id == question.id:
            break  # The request is a repeat.
        old_ids.append(message.id)
        if message.id == request.path_params["message"]:
            await store.replace_messages(thread_id, old_ids, [question])
            # Only the named messages go, and the agent may have added one since they were read.
            newest = await store.load_history(thread_id)
            late = [m.id for m in newest if m.meta.get("answers") in old_ids]
            await store.remove_messages(thread_id, late)
            is_first = [m.id for m in newest if m.id not in late][:1] == [question.id]
            if is_first and question.text != message.text:  # The title quotes the old text.
                await store.rename_thread(thread_id, "")
                await store.touch_thread(thread_id, question.text)
            break
    else:
        raise HTTPException(409, "That message is no longer in the thread.")
    return Response(status_code=204)


async def clear(request: Request) -> Response:
    store, thread_id = thread_of(request)
    if await store.get_thread(thread_id):
        await store.delete_history(thread_id)
        await store.rename_thread(thread_id, "")
    return Response(status_code=204)


async def delete(request: Request) -> Response:
    store, thread_id = thread_of(request)
    await store.delete_thread(thread_id)
    return Response(status_code=204)


async def scroll_back(request: Request) -> Response:
    store, thread_id = thread_of(request)
    pager = store.messages(thread_id, newest_first=True, page_size=PAGE_SIZE, skip_unreadable=True)
    page = await pager.page(request.query_params.get("token") or None)
    return JSONResponse({"messages": [m.to_dict() for m in page.items], "token": page.next_token})


async def events(request: Request) -> Response:
    store, thread_id = thread_of(request)
    # A browser that reconnects by itself sends the header. A new EventSource cannot set one.
    cursor = request.headers.get("last-event-id") or request.query_params.get("cursor") or None
    changes = store.follow(thread_id, cursor=cursor, skip_unreadable=True)
    return EventStream((to_sse(event) async for event in changes), news(store, request.app.state))


def to_sse(event: MessageAdded | MessageRemoved | FollowReset) -> str:
    match event:
        case MessageUpdated(message):  # First, since it is a kind of MessageAdded.
            return sse("updated", message.to_dict(), event.cursor)
        case MessageAdded(message):
            return sse("added", message.to_dict(), event.cursor)
        case MessageRemoved(message_id):
            return sse("removed", message_id, event.cursor)
        case FollowReset():
            return sse("reset", None, event.cursor)


async def news(store: Store, state: State) -> AsyncIterator[str]:
    """Yield the thread list and the store's health as they change. Neither costs a request."""
    listed, problem, next_beat = None, None, 0.0
    while not state.is_stopping():
        threads = [(thread.id, thread.title) for thread in store.threads]
        if threads != listed:
            listed = threads
            yield sse("threads", [{"id": name, "title": title} for name, title in threads])
        if state.problem != problem or anyio.current_time() > next_beat:
            problem, next_beat = state.problem, anyio.current_time() + HEARTBEAT
            yield sse("health", problem)
        await anyio.sleep(0.25)


async def watch_threads(store: Store) -> None:
    async for _ in store.follow_threads():
        pass  # Following is what keeps `store.threads` current.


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
        tasks.start_soon(watch_threads, store)
        tasks.start_soon(watch_health, store, app.state)
        yield
        tasks.cancel_scope.cancel()


def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ValueError):
        return Response(str(error), 400, media_type="text/plain")
    if isinstance(error, StaleHistoryError):  # Another tab was first to regenerate, or to clear.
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
        Route("/threads/{id}/messages/{message:path}", ask_again, methods=["PUT"]),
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
                os.environ["MEMORYLAYER_URL"] = running.enter_context(
                    LocalServer(args.data_dir)
                ).url
            except LocalServerError as error:
                sys.exit(str(error))
        worker = [sys.executable, str(HERE / "worker.py")]
        with subprocess.Popen(worker, stdin=subprocess.PIPE, start_new_session=True):
            server.run()


if __name__ == "__main__":
    main()
