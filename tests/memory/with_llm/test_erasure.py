"""Erasure, checked by searching every table of the server's database."""

import uuid

import pytest

import memorylayer_client as ml
from memorylayer_client._core.workspaces import companion
from memorylayer_client._memory.erasing import erase_each
from memorylayer_client._memory.owned import memories_of
from memorylayer_client.keyvalue import RemoteMemory
from tests.memory.helpers import tables_holding, texts, until
from tests.samples import creation, refinement
from tests.support import Via, ids, reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def secret():
    return f"zq{uuid.uuid4().int % 10**12}"


@pytest.fixture
def holding(sql):
    """Gives the tables that hold a word, apart from the stems that the docs say remain."""
    return lambda word: tables_holding(sql, word) - {"memories_fts_data", "memories_fts_idx"}


@pytest.fixture
def count(sql, workspace):
    def rows(table, condition="1"):
        return sql(
            f"SELECT count(*) FROM {table} WHERE workspace_id = ? AND {condition}", workspace
        )[0][0]

    return rows


def story(secret):
    return (
        f"The safe in the back room opens with {secret}. The spare {secret} key is under the mat."
    )


def chat(text):
    return [ml.ChatMessage.user(text, id=f"m{n}") for n in range(10)]


@pytest.mark.parametrize("forgotten_first", [False, True])
async def test_erasing_removes_a_memory_with_its_revisions_and_links(
    make, forgetful, holding, count, secret, forgotten_first, stored_by_0_2
):
    recaller = make(ml.Recaller, forgetful)
    stored_by_0_2("The code of the front door is short")
    stored = await recaller.get(stored_by_0_2(f"The code of the front door is {secret}"))
    await until(lambda: count("memory_associations"))
    await recaller.update(stored.id, f"It was {secret}")
    if forgotten_first:
        await recaller.forget(stored.id, erase=False)
    assert {"memories", "memory_revisions"} <= holding(secret)
    assert [await recaller.forget(stored.id) for _ in range(2)] == [True, False]
    assert holding(secret) == set()
    assert await texts(recaller, "") == ["The code of the front door is short"]


async def test_erasing_removes_the_facts_that_an_llm_split_off(
    make, recaller, holding, count, secret, sql, workspace
):
    edit = creation("memory", content=story(secret))
    source_id = (await make(ml.RefinementResourceEditor).apply("op", edit)).after.resource_id
    await until(lambda: count("memories", "status = 'archived'"))
    sql(
        "UPDATE memories SET status = 'archived' WHERE content LIKE ?", f"Fact: The spare {secret}%"
    )
    await recaller.forget(source_id, erase=False)
    assert await recaller.forget(source_id, erase=True)
    assert holding(secret) == set()


async def test_a_memory_with_no_key_can_be_erased_unless_another_client_deleted_it(
    recaller, raw, holding, secret
):
    ours, theirs = [
        raw.post("/v1/memories", json={"content": text}).json()["memory"]["id"]
        for text in (secret, "something else")
    ]
    assert await recaller.forget(ours)
    await recaller.forget(ours, erase=True)
    assert holding(secret) == set()
    raw.delete(f"/v1/memories/{theirs}")
    with pytest.raises(ml.MemoryLayerError, match=f"{theirs} has no key"):
        await recaller.forget(theirs, erase=True)


async def test_forget_leaves_nothing_of_a_memory_or_of_its_own_work(
    acting_for, holding, count, secret
):
    alice = acting_for("alice")
    stored = await alice.remember(story(secret), tags=[secret], metadata={"a": secret})
    await alice.update(stored.id, f"It was {secret}")
    assert [await alice.forget(stored.id) for _ in range(2)] == [True, False]
    assert holding(secret) == set()
    assert count("memories") == count("memory_revisions") == count("memory_associations") == 0


