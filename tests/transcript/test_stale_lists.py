"""A save writes only what its caller changed, from any reader, any Store and through JSON."""

import base64
import hashlib
import json
import pickle
import sqlite3
import struct
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import attrs
import pytest

from memorylayer_client import (
    Authority,
    ChatMessage,
    FeedbackPart,
    SaveResult,
    StaleHistoryError,
    ToolCallPart,
)
from memorylayer_client._core.ids import digest
from memorylayer_client._transcript.read import cache
from memorylayer_client.formats import from_ui_messages, to_ui_messages
from tests.support import append_raw, foreign_row, ids, is_write, numbered, stored_rows, texts

pytestmark = pytest.mark.anyio
both_editions = pytest.mark.both_editions


def through_json(messages):
    text = json.dumps([message.to_dict() for message in messages], sort_keys=True)
    return list(map(ChatMessage.from_dict, json.loads(text)))


def through_a_browser(messages):
    return from_ui_messages(json.loads(json.dumps(to_ui_messages(messages))))


@pytest.fixture(
    params=["its own messages", "own JSON", "the same Store", "another Store", "JSON", "a browser"]
)
async def worker(request, new_store, meter, anyio_backend):
    """A Store, and its list of the thread m1 to m3."""
    store, history = new_store(meter), numbered(3)
    if request.param == "its own messages":
        await store.save_history("t", history)
        return store, history
    await new_store().save_history("t", history)
    if request.param == "own JSON":  # Its maker has saved it and never loaded it.
        return store, through_json(history)
    history = await store.load_history("t")
    carry = {"JSON": through_json, "a browser": through_a_browser}.get(request.param, list)
    return store if request.param == "the same Store" else new_store(meter), carry(history)


def changed(history, text="mine"):
    return [history[0], attrs.evolve(history[1], content=text), *history[2:]]


async def redact(store):
    await store.update_message("t", ChatMessage.user("[redacted]", id="m2"))


@both_editions
@pytest.mark.parametrize("update", [None, False, True])
async def test_an_unchanged_message_leaves_a_redaction_alone(worker, new_store, seen, update):
    store, history = worker
    await redact(new_store())
    for turn in "ab":
        history += numbered(1, turn)
        assert await store.save_history("t", history, update=update) == SaveResult((f"{turn}1",))
    assert texts(await seen())[:3] == ["text 1", "[redacted]", "text 3"]


@both_editions
async def test_a_change_is_refused_unless_the_caller_says_what_to_do(worker, meter, seen):
    store, history = worker
    history = changed(history) + numbered(1, "n")
    meter.reset()
    with pytest.raises(ValueError, match=r"'m2'.*update=True.*update=False"):
        await store.save_history("t", history)
    assert not any(map(is_write, meter.requests))
    assert await store.save_history("t", history, update=False) == SaveResult(("n1",), ("m2",))
    for text in ("mine", "mine again", "text 2"):
        history = changed(history, text)
        assert await store.save_history("t", history, update=True) == SaveResult(updated=("m2",))
        assert await store.save_history("t", history) == SaveResult()
        assert await seen() == history


@both_editions
async def test_a_change_to_what_another_has_changed_is_stale(worker, new_store, meter, seen):
    store, history = worker
    await redact(new_store())
    history = changed(history) + numbered(1, "n")
    meter.reset()
    for update in (None, True):
        with pytest.raises(StaleHistoryError, match=r"'m2'.*update_message"):
            await store.save_history("t", history, update=update)
    assert not any(map(is_write, meter.requests))
    assert await store.save_history("t", history, update=False) == SaveResult(("n1",), ("m2",))
    assert texts(await seen())[1] == "[redacted]"


@both_editions
@pytest.mark.parametrize("by", ["this package", "a plain delete"])
async def test_a_removed_message_is_left_out(worker, new_store, raw, stored, by):
    store, history = worker
    if by == "this package":
        await new_store().remove_messages("t", ["m2"])
    else:
        [row] = [row for row in stored_rows(raw, "t") if row["message_index"] == 1]
        raw.delete(f"/v1/threads/t/messages/{row['id']}")
    result = await store.save_history("t", history + numbered(1, "n"))
    assert (result.appended, result.replaced) == (("n1",), ("m2",))
    assert await stored() == ["m1", "m3", "n1"]
    assert (await store.append_messages("t", history[1:2])).appended == ("m2",)
    assert await store.save_history("t", history[1:2]) == SaveResult()


