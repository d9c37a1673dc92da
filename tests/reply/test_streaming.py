import json
from contextlib import aclosing

import anyio
import attrs
import pytest

from memorylayer_client import (
    ChatMessage,
    MessageAdded,
    StaleHistoryError,
    TextPart,
    ToolCallPart,
    TransportError,
)
from tests.reply.support import Plug, question, said
from tests.support import Meter, Via, ids, is_append, numbered, stored_ids, stored_rows, texts

pytestmark = pytest.mark.anyio


async def test_a_reply_grows_for_a_follower_and_ends_as_one_ordinary_row(store, new_store, raw):
    shown = []

    async def follow():
        async for event in new_store().follow("t"):
            if isinstance(event, MessageAdded):
                shown.append((anyio.current_time(), event.message))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow)
        written = {}
        async with store.reply("t", [question()]) as reply:
            for number in range(50):
                await reply.write(f"{number} ")
                written[reply.text] = anyio.current_time()
                await anyio.sleep(7 if number == 20 else 0.1)
        await anyio.sleep(2)
        tasks.cancel_scope.cancel()
    for text, time in written.items():
        assert next(at for at, message in shown if message.text.startswith(text)) < time + 2
    assert [shown[-1][1]] == reply.messages
    assert (reply.messages[0].text, reply.messages[0].meta) == (reply.text, {})
    assert not reply.stopped
    assert stored_ids(raw, "t") == ["q", reply.id]


async def test_the_distiller_gets_only_the_finished_text(new_store, transport, raw):
    meter = Meter(transport)
    async with new_store(meter).reply("t", [question()]) as reply:
        for word in ("one ", "two ", "three"):
            await reply.write(word)
            await anyio.sleep(2)
    sent = [row for r in meter.requests if is_append(r) for row in json.loads(r.body)["messages"]]
    exposed = [block["text"] for row in sent for block in row["content"] if block.get("text")]
    assert exposed == ["q?", "one two three"]
    assert all(request.path.startswith("/v1/threads") for request in meter.requests)


async def test_finish_puts_whole_messages_in_the_drafts_place(store, new_store, raw):
    call = ChatMessage.assistant("Let me see.", ToolCallPart(id="c", name="look", args={}), id="a")
    async with store.reply("t", [question()]) as reply:
        await reply.write("Let me")
        await anyio.sleep(2)
        await new_store().append_messages("t", [question("later")])
        await reply.finish([call, ChatMessage.tool("c", "found", id="r")])
        with pytest.raises(ValueError, match="has ended"):
            await reply.write("more")
    assert ids(await new_store().load_history("t")) == ["q", "a", "r", "later"]
    assert sorted(stored_ids(raw, "t")) == ["a", "later", "q", "r"]
    assert ids(reply.messages) == ["a", "r"]


@pytest.mark.parametrize("more", [[], [ChatMessage.assistant("And so.", id="more")]])
async def test_finish_can_keep_the_drafts_id(store, more):
    async with store.reply("t", [question()]) as reply:
        await reply.finish([ChatMessage.assistant("Whole.", id=reply.id, meta={"a": 1}), *more])
    loaded = await store.load_history("t")
    assert ids(loaded) == ["q", reply.id, *ids(more)]
    assert loaded[1].meta == {"a": 1}


async def test_replies_follow_one_another_from_their_own_messages(store):
    context = []
    for name in "abc":
        context.append(question(name))
        async with store.reply("t", context) as reply:
            await reply.write(name)
        context += reply.messages
    assert await said(store) == ["a?", "a", "b?", "b", "c?", "c"]


async def test_what_is_added_or_changed_for_the_model_is_not_stored(store):
    for name in "ab":
        loaded = [attrs.evolve(m, content="cut") for m in await store.load_context("t")]
        context = [ChatMessage.system("Be brief."), ChatMessage.user("example"), *loaded]
        context = context if loaded else context[:1]
        async with store.reply("t", [*context, question(name), ChatMessage.system("x")]) as reply:
            await reply.write(name)
    assert await said(store) == ["a?", "a", "b?", "b"]


async def test_a_context_and_a_fork_leave_a_draft_out(store, new_store):
    async with store.reply("t", [question()]) as reply:
        await reply.write("half")
        await anyio.sleep(2)
        assert await said(new_store()) == ["q?", ("half", "streaming")]
        assert texts(await new_store().load_context("t", max_tokens=100)) == ["q?"]
        assert texts(await store.load_history((await store.fork_thread("t")).id)) == ["q?"]


async def test_feedback_on_a_draft_cannot_bring_it_back(store, new_store):
    async with store.reply("t", [question()]) as reply:
        draft = (await new_store().load_history("t"))[-1]
        await reply.write("All of it.")
    with pytest.raises(StaleHistoryError, match="while it was being written"):
        await store.update_message("t", attrs.evolve(draft, meta={**draft.meta, "liked": True}))
    await new_store().save_history("t", [draft], update=True)
    assert await said(store) == ["q?", "All of it."]


