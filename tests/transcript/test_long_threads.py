"""What holds on a short thread holds on a long one, for a new Store and for a warm one."""

import json
import re

import attrs
import pytest

from memorylayer_client import (
    ChatMessage,
    MemoryLayerError,
    MessageRef,
    ToolCallPart,
    UnreadableMessageError,
)
from tests.support import (
    Killed,
    Via,
    append_raw,
    foreign_row,
    ids,
    numbered,
    stored_rows,
    texts,
)

pytestmark = [pytest.mark.anyio, pytest.mark.both_editions]

PROMPT = ChatMessage.system("Be brief.", id="prompt")


def chat(count, start=0):
    makers = ChatMessage.user, ChatMessage.assistant
    return [makers[n % 2](f"{n} " + "word " * 60, id=f"m{n}") for n in range(start, start + count)]


@pytest.fixture
def contexts(new_store, store):
    """The context that both a warm Store and a new one give."""

    async def load(**options):
        context = await store.load_context("t", **options)
        assert await new_store().load_context("t", **options) == context
        return context

    return load


@pytest.mark.parametrize("how", ["removed", "replaced"])
async def test_a_summary_goes_with_its_last_message(new_store, store, contexts, how):
    await store.save_history("t", [PROMPT, *chat(400)])
    await store.compact("t", "gist", through="m20")
    assert (await contexts(max_tokens=8000))[1].text == "gist"
    if how == "removed":
        await new_store().remove_messages("t", ["m20"])
    else:
        await new_store().replace_messages("t", ["m20"], chat(1, 400))
    assert "gist" not in texts(await contexts(max_tokens=8000))


async def test_a_summary_is_found_however_far_back(store, contexts):
    await store.save_history("t", [PROMPT, *chat(10)])
    await store.compact("t", "gist", through="m9")
    await store.append_messages("t", chat(700, 10))
    assert texts(await contexts(max_tokens=1000))[:2] == ["Be brief.", "gist"]


async def test_an_edit_of_a_removed_question_ends_the_context(new_store, store, contexts):
    edit = ChatMessage(id="edit", role="user", content="Again?", ref=MessageRef(edits_id="m400"))
    await store.save_history("t", [*chat(401), edit])
    await contexts(max_tokens=2000)
    await new_store().remove_messages("t", ["m400"])
    assert (await contexts(max_tokens=2000))[-1] == edit


@pytest.mark.parametrize("then", ["this package", "another client"])
async def test_an_update_that_was_never_tidied_shows_everywhere(
    transport, new_store, store, contexts, raw, then
):
    async def dies_at_its_delete(request):
        if request.method == "DELETE":
            raise Killed
        return await transport.send(request)

    await store.save_history("t", sent := [PROMPT, *chat(700)])
    await contexts(max_tokens=500)
    for number in (5, 0):
        sent[number] = attrs.evolve(sent[number], content="new")
        with pytest.raises(Killed):
            await new_store(Via(dies_at_its_delete)).update_message("t", sent[number])
    if then == "this package":
        await new_store().append_messages("t", chat(400, 700))
    else:
        append_raw(raw, "t", *map(foreign_row, ids(chat(400, 700))))
    for reader in (store, new_store()):
        assert (await reader.messages("t", page_size=20).page()).items == tuple(sent[:20])
    assert (await contexts(max_tokens=500))[0].text == "new"


async def test_scrolling_back_over_changed_messages_takes_few_requests(new_store, store, meter):
    async def scroll():
        meter.reset()
        reader, token, found = new_store(meter), None, []
        while token or not found:
            page = await reader.messages("t", page_size=50, newest_first=True).page(token)
            found, token = found + list(page.items), page.next_token
        return found[::-1], len(meter.requests)

    await store.save_history("t", sent := numbered(300))
    _, before = await scroll()
    changed = [attrs.evolve(message, meta={"read": True}) for message in sent]
    await store.save_history("t", changed, update=True)
    found, after = await scroll()
    assert found == changed and after <= before + 4


@pytest.mark.parametrize("words", [10, 60, 130])
async def test_a_trimmed_context_keeps_its_start_for_several_turns(store, contexts, words):
    def turn():
        return [ChatMessage.user("word " * words), ChatMessage.assistant("word " * words)]

    await store.save_history("t", [PROMPT, *(message for _ in range(110) for message in turn())])
    starts, sizes = [], []
    for _ in range(20):
        context = await contexts(max_tokens=4000)
        starts, sizes = [*starts, context[1].id], [*sizes, len(context)]
        await store.save_history("t", context + turn())
    assert len(set(starts)) <= 6 and min(sizes) > max(sizes) / 2


