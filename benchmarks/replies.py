"""What a streaming reply costs, how soon others see its text, and how soon they can stop it."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator

from memorylayer_client import ChatMessage, MessageAdded, Reply, Store

from .clients import OURS, Ours, connected
from .link import Link, link_to
from .options import Options
from .samples import TEXT
from .servers import Sqlite
from .tables import figure, print_table
from .turns import MAX_TOKENS, new_thread

TOKEN, TOKENS_A_SECOND = "word ", 50


@contextlib.asynccontextmanager
async def _replying(writer: Ours, thread_id: str) -> AsyncIterator[Reply]:
    context = await writer.store.load_context(thread_id, max_tokens=MAX_TOKENS)
    async with writer.store.reply(thread_id, [*context, ChatMessage.user(TEXT)]) as reply:
        yield reply


async def _write_a_token(reply: Reply) -> None:
    await reply.write(TOKEN)
    await asyncio.sleep(1 / TOKENS_A_SECOND)


async def _stream(
    writer: Ours, link: Link, other: Store, thread_id: str, seconds: float
) -> list[float]:
    """Return the requests and the kB in a second, and the longest that a token took to show."""
    written: list[float] = []
    shown: list[float] = []
    reply = None

    async def follow() -> None:
        async for event in other.follow(thread_id):
            if reply and isinstance(event, MessageAdded) and event.message.id == reply.id:
                news = event.message.text.count(TOKEN) - len(shown)
                shown.extend([time.perf_counter()] * news)
                if "reply_status" not in event.message.meta:
                    return

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(follow())
        await asyncio.sleep(2)  # By then the follower polls at its slowest.
        async with _replying(writer, thread_id) as reply:
            rates = tasks.create_task(link.rates(seconds))
            while not rates.done():
                written.append(time.perf_counter())
                await _write_a_token(reply)
    return [*rates.result(), max(end - start for start, end in zip(written, shown, strict=True))]


async def _time_a_stop(writer: Ours, other: Store, thread_id: str, after: float) -> float:
    """Return the seconds from the call of `stop_reply` to the end of the writer's block."""

    async def stop() -> float:
        await asyncio.sleep(after)
        called = time.perf_counter()
        assert await other.stop_reply(thread_id)
        return called

    async with asyncio.TaskGroup() as tasks, _replying(writer, thread_id) as reply:
        stopping = tasks.create_task(stop())
        while True:
            await _write_a_token(reply)
    return time.perf_counter() - stopping.result()


async def measure(options: Options) -> None:
    with Sqlite(options.server_python) as server:
        thread_id, chance = await new_thread(server.url, OURS), random.Random(0)
        async with (
            link_to(server.url) as link,
            connected(OURS, link.url) as writer,
            connected(OURS, server.url) as other,
        ):
            figures = await _stream(writer, link, other.store, thread_id, options.scaled(10))
            stops = [
                await _time_a_stop(writer, other.store, thread_id, chance.uniform(0.5, 1.5))
                for _ in range(options.scaled(5))
            ]
    costs = ["Requests a second", "kB a second"]
    print_table(
        ["A streaming reply", *costs, "Longest delay, s", "Longest stop, s"],
        [[f"{TOKENS_A_SECOND} tokens a second", *map(figure, [*figures, max(stops)])]],
    )
