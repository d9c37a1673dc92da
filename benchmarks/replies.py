"""Times a streaming reply's text and its stop between processes, and counts its requests."""

import argparse
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor

import anyio

from memorylayer_client import ChatMessage, HttpTransport, MessageAdded, Request, Response, Store
from tests.support import create_workspace

from . import editions
from .following import THREAD_LENGTH, messages

WORKSPACE = "replies"
TOKEN, TOKENS_A_SECOND, STREAMING_TIME = "word ", 50, 20.0
STOPS = 10


class Counting:
    def __init__(self, transport: HttpTransport) -> None:
        self.transport, self.requests, self.bytes = transport, 0, 0

    async def send(self, request: Request) -> Response:
        response = await self.transport.send(request)
        self.requests += 1
        self.bytes += len(request.body) + len(response.body)
        return response


async def watch(url: str) -> list[tuple[float, int]]:
    """Return when each length of the next reply was seen."""
    seen: list[tuple[float, int]] = []
    async with HttpTransport(url) as transport:
        async for event in Store(transport, workspace=WORKSPACE).follow("t"):
            if isinstance(event, MessageAdded):
                is_draft = event.message.meta.get("reply_status") == "streaming"
                if is_draft or seen:
                    seen.append((time.time(), len(event.message.text)))
                if seen and not is_draft:
                    break
    return seen


async def stop(url: str, delay: float) -> float:
    """Return when the call began."""
    async with HttpTransport(url) as transport:
        await anyio.sleep(delay)
        began = time.time()
        await Store(transport, workspace=WORKSPACE).stop_reply("t")
        return began


async def context_of(store: Store) -> list[ChatMessage]:
    return [*await store.load_context("t", max_tokens=32_000), ChatMessage.user("Go on.")]


async def stream(
    others: ProcessPoolExecutor, url: str, counting: Counting, store: Store, start: int, token: str
) -> str:
    watcher = others.submit(anyio.run, watch, url)
    await anyio.sleep(3)  # Until its polls are at their slowest.
    written = []
    async with store.reply("t", await context_of(store)) as reply:
        await reply.write("x" * start)
        counting.requests = counting.bytes = 0
        end = time.time() + STREAMING_TIME
        while time.time() < end:
            await reply.write(token)
            written.append((time.time(), len(reply.text)))
            await anyio.sleep(1 / TOKENS_A_SECOND)
        requests, kilobytes = counting.requests, counting.bytes / 1000
    seen = await anyio.to_thread.run_sync(watcher.result)
    delay = max(next(at for at, n in seen if n >= length) - when for when, length in written)
    cost = f"{requests / STREAMING_TIME:.1f} requests/s, {kilobytes / STREAMING_TIME:.0f} kB/s"
    return f"{cost}, longest delay {delay:.2f} s" if token else cost


async def stops(others: ProcessPoolExecutor, url: str, store: Store, start: int, token: str) -> str:
    chance, longest = random.Random(0), 0.0
    for _ in range(STOPS):
        async with store.reply("t", await context_of(store)) as reply:
            stopper = others.submit(anyio.run, stop, url, chance.uniform(0.5, 4))
            await reply.write("x" * start)
            while True:
                await reply.write(token)
                await anyio.sleep(1 / TOKENS_A_SECOND if token else 60)
        longest = max(longest, time.time() - stopper.result())
    return f"longest stop {longest:.2f} s"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    editions.add_options(parser)
    spawning = multiprocessing.get_context("spawn")
    with editions.running(parser.parse_args()) as server, ProcessPoolExecutor(1, spawning) as pool:
        create_workspace(server.url, WORKSPACE)
        async with HttpTransport(server.url) as transport:
            counting = Counting(transport)
            store = Store(counting, workspace=WORKSPACE)
            await store.save_history("t", messages(THREAD_LENGTH))
            for name, start, token in [
                ("Streaming", 0, TOKEN),
                ("Silent", 1, ""),
                ("Streaming past 64,000 characters", 64_000, TOKEN),
            ]:
                cost = await stream(pool, server.url, counting, store, start, token)
                print(f"{name}: {cost}, {await stops(pool, server.url, store, start, token)}")
            context, counting.requests = await context_of(store), 0
            async with store.reply("t", context) as reply:
                print(f"Taking the turn: {counting.requests} requests")
                await reply.write(TOKEN)
                counting.requests = 0
            print(f"The last save: {counting.requests} requests")


if __name__ == "__main__":
    anyio.run(main)
