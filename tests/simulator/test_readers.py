"""Every reader, cold or warm, gives the same function of a whole load, on any thread.

Each seed grows one thread on a model, with every kind of change, some of them killed before they
have tidied. A plain list that gets the same changes says what a whole load must be.
"""

import contextlib
import json
import os
import random
from itertools import count

import anyio
import attrs
import pytest
import trio.testing

from memorylayer_client import (
    ChatMessage,
    MessageRef,
    MessageRemoved,
    Request,
    Store,
    ToolCallPart,
)
from memorylayer_client._transcript.read.selection import estimate_tokens, select
from memorylayer_client._transcript.rows.roles import is_summary
from tests.simulator.network import DirectTransport
from tests.simulator.schedule import EDITIONS
from tests.support import Killed, Via, foreign_row, ids

pytestmark = pytest.mark.anyio

SEEDS = int(os.environ.get("READER_SEEDS", 0))
CHANGES = {
    "turns": 5,
    "bulk": 3,
    "foreign": 2,
    "tools": 1,
    "update": 4,
    "replace": 3,
    "remove": 2,
    "foreign_delete": 1,
    "compact": 0.7,
    "edit": 0.5,
    "redeliver": 1,
    "clear": 0.4,
}


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


class Conversation:
    def __init__(self, edition, seed):
        self.chance, self.numbers = random.Random(seed), count()
        pace, skew = self.chance.choice([0.001, 0.05, 5]), self.chance.choice([0, 0, 0.0005])
        self.server = DirectTransport(edition, seed=seed, pace=pace, skew=skew)
        self.expected, self.replaced, self.kills = [], [], False
        self.warm = [self.store() for _ in range(3)]

    def store(self, **options):
        async def send(request):
            if self.kills and request.method == "DELETE":
                raise Killed
            return self.server.answer(request)

        return Store(Via(send), workspace="w", **options)

    def writer(self):
        return self.chance.choice([*self.warm, self.store(), self.store(verify=False)])

    def new(self, role=None, content="text", **fields):
        name, role = f"m{next(self.numbers)}", role or self.chance.choice(["user", "assistant"])
        time = self.server.model.now()
        return ChatMessage(id=name, role=role, content=content, created_at=time, **fields)

    def some(self):
        """Mostly one at either end, where readers look first."""
        messages = self.expected
        return self.chance.choice(self.chance.choice([messages, messages[:3], messages[-5:]]))

    def send(self, method, path="", body=None):
        query, body = (("workspace_id", "w"),), json.dumps(body).encode()
        self.server.answer(Request(method, f"/v1/threads/t/messages{path}", query=query, body=body))

    @contextlib.contextmanager
    def maybe_killed(self):
        self.kills = self.chance.random() < 0.5
        with contextlib.suppress(Killed):
            yield
        self.kills = False

    async def add(self, messages):
        await self.writer().append_messages("t", messages)
        self.expected += messages

    async def turns(self):
        for _ in range(self.chance.choice([1, 3, 30])):
            await self.add([self.new("user"), self.new("assistant")])

    async def bulk(self):
        await self.add([self.new() for _ in range(self.chance.choice([20, 100, 450]))])

    async def foreign(self):
        size = self.chance.choices([1, 30, 400, 1300], [4, 4, 2, 0.5])[0]
        new = [attrs.evolve(self.new("user"), created_at=None) for _ in range(size)]
        self.send("POST", body={"messages": [foreign_row(message.id) for message in new]})
        self.expected += new

    async def tools(self):
        name = f"c{next(self.numbers)}"
        await self.add([self.new("assistant", [ToolCallPart(id=name, name="f")])])
        await self.turns()
        await self.add([self.new("tool", ChatMessage.tool(name, 1).content)])

    async def update(self):
        old = self.some()
        changed = attrs.evolve(old, meta={**old.meta, "version": next(self.numbers)})
        with self.maybe_killed():
            await self.writer().update_message("t", changed)
        self.expected[self.expected.index(old)] = changed

    async def replace(self):
        old, new = self.some(), self.new()
        with self.maybe_killed():
            await self.writer().replace_messages("t", [old.id], [new])
        self.take_out(old, new)
        self.replaced.append((old, new.id))

    def take_out(self, old, *new):
        """The summaries that cover a message go with it."""
        at = self.expected.index(old)
        later = set() if is_summary(old) else set(ids(self.expected[at:]))
        self.expected[at : at + 1] = new
        self.expected = [m for m in self.expected if m.meta.get("summary_through") not in later]

    async def redeliver(self):
        """Append a replaced message again, as a job that is delivered twice does."""
        for old, successor in self.replaced[-1:]:
            if successor in ids(self.expected) and old.created_at and not is_summary(old):
                with self.maybe_killed():
                    await self.store().append_messages("t", [old])

    async def remove(self):
        old = self.some()
        with self.maybe_killed():
            await self.writer().remove_messages("t", [old.id])
        self.take_out(old)

    async def foreign_delete(self):
        old, rows = self.some(), [row.json for row in self.server.model.rows_of((None, "t"))]
        own = [row for row in rows if row["metadata"]["scitrera"]["message_id"] == old.id]
        if not any(b"retires" in json.dumps(row).encode() for row in own):
            for row in own:
                self.send("DELETE", f"/{row['id']}")
            self.expected.remove(old)

    async def compact(self):
        text = f"summary {next(self.numbers)}"
        self.expected.append(await self.writer().compact("t", text, through=self.some().id))

    async def edit(self):
        target = self.some()
        await self.add([self.new(target.role, ref=MessageRef(edits_id=target.id))])

    async def clear(self):
        with self.maybe_killed():
            await self.writer().delete_history("t")
        self.expected, self.replaced = [], []

    async def change(self):
        [kind] = self.chance.choices(list(CHANGES), list(CHANGES.values()))
        await getattr(self, kind if self.expected else "turns")()

    async def check(self, reader):
        """`reader` gives a Store for each call."""
        chance, whole = self.chance, self.store()
        assert await whole.load_history("t", window=None) == self.expected
        for size in (1, chance.randint(2, 30), 200):
            window = await reader().load_history("t", window=size)
            assert window == window_of(self.expected, size), size
        for budget in (chance.choice([30, 300, 3000]), chance.choice([None, 100])):
            context = await reader().load_context("t", max_tokens=budget)
            assert context == self.context(budget), budget
        for newest_first in (False, True):
            size, keeps_pager = chance.choice([70, 500]), chance.random() < 0.5
            pager, token, paged = None, None, []
            while token or pager is None:
                if pager is None or not keeps_pager:
                    pager = reader().messages("t", page_size=size, newest_first=newest_first)
                page = await pager.page(token)
                paged, token = paged + list(page.items), page.next_token
            assert paged == self.expected[:: -1 if newest_first else 1], (size, newest_first)

    def context(self, budget):
        positions = {}
        for row in self.server.model.rows_of((None, "t")):
            own = row.json["metadata"]["scitrera"]
            place = own.get("memorylayer_client_mark", {}).get("place")
            positions.setdefault(
                own["message_id"], place[1] if place else row.json["message_index"]
            )
        messages = self.expected
        others = (n for n, m in enumerate(messages) if m.role != "system" or is_summary(m))
        size = next(others, len(messages))
        parts = messages[:size], messages[size:]
        return select(*parts, positions, budget, estimate_tokens, whole=True).messages


