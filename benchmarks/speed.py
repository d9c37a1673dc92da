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
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import anyio

import memorylayer_client
from memorylayer_client import ChatMessage, HttpTransport, Store
from memorylayer_client.local import LocalServer

from .chart import draw
from .contenders import WORKSPACE, Contender, contenders, sample

Job = Callable[[], Awaitable[object]]

IMPORTS = {
    "ours": "from memorylayer_client import ChatMessage, HttpTransport, Store",
    "official": "import memorylayer, scitrera_messaging_spec.memorylayer",
    "floor": "import httpx, json",
}


class Timing(NamedTuple):
    """Medians, in milliseconds."""

    cpu: float
    wall: float


def collect_garbage(_name: str) -> None:
    gc.collect()  # So that no job pays for the garbage of the one before.


async def race(
    jobs: Mapping[str, Job], rounds: int, before: Callable[[str], None] | None = None
) -> dict[str, Timing]:
    """Run the jobs in a new order each round, after one round to warm up."""
    samples: dict[str, list[Timing]] = {name: [] for name in jobs}
    chance = random.Random(0)
    for _ in range(rounds + 1):
        for name in chance.sample(list(jobs), len(jobs)):
            if before:
                before(name)
            cpu, wall = time.process_time(), time.perf_counter()
            await jobs[name]()
            samples[name].append(Timing(time.process_time() - cpu, time.perf_counter() - wall))
    return {
        name: Timing(*(1000 * statistics.median(column) for column in zip(*taken[1:], strict=True)))
        for name, taken in samples.items()
    }


async def new_thread(client: Contender, size: int) -> tuple[str, list[object]]:
    thread_id, transcript = uuid.uuid4().hex, [client.message(sample(n)) for n in range(size)]
    await client.save(thread_id, transcript, size)
    return thread_id, transcript


async def loads(
    clients: dict[str, Contender], threads: int, size: int, rounds: int
) -> dict[str, Timing]:
    ids = [(await new_thread(clients["ours"], size))[0] for _ in range(threads)]

    async def load(client: Contender, thread_id: str) -> None:
        assert len(await client.load(thread_id, size)) == size

    async def load_all(client: Contender) -> None:
        async with anyio.create_task_group() as tasks:
            for thread_id in ids:
                tasks.start_soon(load, client, thread_id)

    return await race(
        {name: functools.partial(load_all, c) for name, c in clients.items()},
        rounds,
        collect_garbage,
    )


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


async def growth(url: str) -> None:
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
    print("| Work | Ours | Official | Floor | Official / ours |\n|---|---|---|---|---|")
    results: dict[str, dict[str, Timing]] = {}

    def report(label: str, timings: dict[str, Timing]) -> None:
        results[label] = timings
        for clock in ("cpu", "wall")[: 1 if label == "Import" else 2]:
            ours, official, floor = (getattr(timing, clock) for timing in timings.values())
            figures = f"{ours:.2f} | {official:.2f} | {floor:.2f} | {official / ours:.2f}x"
            print(f"| {label}: {clock} | {figures} |", flush=True)

    report("Import", imports(21))
    async with (
        LocalServer(python=options.server_python) as server,
        contenders(server.url) as clients,
    ):
        report("Load 1,000 messages", await loads(clients, 1, 1000, 41))
        jobs = {name: await turns(client, 20, 400) for name, client in clients.items()}
        report("Save a turn", await race(jobs, 400))
        report("500 small loads at once", await loads(clients, 500, 4, 7))

        print("\n| Growth, ours alone | Large | Small | Ratio |\n|---|---|---|---|")
        ours = clients["ours"]
        jobs = {
            "2000": await turns(ours, 2000, 100, threads=2),
            "20": await turns(ours, 20, 100, threads=20),
        }
        long, short = (await race(jobs, 100)).values()
        compare("A turn at 2,000 messages against 20: CPU ms", long.cpu, short.cpu)
        await growth(server.url)
    if options.chart:
        cpu = {label: {name: t.cpu for name, t in row.items()} for label, row in results.items()}
        options.chart.write_text(draw(cpu))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server-python")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    anyio.run(main, parser.parse_args())
