import contextlib
import json

import attrs
import pytest

from memorylayer_client import (
    ChatMessage,
    NotFoundError,
    SaveResult,
    StaleHistoryError,
    TransportError,
)
from memorylayer_client._transcript.rows.row import row_id
from memorylayer_client.testing import FaultyTransport
from tests.support import (
    ONCE,
    Killed,
    Via,
    append_raw,
    dying,
    foreign_row,
    gather,
    ids,
    is_about_rows,
    is_append,
    is_write,
    numbered,
    stored_ids,
    stored_rows,
    texts,
)

pytestmark = pytest.mark.anyio


def said(name, text, **options):
    return ChatMessage.user(text, id=name, **options)


@pytest.fixture(params=["warm", "fresh"])
def writer(request, new_store, store):
    return lambda: store if request.param == "warm" else new_store()


async def test_an_update_keeps_its_place_and_the_old_text_leaves(store, writer, seen, raw):
    await store.save_history("t", numbered(4))
    for text in ("A", "B", "A"):
        assert await writer().update_message("t", said("m2", text)) == SaveResult(updated=("m2",))
        assert texts(await seen()) == ["text 1", text, "text 3", "text 4"]
        assert stored_ids(raw, "t") == ["m1", "m3", "m4", "m2"]
    assert await writer().update_message("t", said("m2", "A")) == SaveResult()


async def test_meta_alone_can_be_updated_also_on_another_clients_row(store, seen, raw):
    append_raw(raw, "t", foreign_row("go"), {"role": "user", "content": "official"})
    for message in await store.load_history("t"):
        await store.update_message("t", attrs.evolve(message, meta={"liked": True}))
    assert [(m.text, m.meta) for m in await seen()] == [
        ("text", {"liked": True}),
        ("official", {"liked": True}),
    ]
    assert len(stored_rows(raw, "t")) == 2


@pytest.mark.parametrize("how", ["never there", "removed", "replaced"])
async def test_updating_a_message_that_is_not_there_stores_nothing(new_store, store, stored, how):
    await store.save_history("t", numbered(30 - (how == "never there"))[::-1])
    if how == "removed":
        await new_store().remove_messages("t", ["m30"])
    elif how == "replaced":
        await new_store().replace_messages("t", ["m30"], [])
    with pytest.raises(StaleHistoryError, match="has no message 'm30'"):
        await store.update_message("t", said("m30", "new"))
    assert await stored() == ids(numbered(29))[::-1]


async def test_a_whole_list_can_be_handed_over(store, writer, seen):
    await store.save_history("t", numbered(3))
    edited = [said("m1", "new"), said("m2", "text 2", meta={"a": 1}), *numbered(4)[2:]]
    result = await writer().save_history("t", edited, update=True)
    assert result == SaveResult(appended=("m4",), updated=("m1", "m2"))
    assert await writer().save_history("t", edited, update=True) == SaveResult()
    assert [(m.text, m.meta) for m in await seen()] == [(m.text, m.meta) for m in edited]


async def test_meta_that_a_plain_save_let_pass_is_updated_later(store, seen):
    await store.save_history("t", numbered(1))
    liked = [said("m1", "text 1", meta={"liked": True})]
    assert await store.save_history("t", liked) == SaveResult()
    assert (await store.save_history("t", liked, update=True)).updated == ("m1",)


async def test_a_warm_turn_with_update_is_an_append_and_a_read(new_store, meter):
    store = new_store(meter)
    await store.save_history("t", numbered(3), update=True)
    meter.reset()
    await store.save_history("t", numbered(5), update=True)
    assert len(meter.requests) == 2


async def test_racing_updates_leave_one_row(new_store, store, seen, raw):
    await store.save_history("t", numbered(2))
    await gather(*[new_store().update_message("t", said("m1", text)) for text in "abcdef"])
    first, second = await seen()
    assert first.text in "abcdef" and second.id == "m2"
    assert sorted(stored_ids(raw, "t")) == ["m1", "m2"]


async def test_a_stale_save_does_not_undo_an_update(new_store, store, seen):
    await store.save_history("t", numbered(2))
    await new_store().update_message("t", said("m2", "new"))
    assert await store.save_history("t", numbered(3)) == SaveResult(("m3",), changed=("m2",))
    await new_store().append_messages("t", numbered(2)[1:])
    assert texts(await seen()) == ["text 1", "new", "text 3"]


async def test_regenerating_leaves_other_writers_messages(new_store, store, writer, seen):
    await store.save_history("t", numbered(4))
    await new_store().append_messages("t", numbered(1, "other"))
    result = await writer().replace_messages("t", ["m3", "m4"], numbered(2, "n"))
    assert result == SaveResult(("n1", "n2"))
    assert await writer().replace_messages("t", ["m3", "m4"], numbered(2, "n")) == SaveResult()
    assert ids(await seen()) == ["m1", "m2", "n1", "n2", "other1"]


