"""Timing jobs against each other on a machine whose speed drifts."""

import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple

Job = Callable[[], Awaitable[object]]


class Timing(NamedTuple):
    """This process's CPU time and the wall time, in milliseconds."""

    cpu: float
    wall: float


async def timed(job: Job) -> Timing:
    cpu, wall = time.process_time(), time.perf_counter()
    await job()
    return Timing(1000 * (time.process_time() - cpu), 1000 * (time.perf_counter() - wall))


def median(timings: Iterable[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


async def race(jobs: Mapping[str, Job], rounds: int) -> dict[str, Timing]:
    """Run every job once a round, in a newly shuffled order, and return each one's medians."""
    chance, timings = random.Random(0), {name: list[Timing]() for name in jobs}
    for _ in range(rounds):
        for name in chance.sample(list(jobs), len(jobs)):
            timings[name].append(await timed(jobs[name]))
    return {name: median(taken) for name, taken in timings.items()}
