import enum

import attrs
import pytest

from memorylayer_client import Authority, NotFoundError, Request, Store, TransportError
from memorylayer_client._threads.records import derive_title
from memorylayer_client.testing import FaultyTransport
from tests.support import (
    ONCE,
    Meter,
    Via,
    append_raw,
    foreign_row,
    gather,
    get,
    ids,
    is_write,
    numbered,
)

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]


async def test_a_thread_can_be_made_renamed_archived_restored_and_deleted(store):
    thread = await store.create_thread("Plans", metadata={"pinned": True})
    assert (thread.title, thread.metadata, thread.archived) == ("Plans", {"pinned": True}, False)
    assert await store.get_thread(thread.id) == thread
    assert (await store.rename_thread(thread.id, "Trips")).title == "Trips"
    assert (await store.archive_thread(thread.id)).archived
    assert await store.list_threads().collect() == []
    assert ids(await store.list_threads(include_archived=True).collect()) == [thread.id]
    assert not (await store.restore_thread(thread.id)).archived
    await store.delete_thread(thread.id)
    await store.delete_thread(thread.id)
    assert await store.get_thread(thread.id) is None
    with pytest.raises(NotFoundError):
        await store.rename_thread(thread.id, "Gone")


async def test_sub_threads_belong_to_their_parent_and_go_with_it(store):
    parent = await store.create_thread()
    child = await store.create_thread(parent_id=parent.id)
    assert await store.list_threads(parent_id=parent.id).collect() == [child]
    assert ids(await store.list_threads().collect()) == ids(store.threads) == [parent.id]
    await store.save_history(child.id, numbered(2))
    await store.delete_thread(parent.id)
    assert (await store.save_history(child.id, numbered(2))).appended == ("m1", "m2")
    with pytest.raises(NotFoundError, match=parent.id):
        await store.create_thread(parent_id=parent.id)


@pytest.mark.parametrize("fault", ["drop", "lose_reply", "delay"])
async def test_a_create_that_goes_unanswered_leaves_one_thread(transport, new_store, fault):
    faulty = FaultyTransport(transport, script=[fault], when=is_write)
    thread = await new_store(faulty).create_thread("Once")
    await faulty.flush()
    assert ids(await new_store().list_threads().collect()) == [thread.id]


@pytest.mark.parametrize("name", ["a#b", "a?b", "50%", "%61", "日本", "a b", "a:b@c", " a", "a;b"])
async def test_an_awkward_id_reaches_exactly_its_own_thread(store, name):
    await store.save_history("a", numbered(1))
    await store.save_history(name, numbered(2))
    assert (await store.get_thread(name)).id == name
    await store.delete_thread(name)
    assert ids(await store.list_threads().collect()) == ["a"]
    assert ids(await store.load_history("a")) == ["m1"]


@pytest.mark.sqlite_only("only it can delete a workspace")
async def test_a_name_from_an_enum_stands_for_its_value(store, transport, workspace):
    names = enum.Enum("Names", {"SUPPORT": "help-desk", "TEAM": workspace}, type=str)
    meter = Meter(transport)
    by_name = Store(meter, workspace=names.TEAM)
    await by_name.save_history(names.SUPPORT, numbered(2))
    child = await by_name.create_thread(parent_id=names.SUPPORT)
    assert await by_name.list_threads(parent_id=names.SUPPORT).collect() == [child]
    assert {type(value) for request in meter.requests for _, value in request.query} == {str}
    assert Request("GET", "/v1", query=(("a", names.SUPPORT),)).target == "/v1?a=help-desk"
    assert ids(await store.list_threads().collect()) == ["help-desk"]
    assert ids(await store.load_history("help-desk")) == ["m1", "m2"]
    await by_name.delete_workspace()
    assert await store.load_history("help-desk") == []
    assert not [request for request in meter.requests if "Names" in request.target]


@pytest.mark.parametrize("name", ["a/b", "..", ".", "user", "", "a\n", "\ud83d", "x" * 2001, None])
async def test_an_id_that_would_reach_something_else_is_refused(transport, new_store, name):
    recorder = FaultyTransport(transport)
    store = new_store(recorder)
    for method in (store.load_history, store.delete_history, store.get_thread, store.delete_thread):
        with pytest.raises(ValueError, match="thread id"):
            await method(name)
    assert recorder.requests == []


