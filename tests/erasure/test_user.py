"""Erasing a user, checked by searching every table of the server's database."""

import base64
import operator
import re
import runpy
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, TypedDict

import httpx
import pytest
from langgraph.graph import START, StateGraph

import memorylayer_client as ml
from memorylayer_client._erasure import user as erasing
from memorylayer_client._erasure.user import erase_user
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from tests.conflicts import conflicts
from tests.memory.helpers import known_to_proxy, until
from tests.memory.with_llm import conftest as script
from tests.samples import change, creation, refinement
from tests.support import Via, foreign_row, numbered, reply, texts

pytestmark = pytest.mark.anyio
with_llm = pytest.mark.sqlite_only("the stand-in has no LLM")

RETENTION_JOB = Path(__file__).parents[2] / "examples" / "recipes" / "retention.py"
SKILL_SQL, VACUUM_SQL = re.findall(r"```sql\n(.*?)```", erase_user.__doc__, re.S)
ADDRESS = "My home address is the old red house at number twelve in the long street of "
GRAPH_THREAD = {"configurable": {"thread_id": "chat"}}


class State(TypedDict):
    said: Annotated[list, operator.add]


def graph_of(saver):
    graph = StateGraph(State).add_node("listen", lambda state: {})
    return graph.add_edge(START, "listen").compile(checkpointer=saver)


@pytest.fixture
def other_client(server, workspace, user):
    """Sends a user's request as Go or 0.2 would."""

    def send(name, method, path, home=workspace, /, **body):
        headers = {"x-aether-authority-mode": "on_behalf_of", "x-aether-subject-type": "user"}
        headers |= {"x-aether-grant-id": "grant", "x-aether-subject-id": user.id(name)}
        if "logical_key" in body:
            headers |= {"idempotency-key": f"{name}/{body['logical_key']}", "if-none-match": "*"}
        options = {"params": {"workspace_id": home}, "headers": headers, "json": body}
        return http.request(method, path, **options).raise_for_status().json()

    with httpx.Client(base_url=server.url, timeout=60, verify=False) as http:
        yield send


@pytest.fixture
def chat(other_client, sql, workspace, user):
    """Stores a chat as Go does, and waits until the server has distilled and summarised it."""

    async def say(name, text, home=workspace, thread_id="old", wait=True):
        rows = [foreign_row(f"m{n}", text) for n in range(10)]
        other_client(name, "POST", f"/v1/threads/{thread_id}/messages", home, messages=rows)
        done = """SELECT 1 FROM chat_threads
            WHERE id = ? AND user_id = ? AND workspace_id = ? AND last_decomposed_index = 10"""
        busy = """SELECT 1 FROM memories
            WHERE workspace_id = ? AND abstract IS NULL AND status = 'active'"""
        if wait:
            await until(lambda: sql(done, thread_id, user.id(name), home) and not sql(busy, home))

    return say


@pytest.fixture
def fill(user, other_client, decay):
    """Gives a user one of all that can be erased, under the same ids as any other user's."""

    async def use_everything(name, word):
        store, recaller = user(name, ml.Store), user(name, ml.Recaller)
        await store.save_history("chat", numbered(2, text=word))
        child = await store.create_thread(word, parent_id="chat")
        grandchild = await store.create_thread(word, parent_id=child.id)
        await store.save_history(grandchild.id, numbered(1, text=word))
        await store.archive_thread(child.id)
        await store.archive_thread((await store.create_thread(word)).id)
        await user(name, ml.Store, ownership="user").save_history("chat", numbered(1, text=word))
        await graph_of(user(name, MemoryLayerSaver)).ainvoke({"said": [word]}, GRAPH_THREAD)
        await recaller.update((await recaller.remember(f"{word} lives here")).id, f"Moved {word}")
        decay(await recaller.remember(f"Once liked {word}"))
        await recaller.using(workspace="_global_user").remember(f"Prefers {word}")
        editor = user(name, ml.RefinementResourceEditor)
        edited = await editor.apply("create", creation("memory", content=f"Edited {word}"))
        await editor.apply("delete", change("delete", edited))
        mail = {"name": "mail", "transport": "stdio", "command": word, "description": word}
        other_client(name, "POST", "/v1/mcp-servers", **mail)

    return use_everything


async def remains(store):
    with pytest.raises(ml.MemoryLayerError, match="incomplete") as caught:
        await erase_user(store)
    return str(caught.value)


