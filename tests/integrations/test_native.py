import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorylayer_client import ChatMessage, DecodeError, ImagePart, TextPart, ToolResultPart
from memorylayer_client.integrations._conversation.native import showable, unwrap, wrap

values = st.recursive(
    st.sampled_from([None, True, 1, 1.0, "", "Hi", "\ud83d", "\\\ud83d", "Я" * 70, float("inf")]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b", "text"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(values, values)
def test_any_value_comes_back_exactly_whatever_the_parts_hold(output, other):
    native = {"output": output, "spelt": json.dumps(output), "other": other}
    message = wrap("f", native, "tool", [ToolResultPart(call_id="c", output=showable(output))])
    assert json.dumps(unwrap("f", ChatMessage.from_dict(message.to_dict()))) == json.dumps(native)


def test_the_format_is_fixed_and_holds_nothing_twice():
    parts = [TextPart("Look"), ImagePart(data_uri="data:image/png;base64,+/+/")]
    message = wrap("f", {"said": ["Look", "-_-_"], "by": "Я"}, "user", parts)
    assert message.meta["f"] == {
        "format": 2,
        "json": '{"said":[null,null],"by":"Я"}',
        "refs": [[["said", 0], [0, "text"], "same"], [["said", 1], [1, "data_uri"], "base64url"]],
        "parts": "5687cb67a9267e62e90f5e868cc6a352",
    }


def test_an_edited_message_is_no_longer_the_frameworks():
    from_0_1 = ChatMessage.user("Secret", meta={"f": '{"said": "Secret"}'})
    for message in (from_0_1, wrap("f", {"said": "Secret"}, "user", [TextPart("Secret")])):
        assert unwrap("f", message) == {"said": "Secret"}
        assert unwrap("f", attrs.evolve(message, content="Redacted")) is None


@pytest.mark.parametrize("stored", ["{", {"format": 3}, {"format": 2}, 7])
def test_an_unreadable_value_names_its_message(stored):
    with pytest.raises(DecodeError, match="message 'm'"):
        unwrap("f", ChatMessage.user(id="m", meta={"f": stored}))