@pytest.mark.parametrize("change", ["add", "delete", "update"])
async def test_listing_gives_each_thread_once_while_the_list_changes(new_store, store, change):
    made = ids([await store.create_thread() for _ in range(23)])
    other, seen = new_store(), []
    async for thread in store.list_threads(page_size=5):
        seen.append(thread.id)
        if change == "add" and thread.id in made:
            await other.create_thread()
        elif change == "delete":
            await other.delete_thread(thread.id)
        elif change == "update" and len(seen) < 10:
            await other.touch_thread(made[len(seen)])
    assert sorted(name for name in seen if name in made) == sorted(made)


async def test_touch_titles_an_untitled_thread_and_moves_any_to_the_top(store):
    await store.save_history("saved", numbered(1))
    blank, titled = await store.create_thread(), await store.create_thread("Mine")
    assert (await store.touch_thread(titled.id, "Ignored")).title == "Mine"
    assert (await store.touch_thread("saved", "Hello\n  there")).title == "Hello there"
    assert (await store.touch_thread(blank.id, "  ")).title is None
    assert ids(await store.list_threads().collect()) == [blank.id, "saved", titled.id]


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("x" * 60, "x" * 60),
        ("word " * 20, "word " * 11 + "word…"),
        ("日" * 70, "日" * 59 + "…"),
        ("e\u0301" * 40, "e\u0301" * 29 + "…"),
        ("x" * 57 + "👩\u200d💻 and more", "x" * 57 + "…"),
    ],
)
def test_a_title_is_at_most_sixty_characters_and_splits_none(text, title):
    assert derive_title(text) == title


async def test_the_snapshot_follows_this_stores_own_changes(new_store, store):
    old = await new_store().create_thread()
    assert store.threads == ()
    await store.refresh()
    made = await store.create_thread()
    await store.save_history("saved", numbered(1))
    assert ids(store.threads) == ["saved", made.id, old.id]
    await store.archive_thread(old.id)
    await store.rename_thread(made.id, "Renamed")
    assert [thread.title for thread in store.threads] == ["Renamed", "saved"]
    await store.append_messages(old.id, numbered(2))
    await store.delete_thread("saved")
    assert list(store.threads) == await store.list_threads().collect()
    assert store.using(workspace="elsewhere").threads == ()


async def test_a_refresh_does_not_bring_back_a_thread_deleted_meanwhile(transport, new_store):
    async def send(request):
        response = await transport.send(request)
        if request.path == "/v1/threads" and doomed:
            await store.delete_thread(doomed.pop().id)
        return response

    doomed, store = [await new_store().create_thread()], new_store(Via(send))
    await store.refresh()
    assert store.threads == ()


async def test_twelve_clients_can_ensure_one_workspace_at_once(new_store, raw, workspace):
    await gather(*[new_store(retry=ONCE).ensure_workspace() for _ in range(12)])
    assert get(raw, f"/v1/workspaces/{workspace}")["workspace"]["id"] == workspace


async def test_metadata_is_replaced_whole(store):
    thread = await store.create_thread("Plans", metadata={"a": 1})
    assert (await store.update_thread(thread.id, metadata={"b": 2})).metadata == {"b": 2}
    assert [(one.title, one.metadata) for one in store.threads] == [("Plans", {"b": 2})]
    assert (await store.update_thread(thread.id, metadata={})).metadata == {}


@pytest.mark.parametrize("own", [{}, {"title_source": "model"}, {"title_source": "user"}])
async def test_a_new_title_leaves_the_metadata_as_it_was(store, own):
    metadata = {"pinned": True, **own}
    thread = await store.create_thread(metadata=metadata)
    assert (await store.touch_thread(thread.id, "Hello")).metadata == metadata
    assert (await store.rename_thread(thread.id, "Plans")).metadata == metadata
    assert [one.metadata async for one in store.list_threads()] == [metadata]
    assert (await store.update_thread(thread.id, metadata=own)).metadata == own
    assert (await store.rename_thread(thread.id, "Trips")).metadata == own