@both_editions
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("how", ["delete_history", "delete_thread", "remove all", "begun again"])
async def test_a_conversation_that_is_gone_stays_gone(worker, new_store, stored, how, exclusive):
    (store, history), other = worker, new_store()
    if how == "remove all":
        await other.remove_messages("t", ids(history))
    else:
        await getattr(other, "delete_thread" if how == "begun again" else how)("t")
    since = numbered(3 * (how == "begun again"), "x")
    await other.append_messages("t", since)
    for _ in range(2):
        with pytest.raises(StaleHistoryError, match="append_messages"):
            await store.save_history("t", history + numbered(1, "n"), exclusive=exclusive)
        assert how == "delete_thread" or await stored() == ids(since)
        assert (await other.get_thread("t") is None) == (how == "delete_thread")


async def test_a_change_inside_a_dict_is_noticed(worker, seen):
    store, history = worker
    history += [ChatMessage.assistant(ToolCallPart(id="c", name="f", args={"a": []}), id="call")]
    for change in (lambda: history[0].meta.update(a=1), lambda: history[3].content[0].args.clear()):
        await store.save_history("t", history)
        change()
        with pytest.raises(ValueError, match="update=True"):
            await store.save_history("t", history)
        assert len((await store.save_history("t", history, update=True)).updated) == 1
        assert await seen() == history


async def test_every_reader_gives_the_same_revision(new_store, store):
    await store.save_history("t", numbered(2))
    async with aclosing(new_store().follow("t")) as events:
        followed = [(await anext(events)).message for _ in range(2)]
    lists = [
        await store.load_history("t"),
        await new_store().load_context("t"),
        await new_store().messages("t").collect(),
        pickle.loads(pickle.dumps(followed)),
    ]
    [revisions] = {tuple(message.revision for message in messages) for messages in lists}
    assert len(set(revisions)) == 2 and all(len(revision) < 50 for revision in revisions)
    await store.delete_history("t")
    for messages in lists:
        with pytest.raises(StaleHistoryError):
            await new_store().save_history("t", messages + numbered(1, "n"), exclusive=True)


async def test_a_revision_is_a_fixed_format(store, raw, workspace):
    def hashed(text):
        return hashlib.blake2b(text.encode(), digest_size=8).digest()

    def fields(message):
        packed = base64.urlsafe_b64decode(message.revision.removeprefix("mlv1_"))
        return struct.unpack(">8s8sHqiHB", packed)

    await store.save_history("t", made := numbered(2))
    time = datetime.fromisoformat(stored_rows(raw, "t")[1]["created_at"])
    place = (time - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1), 1
    check = hashed(digest(workspace, None, "t") + "m2")
    assert fields(made[1]) == (check, hashed("user\n6:text 2"), 1, *place, 0, 1)
    for change in ({"meta": {"a": 1}}, {"content": "new"}):
        await store.update_message("t", attrs.evolve(made[1], **change))
    loaded = await store.load_history("t")
    assert fields(loaded[1]) == (check, hashed("user\n3:new"), 1, *place, 1, 0)
    assert fields(through_a_browser(loaded)[1])[-1] == 2


async def test_a_revision_is_no_part_of_the_message(store, raw):
    await store.save_history("t", sent := numbered(1))
    [loaded] = await store.load_history("t")
    assert loaded == sent[0] and repr(loaded) == repr(sent[0])
    await store.save_history("copy", [loaded])
    assert loaded.revision not in json.dumps(stored_rows(raw, "copy"))


@pytest.mark.parametrize("revision", [3, "v2", "mlv1_", "mlv1_" + "_" * 40, "mlv1_é"])
async def test_what_is_no_revision_of_ours_means_nothing(store, seen, revision):
    message = ChatMessage.from_dict(numbered(1)[0].to_dict() | {"revision": revision})
    assert (await store.save_history("t", [message])).appended == ("m1",)
    if not str(revision).startswith("mlv1_"):
        assert (await seen())[0].to_dict()["revision"] == revision


