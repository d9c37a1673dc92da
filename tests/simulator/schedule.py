"""One seeded schedule: several Stores of two users at work on threads of one name."""

import contextlib
import json
import logging
import random
import sys
from itertools import count
from unittest import mock

import attrs
import trio
import trio.testing

from memorylayer_client import Authority, ChatMessage, MemoryLayerError, Retry, Store
from tests.simulator import checks
from tests.simulator.followers import Followers
from tests.simulator.model import EPOCH
from tests.simulator.network import Network
from tests.support import text_of

GROWING = {"save": 10, "append": 3, "load": 3, "restart": 1, "json": 1.5}
REMOVING = {"remove": 2, "clear": 0.6, "delete": 0.6, "append_again": 0.4}
CHANGING = {
    "update": 2,
    "save_update": 1,
    "replace": 2,
    "undo": 0.5,
    "exclusive": 4,
    "compact": 0.5,
}
# Sizes are scaled down in some schedules, so that short threads take several batches and pages.
SMALL = {"BATCH_ROWS": 4, "OVERLAP_ROWS": 24, "SPARE_ROWS": 4, "SIGNPOST_SPACING": 8}
EDITIONS = ("sqlite", "postgresql")
MAX_REQUESTS = 20_000


@contextlib.contextmanager
def scaled(sizes):
    """Give these constants other values, in every module of the package that has them."""
    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("memorylayer_client.") and (own := sizes.keys() & vars(module)):
                patches.enter_context(
                    mock.patch.multiple(module, **{key: sizes[key] for key in own})
                )
        yield


@attrs.define(eq=False)
class Call:
    """One call to a Store, with what it was given and what came of it."""

    kind: str
    user: str
    store: str
    messages: list = attrs.Factory(list)
    names: list = attrs.Factory(list)
    started: float = 0.0
    ended: float = 0.0
    outcome: str = "cancelled"  # Or "ok", or the error's class.
    result: object = None
    known: frozenset = frozenset()  # The ids that have a revision, or that its Store has added.
    edits: frozenset = frozenset()  # The texts that the worker has written, and not yet saved.