@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize("update", [{"b": 2}, {"b": 2, "title_source": "user"}])
async def test_a_rename_keeps_what_is_stored_beside_it(transport, new_store, store, after, update):
    async def send(request):
        response = await meter.send(request)
        if len(meter.requests) == after:
            await store.update_thread(thread.id, metadata=update)
        return response

    thread, meter = await store.create_thread(metadata={"a": 1}), Meter(transport)
    await new_store(Via(send)).rename_thread(thread.id, "Plans")
    stored = await store.get_thread(thread.id)
    assert (stored.title, stored.metadata.get("a"), stored.metadata["b"]) == ("Plans", None, 2)


async def test_a_nul_is_kept_or_refused_at_once(transport, new_store, edition):
    store = new_store(meter := Meter(transport))
    thread = await store.create_thread("\\u0000")
    for call, field, expected in [
        (store.create_thread("a\0"), "title", "a\0"),
        (store.create_thread(metadata={"\0": 1}), "metadata", {"\0": 1}),
        (store.rename_thread(thread.id, "\\\0"), "title", "\\\0"),
        (store.update_thread(thread.id, metadata={"a": ["\0"]}), "metadata", {"a": ["\0"]}),
    ]:
        meter.reset()
        if edition == "sqlite":
            assert getattr(await call, field) == expected
        else:
            with pytest.raises(ValueError, match="NUL"):
                await call
        assert sum(map(is_write, meter.requests)) == 1
    assert (await store.touch_thread((await store.create_thread()).id, "a\0b")).title == "ab"


LONG_ID = "".join(chr(0x4E00 + number * 7919 % 20_000) for number in range(1000))


async def test_a_new_thread_needs_an_id_that_every_edition_can_store(store):
    await store.save_history(LONG_ID[:666], numbered(1))
    for write in (store.save_history, store.append_messages):
        with pytest.raises(ValueError, match="at most 2000 bytes"):
            await write(LONG_ID, numbered(1))
    assert ids(await store.list_threads().collect()) == [LONG_ID[:666]]


@pytest.mark.sqlite_only("only it can hold such a thread")
async def test_a_thread_that_has_a_longer_id_already_can_be_written_to(store, raw):
    append_raw(raw, LONG_ID, foreign_row("old")).raise_for_status()
    await store.append_messages(LONG_ID, numbered(1))
    assert ids(await store.load_history(LONG_ID)) == ["old", "m1"]


async def test_ping_is_one_request_that_raises_what_a_call_would(transport, new_store):
    faulty = FaultyTransport(transport, script=[None, "drop"])
    await new_store(faulty).ping()
    with pytest.raises(TransportError):
        await new_store(faulty).ping()
    assert [request.method for request in faulty.requests] == ["GET", "GET"]


@pytest.mark.sqlite_only("only it can delete a workspace")
async def test_a_store_forgets_what_a_deleted_workspace_held(store):
    await store.refresh()
    await store.save_history("t", numbered(1))
    await store.delete_workspace()
    assert store.threads == ()
    assert (await store.save_history("t", numbered(2))).appended == ("m1", "m2")


async def test_a_record_of_another_user_than_the_authoritys_is_an_error(transport, new_store):
    async def send(request):
        response = await transport.send(request)
        body = response.body.replace(b'"user_id":"alice"', b'"user_id":"worker"')
        return attrs.evolve(response, body=body)

    alice = Authority(grant_id="g", subject_id="alice")
    await new_store(authority=alice).save_history("t", numbered(1))
    store = new_store(Via(send), authority=alice)
    for call in (store.get_thread("t"), store.refresh(), store.touch_thread("t"), store.ping()):
        with pytest.raises(TransportError, match="another user than the authority's"):
            await call


async def test_a_users_state_outlasts_their_grant_and_is_theirs_alone(transport, new_store):
    def acting_for(user, grant):
        return shared.using(authority=Authority(grant_id=grant, subject_id=user))

    recorder = FaultyTransport(transport)
    shared = new_store(recorder)
    await acting_for("alice", "first").refresh()
    await acting_for("alice", "first").save_history("t", numbered(1))
    recorder.requests.clear()
    await acting_for("alice", "second").save_history("t", numbered(2))
    assert [request.authority.grant_id for request in recorder.requests] == ["second"] * 2
    assert ids(acting_for("alice", "second").threads) == ["t"]
    assert acting_for("bob", "second").threads == ()
