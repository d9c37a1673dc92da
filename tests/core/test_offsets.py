"""The pager that threads, memories and catalogs share, over a list that is held in memory."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from memorylayer_client import PageLimitError, Store
from memorylayer_client._core.offsets import offset_pager
from memorylayer_client._core.paging import Tokens
from tests.support import Scripted

pytestmark = pytest.mark.anyio

START = datetime(2026, 1, 1, tzinfo=UTC)
LIMIT = 24


def pager(fetch, page_size=LIMIT):
    """Items are pairs of a time in seconds and a name."""
    return offset_pager(
        fetch,
        key=lambda item: item[1],
        time=lambda item: START + timedelta(seconds=item[0]),
        tokens=Tokens(Store(Scripted(), workspace="w")._api),
        label="items",
        page_size=page_size,
        server_limit=LIMIT,
        max_items=None,
    )


def serving(items, reads=None):
    async def fetch(offset, limit):
        if reads is not None:
            reads.append(offset)
        return items[offset : offset + limit]

    return fetch


@pytest.mark.parametrize("longest_tie", [1, 5, 30])
async def test_nothing_is_missed_when_ties_are_shuffled_and_the_list_changes(longest_tie):
    async def fetch(offset, limit):
        items.sort(key=lambda item: (-item[0], chance.random()))
        return items[offset : offset + limit]

    for seed in range(60):
        chance = random.Random(seed)
        times = range(chance.randrange(30))
        items = [(t, (t, n)) for t in times for n in range(chance.randint(1, longest_tie))]
        first, seen = {name for _, name in items}, []
        async for _, name in pager(fetch, chance.randint(1, LIMIT)):
            seen.append(name)
            if items and chance.random() < 0.3:
                _, moved = items.pop(chance.randrange(len(items)))
                if chance.random() < 0.5:
                    items.append((100 + len(seen), moved))
        assert len(seen) == len(set(seen))
        assert first >= set(seen) >= {name for _, name in items}


async def test_a_page_is_longer_than_asked_only_to_keep_a_tie_whole():
    items = [(9, "a"), (8, "b"), (7, "c"), (7, "d"), (7, "e"), (7, "f"), (6, "g")]
    pages = [await pager(serving(items), 3).page()]
    while pages[-1].next_token:
        pages.append(await pager(serving(items), 3).page(pages[-1].next_token))
    assert ["".join(name for _, name in page.items) for page in pages] == ["ab", "cdef", "g", ""]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("page_size", [3, LIMIT])
async def test_a_server_that_repeats_one_full_page_is_an_error(tied, page_size):
    async def fetch(_offset, limit):
        reads.append(limit)
        return [(0 if tied else -number, number) for number in range(limit)]

    reads = []
    with pytest.raises(PageLimitError, match="repeats one page"):
        await pager(fetch, page_size).collect()
    assert len(reads) < 30


async def test_a_tie_that_the_server_never_shows_whole_is_an_error():
    async def fetch(offset, limit):
        return [(0, place % 50) for place in range(60)][offset : offset + limit]

    with pytest.raises(PageLimitError, match="60 items have the same time"):
        await pager(fetch).collect()


async def changed_token(listing, /, **fields):
    return json.dumps(json.loads((await listing.page()).next_token) | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"offset": 10**9},
        {"offset": -1},
        {"offset": 1.5},
        {"before": "soon"},
        {"since": 3},
        {"listing": None},
        {"padding": "x" * 100_000},
    ],
    ids=lambda fields: f"{fields}"[:24],
)
async def test_a_token_with_a_made_up_field_is_refused_before_any_read(fields):
    listing = pager(serving([(-n, n) for n in range(50)], reads := []))
    token = await changed_token(listing, **fields)
    with pytest.raises(ValueError):
        await listing.page(token)
    assert len(reads) == 1


@pytest.mark.parametrize(
    "token",
    ["", "{}", '{"offset":3}', "[" * 100_000, "[" * 16_000, "9" * 5000, 7, b"{}"],
    ids=lambda token: f"{token!r:.12}",
)
async def test_what_is_no_token_is_refused(token):
    with pytest.raises(ValueError, match="page token"):
        await pager(serving([])).page(token)


async def test_a_token_from_far_past_the_end_takes_few_reads():
    listing = pager(serving([(-n, n) for n in range(50)], reads := []))
    token = await changed_token(listing, offset=9_999_999, before="2025-12-31T23:59:50")
    assert (await listing.page(token)).items[0] == (-11, 11)
    assert len(reads) < 25
