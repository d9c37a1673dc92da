import json

import attrs
import pytest

from memorylayer_client import Authority, HttpTransport, Recaller, Store, TransportError
from memorylayer_client._cli.access import Access, CommandError
from memorylayer_client._cli.checking import check
from memorylayer_client._cli.exporting import export
from memorylayer_client._cli.importing import import_file
from memorylayer_client._cli.terminal import Terminal
from tests.support import Via, numbered, texts

pytestmark = pytest.mark.anyio

OWNERS = ("alice", "bob", None)


def authority(user):
    return user and Authority(grant_id="grant", subject_id=user)


@pytest.fixture
async def door(users_server, workspace, environment, monkeypatch):
    """Each owner has a thread `t` with the same message ids, a sub-thread and a memory."""
    monkeypatch.setenv("MEMORYLAYER_URL", users_server.url)
    monkeypatch.setenv("MEMORYLAYER_GRANT_ID", "grant")
    async with HttpTransport(users_server.url) as transport:
        for user in OWNERS:
            options = {"workspace": workspace, "authority": authority(user)}
            store = Store(transport, **options)
            await store.save_history("t", numbered(2, text=f"of {user}"))
            await store.create_thread(f"child of {user}", parent_id="t")
            await Recaller(transport, **options).remember(f"memory of {user}")
        yield transport


def known_as(user, transport, *, passes_grants=True):
    """A front door that knows its caller as a user."""

    async def send(request):
        own = request.authority if passes_grants else None
        return await transport.send(attrs.evolve(request, authority=own or authority(user)))

    return Via(send)


async def all_threads(transport, workspace):
    return await Store(transport, workspace=workspace).list_threads().collect()


@pytest.mark.both_editions
async def test_every_owner_gets_their_own_data_back(door, cli, backup, workspace):
    path, copy = await backup(), f"{workspace}-copy"
    await cli("import", path, "-w", copy)
    assert "threads: 0, messages: 0, memories: 0" in (await cli("import", path, "-w", copy)).err
    for user in OWNERS:
        store = Store(door, workspace=copy, authority=authority(user))
        assert texts(await store.load_history("t")) == [f"of {user} 1", f"of {user} 2"]
    children = Store(door, workspace=copy).list_threads(parent_id="t")
    memories = Recaller(door, workspace=copy).memories()
    assert {t.title: t.user_id async for t in children} == {f"child of {u}": u for u in OWNERS}
    assert {m.content: m.user_id async for m in memories} == {f"memory of {u}": u for u in OWNERS}
    assert len(await all_threads(door, copy)) == 3


async def test_one_users_export_and_view_hold_nobody_elses_data(door, cli):
    result = await cli("export", "--user", "alice")
    assert [record["user_id"] for record in result.records[1:-1]] == ["alice"] * 5
    shown = (await cli("show", "t", "--user", "bob")).out
    assert ("of bob 1" in shown, "alice" in shown, "None" in shown) == (True, False, False)
    assert "alice" not in (await cli("show", "t")).out


async def test_a_user_without_a_grant_is_named(door, cli, backup, workspace, tmp_path, monkeypatch):
    whole, grants = await backup(), tmp_path / "grants.json"
    grants.write_text(json.dumps({"alice": {"grant_id": "secret-1", "subject_type": "group"}}))
    monkeypatch.delenv("MEMORYLAYER_GRANT_ID")
    result = await cli("export", "--grants", grants, status=3)
    assert "user 'bob': thread 't' is left out" in result.err
    assert {one["user_id"] for one in result.records if one["kind"] == "message"} == {"alice", None}
    refused = await cli("import", whole, "--grants", grants, "-w", f"{workspace}-copy", status=1)
    assert "acting for 'bob' takes a grant" in refused.err
    assert await all_threads(door, f"{workspace}-copy") == []
    assert "secret-1" not in result.out + result.err + refused.err


@pytest.mark.sqlite_only("the stand-in's two URLs lead to one database")
async def test_a_server_without_users_is_given_no_users_thread(
    door, cli, backup, server, transport, workspace, monkeypatch
):
    path = await backup()
    monkeypatch.setenv("MEMORYLAYER_URL", server.url)
    for command in (["import", path], ["check", "--user", "alice"], ["export", "--user", "alice"]):
        assert "it has no users" in (await cli(*command, status=1)).err
    assert await all_threads(transport, workspace) == []


async def test_a_proxy_that_drops_grants_gets_no_users_data(door, backup, workspace):
    path, copy = await backup(), f"{workspace}-copy"
    proxy = known_as("worker", door, passes_grants=False)
    with pytest.raises(TransportError, match="does not pass the authority on"):
        await import_file(Access(proxy, copy), Terminal(), path=path)
    assert await all_threads(door, copy) == []
    proxy = known_as("bob", door, passes_grants=False)
    with pytest.raises(CommandError, match="the grant for 'alice' does not work"):
        await check(Access(proxy, workspace, user="alice"), Terminal())


async def test_two_owners_threads_never_become_one_of_the_callers(door, backup, workspace):
    access = Access(known_as("alice", door), f"{workspace}-copy")
    with pytest.raises(CommandError, match="would become one"):
        await import_file(access, Terminal(), path=await backup())


async def test_a_caller_who_is_a_user_exports_those_whom_it_has_grants_for_and_says_so(
    door, workspace, capsys, tmp_path
):
    access = Access(known_as("alice", door), workspace, {"bob": authority("bob")})
    await export(access, Terminal())
    out, err = capsys.readouterr()
    assert "lists no one else's data" in err
    assert "Exported threads: 4, messages: 4, memories: 3" in err
    (path := tmp_path / "backup").write_text(out)
    for added in ("threads: 4, messages: 4, memories: 3", "threads: 0, messages: 0, memories: 0"):
        await import_file(attrs.evolve(access, workspace=f"{workspace}-2"), Terminal(), path=path)
        assert f"Added {added}" in capsys.readouterr().err
    memories = Recaller(door, workspace=f"{workspace}-2").memories()
    assert {hit.content: hit.user_id async for hit in memories} == {
        "memory of alice": "alice",
        "memory of bob": "bob",
        "memory of None": "alice",
    }


async def test_a_users_home_is_backed_up_as_a_workspace(door, cli, backup, workspace):
    home = Store(door, workspace="any", authority=authority(workspace), ownership="user")
    await home.save_history("mine", messages := numbered(2))
    path = await backup("-w", "_user_chat", "--user", workspace)
    await home.delete_thread("mine")
    await cli("import", path, "-w", "_user_chat")
    assert await home.load_history("mine") == messages


async def test_check_names_the_user_that_the_server_acts_for(door, cli):
    assert "the server acts for 'alice'" in (await cli("check", "--user", "alice")).out