@pytest.mark.parametrize(("text", "left"), [("half", [("half", "failed")]), ("", [])])
async def test_an_error_comes_out_as_it_is_and_keeps_the_text(store, text, left):
    with pytest.raises(KeyError):
        async with store.reply("t", [question()]) as reply:
            await reply.write(text)
            raise KeyError
    assert await said(store) == ["q?", *left]


async def test_a_model_that_says_nothing_leaves_the_turn_open(store):
    context = [question()]
    for text in ("", "second try"):
        async with store.reply("t", context) as reply:
            await reply.write(text)
    assert await said(store) == ["q?", "second try"]


async def test_a_cancellation_keeps_the_text(store):
    with anyio.move_on_after(5) as scope:
        async with store.reply("t", [question()]) as reply:
            await anyio.sleep(4.9)
            await reply.write("half")
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert await said(store) == ["q?", ("half", "cancelled")]


async def test_a_cancellation_while_it_takes_the_turn_leaves_no_draft(new_store, transport):
    async def send(request):
        response = await transport.send(request)
        if is_append(request):
            scope.cancel()
        return response

    with anyio.CancelScope() as scope:
        async with new_store(Via(send)).reply("t", [question()]):
            raise AssertionError
    assert await said(new_store()) == ["q?"]


async def test_closing_a_generator_that_yields_inside_the_block_keeps_the_text(store):
    async def tokens():
        async with store.reply("t", [question()]) as reply:
            for token in "abc":
                await reply.write(token)
                yield token

    async with aclosing(tokens()) as stream:
        assert await anext(stream) == "a"
    assert await said(store) == ["q?", ("a", "cancelled")]


async def test_failed_updates_do_not_fail_the_reply_and_write_does_not_wait(new_store, transport):
    plug = Plug(transport)
    async with new_store(plug).reply("t", [question()]) as reply:
        plug.is_out, began = True, anyio.current_time()
        for _ in range(30):
            await reply.write("a")
            await anyio.sleep(1)
        assert anyio.current_time() == pytest.approx(began + 30)
        plug.is_out = False
    assert await said(new_store()) == ["q?", "a" * 30]


async def test_lost_replies_to_its_writes_change_nothing(new_store, forgetful, raw):
    async with new_store(forgetful).reply("t", [question()]) as reply:
        for word in "abc":
            await reply.write(word)
            await anyio.sleep(2)
    assert not reply.stopped
    assert await said(new_store()) == ["q?", "abc"]
    assert len(stored_rows(raw, "t")) == 2


async def test_a_failed_final_save_raises_unless_the_block_has(new_store, transport):
    plug = Plug(transport)
    with pytest.raises(TransportError):
        async with new_store(plug).reply("t", [question()]) as reply:
            await reply.write("a")
            plug.is_out = True
    plug.is_out = False
    with pytest.raises(KeyError, match="not saved either"):
        async with new_store(plug).reply("other", [question()]) as reply:
            plug.is_out = True
            raise KeyError


async def test_bad_input_is_named_and_loses_no_text(store):
    with pytest.raises(ValueError, match="expected a ChatMessage"):
        async with store.reply("t", [{"role": "user"}]):
            raise AssertionError
    with pytest.raises(ValueError, match="replacing"):
        store.reply("t", [], replacing="a")
    with pytest.raises(ValueError, match="its role must be"):
        async with store.reply("t", [question()]) as reply:
            with pytest.raises(ValueError, match="not NoneType"):
                await reply.write(None)
            await reply.write("a\r\n\0\ud83d")
            await anyio.sleep(5)
            await reply.finish([ChatMessage(id="a", role="robot", content=[TextPart("a")])])
    assert await said(store) == ["q?", ("a\r\n\0\ufffd", "failed")]


@pytest.mark.parametrize("earlier", [0, 700])
async def test_it_costs_five_requests_a_second_at_most_and_less_as_it_grows(
    new_store, transport, earlier
):
    await new_store().save_history("t", numbered(earlier))
    times = []

    async def send(request):
        times.append(anyio.current_time())
        return await transport.send(request)

    store, rates = new_store(Via(send)), []
    async with store.reply("t", [*await store.load_context("t"), question()]) as reply:
        for token in ("word ", "", "x" * 100_000):
            await reply.write(token)
            times.clear()
            for _ in range(100):
                await reply.write(token[:5])
                await anyio.sleep(0.2)
            rates.append(len(times) / 20)
    assert max(rates) <= 5
    assert max(rates[1:]) < 0.7 * rates[0]
