"""Drives writers and followers through faults, then audits the server's database directly.

Exits with an error unless our client doubled, lost, reordered, missed and brought back nothing.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter

import httpx

from tests.conflicts import rival

from ..clients import OFFICIAL, OURS
from ..servers import EDITIONS, Server, port_of
from ..tables import print_table
from . import editors
from .proxy import FaultyProxy

WRITERS, THREADS, WORKER_KILLS, SERVER_KILLS = 6, 2, 12, 2
FOLLOWER_GRACE = 10
TURNS_PER_EDIT = 6
SECONDS_BETWEEN_CONFLICTS = 0.05


class Campaign:
    """One SDK's run. Every client is a process of its own, so that it can be killed."""

    def __init__(self, sdk: str, options: argparse.Namespace, server: Server) -> None:
        self.sdk, self.options, self.server = sdk, options, server
        self.turns = -(-options.messages // (2 * WRITERS))
        self.turns_done = dict.fromkeys((f"s{options.seed}w{n}" for n in range(WRITERS)), 0)
        # The official SDK has none of the calls that these make.
        threads = {"editor0": editors.SHARED_THREAD, "editor1": "e1", "editor2": "e2"}
        self.editors = {f"s{options.seed}{k}": v for k, v in threads.items() if sdk == "ours"}
        self.racers = [f"racer{n}" for n in range(3) if sdk == "ours"]
        self.steps = self.turns // TURNS_PER_EDIT
        self.watched: dict[str, dict[str, str]] = {name: {} for name in self.editors.values()}
        self.audit_of_edits: dict[str, int] = {}
        self.running: dict[str, asyncio.subprocess.Process] = {}
        self.followed: Counter[str] = Counter()
        self.stack = contextlib.AsyncExitStack()
        self.url, self.conflicts, self.removals_shown = "", 0, 0

    async def lines(self, name: str, *args: str, is_editor: bool = False):
        """Run a process of `editors.py` or else `workers.py`, and yield what it prints."""
        role = [f"{__package__}.editors"] if is_editor else [f"{__package__}.workers", self.sdk]
        command = [sys.executable, "-m", *role, self.url, *args]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        self.running[name] = process
        try:
            async for line in process.stdout:
                yield line.decode().strip()
            if await process.wait() > 0:
                raise RuntimeError(f"{name} crashed")
        finally:
            del self.running[name]
            if process.returncode is None:
                process.kill()
                await process.wait()

    async def writer(self, name: str, thread_id: str) -> None:
        """Keep a worker going. One that is killed starts again at its first unacknowledged turn."""
        while self.turns_done[name] < self.turns:
            async for line in self.lines(
                name, thread_id, name, str(self.turns_done[name]), str(self.turns)
            ):
                self.turns_done[name] = int(line) + 1

    async def editor(self, name: str, thread_id: str) -> None:
        """Keep an editor or a racer going, as `writer` does a worker."""
        done = 0
        while done < self.steps:
            arguments = thread_id, name, str(done), str(self.steps)
            async for line in self.lines(name, *arguments, is_editor=True):
                done = int(line) + 1

    async def watcher(self, thread_id: str) -> None:
        """Follow an edited thread, and keep the texts that a screen would show."""
        shown = self.watched[thread_id]
        async for line in self.lines(f"watcher of {thread_id}", thread_id, is_editor=True):
            match json.loads(line):
                case "reset":
                    shown.clear()
                case [message_id, None]:
                    del shown[message_id]
                case [message_id, text]:
                    shown[message_id] = text

    async def follower(self, thread_id: str) -> None:
        """Follow a thread of the workers, and count how often each message is on the screen."""
        async for line in self.lines(f"follower of {thread_id}", thread_id):
            is_removal = line.startswith("-")
            self.followed[line.removeprefix("-")] += -1 if is_removal else 1
            self.removals_shown += is_removal

    async def saboteur(self) -> None:
        """Kill the server and the clients, each at a random point in the workers' progress."""
        chance = random.Random(self.options.seed)
        victims = ["server"] * SERVER_KILLS + chance.choices(list(self.turns_done), k=WORKER_KILLS)
        victims += 2 * [*self.editors, *self.racers]
        for progress, victim in sorted((chance.uniform(0.05, 0.85), one) for one in victims):
            while sum(self.turns_done.values()) < progress * self.turns * WRITERS:
                await asyncio.sleep(0.01)
            if victim == "server":
                await asyncio.to_thread(self.server.crash)
            elif victim in self.running:
                with contextlib.suppress(ProcessLookupError):
                    self.running[victim].kill()

    async def cause_rollbacks(self) -> None:
        """Each conflict makes a SQLite server undo whatever it has not committed."""
        with rival(self.server.url) as other:
            while True:
                await asyncio.sleep(SECONDS_BETWEEN_CONFLICTS)
                with contextlib.suppress(httpx.TransportError):  # The server is being restarted.
                    await asyncio.to_thread(other.roll_back)
                self.conflicts = other.conflicts

    async def run(self) -> Counter[str]:
        """Return how many requests met each fault."""
        async with (
            self.stack,
            asyncio.timeout(self.options.time_limit),
            asyncio.TaskGroup() as tasks,
        ):
            proxy = FaultyProxy(port_of(self.server.url), self.options.seed)
            listener = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
            self.stack.callback(listener.close)
            self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            followers = [tasks.create_task(self.follower(f"t{n}")) for n in range(THREADS)]
            writers = [
                self.writer(name, f"t{n % THREADS}") for n, name in enumerate(self.turns_done)
            ]
            followers += [tasks.create_task(self.watcher(name)) for name in self.watched]
            if self.options.edition == "sqlite":
                followers.append(tasks.create_task(self.cause_rollbacks()))
            threads = self.editors | dict.fromkeys(self.racers, editors.RACE_THREAD)
            writers += [self.editor(name, thread_id) for name, thread_id in threads.items()]
            await asyncio.wait(map(tasks.create_task, [self.saboteur(), *writers]))
            await asyncio.sleep(FOLLOWER_GRACE)
            for follower in followers:
                follower.cancel()
            if self.editors:
                self.audit_of_edits = await editors.audit(
                    self.server.url, self.editors, self.racers, self.steps, self.watched
                )
        return proxy.faults

    def audit(self) -> dict[str, int]:
        names = self.server.message_ids()
        stored = Counter(name for name in names if name.partition("-")[0] in self.turns_done)
        sent = {name: [f"{name}-{n}" for n in range(2 * self.turns)] for name in self.turns_done}
        every = [message_id for ids in sent.values() for message_id in ids]
        return {
            "Extra copies stored": stored.total() - len(stored),
            "Lost": sum(message_id not in stored for message_id in every),
            "Writers whose order was broken": sum(
                [one for one in stored if one.startswith(f"{name}-")]
                != [i for i in ids if i in stored]
                for name, ids in sent.items()
            ),
            "Missed by a follower": sum(not self.followed[message_id] for message_id in every),
            "Shown twice by a follower": sum(self.followed[name] > 1 for name in every),
            **self.audit_of_edits,
        }


async def main(options: argparse.Namespace) -> bool:
    results = {}
    for sdk in options.sdk:
        with EDITIONS[options.edition](options.server_python) as server:
            campaign, started = Campaign(sdk, options, server), time.monotonic()
            faults = await campaign.run()
            results[sdk] = campaign.audit()
        count, seconds = 2 * campaign.turns * WRITERS, time.monotonic() - started
        print(
            f"{sdk} on {options.edition}, seed {options.seed}: {seconds:.0f} s",
            f"  requests by fault: {dict(sorted(faults.items()))}",
            f"  conflicts that made the server roll back: {campaign.conflicts}",
            f"  messages that a follower removed and added again: {campaign.removals_shown}\n",
            sep="\n",
            file=sys.stderr,
        )
    labels = dict.fromkeys(label for counts in results.values() for label in counts)
    print_table(
        [f"Of {count:,} messages", *(OURS if sdk == "ours" else OFFICIAL for sdk in results)],
        [
            [label, *(f"{one[label]:,}" if label in one else "Not run" for one in results.values())]
            for label in labels
        ],
    )
    return any(results.get("ours", {}).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=2400)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--sdk", nargs="+", choices=["ours", "official"], default=["ours", "official"]
    )
    parser.add_argument("--time-limit", type=float, default=1800, help="seconds for each SDK")
    parser.add_argument("--edition", choices=EDITIONS, default="sqlite")
    parser.add_argument("--server-python", help="an interpreter that has the server")
    sys.exit(asyncio.run(main(parser.parse_args())))
