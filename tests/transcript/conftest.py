import pytest

from tests.support import Meter, ids, stored_ids


@pytest.fixture
def meter(transport):
    return Meter(transport)


@pytest.fixture
def seen(new_store):
    """A thread's messages, once every reader has been found to give the same."""

    async def read(thread_id="t"):
        store = new_store()
        whole = await store.load_history(thread_id, window=None)
        assert await store.load_history(thread_id, window=2) == whole[-2:]
        size = max(len(whole) // 3, 2)
        assert await store.messages(thread_id, page_size=size).collect() == whole
        backward = store.messages(thread_id, page_size=size, newest_first=True)
        assert await backward.collect() == whole[::-1]
        return whole

    return read


@pytest.fixture
def stored(seen, raw):
    """A thread's ids, once other clients have been found to see the same rows in the same order."""

    async def read(thread_id="t"):
        names = ids(await seen(thread_id))
        rows = stored_ids(raw, thread_id)
        # A tombstone stays only until there is a message to take its mark over.
        assert rows == names or (not names and [row[:10] for row in rows] == ["tombstone_"])
        return names

    return read