@pytest.mark.both_editions
@pytest.mark.parametrize("known_by", ["client", "proxy"])
async def test_no_table_has_the_users_text_and_another_user_keeps_all(
    make, transport, user, fill, holding, words, known_by
):
    hers, his = words
    await fill("alice", hers)
    await fill("bob", his)
    await make(ml.Store).save_history("chat", numbered(1, text="shared"))
    proxy = known_to_proxy(transport, user.id("alice"))
    store = make(ml.Store, proxy) if known_by == "proxy" else user("alice", ml.Store)
    await store.refresh()
    history, before = await store.load_history("chat"), holding(his)
    assert holding(hers) >= {"memories", "memory_revisions", "mcp_servers"}

    for _ in range(2):
        await erase_user(store)

    assert holding(hers) == set()
    assert store.threads == ()
    with pytest.raises(ml.StaleHistoryError):
        await store.save_history("chat", history)
    assert await user("alice", MemoryLayerSaver).aget_tuple(GRAPH_THREAD) is None
    assert holding(his) >= before
    for ownership in ("workspace", "user"):
        assert await user("bob", ml.Store, ownership=ownership).load_history("chat")
    state = await graph_of(user("bob", MemoryLayerSaver)).aget_state(GRAPH_THREAD)
    assert state.values == {"said": [his]}
    kept = await user("bob", ml.Recaller).memories(include_archived=True).collect()
    assert {f"Moved {his}", f"Once liked {his}"} <= {hit.content for hit in kept}
    assert texts(await make(ml.Store).load_history("chat")) == ["shared 1"]


async def test_a_store_with_no_user_is_refused(store):
    await store.save_history("chat", numbered(1))
    with pytest.raises(ValueError, match="no user"):
        await erase_user(store)
    assert await store.load_history("chat")


async def test_a_saver_that_knew_the_user_starts_afresh(user):
    graph = graph_of(user("alice", MemoryLayerSaver))
    await graph.ainvoke({"said": ["before"]}, GRAPH_THREAD)
    await erase_user(user("alice", ml.Store))
    await graph.ainvoke({"said": ["after"]}, GRAPH_THREAD)
    state = await graph_of(user("alice", MemoryLayerSaver)).aget_state(GRAPH_THREAD)
    assert state.values == {"said": ["after"]}


@pytest.mark.both_editions
async def test_an_expired_thread_is_erased_with_its_sub_threads(
    user, holding, words, sql, server, edition
):
    store = user("alice", ml.Store)
    thread = await store.create_thread(words[0], expires_at=datetime.now(UTC) + timedelta(days=1))
    child = await store.create_thread(words[0], parent_id=thread.id)
    await store.save_history(child.id, numbered(1, text=words[0]))
    past = (datetime.now(UTC) - timedelta(minutes=1)).isoformat()
    run, table = (sql, "chat_threads") if edition == "sqlite" else (server.sql, "threads")
    run(f"UPDATE {table} SET expires_at = '{past}' WHERE id = '{thread.id}'")
    assert await store.list_threads().collect() == []
    await erase_user(store)
    assert holding(words[0]) == set()


@pytest.mark.both_editions
async def test_a_skill_is_named_until_its_revisions_are_deleted_in_the_database(
    user, other_client, holding, words, server
):
    for name, word in zip(["alice", "bob"], words, strict=True):
        editor = user(name, ml.RefinementResourceEditor)
        body = f"Open the safe in the back room with {word}. Then put {word} under the mat again."
        made = [await editor.apply(key, creation("skill", key, body=body)) for key in ("a", "b")]
        for skill in made:
            path = f"/v1/skills/{skill.after.resource_id}/files/references/my notes.md"
            other_client(name, "PUT", path, content_b64=base64.b64encode(word.encode()).decode())
        await editor.apply("replace", change("replace", made[0], f"Now {word}"))
        await editor.apply("delete", change("delete", made[1]))
    store = user("alice", ml.Store)
    assert "skill_files" in holding(words[0])

    for _ in range(2):
        left = await remains(store)
        assert (len(re.findall("skl_", left)), words[0] in left) == (2, False)
        assert holding(words[0]) == {"skills", "skill_revisions"}
    assert (await user("alice", ml.CatalogProvider).load()).skills == ()

    with closing(sqlite3.connect(server.database, timeout=60)) as database:
        database.executescript(SKILL_SQL.replace("'alice'", repr(user.id("alice"))))
    await erase_user(store)
    assert holding(words[0]) == set()
    [kept] = (await user("bob", ml.CatalogProvider).load()).skills
    assert kept.body == f"Now {words[1]}"
    assert "skill_files" in holding(words[1])


async def test_a_record_of_the_users_own_edit_is_named(user):
    done = await user("alice", ml.RefinementResourceEditor).apply("op", creation("memory"))
    stored = await user("alice", ml.RefinementRecordStore).append(
        "op", refinement(edits=[done.edit])
    )
    for _ in range(2):
        assert stored.record.id in await remains(user("alice", ml.Store))
    await erase_user(user("bob", ml.Store))