class Worker:
    def __init__(self, schedule, name, user):
        self.schedule, self.chance, self.name, self.user = schedule, schedule.chance, name, user
        self.transcript, self.replaced, self.lives = [], [], count()
        self.removed, self.edits = [], set()
        self.restart()

    def restart(self):
        self.store_name, self.added = f"{self.name}.{next(self.lives)}", set()
        self.store = self.schedule.new_store(self.store_name, self.user)

    async def work(self, steps):
        for _ in range(steps):
            await trio.sleep(self.chance.uniform(0, self.schedule.pause))
            mix = self.schedule.mix
            [kind] = self.chance.choices(list(mix), list(mix.values()))
            await getattr(self, f"do_{kind}")()

    async def call(self, kind, method, *args, messages=(), names=(), **options):
        """Make a call, and mostly repeat it after a failure, perhaps as a restarted worker."""
        while True:
            call = Call(kind, self.user, self.store_name, list(messages), list(names))
            call.started, call.edits = trio.current_time(), frozenset(self.edits)
            call.known = frozenset(m.id for m in messages if m.revision or m.id in self.added)
            self.schedule.calls.append(call)
            self.schedule.network.calls[trio.lowlevel.current_task()] = call
            self.schedule.log(self.store_name, "CALLS", kind, [m.text for m in messages], names)
            cancels = self.chance.random() < self.schedule.cancels
            with trio.move_on_after(self.chance.uniform(0, 0.012) if cancels else 60):
                try:
                    call.result = await getattr(self.store, method)("t", *args, **options)
                    call.outcome = "ok"
                except (MemoryLayerError, ValueError) as error:
                    assert isinstance(error, MemoryLayerError) or "update=True" in str(error)
                    call.outcome, call.result = type(error).__name__, error
            call.ended = trio.current_time()
            shown = [m.text for m in call.result] if kind == "load" and call.outcome == "ok" else 0
            self.schedule.log(self.store_name, "ENDS", kind, call.outcome, shown or call.result)
            self.added.update(getattr(call.result, "appended", ()))
            if call.outcome == "ok" and kind in checks.UPDATES:
                self.edits.difference_update(message.text for message in messages)
            if call.outcome in ("ok", *checks.REFUSALS) or self.chance.random() < 0.2:
                return call
            if self.chance.random() < 0.3:
                self.restart()

    def new(self):
        """New messages, or now and then the next ones of a script that all workers share."""
        size = self.chance.choice([1, 1, 2, 2, 3, 6])
        if self.chance.random() < self.schedule.sharing:
            held = {message.id for message in self.transcript}
            names = [name for n in range(200) if (name := f"s{n}") not in held][:size]
        else:
            names = [f"m{next(self.schedule.numbers[self.user])}" for _ in range(size)]
        time = self.schedule.network.model.now() if names[0][0] == "m" else EPOCH.isoformat()
        return [
            ChatMessage(id=name, role="user", content=f"{name}/{self.user}", created_at=time)
            for name in names
        ]

    def edited(self, message):
        text = f"{message.id}/{self.user}/v{next(self.schedule.numbers[self.user])}"
        self.edits.add(text)
        return attrs.evolve(message, content=text)

    def some(self):
        plain = [message for message in self.transcript if message.role == "user"]
        return plain[-1:] if self.chance.random() < 0.5 else self.chance.sample(plain, bool(plain))

    async def do_restart(self):
        self.restart()

    async def do_json(self):
        """The list goes through a queue, perhaps to another process."""
        text = json.dumps([message.to_dict() for message in self.transcript])
        self.transcript = list(map(ChatMessage.from_dict, json.loads(text)))
        if self.chance.random() < 0.5:
            self.restart()

    async def do_save(self, kind="save", **options):
        self.transcript = self.transcript + self.new()
        messages = self.transcript[-self.chance.choice([1000, 1000, 8]) :]
        call = await self.call(kind, "save_history", messages, messages=messages, **options)
        if call.outcome in checks.REFUSALS and self.chance.random() < 0.7:
            await self.do_load()
        return call

    async def do_append_again(self):
        again = self.removed[-1:]
        self.transcript = [m for m in self.transcript if m.id not in checks.ids(again)] + again
        await self.call("append", "append_messages", again, messages=again)

    async def do_append(self):
        new = self.new()
        self.transcript = self.transcript + new
        await self.call("append", "append_messages", new, messages=new)

    async def do_load(self):
        window = self.chance.choice([None, None, 3, 10])
        call = await self.call("load", "load_history", names=[window], window=window)
        if call.outcome == "ok":
            self.transcript = list(call.result)

    async def do_remove(self):
        self.removed = self.some()
        names = checks.ids(self.removed)
        await self.call("remove", "remove_messages", names, names=names)
        if self.chance.random() < 0.5:
            self.transcript = [message for message in self.transcript if message.id not in names]

    async def do_clear(self, kind="clear", method="delete_history"):
        await self.call(kind, method)
        if self.chance.random() < 0.5:
            self.transcript = []

    async def do_delete(self):
        await self.do_clear("delete", "delete_thread")

    def _edit_one(self):
        changed = {message.id: self.edited(message) for message in self.some()}
        self.transcript = [changed.get(message.id, message) for message in self.transcript]
        return list(changed.values())

    async def do_update(self):
        for message in self._edit_one():
            await self.call("update", "update_message", message, messages=[message])

    async def do_save_update(self):
        self._edit_one()
        await self.do_save("save_update", update=True)

    async def do_replace(self, new=None):
        size = self.chance.choice([1, 1, 2, 3])
        new = (self.new() if self.chance.random() < 0.9 else []) if new is None else new
        old, self.transcript = self.transcript[-size:], self.transcript[:-size] + new
        self.replaced, names = old, [message.id for message in old]
        await self.call("replace", "replace_messages", names, new, messages=new, names=names)

    async def do_undo(self):
        held = {message.id for message in self.transcript}
        await self.do_replace([message for message in self.replaced if message.id not in held])

    async def do_exclusive(self):
        await self.do_load()
        if (await self.do_save("exclusive", exclusive=True)).outcome not in (
            "ok",
            *checks.REFUSALS,
        ):
            await self.do_load()

    async def do_compact(self):
        for message in self.some():
            text = f"summary/{self.user}"
            await self.call("compact", "compact", text, names=[message.id], through=message.id)


