"""No late or stale write undoes a remove, a clear, a regenerate or a thread's delete."""

import hashlib
import json
from contextlib import aclosing

import anyio
import attrs
import pytest

from memorylayer_client import (
    ChatMessage,
    MessageAdded,
    MessageRemoved,
    Retry,
    SaveResult,
    StaleHistoryError,
    TransportError,
)
from memorylayer_client._transcript.rows.row import row_id
from memorylayer_client._transcript.write import loop, removals
from memorylayer_client.testing import FaultyTransport
from tests.conflicts import conflicts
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
    numbered,
    stored_ids,
    stored_rows,
    texts,
)

pytestmark = pytest.mark.anyio
both_editions = pytest.mark.both_editions

REMOVALS = {
    "remove": lambda store: store.remove_messages("t", ["n1", "n2"]),
    "remove all": lambda store: store.remove_messages("t", ["m1", "m2", "n1", "n2"]),
    "clear": lambda store: store.delete_history("t"),
    "delete": lambda store: store.delete_thread("t"),
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(loop, "PAUSE_SECONDS", 0.05)


def is_delete(request):
    return request.method == "DELETE"


def around(transport, when, before=None, after=None):
    """A transport on which something else happens around the first such request."""

    async def send(request):
        is_first = when(request) and not done
        done.extend([request] * is_first)
        if is_first and before:
            await before()
        response = await transport.send(request)
        if is_first and after:
            await after()
        return response

    done = []
    return Via(send)


def late_append(transport):
    return FaultyTransport(transport, script=["delay"], delay_by=100, when=is_append)


def marks(raw):
    return [row["metadata"]["scitrera"]["memorylayer_client_mark"] for row in stored_rows(raw, "t")]


@both_editions
@pytest.mark.parametrize("since", [0, 5])
@pytest.mark.parametrize("removal", REMOVALS)
async def test_an_append_that_lands_after_its_removal_stays_gone(
    transport, new_store, store, seen, stored, removal, since
):
    await store.save_history("t", numbered(2))
    late = late_append(transport)
    await new_store(late).append_messages("t", numbered(2, "n"))
    await REMOVALS[removal](store)
    await store.append_messages("t", numbered(since, "x"))
    await late.flush()
    expected = ids(numbered(2 * (removal == "remove")) + numbered(since, "x"))
    assert ids(await seen()) == ids(await new_store().load_context("t")) == expected
    await new_store().append_messages("t", numbered(1, "y"))
    assert await stored() == [*expected, "y1"]


@both_editions
@pytest.mark.parametrize("removal", ["remove all", "clear"])
async def test_a_threads_first_append_stays_gone_too(transport, new_store, store, seen, removal):
    late = late_append(transport)
    await new_store(late).save_history("t", numbered(2, "n"))
    await REMOVALS[removal](store)
    await late.flush()
    assert await seen() == []


@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("is_answered", [False, True])
async def test_a_call_does_not_send_again_what_was_removed_under_it(
    transport, new_store, store, seen, removal, is_answered
):
    async def remove():
        await REMOVALS[removal](store)
        if not is_answered:
            raise TransportError("the reply is lost")

    await store.save_history("t", history := numbered(2))
    worker = new_store(around(transport, is_append, after=remove))
    if is_answered and removal == "delete":
        save = worker.save_history("t", await store.load_history("t") + numbered(2, "n"))
    else:
        save = worker.append_messages("t", numbered(2, "n"))
    if removal == "delete" or (removal == "clear" and not is_answered):
        with pytest.raises(StaleHistoryError, match="append_messages"):
            await save
    else:
        assert (await save).replaced == ("n1", "n2")
    assert await seen() == (history if removal == "remove" else [])


@both_editions
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("removal", ["clear", "delete"])
async def test_a_new_message_from_a_store_that_missed_the_removal_is_stored(
    new_store, store, stored, removal, verify
):
    worker = new_store(verify=verify, retry=ONCE)
    await worker.append_messages("t", numbered(2))
    await REMOVALS[removal](store)
    assert await worker.append_messages("t", numbered(1, "x")) == SaveResult(("x1",))
    assert await stored() == ["x1"]
    assert removal == "clear" or (await store.get_thread("t")).message_count == 1


async def test_a_stale_turn_is_never_shown_and_spares_a_new_conversation(
    transport, new_store, store, seen, stored
):
    async def begin_again():
        assert await seen() == []
        await new_store().append_messages("t", numbered(1, "x"))

    await store.save_history("t", numbered(2))
    worker = new_store(around(transport, is_append, after=begin_again))
    history = await worker.load_history("t")
    await store.delete_thread("t")
    with pytest.raises(StaleHistoryError):
        await worker.save_history("t", history + numbered(2, "n"))
    assert await stored() == ["x1"]


async def test_a_writer_waits_for_the_delete_of_a_thread_that_a_stale_turn_made(
    transport, new_store, store, stored, monkeypatch
):
    async def begin_again():
        tasks.start_soon(
            new_store(around(transport, bool, after=has_read)).append_messages, "t", new
        )
        await read.wait()

    async def has_read():
        read.set()

    monkeypatch.setattr(loop, "PAUSE_SECONDS", 1)
    await store.save_history("t", numbered(2))
    worker, new, read = (
        new_store(around(transport, is_delete, before=begin_again)),
        numbered(1, "x"),
        anyio.Event(),
    )
    history = await worker.load_history("t")
    await store.delete_thread("t")
    async with anyio.create_task_group() as tasks:
        with pytest.raises(StaleHistoryError):
            await worker.save_history("t", history + numbered(1, "n"))
    assert await stored() == ["x1"]
    assert (await store.get_thread("t")).message_count == 1


@both_editions
async def test_a_clear_is_whole_for_every_reader_and_any_write_finishes_it(
    transport, new_store, store, seen, raw, stored
):
    async def send_and_look():
        assert await seen() == await new_store().load_context("t") == []
        append_raw(raw, "t", foreign_row("go"))
        raise Killed

    await store.save_history("t", [ChatMessage.system("Be brief."), *numbered(300)])
    with pytest.raises(Killed):
        await new_store(around(transport, is_delete, after=send_and_look)).delete_history("t")
    assert ids(await seen()) == ids(await store.load_context("t", max_tokens=99)) == ["go"]
    await new_store().append_messages("t", numbered(1))
    assert await stored() == ["go", "m1"]


@both_editions
async def test_a_clear_takes_all_that_was_sent_before_its_mark(
    transport, new_store, store, raw, stored
):
    async def chat():
        for message in numbered(3, "before"):
            await store.append_messages("t", [message])
        append_raw(raw, "t", foreign_row("go"))

    async def go_on():
        await new_store().append_messages("t", numbered(1, "after"))

    await store.save_history("t", numbered(2))
    await new_store(around(transport, is_append, chat, go_on)).delete_history("t")
    assert await stored() == ["after1"]


@both_editions
async def test_a_clear_that_lands_again_takes_nothing_more(transport, new_store, store, raw, seen):
    await store.save_history("t", numbered(2))
    late = late_append(transport)
    await new_store(late).delete_history("t")
    await store.save_history("t", numbered(1))
    append_raw(raw, "t", foreign_row("go"))
    await late.flush()
    assert ids(await seen()) == ["m1", "go"]


async def test_a_late_delete_of_a_cleared_row_spares_the_message_stored_anew(
    transport, new_store, store, stored
):
    await store.save_history("t", numbered(1))
    late = FaultyTransport(transport, script=["delay"], delay_by=100, when=is_delete)
    await new_store(late).delete_history("t")
    await new_store().save_history("t", numbered(1))
    await late.flush()
    assert await stored() == ["m1"]


async def test_clearing_nothing_writes_nothing(store, raw):
    await store.delete_history("t")
    assert await store.get_thread("t") is None
    await store.save_history("t", numbered(1))
    await store.remove_messages("t", ["m1"])
    await store.delete_history("t")
    rows = stored_rows(raw, "t")
    await store.delete_history("t")
    assert stored_rows(raw, "t") == rows
    assert (await store.save_history("t", numbered(1))).appended == ("m1",)


async def test_tombstones_are_a_fixed_format(store, raw, workspace):
    await store.save_history("t", numbered(1))
    time = stored_rows(raw, "t")[0]["created_at"].replace("Z", "+00:00")
    await store.remove_messages("t", ["m1"])
    [row], [mark] = stored_rows(raw, "t"), marks(raw)
    assert (row["role"], row["content"][0]["data"]) == (
        "system",
        {"kind": "memorylayer_client.removed"},
    )
    usual = {"format": 1, "life": 0, "version": 0, "tombstone": True}
    own = {"row": row["id"], "seen": [time, 1, 0], "retires": {"m1": [0, 0]}, "removed": ["m1"]}
    assert mark == usual | own
    await store.delete_history("t")
    cleared = [row["created_at"].replace("Z", "+00:00"), 2]
    name = row_id(workspace, "t", ["clear", *cleared])
    assert marks(raw) == [usual | {"row": name, "seen": [*cleared, 0], "cleared": cleared}]
    assert stored_rows(raw, "t")[0]["content"][0]["data"] == {"kind": "memorylayer_client.cleared"}
    await store.append_messages("t", numbered(1))
    [mark] = marks(raw)
    assert mark["cleared"] == cleared and mark["row"] == "mlr1_" + digest_of(
        [workspace, "t", "m1", cleared]
    )


def digest_of(parts):
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]


