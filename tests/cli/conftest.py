import json
import os
import subprocess
import sys
from types import SimpleNamespace

import anyio
import pytest

from memorylayer_client._cli.main import main


@pytest.fixture(autouse=True)
def environment(monkeypatch, server, workspace):
    for name in list(os.environ):
        if name.startswith("MEMORYLAYER_") or name in ("FORCE_COLOR", "NO_COLOR", "COLUMNS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MEMORYLAYER_URL", server.url)
    monkeypatch.setenv("MEMORYLAYER_WORKSPACE", workspace)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    async def run(*arguments, status=0):
        code = await anyio.to_thread.run_sync(main, [str(one) for one in arguments])
        out, err = capsys.readouterr()
        assert code == status, err
        is_json = "--json" in arguments or "export" in arguments
        records = [json.loads(text) for text in out.splitlines()] if is_json else None
        return SimpleNamespace(out=out, err=err, records=records)

    return run


@pytest.fixture
def backup(cli, tmp_path):
    """Exports to a file, and gives its path."""

    async def export(*arguments, status=0):
        path = tmp_path / "backup.jsonl"
        path.write_text((await cli("export", *arguments, status=status)).out)
        return path

    return export


@pytest.fixture
def spawn():
    """Starts a command in a process of its own."""

    def start(*arguments, **options):
        command = [sys.executable, "-m", "memorylayer_client", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, **pipes | options))
        return started[-1]

    started = []
    yield start
    for process in started:
        with process:
            process.kill()