@with_llm
async def test_a_contradicted_memory_is_named_every_time(
    user, other_client, sql, workspace, holding, words
):
    for how_often in ("Always", "Never"):
        text = f"{how_often} call me on my phone at home, which is {words[0]}"
        other_client(
            "alice", "POST", "/v1/memories", content=text, logical_key=how_often, type="semantic"
        )
    await until(lambda: sql("SELECT 1 FROM contradictions WHERE workspace_id = ?", workspace))
    await user("alice", ml.Store).save_history("chat", numbered(1, text=words[0]))
    for _ in range(3):
        left = await remains(user("alice", ml.Store))
        assert ("mem_" in left, words[0] in left) == (True, False)
    assert "chat_messages" not in holding(words[0])


@with_llm
@pytest.mark.parametrize("first", ["alice", "bob"])
async def test_what_was_distilled_goes_and_that_of_the_same_thread_id_stays(
    user, chat, holding, words, sql, workspace, first
):
    hers, his = words
    story = f"The safe in the back room opens with {hers}. The spare {hers} key is under the mat."
    said = {"alice": story, "bob": f"Bob sails {his}"}
    for name in sorted(said, reverse=first == "bob"):
        await chat(name, said[name])
    await chat("alice", f"At home {hers}", "_user_chat")
    sql("UPDATE memories SET status = 'archived' WHERE content = ?", f"At home {hers}")
    assert sql("SELECT 1 FROM memories WHERE content LIKE ?", f"Fact: %{hers}%")
    await erase_user(user("alice", ml.Store))
    assert holding(hers) == set()
    assert sql("SELECT content FROM memories WHERE workspace_id = ?", workspace) == [(said["bob"],)]


@with_llm
async def test_taking_anothers_thread_id_erases_nothing_of_theirs(user, chat, holding, words):
    await user("alice", ml.Store).save_history("old", numbered(2))
    await chat("bob", f"Bob sails {words[1]}")
    await user("alice", ml.Store).save_history("old", numbered(9))
    await erase_user(user("alice", ml.Store))
    assert "memories" in holding(words[1])


@with_llm
@pytest.mark.parametrize("address", [ADDRESS, ADDRESS[:40]], ids=["near copy", "similar"])
async def test_words_merged_into_anothers_memory_are_named_until_that_is_forgotten(
    user, chat, holding, words, sql, address
):
    bob, store = user("bob", ml.Recaller), user("alice", ml.Store)
    his = await bob.remember(address + words[1])
    await chat("alice", address + words[0])
    assert sql("SELECT id FROM memories WHERE content = ?", address + words[0]) == [(his.id,)]
    for _ in range(2):
        assert his.id in await remains(store)
        assert "chat_messages" not in holding(words[0])
    assert await bob.get(his.id)
    await bob.forget(his.id, erase=True)
    await erase_user(store)
    assert holding(words[0]) == set()


@with_llm
@pytest.mark.parametrize("address", [ADDRESS, ADDRESS[:40]], ids=["near copy", "similar"])
async def test_a_fact_of_the_users_that_overwrote_anothers_is_erased(
    user, other_client, holding, words, sql, address
):
    hers, his = words
    split = "SELECT 1 FROM memories WHERE status = 'archived' AND user_id = ?"
    for name, word, more in [("bob", his, "Sailing is all I care for"), ("alice", hers, "No")]:
        text = f"{address}{word}. {more}, and {word} comes first {name} says."
        other_client(name, "POST", "/v1/memories", content=text, logical_key="k", type="semantic")
        await until(lambda: sql(split, user.id(name)))  # noqa: B023
    assert sql(
        "SELECT 1 FROM memories WHERE user_id = ? AND content LIKE ?", user.id("bob"), f"%{hers}%"
    )
    await erase_user(user("alice", ml.Store))
    assert holding(hers) == set()
    assert sql("SELECT 1 FROM memories WHERE content LIKE ?", f"{address}{his}. Sailing%")


@with_llm
async def test_a_thread_that_the_llm_is_reading_is_named_and_then_waited_for(
    user, chat, holding, words, monkeypatch, llm
):
    llm.running.clear()
    await chat("alice", f"Alice rows {words[0]}", wait=False)
    with monkeypatch.context() as hurried:
        hurried.setattr(erasing, "_SECONDS_FOR_THE_LLM", 0)
        assert "still reading: 'old'" in await remains(user("alice", ml.Store))
    llm.running.set()
    await erase_user(user("alice", ml.Store))
    assert holding(words[0]) == set()


