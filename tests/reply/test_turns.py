from datetime import datetime

import anyio
import pytest

from memorylayer_client import ChatMessage, StaleHistoryError
from memorylayer_client._messages import unfinished
from tests.reply.support import Plug, killed_while_replying, question, said
from tests.support import gather, numbered, stored_ids, texts

pytestmark = pytest.mark.anyio


async def answer(store, context, text, **options):
    """Return whether it got the turn."""
    try:
        async with store.reply("t", context, **options) as reply:
            await anyio.sleep(0.3)
            await reply.write(text)
            await anyio.sleep(5)
    except StaleHistoryError:
        return False
    return True


async def answered(store):
    await store.save_history("t", [question(), ChatMessage.assistant("old", id="a")])
    return await store.load_context("t")


async def test_of_racing_replies_one_gets_the_turn(store, new_store):
    await store.save_history("t", [question()])
    context = await store.load_context("t")
    won = await gather(*(answer(new_store(), context, str(n)) for n in range(4)))
    assert await said(store) == ["q?", *(str(n) for n in range(4) if won[n])]
    assert sum(won) == 1
    assert not await answer(store, context, "late")


async def test_a_silent_reply_keeps_its_turn_also_behind_a_later_question(store, new_store):
    other = new_store()
    async with store.reply("t", [question()]) as reply:
        await anyio.sleep(40)
        assert not await answer(other, await other.load_context("t"), "rival")
        await other.append_messages("t", [question("next")])
        context = await other.load_context("t")
        assert not await answer(other, context, "rival")
        with pytest.raises(StaleHistoryError, match="still being written"):
            await other.save_history("t", [*context, question("x")], exclusive=True)
        await reply.write("first")
    assert not await answer(store, context, "without the first answer")
    assert await answer(other, await other.load_context("t"), "second")
    assert await said(store) == ["q?", "first", "next?", "second"]


@pytest.mark.parametrize("source", ["the job", "load_context", "load_history"])
async def test_a_job_that_is_delivered_again_at_once_takes_the_draft_over(
    store, new_store, transport, raw, source
):
    context = [question()]
    name = await killed_while_replying(new_store, transport, context, "half")
    draft = (await store.load_history("t"))[-1]
    context = context if source == "the job" else await getattr(store, source)("t")
    assert await answer(new_store(), context, "whole")
    assert datetime.fromisoformat(draft.meta["reply_expires_at"]) < unfinished.now()
    assert await said(store) == ["q?", "whole"]
    assert stored_ids(raw, "t") == ["q", name]


async def test_of_racing_takeovers_one_wins_and_the_first_writer_stops(store, new_store, transport):
    plug, context = Plug(transport), [question()]
    async with new_store(plug).reply("t", context) as reply:
        await reply.write("zombie")
        plug.is_out = True
        won = await gather(*(answer(new_store(), context, "whole") for _ in range(3)))
        plug.is_out = False
        await anyio.sleep(3)
    assert (sum(won), reply.stopped) == (1, True)
    assert await said(store) == ["q?", "whole"]


async def test_a_conversation_goes_on_past_an_abandoned_draft(store, new_store, transport):
    await killed_while_replying(new_store, transport, [question()], "half")
    await anyio.sleep(15)
    await store.save_history("t", [*await store.load_context("t"), question("x")], exclusive=True)
    assert await answer(store, await store.load_context("t"), "whole")
    assert not await store.stop_reply("t")
    assert await said(store) == ["q?", ("half", "streaming"), "x?", "whole"]
    assert texts(await store.load_context("t")) == ["q?", "x?", "whole"]


@pytest.mark.parametrize("method", ["delete_history", "delete_thread"])
@pytest.mark.parametrize("replacing", [[], ["a"]])
async def test_no_reply_begins_in_a_thread_that_has_been_emptied(store, method, replacing):
    context = await answered(store)
    await getattr(store, method)("t")
    assert not await answer(store, context, "new", replacing=replacing)
    assert await said(store) == []


@pytest.mark.parametrize("later", [0, 300])
async def test_of_racing_regenerates_one_wins_and_stands_in_the_old_place(
    store, new_store, raw, later
):
    context = await answered(store)
    await store.append_messages("t", numbered(later))
    won = await gather(*(answer(new_store(), context, "new", replacing=["a"]) for _ in range(3)))
    assert sum(won) == 1
    assert await said(new_store()) == ["q?", "new", *texts(numbered(later))]
    assert len(stored_ids(raw, "t")) == later + 2
    assert not await answer(store, context[:1], "late", replacing=["a"])


