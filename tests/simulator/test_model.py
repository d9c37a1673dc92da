"""Holds each edition's model to its server, by giving both the same requests."""

import json
import random
import re
import uuid
from datetime import datetime

import anyio
import httpx
import pytest

from memorylayer_client import Authority, HttpTransport, Request
from tests.simulator.model import PostgresqlModel, SqliteModel
from tests.simulator.network import DirectTransport, finish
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


def append(workspace, text, *, size=1, **fields):
    rows = [{"role": "user", "content": [{"type": "text", "text": text}], **fields}] * size
    return Request(
        "POST",
        "/v1/threads/t/messages",
        query=(("workspace_id", workspace),),
        headers={"content-type": "application/json"},
        body=json.dumps({"messages": rows}).encode(),
    )


def read(workspace, **page):
    query = ("workspace_id", workspace), *((name, str(value)) for name, value in page.items())
    return Request("GET", "/v1/threads/t/messages", query=query)


def rows_in(reply):
    return json.loads(reply.body or "{}").get("messages", [])


def texts(rows):
    return [row["content"][0]["text"] for row in rows]


def first_indexes(replies):
    return [rows_in(reply)[0]["message_index"] for reply in replies]


def outline(reply):
    status, counts, _, _ = comparable(reply)
    rows = rows_in(reply)
    return status, counts, texts(rows), sorted(row["message_index"] for row in rows)


@pytest.fixture
async def real(server, anyio_backend):
    async with HttpTransport(server.url) as opened:
        yield opened


@pytest.mark.sqlite_only("it is SQLite's model")
@pytest.mark.parametrize("seed", range(3))
async def test_the_sqlite_model_answers_as_its_server_does(real, server, workspace, seed):
    def conflicting_create():
        memory = {"content": "x", "type": "semantic", "logical_key": "taken"}
        headers = {"Idempotency-Key": uuid.uuid4().hex, "If-None-Match": "*"}
        url = f"{server.url}/v1/memories?workspace_id={workspace}"
        return httpx.post(url, json=memory, headers=headers, verify=False).status_code

    chance, model, statuses = random.Random(seed), SqliteModel(lambda: 0), set()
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


@pytest.mark.sqlite_only("it is SQLite's model")
async def test_overlapping_appends_share_indexes_on_sqlite_and_in_its_model(real, workspace):
    model = SqliteModel(lambda: 0)
    opening, following = append(workspace, "opening"), append(workspace, "next")
    together = [append(workspace, "a", size=400), append(workspace, "b", size=400)]
    answer(model, opening)
    await real.send(opening)
    assert first_indexes(answer(model, *together)) == [1, 1]
    assert first_indexes(await gather(*map(real.send, together))) == [1, 1]
    assert first_indexes(answer(model, following)) == [401]
    assert first_indexes([await real.send(following)]) == [401]


@pytest.mark.parametrize("seed", range(3))
async def test_the_postgresql_model_answers_as_its_server_does(postgresql, real, workspace, seed):
    def without_order_in_a_batch(response):
        """Which rows of a batch a page holds is open too, so each is known by its batch."""
        status, body, rows, threads = comparable(response)
        return status, body, [batches[row[0]] for row in rows], threads

    def whole(response):
        return sorted(comparable(response)[2])

    chance, model, statuses, batches = random.Random(seed), DirectTransport("postgresql"), set(), {}
    for step in range(120):
        request = random_request(chance, workspace)
        replies = model.answer(request), await real.send(request)
        statuses.add(replies[1].status)
        if replies[1].status == 201:
            batches |= {row["id"]: step for row in rows_in(replies[1])}
            assert comparable(replies[0]) == comparable(replies[1]), step
        modelled, actual = map(without_order_in_a_batch, replies)
        assert modelled == actual, (step, request.target)
        if request.method == "GET" and request.path.endswith("/messages"):
            request = Request(
                "GET", request.path, query=request.query[:1], authority=request.authority
            )
            assert whole(model.answer(request)) == whole(await real.send(request)), step
    assert statuses == {200, 201, 204, 404, 500}


async def test_paging_through_batches_skips_rows_on_postgresql_and_in_its_model(
    postgresql, real, workspace
):
    for server in (real, DirectTransport("postgresql")):
        for name in "abc":
            await server.send(append(workspace, name, size=100))
        pages = [read(workspace, order="desc", limit=30, offset=n) for n in range(0, 300, 30)]
        rows = [row for page in pages for row in rows_in(await server.send(page))]
        assert texts(rows) == list("c" * 100 + "b" * 100 + "a" * 100)
        assert len({row["id"] for row in rows}) < 300
        assert rows_in(await server.send(pages[0])) == rows[:30]


async def test_a_skewed_replica_stores_out_of_turn_on_postgresql_and_in_its_model(
    postgresql, real, workspace
):
    names = list("abcdefghijklmnopqrst")
    with postgresql.skewed(3600):
        for server in (real, DirectTransport("postgresql", skew=3600)):
            for name in names:
                await server.send(append(workspace, name))
            rows = rows_in(await server.send(read(workspace)))
            first, last = (datetime.fromisoformat(rows[n]["created_at"]) for n in (0, -1))
            assert round((last - first).total_seconds() / 3600) == 1
            assert sorted(texts(rows)) == names != texts(rows)


@pytest.mark.parametrize("rival", ["another row", "the same row id", "a delete of the thread"])
async def test_a_slow_batch_meets_its_rival_alike_on_postgresql_and_in_its_model(
    postgresql, workspace, rival
):
    opening, slow = append(workspace, "opening"), append(workspace, "slow", id=workspace)
    quick = {
        "another row": append(workspace, "quick", size=2),
        "the same row id": append(workspace, "quick", id=workspace),
        "a delete of the thread": Request("DELETE", "/v1/threads/t", query=slow.query),
    }[rival]

    model = PostgresqlModel(lambda: 0, random.Random(0))
    answer(model, opening)
    model.pause, statements = lambda: 5, model.serve(slow)
    for _ in range(3):
        next(statements)
    modelled = [*answer(model, quick), *answer(model, read(workspace)), finish(statements)]
    modelled += answer(model, read(workspace))

    async def overtake():
        while not (postgresql.is_holding_a_batch() or late):
            await anyio.sleep(0.02)
        return [await first.send(quick), await first.send(read(workspace))]

    async def send_slow():
        late.append(await second.send(slow))

    first, second = (HttpTransport(replica.url) for replica in postgresql.replicas)
    async with first, second:
        await first.send(opening)
        with postgresql.slowed(1.5):
            late = []
            actual, _ = await gather(overtake(), send_slow())
        actual += [*late, await first.send(read(workspace))]
    assert [*map(outline, modelled)] == [*map(outline, actual)]


def test_in_the_postgresql_model_a_repeated_row_id_waits_for_the_first_and_fails_whole():
    for seed in range(20):
        model = PostgresqlModel(lambda: 0, random.Random(seed))
        answer(model, append("w", "opening"))
        replies = answer(model, append("w", "a", id="same"), append("w", "b", id="same"))
        assert sorted(reply.status for reply in replies) == [201, 500]
        assert len(model.rows_of((None, "t"))) == model.threads[None, "t"]["message_count"] == 2


def test_in_the_postgresql_model_an_append_to_a_vanishing_thread_can_answer_201_with_no_rows():
    model = PostgresqlModel(lambda: 0, random.Random(0))
    answer(model, append("w", "opening"))
    _, reply = answer(model, Request("DELETE", "/v1/threads/t"), append("w", "late"))
    assert (reply.status, rows_in(reply), dict(model.rows)) == (201, [], {})
