import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorylayer_client import (
    ChatMessage,
    FeedbackPart,
    ImagePart,
    MessageRef,
    SaveResult,
    StaleHistoryError,
    ToolCallPart,
    UnreadableMessageError,
)
from memorylayer_client._transcript.read.selection import select
from tests.support import append_raw, gather, ids, texts

pytestmark = pytest.mark.anyio

PROMPT = ChatMessage.system("Be brief.", id="prompt")


def turns(count, start=1):
    return [
        make(f"{name}{n}", id=f"{name}{n}")
        for n in range(start, start + count)
        for name, make in (("u", ChatMessage.user), ("a", ChatMessage.assistant))
    ]


def exchange(name):
    call = ChatMessage.assistant(ToolCallPart(id=name, name="f"), id=f"call-{name}")
    return [call, ChatMessage.tool(name, 1, id=f"result-{name}")]


def one_each(_message):
    return 1


@pytest.fixture
def fitted(new_store):
    async def load(budget):
        return ids(await new_store().load_context("t", max_tokens=budget, count_tokens=one_each))

    return load


async def test_the_context_is_the_opening_the_latest_summary_and_the_rest(store):
    await store.save_history("t", [PROMPT, *turns(3)])
    assert await store.load_context("t") == await store.load_history("t")
    await store.compact("t", "first", through="a1")
    latest = await store.compact("t", "second", through="a2")
    assert (latest.role, latest.meta) == ("system", {"summary_through": "a2"})
    assert texts(await store.load_context("t")) == ["Be brief.", "second", "u3", "a3"]
    assert len(await store.load_history("t")) == 9
    assert await store.load_context("absent") == []


async def test_compacting_is_safe_to_repeat_and_needs_its_message(new_store, store):
    await store.save_history("t", turns(2))
    await gather(*[new_store().compact("t", "A", through="a1") for _ in range(3)])
    for text in "ABA":
        await store.compact("t", text, through="a1")
    assert texts(await store.load_history("t"))[4:] == list("ABA")
    with pytest.raises(StaleHistoryError, match="no message 'nope'"):
        await store.compact("t", "gist", through="nope")


async def test_a_summary_of_a_replaced_message_is_not_used(store):
    await store.save_history("t", turns(2))
    await store.compact("t", "about u2", through="a2")
    await store.replace_messages("t", ["u2", "a2"], turns(1, 3))
    assert ids(await store.load_context("t")) == ["u1", "a1", "u3", "a3"]


@pytest.mark.parametrize("saver", ["same", "new"])
@pytest.mark.parametrize("last", ["a summary of everything", "an edit of the last message"])
async def test_a_context_that_does_not_show_the_last_message_has_its_turn(
    new_store, store, meter, saver, last
):
    await store.save_history("t", [PROMPT, *turns(20)])
    if last == "a summary of everything":
        await store.compact("t", "gist", through="a20")
    else:
        edit = ChatMessage(id="e", role="assistant", content="gist", ref=MessageRef(edits_id="a20"))
        await store.append_messages("t", [edit])
    context = await store.load_context("t", max_tokens=3, count_tokens=one_each)
    assert texts(context) in (["Be brief.", "gist"], ["Be brief.", "u20", "gist"])
    store = store if saver == "same" else new_store(meter)
    result = await store.save_history("t", context + turns(1, 21), exclusive=True)
    assert result == SaveResult(("u21", "a21"))
    assert len(meter.requests) <= 4
    with pytest.raises(StaleHistoryError, match="'u21' has been added"):
        await store.save_history("t", context + turns(1, 22), exclusive=True)


async def test_a_summary_leaves_a_call_whose_result_follows(store):
    await store.save_history("t", [*turns(1), *turns(1, 2)[:1], *exchange("x"), *exchange("y")])
    await store.compact("t", "gist", through="call-y")
    assert ids(await store.load_context("t"))[1:] == ["call-y", "result-y"]


async def test_the_oldest_are_left_out_and_it_opens_on_a_users_turn(store, fitted):
    await store.save_history("t", [PROMPT, *turns(4)])
    assert await fitted(5) == await fitted(6) == ["prompt", "u3", "a3", "u4", "a4"]


async def test_a_greeting_before_the_first_question_stays_while_it_fits(store, fitted):
    await store.save_history("t", sent := [PROMPT, ChatMessage.assistant("Refund?"), *turns(1)])
    assert await fitted(None) == await fitted(4) == ids(sent)
    assert await fitted(3) == ["prompt", "u1", "a1"]


async def test_a_long_tool_loop_keeps_its_task(store, fitted, caplog):
    feedback = ChatMessage.user(FeedbackPart(sentiment=1), id="like")
    steps = [message for n in range(80) for message in exchange(str(n))]
    await store.save_history("t", [PROMPT, *turns(2)[:3], feedback, *steps])
    assert await fitted(7) == ["prompt", "u2", *ids(steps[-4:])]
    assert "max_tokens" not in caplog.text
    assert await fitted(1) == ["prompt", "u2", *ids(steps[-2:])]
    assert "has 4 tokens, and max_tokens is 1" in caplog.text


