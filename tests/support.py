import contextlib
import copy
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import anyio
import attrs
import httpx

from memorylayer_client import ChatMessage, Response, Retry
from memorylayer_client.local import LocalServer

QUICK = Retry(attempts=20, initial_delay=0.002, max_delay=0.05)
ONCE = Retry(attempts=1)
# Set when the tests run on a Python that the server does not support.
SERVER_PYTHON = os.environ.get("SERVER_PYTHON")
NO_USER = {"detail": "user-owned chat threads require an authenticated user identity"}


def local_server(*args, env=(), **options):
    env = dict(env)
    folders = env.get("PYTHONPATH"), str(Path(__file__).with_name("hidden_from_servers"))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    options = {"python": SERVER_PYTHON, "startup_timeout": 180, **options}
    return LocalServer(*args, env=env, **options)


def plain_client(url, workspace=None, **options):
    """An httpx client for a server on loopback, which uses none of this package."""
    params = {"workspace_id": workspace} if workspace else {}
    # Plain HTTP needs no certificate store, which is slow to load.
    return httpx.Client(base_url=url, params=params, timeout=60, verify=False, **options)


def create_workspace(url, name):
    with plain_client(url) as client:
        client.post("/v1/workspaces", json={"id": name, "name": name}).raise_for_status()


def numbered(count, prefix="m", text="text"):
    return [ChatMessage.user(f"{text} {n}", id=f"{prefix}{n}") for n in range(1, count + 1)]


def ids(items):
    return [item.id for item in items]


def is_append(request):
    return request.method == "POST" and request.path.endswith("/messages")


def is_write(request):
    return request.method != "GET"


def get(raw, path, **params):
    reply = raw.get(path, params={**raw.params, **params})
    reply.raise_for_status()
    return reply.json()


def stored_rows(raw, thread_id):
    """The thread's rows in the order written, repeats included."""
    rows = []
    path = f"/v1/threads/{thread_id}/messages"
    while page := get(raw, path, limit=1000, offset=len(rows))["messages"]:
        rows += page
    return sorted(rows, key=lambda row: (row["created_at"].rstrip("Z"), row["message_index"]))


def stored_ids(raw, thread_id):
    rows = stored_rows(raw, thread_id)
    return [row["metadata"].get("scitrera", {}).get("message_id", row["id"]) for row in rows]


def text_of(row):
    """The text of a row's first block, whether or not it is kept from the server's LLM."""
    block = (row["content"] or [{}])[0]
    return (block.get("data") or {}).get("text", block.get("text"))


def is_about_the_caller(request):
    """Whether it is the one request with which a client finds out if the server sees a user."""
    return request.path.startswith("/v1/threads/user/")


def is_about_rows(request):
    """Whether it reads or writes a thread, and is not about the caller or distilled memories."""
    is_a_record = request.method == "GET" and not request.path.endswith("/messages")
    return request.path.startswith("/v1/threads") and not is_a_record


def foreign_row(message_id, text="text"):
    """A row as the spec's other writers make it: with no row id."""
    content = [{"type": "text", "text": text}]
    return {
        "role": "user",
        "content": content,
        "metadata": {"scitrera": {"message_id": message_id}},
    }


def append_raw(raw, thread_id, *rows):
    return raw.post(f"/v1/threads/{thread_id}/messages", json={"messages": list(rows)})


def strand_rows(raw, thread_id, message_ids):
    """Store rows without raising the count, so that later ones reuse their indexes."""
    rows = [{**foreign_row(name), "id": f"{raw.params}{name}"} for name in message_ids]
    assert append_raw(raw, thread_id, *rows, rows[0]).status_code == 500


def reply(status, body, headers=None):
    return Response(
        status, headers or {}, body if type(body) is bytes else json.dumps(body).encode()
    )


class Scripted:
    """Gives the replies, or raises the errors, in turn. The last one repeats."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.requests = []

    async def send(self, request):
        if is_about_the_caller(request):
            return reply(200, {"threads": []}) if request.authority else reply(401, NO_USER)
        self.requests.append(request)
        outcome = self.outcomes[min(len(self.requests), len(self.outcomes)) - 1]
        if isinstance(outcome, Exception):
            raise copy.copy(outcome)
        return outcome


class Via:
    """A transport made of a function."""

    def __init__(self, send):
        self.send = send


async def gather(*coroutines):
    results = [None] * len(coroutines)

    async def run(position):
        results[position] = await coroutines[position]

    async with anyio.create_task_group() as tasks:
        for position in range(len(coroutines)):
            tasks.start_soon(run, position)
    return results


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def serving(command, port):
    """Run a program, and give its URL once it answers there."""
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    httpx.get(url, verify=False)
                    break
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


class Meter:
    """Records the requests, and counts the bytes that come back, but for a transport's set-up."""

    def __init__(self, transport):
        self.transport, self.requests, self.bytes = transport, [], 0

    async def send(self, request):
        if is_about_the_caller(request):
            return await self.transport.send(request)
        self.requests.append(request)
        response = await self.transport.send(request)
        self.bytes += len(response.body)
        return response

    def reset(self):
        self.requests, self.bytes = [], 0


class Killed(BaseException):
    """Stands for the death of a worker: no handler of errors may catch it."""


def dying(transport, after, counts=lambda request: True):
    """A transport whose worker dies once that many requests that count have been carried out."""

    async def send(request):
        response = await transport.send(request)
        sent.extend(filter(counts, [request]))
        if len(sent) >= after:
            raise Killed
        return response

    sent = []
    return Via(send)


def texts(messages):
    return [message.text for message in messages]


def without_revision(message):
    return attrs.evolve(message, revision=None)
