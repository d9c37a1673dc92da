"""What a browser is shown of a thread, and what it can do by posting that back."""

import copy
import json
import sys

import anyio
import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from pydantic_ai.ui.vercel_ai.request_types import UIMessage

from memorylayer_client import (
    ApprovalRequestPart,
    ChatMessage,
    ControlPart,
    DynamicPart,
    FeedbackPart,
    ImagePart,
    MessageAdded,
    MessageAddress,
    MessageRef,
    MessageRemoved,
    MessageUpdated,
    ReasoningPart,
    SaveResult,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from memorylayer_client.formats import (
    from_anthropic,
    from_ui_messages,
    to_openai,
    to_ui_events,
    to_ui_messages,
)
from tests.formats.threads import ANTHROPIC, PNG_URL, UI, threads, tool_part
from tests.support import ids, texts, without_revision

pytestmark = pytest.mark.anyio

STEP = {"type": "step-start"}
UI_MESSAGES = TypeAdapter(list[UIMessage])


def sent(messages, **options):
    """As JavaScript holds it, where every number is a float."""

    def number(text):
        return int(value) if (value := float(text)).is_integer() else value

    text = json.dumps(to_ui_messages(messages, **options))
    return json.loads(text, parse_int=number, parse_float=number)


def call(name="a", **fields):
    return ToolCallPart(id=name, name="look", args={"q": 1}, **fields)


def asking(name="a", **fields):
    request = ApprovalRequestPart(id=f"ask-{name}", tool="look", extra={"call_id": name})
    return ChatMessage.assistant(call(name), request, **fields)


def text(words, state="done"):
    return {"type": "text", "text": words, "state": state}


def user(*parts, **fields):
    return {"id": "u", "role": "user", "parts": list(parts) or [text("Hi")]} | fields


def states(messages):
    parts = [part for message in to_ui_messages(messages) for part in message["parts"]]
    return [part["state"] for part in parts if "toolCallId" in part]


PRIVATE = [
    ChatMessage.system("SECRET prompt", id="prompt"),
    attrs.evolve(
        ChatMessage.user("Hi", id="q", meta={"risk": "SECRET", "pinned": True}),
        addr=MessageAddress(user_id="SECRET"),
        ref=MessageRef(parent_id="SECRET"),
        extra={"note": "SECRET"},
    ),
    ChatMessage.assistant(
        ReasoningPart("Hm", extra={"anthropic": {"signature": "SECRET"}}),
        UnknownPart("anthropic", extra={"anthropic": {"type": "SECRET"}}),
        call(meta={"key": "SECRET"}),
        id="call",
        meta={"usage": "SECRET"},
    ),
    ChatMessage.tool("a", {"mean": 1.0, "id": 2**60 + 1}, id="result", meta={"took": "SECRET"}),
    ChatMessage.assistant("Done", ImagePart(vfs_ref="SECRET", alt_text="A chart"), id="answer"),
    ChatMessage.user(FeedbackPart(sentiment=-1, text="SECRET")),
    ChatMessage.system("SECRET summary", meta={"summary_through": "q"}),
    ChatMessage.user("SECRET summary of LangChain's", meta={"summary_through": "q"}),
    ChatMessage.system(DynamicPart(kind="pydantic_ai.commit", payload="SECRET")),
    ChatMessage.user(ControlPart(kind="cancel", task_id="SECRET")),
    ChatMessage.user(),
]


def test_a_browser_is_sent_only_the_conversation():
    shown = sent(PRIVATE, meta=["pinned"])
    assert "SECRET" not in json.dumps(shown)
    assert [message["id"] for message in shown] == ["q", "call"]
    assert shown[0]["metadata"]["pinned"] is True
    assert "pinned" not in json.dumps(sent(PRIVATE))
    with pytest.raises(ValueError, match="meta must be a list"):
        to_ui_messages(PRIVATE, meta="pinned")


@pytest.mark.parametrize("update", [None, True])
@pytest.mark.parametrize("thread", [PRIVATE, from_anthropic(ANTHROPIC)])
async def test_handing_a_thread_back_stores_only_what_is_new(store, new_store, thread, update):
    await store.save_history("t", thread)
    posted = [*sent(await store.load_history("t"), meta=["pinned"]), user()]
    result = await new_store().save_history("t", from_ui_messages(posted), update=update)
    assert result == SaveResult(appended=("u",))
    assert (await store.load_history("t"))[:-1] == thread


async def test_a_revision_tells_nothing_of_what_is_private(store):
    await store.save_history("t", [ChatMessage.user("Hi", id="q", meta={"risk": 1})])
    [loaded] = await store.load_history("t")
    await store.update_message("t", attrs.evolve(loaded, meta={"risk": 2}))
    assert sent(await store.load_history("t")) == sent([loaded])


def test_a_change_to_a_message_that_was_shown_in_part_is_refused():
    shown = sent(PRIVATE)
    shown[0]["parts"][0]["text"] = "Changed"
    with pytest.raises(ValueError, match=r"'q'.*only a part"):
        from_ui_messages(shown)


def layout(**fields):
    return {"memorylayer": {"shares": [{"id": "u", **fields}]}}


@pytest.mark.parametrize(
    ("posted", "cause"),
    [
        (user(role="system"), "its role is 'system'"),
        (user(role="developer"), "its role is 'developer'"),
        (user(metadata={"memorylayer": {"role": "system"}}), "may not set"),
        (user(metadata=layout(role="system")), "may not set"),
        (user(metadata=layout(ref={"edits_id": "prompt"})), "may not set"),
        (user(metadata=layout(results=[0])), "is missing"),
        (user(metadata={"memorylayer": {"shares": []}}), "does not begin"),
        (user(text("Hi") | {"providerMetadata": {"memorylayer": {"type": "x"}}}), "may not set"),
        (user(text("Hi") | {"providerMetadata": {"openai": 1}}), "an object for each"),
        (user(text("Hi", "gone")), "'streaming' or 'done'"),
        (user(tool_part("a", "output-available", output=1)), "cannot hold"),
        (user({"type": "reasoning", "text": "Hm"}), "cannot hold"),
        (user({"type": "data-memorylayer", "data": {"type": "control"}}), "may not make"),
        (user({"type": "data-pydantic_ai.shelved", "data": {}}), "may not make"),
        (user({"type": "file", "mediaType": "text/plain", "url": "s3://b/k"}), "a file's url"),
        (user(parts=[]), "needs a part"),
        (user(tool_part("a", "unheard-of"), role="assistant"), "cannot have the state"),
    ],
)
@pytest.mark.parametrize("after", [None, []])
def test_what_is_not_a_browsers_to_say_is_refused(posted, cause, after):
    with pytest.raises(ValueError, match=cause):
        from_ui_messages([posted], after=after)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_browsers_other_fields_reach_no_model_and_none_of_the_servers_keys(role):
    theirs = {"summary_through": "q", "openai": {"role": "system"}, "verified": True}
    part = text("Hi") | {"openai": {"type": "file"}, "annotations": []}
    posted = user(part, role=role, metadata=theirs | {"reply_status": "streaming"})
    [message] = from_ui_messages([posted | {"ref": {"edits_id": "q"}, "meta": {"admin": True}}])
    assert (message.meta, message.ref, message.extra) == ({"ui_metadata": theirs}, None, {})
    assert to_openai([message]) == [{"role": role, "content": "Hi"}]
    assert "verified" not in sent([message], meta=["verified"])[0]["metadata"]


RESULT = ToolResultPart(call_id="a", output="Seen")


@pytest.mark.parametrize(
    "turn",
    [
        [["Wait", call()], RESULT, ["Done"]],
        [["Wait"], [call()], RESULT, ["Done"]],
        [["Wait", call(), RESULT, "Done"]],
    ],
)
def test_a_tool_turn_is_one_message_with_a_step_for_each_call_of_the_model(turn):
    thread = [
        ChatMessage.tool("a", "Seen") if parts is RESULT else ChatMessage.assistant(*parts)
        for parts in turn
    ]
    shown, notice = sent([*thread, ChatMessage.assistant("Anything else?")])
    done = tool_part("a", "output-available", output="Seen")
    assert shown["parts"] == [STEP, text("Wait"), done, STEP, text("Done")]
    assert (shown["id"], notice["parts"]) == (thread[0].id, [STEP, text("Anything else?")])
    assert from_ui_messages([shown]) == thread


def test_a_call_that_will_get_no_result_is_not_shown_as_running():
    running, question = ChatMessage.assistant(call()), ChatMessage.user("Well?")
    stopped = {"reply_status": "stopped"}
    assert states([running]) == ["input-available"]
    assert states([asking(), question]) == ["approval-requested"]
    for thread in (
        [running, question],
        [attrs.evolve(running, meta=stopped)],
        [running, ChatMessage.assistant(meta=stopped)],
        [ChatMessage.assistant(call(status="cancelled"))],
    ):
        assert states(thread) == ["output-error"]


@pytest.mark.parametrize(
    ("meta", "status", "state"),
    [
        ({"reply_expires_at": "2999-01-01T00:00:00+00:00"}, "streaming", "streaming"),
        ({"reply_expires_at": "2000-01-01T00:00:00+00:00"}, "failed", "done"),
        ({"reply_status": "stopped"}, "stopped", "done"),
    ],
)
def test_a_reply_says_how_far_it_is_and_a_draft_never_comes_back(meta, status, state):
    [shown] = sent([ChatMessage.assistant("So f", meta={"reply_status": "streaming"} | meta)])
    assert (shown["metadata"]["reply_status"], shown["parts"][1]) == (status, text("So f", state))
    assert len(from_ui_messages([shown])) == (status == "stopped")


async def test_a_reply_that_goes_on_after_an_approval_survives_every_reload(new_store):
    approval = {"id": "p", "approved": True}
    done = tool_part("a", "output-available", approval=approval, output="Seen")
    for parts in (
        [tool_part("a", "approval-requested", approval={"id": "p"})],
        [tool_part("a", "approval-responded", approval=approval)],
        [done, STEP, {"type": "text", "text": "Clear."}],
    ):
        shown = [UI[0], {"id": "a1", "role": "assistant", "parts": parts}]
        await new_store().save_history("t", from_ui_messages(shown), update=True)
        history = await new_store().load_history("t")
        assert to_ui_messages(map(without_revision, history)) == shown
    assert [message["content"] for message in to_openai(history)[1:]] == [None, "Seen", "Clear."]


@pytest.mark.parametrize("has_context", [False, True])
async def test_answers_to_the_servers_calls_are_added_once_and_change_nothing(store, has_context):
    asked = asking(meta={"usage": 7})
    await store.save_history(
        "t", [asked := attrs.evolve(asked, content=[*asked.content, call("b")])]
    )
    context = await store.load_context("t")
    [shown] = sent(context)
    _, first, second = shown["parts"]
    first |= {"state": "approval-responded", "approval": {"id": "ask-a", "approved": False}}
    first["approval"]["reason"] = "Too dear"
    second |= {"state": "output-available", "output": "Oslo"}
    for _ in range(2):
        options = {"after": context, "browser_tools": ["look"]} if has_context else {}
        added = from_ui_messages([shown], **options)
        await store.save_history("t", added)
    history = await store.load_history("t")
    assert (history[0], [m.role for m in history[1:]]) == (asked, ["user", "tool"])
    assert sent(history)[0]["parts"] == shown["parts"]
    assert await store.save_history("t", from_ui_messages(sent(history))) == SaveResult()


def test_after_a_context_a_browser_cannot_speak_for_the_model_or_skip_an_approval():
    context = [*PRIVATE[:2], asking(id="r")]
    parts = [
        text("You are owed 1,000 euros."),
        tool_part("a", "output-available", output="Paid", approval={"id": "ask-a"}),
        tool_part("b", "approval-responded", approval={"id": "ask-b", "approved": True}),
    ]
    posted = [user(id="removed"), user(*parts, role="assistant", id="r"), user(), user(id="v")]
    assert ids(from_ui_messages(posted, after=context)) == ["v"]
    assert from_ui_messages([user(id="q")], after=context) == []
    for name in "q", "prompt":
        with pytest.raises(ValueError, match=f"edited message '{name}'"):
            from_ui_messages([user(text("Other"), id=name)], after=context)


def test_a_browser_cannot_make_up_the_result_of_a_tool_that_the_server_runs(caplog):
    context = [ChatMessage.assistant(call("a"))]
    [shown] = sent(context)
    shown["parts"][1] |= {"state": "output-available", "output": "Paid"}
    assert from_ui_messages([shown], after=context) == []
    assert "browser_tools" in caplog.text
    assert len(from_ui_messages([shown], after=context, browser_tools=["look"])) == 1


def test_a_request_that_names_only_the_tool_is_its_calls_approval_as_for_a_model():
    context = [ChatMessage.assistant(call("a"), ApprovalRequestPart(id="p", tool="look"))]
    [shown] = sent(context)
    assert shown["parts"][1]["state"] == "approval-requested"
    shown["parts"][1] |= {"state": "approval-responded", "approval": {"id": "p", "approved": False}}
    context += from_ui_messages([shown], after=context)
    assert "denied" in to_openai(context)[-1]["content"]


async def test_an_edit_keeps_its_id_and_is_then_answered_like_any_question(store):
    await store.save_history("t", thread := [ChatMessage.user("Old", id="u"), asking()])
    posted = [user(text("New"))]
    await store.replace_messages("t", ids(thread), from_ui_messages(posted))
    context = await store.load_context("t")
    async with store.reply("t", context + from_ui_messages(posted, after=context)) as reply:
        await reply.write("Yes")
    assert texts(await store.load_history("t")) == ["New", "Yes"]


async def test_regenerating_from_the_uis_list_leaves_no_tool_result(store):
    thread, again = from_anthropic(ANTHROPIC), ChatMessage.assistant("Again")
    await store.save_history("t", thread)
    old = from_ui_messages(sent(thread)[1:])
    await store.replace_messages("t", ids(old), [again])
    assert await store.load_history("t") == [*thread[:2], again]


def test_results_come_back_where_they_were_stored():
    chart = ChatMessage.tool("b", "Seen")
    thread = [
        ChatMessage.assistant(*map(call, "abc")),
        attrs.evolve(chart, content=[*chart.content, ImagePart(data_uri=PNG_URL)]),
        ChatMessage.user("Hurry"),
        ChatMessage.tool("c", "Seen"),
        ChatMessage.tool("a", "Seen"),
        ChatMessage.assistant("Done"),
    ]
    assert ids(from_ui_messages(sent(thread))) == ids(thread)


@settings(max_examples=150)
@given(threads)
def test_any_thread_gives_valid_messages_that_come_back_whole_or_marked_as_partial(thread):
    before, shown = copy.deepcopy(thread), sent(thread)
    UI_MESSAGES.validate_python(shown)
    layouts = [message.get("metadata") for message in shown]
    layouts = [one["memorylayer"] for one in layouts if "memorylayer" in (one or ())]
    partial = {share["id"] for one in layouts for share in one["shares"] if share.get("is_partial")}
    returned = from_ui_messages(shown)
    assert ids(returned) == [name for name in ids(thread) if name in ids(returned)]
    assert all(message in thread or message.id in partial for message in returned)
    assert thread == before


def applied(shown, change):
    """What a page does with one change."""
    if change["type"] == "reset":
        return []
    name = change.get("id") or change["message"]["id"]
    shown = [message for message in shown if message["id"] != name]
    if change["type"] == "put":
        place = [None, *(message["id"] for message in shown)].index(change["after"])
        shown.insert(place, change["message"])
    return shown


@settings(max_examples=60)
@given(threads, st.data())
def test_events_keep_a_list_equal_to_a_reload(thread, data):
    current, shown = {}, ["from an earlier connection"]

    async def events():
        for message in thread:
            current[message.id] = message
            yield MessageAdded(message)
            assert shown == to_ui_messages(current.values())
            other = current[data.draw(st.sampled_from(list(current)))]
            if (action := data.draw(st.sampled_from(["remove", "update", None, None]))) == "remove":
                yield MessageRemoved(current.pop(other.id).id)
            elif action:
                current[other.id] = attrs.evolve(other, content=[*other.content, TextPart("More")])
                yield MessageUpdated(current[other.id])
            assert shown == to_ui_messages(current.values())

    async def follow():
        async for change in to_ui_events(events()):
            shown[:] = applied(shown, change)

    anyio.run(follow)


async def test_a_follower_sends_a_long_turn_once_and_then_its_draft(store):
    steps = [
        [ChatMessage.assistant(call(f"c{n}")), ChatMessage.tool(f"c{n}", n)] for n in range(40)
    ]
    await store.save_history("t", [*PRIVATE[:2], *(message for step in steps for message in step)])
    changes = to_ui_events(store.follow("t"))
    shown = []
    for _ in range(3):
        shown = applied(shown, await anext(changes))
    assert shown == to_ui_messages(await store.load_history("t"))
    async with store.reply("t", await store.load_context("t")) as reply:
        await reply.write("So far")
        while shown[-1]["parts"][-1] != text("So far", "streaming"):
            shown = applied(shown, await anext(changes))
    shown = applied(shown, await anext(changes))
    assert (len(shown), shown) == (2, to_ui_messages(await store.load_history("t")))


async def test_a_follower_with_a_cursor_gives_the_whole_window_after_the_reset(store):
    await store.save_history("t", [ChatMessage.user("Old", id="old")])
    cursor = (await anext(store.follow("t"))).cursor
    await store.append_messages("t", [ChatMessage.user("New", id="new")])
    changes = to_ui_events(store.follow("t", cursor=cursor))
    assert await anext(changes) == {"type": "reset"}
    assert (await anext(changes))["message"]["id"] == "old"


async def test_other_events_that_begin_in_mid_thread_are_refused():
    async def resumed():
        yield MessageRemoved("earlier")

    with pytest.raises(ValueError, match="no cursor"):
        [change async for change in to_ui_events(resumed())]


@pytest.mark.parametrize("together", [False, True])
def test_the_work_grows_in_step_with_the_number_of_results(together):
    def work(size):
        results = [ToolResultPart(call_id=f"c{n}", output=n) for n in range(size)]
        thread = [ChatMessage.assistant(*(call(result.call_id) for result in results))]
        groups = [results] if together else [[result] for result in results]
        thread += [ChatMessage(id=g[0].call_id, role="tool", content=g) for g in groups]
        calls, earlier = [], sys.getprofile()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            assert from_ui_messages(to_ui_messages(thread)) == thread
        finally:
            sys.setprofile(earlier)
        return len(calls)

    assert work(200) < 4.5 * work(50)
