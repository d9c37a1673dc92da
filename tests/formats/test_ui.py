import attrs
import pytest

from memorylayer_client import ChatMessage, ImagePart, TextPart, ToolCallPart
from memorylayer_client.formats import from_anthropic, from_ui_messages, to_openai, to_ui_messages
from tests.formats.threads import ANTHROPIC, PNG_URL, UI, tool_part
from tests.support import without_revision

pytestmark = pytest.mark.anyio


async def test_a_reply_that_goes_on_after_an_approval_survives_every_reload(new_store):
    approval = {"id": "p", "approved": True}
    done = tool_part("a", "output-available", approval=approval, output="Seen")
    for parts in (
        [tool_part("a", "approval-requested", approval={"id": "p"})],
        [tool_part("a", "approval-responded", approval=approval)],
        [done, {"type": "step-start"}, {"type": "text", "text": "Clear."}],
    ):
        shown = [UI[0], {"id": "a1", "role": "assistant", "parts": parts}]
        await new_store().save_history("t", from_ui_messages(shown), update=True)
        history = await new_store().load_history("t")
        assert to_ui_messages(map(without_revision, history)) == shown
    assert [message["content"] for message in to_openai(history)[1:]] == [None, "Seen", "Clear."]


async def test_handing_back_a_thread_that_a_backend_wrote_changes_nothing(store):
    thread = from_anthropic(ANTHROPIC)
    await store.save_history("t", thread)
    result = await store.save_history("t", from_ui_messages(to_ui_messages(thread)), update=True)
    assert (result.appended, result.updated, result.misplaced) == ((), (), ())
    assert await store.load_history("t") == thread


async def test_regenerating_from_the_uis_list_leaves_no_tool_result(store):
    thread, again = from_anthropic(ANTHROPIC), ChatMessage.assistant("Again")
    await store.save_history("t", thread)
    old = from_ui_messages(to_ui_messages(thread)[2:])
    await store.replace_messages("t", [message.id for message in old], [again])
    assert await store.load_history("t") == [*thread[:2], again]


@pytest.mark.parametrize("extra", [ImagePart(data_uri=PNG_URL), TextPart("More")])
@pytest.mark.parametrize("fuller", ["a", "b", "ac"])
def test_parallel_results_keep_their_order_when_some_have_more_to_show(extra, fuller):
    thread = [ChatMessage.assistant(*(ToolCallPart(id=name, name="look") for name in "abc"))]
    for name in "abc":
        result = ChatMessage.tool(name, "Seen")
        thread.append(attrs.evolve(result, content=[*result.content, *[extra] * (name in fuller)]))
    thread.append(ChatMessage.assistant("Done"))
    assert from_ui_messages(to_ui_messages(thread)) == thread