async def test_edit_and_resend_may_keep_the_id(store, writer, seen, stored):
    await store.save_history("t", numbered(4))
    await writer().replace_messages("t", ["m3", "m4"], [said("m3", "edited"), said("n", "answer")])
    assert texts(await seen()) == ["text 1", "text 2", "edited", "answer"]
    assert await stored() == ["m1", "m2", "m3", "n"]


async def test_a_replacement_can_open_with_a_new_message_and_keep_others(store, writer, stored):
    await store.save_history("t", numbered(4))
    await writer().replace_messages("t", ids(numbered(4)), [said("s", "gist"), *numbered(4)[2:]])
    assert await stored() == ["s", "m3", "m4"]


@pytest.mark.parametrize("new", [[], numbered(1, "n")])
async def test_nothing_stale_or_late_brings_a_replaced_message_back(
    transport, new_store, store, seen, stored, caplog, new
):
    faulty = FaultyTransport(transport, script=[None, "delay"], delay_by=100, when=is_append)
    stale = new_store(faulty)
    await stale.save_history("t", numbered(1))
    await stale.save_history("t", numbered(2))
    await store.replace_messages("t", ["m2"], new)
    await faulty.flush()
    assert ids(await seen()) == ids(numbered(1) + new)
    await store.update_message("t", attrs.evolve((numbered(1) + new)[-1], meta={"handed": "on"}))
    for worker in (stale, new_store()):
        result = await worker.save_history("t", numbered(3))
        assert (result.replaced, result.misplaced) == (("m2",), ())
    assert "no longer has ['m2']" in caplog.text
    assert await stored() == ["m1", *ids(new), "m3"]


async def test_a_redelivered_append_of_a_replaced_message_is_in_no_window(new_store, store):
    await store.save_history("t", job := numbered(2))
    await store.replace_messages("t", ["m2"], numbered(1, "n"))
    for turn in range(20):
        await store.append_messages("t", numbered(1, f"later{turn}-"))
    assert (await new_store().append_messages("t", job[1:])).replaced == ("m2",)
    assert ids(await new_store().load_history("t", window=1)) == ["later19-1"]


async def test_a_regenerate_can_be_undone_but_a_repeated_one_undoes_nothing(store, writer, stored):
    question, first, second, third = numbered(4)
    await store.save_history("t", [question, first])
    await writer().replace_messages("t", ["m2"], [second])
    await writer().replace_messages("t", ["m3"], [third])
    with pytest.raises(StaleHistoryError, match="'m2' is no longer in it"):
        await writer().replace_messages("t", ["m2"], [second])
    await writer().save_history("t", [question, first, second])
    assert await stored() == ["m1", "m4"]
    assert await writer().replace_messages("t", ["m4"], [first]) == SaveResult(("m2",))
    assert await stored() == ["m1", "m2"]


async def test_a_replacement_with_nothing_left_to_mark_is_a_removal(store, stored):
    await store.save_history("t", numbered(2))
    await store.replace_messages("t", ["m1", "m2"], [])
    assert await stored() == []


@pytest.mark.parametrize("finished_by", ["a repeat", "any save"])
async def test_a_killed_replacement_shows_the_old_or_the_new_to_every_reader(
    transport, new_store, seen, stored, finished_by
):
    old, new = numbered(3), numbered(2, "n")
    for after in range(1, 6):
        thread = f"t{after}"
        await new_store().save_history(thread, old)
        with pytest.raises(Killed):
            await new_store(dying(transport, after, is_about_rows)).replace_messages(
                thread, ["m2", "m3"], new
            )
        assert await seen(thread) == (old if after == 1 else old[:1] + new)
        if finished_by == "a repeat" or after == 1:
            await new_store().replace_messages(thread, ["m2", "m3"], new)
        else:
            await new_store().save_history(thread, old[:1] + new)
        assert await stored(thread) == ["m1", "n1", "n2"]


@pytest.mark.parametrize("finished_by", ["a repeat", "another replacement"])
async def test_old_messages_stay_until_the_last_batch_of_new_ones(
    transport, new_store, store, stored, finished_by
):
    await store.save_history("t", numbered(2))
    new = numbered(3, "n", text="x" * 100_000)
    with pytest.raises(Killed):
        await new_store(dying(transport, 3, is_about_rows)).replace_messages("t", ["m2"], new)
    assert ids(await store.load_history("t")) == ["m1", "m2", "n1", "n2"]
    new = new if finished_by == "a repeat" else numbered(1, "o")
    await new_store().replace_messages("t", ["m2"], new)
    assert await stored() == ["m1", *ids(new)]


