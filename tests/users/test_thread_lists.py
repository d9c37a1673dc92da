"""A Store lists its own caller's threads."""

from contextlib import aclosing
from datetime import UTC, datetime, timedelta, timezone

import anyio
import pytest

from tests.support import ids, numbered

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]


def owners(threads):
    return sorted((thread.user_id or "", thread.id) for thread in threads)


@pytest.fixture
async def everyone(store, user_client):
    for one in (store, user_client("alice"), user_client("bob")):
        await one.save_history("chat-1", numbered(1))
    for number in range(2, 6):
        await user_client("alice").save_history(f"chat-{number}", numbered(1))


async def test_with_no_user_it_lists_what_has_no_owner(everyone, store, user_client):
    assert owners((await store.list_threads(page_size=2).page()).items) == [("", "chat-1")]
    assert owners(await store.list_threads(max_items=1).collect()) == [("", "chat-1")]
    await store.refresh()
    assert owners(store.threads) == [("", "chat-1")]
    assert owners(await user_client("bob").list_threads().collect()) == [("bob", "chat-1")]


async def test_all_users_lists_everyones_and_is_refused_to_a_user(everyone, store, user_client):
    listed = await store.list_threads(all_users=True, page_size=2).collect()
    assert [owner for owner, _ in owners(listed)] == ["", *["alice"] * 5, "bob"]
    with pytest.raises(ValueError, match="needs a caller with no user"):
        await user_client("alice").list_threads(all_users=True).collect()


async def test_deleting_a_listed_thread_of_a_user_is_not_reported_as_done(
    everyone, store, user_client
):
    await store.list_threads(all_users=True).collect()
    with pytest.raises(ValueError, match="only its owner can delete it"):
        await store.delete_thread("chat-2")
    await store.delete_thread("chat-1")
    assert ids(await user_client("alice").load_history("chat-1")) == ["m1"]


async def test_with_no_user_it_follows_what_has_no_owner(everyone, store, user_client):
    async with aclosing(store.follow_threads(interval=0.01, max_interval=0.02)) as events:
        with anyio.fail_after(60):
            seen = [(await anext(events)).thread]
            await user_client("bob").rename_thread("chat-1", "His")
            await store.save_history("open", numbered(1))
            seen.append((await anext(events)).thread)
    assert owners(seen) == owners(store.threads) == [("", "chat-1"), ("", "open")]


async def test_a_thread_keeps_its_expiry_in_any_zone_and_so_does_its_fork(store):
    time = datetime.now(timezone(timedelta(hours=-8))) + timedelta(hours=1)
    thread = await store.create_thread(expires_at=time)
    assert thread.expires_at == (await store.fork_thread(thread.id)).expires_at == time
    assert len(await store.list_threads().collect()) == 2
    assert (await store.create_thread()).expires_at is None


@pytest.mark.parametrize(
    ("time", "cause"),
    [
        (datetime(2100, 1, 1), "time zone"),
        ("2100-01-01", "a datetime"),
        (datetime(2000, 1, 1, tzinfo=UTC), "in the future"),
    ],
)
async def test_an_expiry_that_cannot_be_meant_is_refused(store, time, cause):
    with pytest.raises(ValueError, match=cause):
        await store.create_thread(expires_at=time)


async def test_a_sub_thread_expires_no_later_than_its_parent(store):
    soon, late, later = (datetime.now(UTC) + timedelta(hours=hours) for hours in (1, 2, 3))
    parent = await store.create_thread(expires_at=late)
    for asked, given in [(None, late), (later, late), (soon, soon)]:
        child = await store.create_thread(parent_id=parent.id, expires_at=asked)
        assert child.expires_at == given
