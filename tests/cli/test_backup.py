"""The commands only call `admin`, which tests/admin covers."""

import subprocess

import pytest

from memorylayer_client import ChatMessage
from tests.admin.helpers import HERE
from tests.support import numbered

pytestmark = pytest.mark.anyio


@pytest.mark.both_editions
async def test_an_export_goes_to_standard_output_or_a_file_and_comes_back(
    cli, store, workspace, tmp_path
):
    await store.save_history("t", messages := numbered(2))
    printed = await cli("export")
    assert "Exported threads: 1, messages: 2, memories: 0\n" in printed.err
    path = tmp_path / "backup"
    assert (await cli("export", "-o", path)).out == ""
    assert path.read_text().splitlines()[1:] == printed.out.splitlines()[1:]
    await cli("import", path, "-w", f"{workspace}-copy")
    assert await store.using(workspace=f"{workspace}-copy").load_history("t") == messages


async def test_an_import_may_come_through_a_pipe(spawn):
    process = spawn("import", "-", stdin=subprocess.PIPE)
    _, err = process.communicate((HERE / "sample.jsonl").read_bytes())
    assert process.returncode == 0, err
    assert b"messages: 3, memories: 1, named values: 1, skills: 1, prompt notes: 1" in err


async def test_what_is_left_out_is_named_with_status_3(cli, backup, store, raw):
    await store.save_history("t", numbered(1))
    server = {"name": "mail", "transport": "stdio", "command": "mail", "env": {"KEY": "secret-1"}}
    raw.post("/v1/mcp-servers", json=server).raise_for_status()
    result = await cli("export", status=3)
    assert "warning: the MCP servers 'mail' are left out" in result.err
    assert "secret-1" not in result.out + result.err
    path = await backup("--secrets")
    assert "secret-1" in path.read_text()
    await store.update_message("t", ChatMessage.user("edited", id="m1"))
    assert "'m1' have been edited" in (await cli("import", path, status=3)).err


async def test_a_misspelt_workspace_and_a_faulty_file_are_errors(cli, workspace, tmp_path):
    result = await cli("export", "-w", f"{workspace}x", status=1)
    assert (result.out, "does not exist" in result.err) == ("", True)
    (path := tmp_path / "backup").write_text("{}\n")
    assert "line 1: this is not the header" in (await cli("import", path, status=1)).err
    assert "No such file" in (await cli("import", tmp_path / "missing", status=1)).err