@both_editions
async def test_none_of_a_thousand_edited_away_comes_back(new_store, store, stored):
    await store.save_history("t", old := numbered(1000))
    await store.replace_messages("t", ids(old), numbered(2, "n"))
    await store.replace_messages("t", ["n2"], numbered(1, "o"))
    result = await new_store().save_history("t", [*numbered(1, "n"), *numbered(1000)])
    assert (result.appended, result.replaced) == ((), tuple(ids(old)))
    assert await stored() == ["n1", "o1"]


async def test_marks_that_outgrow_a_row_stay_on_tombstones(
    new_store, store, seen, raw, monkeypatch
):
    monkeypatch.setattr(removals, "MARK_BYTES", 1000)
    await store.save_history("t", numbered(130))
    assert await store.remove_messages("t", ids(numbered(130))[2:]) == ids(numbered(130))[2:]
    await store.remove_messages("t", ["m2"])
    assert (await new_store().save_history("t", numbered(131))).appended == ("m131",)
    assert ids(await seen()) == ["m1", "m131"]
    assert 3 < len(marks(raw)) < 7 and all(len(m.get("retires", ())) < 50 for m in marks(raw))


@pytest.mark.parametrize("last", ["large", "not through the spec"])
async def test_a_row_that_should_not_be_written_again_carries_no_mark(store, raw, stored, last):
    await store.save_history("t", numbered(1))
    if last == "large":
        await store.append_messages("t", [ChatMessage.user("x" * 300_000)])
    else:
        append_raw(raw, "t", {"role": "user", "content": "official"})
    kept = stored_rows(raw, "t")[-1]
    await store.remove_messages("t", ["m1"])
    assert stored_rows(raw, "t")[:-1] == [kept]
    await store.append_messages("t", numbered(1, "n"))
    assert (await stored())[1:] == ["n1"] and marks_of_the_last(raw) == {"m1": [0, 0]}


