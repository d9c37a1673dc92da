"""Every client, through every front door."""

import anyio
import pytest

import memorylayer_client as ml
from memorylayer_client._resources.refinement.kinds import KINDS
from memorylayer_client.keyvalue import RemoteMemory, SessionNote
from memorylayer_client.testing import FaultyTransport, check_transport
from tests import samples
from tests.support import gather, ids, is_append, numbered

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        ("door", "anyio_backend"),
        [
            ("http", "asyncio"),
            ("http", "trio"),
            ("aiohttp", "asyncio"),
            ("nginx", "asyncio"),
            ("aether", "asyncio"),
        ],
    ),
]


async def test_the_transport_passes_its_check(transport, workspace, store):
    assert len(await check_transport(transport, workspace=workspace)) == 8
    assert await store.list_threads().collect() == []


async def test_a_transcript_is_stored_once_despite_faults(transport, new_store):
    faulty = FaultyTransport(transport, drop=0.1, lose_reply=0.1, delay=0.1, when=is_append)
    store, sent = new_store(faulty), numbered(40)
    for end in range(2, 41, 2):
        await store.save_history("t:1@a", sent[:end])
    await faulty.flush()
    assert await new_store().load_history("t:1@a") == sent
    assert (await store.get_thread("t:1@a")).message_count == 40


async def test_a_large_transcript_goes_there_and_back(new_store):
    sent = numbered(230, text="x" * 20_000)
    await new_store().save_history("t", sent)
    assert await new_store().messages("t").collect() == sent


async def test_threads_are_managed_and_followed(store):
    await store.refresh()
    thread = await store.create_thread()
    events = store.follow(thread.id)
    await store.append_messages(thread.id, numbered(1))
    assert (await store.touch_thread(thread.id, "Hello")).title == "Hello"
    with anyio.fail_after(30):
        assert (await anext(events)).message.id == "m1"
        await store.delete_history(thread.id)
        assert await anext(events) == ml.MessageRemoved("m1")
    await store.archive_thread(thread.id)
    assert list(store.threads) == await store.list_threads().collect() == []
    await store.delete_thread(thread.id)
    assert await store.get_thread(thread.id) is None


async def test_memories_are_remembered_recalled_and_forgotten(make):
    recaller = make(ml.Recaller)
    stored = await recaller.remember("The deploy runs on Fridays")
    assert ids(await recaller.recall("deploy")) == ids(await recaller.recall("")) == [stored.id]
    assert await recaller.forget(stored.id)
    assert await recaller.recall("deploy") == []


async def test_edits_reach_the_providers(make, forgetful):
    editor = make(ml.RefinementResourceEditor, forgetful)
    for kind in KINDS:
        step = await editor.apply(f"create-{kind}", samples.creation(kind))
        for action in ("replace", "delete", "restore"):
            step = await editor.apply(f"{action}-{kind}", samples.change(action, step))
    assert [note.content for note in await make(ml.PromptNoteProvider).load()] == ["two"]
    assert [spec.instructions for spec in await make(ml.AgentSpecificationProvider).load()] == [
        "two"
    ]
    assert [skill.body for skill in (await make(ml.CatalogProvider).load()).skills] == ["two"]


async def test_records_are_appended_and_found(make):
    records = make(ml.RefinementRecordStore)
    stored = (await records.append("op", samples.refinement(summary="A & B: 100% é"))).record
    assert await records.query(search="& b: 100% é").collect() == [await records.get(stored.id)]


async def test_a_published_view_can_be_bound(make, workspace):
    publisher = make(ml.WorkspaceViewPublisher)
    await publisher.publish(samples.VIEW, samples.observation())
    await publisher.authorize_binding(samples.binding(workspace), requester=samples.HOST)
    with pytest.raises(ml.BindingError, match="root"):
        await make(ml.WorkspaceBindingValidator).validate(samples.binding(workspace, root_ref="x"))


async def test_named_memory_takes_any_key_and_the_largest_value(make, door):
    # Escaped, the largest text of "é" is more than Aether takes.
    memory, largest = make(RemoteMemory), ("ee" if door == "aether" else "é") * (128 * 1024 - 1)
    await gather(*[memory.update("a/b c?", lambda n: n + 1, 0) for _ in range(4)])
    assert await memory.get("a/b c?") == 4
    assert await SessionNote(memory, "s 1").open(largest) == await SessionNote(memory, "s 1").read()
