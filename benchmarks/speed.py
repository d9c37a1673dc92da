"""Measures client CPU time beside the official SDK and bare httpx, on the real server."""

import argparse
import compileall
import functools
import gc
import platform
import random
import statistics
import subprocess
import sys
import time
import tracemalloc
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import anyio

import memorylayer_client
from memorylayer_client import ChatMessage, HttpTransport, Store
from memorylayer_client.local import LocalServer

from .chart import draw
from .contenders import WORKSPACE, Contender, contenders, sample

Job = Callable[[], Awaitable[object]]

PARTS = ["import", "load", "turn", "bursts", "growth"]
# Longer than any client, or the server, keeps an idle connection.
IDLE_SECONDS = 6.0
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


def medians(samples: Mapping[str, list[Timing]]) -> dict[str, Timing]:
    """Each contender's medians, leaving out the round that warmed it up."""
    return {
        name: Timing(*map(statistics.median, zip(*taken[1:], strict=True)))
        for name, taken in samples.items()
    }


def shuffled(names: Collection[str], rounds: int) -> Iterator[str]:
    """The names in a new order each round, with one more round to warm up."""
    chance = random.Random(0)
    for _ in range(rounds + 1):
        yield from chance.sample(list(names), len(names))


def collect_garbage(_name: str) -> None:
    gc.collect()  # So that no job pays for the garbage of the one before.


async def race(
    jobs: Mapping[str, Job], rounds: int, before: Callable[[str], None] | None = None
) -> dict[str, Timing]:
    samples: dict[str, list[Timing]] = {name: [] for name in jobs}
    for name in shuffled(jobs, rounds):
        if before:
            before(name)
        samples[name].append(await timed(jobs[name]))
    return medians(samples)


async def bursts(jobs: Mapping[str, Job], rounds: int) -> list[dict[str, Timing]]:
    """Time each job after its client has been idle, and again straight afterwards."""
    after_idling: dict[str, list[Timing]] = {name: [] for name in jobs}
    back_to_back: dict[str, list[Timing]] = {name: [] for name in jobs}
    last_used = dict.fromkeys(jobs, anyio.current_time())
    for name in shuffled(jobs, rounds):
        await anyio.sleep_until(last_used[name] + IDLE_SECONDS)
        for samples in (after_idling, back_to_back):
            collect_garbage(name)
            samples[name].append(await timed(jobs[name]))
        last_used[name] = anyio.current_time()
    return [medians(after_idling), medians(back_to_back)]


async def new_thread(client: Contender, size: int) -> tuple[str, list[object]]:
    thread_id, transcript = uuid.uuid4().hex, [client.message(sample(n)) for n in range(size)]
    await client.save(thread_id, transcript, size)
    return thread_id, transcript


async def loads(clients: dict[str, Contender], threads: int, size: int) -> dict[str, Job]:
    """Return a job for each client that loads some threads, all at once."""
    ids = [(await new_thread(clients["httpx"], size))[0] for _ in range(threads)]

    async def load(client: Contender, thread_id: str) -> None:
        assert len(await client.load(thread_id, size)) == size

    async def load_all(client: Contender) -> None:
        async with anyio.create_task_group() as tasks:
            for thread_id in ids:
                tasks.start_soon(load, client, thread_id)

    return {name: functools.partial(load_all, client) for name, client in clients.items()}


async def turns(client: Contender, size: int, count: int, *, threads: int = 1) -> Job:
    """Return a job that saves one two-message turn, to each of some threads in rotation."""
    work = [await new_thread(client, size) for _ in range(threads)]
    plan = [
        (*work[n % threads], [client.message(sample(size + 2 * n + k)) for k in (0, 1)])
        for n in range(count + 1)
    ]

    async def turn() -> None:
        thread_id, transcript, messages = plan.pop(0)
        transcript += messages
        await client.save(thread_id, transcript, 2)

    return turn


