"""Memories where the PostgreSQL edition differs from SQLite."""

import anyio
import pytest

from memorylayer_client import (
    Recaller,
    RefinementResourceEditor,
    TransportError,
)
from memorylayer_client._memory.unconditional import overwrite
from tests.memory.helpers import known_to_proxy, texts
from tests.samples import change, creation
from tests.support import Meter, Via, ids

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("postgresql")]


@pytest.fixture(params=["client", "proxy"])
def alice(request, make, transport, acting_for):
    """Her Recaller, where the client knows who she is, and where only a proxy does."""
    if request.param == "client":
        return acting_for("alice")
    return make(Recaller, known_to_proxy(transport, "alice"))


@pytest.fixture
def freeze(raw, workspace):
    """Copies memories to the cold tier."""

    def copy(*hits):
        settings = {"cold_copies": {hit.id: hit.content for hit in hits}}
        raw.put(f"/v1/workspaces/{workspace}", json={"settings": settings}).raise_for_status()

    return copy


async def test_the_stand_in_searches_and_updates_as_that_edition_does(recaller, raw, decay):
    decay(shared := await recaller.remember("tea"))
    asked = {"query": "tea", "user_id": "alice", "include_archived": False}
    [hit] = raw.post("/v1/memories/recall", json=asked).json()["memories"]
    assert (hit["user_id"], hit["status"]) == (None, "archived")
    dated = asked | {"created_after": "2020-01-01T00:00:00Z"}
    assert raw.post("/v1/memories/recall", json=dated).status_code == 500
    changed = raw.put(f"/v1/memories/{shared.id}", json={"content": "x", "metadata": {"a": 1}})
    assert "a" not in changed.json()["memory"]["metadata"]


@pytest.mark.parametrize("query", ["green tea", ""])
async def test_a_user_recalls_memories_with_no_owner_only_on_request(recaller, alice, query):
    await recaller.remember("green tea")
    assert await texts(alice, query) == []
    await alice.remember("I like green tea with a biscuit")
    assert await texts(alice, query, limit=1) == ["I like green tea with a biscuit"]
    assert len(await texts(alice, query, include_shared=True)) == 2


async def test_a_user_is_not_mistaken_for_the_owner_of_a_shared_twin(recaller, alice, multiply):
    multiply(shared := await recaller.remember("green tea"), 5)
    for _ in range(2):
        hers = await alice.remember("green tea")
        assert hers.user_id == "alice"
        assert ids(await alice.memories().collect()) == [hers.id]
        assert await alice.forget(hers.id, erase=True)
    assert await recaller.get(shared.id)


async def test_memories_are_listed_and_erased_past_one_page(recaller, transport, make, multiply):
    oldest = await recaller.remember("the oldest")
    multiply(await recaller.remember("archived note"), 30, status="archived")
    multiply(await recaller.remember("note"), 450)
    meter = Meter(transport)
    listed = await make(Recaller, meter).memories().collect()
    assert (len(listed), sum(hit.archived for hit in listed), listed[-1].id) == (483, 30, oldest.id)
    assert len(meter.requests) < 30
    assert await recaller.forget(oldest.id, erase=True)
    assert await recaller.get(oldest.id) is None


async def test_listing_a_users_memories_does_not_count_as_a_use_of_shared_ones(
    recaller, acting_for, sql
):
    shared = await recaller.remember("a note about work")
    uses = sql(query := "SELECT access_count FROM memories WHERE id = ?", shared.id)
    assert await acting_for("alice").memories().collect() == []
    assert sql(query, shared.id) == uses


async def test_a_new_text_does_not_lose_the_fields_sent_with_it(recaller):
    stored = await recaller.remember("one")
    fields = {"content": "two", "metadata": {"a": 1}, "importance": 0.9}
    await overwrite(recaller._api, stored.id, fields)
    hit = await recaller.get(stored.id)
    assert (hit.content, hit.metadata["a"], hit.importance) == ("two", 1, 0.9)


async def test_the_cold_tier_gives_nothing_of_another_user_and_nothing_erased_or_replaced(
    recaller, alice, acting_for, freeze
):
    his = await acting_for("bob").remember("Bob lives at number 7")
    erased, replaced, kept = [await alice.remember(text) for text in ("secret", "old", "kept")]
    freeze(his, erased, replaced, kept)
    await alice.forget(erased.id, erase=True)
    await alice.update(replaced.id, "new")
    for include_shared in (False, True):
        assert set(await texts(alice, "zebra", include_shared=include_shared)) == {"kept"}
    assert await texts(alice, "zebra", tags=["other"]) == []
    assert await texts(recaller, "zebra", user_id="bob") == [his.content]
    assert set(ids(await alice.memories(include_shared=True).collect())) == {replaced.id, kept.id}


@pytest.mark.parametrize("kind", ["memory", "skill"])
async def test_a_retry_that_overlaps_its_original_is_a_replay(postgresql, make, transport, kind):
    async def impatient(request):
        if request.method == "PUT" and not statuses:
            statuses.append("timed out")
            tasks.start_soon(transport.send, request)
            await anyio.sleep(0.2)
            raise TransportError("no reply in time")
        response = await transport.send(request)
        statuses.extend([response.status] * (request.method == "PUT"))
        return response

    statuses, made = [], await make(RefinementResourceEditor).apply("make", creation(kind))
    editor = make(RefinementResourceEditor, Via(impatient))
    with postgresql.slowed(1):
        async with anyio.create_task_group() as tasks:
            done = await editor.apply("change", change("replace", made))
    assert (412 in statuses, done.replayed, done.before) == (True, True, made.after)
