"""Memories on a server with users and an LLM, which splits, distils and merges them."""

import pytest

from memorylayer_client import (
    ChatMessage,
    PermissionDeniedError,
    Recaller,
    RefinementResourceEditor,
    Store,
)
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
    await user("alice").forget(stored.id, erase=False)
    assert not await user("bob").forget(stored.id, erase=True)
    assert await user("alice").forget(stored.id, erase=True)
    assert sql("SELECT id FROM memories WHERE id = ?", stored.id) == []


async def test_many_users_can_each_remember_the_same_text_once(user):
    for name in "abcde":
        first, second = [await user(name).remember("Prefers English") for _ in range(2)]
        assert (first.id, first.user_id) == (second.id, name)


async def test_a_distilled_memory_is_found_with_the_shared_ones(user, make, sql, workspace):
    said = [ChatMessage.user("My cat is called Biscuit", id=f"m{n}") for n in range(10)]
    await make(Store).save_history("chat", said)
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
    hits = await acting_for("alice").recall("what is my name at the office", include_shared=True)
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


@pytest.mark.parametrize("name", ["alice", "ag::planner"])
async def test_a_recaller_acts_for_its_own_user_and_no_other(user, recaller, name):
    his, other = await user("bob").remember("Bob likes tea"), user(name)
    for call in (
        lambda: other.recall("tea", user_id="bob"),
        lambda: other.recall("", user_id="bob"),
        lambda: other.recall("tea", all_users=True),
        lambda: other.memories(user_id="bob").collect(),
        lambda: other.memories(all_users=True).collect(),
        lambda: other.remember("Bob likes rum", user_id="bob"),
        lambda: other.get(his.id, user_id="bob"),
        lambda: other.update(his.id, "Bob likes rum", user_id="bob"),
        lambda: other.forget(his.id, user_id="bob"),
    ):
        with pytest.raises(ValueError, match=f"acts for '{name}' and no other"):
            await call()
    assert (await other.get(his.id), await other.forget(his.id)) == (None, False)
    assert await other.recall("Bob likes tea", user_id=name, include_shared=True) == []
    assert await recaller.memories(all_users=True).collect() == [await user("bob").get(his.id)]


async def test_with_no_user_only_what_has_no_owner_is_seen_unless_asked_for(recaller, acting_for):
    hers, shared = await acting_for("alice").remember("green tea"), await recaller.remember("tea")
    for query in ("green tea", ""):
        assert ids(await recaller.recall(query)) == [shared.id]
        assert set(ids(await recaller.recall(query, all_users=True))) == {hers.id, shared.id}
    assert ids(await recaller.memories().collect()) == [shared.id]
    assert await recaller.get(hers.id) is await recaller.get(hers.id, user_id="bob") is None
    with pytest.raises(PermissionDeniedError, match="pass their user_id"):
        await recaller.update(hers.id, "rum")
    assert (await recaller.update(hers.id, "rum", user_id="alice")).user_id == "alice"
    assert [await recaller.forget(hers.id, user_id=name) for name in ("bob", None)] == [False, True]


async def test_a_user_can_neither_update_nor_forget_a_shared_memory(user, recaller):
    shared = await recaller.remember("Refunds take five days")
    with pytest.raises(PermissionDeniedError, match="shared"):
        await user("alice").update(shared.id, "Refunds take no time")
    for erase in (True, False):
        with pytest.raises(PermissionDeniedError, match="shared"):
            await user("alice").forget(shared.id, erase=erase)
    assert await texts(recaller, "") == [shared.content]
    assert await user("ag::planner").forget(shared.id)


async def test_what_an_agent_remembered_outlasts_the_rule_by_which_the_server_archives(
    acting_for, stored_plainly, sql, workspace
):
    agent = acting_for("ag::planner")
    stored = await agent.remember("The deploy day is Friday")
    stored_plainly("Nobody will deploy in August")
    assert len(await agent.recall("deploy")) == 2
    rule = "workspace_id = ? AND NOT pinned AND access_count <= 3"
    sql(f"UPDATE memories SET status = 'archived' WHERE {rule}", workspace)
    assert ids(await agent.recall("deploy")) == [stored.id]


async def test_an_agent_finds_what_0_2_remembered_for_it(acting_for, stored_by_0_2):
    memory_id = stored_by_0_2("The deploy day is Friday", "ag::planner")
    assert (await acting_for("ag::planner").remember("The deploy day is Friday")).id == memory_id
