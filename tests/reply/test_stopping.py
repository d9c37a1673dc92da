import anyio
import attrs
import pytest

from memorylayer_client import ChatMessage, TransportError
from tests.reply.support import killed_while_replying, question, said
from tests.support import Via, is_append, stored_rows, text_of

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("text", ["", "half", "long " * 40_000], ids=len)
async def test_a_stop_from_elsewhere_ends_a_silent_block_and_keeps_all_the_text(
    store, new_store, raw, text
):
    async with store.reply("t", [question()]) as reply:
        await reply.write(text)
        await anyio.sleep(11)
        await reply.write(text[:3])
        assert await new_store().stop_reply("t")
        await anyio.sleep(3)
        raise AssertionError
    assert reply.stopped
    assert await said(new_store()) == ["q?", (text + text[:3], "stopped")]
    assert reply.messages[0].meta == {"reply_status": "stopped"}
    assert len(stored_rows(raw, "t")) == 2
    assert not await store.stop_reply("t")
    assert not await store.stop_reply("unknown")


@pytest.mark.parametrize("finishes", [False, True])
async def test_a_stop_that_comes_just_before_the_end_counts(store, new_store, finishes):
    async with store.reply("t", [question()]) as reply:
        await reply.write("half")
        await new_store().stop_reply("t")
        if finishes:
            await reply.finish([ChatMessage.assistant("whole")])
            raise AssertionError
    assert reply.stopped
    assert await said(store) == ["q?", ("half", "stopped")]


async def test_the_next_turn_can_begin_while_a_stopped_reply_gains_its_end(store, new_store):
    other = new_store()
    async with store.reply("t", [question()]) as reply:
        await reply.write("half")
        await other.stop_reply("t")
        context = await other.load_context("t")
    async with other.reply("t", [*context, question("next")]) as reply:
        await reply.write("whole")
    assert await said(store) == ["q?", ("half", "stopped"), "next?", "whole"]


async def test_a_redaction_after_a_stop_is_not_undone(store, new_store):
    other = new_store()
    async with store.reply("t", [question()]) as reply:
        await reply.write("The code is 1234")
        await anyio.sleep(1)
        await other.stop_reply("t")
        stopped = (await other.load_history("t"))[-1]
        await other.update_message("t", attrs.evolve(stopped, content="The code is"))
    assert await said(store) == ["q?", ("The code is", "stopped")]


async def test_a_dead_workers_draft_can_be_stopped(store, new_store, transport):
    await killed_while_replying(new_store, transport, [question()], "half")
    await anyio.sleep(60)
    assert await store.stop_reply("t")
    assert await said(store) == ["q?", ("half", "stopped")]


ENDINGS = {
    "clear": (lambda store, _: store.delete_history("t"), []),
    "delete": (lambda store, _: store.delete_thread("t"), []),
    "remove": (lambda store, name: store.remove_messages("t", [name]), ["q?"]),
    "remove the question": (lambda store, _: store.remove_messages("t", ["q"]), []),
    "edit": (lambda store, _: store.replace_messages("t", ["q"], [question("x")]), ["x?"]),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("moment", ["between updates", "before an update", "before the last"])
async def test_a_removal_ends_the_block_and_keeps_nothing(
    new_store, transport, raw, ending, moment
):
    take_out, left = ENDINGS[ending]
    waiting = []

    async def send(request):
        if is_append(request) and waiting:
            await take_out(new_store(), waiting.pop())
        return await transport.send(request)

    async with new_store(Via(send)).reply("t", [question()]) as reply:
        await reply.write("secret")
        await anyio.sleep(1)
        if moment == "between updates":
            await take_out(new_store(), reply.id)
        else:
            waiting.append(reply.id)
        await reply.write("s")
        if moment != "before the last":
            await anyio.sleep(3)
            raise AssertionError
    assert (reply.stopped, reply.messages) == (True, [])
    assert await said(new_store()) == left
    if ending == "delete":
        assert await new_store().get_thread("t") is None
    else:
        assert [text for row in stored_rows(raw, "t") if (text := text_of(row))] == left


@pytest.mark.parametrize("is_first", [True, False])
async def test_a_stop_that_races_with_a_step_is_not_lost(new_store, transport, is_first):
    async def send(request):
        if is_append(request) and others:
            await others.pop()()
        return await transport.send(request)

    others, step = [], [ChatMessage.assistant("call")]
    writer, stopper = new_store(Via(send)), new_store(Via(send))
    async with writer.reply("t", [question()]) as reply:
        if is_first:
            others.append(lambda: stopper.stop_reply("t"))
            await reply.save_step(step)
        else:
            others.append(lambda: reply.save_step(step))
            assert await stopper.stop_reply("t")
            await anyio.sleep(3)
        raise AssertionError
    assert await said(new_store()) == ["q?", *["call"] * (not is_first), ("", "stopped")]


@pytest.mark.parametrize("method", ["finish", "save_step"])
async def test_whole_messages_that_were_given_up_on_cannot_land_after_a_stop(
    new_store, transport, method
):
    async def send(request):
        if is_append(request) and b"whole" in request.body and not late:
            late.append(request)
            await new_store().stop_reply("t")
            raise TransportError("timed out")
        return await transport.send(request)

    late = []
    async with new_store(Via(send)).reply("t", [question()]) as reply:
        await reply.write("half")
        await anyio.sleep(1)
        await getattr(reply, method)([ChatMessage.assistant("whole")])
    await transport.send(late[0])
    assert reply.stopped
    assert await said(new_store()) == ["q?", ("half", "stopped")]
    assert reply.messages == (await new_store().load_history("t"))[1:]