@pytest.mark.parametrize("then", ["update", "replace", "remove"])
async def test_text_that_a_killed_update_left_far_back_goes_at_the_next_change(
    transport, new_store, store, raw, then
):
    await store.save_history("t", [said("first", "secret"), *numbered(60)])
    loaded = new_store(Via(lambda request: kill_at_delete(request)))

    async def kill_at_delete(request):
        if request.method == "DELETE":
            raise Killed
        return await transport.send(request)

    with contextlib.suppress(Killed):
        await loaded.update_message("t", said("first", "second"))
    assert "secret" in json.dumps(stored_rows(raw, "t"))
    await {
        "update": lambda: new_store().update_message("t", said("first", "third")),
        "replace": lambda: new_store().replace_messages("t", ["first"], [said("n", "new")]),
        "remove": lambda: new_store().remove_messages("t", ["first"]),
    }[then]()
    assert "secret" not in json.dumps(stored_rows(raw, "t"))


async def test_pagers_put_updates_from_far_away_in_their_places(new_store, store):
    sent = numbered(330)
    await store.save_history("t", sent)
    for number in (0, 170, 171, 329):
        sent[number] = said(sent[number].id, "updated")
        await store.update_message("t", sent[number])
    await store.replace_messages("t", ["m100"], more := numbered(120, "n"))
    expected = sent[:99] + more + sent[100:]
    assert await store.load_history("t", window=None) == expected
    assert await store.load_history("t", window=125) == expected[-125:]
    for newest_first in (False, True):
        pages, token = [], None
        while not pages or token:
            pager = new_store().messages("t", page_size=60, newest_first=newest_first)
            pages.append(await pager.page(token))
            token = pages[-1].next_token
        found = [message for page in pages for message in page.items]
        assert found == (expected[::-1] if newest_first else expected)


async def test_pagers_lack_an_update_that_landed_in_a_thread_made_anew(transport, new_store, store):
    await store.save_history("t", numbered(40))
    faulty = FaultyTransport(transport, script=["delay"], delay_by=100, when=is_append)
    with pytest.raises(TransportError):
        await new_store(faulty, retry=ONCE).update_message("t", said("m40", "late"))
    await store.delete_thread("t")
    await faulty.flush()
    await store.append_messages("t", numbered(70, "n"))
    for newest_first in (False, True):
        paged = await store.messages("t", page_size=5, newest_first=newest_first).collect()
        assert ids(paged)[:: -1 if newest_first else 1] == ids(numbered(70, "n"))


@pytest.mark.parametrize("newest_first", [False, True])
async def test_a_pager_gives_each_message_once_while_it_is_changed(new_store, store, newest_first):
    await store.save_history("t", numbered(130))
    other, token, found = new_store(), None, []
    while token or not found:
        page = await store.messages("t", page_size=20, newest_first=newest_first).page(token)
        found, token = found + list(page.items), page.next_token
        await other.update_message("t", said(f"m{len(found) % 130 + 1}", "changed"))
        await other.update_message("t", said("m65", f"changed at {len(found)}"))
        await other.append_messages("t", numbered(3, f"x{len(found)}-"))
        await other.remove_messages("t", [f"x{len(found)}-2"])
    originals = [name for name in ids(found) if name[0] == "m"]
    assert originals == ids(numbered(130))[:: -1 if newest_first else 1]


async def test_a_window_has_a_message_that_is_updated_between_its_pages(
    transport, new_store, store
):
    async def send(request):
        response = await transport.send(request)
        while pending:
            await store.update_message("t", pending.pop())
        return response

    await store.save_history("t", numbered(40))
    for n in range(20):
        await store.update_message("t", said(f"m{n + 1}", "pushes the others off the first page"))
    pending = [said("m38", "changed")]
    window = await new_store(Via(send)).load_history("t", window=3)
    assert texts(window) == ["changed", "text 39", "text 40"]


async def test_the_mark_is_a_fixed_format(new_store, raw, workspace):
    store = new_store()
    await store.save_history("t", numbered(3))
    first, *_ = stored_rows(raw, "t")
    time = first["created_at"].replace("Z", "+00:00")
    await store.replace_messages("t", ["m2", "m3"], [said("m2", "new")])
    _, row = stored_rows(raw, "t")
    name = row_id(workspace, "t", ["instead", "m3", 0, time])
    assert row["id"] == name
    assert row["metadata"]["scitrera"]["memorylayer_client_mark"] == {
        "format": 1,
        "row": name,
        "life": 0,
        "version": 1,
        "place": [time, 1, 0.0],
        "over": 1,
        "retires": {"m3": [0, 2]},
        "seen": [time, 3, 0],
    }
    await store.save_history("t", [said("m2", "new"), said("x", "x")], exclusive=True)
    time = row["created_at"].replace("Z", "+00:00")
    assert stored_rows(raw, "t")[-1]["id"] == row_id(workspace, "t", ["after", "m2", time, 2])
    assert (
        row_id("support", "ticket-42", ["first", None]) == "mlr2_0ef108f7e6b81cf74c76fa6ffd4075ea"
    )


