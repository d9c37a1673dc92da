"""Many followed threads on both editions. Times are on the virtual clock."""

import anyio
import pytest

from tests.follow.support import running
from tests.support import Meter, numbered

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]


async def test_a_message_in_any_of_200_threads_shows_within_two_seconds(
    transport, new_store, store, edition
):
    names = [f"t{number}" for number in range(200)]
    for name in names:
        await store.append_messages(name, numbered(1))
    backend = new_store(meter := Meter(transport))
    async with running(*map(backend.follow, [*names, "to come"])) as seen:
        await anyio.sleep(4)
        meter.reset()
        await anyio.sleep(3)
        assert len(meter.requests) / 3 < 12
        assert meter.bytes / 3 < (12_000 if edition == "sqlite" else 130_000)
        for number, name in [(0, "t0"), (101, "t101"), (200, "to come")]:
            await store.append_messages(name, numbered(1, "n"))
            await anyio.sleep(1.2)
            assert seen[number][-1] == "n1"


async def test_threads_deep_in_a_long_list_are_polled_by_themselves(
    postgresql, transport, new_store, store, workspace
):
    old, new = ([f"{age}{number}" for number in range(5)] for age in ("old", "new"))
    for name in old:
        await store.append_messages(name, numbered(1))
    postgresql.sql(f"""
        INSERT INTO threads (id, workspace_id, tenant_id, metadata, message_count, context_id,
            last_decomposed_index, ownership, created_at, updated_at)
        SELECT 't' || n, workspace_id, tenant_id, metadata, 0, context_id, 0, ownership,
            created_at + n * interval '1 us', updated_at
        FROM threads, generate_series(1, 900) n WHERE workspace_id = '{workspace}' AND id = 'old4'
    """)
    for name in new:
        await store.append_messages(name, numbered(1))
    backend = new_store(meter := Meter(transport))
    async with running(*map(backend.follow, old + new)) as seen:
        await anyio.sleep(3)
        meter.reset()
        for name in old + new:
            await store.append_messages(name, numbered(1, "n"))
        await anyio.sleep(1.2)
        assert seen == [["m1", "n1"]] * 10
        assert meter.bytes < 500 * 600
