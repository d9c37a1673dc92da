"""Four callers make random calls with the same ids and similar texts. None gets another's word.

What has no owner is for everyone, so the memories and skills of the caller with no user are too.
So are an agent's, which the server stores with no owner.
"""

import contextlib
import itertools
import random

import pytest

import memorylayer_client as ml
from memorylayer_client import Authority, ChatMessage, MemoryLayerError, Recaller, Store
from memorylayer_client.keyvalue import RemoteMemory
from tests.memory.helpers import known_to_proxy
from tests.samples import VIEW, change, creation, observation, refinement

pytestmark = pytest.mark.anyio

AGENT = "ag::helper::1"
WORDS = {"alice": "aardvark", "bob": "buffalo", AGENT: "capybara", None: "dormouse"}
STREET = "My home address is the tall red house on Elm Street in Springfield by the {} fountain"
SEQUENCE = itertools.count(1)


class Caller:
    """Each method that begins with `do_` makes some calls, and returns all that they gave."""

    def __init__(self, name, client, chance, known_ids):
        self.name, self.client, self.chance, self.known_ids = name, client, chance, known_ids
        self.store, self.recaller = client(Store), client(Recaller)
        self.editor = client(ml.RefinementResourceEditor)
        self.private = STREET.format(WORDS[name])
        self.kept = self.private if name else STREET.format("public")
        self.remembered = STREET.format("public") if name == AGENT else self.kept
        self.numbers = itertools.count()

    def thread(self):
        return self.chance.choice(["chat-1", "chat-2"])

    def memory_id(self):
        return self.chance.choice(self.known_ids or ["none"])

    async def do_chat(self):
        # Ten messages make the server distil a thread. One that has no owner is for everyone.
        said = [ChatMessage.user(self.kept, id=f"m{next(self.numbers)}") for _ in range(10)]
        said.append(ChatMessage.system(self.private, id=f"m{next(self.numbers)}"))
        await self.store.append_messages(thread := self.thread(), said)
        return await self.store.touch_thread(thread, WORDS[self.name])

    async def do_change(self):
        return await self.store.update_message(self.thread(), ChatMessage.user(self.kept, id="m1"))

    async def do_remove(self):
        return await self.store.remove_messages(self.thread(), ["m0", "m2"])

    async def do_delete(self):
        return await self.store.delete_thread(self.thread())

    async def do_read(self):
        store, thread = self.store, self.thread()
        await store.refresh()
        found = [await store.load_history(thread), await store.load_context(thread), store.threads]
        found += [await store.get_thread(thread), await store.messages(thread).collect()]
        if store.threads:
            async with contextlib.aclosing(store.follow_threads()) as events:
                found.append(await anext(events))
        return found

    async def do_remember(self):
        hit = await self.recaller.remember(self.remembered, tags=["home"])
        self.known_ids.append(hit.id)
        return hit

    async def do_recall(self):
        query = self.chance.choice(["", "home address Elm Street", *WORDS.values()])
        options = {"include_shared": self.chance.random() < 0.5, "include_global": True}
        hits = await self.recaller.recall(query, **options)
        return hits, await self.recaller.memories(**options).collect()

    async def do_get(self):
        return await self.recaller.get(self.memory_id())

    async def do_update(self):
        return await self.recaller.update(self.memory_id(), f"{self.remembered}, upstairs")

    async def do_forget(self):
        return await self.recaller.forget(self.memory_id())

    async def do_edit(self):
        kind, field = self.chance.choice([("skill", "body"), ("memory", "content")])
        text = self.remembered
        operation = f"operation-{self.chance.randrange(4)}"
        made = await self.editor.apply(operation, creation(kind, **{field: text}))
        edit = change("replace", made, f"{text}, downstairs")
        return made, await self.editor.apply(f"{operation}-again", edit)

    async def do_look_up(self):
        found = [await self.editor.get(kind, "thing") for kind in ("skill", "memory")]
        return found, await self.client(ml.CatalogProvider).load()

    async def do_checkpoint(self):
        checkpoints = pytest.importorskip("langgraph.checkpoint.base")
        from memorylayer_client.integrations.langgraph import MemoryLayerSaver

        saver, values = self.client(MemoryLayerSaver), {"said": self.private}
        versions = {"said": next(self.numbers) + 1}
        checkpoint = checkpoints.empty_checkpoint()
        checkpoint |= {"channel_values": values, "channel_versions": versions}
        config = {"configurable": {"thread_id": self.thread(), "checkpoint_ns": ""}}
        await saver.aput(config, checkpoint, {}, versions)
        return [found async for found in saver.alist(None)]

    async def do_use_the_workspaces_own(self):
        """These are shared by design, so nothing private is put in, and none may come out."""
        values = self.client(RemoteMemory)
        await values.set("key", "public")
        await self.client(ml.WorkspaceViewPublisher).publish(VIEW, observation(next(SEQUENCE)))
        return await values.get("key"), await self.client(ml.PromptNoteProvider).load()

    async def do_record(self):
        records, key = self.client(ml.RefinementRecordStore), f"r{self.chance.randrange(4)}"
        added = await records.append(key, refinement(key, summary=self.remembered, scope="user"))
        return added, await records.query().collect()


@pytest.mark.parametrize("seed", range(2))
async def test_nobody_gets_a_word_of_anothers(make, transport, seed):
    def clients_of(name):
        if name and seed % 2:
            known = known_to_proxy(transport, name)
            return lambda kind: make(kind, known)
        authority = name and Authority(grant_id="grant", subject_id=name)
        return lambda kind: make(kind, authority=authority)

    chance, known_ids = random.Random(seed), []
    callers = [Caller(name, clients_of(name), chance, known_ids) for name in WORDS]
    actions = [name for name in vars(Caller) if name.startswith("do_")]
    steps = list(itertools.product(callers, actions)) * 2
    chance.shuffle(steps)
    steps += itertools.product(callers, ["do_read", "do_recall", "do_look_up"])
    seen, succeeded = dict.fromkeys(WORDS, ""), set()
    for caller, action in steps:
        try:
            got = repr(await getattr(caller, action)())
            succeeded.add(action)
        except (MemoryLayerError, ValueError) as error:
            got = repr(error)
        others = [word for name, word in WORDS.items() if name != caller.name and word in got]
        assert not others, (caller.name, action, got)
        seen[caller.name] += got
    assert succeeded == set(actions)
    assert all(word in seen[name] for name, word in WORDS.items())