async def test_the_estimate_counts_bytes_and_takes_an_image_at_a_flat_rate(store):
    image = ChatMessage.user(ImagePart(data_uri="data:image/png;base64," + "A" * 300_000))
    await store.save_history("t", [ChatMessage.user("я" * 150), image])
    assert len(await store.load_context("t", max_tokens=1504 + 104)) == 2
    assert len(await store.load_context("t", max_tokens=1504 + 103)) == 1


async def test_another_writers_edits_stand_in_for_what_they_edit(store):
    def edit(name, target):
        return ChatMessage(id=name, role="user", content=name, ref=MessageRef(edits_id=target))

    await store.save_history("t", [*turns(2), edit("e1", "u1"), edit("e2", "e1"), edit("e3", "u2")])
    context = await store.load_context("t")
    assert texts(context) == ["e2", "a1", "e3", "a2"]
    result = await store.save_history("t", context + turns(1, 3), exclusive=True)
    assert result == SaveResult(("u3", "a3"))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("saver", ["same", "new"])
async def test_saving_a_context_stores_only_what_is_new(new_store, meter, saver, exclusive):
    other, store = new_store(), new_store(meter)
    await other.save_history("t", [PROMPT, *turns(150)])
    await other.compact("t", "gist", through="a148")
    context = await store.load_context("t")
    assert texts(context) == ["Be brief.", "gist", "u149", "a149", "u150", "a150"]
    store = store if saver == "same" else new_store(meter)
    meter.reset()
    result = await store.save_history("t", context + turns(1, 151), exclusive=exclusive)
    assert result == SaveResult(("u151", "a151"))
    assert len(meter.requests) <= (3 if exclusive else 2 if saver == "same" else 6)


async def test_an_opening_that_was_updated_long_ago_is_found(store, new_store, fitted):
    await store.save_history("t", [PROMPT, *turns(10)])
    await store.update_message("t", attrs.evolve(PROMPT, content="Be kind."))
    await store.append_messages("t", turns(300, 11))
    context = await new_store().load_context("t", max_tokens=3, count_tokens=one_each)
    assert texts(context) == ["Be kind.", "u310", "a310"]


async def test_a_store_searches_for_what_left_the_opening_only_once(new_store, store, meter):
    await store.save_history("t", [PROMPT, *turns(10)])
    await store.update_message("t", attrs.evolve(PROMPT, content="Be kind."))
    await store.remove_messages("t", ["u1"])
    await store.append_messages("t", turns(350, 11))
    metered, sizes = new_store(meter), []
    for _ in range(3):
        context = await metered.load_context("t", max_tokens=3, count_tokens=one_each)
        assert texts(context) == ["Be kind.", "u360", "a360"]
        sizes.append(meter.bytes)
        meter.reset()
    assert max(sizes[1:]) < sizes[0] * 0.6


async def test_an_unreadable_row_in_the_context_is_an_error(store, raw):
    await store.save_history("t", turns(1))
    append_raw(raw, "t", {"role": "user", "content": [{"type": "tool_call", "data": {"name": 5}}]})
    with pytest.raises(UnreadableMessageError):
        await store.load_context("t")
    await store.append_messages("t", turns(2, 2))
    await store.compact("t", "gist", through="a2")
    assert texts(await store.load_context("t")) == ["gist", "u3", "a3"]


@given(st.lists(st.sampled_from("uacrs"), max_size=25), st.integers(1, 25), st.data())
def test_any_selection_keeps_the_rules(kinds, budget, data):
    thread, pending = [PROMPT, ChatMessage.user("u", id="first")], []
    for n, kind in enumerate(kinds):
        if kind == "c":
            pending.append(str(n))
            thread.append(exchange(str(n))[0])
        elif kind == "r" and pending:
            thread.append(exchange(pending.pop(0))[1])
        elif kind == "s":
            meta = {"summary_through": data.draw(st.sampled_from(ids(thread)))}
            thread.append(ChatMessage.system("s", id=f"s{n}", meta=meta))
        else:
            thread.append((ChatMessage.user if kind == "u" else ChatMessage.assistant)("x"))
    positions = {name: n for n, name in enumerate(ids(thread))}
    chosen, least = (
        select(thread[:1], thread[1:], positions, size, one_each, whole=True).messages
        for size in (budget, 1)
    )
    assert chosen[0] is PROMPT and chosen[1].role in ("user", "system")
    asked = [message for message in thread if message.role == "user"][-1]
    through = chosen[1].meta.get("summary_through", "prompt")
    assert asked in chosen or thread.index(asked) <= ids(thread).index(through)
    assert len(chosen) <= max(budget, len(least))
    for name in ids(thread):
        if name.startswith("result-"):
            assert (name in ids(chosen)) == (name.replace("result", "call") in ids(chosen))
    said = [message for message in chosen if message.role != "system"]
    assert said == [message for message in thread if message in said]
