import contextlib

import anyio
import anyio.from_thread

from memorylayer_client import (
    FollowReset,
    HttpTransport,
    MessageAdded,
    MessageRemoved,
    MessageUpdated,
    ThreadRemoved,
    ThreadUpdated,
)
from tests.support import Via, stored_ids, stored_rows


@contextlib.contextmanager
def blocking(url):
    """A transport that blocks its loop, so that a virtual clock stands still during a request."""

    async def send(request):
        await anyio.lowlevel.checkpoint()
        return portal.call(real.send, request)

    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(HttpTransport(url)) as real,
    ):
        yield Via(send)


def follow(store, **options):
    return store.follow("t", **options)


def delete_plainly(raw, thread_id, *message_ids):
    """Delete rows as other clients do: with no mark, and no change to the thread's record."""
    for row, message_id in zip(
        stored_rows(raw, thread_id), stored_ids(raw, thread_id), strict=True
    ):
        if message_id in message_ids:
            raw.delete(f"/v1/threads/{thread_id}/messages/{row['id']}").raise_for_status()


def name(event):
    match event:
        case MessageUpdated(message):
            return f"~{message.id}"
        case MessageAdded(message):
            return message.id
        case ThreadUpdated(thread):
            return thread.title
        case MessageRemoved(gone) | ThreadRemoved(gone):
            return f"-{gone}"
        case FollowReset():
            return "reset"


async def gather_events(events, count, quiet=2):
    """The next `count` events, and any more that come in the `quiet` seconds after them."""
    with anyio.fail_after(60):
        taken = [await anext(events) for _ in range(count)]
    with anyio.move_on_after(quiet):
        async for event in events:
            taken.append(event)
    return taken


async def take(events, count, quiet=2):
    return [name(event) for event in await gather_events(events, count, quiet)]


@contextlib.asynccontextmanager
async def running(*followers):
    """Iterate each in a task, and give the lists that their events' names go into."""

    async def run(events, names):
        async for event in events:
            names.append(name(event))

    seen = [[] for _ in followers]
    async with anyio.create_task_group() as tasks:
        for events, names in zip(followers, seen, strict=True):
            tasks.start_soon(run, events, names)
        yield seen
        tasks.cancel_scope.cancel()
