"""Opens, continues and changes the database rows that `program_of_0_2.py` left behind.

The rows go straight into the database, since a mark refers to the server's times of other rows.
"""

import contextlib
import json
import sqlite3
from pathlib import Path

import attrs
import pytest
from langchain_core.messages import messages_to_dict
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessagesTypeAdapter

import memorylayer_client as ml
from memorylayer_client import formats
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from memorylayer_client.integrations.pydantic_ai import MemoryLayerConversationStore
from tests.compat import program_of_0_2 as program
from tests.compat.program_of_0_2 import authority, said
from tests.support import Via, texts, without_revision

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only("the rows are those of SQLite's tables")]

WRITTEN = json.loads(Path(__file__).with_name("written-by-0.2.json").read_text())
READ = WRITTEN["read"]


@pytest.fixture
def workspace(server):
    """The program's workspace, as the program left it."""
    with contextlib.closing(sqlite3.connect(server.database, timeout=60)) as database, database:
        for table in WRITTEN["tables"]:
            column = "id" if table == "workspaces" else "workspace_id"
            database.execute(f"DELETE FROM {table} WHERE {column} = ?", [program.WORKSPACE])
        for table, rows in WRITTEN["tables"].items():
            names = [name for name in rows[0] if name != "sequence"]  # All workspaces share that.
            columns, blanks = ",".join(names), ",".join("?" * len(names))
            # The insert of a view's head sets off a trigger, which adds rows to other tables.
            statement = f"INSERT OR REPLACE INTO {table} ({columns}) VALUES ({blanks})"
            database.executemany(statement, [[cell(row[name]) for name in names] for row in rows])
    return program.WORKSPACE


def cell(value):
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


@pytest.mark.parametrize("user", program.USERS)
@pytest.mark.parametrize("thread", ["changed", "untidy"])
async def test_marks_hold_and_the_thread_can_be_changed_again(new_store, thread, user):
    def store():
        return new_store(authority=authority(user))

    history = await store().load_history(thread)
    assert texts(history) == ["a", "B", "d", "f", "g"]
    assert await store().messages(thread, page_size=2).collect() == history
    stale = [*history[:2], said("c"), history[2], said("e"), *history[3:], said("h")]
    result = await store().save_history(thread, stale)
    assert (result.appended, result.replaced) == (("h",), ("c", "e"))
    await store().update_message(thread, attrs.evolve(history[1], content="BB"))
    await store().remove_messages(thread, ["d"])
    await store().replace_messages(thread, ["h"], [said("i")])
    assert texts(await store().load_history(thread)) == ["a", "BB", "f", "g", "i"]


async def test_a_summary_stands_in_until_a_message_that_it_covers_changes(store):
    await store.append_messages("summed-up", [said("d")])
    assert texts(await store.load_context("summed-up")) == ["A and B", "c", "d"]
    await store.update_message("summed-up", said("a", "A"))
    assert texts(await store.load_context("summed-up")) == ["A", "b", "c", "d"]


@pytest.mark.parametrize("name", program.PROVIDERS)
async def test_a_provider_gets_its_own_fields_back(store, new_store, name):
    convert = getattr(formats, f"to_{name}")
    history = await store.load_history(name)
    assert convert(list(map(without_revision, history))) == READ[name]
    changed = [attrs.evolve(message, meta=message.meta | {"seen": True}) for message in history]
    await store.save_history(name, changed, update=True)
    assert await new_store().load_history(name) == changed


async def test_an_agents_session_with_a_tool_call_goes_on(store):
    items, session = READ["openai_agents"], MemoryLayerSession(store, "openai_agents")
    assert await session.pop_item() == items[-1]
    await session.add_items(items[:1])
    assert await session.get_items() == [*items[:-1], items[0]]


async def test_a_pydantic_conversation_with_a_tool_call_goes_on(store):
    conversations = MemoryLayerConversationStore(store)
    conversation = await conversations.load("pydantic_ai")
    await conversations.save(await Agent("test").run("More", conversation=conversation))
    messages = (await conversations.load("pydantic_ai")).messages
    assert json.loads(ModelMessagesTypeAdapter.dump_json(messages[:-2])) == READ["pydantic_ai"]


async def test_a_langchain_conversation_with_a_tool_call_goes_on(store):
    state = await program.langchain_agent(store, "Yes").ainvoke({"messages": "Sure?"})
    assert messages_to_dict(state["messages"][:-2]) == READ["langchain"]
    assert texts(await store.load_history("langchain"))[-3:] == ["Shipped", "Sure?", "Yes"]


@pytest.mark.parametrize(("kind", "user"), [("memory", None), ("memory", "alice"), ("skill", None)])
async def test_a_claim_keeps_a_deleted_key_and_leads_to_its_holder(make, transport, kind, user):
    async def send(request):
        response = await transport.send(request)
        assert b"or scoped" not in response.body  # The server says this only after a rollback.
        return response

    editor = make(ml.RefinementResourceEditor, Via(send), authority=authority(user))
    with pytest.raises(ml.ConflictError):
        await editor.apply("another", program.creation(kind))
    made = await editor.apply(f"create-{kind}-{user}", program.creation(kind))
    deleted = await editor.apply(f"delete-{kind}-{user}", made.reverse("Not needed"))
    assert made.replayed and deleted.replayed
    assert await editor.get(kind, "ship") == deleted.after
    restored = await editor.apply("restore", deleted.reverse("Needed"))
    assert restored.after.content == made.after.content


@pytest.mark.parametrize("user", [None, "alice"])
async def test_a_remembered_text_is_recalled_changed_and_forgotten(make, user):
    recaller = make(ml.Recaller, authority=authority(user))
    [hit] = await recaller.recall("likes coffee or milk")
    assert hit.content == f"{user} likes coffee"
    changed = await recaller.update(hit.id, f"{user} likes cocoa")
    assert [hit.content for hit in await recaller.recall("likes")] == [f"{user} likes cocoa"]
    await recaller.forget(changed.id)
    assert await recaller.memories().collect() == []
