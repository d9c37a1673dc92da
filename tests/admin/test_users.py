import pytest

import memorylayer_client as ml
from memorylayer_client.admin import export_workspace, import_workspace
from memorylayer_client.keyvalue import RemoteMemory
from tests import samples
from tests.admin.helpers import HERE, authority, known_as, left_out_by, records_of
from tests.support import numbered, texts

pytestmark = pytest.mark.anyio

EACH_USERS = {"thread": 4, "message": 4, "memory": 1, "skill": 1, "refinement_record": 1}


@pytest.fixture
async def filled(as_user, alice, bob, workspace):
    """Each owner has things of the same ids, with their name in every text."""
    for user in (alice, bob, None):
        text = f"of {user}"
        await as_user(user).save_history("t", numbered(2, text=text))
        await as_user(user).create_thread(text, parent_id="t")
        checkpoints = as_user(user, workspace=f"{workspace}.checkpoints")
        await checkpoints.save_history("c", numbered(1, text=text))
        await as_user(user, ml.Recaller).remember(f"memory {text}")
        skill = samples.creation("skill", body=text)
        done = await as_user(user, ml.RefinementResourceEditor).apply(f"skill {text}", skill)
        record = samples.refinement(f"r-{user}", summary=text, edits=[done.edit])
        await as_user(user, ml.RefinementRecordStore).append(f"record {text}", record)
        if user:
            await as_user(user, ownership="user").save_history("own", numbered(1, text=text))
    await as_user(None, RemoteMemory).set("key", "of None")
    await as_user(None, ml.RefinementResourceEditor).apply("note", samples.creation("prompt_note"))


async def seen_by(user, as_user, workspace):
    def client(kind=ml.Store, **options):
        return as_user(user, kind, **{"workspace": workspace} | options)

    return [
        texts(await client().load_history("t")),
        [child.title async for child in client().list_threads(parent_id="t")],
        texts(await client(workspace=f"{workspace}.checkpoints").load_history("c")),
        user and texts(await client(ownership="user").load_history("own")),
        [hit.content async for hit in client(ml.Recaller).memories()],
        [skill.body for skill in (await client(ml.CatalogProvider).load()).skills],
        [record.summary async for record in client(ml.RefinementRecordStore).query()],
    ]


@pytest.mark.both_editions
async def test_every_owner_gets_their_own_data_back(filled, as_user, alice, bob, path, workspace):
    before = {user: await seen_by(user, as_user, workspace) for user in (alice, bob, None)}
    await export_workspace(as_user(None), path, grant_id="grant")
    await as_user(alice, ownership="user").delete_thread("own")
    copy = as_user(None, workspace=f"{workspace}-copy")
    await import_workspace(copy, path, grant_id="grant")
    assert (await import_workspace(copy, path, grant_id="grant")).counts == {}
    assert {user: await seen_by(user, as_user, f"{workspace}-copy") for user in before} == before


@pytest.mark.both_editions
@pytest.mark.parametrize("by_proxy", [False, True])
async def test_one_users_export_has_all_of_theirs_and_not_a_word_of_anothers(
    filled, as_user, door, alice, bob, path, workspace, by_proxy
):
    hers = ml.Store(known_as(alice, door), workspace=workspace) if by_proxy else as_user(alice)
    before = await seen_by(alice, as_user, workspace)
    report = await export_workspace(hers, path, shared=False if by_proxy else None)
    assert report.counts == EACH_USERS
    assert {record["user_id"] for record in records_of(path)[:-1]} == {alice}
    assert bob not in path.read_text()
    assert "of None" not in path.read_text()

    await as_user(alice, ownership="user").delete_thread("own")
    await import_workspace(hers.using(workspace=f"{workspace}-copy"), path)
    before[-1].remove("of None")
    assert await seen_by(alice, as_user, f"{workspace}-copy") == before
    with pytest.raises(ValueError, match=f"acting for '{alice}' takes a grant"):
        await import_workspace(as_user(bob), path)


