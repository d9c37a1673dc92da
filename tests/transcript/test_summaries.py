"""A summary is stored only if the messages that it was made from are still as they were."""

import attrs
import pytest

from memorylayer_client import ChatMessage, MessageRef, StaleHistoryError
from tests.support import ids, numbered, stored_rows, texts

pytestmark = pytest.mark.anyio

CHANGES = {
    "removed": lambda store: store.remove_messages("t", ["m2"]),
    "redacted": lambda store: store.update_message("t", ChatMessage.user("[redacted]", id="m2")),
    "replaced": lambda store: store.replace_messages("t", ["m2"], numbered(1, "n")),
}


@pytest.mark.both_editions
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("by_id", [False, True])
async def test_a_change_while_the_model_writes_refuses_the_summary(
    store, new_store, raw, change, by_id
):
    await new_store().save_history("t", numbered(4))
    context = await store.load_context("t")
    await CHANGES[change](new_store() if by_id else store)
    how = {"through": "m4"} if by_id else {"covering": context}
    with pytest.raises(StaleHistoryError, match="'m2'"):
        await (store if by_id else new_store()).compact("t", "secret", **how)
    assert "secret" not in str(stored_rows(raw, "t"))

    context = await store.load_context("t")
    await store.compact("t", "gist", **({"through": "m4"} if by_id else {"covering": context}))
    assert texts(await store.load_context("t")) == ["gist"]


async def test_a_plain_delete_while_the_model_writes_refuses_the_summary(store, raw):
    await store.save_history("t", made := numbered(3))
    raw.delete(f"/v1/threads/t/messages/{stored_rows(raw, 't')[1]['id']}")
    with pytest.raises(StaleHistoryError, match="'m2'"):
        await store.compact("t", "secret", covering=made)


async def test_a_summary_of_a_summary_that_has_gone_is_refused(store):
    await store.save_history("t", numbered(4))
    await store.compact("t", "secret", through="m2")
    context = await store.load_context("t")
    await store.remove_messages("t", ["m1"])
    with pytest.raises(StaleHistoryError):
        await store.compact("t", "more of the secret", covering=context)


@pytest.mark.parametrize("by_id", [False, True])
async def test_other_changes_leave_the_summary_alone(store, new_store, by_id):
    await store.save_history("t", numbered(5))
    old, other = (await store.load_context("t"))[:3], new_store()
    await other.update_message("t", attrs.evolve(old[0], meta={"pinned": True}))
    await other.remove_messages("t", ["m4", "m5"])
    await other.append_messages("t", numbered(1, "n"))
    shortened = [ChatMessage.system("Sum this up."), attrs.evolve(old[0], content="t…"), *old[1:]]
    await store.compact("t", "gist", **({"through": "m3"} if by_id else {"covering": shortened}))
    assert ids(await store.load_context("t"))[1:] == ["n1"]


async def test_an_edit_or_a_summary_covers_only_as_far_as_it_stands_in_the_context(store):
    edit = attrs.evolve(ChatMessage.user("edited", id="e"), ref=MessageRef(edits_id="m2"))
    await store.save_history("t", [*numbered(3), edit])
    for text, size in [("first", 2), ("second", 1)]:
        await store.compact("t", text, covering=(await store.load_context("t"))[:size])
        assert texts(await store.load_context("t")) == [text, "text 3"]


async def test_a_summary_reads_no_further_back_for_the_threads_opening(store, new_store, meter):
    await store.save_history("t", [ChatMessage.system("Be brief."), *numbered(400)])
    context = await store.load_context("t", max_tokens=100)
    await new_store(meter).compact("t", "gist", covering=context)
    assert sum(int(dict(one.query).get("limit", 0)) for one in meter.requests) < 400


@pytest.mark.parametrize(
    "how", [{}, {"covering": []}, {"covering": ["m1"]}, {"covering": numbered(1), "through": "m1"}]
)
async def test_a_summary_needs_one_way_to_say_what_it_covers(store, how):
    with pytest.raises(ValueError, match=r"covering|ChatMessage"):
        await store.compact("t", "gist", **how)