def imports(rounds: int) -> dict[str, Timing]:
    compileall.compile_dir(Path(memorylayer_client.__file__).parent, quiet=1)
    taken: dict[str, list[float]] = {name: [] for name in IMPORTS}
    for _ in range(rounds):
        for name, statement in IMPORTS.items():
            code = (
                f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
            )
            taken[name].append(1000 * float(subprocess.check_output([sys.executable, "-c", code])))
    return {name: Timing(statistics.median(times), float("nan")) for name, times in taken.items()}


async def growth(url: str, ours: Contender) -> None:
    print("\n| Growth, on HttpTransport | Large | Small | Ratio |\n|---|---|---|---|")
    jobs = {
        "2000": await turns(ours, 2000, 100, threads=2),
        "20": await turns(ours, 20, 100, threads=20),
    }
    long, short = (await race(jobs, 100)).values()
    compare("A turn at 2,000 messages against 20: CPU ms", long.cpu, short.cpu)

    saved: dict[str, str] = {}
    transcript: list[ChatMessage] = []

    def new_transcript(size: str) -> None:
        # A message remembers its digest, so each run gets objects that have never been saved.
        transcript[:] = [ChatMessage.from_dict(sample(n)) for n in range(int(size))]
        gc.collect()

    async def save(size: str) -> None:
        saved[size] = uuid.uuid4().hex
        await Store(transport, workspace=WORKSPACE).save_history(saved[size], transcript)

    async def load(size: str) -> None:
        await Store(transport, workspace=WORKSPACE, window=None).load_history(saved[size])

    async with HttpTransport(url) as transport:
        for label, work, rounds, before in [
            ("First save", save, 7, new_transcript),
            ("Load", load, 21, collect_garbage),
        ]:
            jobs = {size: functools.partial(work, size) for size in ("2000", "20000")}
            small, large = (await race(jobs, rounds, before)).values()
            peaks = []
            for size, job in jobs.items():
                before(size)
                tracemalloc.start()
                await job()
                peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
                tracemalloc.stop()
            transcript.clear()
            compare(f"{label}, 20,000 against 2,000: CPU ms", large.cpu, small.cpu)
            compare(f"{label}, 20,000 against 2,000: peak MiB", peaks[1], peaks[0])


def compare(label: str, large: float, small: float) -> None:
    print(f"| {label} | {large:.2f} | {small:.2f} | {large / small:.2f}x |", flush=True)


async def main(options: argparse.Namespace) -> None:
    print(f"Python {platform.python_version()} on {platform.machine()}; medians in ms\n")
    print("| Work | httpx | aiohttp | Official | Floor | Official / httpx | Official / aiohttp |")
    print("|---" * 7 + "|")
    results: dict[str, dict[str, Timing]] = {}

    def report(label: str, timings: dict[str, Timing]) -> None:
        results[label] = timings
        for clock in ("cpu", "wall")[: 1 if label == "Import" else 2]:
            times = {name: getattr(timing, clock) for name, timing in timings.items()}
            cells = [f"{taken:.2f}" for taken in times.values()]
            cells += [f"{times['official'] / times[ours]:.2f}x" for ours in ("httpx", "aiohttp")]
            print(f"| {label}: {clock} | {' | '.join(cells)} |", flush=True)

    if "import" in options.only:
        report("Import", imports(201))
    async with (
        LocalServer(python=options.server_python) as server,
        contenders(server.url) as clients,
    ):
        if "load" in options.only:
            jobs = await loads(clients, 1, 1000)
            report("Load 1,000 messages", await race(jobs, 41, collect_garbage))
        if "turn" in options.only:
            jobs = {name: await turns(client, 20, 400) for name, client in clients.items()}
            report("Save a turn", await race(jobs, 400))
        if "bursts" in options.only:
            after_idling, back_to_back = await bursts(await loads(clients, 500, 4), options.bursts)
            report("500 loads at once, back to back", back_to_back)
            report("500 loads at once, after six idle seconds", after_idling)
        if "growth" in options.only:
            await growth(server.url, clients["httpx"])
    if options.chart:
        cpu = {label: {name: t.cpu for name, t in row.items()} for label, row in results.items()}
        options.chart.write_text(draw(cpu))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server-python")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--bursts", type=int, default=21, help="rounds of bursts (default: 21)")
    anyio.run(main, parser.parse_args())
