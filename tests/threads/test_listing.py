"""Thread lists on both editions, which keep them in different orders."""

import json
from datetime import UTC, datetime, timedelta

import attrs
import pytest

from memorylayer_client import PageLimitError
from memorylayer_client.testing import FaultyTransport
from tests.support import Meter, Via, ids, is_write, numbered, reply

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]


async def threads(store, count):
    return [(await store.create_thread()).id for _ in range(count)]


def expired_thread(raw, workspace):
    expiry = datetime.now(UTC) - timedelta(hours=1)
    body = {"workspace_id": workspace, "ownership": "workspace", "expires_at": expiry.isoformat()}
    raw.post("/v1/threads", json=body).raise_for_status()


async def by_tokens(new_store, **options):
    """Each page is asked of a new Store, as by a browser of any process."""
    pages = [await new_store().list_threads(**options).page()]
    while pages[-1].next_token:
        pages.append(await new_store().list_threads(**options).page(pages[-1].next_token))
    return [thread.id for page in pages for thread in page.items]


def reordered(transport, key):
    """A server with another order, for lists that fit in one of the real server's pages."""

    async def send(request):
        if request.method != "GET" or request.path != "/v1/threads":
            return await transport.send(request)
        query = dict(request.query)
        whole = attrs.evolve(
            request, query=tuple((query | {"offset": "0", "limit": "200"}).items())
        )
        listed = sorted(json.loads((await transport.send(whole)).body)["threads"], key=key)
        return reply(200, {"threads": listed[int(query["offset"]) :][: int(query["limit"])]})

    return Via(send)


async def test_a_long_list_is_complete_and_by_last_update(
    new_store, store, transport, raw, workspace, edition
):
    expired_thread(raw, workspace)
    made = await threads(store, 230)
    expired_thread(raw, workspace)
    assert ids(await store.list_threads().collect()) == made[::-1]

    # Only the second of the server's pages shows that this one came between two others.
    await store.touch_thread(made[0])
    await store.append_messages(made[5], numbered(1))
    expected = [made[5], made[0], *(name for name in made[::-1] if name not in (made[0], made[5]))]
    assert ids(await store.list_threads().collect()) == expected
    assert await by_tokens(new_store, page_size=75) == expected
    await (fresh := new_store(meter := Meter(transport))).refresh()
    assert ids(fresh.threads) == expected

    meter.reset()
    assert ids((await fresh.list_threads(page_size=3).page()).items) == expected[:3]
    assert len(meter.requests) <= (1 if edition == "sqlite" else 4)
    meter.reset()
    assert ids(await fresh.list_threads(page_size=20).collect()) == expected
    assert meter.bytes < 2 * 230 * 600
    meter.reset()
    await fresh.ping()
    assert (len(meter.requests), meter.bytes < 1000) == (1, True)
    with pytest.raises(PageLimitError, match="more than 229"):
        await store.list_threads(max_items=229).collect()


@pytest.mark.parametrize("field", ["id", "created_at"])
async def test_a_list_in_any_other_order_comes_by_last_update(new_store, store, transport, field):
    made = await threads(store, 30)
    await store.touch_thread(made[3])
    other = reordered(transport, lambda raw: raw[field])
    expected = [made[3], *(name for name in made[::-1] if name != made[3])]
    assert await by_tokens(lambda: new_store(other), page_size=7) == expected


async def test_threads_made_in_one_instant_are_all_listed(postgresql, store, workspace):
    await store.create_thread()
    postgresql.sql(f"""
        INSERT INTO threads (id, workspace_id, tenant_id, metadata, message_count, context_id,
            last_decomposed_index, ownership, created_at, updated_at)
        SELECT 't' || n, workspace_id, tenant_id, metadata, 0, context_id, 0, ownership,
            created_at - n / 450 * interval '1 s', updated_at + n * interval '1 ms'
        FROM threads, generate_series(1, 1000) n WHERE workspace_id = '{workspace}'
    """)
    listed = ids(await store.list_threads().collect())
    assert listed[:-1] == [f"t{number}" for number in range(1000, 0, -1)]


async def test_a_pager_that_is_used_again_reads_the_list_again(store):
    made, pager = await threads(store, 4), store.list_threads(page_size=2)
    token = (await pager.page()).next_token
    await store.delete_thread(made[0])
    assert ids((await pager.page(token)).items) == [made[1]]
    assert ids(await pager.collect()) == made[:0:-1]


async def test_a_server_that_repeats_one_page_of_threads_is_an_error(new_store, store, transport):
    async def send(request):
        [raw] = json.loads((await transport.send(first)).body)["threads"]
        return reply(200, {"threads": [raw | {"id": f"t{n}"} for n in range(200)]})

    await store.create_thread()
    await new_store(meter := Meter(transport)).ping()
    [first] = meter.requests
    with pytest.raises(PageLimitError, match="repeats one page"):
        await new_store(Via(send)).list_threads().collect()


async def test_a_lost_create_is_found_below_threads_that_came_after_it(new_store, store, transport):
    async def send(request):
        try:
            return await faulty.send(request)
        finally:
            if is_write(request):
                await threads(store, 25)

    for name in await threads(store, 3):
        await store.touch_thread(name)
    faulty = FaultyTransport(transport, script=["lose_reply"], when=is_write)
    thread = await new_store(Via(send)).create_thread("Once")
    assert [one.id async for one in store.list_threads() if one.title == "Once"] == [thread.id]
