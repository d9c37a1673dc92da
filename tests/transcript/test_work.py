"""Work follows the change, and not the length of the thread."""

import functools
import uuid

import anyio
import pytest

from memorylayer_client import ChatMessage, HttpTransport, Store
from memorylayer_client.testing import FaultyTransport
from tests.support import Killed, Meter, Via, ids, is_about_rows, is_append, is_write, numbered

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]

LIMIT = 400_000  # An eighth of the thread.
LENGTH = 5000
ROLES = ChatMessage.user, ChatMessage.assistant


@pytest.fixture(scope="module")
def long_thread(server, edition):
    async def fill():
        async with HttpTransport(server.url) as transport:
            messages = [ChatMessage.system("Be brief.", id="prompt"), *numbered(LENGTH)]
            await Store(transport, workspace=name).save_history("t", messages)

    name = f"w{uuid.uuid4().hex}"
    anyio.run(fill)
    return name


@pytest.fixture
def fresh(meter, long_thread):
    return functools.partial(Store, meter, workspace=long_thread)


def turn():
    return [ChatMessage.user("Question"), ChatMessage.assistant("Answer")]


@pytest.mark.parametrize("exclusive", [False, True])
async def test_a_new_store_saves_a_window_and_a_turn(fresh, meter, exclusive):
    window = await fresh().load_history("t")
    assert meter.bytes < LIMIT
    meter.reset()
    assert (
        len((await fresh().save_history("t", window + turn(), exclusive=exclusive)).appended) == 2
    )
    assert len(meter.requests) <= 3 and meter.bytes < LIMIT


@pytest.mark.parametrize("arrived", [False, True])
async def test_a_save_follows_a_cancelled_one(meter, long_thread, arrived):
    async def send(request):
        if is_append(request) and armed and armed.pop():
            if arrived:
                await meter.send(request)
            raise Killed
        return await meter.send(request)

    armed, store = [True], Store(Via(send), workspace=long_thread)
    transcript = await store.load_history("t", window=None) + turn()
    with pytest.raises(Killed):
        await store.save_history("t", transcript)
    meter.reset()
    await store.save_history("t", transcript)
    assert meter.bytes < 8000
    assert await store.load_history("t", window=3) == transcript[-3:]


@pytest.mark.parametrize("change", ["remove", "update", "regenerate"])
async def test_a_new_store_changes_the_newest_message(fresh, meter, change):
    for _ in range(8):  # Otherwise the first read may end inside a batch of 100.
        await fresh().append_messages("t", last := turn())
    meter.reset()
    if change == "remove":
        assert await fresh().remove_messages("t", [last[1].id]) == [last[1].id]
    elif change == "update":
        await fresh().update_message("t", ChatMessage.assistant("Again", id=last[1].id))
    else:
        await fresh().replace_messages("t", [last[1].id], turn()[1:])
    rows = sum(map(is_about_rows, meter.requests))
    assert rows <= (6 if change == "remove" else 5)
    # Five are for text that the server's LLM could read, and four create the notices' workspace.
    assert len(meter.requests) - rows <= (0 if change == "regenerate" else 9)
    assert meter.bytes < 30_000


async def test_a_store_that_knows_an_old_message_updates_it_without_reading_to_it(fresh, meter):
    store = fresh()
    await store.load_history("t", window=None)
    meter.reset()
    await store.update_message("t", ChatMessage.user("Changed", id="m100"))
    assert meter.bytes < 20_000


async def test_a_context_is_read_from_the_two_ends(fresh, meter):
    context = await fresh().load_context("t", max_tokens=2000)
    assert context[0].id == "prompt" and len(context) > 200 and meter.bytes < LIMIT
    await fresh().compact("t", "gist", through=context[-4].id)
    meter.reset()
    assert ids(await fresh().load_context("t"))[2:] == ids(context[-3:])
    assert meter.bytes < LIMIT


@pytest.mark.parametrize(("batch", "most_rows"), [(2, 3 * 50), (100, 50 + 3 * 100)])
async def test_scrolling_back_reads_little_more_than_it_shows(
    new_store, store, meter, batch, most_rows
):
    for _ in range(0, 500, batch):
        await store.append_messages("t", [ChatMessage.user("text") for _ in range(batch)])
    await new_store(meter).messages("t", page_size=1000).page()
    row_size, token, sizes = meter.bytes / 500, None, []
    for _ in range(9):
        meter.reset()
        page = await new_store(meter).messages("t", page_size=50, newest_first=True).page(token)
        assert len(page.items) == 50
        token, sizes = page.next_token, [*sizes, meter.bytes / row_size]
        await store.append_messages("t", turn())
    assert max(sizes[1:]) < most_rows and sizes[0] < 2 * most_rows


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(("load", "most"), [("load_history", 4), ("load_context", 6)])
async def test_a_warm_turn_reads_only_what_is_new(new_store, meter, load, most, verify):
    def said(count):
        return [make("word " * 130) for _ in range(count // 2) for make in ROLES]

    other, store = new_store(), new_store(meter, verify=verify)
    await other.save_history("t", [ChatMessage.system("Be brief."), *said(1000)])
    options = {"max_tokens": 8000} if load == "load_context" else {}
    for number in range(45):
        if number % 5 == 4:
            await other.append_messages("t", said(2))
        meter.reset()
        history = await getattr(store, load)("t", **options)
        await store.save_history("t", history + said(2), exclusive=bool(options))
        assert not number or (len(meter.requests) <= most and meter.bytes <= 20_000), number
    for gone in (history[-1], history[-9], history[0]):
        await other.remove_messages("t", [gone.id])
        assert gone not in await getattr(store, load)("t", **options)


async def test_a_large_message_is_read_back_only_once(new_store, meter):
    store = new_store(meter)
    await store.save_history("t", numbered(20))
    await store.append_messages("t", [ChatMessage.user("x" * 600_000)])
    history = await store.load_history("t")
    meter.reset()
    for _ in range(4):
        assert await store.load_history("t") == history
        await store.save_history("t", history := history + turn())
    assert meter.bytes < 50_000


async def test_a_lost_create_is_found_without_listing_every_thread(transport, new_store, store):
    await store.ensure_workspace()
    for _ in range(50):
        await store.create_thread()
    meter = Meter(FaultyTransport(transport, script=["lose_reply"], when=is_write))
    thread = await new_store(meter).create_thread("Once")
    assert len(meter.requests) <= 4 and meter.bytes < 15_000
    assert (await store.list_threads().page()).items[0] == thread
