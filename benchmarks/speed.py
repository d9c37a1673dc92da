"""Measures a whole turn, cold loads and the import beside the official SDK, on the real server."""

import argparse
import asyncio
import compileall
import functools
import gc
import itertools
import platform
import random
import statistics
import subprocess
import sys
import time
import tracemalloc
import uuid
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import memorylayer_client
from memorylayer_client import ChatMessage, HttpTransport, Store
from memorylayer_client.local import LocalServer

from .chart import draw
from .contenders import WINDOW, WORKSPACE, Contender, contenders, plain_sample, sample
from .editions import port_of
from .proxies import CountingProxy

Job = Callable[[], Awaitable[object]]
# Given a contender's name and its client, this returns its job.
Work = Callable[[str, Contender], Job]
Sample = Callable[[int], dict[str, Any]]

PARTS = ["import", "turn", "context", "load", "growth"]
THREAD_LENGTH = 1000
IMPORTS = {
    "httpx": "from memorylayer_client import ChatMessage, HttpTransport, Store",
    "aiohttp": "from memorylayer_client import ChatMessage, Store, aiohttp",
    "official": "import memorylayer, scitrera_messaging_spec.memorylayer",
    "floor": "import httpx, json",
}


class Timing(NamedTuple):
    """In milliseconds."""

    cpu: float
    wall: float


async def timed(job: Job) -> Timing:
    cpu, wall = time.process_time(), time.perf_counter()
    await job()
    return Timing(1000 * (time.process_time() - cpu), 1000 * (time.perf_counter() - wall))


def collect_garbage(_name: str) -> None:
    gc.collect()  # So that no large job pays for the garbage of the one before.


async def race(
    jobs: Mapping[str, Job], rounds: int, before: Callable[[str], None] | None = None
) -> dict[str, Timing]:
    """Each job's medians. They run in a new order each round, after a round to warm up."""
    chance, samples = random.Random(0), {name: list[Timing]() for name in jobs}
    for _ in range(rounds + 1):
        for name in chance.sample(list(jobs), len(jobs)):
            if before:
                before(name)
            samples[name].append(await timed(jobs[name]))
    return {
        name: Timing(*map(statistics.median, zip(*taken[1:], strict=True)))
        for name, taken in samples.items()
    }


async def traffic(url: str, work: Work, runs: int) -> dict[str, list[list[int]]]:
    """The size of each reply in each run, after one to warm up. A proxy counts them, untimed."""
    proxy, counted = CountingProxy(port_of(url)), dict[str, list[list[int]]]()
    async with (
        await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as listener,
        contenders(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}") as clients,
    ):
        for name, client in clients.items():
            job, counted[name] = work(name, client), []
            await job()
            for _ in range(runs):
                proxy.reply_sizes.clear()
                await job()
                counted[name].append(proxy.reply_sizes.copy())
    return counted


async def new_thread(url: str, size: int, message: Sample) -> str:
    """Write a thread as a chat does, two messages at a time."""
    thread_id = uuid.uuid4().hex
    async with HttpTransport(url) as transport:
        store = Store(transport, workspace=WORKSPACE)
        for first in range(0, size, 2):
            pair = [ChatMessage.from_dict(message(n)) for n in (first, first + 1)]
            await store.append_messages(thread_id, pair)
    return thread_id


def turns(threads: Mapping[str, str], *, exclusive: bool = False) -> Work:
    """Each contender takes turns on its own thread. Making the two messages is part of a turn."""
    numbers = itertools.count(100_000, 2)

    async def turn(name: str, client: Contender) -> None:
        first = next(numbers)
        new = [client.message(plain_sample(n)) for n in (first, first + 1)]
        await (client.exclusive_turn if exclusive else client.turn)(threads[name], new)

    return lambda name, client: functools.partial(turn, name, client)


def loads(thread_id: str, count: int) -> Work:
    """Each contender loads the end of the same thread."""

    async def load(client: Contender) -> None:
        assert len(await client.load(thread_id, count)) == count

    return lambda _name, client: functools.partial(load, client)


def imports(rounds: int) -> dict[str, float]:
    compileall.compile_dir(Path(memorylayer_client.__file__).parent, quiet=1)
    taken: dict[str, list[float]] = {name: [] for name in IMPORTS}
    for _ in range(rounds):
        for name, statement in IMPORTS.items():
            code = (
                f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
            )
            taken[name].append(1000 * float(subprocess.check_output([sys.executable, "-c", code])))
    return {name: statistics.median(times) for name, times in taken.items()}


