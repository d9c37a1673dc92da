"""One table that sets ways of doing the same work beside the official SDK's."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .clients import connected
from .link import link_to
from .tables import beside, figure, print_table
from .timing import Job, race

LATENCY = 0.020


class Entry(NamedTuple):
    """A row of the table. `work` is given the open client and the id of the row's own thread."""

    label: str
    client: str
    work: Callable[[Any, str], Awaitable[object]]


async def _job(stack: contextlib.AsyncExitStack, entry: Entry, url: str, thread_id: str) -> Job:
    client = await stack.enter_async_context(connected(entry.client, url))
    return functools.partial(entry.work, client, thread_id)


async def compare(
    title: str, url: str, threads: Mapping[Entry, str], *, rounds: int, warm_up: int
) -> None:
    """Print the table. The first entry is the baseline of the others.

    The link runs in this process, so CPU time is taken in rounds that do not pass through it.
    """
    async with contextlib.AsyncExitStack() as stack:
        jobs = {one.label: await _job(stack, one, url, name) for one, name in threads.items()}
        await race(jobs, warm_up)
        near = await race(jobs, rounds)

        links, far_rounds = {}, max(rounds // 4, 1)
        for entry, thread_id in threads.items():
            link = await stack.enter_async_context(link_to(url, latency=LATENCY))
            links[entry.label] = link
            jobs[entry.label] = await _job(stack, entry, link.url, thread_id)
        await race(jobs, 2)  # The new clients connect, and read their threads.
        for link in links.values():
            link.reset()
        far = await race(jobs, far_rounds)

    baseline = next(iter(jobs))

    def row(label: str) -> Sequence[str]:
        def time(value: float, official: float) -> str:
            return figure(value) if label == baseline else beside(value, official)

        link = links[label]
        return [
            label,
            time(near[label].cpu, near[baseline].cpu),
            time(near[label].wall, near[baseline].wall),
            time(far[label].wall, far[baseline].wall),
            f"{round(link.requests / far_rounds, 1):g}",
            figure(link.bytes_sent / far_rounds / 1000),
            figure(link.bytes_received / far_rounds / 1000),
        ]

    times = ["CPU, ms", "Loopback, ms", "Network, ms"]
    print_table([title, *times, "Requests", "kB sent", "kB received"], map(row, jobs))