@pytest.mark.parametrize("newest_first", [False, True])
async def test_a_token_that_was_made_up_is_refused(new_store, store, meter, newest_first):
    await store.save_history("t", numbered(5))
    pager = new_store(meter).messages("t", page_size=2, newest_first=newest_first)
    fields = json.loads((await pager.page()).next_token)
    numbers = [name for name, value in fields.items() if type(value) is int]
    changes = [{name: value} for name in numbers for value in (10**9, -(10**9))]
    changes += [{"marked": [[1, 1]] * 5000}, {"time": "2026-01-01T00:00:00"}]
    meter.reset()
    for token in ["[" * 100_000, *(json.dumps(fields | change) for change in changes)]:
        with pytest.raises(ValueError, match="token"):
            await pager.page(token)
    assert not meter.requests


@pytest.mark.parametrize("batch", [100, 1100])
async def test_a_server_that_repeats_one_full_page_is_an_error(transport, new_store, raw, batch):
    async def ignores_the_offset(request):
        requests.append(request)
        query = tuple((name, value) for name, value in request.query if name != "offset")
        if query not in pages:
            pages[query] = await transport.send(attrs.evolve(request, query=query))
        return pages[query]

    for start in range(0, 1100, batch):
        append_raw(raw, "t", *map(foreign_row, ids(numbered(batch, f"{start}-"))))
    pages, requests = {}, []
    with pytest.raises(MemoryLayerError, match="repeat"):
        await new_store(Via(ignores_the_offset)).load_history("t", window=None)
    assert len(requests) < 400


async def test_a_batch_larger_than_a_page_is_read_whole(store, seen, raw):
    await store.save_history("t", numbered(3, "a"))
    append_raw(raw, "t", *map(foreign_row, ids(numbered(1700))))
    await store.append_messages("t", numbered(3, "z"))
    await store.remove_messages("t", ["m1000"])
    expected = ids(numbered(3, "a") + numbered(1700) + numbered(3, "z"))
    assert ids(await seen()) == [name for name in expected if name != "m1000"]


@pytest.mark.parametrize("call", ["load_context", "fork_thread", "load_history"])
async def test_the_advice_on_an_unreadable_row_can_be_followed(store, raw, call):
    await store.save_history("t", numbered(1))
    append_raw(raw, "t", {"role": "user", "content": [{"type": "tool_call", "data": {"name": 5}}]})
    with pytest.raises(UnreadableMessageError) as caught:
        await getattr(store, call)("t")
    [name] = re.findall(r"store\.remove_messages\('t', \['(.*?)'\]\)", str(caught.value))
    assert await store.remove_messages("t", [name]) == [name]
    assert await getattr(store, call)("t")


async def test_changing_a_loaded_message_changes_no_later_load(store):
    call = ChatMessage.assistant(ToolCallPart(id="c", name="f", args={"a": [1]}), meta={"k": [1]})
    await store.save_history("t", [call])
    expected = ChatMessage.from_dict(call.to_dict())
    for message in [call, *await store.load_history("t"), *await store.load_context("t")]:
        message.meta["k"].append(2)
        message.content[0].args["a"].append(2)
    assert await store.load_history("t") == [expected]


async def test_the_signpost_is_a_fixed_format(store, raw):
    await store.save_history("t", numbered(98))
    await store.update_message("t", ChatMessage.user("new", id="m7"))
    await store.append_messages("t", numbered(1, "n"))
    first, *_, last = rows = stored_rows(raw, "t")
    marks = [row["metadata"]["scitrera"].get("memorylayer_client_mark") for row in rows]
    assert sum("signpost" in mark for mark in marks) == 1
    signpost = [first["created_at"].replace("Z", "+00:00"), 6, False, False]
    assert marks[-1] == {
        "format": 1,
        "row": last["id"],
        "life": 0,
        "version": 0,
        "signpost": signpost,
        "seen": [rows[-2]["created_at"].replace("Z", "+00:00"), 99, 0],
    }


@pytest.mark.parametrize("writer", ["one Store", "a new one each time"])
@pytest.mark.parametrize("method", ["save_history", "append_messages"])
async def test_replicas_whose_clocks_differ_keep_the_order(
    postgresql, new_store, store, seen, method, writer
):
    sent = numbered(24)
    with postgresql.skewed(1.0):
        for end in range(2, 25, 2):
            messages = sent[0 if method == "save_history" else end - 2 : end]
            write = getattr(store if writer == "one Store" else new_store(), method)
            assert (await write("t", messages)).misplaced == ()
    assert await seen() == sent


async def test_a_prompt_that_has_left_is_not_taken_for_stored_after_a_load(new_store, store):
    await new_store().save_history("t", [PROMPT, *chat(700)])
    await store.load_context("t", max_tokens=500)
    await new_store().remove_messages("t", ["prompt"])
    history = await store.load_history("t")
    assert (await store.save_history("t", [PROMPT, *history])).replaced == ("prompt",)
