import json
import uuid

import anyio
import attrs
import httpx
import pytest

from memorylayer_client import (
    ConflictError,
    HttpTransport,
    NotFoundError,
    PreconditionFailedError,
    Recaller,
    RefinementResourceEditor,
    UnknownRouteError,
)
from tests.memory.helpers import texts
from tests.samples import creation
from tests.support import Via, gather, get, ids, local_server, reply

pytestmark = pytest.mark.anyio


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
    with local_server(env={"MEMORYLAYER_ENRICHMENT_POLICY": "deterministic"}) as server:
        async with HttpTransport(server.url) as transport:
            recaller = Recaller(transport, workspace="w")

            async def store_whole(text):
                editor = RefinementResourceEditor(transport, workspace="w")
                done = await editor.apply(text, creation("memory", f"k{len(text)}", content=text))
                return await recaller.get(done.after.resource_id)

            first, second = await store_whole(story), await store_whole(story + " End.")
            with anyio.fail_after(30):
                while len(await recaller.recall("")) < 8:
                    await anyio.sleep(0.1)
            piece = next(hit for hit in await recaller.recall("") if hit.source_id == second.id)
            await recaller.update(piece.id, "A giraffe")
            assert await texts(recaller, "giraffe") == ["A giraffe"]
            await recaller.forget(piece.id)

            await recaller.forget(first.id, erase=False)
            httpx.put(f"{server.url}/v1/memories/{second.id}", json={"content": "No animals here"})
            for query in ("zebra river", ""):
                assert set(await texts(recaller, query)) <= {"No animals here"}

            # Each of the old pieces matches this query better than the new text does.
            third = await store_whole(story + " The end.")
            await recaller.update(third.id, "A zebra was seen once")
            query = "zebra lives by the river and eats grass all day"
            assert await texts(recaller, query, limit=1) == ["A zebra was seen once"]

            for memory in (first, second, third):
                assert await recaller.forget(memory.id)
            assert httpx.get(f"{server.url}/v1/memories?workspace_id=w").json()["memories"] == []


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
    assert await texts(recaller, query, tags=["日本"]) == ["release steps"]


async def test_an_empty_query_gives_the_newest_and_looks_past_the_first_page(recaller, multiply):
    await recaller.remember("old", user_id="alice")
    multiply(await recaller.remember("note"), 202)
    for text in ("newer", "newest"):
        await recaller.remember(text)
    assert await texts(recaller, "", limit=2) == ["newest", "newer"]
    assert await texts(recaller, "", user_id="alice") == ["old"]
    assert len(await recaller.memories(all_users=True).collect()) == 206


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


@pytest.mark.parametrize("query", ["drives a 2019 Honda", "Honda from 1999 to 2005", "2019"])
async def test_a_year_in_the_query_is_a_word_like_any_other(recaller, query):
    await recaller.remember("drives a 2019 Honda")
    assert await texts(recaller, query) == ["drives a 2019 Honda"]


@pytest.mark.parametrize("erase", [False, True])
async def test_forgetting_three_times_and_remembering_twice_leaves_one(recaller, erase):
    for _ in range(3):
        assert await recaller.forget((await recaller.remember("Tabs")).id, erase=erase)
    await gather(*[recaller.remember("Tabs") for _ in range(3)])
    stored = await recaller.remember("Tabs")
    assert ids(await recaller.memories().collect()) == [stored.id]


@pytest.mark.parametrize("user_id", [None, "alice"])
async def test_a_remembered_text_is_recalled_once_after_the_server_has_archived_it(
    recaller, decay, stored_by_0_2, user_id
):
    old = await recaller.get(stored_by_0_2("Likes tea", user_id), user_id=user_id)
    new = await recaller.remember("Hates rain", user_id=user_id)
    for stored in (old, new):
        decay(stored)
        assert (await recaller.remember(stored.content, user_id=user_id)).id == stored.id
        [hit] = await recaller.recall(stored.content, user_id=user_id)
        assert (hit.id, hit.archived) == (stored.id, True)
    assert ids(await recaller.recall("", user_id=user_id)) == [new.id, old.id]


@pytest.mark.parametrize(
    ("query", "found"),
    [("кошка", 0), ("Где живёт КОШКА?", 0), ("咖啡", 1), ("猫", 2), ("चाय", 3), ("고양이", 4)],
)
@pytest.mark.parametrize("user_id", [None, "alice"])
async def test_a_word_in_any_script_finds_its_text(
    recaller, stored_by_0_2, decay, user_id, query, found
):
    said = ["Мою кошку зовут Мурка", "我每天早上喝咖啡", "私の猫はタマです", "मुझे चाय पसंद है"]
    said.append("제 고양이는 나비입니다")
    for text in said[1:]:
        await recaller.remember(text, user_id=user_id)
    decay(await recaller.get(stored_by_0_2(said[0], user_id), user_id=user_id))
    await recaller.remember(f"{query} bob", user_id="bob")
    # The default embedder puts a text with no ASCII word in one of 384 places, by chance.
    assert said[found] in (await texts(recaller, query, user_id=user_id))[:2]
    assert f"{query} bob" not in await texts(recaller, query, user_id=user_id)


