"""Rows that release 0.1 really wrote."""

import json
from pathlib import Path

import attrs
import httpx
import pytest

from memorylayer_client import ChatMessage, SaveResult, Store
from tests.support import append_raw, stored_rows

pytestmark = pytest.mark.anyio

WRITTEN = json.loads(Path(__file__).with_name("transcripts-0.1.json").read_text())
MESSAGES = [ChatMessage.from_dict(data) for data in WRITTEN["messages"]]
WORKSPACE = "compat-0.1"  # Row ids are derived from it.


@pytest.fixture
async def raw(server, transport):
    await Store(transport, workspace=WORKSPACE).ensure_workspace()
    with httpx.Client(base_url=server.url, params={"workspace_id": WORKSPACE}) as other:
        yield other
        other.delete(f"/v1/workspaces/{WORKSPACE}")


@pytest.mark.parametrize("thread", ["plain", "owned"])
async def test_its_rows_open_whole_are_not_stored_again_and_can_be_changed(transport, raw, thread):
    def store():
        return Store(transport, workspace=WORKSPACE)

    append_raw(raw, thread, *WRITTEN[thread][:3]).raise_for_status()
    assert await store().load_history(thread) == MESSAGES[:3]
    assert await store().save_history(thread, MESSAGES) == SaveResult(("m4",))
    keys = ("id", "role", "content", "metadata")
    rows = stored_rows(raw, thread)
    del rows[-1]["metadata"]["scitrera"]["memorylayer_client_mark"]  # All that is new in a row.
    assert [{key: row[key] for key in keys} for row in rows] == WRITTEN[thread]
    changed = attrs.evolve(MESSAGES[1], content="Found it.")
    await store().update_message(thread, changed)
    assert await store().load_history(thread) == [MESSAGES[0], changed, *MESSAGES[2:]]
