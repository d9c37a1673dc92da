"""Holds the model to the real server, by giving both the same requests."""

import json
import random
import re
import uuid

import httpx
import pytest

from memorylayer_client import Authority, HttpTransport, Request
from tests.simulator.model import Model
from tests.support import gather

pytestmark = pytest.mark.anyio

THREAD_FIELDS = ("id", "title", "user_id", "message_count", "metadata", "parent_thread")
ROW_FIELDS = ("id", "thread_id", "message_index", "role", "content", "metadata")


def random_request(chance, workspace):
    thread, user = chance.choice("tu"), chance.choice(["alice", "bob"])
    row_ids = [f"{workspace}-{chance.randrange(30)}" for _ in range(chance.randint(1, 4))]
    rows = [
        {"id": name, "role": "user", "content": [{"type": "text", "text": name}]}
        for name in row_ids
    ]
    page = {"limit": chance.randint(1, 9), "offset": chance.choice([0, 0, 2])}
    page |= {"order": chance.choice(["asc", "desc"])}
    page |= {"after_index": chance.randrange(5)} if chance.random() < 0.4 else {}
    method, path, query, body = chance.choice(
        [("POST", f"/{thread}/messages", {}, {"messages": rows})] * 6
        + [("GET", f"/{thread}/messages", page, None)] * 6
        + [("DELETE", f"/{thread}/messages/{row_ids[0]}", {}, None)] * 3
        + [("POST", f"/{thread}/restore", {}, None), ("DELETE", f"/{thread}", {}, None)]
        + [("GET", f"/{thread}", {}, None), ("GET", "", {"limit": 5}, None)]
    )
    return Request(
        method,
        f"/v1/threads{path}",
        query=(("workspace_id", workspace), *((k, str(v)) for k, v in query.items())),
        headers={"content-type": "application/json"},
        body=json.dumps(body).encode() if body else b"",
        authority=Authority(grant_id="g", subject_id=user),
    )


def comparable(response):
    """The reply without its times, but with which rows share one and which is the earlier."""
    body = json.loads(response.body or "{}")
    times = sorted({re.sub("Z$", "", row["created_at"]) for row in body.get("messages", ())})
    for row in body.get("messages", ()):
        row["time"] = times.index(row["created_at"].rstrip("Z"))
    threads = body.pop("threads", []) + ([body.pop("thread")] if "thread" in body else [])
    rows = [[row[name] for name in (*ROW_FIELDS, "time")] for row in body.pop("messages", ())]
    return response.status, body, rows, [[one[name] for name in THREAD_FIELDS] for one in threads]


def answer(model, *requests):
    """Serve requests together, a statement of each in turn."""
    running, replies = dict(enumerate(map(model.serve, requests))), {}
    while running:
        for number, statements in list(running.items()):
            try:
                next(statements)
            except StopIteration as end:
                replies[number] = end.value
                del running[number]
    return [replies[number] for number in range(len(requests))]


@pytest.fixture
async def real(users_server, anyio_backend):
    async with HttpTransport(users_server.url) as opened:
        yield opened


@pytest.mark.parametrize("seed", range(3))
async def test_the_model_answers_as_the_server_does(real, users_server, workspace, seed):
    def conflicting_create():
        memory = {"content": "x", "type": "semantic", "logical_key": "taken"}
        headers = {"Idempotency-Key": uuid.uuid4().hex, "If-None-Match": "*"}
        url = f"{users_server.url}/v1/memories?workspace_id={workspace}"
        return httpx.post(url, json=memory, headers=headers).status_code

    chance, model, statuses = random.Random(seed), Model(lambda: 0), set()
    assert conflicting_create() == 201
    for step in range(120):
        request = random_request(chance, workspace)
        response = await real.send(request)
        assert comparable(*answer(model, request)) == comparable(response), (step, request.target)
        statuses.add(response.status)
        if response.status == 500 and chance.random() < 0.4:
            assert conflicting_create() == 409
            model.roll_back()
    assert statuses == {200, 201, 204, 404, 500}


async def test_overlapping_appends_share_indexes_in_both(real, workspace):
    def append(name, size):
        rows = [{"role": "user", "content": [{"type": "text", "text": name}]}] * size
        return Request(
            "POST",
            "/v1/threads/t/messages",
            query=(("workspace_id", workspace),),
            headers={"content-type": "application/json"},
            body=json.dumps({"messages": rows}).encode(),
        )

    def first_indexes(replies):
        return [json.loads(one.body)["messages"][0]["message_index"] for one in replies]

    model, together = Model(lambda: 0), [append("a", 400), append("b", 400)]
    answer(model, append("opening", 1))
    await real.send(append("opening", 1))
    assert first_indexes(answer(model, *together)) == [1, 1]
    assert first_indexes(await gather(*map(real.send, together))) == [1, 1]
    assert first_indexes(answer(model, append("next", 1))) == [401]
    assert first_indexes([await real.send(append("next", 1))]) == [401]