def marks_of_the_last(raw):
    return stored_rows(raw, "t")[-1]["metadata"]["scitrera"]["memorylayer_client_mark"]["retires"]


@both_editions
@pytest.mark.parametrize("how", ["remove", "replace"])
async def test_an_id_can_be_appended_anew_far_from_its_mark(new_store, store, seen, how):
    await store.save_history("t", numbered(2))
    await store.replace_messages("t", ["m2"], numbered(how == "replace", "r"))
    for turn in range(20):
        await store.append_messages("t", numbered(1, f"x{turn}-"))
    assert (await new_store().append_messages("t", numbered(2)[1:])).appended == ("m2",)
    await new_store().update_message("t", ChatMessage.user("changed", id="m2"))
    assert texts(await seen())[-1] == "changed"
    assert await new_store().remove_messages("t", ["m2"]) == ["m2"]
    assert "m2" not in ids(await seen())


@both_editions
@pytest.mark.parametrize("before", [0, 2])
async def test_of_racing_removals_one_reports_it(new_store, store, before):
    await store.save_history("t", numbered(before + 1))
    name = f"m{before + 1}"
    results = await gather(*[new_store().remove_messages("t", [name]) for _ in range(5)])
    assert sorted(results) == [[], [], [], [], [name]]


async def wins(store, old, new):
    try:
        await store.replace_messages("t", old, new)
    except StaleHistoryError:
        return False
    return True