async def test_a_caller_who_may_not_delete_leaves_the_memory_whole(make, transport, recaller):
    async def send(request):
        is_delete = request.method == "DELETE" or request.path.endswith("/delete")
        return reply(403, {"detail": "denied"}) if is_delete else await transport.send(request)

    stored = await recaller.remember("tea")
    with pytest.raises(ml.PermissionDeniedError):
        await make(ml.Recaller, Via(send)).forget(stored.id)
    assert await texts(recaller, "") == ["tea"]


async def test_texts_that_contradict_each_other_go_from_every_table(
    acting_for, raw, workspace, holding, count, secret
):
    alice, said = acting_for("alice"), [f"{how} call me on {secret}" for how in ("Always", "Never")]
    stored = [await alice.remember(text, tags=[secret], metadata={"a": secret}) for text in said]
    # The server makes this scan once a day.
    raw.post(f"/v1/workspaces/{workspace}/contradictions/scan", json={}).raise_for_status()
    assert count("contradictions")
    assert [await alice.forget(memory.id) for memory in stored * 2] == [True, True, False, False]
    assert holding(secret) == set()
    assert await alice.memories().collect() == []
    assert await erase_each(alice._api, await memories_of(alice._api, "alice")) == []
    anew = await alice.remember(said[0], tags=[secret], metadata={"a": secret})
    assert ids(await alice.recall("call me")) == [anew.id] != [stored[0].id]


async def test_a_summary_that_the_server_keeps_is_named_and_listed_for_as_long_as_it_stays(
    acting_for, stored_by_0_2, raw, holding, count, secret, sql
):
    alice, said = acting_for("alice"), [f"{how} call me on {secret}" for how in ("Always", "Never")]
    hidden, stuck = [stored_by_0_2(text, "alice") for text in said]
    await until(lambda: count("memories", "abstract IS NOT NULL") == 2)
    raw.delete(f"/v1/memories/{hidden}").raise_for_status()
    for _ in range(2):
        with pytest.raises(ml.MemoryLayerError, match=f"{stuck}.*summary remains"):
            await alice.forget(stuck)
        assert stuck in ids(await alice.memories().collect())
        left = " ".join(await erase_each(alice._api, await memories_of(alice._api, "alice")))
        assert hidden in left and stuck in left and secret not in left
    assert (await alice.get(stuck), await alice.recall(""), await alice.recall(stuck)) == (
        None,
        [],
        [],
    )
    assert secret not in repr(sql("SELECT content, tags, metadata FROM memories"))
    assert holding(secret) == {"memories", "memory_revisions"}
    assert (await alice.remember(said[1])).id != stuck


async def test_erasing_a_users_memories_finds_the_archived_and_hidden_and_spares_others(
    acting_for, recaller, decay, holding, secret
):
    alice = acting_for("alice")
    await alice.remember(story(secret))
    decay(await alice.remember(f"Once liked {secret}"))
    await alice.forget((await alice.remember(f"Hid {secret}")).id, erase=False)
    others = [await client.remember("tea") for client in (recaller, acting_for("bob"))]
    assert await erase_each(alice._api, await memories_of(alice._api, "alice")) == []
    assert holding(secret) == set()
    assert ids(await recaller.memories(all_users=True).collect()) == ids(others)[::-1]


async def test_deleting_a_workspace_erases_it_with_its_companions(
    make, recaller, workspace, holding, count, secret, stored_by_0_2
):
    await make(ml.Store).save_history("t", chat(secret)[:2])
    hidden = await recaller.remember(f"I always say {secret} at home")
    await recaller.forget(hidden.id, erase=False)
    for how_often in ("always", "never"):
        stored_by_0_2(f"I {how_often} say {secret} to the people at work")
    await make(RemoteMemory).set("key", secret)
    checkpoints = make(ml.Store, workspace=companion(workspace, "checkpoints"))
    await checkpoints.save_history("t", chat(secret)[:2])
    await make(ml.RefinementResourceEditor).apply("op", creation("skill", body=secret))
    await make(ml.RefinementRecordStore).append("op", refinement(summary=secret))
    assert count("contradictions")
    for _ in range(2):
        await make(ml.Store).delete_workspace()
    assert holding(secret) == holding(workspace) == set()