def window_of(messages, size):
    """The last `size`, from after the last result whose call is not among them."""
    window = messages[-size:]
    while len(window) < len(messages):
        calls = {getattr(m.content[0], "id", None) for m in window}
        ever = {getattr(m.content[0], "id", None) for m in messages}
        results = [(n, getattr(m.content[0], "call_id", None)) for n, m in enumerate(window)]
        cut = [n for n, name in results if name and name not in calls and (name in ever or not n)]
        if not cut:
            break
        window = window[cut[-1] + 1 :]
    return window


async def catch_up(events, shown):
    with anyio.move_on_after(5):
        async for event in events:
            if isinstance(event, MessageRemoved):
                del shown[event.message_id]
            else:
                shown[event.message.id] = event.message


@pytest.mark.parametrize("seed", range(SEEDS) or [0, 1, 4, 5])
@pytest.mark.parametrize("model", EDITIONS)
async def test_every_reader_equals_the_same_function_of_a_whole_load(model, seed):
    chat = Conversation(model, seed)
    if chat.chance.random() < 0.7:
        await chat.add([chat.new("system") for _ in range(chat.chance.choice([1, 2]))])
    events, shown = chat.store(window=None).follow("t"), {}
    for _ in range(3):
        for _ in range(chat.chance.choice([2, 12])):
            await chat.change()
            size = chat.chance.choice([5, 200])
            window = await chat.chance.choice(chat.warm).load_history("t", window=size)
            assert window == window_of(chat.expected, size)
        await chat.check(chat.store)
        await chat.check(lambda: chat.warm[0])
        await catch_up(events, shown)
        assert list(shown.values()) == chat.expected