@both_editions
async def test_a_regenerate_has_one_winner_whose_repeat_succeeds(new_store, store, stored):
    await store.save_history("t", numbered(2))
    old = ["m2"]
    for race in range(3):
        answers = [numbered(2, f"{tab}{race}-") for tab in "abcd"]
        won = await gather(*[wins(new_store(), old, answer) for answer in answers])
        assert sum(won) == 1
        assert [await wins(new_store(), old, answer) for answer in answers] == won
        old = ids(answers[won.index(True)])
        assert await stored() == ["m1", *old]


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("rival", ["regenerates", "then updates", "edits", "keeps the id"])
async def test_a_regenerate_and_a_rival_do_not_both_win(
    transport, new_store, store, stored, rival, moment
):
    async def overtake():
        old = ["m2"] if rival in ("regenerates", "then updates") else ["m1", "m2"]
        new = [ChatMessage.user("theirs", id="m1" if rival == "keeps the id" else "x")]
        assert await wins(store, old, new) == (moment == "before")
        if rival == "then updates" and moment == "before":
            await store.update_message("t", attrs.evolve(new[0], content="frees the row id"))
        expected.extend([name for name in ["m1"] if name not in old] + ids(new))

    await store.save_history("t", numbered(2))
    slow, expected = new_store(around(transport, is_append, **{moment: overtake})), []
    assert await wins(slow, ["m2"], numbered(2, "n")) == (moment == "after")
    assert await stored() == (expected if moment == "before" else ["m1", "n1", "n2"])


@both_editions
@pytest.mark.parametrize("moment", ["before the call", "during it"])
async def test_a_regenerate_stands_before_the_next_question(
    transport, new_store, store, seen, moment
):
    async def ask():
        await store.append_messages("t", numbered(1, "q"))

    await store.save_history("t", numbered(2))
    if moment == "before the call":
        await ask()
    await new_store(around(transport, is_append, ask)).replace_messages(
        "t", ["m2"], numbered(2, "n")
    )
    await store.replace_messages("t", ["n1"], numbered(3, "o"))
    assert ids(await seen()) == ["m1", "o1", "o2", "o3", "n2", "q1"]


@both_editions
@pytest.mark.parametrize("moment", ["before the call", "during it"])
@pytest.mark.parametrize("removal", REMOVALS)
async def test_a_regenerate_of_what_has_gone_stores_nothing(
    transport, new_store, store, seen, raw, removal, moment
):
    await store.save_history("t", numbered(2) + numbered(2, "n"))
    if moment == "before the call":
        await REMOVALS[removal](store)
    tab = new_store(around(transport, is_append, lambda: REMOVALS[removal](store)))
    with pytest.raises(StaleHistoryError, match="'n2' is no longer in it"):
        await tab.replace_messages("t", ["n2"], [ChatMessage.assistant("again")])
    assert await seen() == await store.load_history("t")
    assert ids(await seen()) == (["m1", "m2"] if removal == "remove" else [])
    if removal == "delete":
        assert await store.get_thread("t") is None
    else:
        assert "again" not in json.dumps(stored_rows(raw, "t"))


CHANGES = {
    "remove": lambda store, old: store.remove_messages("t", [old.id]),
    "replace": lambda store, old: store.replace_messages("t", [old.id], numbered(1, "n")),
    "update": lambda store, old: store.update_message("t", attrs.evolve(old, content="new")),
    "save": lambda store, old: store.save_history(
        "t", [attrs.evolve(old, content="new")], update=True, exclusive=False
    ),
}


@both_editions
@pytest.mark.parametrize("change", CHANGES)
async def test_a_summary_goes_with_what_it_covers(new_store, store, raw, change):
    await store.save_history("t", numbered(250))
    history = await store.load_history("t", window=None)
    for text, through in [("early", "m2"), ("secret", "m3"), ("more secret", "m100")]:
        await store.compact("t", text, through=through)
    await store.update_message("t", attrs.evolve(history[2], meta={"pinned": True}))
    await CHANGES[change](new_store(), history[100])
    stale = await store.load_context("t")
    assert texts(stale)[0] == "more secret"
    await CHANGES[change](new_store(), (await store.load_history("t", window=None))[2])
    await new_store().save_history("t", stale)
    assert texts(await new_store().load_context("t"))[0] == "early"
    assert "secret" not in json.dumps(stored_rows(raw, "t"))


async def test_a_summary_stays_when_an_earlier_summary_goes(store, seen):
    await store.save_history("t", numbered(1))
    first = await store.compact("t", "first", through="m1")
    await store.append_messages("t", numbered(1, "n"))
    await store.compact("t", "second", through="n1")
    await store.remove_messages("t", [first.id])
    assert texts(await seen()) == ["text 1", "text 1", "second"]


