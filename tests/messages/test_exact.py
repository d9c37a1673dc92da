"""The hints that undo JSONB. `test_content.py` tries them on the database itself."""

import json
from datetime import UTC, datetime
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from memorylayer_client import ChatMessage, MessageAddress, TextPart, ToolCallPart
from memorylayer_client._transcript.rows.codec import decode_row, encode_row
from memorylayer_client._transcript.rows.marks import Mark, Place

HINTS = "memorylayer_client_exact"

# Few choices, so that different values often look alike once stored.
text = st.text("ab\x00␀é", max_size=2)
numbers = st.sampled_from([0, 0.0, -0.0, 1e16, 10**16, 1e23, 10**23, -1.5e300, 0.1])
values = st.recursive(
    text | numbers | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=12,
)
objects = st.dictionaries(text, values, max_size=3)


def jsonb(value):
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (len(key.encode()), key.encode()))
        return {jsonb(key): jsonb(value[key]) for key in keys}
    if isinstance(value, list):
        return [jsonb(item) for item in value]
    if isinstance(value, float):
        return int(Decimal(repr(value))) if abs(value) >= 1e16 else value + 0.0
    assert not isinstance(value, str) or "\x00" not in value
    return value


def stored(message, **options):
    row = json.loads(encode_row(message, "r", **options))
    return row | {"message_index": 0, "created_at": "2030-01-01T00:00:00Z"}


@given(text.filter(bool), text, objects, objects, objects, st.booleans())
def test_any_message_comes_back_exactly(name, words, args, meta, extra, on_postgresql):
    parts = [TextPart(words, extra=extra), ToolCallPart(id=words, name="f", args=args)]
    message = ChatMessage(id=name, role="user", content=parts, meta=meta, extra=extra)
    mark = Mark(retires={name: (0, 1), words: (1, 2)})
    raw = stored(message, mark=mark, origin="w")
    row = decode_row(jsonb(raw) if on_postgresql else raw)
    assert json.dumps(row.message.to_dict()) == json.dumps(message.to_dict())
    assert (row.message_id, row.mark) == (name, mark)


def test_the_hints_are_a_fixed_format():
    row = stored(ChatMessage.tool("c", {"to": "␀\x00", "n\x00": 1e16, "a": -0.0}))
    assert row["content"][0]["data"]["output"] == {"to": "␀␀", "n␀": 1e16, "a": 0}
    assert row["metadata"]["scitrera"][HINTS] == [
        [
            ["content", 0, "data", "output"],
            {
                "2352963551": [[2, [1, '"n\\u0000"'], 0]],
                "4108050209": ["-0.0"],
                "956346696": ["1e+16"],
                "2483212701": [[0]],
            },
        ]
    ]


def test_a_row_needs_no_hints_for_the_keys_that_are_not_the_callers():
    call = ToolCallPart(id="c", name="f", args={"n": 1}, extra={"provider": "x"})
    address = MessageAddress(workspace_id="w", user_id="u")
    message = ChatMessage(id="m", role="user", content=["hi", call], addr=address, meta={"k": 1})
    mark = Mark(1, 1, Place(datetime.now(UTC), 1), 2, {"later": (0, 1), "a": (0, 2)})
    assert HINTS not in stored(message, mark=mark)["metadata"]["scitrera"]


def test_a_thousand_records_share_their_hints():
    records = [{"name": "x", "id": n} if n % 2 else {"error": "y", "at": n} for n in range(1000)]
    hints = stored(ChatMessage.tool("c", records))["metadata"]["scitrera"][HINTS]
    assert len(json.dumps(hints)) < 120


@given(values)
def test_hints_that_make_no_sense_lose_nothing(nonsense):
    message = ChatMessage.tool("c", {"b": 1, "a": [2]})
    [[path, table]] = stored(message)["metadata"]["scitrera"][HINTS]
    for hints in (nonsense, [[path, nonsense]], [[path, dict.fromkeys(table, nonsense)]]):
        row = stored(message)
        row["metadata"]["scitrera"][HINTS] = hints
        assert decode_row(row).message == message