async def growth(url: str, ours: Contender, rounds: int) -> None:
    print("\n| 20,000 messages against 2,000, on HttpTransport | Large | Small | Ratio |")
    print("|---" * 4 + "|")
    sizes, saved = ("2000", "20000"), dict[str, str]()
    transcript: list[ChatMessage] = []

    def new_transcript(size: str) -> None:
        # Each run gets objects that have never been saved.
        transcript[:] = [ChatMessage.from_dict(plain_sample(n)) for n in range(int(size))]
        gc.collect()

    def no_transcript(_size: str) -> None:
        transcript.clear()
        gc.collect()

    async def save(size: str) -> None:
        saved[size] = uuid.uuid4().hex
        await Store(transport, workspace=WORKSPACE).save_history(saved[size], transcript)

    async def load(size: str) -> None:
        await Store(transport, workspace=WORKSPACE, window=None).load_history(saved[size])

    async with HttpTransport(url) as transport:
        for label, work, before in [
            ("First save", save, new_transcript),
            ("Whole load", load, no_transcript),
        ]:
            jobs = {size: functools.partial(work, size) for size in sizes}
            small, large = (await race(jobs, rounds, before)).values()
            peaks = []
            for size, job in jobs.items():
                before(size)
                tracemalloc.start()
                await job()
                peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
                tracemalloc.stop()
            compare(f"{label}: CPU ms", large.cpu, small.cpu)
            compare(f"{label}: peak MiB", peaks[1], peaks[0])
    turn = turns(saved)
    small, large = (await race({size: turn(size, ours) for size in sizes}, 20 * rounds)).values()
    compare("A turn: CPU ms", large.cpu, small.cpu)


def compare(label: str, large: float, small: float) -> None:
    print(f"| {label} | {large:.2f} | {small:.2f} | {large / small:.2f}x |", flush=True)


class Report:
    """Prints a table, row by row. The bars are for the default transport, HttpTransport."""

    def __init__(self) -> None:
        self.cpu: dict[str, Mapping[str, float]] = {}
        print(f"Python {platform.python_version()} on {platform.machine()}.", end=" ")
        print("Times are medians, and in brackets is the official SDK's divided by ours.\n")
        print("| Work | HttpTransport | AiohttpTransport | Official | Floor | Bar |")
        print("|---" * 6 + "|")

    def times(self, label: str, clock: str, times: Mapping[str, float], bar: float = 0) -> None:
        if clock == "CPU":
            self.cpu[label] = times
        cells = {name: f"{taken:.1f}" for name, taken in times.items()}
        for ours in ("httpx", "aiohttp"):
            cells[ours] += f" ({times['official'] / times[ours]:.2f}x)"
        is_met = times["official"] / times["httpx"] >= bar
        self._row(f"{label}: {clock} ms", cells, f"{bar:g}x" if bar else "", is_met)

    def amounts(self, label: str, amounts: Mapping[str, float], bar: float = 0) -> None:
        cells = {name: f"{round(amount, 1):g}" for name, amount in amounts.items()}
        self._row(label, cells, f"at most {bar}" if bar else "", amounts["httpx"] <= bar)

    def _row(self, label: str, cells: Mapping[str, str], bar: str, is_met: bool) -> None:
        verdict = bar and f"{bar}: {'met' if is_met else 'MISSED'}"
        print(f"| {label} | {' | '.join(cells.values())} | {verdict} |", flush=True)


async def main(options: argparse.Namespace) -> None:
    async def measure(
        label: str,
        work: Work,
        rounds: int,
        before: Callable[[str], None] | None = None,
        *,
        less_cpu: float = 0,
        requests: int = 0,
        kb: int = 0,
    ) -> None:
        """The keywords are the bars."""
        jobs = {name: work(name, one) for name, one in clients.items()}
        timings = await race(jobs, rounds, before)
        report.times(label, "CPU", {name: one.cpu for name, one in timings.items()}, less_cpu)
        report.times(label, "wall", {name: one.wall for name, one in timings.items()})
        counted = (await traffic(url, work, max(rounds // 6, 1))).items()
        most = {name: max(map(len, runs)) for name, runs in counted}
        report.amounts(f"{label}: most requests", most, requests)
        most_read = {name: max(map(sum, runs)) / 1000 for name, runs in counted}
        report.amounts(f"{label}: most kB read", most_read, kb)

    async def a_thread_each() -> dict[str, str]:
        return {name: await new_thread(url, THREAD_LENGTH, plain_sample) for name in clients}

    report, rounds = Report(), options.rounds
    if "import" in options.only:
        report.times("Import", "CPU", imports(max(rounds // 2, 1)), bar=1)
    async with LocalServer(python=options.server_python, startup_timeout=180) as server:
        url = server.url
        async with contenders(url) as clients:
            if "turn" in options.only:
                work = turns(await a_thread_each())
                await measure("A turn", work, rounds, less_cpu=1.8, requests=4, kb=20)
            if "context" in options.only:
                work = turns(await a_thread_each(), exclusive=True)
                await measure("A context and an exclusive save", work, rounds, requests=6, kb=20)
            if "load" in options.only:
                for count, message in [(THREAD_LENGTH, sample), (WINDOW, plain_sample)]:
                    work = loads(await new_thread(url, THREAD_LENGTH, message), count)
                    label = f"A cold load of {count:,} messages"
                    await measure(label, work, rounds, collect_garbage, less_cpu=2)
            if "growth" in options.only:
                await growth(url, clients["httpx"], max(rounds // 20, 1))
    if options.chart:
        options.chart.write_text(draw(report.cpu))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server-python")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=60, help="of turns and loads (default: 60)")
    asyncio.run(main(parser.parse_args()))