@pytest.mark.parametrize("ending", ["error", "stop", "nothing"])
async def test_the_old_answer_stays_if_the_model_says_nothing(store, new_store, ending):
    context = await answered(store)
    with pytest.raises(KeyError) if ending == "error" else anyio.fail_after(20):
        async with store.reply("t", context[:1], replacing=["a"]):
            await anyio.sleep(7)
            if ending == "error":
                raise KeyError
            if ending == "stop":
                await new_store().stop_reply("t")
    assert await said(new_store()) == ["q?", "old"]
    assert await answer(store, context[:1], "new", replacing=["a"])
    assert await said(new_store()) == ["q?", "new"]


async def test_a_regenerate_can_end_before_its_first_update(store):
    context = await answered(store)
    async with store.reply("t", context, replacing=["a"]) as reply:
        await reply.write("quick")
    assert await said(store) == ["q?", "quick"]
    async with store.reply("t", context[:1], replacing=[reply.id]) as reply:
        await reply.finish([ChatMessage.assistant("whole")])
    assert await said(store) == ["q?", "whole"]


async def test_a_regenerate_gives_way_to_a_replacement_that_came_before_its_text(store, new_store):
    context = await answered(store)
    async with store.reply("t", context, replacing=["a"]) as reply:
        await new_store().replace_messages("t", ["a"], [ChatMessage.assistant("theirs")])
        await reply.write("ours")
        await anyio.sleep(3)
    assert reply.stopped
    assert await said(store) == ["q?", "theirs"]


async def test_of_racing_edits_one_question_is_stored_and_answered(store, new_store):
    await answered(store)
    edits = [answer(new_store(), [question(n)], n, replacing=["q", "a"]) for n in "xy"]
    won = await gather(*edits)
    assert await said(store) == (["x?", "x"] if won[0] else ["y?", "y"])
    assert sum(won) == 1


@pytest.mark.parametrize("text", ["", "half"])
@pytest.mark.parametrize("edits", [False, True])
async def test_a_regenerate_that_is_delivered_again_takes_over(
    store, new_store, transport, text, edits
):
    context = await answered(store)
    context, old = ([question("x")], ["q", "a"]) if edits else (context[:1], ["a"])
    await killed_while_replying(new_store, transport, context, text, replacing=old)
    assert await answer(new_store(), context, "new", replacing=old)
    assert await said(store) == [context[0].text, "new"]


async def test_an_edit_leaves_no_answer_to_the_old_question(store, new_store, transport):
    await answered(store)
    assert not await answer(store, [question("x")], "x", replacing=["q"])
    await killed_while_replying(new_store, transport, [question("y")], "y", replacing=["q", "a"])
    assert await answer(store, [question("z")], "z", replacing=["y"])
    assert await said(store) == ["z?", "z"]


@pytest.mark.parametrize("old", [["q", "a"], ["q"]])
async def test_an_edit_may_keep_the_questions_id(store, new_store, old):
    await answered(store)
    await store.remove_messages("t", {"a"} - set(old))
    edits = [answer(new_store(), [ChatMessage.user(n, id="q")], n, replacing=old) for n in "xy"]
    won = await gather(*edits)
    assert await said(store) == (["x", "x"] if won[0] else ["y", "y"])
    assert sum(won) == 1
    same, last = await store.load_context("t")
    assert await answer(store, [same], "again", replacing=["q", last.id])
    assert await said(store) == [same.text, "again"]


async def test_a_reply_does_not_take_the_place_of_a_question_or_a_summary(store):
    context = await answered(store)
    summary = await store.compact("t", "summary", through="a")
    for old in (["q", "a"], [summary.id]):
        with pytest.raises(ValueError, match="end the context with the new one"):
            await answer(store, context, "new", replacing=old)
    assert await said(store) == ["q?", "old", "summary"]


async def test_an_old_question_that_is_sent_again_is_not_answered_again(store):
    await answered(store)
    assert not await answer(store, [*(await store.load_context("t"))[1:], question()], "again")
    assert await said(store) == ["q?", "old"]


async def test_a_tool_loop_keeps_its_turn_and_can_be_stopped_between_steps(store, new_store, raw):
    context, other = await answered(store), new_store()
    async with store.reply("t", context, replacing=["a"]) as reply:
        await reply.save_step([ChatMessage.assistant("call", id="c")])
        await other.append_messages("t", [question("next")])
        assert not await answer(other, await other.load_context("t"), "rival")
        await reply.write("one")
        await reply.save_step([ChatMessage.assistant(reply.text)])
        await reply.write("two")
        assert await other.stop_reply("t")
        await anyio.sleep(3)
        raise AssertionError
    assert await said(other) == ["q?", "call", "one", ("two", "stopped"), "next?"]
    assert texts(reply.messages) == ["call", "one", "two"]
    assert len(stored_ids(raw, "t")) == 5
