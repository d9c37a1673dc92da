import pytest

from memorylayer_client import (
    Authority,
    ChatMessage,
    PageLimitError,
    ToolCallPart,
    ToolResultPart,
    TransportError,
)
from tests.support import (
    Via,
    append_raw,
    foreign_row,
    gather,
    ids,
    numbered,
    reply,
    stored_ids,
    stored_rows,
    strand_rows,
)

pytestmark = pytest.mark.anyio


async def test_an_unknown_thread_is_empty(store):
    assert await store.load_history("nobody") == []
    assert await store.messages("nobody").collect() == []


async def test_the_window_is_the_newest_messages_oldest_first(new_store):
    await new_store().save_history("t", numbered(12))
    assert ids(await new_store(window=4).load_history("t")) == ["m9", "m10", "m11", "m12"]


async def test_windows_and_pages_reach_past_the_servers_page_size(store):
    sent = numbered(2300)
    await store.save_history("t", sent)
    for window in (999, 1000, 1001, 2299, 5000, None):
        assert await store.load_history("t", window=window) == sent[-(window or 2300) :]
    for page_size in (500, 1000):
        assert await store.messages("t", page_size=page_size).collect() == sent


@pytest.mark.parametrize("one_message_per_call", [False, True])
async def test_no_window_has_a_result_without_its_call(store, one_message_per_call):
    calls = [ToolCallPart(id=name, name="f") for name in "ab"]
    groups = [[call] for call in calls] if one_message_per_call else [calls]
    sent = [
        ChatMessage.system("Be brief."),
        ChatMessage.user("Go."),
        *[ChatMessage.assistant(*group) for group in groups],
        ChatMessage.tool("a", 1),
        ChatMessage.tool("b", 2),
        ChatMessage.assistant("Done."),
    ]
    await store.save_history("t", sent)
    for window in range(1, len(sent) + 2):
        whole_exchange = window >= len(sent) - 2
        expected = sent[-window:] if whole_exchange else sent[-1:]
        assert await store.load_history("t", window=window) == expected


async def test_a_thread_that_really_opens_with_a_result_is_given_whole(store):
    await store.save_history("t", [ChatMessage.tool("elsewhere", 1)])
    [only] = await store.load_history("t")
    assert isinstance(only.content[0], ToolResultPart)


async def test_a_message_that_others_stored_twice_is_read_once(store, raw):
    append_raw(raw, "t", *map(foreign_row, "abbcc"))
    assert ids(await store.load_history("t", window=3)) == list("abc")
    assert ids(await store.messages("t", page_size=1).collect()) == list("abc")


@pytest.mark.parametrize(("stranded", "later"), [(10, 3), (10, 30), (1500, 3), (300, 200)])
@pytest.mark.sqlite_only("it leaves rows of a refused batch")
async def test_order_is_repaired_when_indexes_are_used_again(store, raw, stranded, later):
    await store.save_history("t", numbered(5))
    strand_rows(raw, "t", ids(numbered(stranded, "s")))
    await store.append_messages("t", numbered(later, "n"))
    expected = ids(numbered(5) + numbered(stranded, "s") + numbered(later, "n"))
    assert ids(await store.load_history("t", window=None)) == expected
    assert ids(await store.load_history("t", window=4)) == expected[-4:]
    assert ids(await store.messages("t", page_size=100).collect()) == expected


async def test_every_reader_agrees_after_eight_writers_overlap(new_store, store, raw):
    async def write(name):
        writer, messages = new_store(), numbered(40, name)
        for start in range(0, 40, 2):
            await writer.append_messages("t", messages[start : start + 2])

    await gather(*map(write, "abcdefgh"))
    expected = stored_ids(raw, "t")
    assert len(set(expected)) == len(expected) == 320
    assert [name for name in expected if name[0] == "c"] == ids(numbered(40, "c"))
    assert ids(await store.load_history("t", window=None)) == expected
    assert ids(await store.load_history("t", window=50)) == expected[-50:]
    assert ids(await store.messages("t", page_size=7).collect()) == expected


async def test_paging_gives_each_original_once_while_another_client_writes(new_store, store):
    await store.save_history("t", numbered(23))
    other, seen = new_store(), []
    async for message in store.messages("t", page_size=5):
        seen.append(message.id)
        if len(seen) < 20:
            await other.append_messages("t", [ChatMessage.user("more", id=f"x{len(seen)}")])
            await other.remove_messages("t", [message.id])
    assert seen == ids(numbered(23) + numbered(19, "x"))


