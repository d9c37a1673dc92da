"""Counts the requests and bytes that followers cost, and times their events, on the real server."""

import argparse
import base64
import contextlib
import random
import time
from collections.abc import AsyncIterator, Sequence

import anyio

from memorylayer_client import (
    ChatMessage,
    HttpTransport,
    ImagePart,
    Request,
    Response,
    Store,
)
from tests.support import create_workspace

from . import editions

FOLLOWERS, WINDOW, THREAD_LENGTH = 200, 200, 1000
SETTLING_TIME, IDLE_TIME = 4.0, 25.0
TRIALS = 10


def messages(count: int) -> list[ChatMessage]:
    return [ChatMessage.user("The parcel left the depot on Tuesday. " * 8) for _ in range(count)]


class Backend:
    """A Store with followers, whose traffic is counted. `writer` stands for another process."""

    def __init__(self, transport: HttpTransport, workspace: str) -> None:
        self.transport, self.writer = transport, Store(transport, workspace=workspace)
        self.store = Store(self, workspace=workspace, window=WINDOW)
        self.replies: list[tuple[int, int]] = []  # The bytes and the rows of each.
        self.events, self.last_event_at = 0, 0.0

    async def send(self, request: Request) -> Response:
        response = await self.transport.send(request)
        self.replies.append((len(response.body), response.body.count(b'"message_index"')))
        return response

    @property
    def kilobytes(self) -> float:
        return sum(size for size, _ in self.replies) / 1000

    @contextlib.asynccontextmanager
    async def following(self, thread_ids: Sequence[str], window: int) -> AsyncIterator[None]:
        async def follow(thread_id: str) -> None:
            async for _ in self.store.follow(thread_id):
                self.events, self.last_event_at = self.events + 1, time.monotonic()

        async with anyio.create_task_group() as tasks:
            for thread_id in thread_ids:
                tasks.start_soon(follow, thread_id)
            await self.until(len(thread_ids) * window)
            yield
            tasks.cancel_scope.cancel()

    async def until(self, events: int) -> None:
        with anyio.fail_after(120):
            while self.events < events:
                await anyio.sleep(0.01)

    async def idle(self) -> str:
        await anyio.sleep(SETTLING_TIME)
        self.replies.clear()
        await anyio.sleep(IDLE_TIME)
        requests, kilobytes = len(self.replies) / IDLE_TIME, self.kilobytes / IDLE_TIME
        return f"{requests:.1f} requests/s, {kilobytes:.1f} kB/s"

    async def delays(self, thread_ids: Sequence[str], followers: int) -> str:
        """Time each kind of change, from the end of its call to its last follower's event."""
        chance, longest = random.Random(0), dict.fromkeys(["new", "changed", "deleted"], 0.0)
        for trial in range(TRIALS):
            thread_id, [message] = chance.choice(thread_ids), messages(1)
            for kind in list(longest)[: 2 if trial >= 3 else 3]:
                await anyio.sleep(2 + chance.random())  # Until polls are at their slowest.
                expected = self.events + followers
                if kind == "new":
                    await self.writer.append_messages(thread_id, [message])
                elif kind == "changed":
                    await self.writer.update_message(thread_id, ChatMessage.user("", id=message.id))
                else:
                    await self.writer.remove_messages(thread_id, [message.id])
                written = time.monotonic()
                await self.until(expected)
                longest[kind] = max(longest[kind], self.last_event_at - written)
        return ", ".join(f"{kind} {seconds:.2f} s" for kind, seconds in longest.items())


async def one_thread(backend: Backend) -> None:
    await backend.writer.save_history("t", messages(THREAD_LENGTH))
    await backend.store.load_history("t")
    print(f"One load of the window: {backend.kilobytes:.0f} kB")
    backend = Backend(backend.transport, "one_thread")  # With nothing in its cache.
    async with backend.following(["t"] * FOLLOWERS, WINDOW):
        print(f"Connecting to one thread: {len(backend.replies)} requests,", end=" ")
        print(f"{backend.kilobytes:.0f} kB")
        print("Idle on one thread:", await backend.idle())
        print("Longest delays on one thread:", await backend.delays(["t"], FOLLOWERS))


async def many_threads(backend: Backend) -> None:
    thread_ids = [f"t{number}" for number in range(FOLLOWERS)]
    for thread_id in thread_ids:
        await backend.writer.append_messages(thread_id, messages(4))
    async with backend.following(thread_ids, 4):
        print("Idle on a thread each:", await backend.idle())
        print("Longest delays on a thread each:", await backend.delays(thread_ids, 1))


async def image(backend: Backend) -> None:
    data = base64.b64encode(random.randbytes(450_000)).decode()
    picture = ChatMessage.user(
        ImagePart(mime="image/png", data_uri=f"data:image/png;base64,{data}")
    )
    await backend.writer.save_history("t", [*messages(4), picture])
    await backend.writer.save_history("alone", [picture])
    for thread_id, length in [("t", 5), ("alone", 1)]:
        backend.events = 0
        async with backend.following([thread_id], length):
            print(
                f"Idle with a 600 kB image as message {length} of {length}:", await backend.idle()
            )


async def appends(backend: Backend) -> None:
    await backend.writer.save_history("t", messages(THREAD_LENGTH))
    async with backend.following(["t"], WINDOW):
        backend.replies.clear()
        for _ in range(100):
            await backend.writer.append_messages("t", messages(2))
            await anyio.sleep(0.03)
        await backend.until(WINDOW + 200)
        rows = [rows for _, rows in backend.replies]
        print(f"100 appends of 2 messages: {len(rows)} requests, {sum(rows)} rows,", end=" ")
        print(f"{sum(count >= WINDOW for count in rows)} re-reads")


async def thread_list(backend: Backend) -> None:
    async def follow() -> None:
        async for _ in backend.store.follow_threads():
            backend.events += 1

    for _ in range(200):
        await backend.writer.create_thread("A title of the usual length")
    async with anyio.create_task_group() as tasks:
        for _ in range(FOLLOWERS):
            tasks.start_soon(follow)
        await backend.until(FOLLOWERS * 200)
        print("Idle on a list of 200 threads:", await backend.idle())
        tasks.cancel_scope.cancel()


PARTS = {part.__name__: part for part in (one_thread, many_threads, image, appends, thread_list)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    editions.add_options(parser)
    options = parser.parse_args()
    names = options.parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    with editions.running(options) as server:
        async with HttpTransport(server.url) as transport:
            for name in names:
                create_workspace(server.url, name)
                await PARTS[name](Backend(transport, name))


if __name__ == "__main__":
    anyio.run(main)
