"""What the PostgreSQL edition does, and so the stand-in, as a plain HTTP client sees it."""

import json
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import append_raw, foreign_row, get, plain_client

pytestmark = pytest.mark.usefixtures("postgresql")

MESSAGES = "/v1/threads/t/messages"


@pytest.fixture
def replicas(postgresql, workspace):
    first, second = (plain_client(replica.url, workspace) for replica in postgresql.replicas)
    with first, second:
        yield first, second


def rows(*names):
    return [foreign_row(name, name) for name in names]


def read(client, **query):
    return get(client, MESSAGES, **query)["messages"]


def texts(page):
    return [row["content"][0]["text"] for row in page]


def listed(client):
    return [thread["id"] for thread in get(client, "/v1/threads")["threads"]]


def acting_for(user):
    grant = {"X-Aether-Grant-ID": "g", "X-Aether-Authority-Mode": "on_behalf_of"}
    return grant | {"X-Aether-Subject-Type": "user", "X-Aether-Subject-ID": user}


def post_json(client, row):
    """httpx cannot encode a lone surrogate."""
    body, headers = json.dumps({"messages": [row]}), {"content-type": "application/json"}
    return client.post(MESSAGES, content=body, headers=headers)


def round_trip(client, data):
    append_raw(client, "t", {"role": "user", "content": [{"type": "x", "data": data}]})
    return read(client)[-1]["content"][0]["data"]


def test_requests_are_spread_over_two_replicas_of_which_one_can_be_skewed(postgresql, raw):
    with postgresql.skewed(-3600):
        for name in "abcdefghijklmnopqrst":
            append_raw(raw, "t", *rows(name))
    times = [datetime.fromisoformat(row["created_at"]) for row in read(raw)]
    assert len(times) == 20
    assert {round((datetime.now(UTC) - time) / timedelta(hours=1)) for time in times} == {0, 1}


def test_an_authority_is_the_user(postgresql, workspace):
    url = postgresql.url
    for headers, user in [({}, None), (acting_for("alice"), "alice")]:
        with plain_client(url, workspace, headers=headers) as own:
            append_raw(own, "t", *rows("a"))
            thread = get(own, "/v1/threads/t")["thread"]
            assert (thread["user_id"], thread["message_count"]) == (user, 1)


def test_after_index_is_ignored(raw):
    for name in "abc":
        append_raw(raw, "t", *rows(name))
    assert texts(read(raw, after_index=1)) == ["a", "b", "c"]


def test_the_rows_of_a_batch_have_no_order_so_paging_skips_some(raw):
    for batch in range(3):
        append_raw(raw, "t", *rows(*(f"{batch}.{n}" for n in range(100))))
    pages = [read(raw, order="desc", limit=30, offset=start) for start in range(0, 300, 30)]
    assert sum(map(len, pages)) == 300
    assert len({text for page in pages for text in texts(page)}) < 300


def test_a_repeated_row_id_stores_nothing_of_its_batch_even_from_another_thread(raw, workspace):
    taken = {**foreign_row("a"), "id": workspace}
    append_raw(raw, "other", taken)
    append_raw(raw, "t", *rows("first"))
    assert append_raw(raw, "t", *rows("b"), taken).status_code == 500
    assert texts(read(raw)) == ["first"]
    assert get(raw, MESSAGES)["total_count"] == 1


def test_a_slow_batch_shows_late_shares_indexes_and_sets_the_count_back(postgresql, replicas):
    first, second = replicas
    append_raw(first, "t", *rows("opening"))
    with postgresql.slowed(2), ThreadPoolExecutor() as threads:
        slow = threads.submit(append_raw, second, "t", *rows("slow"))
        while not (postgresql.is_holding_a_batch() or slow.done()):
            time.sleep(0.02)
        append_raw(first, "t", *rows("quick", "quick"))
        assert texts(read(first)) == ["opening", "quick", "quick"]
    assert texts(read(first)) == ["opening", "slow", "quick", "quick"]
    assert sorted(row["message_index"] for row in read(first)) == [0, 1, 1, 2]
    assert get(first, MESSAGES)["total_count"] == 2


def test_a_delete_changes_neither_the_count_nor_an_index(raw):
    stored = append_raw(raw, "t", *rows("a", "b")).json()["messages"]
    assert raw.delete(f"{MESSAGES}/{stored[0]['id']}").status_code == 204
    assert raw.delete(f"{MESSAGES}/{stored[0]['id']}").status_code == 404
    assert (read(raw), get(raw, MESSAGES)["total_count"]) == (stored[1:], 2)


def test_nul_is_dropped_from_the_values_of_content(raw):
    append_raw(raw, "t", foreign_row("a", "x\0y"))
    assert texts(read(raw)) == ["xy"]
    assert round_trip(raw, {"deep": ["x\0y"]}) == {"deep": ["xy"]}


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"note": "x\0"}},
        {"content": [{"type": "x", "data": {"key\0": 1}}]},
        {"content": [{"type": "text", "text": "\ud83d"}]},
    ],
)
def test_any_other_nul_and_a_lone_surrogate_are_refused(raw, fields):
    assert post_json(raw, foreign_row("a") | fields).status_code == 500
    assert read(raw) == []


