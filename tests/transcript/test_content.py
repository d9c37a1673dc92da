import json
import uuid
from datetime import UTC, datetime

import attrs
import pytest
import scitrera_messaging_spec.memorylayer as spec

from memorylayer_client import (
    ChatMessage,
    HttpTransport,
    TextPart,
    ToolCallPart,
    UnknownPart,
    UnreadableMessageError,
)
from memorylayer_client.formats import from_openai, to_openai
from memorylayer_client.testing import FaultyTransport
from tests.support import append_raw, foreign_row, ids, is_write, numbered, stored_ids, stored_rows

pytestmark = pytest.mark.anyio

ONLY_SQLITE_TAKES_IT = pytest.mark.sqlite_only("PostgreSQL returns text that looks like JSON")


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = {"a": value}
    return value


AWKWARD = {
    "zebra": "a\x00b␀",
    "k\x00": [1e16, 10**16, 1e23, -1.5e300, 0.0, -0.0, 2**80, 1e-7, 5e-324],
    "k␀": [{"b": 1, "a": 2}, {"a": 1, "b": 2}, {"b": "\x00", "a": "␀"}],
    "é": {},
    "ab": None,
}


def exactly(messages):
    """Equality alone overlooks the order of keys, and takes -0.0 for 0."""
    return json.dumps([attrs.evolve(message, revision=None).to_dict() for message in messages])


@pytest.mark.both_editions
async def test_nul_floats_and_the_order_of_keys_come_back_exactly(new_store):
    sent = [
        ChatMessage.assistant("\x00", ToolCallPart(id="c\x00", name="f", args=AWKWARD)),
        ChatMessage.tool("c\x00", [AWKWARD, AWKWARD], meta=AWKWARD),
        ChatMessage(
            id="m", role="user", content=[UnknownPart("\x00", extra=AWKWARD)], extra=AWKWARD
        ),
    ]
    await new_store().save_history("t", sent)
    assert exactly(await new_store().load_history("t")) == exactly(sent)
    again = await new_store().save_history("t", sent)
    assert (again.appended, again.changed) == ((), ())


@pytest.mark.both_editions
async def test_a_message_with_nul_in_its_id_can_be_updated_and_replaced(new_store):
    first, twin = ChatMessage.user("one", id="a\x00"), ChatMessage.user("two", id="a␀")
    await new_store().save_history("t", [first, twin])
    changed = attrs.evolve(first, content="\x00", meta={"big": 1e23})
    await new_store().update_message("t", changed)
    assert await new_store().load_history("t") == [changed, twin]
    other = ChatMessage.user("three")
    await new_store().replace_messages("t", [first.id], [other])
    assert sorted(ids(await new_store().load_history("t"))) == sorted([twin.id, other.id])