class Schedule:
    worker = Worker

    def __init__(self, seed, edition="sqlite"):
        self.edition, self.workers = edition, []
        self.seed, self.chance, self.calls, self.trace = seed, random.Random(seed), [], []
        chance, self.error = self.chance, None
        self.users = ["alice", "bob"][: chance.choice([1, 1, 2])]
        self.numbers = {user: count(1) for user in self.users}
        self.mix = GROWING | (REMOVING if chance.random() < 0.55 else {})
        self.mix |= CHANGING if chance.random() < 0.6 else {}
        self.small = chance.random() < 0.5
        self.sharing, self.pause = chance.choice([0, 0, 0.5, 1]), chance.choice([0.002, 0.01, 0.05])
        self.cancels = chance.choice([0, 0.15])
        faults = ["drop", "unanswered", "late", "500"]
        self.odds = {name: chance.choice([0, 0.03, 0.08]) for name in faults}
        self.odds["rollback"] = chance.choice([0, 0, 0.03])
        self.verify, self.skew = True, 0.0
        if edition == "postgresql":
            # From less than one request's time to more than the whole schedule's.
            self.odds["rollback"], self.skew = 0, chance.choice([0, 0, 0.001, 0.01, -0.05, 1])
            self.verify = chance.random() < 0.7

    def log(self, *words):
        assert len(self.trace) < 2 * MAX_REQUESTS, "the requests do not end"
        self.trace.append((trio.current_time(), words))

    def history(self, user, final):
        return checks.History(self, user, final)

    def new_store(self, name, user, transport=None, **options):
        return Store(
            transport or self.network.transport(name),
            workspace="w",
            authority=Authority(grant_id=name, subject_id=user),
            retry=Retry(
                attempts=self.chance.choice([1, 4, 8, 8]), initial_delay=0.002, max_delay=0.02
            ),
            verify=self.verify,
            **options,
        )

    def run(self):
        """Return what went wrong, as sentences."""
        clock = trio.testing.MockClock(autojump_threshold=0)
        with contextlib.ExitStack() as patches:
            # The switch and the generator that trio keeps for replaying a run.
            patches.enter_context(
                mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
            )
            patches.enter_context(mock.patch("trio._core._run._r", random.Random(self.seed)))
            patches.callback(random.setstate, random.getstate())
            random.seed(self.seed)
            logging.disable(logging.WARNING)
            patches.callback(logging.disable, logging.NOTSET)
            patches.enter_context(scaled(SMALL if self.small else {}))
            try:
                return trio.run(self._main, clock, clock=clock)
            except Exception as error:
                self.error = error
                return [f"it raised {error!r}"]

    async def _main(self, clock):
        self.network = Network(clock, self.chance, self.odds, self.log, self.edition, self.skew)
        followers = Followers(self)
        async with trio.open_nursery() as background:
            background.start_soon(self.network.run)
            if self.chance.random() < 0.3:  # They cost as much as all the rest.
                followers.start(background)
            async with trio.open_nursery() as workers:
                for number in range(self.chance.randint(1, 3) + len(self.users) - 1):
                    worker = self.worker(self, f"w{number}", self.users[number % len(self.users)])
                    self.workers.append(worker)
                    workers.start_soon(worker.work, self.chance.randint(2, 7))
            await self.network.settle()
            self.log("checks", "begin")
            problems = await checks.everything(self, followers)
            background.cancel_scope.cancel()
        return problems

    def report(self, problems):
        lines = [f"{time:.4f} {' '.join(map(_short, words))}" for time, words in self.trace]
        setting = f"odds {self.odds}, verify {self.verify}, small {self.small}, skew {self.skew}"
        return "\n".join([*lines, f"seed {self.seed}: {setting}", *problems])


def _short(word):
    if not isinstance(word, bytes):
        return str(word).replace("/v1/threads", "").replace("workspace_id=w", "")
    data = json.loads(word or "{}")
    rows = [
        f"{row.get('message_index', '')}:{row.get('created_at', '')[17:-1]}:{row['id'][:9]}:"
        + (text_of(row) or ("tombstone" if row["content"] else "empty"))
        + row["metadata"].get("reply_status", "")
        + _short_mark(row["metadata"]["scitrera"].get("memorylayer_client_mark", {}))
        for row in data.get("messages", ())
    ]
    rest = [f"{key}={data[key]}" for key in data if "count" in key or key == "detail"]
    return " ".join(rows + rest)


def _short_mark(mark):
    said = {key: value for key, value in mark.items() if key not in ("format", "row") and value}
    said["seen"] = said.get("seen", ())[:2]
    return str(said or "").replace("2026-01-01T00:00:", "").replace("+00:00", "")