async def test_a_caller_that_a_proxy_takes_for_a_user_is_told_what_is_shared_and_can_add_it(
    filled, door, alice, bob, path, workspace
):
    hers = ml.Store(known_as(alice, door), workspace=workspace)
    left_out = await left_out_by(export_workspace(hers, path))
    assert "named values, prompt notes" in left_out
    report = await export_workspace(hers, path, shared=True)
    shared = {"memory": 2, "skill": 2, "refinement_record": 2, "prompt_note": 1, "named_value": 1}
    assert report.counts == EACH_USERS | shared
    assert "lists no one else's threads" in report.notes[0]
    assert bob not in path.read_text()

    grants, copy = {bob: authority(bob)}, hers.using(workspace=f"{workspace}-copy")
    await export_workspace(hers, path, shared=True, grants=grants)
    assert "are now the caller's" in (await import_workspace(copy, path, grants=grants)).notes[0]
    assert (await import_workspace(copy, path, grants=grants)).counts == {}
    memories = ml.Recaller(door, workspace=f"{workspace}-copy").memories(all_users=True)
    assert {hit.content: hit.user_id async for hit in memories} == {
        f"memory of {alice}": alice,
        f"memory of {bob}": bob,
        "memory of None": alice,
    }


async def test_a_user_without_a_grant_is_named_and_nothing_is_imported_without_one(
    filled, as_user, alice, bob, path, workspace
):
    grants = {alice: ml.Authority(grant_id="secret-1", subject_id=alice)}
    left_out = await left_out_by(export_workspace(as_user(None), path, grants=grants))
    assert f"user '{bob}': thread 't' is left out" in left_out
    assert f"user '{bob}': the checkpoints in thread 'c'" in left_out
    assert {one["user_id"] for one in records_of(path) if one["kind"] == "message"} == {alice, None}
    assert "secret-1" not in path.read_text() + left_out

    await export_workspace(as_user(None), path, grant_id="grant")
    copy = as_user(None, workspace=f"{workspace}-copy")
    with pytest.raises(ValueError, match=f"acting for '{bob}' takes a grant"):
        await import_workspace(copy, path, grants=grants)
    assert await copy.list_threads(all_users=True).collect() == []


async def test_a_server_without_users_is_given_no_users_thread(userless_server, workspace, path):
    async with ml.HttpTransport(userless_server.url) as transport:
        store = ml.Store(transport, workspace=workspace)
        with pytest.raises(ml.AuthenticationError, match="ignores the authority"):
            await import_workspace(store, HERE / "written-by-0.2.jsonl", grant_id="grant")
        assert await store.list_threads().collect() == []
        await ml.Recaller(transport, workspace=workspace).remember("Likes tea", user_id="alice")
        assert (await export_workspace(store, path, grant_id="grant")).counts == {"memory": 1}


async def test_a_proxy_that_drops_grants_gets_no_users_data(as_user, door, alice, path, workspace):
    await as_user(alice).save_history("t", numbered(1))
    await export_workspace(as_user(alice), path)
    proxy = known_as("worker", door, passes_grants=False)
    with pytest.raises(ml.TransportError, match="does not pass the authority on"):
        await import_workspace(ml.Store(proxy, workspace=f"{workspace}-2"), path, grant_id="grant")
    everyones = as_user(None, workspace=f"{workspace}-2").list_threads(all_users=True)
    assert await everyones.collect() == []


async def test_two_owners_threads_never_become_one_of_the_callers(as_user):
    with pytest.raises(ValueError, match="would become one"):
        await import_workspace(as_user("alice"), HERE / "written-by-0.2.jsonl")


@pytest.mark.parametrize("place", [{"ownership": "user"}, {"workspace": "_user_chat"}])
async def test_a_user_who_has_only_own_threads_can_export_them(as_user, alice, path, place):
    home = as_user(alice, **place)
    await home.save_history("mine", messages := numbered(2))
    assert (await export_workspace(home, path)).counts == {"thread": 1, "message": 2}
    await home.delete_thread("mine")
    await import_workspace(home, path)
    assert await home.load_history("mine") == messages


async def test_a_misspelt_user_does_not_pass_for_a_backup(as_user, alice, bob, path):
    await as_user(alice).save_history("t", numbered(1))
    assert "found nothing of user" in await left_out_by(export_workspace(as_user(bob), path))


@pytest.mark.both_editions
async def test_a_file_that_0_2_wrote_imports_with_its_owners_and_working_links(as_user):
    report = await import_workspace(as_user(None), HERE / "written-by-0.2.jsonl", grant_id="grant")
    assert report.counts == {"thread": 4, "message": 6, "memory": 2}
    for user in (None, "alice"):
        question, answer = await as_user(user).load_history("ticket-42")
        assert question.text == f"Where is the café order of {user}?"
        assert texts(await as_user(user).load_history(answer.content[0].thread_id)) == [
            "Look it up"
        ]
        memories = as_user(user, ml.Recaller).memories()
        assert [hit.content async for hit in memories] == [f"{user} likes tea"]