@pytest.mark.sqlite_only("only there does a search create its workspace")
async def test_a_read_does_not_create_a_misspelt_workspace(recaller, raw, workspace):
    word = uuid.uuid4().hex
    await recaller.using(workspace="_global").remember(word)
    for query in ("tea", "чай", ""):
        assert await recaller.recall(query) == []
    assert await texts(recaller, word, include_global=True) == [word]
    assert await recaller.memories().collect() == []
    assert not await recaller.forget("mem_1")
    assert raw.get(f"/v1/workspaces/{workspace}").status_code == 404


async def test_remembering_again_undoes_decay_so_far(recaller, sql):
    stored = await recaller.remember("Likes tea", importance=0.8)
    sql("UPDATE memories SET importance = 0.1 WHERE id = ?", stored.id)
    await recaller.remember("Likes tea", importance=0.8)
    assert (await recaller.get(stored.id)).importance == 0.8


async def test_pinning_holds_for_a_new_memory_and_one_that_is_there(recaller, raw):
    loose = await recaller.remember("Likes tea")
    pinned = [await recaller.remember(text, pinned=True) for text in ("Likes tea", "Hates rain")]
    assert pinned[0].id == loose.id == (await recaller.remember("Likes tea")).id
    assert [memory["pinned"] for memory in get(raw, "/v1/memories")["memories"]] == [True, True]
    await recaller.forget(loose.id)
    assert not (await recaller.remember("Likes tea")).pinned


async def test_archived_memories_do_not_crowd_out_a_live_one(
    recaller, stored_plainly, sql, workspace
):
    for number in range(12):
        stored_plainly(f"green tea {number}")
    sql("UPDATE memories SET status = 'archived' WHERE workspace_id = ?", workspace)
    await recaller.remember("now prefers black tea to anything else")
    assert await texts(recaller, "green tea", limit=1) == ["now prefers black tea to anything else"]


@pytest.mark.parametrize("keyed", [True, False])
async def test_an_update_changes_the_text_alone(make, forgetful, raw, keyed):
    recaller, fields = make(Recaller, forgetful), {"tags": ["car"], "metadata": {"a": 1}}
    if keyed:
        memory_id = (await recaller.remember("drives a honda", pinned=True, **fields)).id
    else:
        body = {"content": "drives a honda", "type": "semantic", "pinned": True, **fields}
        memory_id = raw.post("/v1/memories", json=body).json()["memory"]["id"]
    before = await recaller.get(memory_id)
    after = await recaller.update(memory_id, " rides bicycles ", expected_etag=before.etag)
    assert after == await recaller.get(memory_id)
    assert attrs.evolve(after, content=before.content, etag=before.etag) == before
    assert await texts(recaller, "honda") == []
    assert await texts(recaller, "bicycles") == ["rides bicycles"]
    with pytest.raises(PreconditionFailedError):
        await recaller.update(memory_id, "walks", expected_etag=before.etag)


@pytest.mark.parametrize("meanwhile", ["retagged", "forgotten"])
async def test_an_update_keeps_a_change_that_got_in_before_it(
    make, transport, recaller, raw, meanwhile
):
    async def send(request):
        if request.method == "PUT" and meanwhile == "retagged" and not done:
            done.append(raw.put(f"/v1/memories/{stored.id}", json={"tags": ["theirs"]}))
        elif request.method == "PUT" and not done:
            done.append(await recaller.forget(stored.id))
        return await transport.send(request)

    stored, done = await recaller.remember("one"), []
    if meanwhile == "retagged":
        updated = await make(Recaller, Via(send)).update(stored.id, "two")
        assert (updated.content, updated.tags) == ("two", ("theirs",))
    else:
        with pytest.raises(NotFoundError):
            await make(Recaller, Via(send)).update(stored.id, "two")
        assert await recaller.get(stored.id) is None


async def test_an_updated_memory_is_recalled_even_if_it_was_archived(recaller, decay):
    decay(stored := await recaller.remember("drives a honda"))
    assert not (await recaller.update(stored.id, "rides bicycles")).archived
    assert await texts(recaller, "bicycles") == ["rides bicycles"]


async def test_another_workspace_or_user_can_neither_get_nor_change_a_memory(recaller, acting_for):
    stored = await acting_for("alice").remember("Mine")
    for other in (recaller.using(workspace="another"), acting_for("bob")):
        assert await other.get(stored.id) is None
        assert await other.memories(include_shared=True).collect() == []
        assert not await other.forget(stored.id, erase=True)
        with pytest.raises(NotFoundError):
            await other.update(stored.id, "Theirs")
    assert (await recaller.get(stored.id, user_id="alice")).content == "Mine"


