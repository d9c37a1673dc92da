"""The SDK's bundled program, against a scripted Messages API on loopback."""

import json
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from claude_agent_sdk import (
    ClaudeAgentOptions,
    MirrorErrorMessage,
    list_sessions_from_store,
    project_key_for_directory,
    query,
)

from memorylayer_client import ChatMessage, admin
from memorylayer_client.integrations.claude_agent_sdk import MemoryLayerSessionStore
from tests.support import stored_rows

pytestmark = pytest.mark.anyio


class Endpoint(ThreadingHTTPServer):
    """Gives `replies` in turn. It is the program's proxy too, so no request goes anywhere else."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.requests, self.strays = [], [], []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.partition("?")[0] != "/v1/messages" or not self.server.replies:
            self.send_error(400)
            return
        self.server.requests.append(request)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events_of(self.server.replies.pop(0), request["model"]):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def send_error(self, code, *_):
        if not self.path.startswith("/"):
            self.server.strays.append(self.requestline)
        super().send_error(code)

    def log_message(self, *_):
        pass


def events_of(blocks, model):
    usage = {"input_tokens": 10, "output_tokens": 5}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    message |= {"model": model, "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            start, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block}
        else:
            start = block | {"type": "tool_use", "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "end_turn" if isinstance(blocks[-1], str) else "tool_use"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


class Program:
    """Runs each turn with a new, empty home, as another machine would."""

    def __init__(self, endpoint, folder):
        self.endpoint, self.folder = endpoint, folder
        self.cwd = folder / "project"
        self.cwd.mkdir()

    def options(self, sessions, **options):
        home = self.folder / f"home-{uuid.uuid4().hex}"
        home.mkdir()
        env = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "CLAUDE_CONFIG_DIR": str(home / ".claude"),
            "ANTHROPIC_BASE_URL": self.endpoint.url,
            "ANTHROPIC_API_KEY": "scripted",
            "HTTP_PROXY": self.endpoint.url,
            "HTTPS_PROXY": self.endpoint.url,
            "NO_PROXY": "127.0.0.1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        return ClaudeAgentOptions(
            session_store=sessions, cwd=self.cwd, env=env, setting_sources=[], **options
        )

    async def turn(self, sessions, prompt, *replies, **options):
        """Return the session's id."""
        self.endpoint.replies = list(replies)
        options = self.options(sessions, **{"tools": ["Read"], **options})
        messages = [message async for message in query(prompt=prompt, options=options)]
        assert not any(isinstance(message, MirrorErrorMessage) for message in messages)
        assert (self.endpoint.replies, self.endpoint.strays) == ([], [])
        return messages[-1].session_id


@pytest.fixture
def program(tmp_path, monkeypatch):
    # The program inherits the environment, where a developer may have a key or another provider.
    for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK", "1")
    with Endpoint() as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=[0.02], daemon=True).start()
        yield Program(endpoint, tmp_path)
        endpoint.shutdown()


def said_to_the_model(request):
    """The texts and the kinds of the other blocks, without the program's own reminders."""
    contents = [one["content"] for one in request["messages"] if one["role"] != "system"]
    blocks = [block for one in contents for block in ([{"text": one}] if type(one) is str else one)]
    texts = [block.get("text") or block["type"] for block in blocks]
    return [text for text in texts if not text.startswith("<system-reminder>")]


async def shown(store, thread_id):
    history = await store.load_history(thread_id, window=None)
    return [(one.role, one.text or one.content[0].type) for one in history if one.content]


async def test_the_program_resumes_from_a_backup_in_an_empty_folder(program, store, tmp_path):
    task = {"description": "Ask", "prompt": "Look it up", "run_in_background": False}
    call = {"id": "toolu_1", "name": "Agent", "input": task}
    sessions, tools = MemoryLayerSessionStore(store), {"tools": ["Agent"]}
    replies = ["Asking", call], ["Found it"], ["Oslo"]
    session_id = await program.turn(sessions, "Capital of Norway?", *replies, **tools)
    key = {"project_key": project_key_for_directory(program.cwd), "session_id": session_id}
    [subpath] = await sessions.list_subkeys(key)

    restored = store.using(workspace=f"w{uuid.uuid4().hex}")
    await admin.export_workspace(store, tmp_path / "backup.jsonl")
    await admin.import_workspace(restored, tmp_path / "backup.jsonl")
    elsewhere = MemoryLayerSessionStore(restored)
    for one in key, key | {"subpath": subpath}:
        assert await elsewhere.load(one) == await sessions.load(one)
    assert list(program.cwd.iterdir()) == []
    options = {"continue_conversation": True, "session_store_flush": "eager", **tools}
    assert await program.turn(elsewhere, "And Sweden?", ["Stockholm"], **options) == session_id

    said = ["Capital of Norway?", "Asking", "tool_use", "tool_result", "Oslo", "And Sweden?"]
    assert said_to_the_model(program.endpoint.requests[-1]) == said
    thread_id = sessions.thread_id(**key)
    assert await shown(restored, thread_id) == [
        ("user", "Capital of Norway?"),
        ("assistant", "Asking"),
        ("assistant", "tool_call"),
        ("tool", "tool_result"),
        ("assistant", "Oslo"),
        ("user", "And Sweden?"),
        ("assistant", "Stockholm"),
    ]
    [child] = await restored.list_threads(parent_id=thread_id).collect()
    assert await shown(restored, child.id) == [("user", "Look it up"), ("assistant", "Found it")]
    [listed] = await list_sessions_from_store(elsewhere, str(program.cwd))
    assert (listed.first_prompt, listed.summary) == ("Capital of Norway?", "And Sweden?")


async def test_a_removed_prompt_takes_the_programs_summary_with_it(program, store, raw):
    sessions = MemoryLayerSessionStore(store)
    session_id = await program.turn(sessions, "Hello", ["Hi"])
    thread_id = sessions.thread_id(project_key_for_directory(program.cwd), session_id)

    async def turn(prompt, answer):
        await program.turn(sessions, prompt, [answer], resume=session_id)
        return said_to_the_model(program.endpoint.requests[-1])

    await turn("My PIN\nis zq4711", "Noted")
    await turn("/compact", "<summary>The PIN is zq4711</summary>")
    said = await turn("Thanks", "Welcome")
    assert "The PIN is zq4711" in said[0] and "Hello" not in said

    [prompt] = [one for one in await store.load_history(thread_id) if one.text.startswith("My PIN")]
    await store.remove_messages(thread_id, [prompt.id])
    assert "zq4711" not in json.dumps(stored_rows(raw, thread_id))
    undated = ChatMessage(id="web-1", role="assistant", content="A colleague here")
    await store.append_messages(thread_id, [undated])
    said = await turn("Bye", "Bye")
    assert said[:3] == ["Hello", "Hi", "Noted"]
    assert said[-4:] == ["Thanks", "Welcome", "A colleague here", "Bye"]
    assert "zq4711" not in json.dumps(program.endpoint.requests[-1])
