import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
EXPECTED = {
    "quickstart.py": "given 8 messages, sent 2: 2 request(s)",
    "agent_turn.py": "Answer: Refunds take five working days.",
    "refinement.py": "Rolled back: Be thorough.\nLog: ['rolled_back', 'applied', 'proposed']",
    "custom_transport.py": "cancellation\nLoaded: Sent over the bus",
    "named_memory.py": "memorylayer: 5 runs",
    "tool_loop.py": "Stored: user assistant tool assistant",
}

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 12), reason="the examples start the server under their own interpreter"
)


def run(name, **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MEMORYLAYER_")}
    command = [sys.executable, EXAMPLES / name]
    return subprocess.check_output(command, text=True, env=inherited | env, timeout=300)


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_every_example_runs(name):
    assert EXPECTED[name] in run(name)


def test_the_quickstart_uses_the_server_that_it_is_given(server):
    assert "Starting" not in run("quickstart.py", MEMORYLAYER_URL=server.url)
    assert httpx.get(f"{server.url}/v1/threads?workspace_id=quickstart").json()["threads"]