@with_llm
async def test_a_distilled_memory_that_the_llm_is_splitting_is_named_and_then_waited_for(
    user, chat, holding, words, monkeypatch, llm
):
    def answer_and_pause(*prompts):
        monkeypatch.undo()
        llm.running.clear()
        return script.answer(*prompts)

    monkeypatch.setattr(script, "answer", answer_and_pause)
    story = f"The safe in the back room opens with {words[0]}. The spare key is under the old mat."
    await chat("alice", story, wait=False)
    await until(lambda: len(llm.prompts) == 2)
    with monkeypatch.context() as hurried:
        hurried.setattr(erasing, "_SECONDS_FOR_THE_LLM", 1)
        assert "still reading: 'mem_" in await remains(user("alice", ml.Store))
    llm.running.set()
    await erase_user(user("alice", ml.Store))
    assert holding(words[0]) == set()


@with_llm
async def test_a_thread_is_kept_while_only_it_leads_to_a_memory(
    user, transport, chat, holding, words
):
    async def guarded(request):
        if request.route == "/v1/memories" and request.method == "GET":
            return reply(403, {"detail": "Access denied"})
        return await transport.send(request)

    await chat("alice", f"Alice rows {words[0]}")
    assert "'old'" in await remains(user("alice", ml.Store, Via(guarded)))
    await erase_user(user("alice", ml.Store))
    assert holding(words[0]) == set()


@pytest.mark.both_editions
@pytest.mark.parametrize("lacking", ["{}.checkpoints", "_user_chat", "_global_user"])
async def test_a_workspace_outside_the_grant_is_named(user, server, workspace, lacking):
    await user("alice", ml.Store).save_history("chat", numbered(1))
    scope = {workspace, f"{workspace}.checkpoints", "_user_chat", "_global_user"}
    headers = {"X-Aether-Workspace-Scope": ",".join(scope - {lacking.format(workspace)})}
    async with ml.HttpTransport(server.url, headers=headers) as scoped:
        for _ in range(2):
            left = await remains(user("alice", ml.Store, scoped))
            assert re.findall("in '(.*?)': ", left) == [lacking.format(workspace)]
    assert await user("alice", ml.Store).load_history("chat") == []


@pytest.mark.sqlite_only("only SQLite rolls back")
async def test_beside_conflicts_no_text_is_left(user, fill, server, holding, words):
    await fill("alice", words[0])
    with conflicts(server.url):
        await erase_user(user("alice", ml.Store))
    assert holding(words[0]) == set()


async def test_the_docs_statement_clears_the_file_of_erased_words(user, server, words):
    await user("alice", ml.Recaller).remember(f"Alice rows {words[0]}")
    await erase_user(user("alice", ml.Store))
    with closing(sqlite3.connect(server.database)) as live, closing(sqlite3.connect("")) as copy:
        live.backup(copy)
        copy.executescript(VACUUM_SQL)
        assert words[0][2:].encode() not in copy.serialize()


@pytest.mark.both_editions
async def test_the_docs_retention_job_deletes_every_users_old_threads(make, user, holding, words):
    names = runpy.run_path(RETENTION_JOB)
    stores = [make(ml.Store), user("alice", ml.Store), user("bob", ml.Store)]
    for store in stores:
        for thread_id in ("old", "archived", "revived", "parent"):
            said = words[thread_id in ("revived", "parent")]
            await store.save_history(thread_id, numbered(1, text=said))
        await store.archive_thread("archived")
        await store.create_thread(words[0], parent_id="old")
    children = [await store.create_thread(parent_id="parent") for store in stores]
    cutoff = datetime.now(UTC)
    for store, child in zip(stores, children, strict=True):
        await store.append_messages("revived", numbered(1, "new"))
        await store.append_messages(child.id, numbered(1))

    await names["delete_old_threads"](
        stores[0], cutoff, lambda user_id: ml.Authority(grant_id="grant", subject_id=user_id)
    )

    assert holding(words[0]) == set()
    for store in stores:
        left = await store.list_threads(include_archived=True).collect()
        assert {thread.id for thread in left} == {"revived", "parent"}


async def test_a_thread_that_may_not_be_deleted_is_named_with_the_cause(user, transport):
    async def guarded(request):
        if (request.method, request.path) == ("DELETE", "/v1/threads/stuck"):
            return reply(403, {"detail": "Access denied"})
        return await transport.send(request)

    store = user("alice", ml.Store, Via(guarded))
    for thread_id in ("a", "stuck", "z"):
        await store.save_history(thread_id, numbered(1))
    assert re.search(r"threads 'stuck' \(.*403", await remains(store))
    assert [thread.id async for thread in store.list_threads()] == ["stuck"]
