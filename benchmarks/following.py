"""What followers cost while nothing happens, and how soon they see a new message."""

import asyncio
import random
import time
from collections.abc import Sequence

from .clients import OURS, connected
from .link import link_to
from .options import Options
from .samples import exchange
from .servers import Sqlite
from .tables import figure, print_table

FOLLOWERS = 200
# The seconds until followers are idle. Each thread is read once more after its first load, and with
# many threads that takes a whole sweep.
SETTLING_TIME, SETTLING_TIME_OF_MANY = 4, 28


async def _row(label: str, url: str, followed: Sequence[str], options: Options) -> list[str]:
    """Start a follower for each of `followed` on one Store, and write from another."""
    events, chance, delays = asyncio.Queue[float](), random.Random(0), []

    async def follow(thread_id: str) -> None:
        async for _ in reader.store.follow(thread_id):
            events.put_nowait(time.perf_counter())

    async def write(thread_id: str) -> None:
        await writer.append(thread_id, [writer.message(data) for data in exchange()])

    async def time_of_the_last(count: int) -> float:
        async with asyncio.timeout(120):
            return [await events.get() for _ in range(count)][-1]

    async with (
        link_to(url) as link,
        connected(OURS, link.url) as reader,
        connected(OURS, url) as writer,
        asyncio.TaskGroup() as tasks,
    ):
        for thread_id in dict.fromkeys(followed):
            for _ in range(4):
                await write(thread_id)
        followers = [tasks.create_task(follow(thread_id)) for thread_id in followed]
        await time_of_the_last(8 * len(followed))
        await asyncio.sleep(SETTLING_TIME_OF_MANY if len(set(followed)) > 1 else SETTLING_TIME)
        rates = await link.rates(options.scaled(10))
        for thread_id in chance.choices(followed, k=options.scaled(5)):
            await asyncio.sleep(chance.uniform(2, 3))
            await write(thread_id)
            written = time.perf_counter()
            delays.append(await time_of_the_last(2 * followed.count(thread_id)) - written)
        for follower in followers:
            follower.cancel()
    return [label, *map(figure, rates), figure(max(delays))]


async def measure(options: Options) -> None:
    cases = {
        "All on one thread": ["shared"] * FOLLOWERS,
        "On a thread each": [f"thread-{number}" for number in range(FOLLOWERS)],
    }
    with Sqlite(options.server_python) as server:
        rows = [await _row(label, server.url, ids, options) for label, ids in cases.items()]
    costs = ["Idle requests a second", "Idle kB a second"]
    print_table([f"{FOLLOWERS} followers", *costs, "Longest delay, s"], rows)
