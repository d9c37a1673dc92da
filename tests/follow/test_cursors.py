import re

import attrs
import pytest

from memorylayer_client import ChatMessage
from tests.follow.support import delete_plainly, follow, gather_events, name, take
from tests.support import Meter, ids, numbered

pytestmark = pytest.mark.anyio


@pytest.fixture
def resume(new_store):
    """Returns the names of the events after a cursor, in a Store that has never seen it."""
    return lambda cursor, **options: take(
        follow(new_store(**{"window": 5, **options}), cursor=cursor), 0, quiet=0.05
    )


@pytest.fixture
async def cursor(new_store, store):
    """That of a client which has m26 to m30."""
    await store.save_history("t", numbered(30))
    return (await gather_events(follow(new_store(window=5)), 5, quiet=0))[-1].cursor


def edited(message_id):
    return ChatMessage.user("edited", id=message_id)


async def test_a_cursor_is_short_text_that_needs_no_escaping(cursor, resume):
    assert re.fullmatch(r"[\w-]{124}", cursor, re.ASCII)
    assert await resume(cursor) == []


async def test_every_events_cursor_gives_exactly_the_events_after_it(
    new_store, store, cursor, resume
):
    for message_id in ("m27", "m26", "m3"):
        await store.update_message("t", edited(message_id))
    await store.replace_messages("t", ["m29", "m30"], numbered(1, "unseen"))
    await store.replace_messages("t", ["unseen1"], numbered(7, "n"))
    for start, expected in [
        (cursor, ["-m29", "-m30", "~m27", "~m26", *ids(numbered(7, "n"))]),
        (None, ["n3", "n4", "n5", "n6", "n7"]),
        ("bad", ["reset", "n3", "n4", "n5", "n6", "n7"]),
    ]:
        events = await gather_events(follow(new_store(window=5), cursor=start), 0)
        assert [name(event) for event in events] == expected
        for done, event in enumerate(events, 1):
            assert await resume(event.cursor) == expected[done:]


async def test_regenerating_again_and_again_and_undoing_it_can_be_resumed(store, cursor, resume):
    old = "m30"
    for new in [*numbered(3, "r"), ChatMessage.user("back", id="m30")]:
        await store.replace_messages("t", [old], [new])
        events = await gather_events(follow(store, cursor=cursor), 2)
        assert [name(event) for event in events] == [f"-{old}", new.id]
        old, cursor = new.id, events[-1].cursor
    await store.replace_messages("t", ["m29", "m30"], [])
    assert await resume(cursor) == ["-m29", "-m30"]


async def test_an_edit_that_replaces_a_long_stretch_can_be_resumed(store, resume):
    await store.save_history("t", sent := numbered(100))
    cursor = (await gather_events(follow(store), 100))[-1].cursor
    await store.replace_messages("t", ids(sent[2:]), numbered(1, "n"))
    assert await resume(cursor) == [*(f"-{one}" for one in ids(sent[2:])), "n1"]


async def test_all_that_was_appended_since_comes_and_the_whole_thread_is_not_read(
    transport, new_store, store, resume
):
    await store.save_history("t", numbered(600))
    cursor = (await gather_events(follow(new_store(window=5)), 5))[-1].cursor
    await store.append_messages("t", numbered(40, "n"))
    meter, whole = Meter(transport), Meter(transport)
    await new_store(whole).load_history("t", window=None)
    assert await resume(cursor, via=meter) == ids(numbered(40, "n"))
    assert meter.bytes < whole.bytes / 2


async def test_a_removal_can_be_resumed_and_a_clear_is_a_reset(store, cursor, resume):
    await store.remove_messages("t", ["m2"])
    assert await resume(cursor) == []
    await store.remove_messages("t", ["m28"])
    assert await resume(cursor) == ["-m28"]
    await store.delete_history("t")
    assert await resume(cursor) == ["reset"]
    cursor = (await anext(follow(store, cursor=cursor))).cursor
    await store.append_messages("t", numbered(1, "n"))
    assert await resume(cursor) == ["n1"]


async def test_a_plain_delete_is_a_reset_and_one_window(raw, cursor, resume):
    delete_plainly(raw, "t", "m2")
    assert await resume(cursor) == []
    delete_plainly(raw, "t", "m28")
    assert await resume(cursor) == ["reset", "m25", "m26", "m27", "m29", "m30"]


async def test_a_thread_made_anew_with_the_same_ids_is_a_reset(store, cursor, resume):
    await store.delete_thread("t")
    assert await resume(cursor) == ["reset"]
    await store.save_history("t", [attrs.evolve(one, content="other") for one in numbered(30)])
    assert await resume(cursor) == ["reset", "m26", "m27", "m28", "m29", "m30"]


async def test_a_malformed_or_foreign_cursor_is_a_reset_and_one_window(store, cursor, resume):
    await store.save_history("other", numbered(1))
    foreign = (await anext(store.follow("other"))).cursor
    changed = cursor[:30] + ("B" if cursor[30] == "A" else "A") + cursor[31:]
    odd = ["", "null", "m28", "é" * 124, "\ud800" * 124, "=" * 124, "A" * 124, "A" * 10**6]
    for text in [foreign, changed, cursor[:-1], cursor + "A", *odd]:
        assert await resume(text) == ["reset", "m26", "m27", "m28", "m29", "m30"]


async def test_a_cursor_from_too_far_back_is_a_reset(store, cursor, resume, monkeypatch):
    monkeypatch.setattr("memorylayer_client._follow.follower._MAX_RESUMED_INDEXES", 20)
    await store.append_messages("t", sent := numbered(500, "n"))
    assert await resume(cursor) == ["reset", *ids(sent[-5:])]


@pytest.mark.both_editions
async def test_a_cursor_outlasts_any_number_of_regenerates(store, cursor, resume):
    old = "m30"
    for new in numbered(84, "r"):
        await store.replace_messages("t", [old], [new])
        if new.id in ("r82", "r83", "r84"):
            assert await resume(cursor) == [f"-{old}", new.id]
        if new.id in ("r81", "r82", "r83"):
            cursor = (await gather_events(follow(store), 30, quiet=0))[-1].cursor
        old = new.id
