import io
import json

import pytest

from memorylayer_client import (
    HttpTransport,
    Recaller,
    RefinementResourceEditor,
    Store,
)
from memorylayer_client._cli.checking import check
from memorylayer_client._cli.main import main
from memorylayer_client._cli.target import CommandError, Target
from memorylayer_client._cli.terminal import Terminal
from tests import samples
from tests.admin.helpers import HERE, authority, known_as
from tests.support import numbered, texts

pytestmark = pytest.mark.anyio

# No other test has these users, whose own threads are the same in every workspace.
OWNERS = ("ingrid", "omar", None)


@pytest.fixture
async def door(server, workspace, environment, monkeypatch):
    """Each owner has a thread `t` with the same message ids, a sub-thread and a memory."""
    monkeypatch.setenv("MEMORYLAYER_URL", server.url)
    monkeypatch.setenv("MEMORYLAYER_GRANT_ID", "grant")
    async with HttpTransport(server.url) as transport:
        for user in OWNERS:
            options = {"workspace": workspace, "authority": authority(user)}
            store = Store(transport, **options)
            await store.save_history("t", numbered(2, text=f"of {user}"))
            await store.create_thread(f"child of {user}", parent_id="t")
            await Recaller(transport, **options).remember(f"memory of {user}")
        yield transport


@pytest.mark.both_editions
async def test_every_owner_gets_their_own_data_back(door, cli, backup, workspace):
    await cli("import", await backup(), "-w", copy := f"{workspace}-copy")
    for user in OWNERS:
        store = Store(door, workspace=copy, authority=authority(user))
        assert texts(await store.load_history("t")) == [f"of {user} 1", f"of {user} 2"]


async def test_one_users_export_and_view_hold_nobody_elses_data(door, cli, tmp_path):
    (grants := tmp_path / "grants.json").write_text(json.dumps({"omar": "grant"}))
    result = await cli("export", "--user", "ingrid", "--grants", grants)
    assert {record["user_id"] for record in result.records[:-1]} == {"ingrid"}
    assert "memory of None" in (await cli("export", "--user", "ingrid", "--shared")).out
    shown = (await cli("show", "t", "--user", "omar")).out
    assert ("of omar 1" in shown, "ingrid" in shown, "None" in shown) == (True, False, False)
    assert "ingrid" not in (await cli("show", "t")).out


async def test_threads_lists_everyones_unless_it_acts_for_a_user(door, cli):
    for options, owners in [((), {*OWNERS}), (("--user", "omar"), {"omar"})]:
        for parent in ((), ("--parent", "t")):
            listed = (await cli("threads", "--json", *options, *parent)).records
            assert {thread["user_id"] for thread in listed} == owners


async def test_a_user_without_a_grant_is_named(door, cli, backup, workspace, tmp_path, monkeypatch):
    whole, grants = await backup(), tmp_path / "grants.json"
    grants.write_text(json.dumps({"ingrid": {"grant_id": "secret-1", "subject_type": "group"}}))
    monkeypatch.delenv("MEMORYLAYER_GRANT_ID")
    result = await cli("export", "--grants", grants, status=3)
    assert "user 'omar': thread 't' is left out" in result.err
    refused = await cli("import", whole, "--grants", grants, "-w", f"{workspace}-copy", status=1)
    assert "acting for 'omar' takes a grant" in refused.err
    assert "secret-1" not in result.out + result.err + refused.err


async def test_no_command_acts_for_a_user_on_a_server_without_users(
    door, cli, backup, userless_server, workspace, monkeypatch
):
    path = await backup()
    monkeypatch.setenv("MEMORYLAYER_URL", userless_server.url)
    await cli("import", HERE / "sample.jsonl")
    before = (await cli("export")).records[1:]
    for command in (["check"], ["export"], ["erase", "--yes", "-w", workspace]):
        assert "ignores the authority" in (await cli(*command, "--user", "ingrid", status=1)).err
    assert "ignores the authority" in (await cli("import", path, status=1)).err
    assert (await cli("export")).records[1:] == before


async def test_check_names_the_user_that_the_server_acts_for(door, cli, workspace):
    assert "the server acts for 'ingrid'" in (await cli("check", "--user", "ingrid")).out
    proxy = known_as("omar", door, passes_grants=False)
    with pytest.raises(CommandError, match="the grant for 'ingrid' does not work"):
        await check(Target(proxy, workspace, user="ingrid"), Terminal())


async def owners_of_threads(cli):
    return {thread["user_id"] for thread in (await cli("threads", "--json")).records}


class Keyboard(io.StringIO):
    def isatty(self):
        return True


async def test_erase_does_nothing_unless_its_target_is_spelt_out_and_confirmed(
    door, cli, workspace, monkeypatch
):
    for arguments in (["--user", "ingrid"], ["-w", workspace]):
        with pytest.raises(SystemExit, match="2"):
            main(["erase", "--yes", *arguments])
    erase = "erase", "--user", "ingrid", "-w"
    assert "does not exist" in (await cli(*erase, f"{workspace}x", "--yes", status=1)).err
    monkeypatch.setattr("sys.stdin", io.StringIO("ingrid\n"))
    assert "pass --yes" in (await cli(*erase, workspace, status=1)).err
    monkeypatch.setattr("sys.stdin", Keyboard("y\ningrid\n"))
    asked = (await cli(*erase, workspace, status=1)).err
    assert f"user 'ingrid' in workspace {workspace!r} at {door.base_url}" in asked
    assert await owners_of_threads(cli) == {*OWNERS}
    assert "Erased user 'ingrid'" in (await cli(*erase, workspace)).err
    assert await owners_of_threads(cli) == {"omar", None}


@pytest.mark.both_editions
async def test_erase_fails_for_as_long_as_anything_remains(door, cli, workspace):
    editor = RefinementResourceEditor(door, workspace=workspace, authority=authority("ingrid"))
    await editor.apply("create", samples.creation("skill"))
    for _ in range(2):
        result = await cli("erase", "--user", "ingrid", "-w", workspace, "--yes", status=1)
        assert "erasure is incomplete" in result.err
    assert await owners_of_threads(cli) == {"omar", None}


async def test_erase_does_not_claim_to_have_erased_a_misspelt_user(door, cli, workspace):
    said = (await cli("erase", "--user", "ingird", "-w", workspace, "--yes")).err
    assert "Found nothing of user 'ingird'" in said
    assert "Erased" not in said
