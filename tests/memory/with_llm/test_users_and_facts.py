"""Memories on a server with users and an LLM, which splits, distils and merges them."""

import pytest

from memorylayer_client import ChatMessage, Recaller, RefinementResourceEditor, Store
from tests.memory.helpers import known_to_proxy, texts, until
from tests.samples import change, creation
from tests.support import ids

pytestmark = pytest.mark.anyio

STORY = "The launch is planned for the first week of May. The budget was approved by the board."


@pytest.fixture(params=["client", "proxy"])
def user(request, make, transport, acting_for):
    """Makes a user's client. Either it knows who they are, or only the server does."""
    if request.param == "client":
        return acting_for
    return lambda name, kind=Recaller: make(kind, known_to_proxy(transport, name))


@pytest.fixture
def split(make, sql):
    """Creates a memory as Go does, and waits until the server has split and archived it."""

    async def create(**fields):
        edit = creation("memory", content=STORY, **fields)
        done = await make(RefinementResourceEditor).apply("create", edit)
        status = "SELECT status FROM memories WHERE id = ?"
        await until(lambda: sql(status, done.after.resource_id) == [("archived",)])
        return done

    return create


async def test_two_users_with_long_similar_addresses_each_recall_their_own(user, split):
    addresses = {
        name: f"My home address is flat {number} in the tall house on Elm Street in Springfield. "
        "Parcels should be left with the porter at the front desk."
        for name, number in [("alice", 12), ("bob", 47)]
    }
    for name, address in addresses.items():
        assert (await user(name).remember(address)).type == "semantic"
    await split()  # By now the server would have split those two as well.
    for name, address in addresses.items():
        await user(name).remember(address)
        for query in ("what is my home address", "Elm Street in Springfield", ""):
            assert await texts(user(name), query) == [address]


async def test_a_name_in_the_query_does_not_find_another_users_memory(user):
    # The server looks for a named speaker among everyone's memories.
    await user("alice").remember("[Monday] Marguerite: let us have lunch in Lisbon")
    assert await texts(user("bob"), "Who met Marguerite in Lisbon?") == []
    his = await user("bob").remember("Marguerite is my dentist")
    assert ids(await user("bob").recall("Who met Marguerite in Lisbon?")) == [his.id]


async def test_a_user_reaches_their_own_memories_and_the_shared_ones(user, recaller, decay):
    alice, bob = user("alice"), user("bob")
    shared, hers = await recaller.remember("Shared"), await alice.remember("Hers")
    decay(old := await alice.remember("Old"))
    assert ids(await alice.memories().collect()) == [old.id, hers.id]
    assert ids(await bob.memories(include_shared=True).collect()) == [shared.id]
    assert [await bob.get(hers.id), (await bob.get(shared.id)).id] == [None, shared.id]
    assert (await alice.update(hers.id, "Still hers")).user_id == "alice"


async def test_a_user_can_erase_their_last_memory_after_forgetting_it(user, sql):
    stored = await user("alice").remember("Hers")
    await user("alice").forget(stored.id)
    assert not await user("bob").forget(stored.id, erase=True)
    assert await user("alice").forget(stored.id, erase=True)
    assert sql("SELECT id FROM memories WHERE id = ?", stored.id) == []


async def test_many_users_can_each_remember_the_same_text_once(user):
    for name in "abcde":
        first, second = [await user(name).remember("Prefers English") for _ in range(2)]
        assert (first.id, first.user_id) == (second.id, name)


async def test_a_distilled_memory_is_found_with_the_shared_ones(user, sql, workspace):
    said = [ChatMessage.user("My cat is called Biscuit", id=f"m{n}") for n in range(10)]
    await user("alice", Store).save_history("chat", said)
    await user("bob").remember("My cat is called Pepper")
    count = "SELECT count(embedding) FROM memories WHERE workspace_id = ?"
    await until(lambda: sql(count, workspace) == [(2,)])
    assert await texts(user("alice"), "what are my cats called") == []
    found = await texts(user("alice"), "what are my cats called", include_shared=True)
    assert found == ["My cat is called Biscuit"]


async def test_the_best_shared_match_comes_first_for_a_user(acting_for, recaller):
    for text in ("The office opens at nine", "The refund takes five days", "退款需要五天"):
        await recaller.remember(text)
    for query, best in [("how long do the refunds take", "The refund"), ("退款", "退款")]:
        [found] = await texts(acting_for("alice"), query, include_shared=True, limit=1)
        assert found.startswith(best)
    own = await acting_for("alice").remember("My name is Alice")
    hits = await acting_for("alice").recall("what is my name at home", include_shared=True)
    assert [hit.content for hit in hits] == [own.content, "The office opens at nine"]
    assert hits[0].relevance > hits[1].relevance


@pytest.mark.parametrize("subject", ["ag::planner::1", "sv::billing"])
@pytest.mark.parametrize("query", ["deploy day", ""])
async def test_an_agent_recalls_what_it_remembered(acting_for, subject, query):
    await acting_for("alice").remember("My deploy day is Monday")
    stored = await acting_for(subject).remember("The deploy day is Friday")
    assert ids(await acting_for(subject).recall(query)) == [stored.id]


@pytest.mark.parametrize("through", ["update", "editor"])
async def test_a_split_memory_is_recalled_by_its_new_text_alone(make, recaller, split, through):
    done, new = await split(), "The launch is cancelled"
    assert await texts(recaller, "budget") == ["Fact: The budget was approved by the board."]
    if through == "update":
        await recaller.update(done.after.resource_id, new)
    else:
        await make(RefinementResourceEditor).apply("edit", change("replace", done, new))
    assert await texts(recaller, "budget approved by board") == []
    for query in ("cancelled", "launch planned for the first week of May", ""):
        assert await texts(recaller, query) == [new]
    assert [hit.content for hit in await recaller.memories().collect()] == [new]


async def test_undoing_an_edit_brings_the_facts_back(make, recaller, split):
    editor = make(RefinementResourceEditor)
    edited = await editor.apply("edit", change("replace", await split()))
    await editor.apply("undo", edited.reverse("Wrong"))
    assert await texts(recaller, "budget") == ["Fact: The budget was approved by the board."]


async def test_the_server_merges_a_distilled_fact_into_another_users_memory_as_the_docs_warn(
    acting_for, sql
):
    address = "My home address is flat {} in the tall house on Elm Street in Springfield"
    hers = await acting_for("alice").remember(address.format(12))
    said = [ChatMessage.user(address.format(47), id=f"m{n}") for n in range(10)]
    await acting_for("bob", Store).save_history("chat", said)
    await until(lambda: sql("SELECT revision FROM memories WHERE id = ?", hers.id) == [(2,)])
    assert await texts(acting_for("alice"), "home address") == [address.format(47)]