@pytest.mark.parametrize("page_size", [1, 3, 200])
async def test_memories_lists_the_archived_ones_in_their_places(recaller, decay, sql, page_size):
    stored = [
        await recaller.remember(f"note {n}", user_id="alice" if n % 2 else None, tags=["a"])
        for n in range(9)
    ][::-1]
    for position in (0, 3, 4, 8):
        decay(stored[position])
    used = "SELECT sum(access_count) FROM memories WHERE workspace_id = ? AND status = 'active'"
    uses = sql(used, stored[0].workspace_id)
    listed = await recaller.memories(page_size=page_size, all_users=True).collect()
    assert ids(listed) == ids(stored)
    assert [at for at, hit in enumerate(listed) if hit.archived] == [0, 3, 4, 8]
    assert {hit.score for hit in listed} == {None}
    hers = recaller.memories(user_id="alice", tags=["A"], page_size=page_size)
    assert ids(await hers.collect()) == ids(stored[1::2])
    assert len(await recaller.memories(include_archived=False, all_users=True).collect()) == 5
    assert sql(used, listed[0].workspace_id) == uses


async def test_memories_lists_more_archived_ones_than_a_search_gives(recaller, multiply):
    multiply(await recaller.remember("note"), 320, status="archived")
    assert len(await recaller.memories().collect()) == 321


@pytest.mark.parametrize("query", ["when is the office open", ""])
async def test_shared_memories_come_on_request_and_other_users_never(recaller, query):
    await recaller.remember("The office is open until six")
    await recaller.remember("My office is open on Sundays", user_id="bob")
    await recaller.remember("The office key is in my bag", user_id="alice")
    assert await texts(recaller, query, user_id="alice") == ["The office key is in my bag"]
    assert set(await texts(recaller, query, user_id="alice", include_shared=True)) == {
        "The office key is in my bag",
        "The office is open until six",
    }


async def test_a_shared_memory_is_found_behind_many_users_better_matches(recaller, multiply):
    await recaller.remember("Guests get tea and biscuits at the reception desk")
    multiply(await recaller.remember("green tea", user_id="bob"), 400)
    found = await texts(recaller, "green tea", user_id="alice", include_shared=True)
    assert found == ["Guests get tea and biscuits at the reception desk"]


async def test_a_server_before_0_2_is_searched_in_the_right_workspace_and_not_written_to(
    make, recaller, transport, workspace
):
    async def send(request):
        if request.path.endswith("/revisions"):
            return reply(404, {"detail": "Not Found"})
        response = await transport.send(request)
        if request.method == "GET":
            return response
        assert json.loads(request.body)["workspace_id"] == workspace
        found = json.loads(response.body)
        for name in ("match_signals", "etag", "revision", "logical_key", "deleted_at"):
            del found["memories"][0][name]
        return reply(200, found)

    await recaller.remember("Likes tea")
    assert await texts(make(Recaller, Via(send)), "tea") == ["Likes tea"]
    with pytest.raises(UnknownRouteError, match=r"0\.2 or later"):
        await make(Recaller, Via(send)).remember("tea")


@pytest.mark.parametrize(
    "options", [{}, {"user_id": "al", "tags": ["Diet"], "importance": 0.8, "metadata": {"a": 1}}]
)
async def test_remembering_an_updated_text_gives_the_updated_memory(recaller, options):
    stored = await recaller.remember("Alice likes tea", **options)
    user = {"user_id": stored.user_id}
    await recaller.recall("tea", **user)
    for text in ("Alice likes Kenyan coffee. Not tea.", "Alice likes tea") * 2:
        assert (await recaller.update(stored.id, text, **user)).content == text
        assert (await recaller.remember(text, **options)).id == stored.id
        assert await texts(recaller, "", **user) == [text]


async def test_a_long_query_sends_its_later_words_once_and_finds_its_text(make, transport):
    sent = []

    async def record(request):
        sent.append(repr(request.body))
        return await transport.send(request)

    story = " ".join(f"Row {n} grows orchard pears yearly." for n in range(200))
    stored = await make(Recaller).remember(story)
    assert [hit.id for hit in await make(Recaller, Via(record)).recall(story)] == [stored.id]
    # Fifteen of them start within the first 500 characters.
    assert max(body.count("orchard") for body in sent) == 15
    assert any("199" in body for body in sent)


@pytest.mark.both_editions
async def test_a_word_that_matters_outranks_words_like_the(recaller):
    for text in ("The name of the dog is Rex.", "Birthday: 3 May.", "It is what it is."):
        await recaller.remember(text)
    assert await texts(recaller, "What is the date of the birthday?", limit=1) == [
        "Birthday: 3 May."
    ]
    assert await texts(recaller, "what is it", limit=1) == ["It is what it is."]


async def test_a_server_that_cannot_search_by_meaning_is_explained_once(recaller, caplog):
    assert await recaller.recall("Which car?") == []
    await recaller.remember("Drives a Honda")
    assert await texts(recaller, "Which Honda?") == ["Drives a Honda"]
    assert await recaller.context("Which car?", max_tokens=100) == ""
    assert not caplog.messages
    for one in (recaller, recaller.using(authority=None)):
        assert await one.recall("Which car?") == []
    [warning] = caplog.messages
    assert "MEMORYLAYER_EMBEDDING_PROVIDER" in warning


async def test_a_text_of_another_type_is_named(recaller):
    with pytest.raises(ValueError, match="a string, not bytes"):
        await recaller.remember(b"tea")