async def test_a_mark_that_another_client_copied_means_nothing(store, raw, seen):
    await store.save_history("t", numbered(2))
    await store.replace_messages("t", ["m2"], numbered(1, "n"))
    copy = {key: stored_rows(raw, "t")[-1][key] for key in ("role", "content", "metadata")}
    append_raw(raw, "other", foreign_row("m2"), copy)
    assert [(m.id, m.meta) for m in await seen("other")] == [("m2", {}), ("n1", {})]


async def test_a_fork_is_a_copy_up_to_a_message(store, raw, seen):
    thread = await store.create_thread("Plans", metadata={"a": 1})
    append_raw(raw, thread.id, {"role": "narrator", "content": "Once"})
    await store.append_messages(thread.id, numbered(3))
    await store.update_message(thread.id, said("m1", "changed"))
    source = await seen(thread.id)
    fork = await store.fork_thread(thread.id, through="m2")
    assert (fork.title, fork.metadata, fork.message_count) == ("Plans", {"a": 1}, 3)
    assert await seen(fork.id) == source[:3]
    await store.update_message(fork.id, said("m2", "only in the fork"))
    assert await seen((await store.fork_thread(thread.id)).id) == source


async def test_a_fork_that_fails_leaves_no_thread(transport, new_store, store):
    await store.save_history("t", numbered(2))
    with pytest.raises(StaleHistoryError, match="no message 'nope'"):
        await store.fork_thread("t", through="nope")
    with pytest.raises(NotFoundError):
        await store.fork_thread("absent")
    with pytest.raises(Exception, match="injected"):
        await new_store(FaultyTransport(transport, drop=1, when=is_append)).fork_thread("t")
    assert ids(await store.list_threads().collect()) == ["t"]


async def test_bad_input_to_a_change_is_refused_before_any_write(new_store, store, meter):
    await store.save_history("t", numbered(2))
    bad, metered = ChatMessage.tool("c", b"bytes", id="m2"), new_store(meter)
    for call in (
        metered.update_message("t", bad),
        metered.update_message("t", "m2"),
        metered.replace_messages("t", ["m1"], [*numbered(150, "n"), bad]),
        metered.replace_messages("t", "m1", []),
        metered.compact("t", " ", through="m1"),
        metered.compact("t", "gist", through=bad),
        metered.update_thread("t", metadata=None),
    ):
        with pytest.raises(ValueError):
            await call
    assert not any(map(is_write, meter.requests))


async def test_a_replacement_holds_though_a_racer_stores_its_new_message_first(
    transport, new_store, store, seen, raw
):
    async def send(request):
        if is_append(request):
            await store.save_history("t", old + new, exclusive=True)
            racing.send = transport.send
        return await transport.send(request)

    await store.save_history("t", old := numbered(2))
    new, racing = numbered(1, "n"), Via(send)
    await new_store(racing).replace_messages("t", ["m2"], new)
    assert (await new_store().save_history("t", old)).replaced == ("m2",)
    assert ids(await seen()) == stored_ids(raw, "t") == ["m1", "n1"]


async def test_a_removal_takes_the_first_copy_of_an_append_that_was_repeated(
    new_store, store, stored
):
    await store.save_history("t", sent := numbered(30))
    await store.save_history("t", sent + numbered(1, "n"), exclusive=True)
    again = new_store()
    await again.append_messages("t", numbered(1, "n"))
    assert await again.remove_messages("t", ["n1"]) == ["n1"]
    assert await stored() == ids(sent)


async def test_a_replacement_finds_its_old_messages_however_far_back(new_store, store, seen):
    await store.save_history("t", old := numbered(3))
    await store.replace_messages("t", ["m3"], numbered(1, "r"))
    await store.update_message("t", attrs.evolve(old[0], content="under another row id"))
    await store.append_messages("t", numbered(40, "n"))
    edited = attrs.evolve(old[0], content="edited")
    result = await new_store().replace_messages("t", ["n40"], [edited, old[2]])
    assert result == SaveResult(appended=("m3",), updated=("m1",))
    found = await seen()
    assert (found[0], found[-1], len(found)) == (edited, old[2], 43)