async def test_a_delete_between_two_pages_of_a_load_skips_nothing(transport, new_store, store):
    await store.save_history("t", numbered(1100))

    async def send(request):
        response = await transport.send(request)
        await store.remove_messages("t", ["m1", "m2", "m1099", "m1100"])
        return response

    loaded = ids(await new_store(Via(send)).load_history("t", window=None))
    assert loaded[:1096] == ids(numbered(1098))[2:]


async def test_single_pages_can_be_resumed_by_another_client(new_store, store):
    await store.save_history("t", numbered(7))
    first = await store.messages("t", page_size=5).page()
    second = await new_store().messages("t", page_size=5).page(first.next_token)
    assert (ids(first.items + second.items), second.next_token) == (ids(numbered(7)), None)
    with pytest.raises(ValueError, match="token"):
        await store.messages("t").page("nonsense")


@pytest.mark.parametrize("newest_first", [False, True])
async def test_a_token_from_another_listing_is_refused(store, newest_first):
    def pager(reader=store, thread="t", backward=newest_first):
        return reader.messages(thread, page_size=5, newest_first=backward)

    for thread in "t", "other":
        await store.save_history(thread, numbered(7))
    token = (await pager().page()).next_token
    for other in (
        pager(thread="other"),
        pager(backward=not newest_first),
        pager(store.using(workspace="elsewhere")),
        pager(store.using(authority=Authority(grant_id="g", subject_id="bob"))),
        store.list_threads(),
    ):
        with pytest.raises(ValueError, match="did not come from this listing"):
            await other.page(token)


async def test_a_bound_is_an_error_only_when_data_is_left(store):
    await store.save_history("t", numbered(6))
    assert len(await store.messages("t", page_size=3, max_items=6).collect()) == 6
    with pytest.raises(PageLimitError, match="more than 5"):
        await store.messages("t", max_items=5).collect()


@pytest.mark.parametrize("window", [0, -1, 1.5, True])
async def test_a_window_must_be_a_positive_whole_number(new_store, window):
    with pytest.raises(ValueError, match="window"):
        new_store(window=window)


def in_pieces(transport, meanwhile):
    """Fails each page of over four rows, and calls `meanwhile` before a piece that is not first."""

    async def send(request):
        query = dict(request.query)
        if int(query["limit"]) > 4:
            return reply(500, {"detail": "Failed to get messages"})
        if query["offset"] != "0":
            await meanwhile()
        return await transport.send(request)

    return Via(send)


@pytest.mark.parametrize(
    ("window", "gone", "new"), [(None, ["m1"], 0), (20, ["m12"], 0), (20, [], 1)]
)
async def test_a_write_between_the_pieces_of_a_page_skips_and_repeats_nothing(
    transport, new_store, store, window, gone, new
):
    async def write_once():
        if pending:
            pending.clear()
            await store.remove_messages("t", gone)
            await store.append_messages("t", numbered(new, "n"))

    await store.save_history("t", numbered(12))
    pending = [True]
    loaded = await new_store(in_pieces(transport, write_once)).load_history("t", window=window)
    assert loaded == await store.load_history("t")


async def test_a_page_whose_pieces_never_fit_is_an_error(transport, new_store, store):
    await store.save_history("t", numbered(12))
    busy = in_pieces(transport, lambda: store.append_messages("t", [ChatMessage.user("more")]))
    with pytest.raises(TransportError, match="keeps changing"):
        await new_store(busy).load_history("t", window=12)


@pytest.mark.parametrize("newest_first", [False, True])
async def test_pages_give_both_of_two_messages_that_have_one_place(
    store, raw, workspace, newest_first
):
    await store.save_history("t", numbered(2))
    place = [stored_rows(raw, "t")[0]["created_at"], 0, 1.0]
    for name in "ab":
        row = foreign_row(name) | {"id": workspace + name}
        mark = {"format": 1, "row": row["id"], "life": 0, "version": 0, "place": place}
        row["metadata"]["scitrera"]["memorylayer_client_mark"] = mark
        append_raw(raw, "t", row)
    paged = await store.messages("t", page_size=2, newest_first=newest_first).collect()
    assert ids(paged)[:: -1 if newest_first else 1] == ["m1", "a", "b", "m2"]
