import asyncio
import io

import pytest
from google.adk.events import Event, EventActions
from google.adk.memory import InMemoryMemoryService
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai import types

from memorylayer_client import Authority, Recaller
from memorylayer_client.admin import erase_user, export_workspace, import_workspace
from memorylayer_client.integrations.google_adk import MemoryLayerMemoryService
from tests.support import Meter, create_workspace, is_write

pytestmark = pytest.mark.anyio

USER = {"app_name": "shop", "user_id": "ann"}


@pytest.fixture
def new_memory(make):
    return lambda *via, **options: MemoryLayerMemoryService(make(Recaller, *via, **options))


@pytest.fixture
def memory(new_memory):
    return new_memory()


def content(text):
    return types.Content(role="user", parts=[types.Part(text=text)])


def session_of(*texts, **owner):
    events = [
        Event(id=f"e{n}", invocation_id=f"i{n}", timestamp=n, author="user", content=content(text))
        for n, text in enumerate(texts)
    ]
    return Session(id="s", **owner or USER, events=events)


async def entries(memory, query, **owner):
    found = await memory.search_memory(**owner or USER, query=query)
    return sorted(found.memories, key=lambda entry: entry.id)


async def texts(memory, query, **owner):
    return [entry.content.parts[0].text for entry in await entries(memory, query, **owner)]


async def test_a_search_gives_what_adks_own_memory_does(new_memory, lossy):
    session = session_of("My boat is red", "My boat is red", "Lunch at noon")
    session.events[0].content.parts.append(types.Part(text="Private boat thought", thought=True))
    session.events.append(Event(author="bot"))
    ours, theirs = new_memory(lossy), InMemoryMemoryService()
    for memory in (ours, theirs):
        await memory.add_session_to_memory(session)
    assert len(await entries(ours, "boat")) == 2
    for query in ("boat", "", "*"):
        assert await entries(ours, query) == await entries(theirs, query)


async def test_adding_a_session_again_doubles_nothing(new_memory, make, transport):
    session, meter = session_of("Boat one", "Boat two\0 "), Meter(transport)
    await new_memory().add_events_to_memory(**USER, events=session.events[:1], session_id="s")
    await asyncio.gather(*(new_memory().add_session_to_memory(session) for _ in range(2)))
    await new_memory(meter).add_session_to_memory(session)
    assert not any(map(is_write, meter.requests))
    assert len(meter.requests) <= 3
    assert len(await make(Recaller).memories(user_id="ann").collect()) == 2


async def test_what_was_deleted_rewound_removed_or_edited_is_not_recalled(memory):
    session = session_of(
        *(f"Boat {word}" for word in ["early", "deleted", "edited", "removed", "rewound"])
    )
    await memory.add_session_to_memory(session)
    await memory.delete_memory(**USER, memory_id="e1")
    session.events[2].content = content("Boat redacted")
    session.events.append(Event(actions=EventActions(rewind_before_invocation_id="i4")))
    # The first is only outside the window that was loaded.
    del session.events[3], session.events[0]
    await memory.add_session_to_memory(session)
    assert await texts(memory, "boat") == ["Boat early", "Boat redacted"]


async def test_an_entry_that_is_added_directly_replaces_the_one_with_its_id(memory):
    for text in ("Boat one", "Boat two", "Boat two"):
        entry = MemoryEntry(id="m", content=content(text), author="a", custom_metadata={"n": 1})
        await memory.add_memory(**USER, memories=[entry])
    assert await entries(memory, "boat") == [entry]
    with pytest.raises(ValueError, match="some text"):
        await memory.add_memory(**USER, memories=[MemoryEntry(content=content(" "))])


@pytest.mark.parametrize("subject", [None, "worker", "sv::worker"])
async def test_users_with_odd_ids_are_kept_apart(subject, new_memory, make):
    memory = new_memory(authority=subject and Authority(grant_id="grant", subject_id=subject))
    owners = [{"app_name": "x", "user_id": name} for name in ["a", "A", "", "ag::a", "a\0"]]
    owners += [{"app_name": "y", "user_id": "a"}]
    for number, owner in enumerate(owners):
        await memory.add_session_to_memory(session_of(f"I live at {number} Elm Street", **owner))
    if subject != "sv::worker":
        assert await make(Recaller).recall("Elm Street") == []
    await memory.delete_user(**owners[0])
    found = [await texts(memory, "Elm Street", **owner) for owner in owners]
    assert found == [[], *([f"I live at {n} Elm Street"] for n in range(1, len(owners)))]


async def test_another_users_memories_do_not_crowd_out_a_match(memory):
    mine = "Some years ago I sold a boat to a neighbour of mine"
    await memory.add_session_to_memory(session_of(mine, "Lunch"))
    crowd = session_of(*(f"boat boat {n}" for n in range(35)), app_name="shop", user_id="bob")
    await memory.add_session_to_memory(crowd)
    assert await texts(memory, "boat") == [mine]


async def test_a_similar_text_that_the_server_merges_in_reaches_no_user(memory, raw, workspace):
    mine = "My home address is 12 Elm Street in the old town of Springfield near the park"
    await memory.add_session_to_memory(session_of(mine))
    before = await entries(memory, "home address")
    body = {"content": mine.replace("12", "99"), "workspace_id": workspace, "metadata": {"a": 1}}
    merged = raw.post("/v1/memories", json=body).json()["memory"]
    assert merged["user_id"] == "ann"
    assert await entries(memory, "home address") == before
    assert await texts(memory, "home address", app_name="shop", user_id="bob") == []


async def test_backups_and_erasure_cover_memories(memory, new_memory, store, server, workspace):
    session = session_of("Boat", "Boat", "Boat deleted")
    await memory.add_session_to_memory(session)
    await memory.delete_memory(**USER, memory_id="e2")
    file, name = io.StringIO(), f"{workspace}-copy"
    await export_workspace(store, file)
    create_workspace(server.url, name)
    await import_workspace(store.using(workspace=name), io.StringIO(file.getvalue()))
    copy = new_memory(workspace=name)
    assert await entries(copy, "boat") == await entries(memory, "boat")
    await copy.add_session_to_memory(session)
    assert await texts(copy, "boat") == ["Boat", "Boat"]

    await erase_user(store.using(authority=Authority(grant_id="grant", subject_id="ann")))
    assert await texts(memory, "boat") == []
