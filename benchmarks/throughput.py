"""How many turns a second a server sustains for many conversations at once.

The conversations run in a process of their own, as an application's would. All other processes
count as the server, including this one, which runs the stand-in's load balancer.
"""

import asyncio
import contextlib
import multiprocessing
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil

from .clients import (
    OFFICIAL,
    OURS,
    OURS_ON_AIOHTTP,
    Client,
    connected,
    history_turn,
    write_long_thread,
)
from .options import Options
from .samples import THREAD_LENGTH
from .servers import Postgresql, Server, Sqlite
from .tables import beside, figure, print_table

CONVERSATIONS, SECONDS = 50, 10
SERVERS = {"one SQLite server": Sqlite, "two PostgreSQL replicas": Postgresql}


class Run(NamedTuple):
    turns_a_second: float
    client_ms_a_turn: float
    server_ms_a_turn: float
    errors: int
    acknowledged_ids: list[str]


def _server_cpu_time() -> float:
    this, seconds = psutil.Process(), 0.0
    parent = this.parent()
    for process in {parent, *parent.children(recursive=True)} - {this}:
        with contextlib.suppress(psutil.NoSuchProcess):
            # The last two are for children that have ended, such as PostgreSQL's parallel workers.
            user, system, ended_user, ended_system, *_ = process.cpu_times()
            seconds += user + system + ended_user + ended_system
    return seconds


async def _converse(client: Client, thread_ids: Sequence[str], seconds: float) -> Run:
    """Every conversation takes one turn after another, at least one, until the time is up."""
    acknowledged: list[str] = []
    turns = errors = 0

    async def conversation(thread_id: str) -> None:
        nonlocal turns, errors
        while True:
            try:
                new = await history_turn(client, thread_id)
            except Exception:
                errors += 1
            else:
                turns += 1
                acknowledged.extend(message.id for message in new)
            if time.perf_counter() - started >= seconds:
                return

    server_cpu, client_cpu, started = _server_cpu_time(), time.process_time(), time.perf_counter()
    await asyncio.gather(*map(conversation, thread_ids))
    return Run(
        turns_a_second=turns / (time.perf_counter() - started),
        client_ms_a_turn=1000 * (time.process_time() - client_cpu) / turns,
        server_ms_a_turn=1000 * (_server_cpu_time() - server_cpu) / turns,
        errors=errors,
        acknowledged_ids=acknowledged,
    )


def _application(name: str, url: str, thread_ids: Sequence[str], seconds: float) -> Run:
    async def main() -> Run:
        async with connected(name, url) as client:
            await _converse(client, thread_ids, 0)  # A first turn each, to warm up.
            return await _converse(client, thread_ids, seconds)

    return asyncio.run(main())


async def _write_threads(server: Server, name: str, thread_ids: Sequence[str]) -> None:
    unwritten = iter(thread_ids)

    async def write(client: Client) -> None:
        for thread_id in unwritten:
            await write_long_thread(client, thread_id, in_bulk=range(THREAD_LENGTH))

    async with connected(name, server.url) as client:
        await asyncio.gather(write(client), write(client))  # Two keep the server busy.


async def _runs(
    server: Server, names: Sequence[str], thread_ids: Sequence[str], seconds: float
) -> dict[str, Run]:
    """Each of the clients has the threads to itself for one run."""
    runs = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            running = process.submit(_application, name, server.url, thread_ids, seconds)
            runs[name] = await asyncio.wrap_future(running)
    return runs


def _row(name: str, run: Run, official: Run, stored: Counter[str]) -> list[str]:
    rate = run.turns_a_second
    return [
        name,
        figure(rate) if run is official else beside(rate, official.turns_a_second),
        figure(run.client_ms_a_turn),
        figure(run.server_ms_a_turn),
        str(run.errors),
        str(sum(stored[message_id] != 1 for message_id in run.acknowledged_ids)),
    ]


async def measure(options: Options) -> None:
    thread_ids = [f"thread-{number}" for number in range(options.scaled(CONVERSATIONS))]
    seconds = options.scaled(SECONDS)
    for title, edition in SERVERS.items():
        tables, stored = defaultdict[str, dict[str, Run]](dict), Counter[str]()
        # Each SDK gets a new database, since on PostgreSQL every stored row slows every read.
        for names in ([OFFICIAL], [OURS, OURS_ON_AIOHTTP]):
            with edition(options.server_python) as server:
                await _write_threads(server, names[0], thread_ids)
                tables[f"On {title}"] |= await _runs(server, names, thread_ids, seconds)
                if isinstance(server, Postgresql):
                    server.index_messages()
                    tables["With an index"] |= await _runs(server, names, thread_ids, seconds)
                stored.update(server.message_ids())
        costs = ["Client CPU a turn, ms", "Server CPU a turn, ms"]
        for heading, runs in tables.items():
            print_table(
                [heading, "Turns a second", *costs, "Errors", "Lost or doubled"],
                [_row(name, run, runs[OFFICIAL], stored) for name, run in runs.items()],
            )