async def test_a_revision_means_nothing_elsewhere(new_store, store, workspace):
    await store.save_history("t", numbered(1))
    [loaded] = await store.load_history("t")
    await store.delete_thread("t")
    bob = new_store(authority=Authority(grant_id="g", subject_id="bob"))
    for other, thread, message in [
        (store, "u", loaded),
        (store.using(workspace=f"{workspace}-2"), "t", loaded),
        (store, "t", attrs.evolve(loaded, id="renamed")),
        (bob, "t", loaded),
    ]:
        assert (await other.save_history(thread, [message])).appended == (message.id,)


@both_editions
@pytest.mark.parametrize("how", ["delete_history", "delete_thread", "remove_messages"])
@pytest.mark.parametrize("exclusive", [False, True])
async def test_a_prompt_and_a_greeting_open_a_thread_again(
    new_store, store, stored, how, exclusive
):
    opening = [ChatMessage.system("Be brief.", id="prompt"), ChatMessage.assistant("Hi", id="hi")]
    await store.save_history("other", opening)
    await store.save_history("t", old := opening + numbered(2), exclusive=exclusive)
    await getattr(new_store(), how)("t", *[ids(old)] * (how == "remove_messages"))
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", old, exclusive=exclusive)
    await store.save_history("t", opening + numbered(1, "n"), exclusive=exclusive)
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", old + numbered(1, "late"))
    assert await stored() == ["prompt", "hi", "n1"]


async def test_a_greeting_alone_opens_a_cleared_thread_but_not_a_loaded_one(store, stored):
    greeting = [ChatMessage.assistant("Hi", id="hi")]
    await store.save_history("t", greeting)
    loaded = await store.load_history("t")
    await store.delete_history("t")
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", loaded)
    assert (await store.save_history("t", greeting, exclusive=True)).appended == ("hi",)
    await store.remove_messages("t", ["hi"])
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", greeting)
    assert await stored() == []


async def test_a_prompt_that_was_removed_alone_stays_out(store, stored):
    history = [ChatMessage.system("Be brief.", id="prompt"), *numbered(1)]
    await store.save_history("t", history)
    await store.remove_messages("t", ["prompt"])
    assert (await store.save_history("t", history)).replaced == ("prompt",)
    await store.save_history("u", history)
    await store.remove_messages("u", ["m1"])
    assert (await store.save_history("u", history + numbered(1, "n"))).replaced == ("m1",)
    assert (await stored(), await stored("u")) == (["m1"], ["prompt", "n1"])


async def test_a_message_that_was_saved_before_an_update_of_it_is_unchanged(store, seen):
    await store.save_history("t", history := numbered(1))
    for number in range(6):
        await store.update_message("t", attrs.evolve(history[0], content=f"draft {number}"))
    assert await store.save_history("t", history, update=True) == SaveResult()
    assert texts(await seen()) == ["draft 5"]


@pytest.mark.sqlite_only("it sets the database back")
@pytest.mark.parametrize("written_since", [0, 4])
async def test_a_restored_database_is_not_taken_for_a_removal(
    worker, server, workspace, raw, stored, written_since
):
    store, history = worker
    with sqlite3.connect(server.database, timeout=30) as database:
        for query in (
            "DELETE FROM chat_messages WHERE message_index > 0 AND workspace_id = ?",
            "UPDATE chat_threads SET message_count = 1 WHERE workspace_id = ?",
        ):
            database.execute(query, (workspace,))
    database.close()
    since = ids(numbered(written_since, "x"))
    for name in since:
        append_raw(raw, "t", foreign_row(name))
    with pytest.raises(StaleHistoryError, match=r"restored from a backup.*append_messages"):
        await store.save_history("t", history + numbered(1, "n"))
    await store.append_messages("t", history + numbered(1, "n"))
    assert await stored() == ["m1", *since, "m2", "m3", "n1"]


def reply(*parts):
    return {"id": "a", "role": "assistant", "parts": list(parts)}


def call(name, state, **fields):
    return {"type": "tool-look", "toolCallId": name, "input": {}, "state": state, **fields}


