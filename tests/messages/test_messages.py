import copy
import enum
import json
import pickle
from decimal import Decimal

import attrs
import pytest
import scitrera_messaging_spec as spec
from hypothesis import given
from hypothesis import strategies as st
from scitrera_messaging_spec.memorylayer import from_memorylayer_message, to_memorylayer_payload

from memorylayer_client import (
    ChatMessage,
    MessageAddress,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnknownPart,
)
from memorylayer_client._messages.copying import detached
from memorylayer_client._transcript.rows.codec import decode_row, encode_row
from memorylayer_client._transcript.rows.row import row_id

# Other readers see a NUL as ␀.
text = st.text(st.characters(codec="utf-8", exclude_characters="\x00"), max_size=6)
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner | st.none(), max_size=2) | st.dictionaries(text, inner, max_size=2)
    ),
    max_leaves=4,
)
objects = st.dictionaries(text, values, max_size=2)
progress = st.sampled_from(["pending", "running", "completed", "failed", "cancelled"])


def shape(required=None, texts="", **optional):
    optional |= dict.fromkeys(texts.split(), text) | {"x_unknown": values}
    return st.fixed_dictionaries(required or {}, optional=optional)


def part(kind, required="", texts="", **optional):
    return shape(
        {"type": st.just(kind), **dict.fromkeys(required.split(), text)}, texts, **optional
    )


PARTS = {
    "text": part("text", texts="text", annotations=st.lists(objects, max_size=2)),
    "image": part("image", texts="mime vfs_ref uri data_uri alt_text"),
    "file": part(
        "file",
        "",
        "vfs_ref uri mime file_name",
        size_bytes=st.integers(),
        purpose=st.just("document"),
    ),
    "tool_call": part(
        "tool_call",
        "id name",
        "started_at finished_at",
        args=objects,
        status=progress,
        meta=objects,
    ),
    "tool_result": part(
        "tool_result",
        "call_id",
        "name output_text",
        output=values,
        is_error=st.booleans(),
        error=shape(texts="type message"),
    ),
    "citation": part(
        "citation",
        "",
        "id source title snippet",
        span=st.lists(st.integers(), min_size=2, max_size=2),
    ),
    "dynamic": part("dynamic", "kind", payload=values, interactive=st.booleans()),
    "reasoning": part("reasoning", texts="text", redacted=st.booleans()),
    "subagent": part("subagent", "id name thread_id", "summary", input=values, status=progress),
    "control": part("control", "kind", "task_id request_id scope", payload=values),
    "feedback": shape({"type": st.just("feedback"), "sentiment": st.integers()}, "text"),
    "todo": part(
        "todo",
        texts="id title",
        items=st.lists(
            shape(texts="id content active_form", status=st.just("in_progress")), max_size=2
        ),
    ),
    "approval_request": part(
        "approval_request",
        "id tool",
        "summary reason",
        args=values,
        options=st.lists(text, max_size=2),
    ),
    "hologram": part("hologram", texts="text"),
}
messages = st.fixed_dictionaries(
    {
        "id": text.filter(bool),
        "role": st.sampled_from(["user", "assistant", "system", "tool"]),
        # The spec's reader fills these two in from the row when they are absent.
        "created_at": st.just("2026-01-02T03:04:05Z"),
        "addr": shape({"thread_id": st.just("t")}, "user_id workspace_id", telemetry=objects),
        "content": st.lists(st.one_of(*PARTS.values()), max_size=5),
    },
    optional={"meta": objects, "ref": shape({"parent_id": text}, "in_reply_to edits_id")},
)


def as_stored(payload):
    row = {"id": "row", "thread_id": "t", "message_index": 0, "created_at": "2030-01-01T00:00:00Z"}
    return row | json.loads(payload)


@given(messages)
def test_the_spec_reads_what_we_write(data):
    row = as_stored(encode_row(ChatMessage.from_dict(data), "r"))
    theirs = spec.ChatMessage.model_validate(data)
    if theirs.addr.workspace_id:
        theirs.meta["app_workspace"] = theirs.addr.workspace_id
    read = from_memorylayer_message(row)
    if "scitrera" in read.meta:
        assert list(read.meta.pop("scitrera")) == ["memorylayer_client_exact"]
    assert read == theirs


@given(messages)
def test_we_read_what_the_spec_writes(data):
    row = as_stored(json.dumps(to_memorylayer_payload(spec.ChatMessage.model_validate(data))))
    assert decode_row(row).message == ChatMessage.from_dict(data)


@pytest.mark.parametrize("kind", PARTS)
@given(st.data())
def test_each_part_type_has_the_same_json_as_in_the_spec(kind, draw):
    data = {"id": "m", "role": "user", "content": [draw.draw(PARTS[kind])]}
    ours = ChatMessage.from_dict(data)
    assert ours.content[0].type == kind
    assert isinstance(ours.content[0], UnknownPart) == (kind == "hologram")
    theirs = spec.ChatMessage.model_validate(data).model_dump(mode="json", exclude_none=True)
    assert ours.to_dict() == theirs


@pytest.mark.parametrize("origin", [None, "support"])
def test_unknown_keys_survive_at_every_level(origin):
    message = ChatMessage.from_dict(
        {
            "id": "m",
            "role": "user",
            "mood": "calm",
            "addr": {"region": "eu"},
            "meta": {"scitrera": {"agent_name": "Ada"}},
            "content": [{"type": "text", "text": "hi", "lang": None}, {"type": "x", "extra": 1}],
        }
    )
    assert message.extra == {"mood": "calm"}
    assert decode_row(as_stored(encode_row(message, "r", origin=origin))).message == message


