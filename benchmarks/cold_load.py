"""Loading a whole long thread, with tool calls, that the client has never seen."""

import uuid

from .clients import OFFICIAL, OURS, OURS_ON_AIOHTTP, Client, connected, write_long_thread
from .comparison import Entry, compare
from .options import Options
from .samples import THREAD_LENGTH, tool_exchange
from .servers import Sqlite


async def load(client: Client, thread_id: str) -> None:
    client.forget()
    assert len(await client.load(thread_id, THREAD_LENGTH)) == THREAD_LENGTH


async def measure(options: Options) -> None:
    with Sqlite(options.server_python) as server:
        threads = {}
        for name in (OFFICIAL, OURS, OURS_ON_AIOHTTP):
            threads[Entry(name, name, load)] = thread_id = uuid.uuid4().hex
            async with connected(name, server.url) as client:
                await write_long_thread(client, thread_id, in_bulk=range(0), turn=tool_exchange)
        title = f"A cold load of {THREAD_LENGTH:,} messages"
        await compare(title, server.url, threads, rounds=options.scaled(20), warm_up=1)