async def test_a_browser_goes_through_several_approvals_on_one_revision(new_store, seen):
    def asked(name):
        return call(name, "approval-requested", approval={"id": name})

    def allowed(name, state="approval-responded", **fields):
        return call(name, state, approval={"id": name, "approved": True}, **fields)

    await new_store().save_history("t", from_ui_messages([reply(asked("1"))]))
    [shown] = to_ui_messages(await seen())
    first = allowed("1", "output-available", output="Seen")
    step, answer = {"type": "step-start"}, {"type": "text", "text": "Done."}

    async def save(*parts):
        posted = json.loads(json.dumps([shown | reply(*parts)]))
        return await new_store().save_history("t", from_ui_messages(posted), update=True)

    for parts in [[allowed("1")], [first, step, asked("2")], [first, step, allowed("2"), answer]]:
        assert (await save(*parts)).updated == ("a",)
    denied = call("2", "approval-responded", approval={"id": "2", "approved": False})
    with pytest.raises(StaleHistoryError):
        await save(first, step, denied, answer)


@pytest.mark.parametrize("moderated", [{"content": ["a"]}, {"meta": {"flagged": True}}])
async def test_going_on_with_a_message_does_not_undo_what_a_moderator_did(store, moderated):
    await store.save_history("t", [ChatMessage.assistant("a", "secret")])
    [loaded] = await store.load_history("t")
    await store.update_message("t", attrs.evolve(loaded, **moderated))
    with pytest.raises(StaleHistoryError):
        longer = attrs.evolve(loaded, content=["a", "secret", "more"])
        await store.save_history("t", [longer], update=True)


@both_editions
@pytest.mark.parametrize("exclusive", [False, True])
async def test_a_change_far_back_in_a_long_list_is_noticed(new_store, store, exclusive):
    await store.save_history("t", [ChatMessage.system("Be brief.", id="prompt"), *numbered(400)])
    context = await store.load_context("t", max_tokens=100)
    context[0].meta["version"] = 2
    for saver in (store, new_store()):
        with pytest.raises(ValueError, match="'prompt'"):
            await saver.save_history("t", context + numbered(1, "n"), exclusive=exclusive)


async def test_a_store_that_has_forgotten_a_thread_does_not_bring_it_back(monkeypatch, new_store):
    monkeypatch.setattr(cache, "_LEAST_BYTES", cache.CACHE_BYTES)
    store, history = new_store(), numbered(2)
    await store.save_history("t", history)
    await store.save_history("other", numbered(1))
    await new_store().delete_thread("t")
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", history)


async def test_a_question_that_is_made_anew_is_new_after_a_clear(store, stored):
    await store.save_history("t", [first := ChatMessage.user("Hello", id="job-1")])
    await store.delete_history("t")
    with pytest.raises(StaleHistoryError):
        await store.save_history("t", [first])
    await store.save_history("t", [ChatMessage.user("Hello", id="job-1")])
    assert await stored() == ["job-1"]


@both_editions
async def test_a_browsers_list_has_the_turn_until_something_that_it_shows_changes(store, new_store):
    call = ChatMessage.assistant("Wait", ToolCallPart(id="c", name="f"), id="call")
    result = ChatMessage.tool("c", "Done", name="f", meta={"cost": 1})
    await store.save_history("t", [*numbered(1), call, result, ChatMessage.assistant("So", id="a")])
    answer = ChatMessage.assistant("So far", id="a", meta={"cost": 2})
    await store.update_message("t", answer)
    unseen = [ChatMessage.system("A note"), ChatMessage.user(FeedbackPart(sentiment=1))]
    await store.append_messages("t", unseen)
    posted = through_a_browser(await store.load_history("t"))
    await store.update_message("t", attrs.evolve(answer, meta={"cost": 3}))
    saved = await new_store().save_history("t", posted + numbered(1, "n"), exclusive=True)
    assert saved.appended == ("n1",)

    with pytest.raises(StaleHistoryError, match="'n1' has been added"):
        await new_store().save_history("t", posted + numbered(1, "o"), exclusive=True)
    posted = through_a_browser(await store.load_history("t"))
    await store.update_message("t", attrs.evolve(answer, content="[redacted]"))
    with pytest.raises(StaleHistoryError, match="'a' is stored with other content"):
        await new_store().save_history("t", posted + numbered(1, "o"), exclusive=True)