def test_keys_come_back_shortest_first(raw):
    assert list(round_trip(raw, {"ccc": 1, "b": 2, "aa": 3, "a": 4})) == ["a", "b", "aa", "ccc"]


def test_large_floats_come_back_as_integers_and_zero_loses_its_sign(raw):
    kept = [10**40, 1.0, 0.1, 1e-7, 1e15]
    large, larger, zero, *rest = round_trip(raw, {"n": [1e16, 1e23, -0.0, *kept]})["n"]
    assert (repr(large), larger, math.copysign(1, zero)) == (repr(10**16), 10**23, 1)
    assert repr(rest) == repr(kept)


def test_string_content_that_looks_like_json_stays_a_string(raw):
    append_raw(raw, "t", {"role": "user", "content": '[{"a":1}]'})
    assert read(raw)[0]["content"] == '[{"a":1}]'


def test_a_thread_id_is_bounded_only_by_the_size_of_an_index_entry(raw):
    chance = random.Random(0)
    varied = "".join(chr(chance.randrange(0x4E00, 0x9FFF)) for _ in range(1000))
    assert append_raw(raw, varied, *rows("a")).status_code == 500
    assert append_raw(raw, "t" * 2000, *rows("a")).status_code == 201


def test_threads_are_listed_by_creation_with_the_expired_ones(raw):
    for name in ("old", "new", "old"):
        append_raw(raw, name, *rows("a"))
    past = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    expired = raw.post("/v1/threads", json={**raw.params, "expires_at": past}).json()["thread"]
    assert listed(raw) == [expired["id"], "new", "old"]
    assert raw.get(f"/v1/threads/{expired['id']}").status_code == 404


def test_deleting_a_thread_takes_its_sub_threads(raw):
    append_raw(raw, "t", *rows("a"))
    child = raw.post("/v1/threads", json={**raw.params, "parent_thread": "t"}).json()["thread"]
    assert listed(raw) == ["t"]
    assert raw.delete("/v1/threads/t").status_code == 204
    assert raw.get(f"/v1/threads/{child['id']}").status_code == 404


def test_a_title_marks_the_metadata_and_merges_it(raw):
    def put(**fields):
        return raw.put("/v1/threads/t", json=fields).json()["thread"]["metadata"]

    append_raw(raw, "t", *rows("a"))
    assert put(metadata={"a": 1}) == {"a": 1}
    assert put(title="T", metadata={"b": 2}) == {"a": 1, "b": 2, "title_source": "user"}
    assert put(metadata={"c": 3}) == {"c": 3}


def test_a_workspace_cannot_be_deleted(raw, workspace):
    append_raw(raw, "t", *rows("a"))
    assert raw.delete(f"/v1/workspaces/{workspace}").status_code == 404
    assert texts(read(raw)) == ["a"]


def test_creating_a_workspace_again_overwrites_it_for_both_replicas(replicas, workspace):
    fields = {"name": "New", "settings": {"a": 1}, "tags": ["b"]}
    assert replicas[1].post("/v1/workspaces", json={"id": workspace, **fields}).status_code == 201
    assert fields.items() <= get(replicas[0], f"/v1/workspaces/{workspace}")["workspace"].items()


@pytest.mark.parametrize("name", ["never-made", "_default"])
def test_no_workspace_is_seeded_or_created_by_a_write(postgresql, name):
    with plain_client(postgresql.url, name) as client:
        assert append_raw(client, "t", *rows("a")).status_code == 404
        assert client.post("/v1/memories", json={"content": "x"}).status_code == 404
        assert client.post("/v1/memories/recall", json={"query": "x"}).status_code == 500
        assert client.get(f"/v1/workspaces/{name}").status_code == 404


def test_a_memory_is_found_by_every_later_request(raw):
    memory = raw.post("/v1/memories", json={"content": "x"}).json()["memory"]
    assert {raw.get(f"/v1/memories/{memory['id']}").status_code for _ in range(10)} == {200}


def test_the_rate_limit_counts_both_replicas_and_always_names_a_whole_minute(postgresql, raw):
    with postgresql.rate_limited():
        replies = [raw.get("/v1/threads") for _ in range(101)]
        assert [reply.status_code for reply in replies] == [200] * 100 + [429]
        assert replies[-1].json()["retry_after"] == 59
        postgresql.start_a_new_minute()
        assert raw.get("/v1/threads").headers["x-ratelimit-remaining"] == "99"
    assert raw.get("/v1/threads").status_code == 200


def test_the_rate_limit_is_each_users_own(postgresql):
    with postgresql.rate_limited(1), plain_client(postgresql.url) as client:
        users = ("alice", "bob", "alice")
        replies = [client.get("/v1/threads", headers=acting_for(user)) for user in users]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
