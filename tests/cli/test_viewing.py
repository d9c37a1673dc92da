import json
import os
import re
import signal
import subprocess
import sys

import attrs
import pytest

from memorylayer_client import ChatMessage, ImagePart, ToolCallPart, UnknownPart
from tests.support import append_raw, foreign_row, numbered

pytestmark = pytest.mark.anyio

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07 \x1b[2J \x9b2J \r \u202e"


@pytest.mark.both_editions
async def test_threads_lists_each_on_one_line_newest_first(cli, store):
    await store.save_history("first", numbered(1))
    second = await store.create_thread("A title\nthat is " + "long " * 40)
    child = await store.create_thread(parent_id="first")
    await store.archive_thread((await store.create_thread("Old")).id)
    _, top, bottom = (await cli("threads")).out.splitlines()
    assert (top.split()[0], bottom.split()[0], top.count("long")) == (second.id, "first", 40)
    assert "Old (archived)" in (await cli("threads", "--archived")).out
    (record,) = (await cli("threads", "--parent", "first", "--json")).records
    assert (record["id"], record["parent_id"]) == (child.id, "first")


@pytest.mark.both_editions
async def test_show_prints_tool_calls_and_says_where_it_cuts_data(cli, store):
    call = ToolCallPart(id="c1", name="weather", args={"city": "Zürich"})
    image = ImagePart(mime="image/png", data_uri="data:image/png;base64,AAAA")
    messages = [
        ChatMessage.user("Rain?\nassistant  forged", image, UnknownPart("poll", extra={"n": 1})),
        ChatMessage.assistant("word " * 400, call),
        ChatMessage.tool("c1", "x" * 1200, name="weather", is_error=True),
    ]
    await store.save_history("t", messages)
    out = (await cli("show", "t")).out
    assert '  Rain?\n  assistant  forged\n  [image image/png]\n  [poll] {"n": 1}\n' in out
    assert '→ weather({"city": "Zürich"}) [c1]' in out
    assert "← weather failed [c1] xxx" in out
    assert "(200 more characters in --json)" in out
    assert out.count("word") == 400
    loaded = await store.load_history("t")
    assert loaded == messages
    assert (await cli("show", "t", "--json")).records == [one.to_dict() for one in loaded]
    assert len((await cli("show", "t", "--json", "-n", 2)).records) == 2


async def test_no_stored_text_takes_effect_on_a_terminal(cli, store, raw, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    call = ToolCallPart(id=HOSTILE, name=HOSTILE, args={HOSTILE: HOSTILE})
    first = ChatMessage.user(HOSTILE, call, UnknownPart(HOSTILE), id=HOSTILE)
    thread = await store.create_thread(HOSTILE, metadata={HOSTILE: HOSTILE})
    messages = [attrs.evolve(first, created_at=HOSTILE), ChatMessage.tool(HOSTILE, HOSTILE)]
    await store.save_history(thread.id, messages)
    append_raw(raw, thread.id, {"role": HOSTILE, "content": HOSTILE})
    for command in (["threads"], ["show", thread.id], ["show", thread.id, "--json"], ["export"]):
        out = (await cli(*command)).out
        assert "[bold red]x[/] :smile:" in out
        assert re.sub(r"\x1b\[[\d;]*m|\n", "", out).isprintable()


@pytest.mark.parametrize("options", [[], ["-n", "5"]])
@pytest.mark.both_editions
async def test_show_reports_an_unreadable_row_and_prints_the_rest(cli, raw, options):
    bad = {"role": "user", "content": [{"type": "tool_call", "data": {"id": 7}}]}
    append_raw(raw, "t", bad, foreign_row("a", "still here"))
    result = await cli("show", "t", *options, status=3)
    assert "still here" in result.out
    assert "the row at position 0 is unreadable" in result.err


async def test_an_unknown_thread_is_an_error(cli, store):
    for command in (["show"], ["threads", "--parent"], ["threads", "--json", "--parent"]):
        assert "has no thread 'nope'" in (await cli(*command, "nope", status=1)).err
    await store.save_history("t", numbered(1))
    assert "no threads to list under 't'" in (await cli("threads", "--parent", "t")).err


async def test_a_summary_says_what_it_covers(cli, store):
    await store.save_history("t", numbered(3))
    await store.compact("t", "So far", through="m2")
    assert "\nsystem  summary through m2  " in (await cli("show", "t")).out


async def test_tail_gives_each_change_as_it_comes_and_ends_quietly_on_ctrl_c(spawn, store):
    await store.save_history("t", numbered(3))
    process = spawn("tail", "t", "-n", "1", "--json")
    plain = spawn("tail", "t", "-n", "1")

    def event():
        found = json.loads(process.stdout.readline())
        return found["event"], found.get("message_id") or found["message"]["content"][0]["text"]

    def printed(start):
        return any(text.startswith(start) for text in plain.stdout)

    assert (event(), printed(b"  text 3")) == (("added", "text 3"), True)
    await store.update_message("t", ChatMessage.user("edited", id="m3"))
    assert (event(), printed(b"user  updated")) == (("updated", "edited"), True)
    await store.remove_messages("t", ["m3"])
    assert (event(), printed(b"removed  m3")) == (("removed", "m3"), True)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)


@pytest.mark.parametrize("command", [["show", "t"], ["export"]])
async def test_a_closed_pipe_is_quiet(spawn, store, command):
    await store.save_history("t", numbered(3))
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn(*command, stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 141)


def test_the_missing_extra_is_named():
    code = "import runpy, sys; sys.modules['rich'] = None; "
    code += "runpy.run_module('memorylayer_client', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, "clone[cli]" in message) == (1, True)
