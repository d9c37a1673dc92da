"""What the server's LLM gets to read, and what becomes of that when the text is deleted."""

import attrs
import pytest
from scitrera_messaging_spec import from_memorylayer_message

from memorylayer_client import ChatMessage, Recaller
from tests.memory.helpers import tables_holding, texts, until
from tests.support import get, stored_rows

pytestmark = pytest.mark.anyio


@pytest.fixture
def secret(workspace):
    return f"zebra{workspace}"


@pytest.fixture
def chat(secret):
    """Ten messages, which is when the server distils a thread."""
    said = [ChatMessage.user(f"My password is {secret}", id="secret")]
    return said + [ChatMessage.assistant(f"Answer {n}", id=f"a{n}") for n in range(1, 10)]


@pytest.fixture
def distilled(sql, workspace):
    """Waits until the server has been through that many rows of the workspace's threads."""
    query = "SELECT sum(last_decomposed_index) FROM chat_threads WHERE workspace_id = ?"
    return lambda rows=10: until(lambda: (sql(query, workspace)[0][0] or 0) >= rows)


@pytest.fixture
def recalled(make, secret):
    async def ask():
        recaller = make(Recaller)
        found = await texts(recaller, f"password {secret}")
        found += [one.content for one in await recaller.memories().collect()]
        return secret in repr(found)

    return ask


async def test_a_users_thread_is_not_distilled(user_client, chat, secret, llm, distilled, recalled):
    await user_client("alice").save_history("t", chat)
    await user_client("alice").remove_messages("t", [f"a{n}" for n in range(1, 10)])
    await distilled()
    assert llm.prompts and secret not in repr(llm.prompts) and not await recalled()
    assert await user_client("alice").load_history("t") == chat[:1]


async def test_the_specs_codec_reads_every_word_of_it(new_store, chat, raw):
    await new_store(extract_memories=False).save_history("t", chat[:2])
    rows = stored_rows(raw, "t")
    assert [row["content"][0]["text"] for row in rows] == [None, None]
    assert [from_memorylayer_message(row).content[0].text for row in rows] == [
        message.text for message in chat[:2]
    ]


async def test_a_user_can_ask_for_it(user_client, chat, distilled, recalled):
    await user_client("alice", extract_memories=True).save_history("t", chat)
    await distilled()
    assert await recalled()


async def test_text_that_was_kept_from_it_stays_so_when_another_store_moves_it(
    new_store, chat, raw
):
    await new_store(extract_memories=False).save_history("t", chat[:2])
    await new_store().remove_messages("t", ["a1"])
    assert [row["content"][0]["text"] for row in stored_rows(raw, "t")] == [None]


CHANGED = ChatMessage.user("Never mind", id="secret")
DELETIONS = {
    "remove": lambda store: store.remove_messages("t", ["secret"]),
    "update": lambda store: store.update_message("t", CHANGED),
    "save": lambda store: store.save_history("t", [CHANGED], update=True),
    "replace": lambda store: store.replace_messages("t", ["secret"], [ChatMessage.user("No")]),
    "clear": lambda store: store.delete_history("t"),
    "delete": lambda store: store.delete_thread("t"),
}


@pytest.mark.parametrize("deletion", DELETIONS)
async def test_what_was_distilled_goes_with_the_text(
    store,
    new_store,
    chat,
    secret,
    sql,
    distilled,
    recalled,
    deletion,
):
    await store.save_history("t", chat)
    await store.save_history("u", [ChatMessage.user("I play the oboe"), *chat[1:]])
    await distilled(20)
    assert await recalled()
    await DELETIONS[deletion](new_store())
    assert not await recalled()
    assert sql("SELECT content FROM memories WHERE content LIKE ?", f"%{secret}%") == []
    assert "memories" in tables_holding(sql, "oboe")


@pytest.mark.parametrize("deletion", DELETIONS)
async def test_also_while_the_llm_works(store, chat, secret, llm, raw, recalled, deletion):
    llm.running.clear()
    await store.save_history("t", chat)
    await until(lambda: secret in repr(llm.prompts))
    await DELETIONS[deletion](store)
    llm.running.set()
    await until(lambda: secret in repr(get(raw, "/v1/memories")))
    assert not await recalled()


async def test_a_regenerate_a_rating_and_a_longer_text_erase_nothing(
    store, chat, distilled, recalled
):
    await store.save_history("t", chat)
    await distilled()
    await store.replace_messages("t", ["a9"], [ChatMessage.assistant("Better")])
    await store.update_message("t", attrs.evolve(chat[0], meta={"rating": 5}))
    await store.update_message("t", ChatMessage.assistant("Answer 8, and more", id="a8"))
    assert await recalled()


async def test_what_is_left_after_a_removal_is_distilled(store, chat, distilled, recalled):
    await store.save_history("t", chat[:3])
    await store.remove_messages("t", ["a1"])
    await store.append_messages("t", chat[3:])
    await distilled()
    assert await recalled()


async def test_a_user_deleting_a_thread_of_the_same_id_erases_nothing(
    store, user_client, chat, distilled, recalled
):
    for one in (store, user_client("bob")):
        await one.save_history("t", chat)
    await distilled(20)
    await user_client("bob").remove_messages("t", ["secret"])
    await user_client("bob").delete_thread("t")
    assert await recalled()
