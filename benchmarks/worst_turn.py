"""Where the time goes in our slowest turn: a context and a short reply."""

import contextlib
import signal
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from memorylayer_client import ChatMessage

from .clients import OURS, Ours, connected
from .link import link_to
from .options import Options
from .samples import TEXT
from .servers import Sqlite
from .tables import figure, print_table
from .timing import Job, Timing, median, timed
from .turns import load_context, new_thread, reply_turn

# A sample belongs to the innermost frame whose module's name starts with one of these.
AREAS = {
    "Sending requests and receiving replies": (
        "httpx",
        "httpcore",
        "h11",
        "memorylayer_client._transport",
    ),
    "Parsing JSON and decoding messages": (
        "json",
        "memorylayer_client._messages",
        "memorylayer_client._transcript.rows.codec",
        "memorylayer_client._transcript.rows.marks",
    ),
    "The rest of this package": ("memorylayer_client",),
}
NO_AREA = "The event loop and its sockets"


def _steps(client: Ours, thread_id: str) -> dict[str, Job]:
    """Return the parts of one turn, which are to be run in order."""
    block, context = contextlib.AsyncExitStack(), list[ChatMessage]()

    async def load() -> None:
        context.extend([*await load_context(client, thread_id), ChatMessage.user(TEXT)])

    async def begin() -> None:
        reply = await block.enter_async_context(client.store.reply(thread_id, context))
        await reply.write(TEXT)

    return {"`load_context`": load, "Entering the block": begin, "Leaving it": block.aclose}


def _area(frame: FrameType | None) -> str:
    while frame:
        for area, modules in AREAS.items():
            if frame.f_globals.get("__name__", "").startswith(modules):
                return area
        frame = frame.f_back
    return NO_AREA


@contextlib.contextmanager
def _sampling() -> Iterator[Counter[str]]:
    """Count where the CPU is at each tick. cProfile would exaggerate the many small calls."""
    samples = Counter[str]()
    signal.signal(signal.SIGPROF, lambda _signal, frame: samples.update([_area(frame)]))
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    try:
        yield samples
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


async def measure(options: Options) -> None:
    with Sqlite(options.server_python) as server:
        thread_id, timings = await new_thread(server.url, OURS), dict[str, list[Timing]]()
        async with connected(OURS, server.url) as client:
            await reply_turn(client, thread_id)  # The Store gets to know the thread.
            with _sampling() as samples:
                for _ in range(options.scaled(100)):
                    for step, job in _steps(client, thread_id).items():
                        timings.setdefault(step, []).append(await timed(job))
        rows = []
        async with link_to(server.url) as link, connected(OURS, link.url) as client:
            await reply_turn(client, thread_id)
            for step, job in _steps(client, thread_id).items():
                link.reset()
                await job()
                traffic = str(link.requests), figure(link.bytes_received / 1000)
                rows.append([step, *map(figure, median(timings[step])), *traffic])
    print_table(["A turn with `reply`", "CPU, ms", "Loopback, ms", "Requests", "kB received"], rows)
    print_table(
        ["Its CPU time", "Share"],
        [[area, f"{count / samples.total():.0%}"] for area, count in samples.most_common()],
    )
