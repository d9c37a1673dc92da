import uuid

import anyio
import httpx
import pytest

from memorylayer_client import ConflictError, HttpTransport, NotFoundError, Recaller
from tests.support import get, ids, running_server

pytestmark = pytest.mark.anyio


@pytest.fixture
def recaller(make):
    return make(Recaller)


async def texts(recaller, query, **options):
    return [hit.content for hit in await recaller.recall(query, **options)]


async def test_a_hit_is_typed(recaller):
    stored = await recaller.remember("The deploy runs on Fridays", tags=["Ops"], metadata={"a": 1})
    [hit] = await recaller.recall("when does the deploy run")
    assert (hit.id, hit.type, hit.tags, hit.metadata["a"]) == (stored.id, "semantic", ("ops",), 1)
    assert hit.score > 0
    assert hit.created_at == stored.created_at


@pytest.mark.parametrize("query", ["favourite drink", "", "*"])
@pytest.mark.parametrize("bobs", ["coffee", "tea"])
async def test_each_user_recalls_only_their_own_fact(recaller, query, bobs):
    facts = {
        user: f"My favourite drink in the morning before work is a large cup of {drink}"
        for user, drink in [("alice", "tea"), ("bob", bobs)]
    }
    for user, fact in facts.items():
        await recaller.remember(fact, user_id=user)
    for user, fact in facts.items():
        assert await texts(recaller, query, user_id=user) == [fact]


async def test_forgotten_and_changed_text_does_not_come_back(recaller, raw):
    stored = await recaller.remember("The door code is 1234")
    assert await texts(recaller, "door code") == ["The door code is 1234"]
    raw.put(f"/v1/memories/{stored.id}", json={"content": "The door code is 9999"})
    assert await texts(recaller, "door code") == ["The door code is 9999"]
    assert [await recaller.forget(stored.id) for _ in range(2)] == [True, False]
    assert await texts(recaller, "door code") == await texts(recaller, "") == []


async def test_pieces_cut_from_a_memory_go_when_it_is_changed_or_forgotten():
    story = " ".join(
        f"Zebra number {n} lives by the river and eats grass all day." for n in range(30)
    )
    with running_server(env={"MEMORYLAYER_ENRICHMENT_POLICY": "deterministic"}) as server:
        async with HttpTransport(server.url) as transport:
            recaller = Recaller(transport, workspace="w")
            first, second = await recaller.remember(story), await recaller.remember(story + " End.")
            with anyio.fail_after(30):
                while len(await recaller.recall("")) < 8:
                    await anyio.sleep(0.1)
            await recaller.forget(first.id)
            httpx.put(f"{server.url}/v1/memories/{second.id}", json={"content": "No animals here"})
            for query in ("zebra river", ""):
                assert set(await texts(recaller, query)) <= {"No animals here"}


async def test_remembering_again_gives_one_memory_even_after_forgetting(make, forgetful):
    recaller = make(Recaller, forgetful)
    for _ in range(5):
        stored = await recaller.remember("Tabs, not spaces")
        assert ids(await recaller.recall("")) == [stored.id]
        assert await recaller.forget(stored.id)
    twice = [await recaller.remember("Spaces, not tabs") for _ in range(2)]
    assert twice[0].id == twice[1].id


async def test_forget_leaves_another_workspaces_memory_alone(recaller):
    stored = await recaller.remember("Mine")
    assert not await recaller.using(workspace="another").forget(stored.id)
    assert await texts(recaller, "") == ["Mine"]


@pytest.mark.parametrize("query", ["release", ""])
async def test_filters_hold_with_and_without_a_query(recaller, query):
    await recaller.remember("release steps", type="procedural", tags=["a_b", "日本"])
    await recaller.remember("release party", type="episodic", tags=["axb"])
    assert await texts(recaller, query, tags=["A_B"]) == ["release steps"]
    assert await texts(recaller, query, types=["episodic"]) == ["release party"]
    assert await texts(recaller, query, tags=["axb"], types=["procedural"]) == []
    assert await texts(recaller, "", tags=["日本"]) == ["release steps"]


async def test_an_empty_query_gives_the_newest_and_looks_past_the_first_page(recaller):
    await recaller.remember("old", user_id="alice")
    for n in range(205):
        await recaller.remember(f"note {n}")
    assert await texts(recaller, "", limit=2) == ["note 204", "note 203"]
    assert await texts(recaller, "", user_id="alice") == ["old"]


async def test_a_keyword_match_does_not_get_past_the_minimum_relevance(recaller):
    for text in (
        "kiwi",
        "kiwi and a great many other words about nothing at all",
        "kiwi pie recipe",
    ):
        await recaller.remember(text)
    every = await recaller.recall("kiwi", min_relevance=0)
    best = await recaller.recall("kiwi", min_relevance=0.9)
    assert len(best) < len(every) == 3
    assert all(hit.relevance >= 0.9 for hit in best)


async def test_global_memories_come_only_on_request(recaller):
    word = uuid.uuid4().hex
    await recaller.using(workspace="_global").remember(f"policy {word}", tags=[word])
    for query in (word, ""):
        assert await texts(recaller, query) == []
        assert await texts(recaller, query, tags=[word], include_global=True) == [f"policy {word}"]


@pytest.mark.parametrize(
    "options",
    [{"limit": 0}, {"limit": 101}, {"tags": "ab"}, {"types": ["x"]}, {"min_relevance": 2}],
)
async def test_bad_options_are_refused(recaller, options):
    with pytest.raises(ValueError, match=next(iter(options)).rstrip("s")):
        await recaller.recall("x", **options)


async def test_ensure_thread_mints_or_confirms(recaller, raw):
    parent = await recaller.ensure_thread(title="Main")
    child = await recaller.ensure_thread(parent_id=parent.id)
    assert get(raw, f"/v1/threads/{child.id}")["thread"]["parent_thread"] == parent.id
    assert await recaller.ensure_thread(child.id, parent_id=parent.id) == child
    with pytest.raises(ConflictError, match="parent"):
        await recaller.ensure_thread(parent.id, parent_id=child.id)
    with pytest.raises(NotFoundError):
        await recaller.ensure_thread("made-up")
