"""Erasure, checked by searching every table of the server's database."""

import re
import sqlite3
import uuid
from pathlib import Path

import pytest

import memorylayer_client as ml
from memorylayer_client._core.workspaces import companion
from memorylayer_client.keyvalue import RemoteMemory
from tests.memory.helpers import tables_holding, texts, until
from tests.samples import creation, refinement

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
    make, forgetful, holding, count, secret, forgotten_first
):
    recaller = make(ml.Recaller, forgetful)
    await recaller.remember("The code of the front door is short")
    stored = await recaller.remember(f"The code of the front door is {secret}")
    await until(lambda: count("memory_associations"))
    await recaller.update(stored.id, f"It was {secret}")
    if forgotten_first:
        await recaller.forget(stored.id)
    assert {"memories", "memory_revisions"} <= holding(secret)
    assert [await recaller.forget(stored.id, erase=True) for _ in range(2)] == [True, False]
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
    await recaller.forget(source_id)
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


async def test_a_contradicted_memory_is_blanked_and_named(recaller, holding, count, secret, sql):
    await recaller.remember("I always drink a large cup of tea in the morning")
    text = f"I never drink a large cup of tea in the morning {secret}"
    stored = await recaller.remember(text, tags=[secret])
    await until(lambda: count("memories", "abstract IS NOT NULL") == 2)
    for _ in range(2):
        with pytest.raises(ml.MemoryLayerError, match=f"{stored.id}.*summary remains"):
            await recaller.forget(stored.id, erase=True)
    assert await recaller.get(stored.id) is None
    rest = sql("SELECT content, tags, metadata FROM memories WHERE id = ?", stored.id)
    assert secret not in repr(rest)
    assert holding(secret) == {"memories", "memory_revisions"}
    assert (await recaller.remember(text, tags=[secret])).id != stored.id


async def test_the_docs_recipe_erases_one_user_and_spares_another(
    make, acting_for, transport, workspace, holding, count, decay, secret, server, sql
):
    for user, word in [("alice", secret), ("bob", f"b{secret[::-1]}")]:
        store, recaller = acting_for(user, ml.Store), acting_for(user)
        thread = await store.create_thread(word)
        await store.save_history(thread.id, chat(f"{word} {word} lives here"))
        child = await store.create_thread(word, parent_id=thread.id)
        await store.archive_thread(child.id)
        home = make(
            ml.Store, ownership="user", authority=ml.Authority(grant_id="grant", subject_id=user)
        )
        await home.save_history(word, chat(word))
        await recaller.update((await recaller.remember(story(word))).id, f"Moved: {word}")
        decay(await recaller.remember(f"Once liked {word}"))
        await recaller.using(workspace="_global_user").remember(f"Prefers {word}")
    await until(lambda: count("memories", "user_id IS NULL AND abstract IS NOT NULL") == 2)
    at_home = "SELECT abstract FROM memories WHERE content = ? AND abstract IS NOT NULL"
    await until(lambda: sql(at_home, secret) and sql(at_home, word))
    bobs = holding(word)
    assert {"chat_messages", "chat_threads", "memories", "memory_revisions"} <= holding(secret)

    page, names = (Path(__file__).parents[3] / "docs" / "erasure.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    refused = await names["erase_user"](
        transport, workspace, ml.Authority(grant_id="grant", subject_id="alice")
    )

    assert (refused, holding(secret)) == ([], set())
    assert holding(word) == bobs
    assert len(await recaller.memories(include_shared=True).collect()) == 3

    with sqlite3.connect(server.database) as live, sqlite3.connect(":memory:") as copy:
        live.backup(copy)
        copy.executescript(re.search(r"`(INSERT INTO .*?)`", page)[1])
        assert secret[2:].encode() not in copy.serialize()


async def test_deleting_a_workspace_erases_it_with_its_companions(
    make, recaller, workspace, holding, count, secret
):
    await make(ml.Store).save_history("t", chat(secret)[:2])
    await recaller.forget((await recaller.remember(f"I always say {secret} at home")).id)
    for how_often in ("always", "never"):
        await recaller.remember(f"I {how_often} say {secret} to the people at work")
    await make(RemoteMemory).set("key", secret)
    checkpoints = make(ml.Store, workspace=companion(workspace, "checkpoints"))
    await checkpoints.save_history("t", chat(secret)[:2])
    await make(ml.RefinementResourceEditor).apply("op", creation("skill", body=secret))
    await make(ml.RefinementRecordStore).append("op", refinement(summary=secret))
    assert count("contradictions")
    for _ in range(2):
        await make(ml.Store).delete_workspace()
    assert holding(secret) == holding(workspace) == set()