@pytest.mark.parametrize("first", ["the summary", "the change"])
@pytest.mark.parametrize("change", CHANGES)
async def test_a_summary_that_crosses_a_change_goes_too(
    transport, new_store, store, raw, change, first
):
    await store.save_history("t", numbered(3))
    old, *_ = await store.load_history("t")
    if first == "the change":
        slow = new_store(around(transport, is_append, lambda: CHANGES[change](store, old)))
        with pytest.raises(StaleHistoryError, match="the summary covers"):
            await slow.compact("t", "secret", through="m2")
    else:
        slow = around(transport, is_append, lambda: store.compact("t", "secret", through="m2"))
        await CHANGES[change](new_store(slow), old)
    assert "secret" not in json.dumps(stored_rows(raw, "t"))


@pytest.mark.parametrize("change", CHANGES)
async def test_a_summary_outlasts_a_change_to_a_later_message(transport, new_store, store, change):
    await store.save_history("t", numbered(3))
    *_, old = await store.load_history("t")
    slow = new_store(around(transport, is_append, lambda: CHANGES[change](store, old)))
    summary = await slow.compact("t", "gist", through="m2")
    assert (await store.load_context("t"))[0] == summary


async def test_a_killed_update_leaves_no_summary_of_the_old_text(transport, new_store, store):
    await store.save_history("t", numbered(2))
    await store.compact("t", "secret", through="m1")
    large = [ChatMessage.user("x" * 200_000, id=name) for name in ("m1", "m2")]
    with pytest.raises(Killed):
        await new_store(dying(transport, 2, is_about_rows)).save_history("t", large, update=True)
    assert ids(await store.load_history("t")) == ["m1", "m2"]


@pytest.mark.sqlite_only("it rolls back")
async def test_nothing_is_lost_or_brought_back_beside_conflicts(server, new_store, raw):
    store, history = new_store(retry=Retry()), []
    with conflicts(server.url):
        for turn in range(100):
            history += numbered(2, f"{turn}-")
            await store.save_history("t", history)
            if turn % 10 == 9:
                await store.remove_messages("t", [history.pop(-3).id])
    assert await new_store().load_history("t") == history
    assert sorted(stored_ids(raw, "t")) == sorted(ids(history))


@both_editions
async def test_reads_stop_at_a_clear_that_is_still_being_tidied(transport, new_store, store, meter):
    async def die():
        raise Killed

    await store.save_history("t", numbered(1100))
    warm = new_store(meter)
    await warm.load_history("t", window=None)
    with pytest.raises(Killed):
        await new_store(around(transport, is_delete, after=die)).delete_history("t")
    for reader in (lambda: warm, lambda: new_store(meter)):
        for read in (
            lambda one: one.load_history("t", window=None),
            lambda one: one.load_context("t"),
            lambda one: one.messages("t").collect(),
            lambda one: one.messages("t", newest_first=True).collect(),
        ):
            meter.reset()
            assert await read(reader()) == [] and len(meter.requests) <= 8
    await warm.append_messages("t", numbered(1))
    assert (await store.get_thread("t")).message_count == 1102


async def test_a_follower_gets_an_edit_that_begins_before_its_window(new_store, store):
    await store.save_history("t", numbered(30))
    shown = {}
    async with aclosing(new_store(window=5).follow("t", interval=0.01)) as events:
        with anyio.fail_after(20):
            while "n2" not in shown:
                event = await anext(events)
                if isinstance(event, MessageRemoved):
                    del shown[event.message_id]
                else:
                    shown[event.message.id] = None
                if isinstance(event, MessageAdded) and event.message.id == "m30":
                    await store.replace_messages("t", ids(numbered(30))[3:], numbered(2, "n"))
    assert list(shown) == ["n1", "n2"]


async def test_a_stale_edit_and_resend_undoes_no_redaction(new_store, store, seen):
    await store.save_history("t", numbered(2))
    question, _ = await store.load_history("t")
    await new_store().update_message("t", ChatMessage.user("[redacted]", id="m1"))
    with pytest.raises(StaleHistoryError, match="updated since"):
        await store.replace_messages("t", ["m1", "m2"], [attrs.evolve(question, content="more")])
    for _ in range(2):
        await store.replace_messages("t", ["m1", "m2"], [question, *numbered(1, "n", "answer")])
    assert texts(await seen()) == ["[redacted]", "answer 1"]
