"""The core of the adapters, with a framework whose items are plain dicts."""

import attrs
import pytest

from memorylayer_client import ChatMessage, StaleHistoryError, TextPart
from memorylayer_client.integrations._conversation import NOTHING_TO_SHOW, Codec, Conversation
from tests.integrations.comparison import transcript
from tests.support import gather

pytestmark = pytest.mark.anyio


class Notes(Codec):
    name = "notes"

    def show(self, item):
        return ("user", [TextPart(item["said"])]) if "said" in item else NOTHING_TO_SHOW

    def adopt(self, piece, paired):
        return [{"heard": piece.text}]


NOTES = Notes()


def said(*texts):
    return [NOTES.encode({"said": text}, id=text) for text in texts]


@pytest.fixture
def conversation(new_store):
    return lambda codec=NOTES: Conversation(new_store(), "t", codec)


async def test_a_batch_that_is_sent_again_doubles_nothing_and_revives_nothing(conversation, store):
    def batch():
        return [*said("a", "b"), NOTES.encode({"z": "\ud83d\x00", "a": 1}, id="c")]

    assert await conversation().append(batch()) == ["a", "b", "c"]
    await store.remove_messages("t", ["b"])
    assert await conversation().append([*batch(), *said("d")]) == ["d"]
    items = [{"said": "a"}, {"z": "\ud83d\x00", "a": 1}, {"said": "d"}]
    assert (await conversation().load()).items == items
    assert await transcript(store) == ["user: a", "user: d"]


async def test_a_load_adopts_others_messages_and_leaves_out_drafts(conversation, store):
    await conversation().append(said("a"))
    draft = ChatMessage.assistant("Hal", meta={"reply_status": "streaming"})
    await store.append_messages("t", [ChatMessage.user("Web"), draft])
    history = await conversation().load()
    assert (history.items, history.last.id) == ([{"said": "a"}, {"heard": "Web"}], draft.id)
    assert (await conversation().load(1)).items == [{"heard": "Web"}]
    assert (await conversation().load(1, own_only=True)).items == [{"said": "a"}]
    assert (await conversation().load(0)).items == []


async def test_of_exclusive_appends_one_wins(conversation):
    async def append(text, after):
        try:
            return await conversation().append(said(text), after=after, exclusive=True)
        except StaleHistoryError:
            return []

    for turn, texts in enumerate(["abc", "def"], 1):
        last = (await conversation().load()).last
        assert sum(map(len, await gather(*(append(text, last) for text in texts)))) == 1
        assert len((await conversation().load()).items) == turn


async def test_an_append_after_a_clear_is_refused(conversation):
    writer, appended = conversation(), NOTES.encode({})
    await writer.append([appended])
    loaded = (await writer.load()).last
    await conversation().clear()
    for last in (appended, loaded):
        with pytest.raises(StaleHistoryError):
            await writer.append(said("b"), after=last)


async def test_an_update_does_not_undo_anothers(conversation):
    await conversation().append(said("a"))
    loaded = (await conversation().load()).last
    await conversation().update(loaded, {"said": "b"})
    with pytest.raises(StaleHistoryError):
        await conversation().update(attrs.evolve(loaded, meta={}), {"said": "c"})
    assert (await conversation().load()).items == [{"said": "b"}]


@pytest.mark.parametrize("change", ["removed", "redacted"])
async def test_what_stands_for_a_message_goes_with_it(conversation, store, change):
    await conversation().append(said("Secret", "b"))
    for summary in ("Of Secret", "Still of Secret"):
        hidden = [one.message for one in (await conversation().load()).stored]
        assert await conversation().hide(hidden, [{"said": summary}])
        assert (await conversation().load(1)).items == [{"said": summary}]
    assert await transcript(store) == ["user: Secret", "user: b"]
    if change == "removed":
        await store.remove_messages("t", ["Secret"])
    else:
        await store.update_message("t", ChatMessage.user("Redacted", id="Secret"))
    assert (await conversation().load(1)).items == [{"said": "b"}]
    assert [m.text for m in await store.load_history("t")][-1] == "b"


async def test_a_message_is_hidden_from_one_framework_only(conversation):
    class Other(Notes):
        name = "other"

    await conversation().append(said("a", "b"))
    await conversation().hide((await conversation().load()).messages[:1])
    assert (await conversation().load()).items == [{"said": "b"}]
    assert (await conversation(Other()).load()).items == [{"heard": "a"}, {"heard": "b"}]
