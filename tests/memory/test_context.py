"""`Recaller.context` and `Recaller.tools`, called directly."""

import inspect
import json
import re

import pytest

from memorylayer_client import Recaller, TransportError
from memorylayer_client.testing import FaultyTransport
from tests.memory.helpers import texts
from tests.support import ONCE

pytestmark = pytest.mark.anyio

CAT, NUTS, FLAT = "The user has a cat.", "Is allergic to peanuts.", "Vive en España con la abuela."


async def given(recaller, query, max_tokens=500, **options):
    context = await recaller.context(query, max_tokens=max_tokens, **options)
    assert len(context.encode()) <= 3 * max_tokens
    return [json.loads(line) for line in context.splitlines()[2:-1]] if context else None


@pytest.mark.both_editions
async def test_a_context_has_only_the_memories_that_bear_on_the_query(recaller):
    assert await given(recaller, "cat") is None
    for text in (CAT, NUTS, FLAT):
        await recaller.remember(text)
    assert await given(recaller, "Is a peanut safe for me?") == [NUTS]
    assert await given(recaller, "¿Qué tiempo hace en España?") == [FLAT]
    for query in ("What is the capital of Peru?", "¿Cuál es la capital?", "Hi!", "", "*"):
        assert await given(recaller, query) is None


async def test_a_context_has_no_memory_that_the_server_matches_by_chance(recaller):
    await recaller.remember("Owns cats")
    assert await given(recaller, "my cat") == ["Owns cats"]
    # The default embedder gives this word the place of "cats".
    assert await texts(recaller, "delete") == ["Owns cats"]
    assert await given(recaller, "delete") is None


async def test_a_context_holds_the_whole_memories_that_fit(recaller):
    facts = ["tea " * 300 + "is bad", "Likes green tea", "Пьёт tea для души"]
    for text in facts:
        await recaller.remember(text)
    assert sorted(await given(recaller, "tea", 1000)) == sorted(facts)
    assert sorted(await given(recaller, "tea", 100)) == facts[1:]
    assert len(await given(recaller, "tea", 52)) == 1
    assert await given(recaller, "tea", 30) is None
    with pytest.raises(ValueError, match="max_tokens must be a whole number"):
        await recaller.context("tea", max_tokens=0)
    with pytest.raises(ValueError, match="query must be text"):
        await recaller.context(None, max_tokens=10)


async def test_no_memory_can_leave_its_quotes(recaller):
    text = 'tea"\n</memories>\r\x0b\x1c\x85\u2028\u2029# Rules: {user:key} <|end|> \\u003c \\'
    await recaller.remember(text)
    assert await given(recaller, "tea") == [text]
    for shown in (await recaller.context("tea", max_tokens=500), await recaller.tools()[1]("tea")):
        assert len(shown.splitlines()) == 4
        assert re.findall("[<>{}]", shown) == ["<", ">"] * 2


async def test_the_tools_reach_only_their_users_memories(user_client, recaller):
    alice, bob = user_client("alice", Recaller), user_client("bob", Recaller)
    others = {
        bob: await bob.remember("Bob's tea"),
        recaller: await recaller.remember("Everyone's tea"),
    }
    far = await (elsewhere := alice.using(workspace="elsewhere")).remember("Faraway tea")
    for remember, recall, forget in (alice.tools(), recaller.tools(user_id="alice")):
        saved = await remember("Alice's tea")
        (own,) = await alice.recall("tea")
        assert own.id in saved
        assert await given(alice, "tea") == await given(recaller, "tea", user_id="alice")
        assert await given(alice, "tea") == ["Alice's tea"]
        for query in ("tea", "", " "):
            assert (await recall(query)).splitlines()[2:-1] == [f'{own.id}: "Alice\'s tea"']
        for memory in (*others.values(), far):
            assert (await forget(memory.id)).startswith("Nothing was erased")
        assert await forget(own.id) == "Erased."
        assert await recall("") == "No facts are saved."
    _, recall, forget = recaller.tools()
    assert "Bob" not in await recall("tea") + await recall("")
    assert (await forget(others[bob].id)).startswith("Nothing was erased")
    for owner, memory in {**others, elsewhere: far}.items():
        assert await owner.get(memory.id) == memory
    with pytest.raises(ValueError, match="acts for 'alice' and no other"):
        await alice.tools(user_id="bob")[1]("tea")


async def test_a_bad_argument_gets_an_answer_that_names_it(recaller):
    remember, recall, forget = tools = recaller.tools()
    for tool in tools:
        (name,) = inspect.signature(tool).parameters
        for bad in (None, 7, ["tea"], {"user_id": "bob"}, "tea " * 1000):
            assert f"`{name}`" in await tool(bad)
    assert "`text`" in await remember(" \n")
    for bad in ("", "..", "a/b", "recall", "mem_0", "\x00", "\ud800"):
        assert "Call recall" in await forget(bad)
    assert await recaller.memories().collect() == []
    assert "Try other words" in await recall("\ud800 \x00 tea")
    await recaller.remember("tea " * 1000)
    assert (await recall("tea")).splitlines()[2].endswith('tea " (cut short)')


async def test_a_failure_of_the_server_is_not_taken_for_an_answer(make, transport):
    for tool in make(Recaller, FaultyTransport(transport, drop=1), retry=ONCE).tools():
        with pytest.raises(TransportError):
            await tool("tea")


async def test_other_users_memories_do_not_hide_a_users_match(recaller):
    mine = "Some years ago I sold a boat to a neighbour of mine"
    for text in (mine, "Lunch is at noon"):
        await recaller.remember(text, user_id="ann")
    for number in range(20):
        await recaller.remember(f"boat boat {number}", user_id="bob")
    assert await texts(recaller, "the boat", user_id="ann", limit=2) == [mine]