def test_the_row_and_its_id_are_a_fixed_format():
    assert row_id("support", "ticket-42", "m1") == "mlr1_bbf98f6f5532d74dd820618c7658654a"
    assert (
        row_id("support", "ticket-42", "m1", ("acme", "alice"))
        == "mlo1_427bb9566c2a8e783ea7d5eb24d67d15"
    )
    content = ["hi", ToolCallPart(id="c", name="f")]
    message = ChatMessage(id="m1", role="user", content=content, extra={"mood": "calm"})
    assert json.loads(encode_row(message, "r", origin="support")) == {
        "id": "r",
        "role": "user",
        "content": [
            {"type": "text", "text": "hi"},
            {
                "type": "tool_call",
                "data": {"id": "c", "name": "f", "args": {}, "status": "pending"},
            },
        ],
        "metadata": {
            "app_workspace": "support",
            "scitrera": {
                "schema_version": "1.0",
                "message_id": "m1",
                "extra_fields": {"mood": "calm"},
                "added_app_workspace": True,
            },
        },
    }


def test_constructors_mint_ids_and_text_joins_the_text_parts():
    first = ChatMessage.assistant("a", ToolCallPart(id="c", name="f"), TextPart("b"))
    assert (first.role, first.text) == ("assistant", "a\nb")
    assert first.id != ChatMessage.assistant("a").id
    assert ChatMessage.tool("c", 1).content == (ToolResultPart(call_id="c", output=1),)


def test_a_repr_leaves_out_what_is_unset():
    assert (
        repr(ToolCallPart(id="c", name="f")) == "ToolCallPart(id='c', name='f', status='pending')"
    )


def test_models_are_equal_by_class_and_every_field():
    assert TextPart("a") == TextPart("a") != TextPart("b")
    assert TextPart("a") != TextPart("a", extra={"k": 1})
    assert TextPart("a") not in (type("Other", (TextPart,), {})("a"), "a", None)
    assert ChatMessage.from_dict({"id": "m", "role": "user"}) == ChatMessage(id="m", role="user")


def test_a_decoded_message_is_frozen_and_can_be_copied():
    message = ChatMessage.from_dict({"id": "m", "role": "user", "content": [{"type": "text"}]})
    with pytest.raises(AttributeError):
        message.id = "other"
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message


def test_a_message_that_0_2_pickled_has_the_fields_that_it_left_out():
    pickled = (
        b"ccopy_reg\n_reconstructor\n(cmemorylayer_client\nChatMessage\nc__builtin__\nobject\n"
        b"NtR(dVid\nVm\nsVrole\nVuser\nsb."
    )
    assert pickle.loads(pickled) == ChatMessage(id="m", role="user")


def test_nobody_can_fill_the_empty_extra_that_models_share():
    with pytest.raises(TypeError, match=r"attrs\.evolve"):
        ChatMessage.user("a").addr.extra["k"] = 1
    assert MessageAddress().extra == {}


def test_null_is_read_as_absent():
    data = {"id": "m", "role": "user", "meta": None, "content": [{"type": "text", "text": None}]}
    assert ChatMessage.from_dict(data) == ChatMessage(id="m", role="user", content="")


def mutables(value):
    if type(value) in (dict, list):
        yield id(value)
    if attrs.has(type(value)):
        value = list(vars(value).values())
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from mutables(item)


@given(messages)
def test_a_detached_message_is_equal_and_shares_no_dict_or_list(data):
    message = ChatMessage.from_dict(data)
    twin = detached(message)
    assert twin == message
    assert not set(mutables(twin)) & set(mutables(message))


def test_values_with_one_obvious_json_form_are_converted():
    colour = enum.Enum("Colour", {"RED": "red"})
    output = {1: (colour.RED, Decimal("1.10"))}
    assert ChatMessage.tool("c", output).to_dict()["content"][0]["output"] == {"1": ["red", "1.10"]}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"role": "user"}, r"missing @ ChatMessage\.id"),
        ({"id": 1, "role": "user"}, r"expected str, got int @ ChatMessage\.id"),
        ({"id": "m", "role": "user", "content": [{"text": "x"}]}, "type must be text"),
        (
            {"id": "m", "role": "user", "content": [{"type": "tool_call", "id": "c"}]},
            r"missing @ .*content\[0\]\.name",
        ),
        ({"id": "m", "role": "user", "content": [{"type": "citation", "span": [1]}]}, "2 items"),
        ({"id": "m", "role": "user", "content": "hi"}, "expected list, got str"),
        ({"id": "m", "role": "user", "meta": [["a", 1]]}, "expected dict, got list"),
        ({"id": "m", "role": "user", "ref": "m0"}, "expected dict, got str"),
        ({"id": "m", "role": "user", "content": [{"type": "reasoning", "redacted": "no"}]}, "bool"),
        ({"id": "m", "role": "tool", "content": [{"type": "feedback", "sentiment": True}]}, "int"),
    ],
)
def test_from_dict_names_the_field_at_fault(data, cause):
    with pytest.raises(ValueError, match=cause):
        ChatMessage.from_dict(data)