@pytest.mark.both_editions
@pytest.mark.parametrize(
    "arguments", ['{"query":"a\\u0000","n":1e+16,"by":{"z":-0.0,"a":1}}', '{"to": "Oslo", "a": 1}']
)
async def test_a_providers_argument_string_comes_back_byte_for_byte(new_store, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    await new_store().save_history("t", from_openai([{"role": "assistant", "tool_calls": [call]}]))
    assert to_openai(await new_store().load_history("t"))[0]["tool_calls"] == [call]


@pytest.mark.both_editions
async def test_another_clients_changed_copy_loads_as_that_client_wrote_it(store, raw):
    await store.save_history("t", [ChatMessage.tool("c", {"text": "a\x00", "n": 1e23})])
    copy = spec.from_memorylayer_message(stored_rows(raw, "t")[0])
    copy.content[0].output = output = {"m": 10**23 + 1, "note": "b␀"}
    append_raw(raw, "copies", spec.to_memorylayer_payload(copy)).raise_for_status()
    [loaded] = await store.load_history("copies")
    assert (json.dumps(loaded.content[0].output), loaded.meta) == (json.dumps(output), {})
    await store.save_history("relayed", [ChatMessage.from_dict(copy.model_dump())])
    assert (await store.load_history("relayed"))[0].content == loaded.content


@pytest.mark.both_editions
async def test_nul_is_kept_and_only_a_lone_surrogate_is_replaced(new_store):
    sent = [ChatMessage.user("a\x00b"), ChatMessage.user("日本\ud83d語😀", meta={"\ud83d": 1})]
    await new_store().save_history("t", sent)
    loaded = await new_store().load_history("t")
    assert [message.text for message in loaded] == ["a\x00b", "日本\ufffd語😀"]
    again = await new_store().save_history("t", sent)
    assert (again.appended, again.changed) == ((), ())


@pytest.mark.parametrize("text", ['[{"city":"Oslo"}]', "[]", "", " "])
async def test_text_that_looks_like_json_comes_back_as_text(new_store, text):
    await new_store().save_history("t", [ChatMessage.user(text)])
    assert (await new_store().load_history("t"))[0].content == (TextPart(text),)


@pytest.mark.parametrize("part_of_a_row", [False, True])
async def test_a_large_page_keeps_content_that_looks_like_the_servers_rows(
    new_store, raw, part_of_a_row
):
    await new_store().save_history("source", numbered(1))
    row = raw.get("/v1/threads/source/messages").json()["messages"][0]
    lookalike = {"message_index": 3} if part_of_a_row else row
    sent = [ChatMessage.user("x" * 100_000), ChatMessage.user("y", meta={"rows": [lookalike]})]
    await new_store().save_history("t", sent)
    assert await new_store().load_history("t") == sent


async def test_a_datetime_and_a_uuid_are_stored_as_strings(new_store):
    output = {"at": datetime(2026, 1, 2, tzinfo=UTC), "id": uuid.UUID(int=1)}
    sent = [ChatMessage.tool("c", output)]
    await new_store().save_history("t", sent)
    [loaded] = await new_store().load_history("t")
    assert loaded.content[0].output == {"at": "2026-01-02T00:00:00+00:00", "id": str(output["id"])}
    assert (await new_store().save_history("t", sent)).changed == ()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (ChatMessage.tool("c", {"png": b"\x89PNG"}, id="bad"), r"content\[0\]\.output\.png.*bytes"),
        (ChatMessage.tool("c", nested(300), id="bad"), r"content\[0\]\.output\.a.*nested"),
        (ChatMessage.tool("c", [float("nan")], id="bad"), r"output\[0\] is nan"),
        (ChatMessage.tool("c", {1: 1, "1": 2}, id="bad"), "two keys"),
        (ChatMessage.tool("c", 10**5000, id="bad"), "digits"),
        (ChatMessage.user("x", id="bad", meta={"s": {1}}), r"meta\.s is of type set"),
        (ChatMessage.user("x", id="bad", meta={"scitrera": "mine"}), "scitrera"),
        (ChatMessage(id="bad", role=""), "role"),
        (ChatMessage.user(ToolCallPart(id="c", name="f", args="{}"), id="bad"), "args"),
        (ChatMessage.user(ToolCallPart(id="c", name="f", status="done"), id="bad"), "status"),
        (ChatMessage.user(UnknownPart("tool_call"), id="bad"), "use ToolCallPart"),
        (ChatMessage.user(TextPart("a", extra={"text": "b"}), id="bad"), "repeats"),
        (ChatMessage.user("x" * 2**25, id="bad"), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("method", ["save_history", "append_messages"])
async def test_bad_content_is_refused_before_any_write(transport, new_store, method, bad, cause):
    recorder = FaultyTransport(transport)
    with pytest.raises(ValueError, match=f"message 'bad'.*{cause}"):
        await getattr(new_store(recorder), method)("t", [*numbered(150), bad])
    assert not any(map(is_write, recorder.requests))


@pytest.mark.both_editions
async def test_the_deepest_value_that_is_accepted_can_be_read(new_store):
    sent = [ChatMessage.tool("c", nested(240), meta={"deep": nested(239)})]
    await new_store().save_history("t", sent)
    assert await new_store().load_history("t") == sent


@pytest.mark.both_editions
async def test_a_new_client_loads_equal_messages(new_store):
    calls = [ToolCallPart(id=f"c{n}", name="f", args={"n": n, "big": 2**80}) for n in (1, 2)]
    sent = [
        ChatMessage.assistant(TextPart("hm", extra={"lang": "en"}), *calls),
        ChatMessage.tool("c1", {"ok": None}),
        ChatMessage.tool("c2", "no", is_error=True),
        ChatMessage(
            id="bare", role="user", content=[UnknownPart("hologram", extra={"text": "3d"})]
        ),
    ]
    await new_store().save_history("t", sent)
    assert await new_store().load_history("t") == sent


async def test_rows_from_the_official_sdk_load_and_are_not_saved_again(new_store, raw):
    [row] = append_raw(raw, "t", {"role": "Narrator", "content": "Once"}).json()["messages"]
    loaded = await new_store().load_history("t")
    assert [(m.id, m.role, m.text, m.created_at) for m in loaded] == [
        (row["id"], "narrator", "Once", row["created_at"])
    ]
    assert (await new_store().save_history("t", loaded)).appended == ()


@pytest.fixture(params=[pytest.param("by the server", marks=ONLY_SQLITE_TAKES_IT), "by us"])
def spoiled(request, raw):
    """A thread of m1 to m9 with an undecodable row after m3."""
    content = json.dumps([{"a": 1}])
    if request.param == "by us":
        content = [{"type": "tool_call", "data": {"name": 5}}]
    append_raw(raw, "t", *[foreign_row(f"m{n}", f"text {n}") for n in (1, 2, 3)])
    append_raw(raw, "t", {"role": "user", "content": content})
    append_raw(raw, "t", *[foreign_row(f"m{n}", f"text {n}") for n in range(4, 10)])
    return request.param


@pytest.mark.parametrize("window", [None, 7, 200])
async def test_an_undecodable_row_is_named_and_can_be_skipped(store, spoiled, window, caplog):
    with pytest.raises(UnreadableMessageError, match=r"'t'.*position 3.*skip_unreadable") as caught:
        await store.load_history("t", window=window)
    assert (caught.value.thread_id, caught.value.position) == ("t", 3)
    rest = await store.load_history("t", window=window, skip_unreadable=True)
    assert ids(rest) == ids(numbered(9))[3 if window == 7 else 0 :]
    assert "skipped 1 unreadable" in caplog.text


async def test_an_undecodable_row_blocks_nothing_else(store, spoiled):
    assert ids(await store.load_history("t", window=6)) == ids(numbered(9))[3:]
    assert (await store.save_history("t", numbered(10))).appended == ("m10",)
    with pytest.raises(UnreadableMessageError):
        await store.messages("t").collect()
    pager = store.messages("t", page_size=2, skip_unreadable=True)
    assert ids(await pager.collect()) == ids(numbered(10))


async def test_clearing_a_thread_says_when_a_row_cannot_be_deleted(store, spoiled, raw):
    if spoiled == "by us":
        await store.delete_history("t")
        assert [name[:10] for name in stored_ids(raw, "t")] == ["tombstone_"]
    else:
        with pytest.raises(UnreadableMessageError, match="delete_thread"):
            await store.delete_history("t")
        assert await store.load_history("t", skip_unreadable=True) == []


async def test_a_page_over_the_reply_cap_is_read_in_pieces(server, new_store):
    sent = numbered(30, text="x" * 10_000)
    await new_store().save_history("t", sent)
    async with HttpTransport(server.url, max_reply_bytes=50_000) as narrow:
        assert await new_store(narrow).load_history("t") == sent
