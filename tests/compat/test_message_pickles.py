import pickle
from pathlib import Path

from memorylayer_client import ChatMessage, MessageRef, ToolCallPart, ToolFailure, ToolResultPart


def test_messages_that_0_1_pickled_load():
    loaded, built = pickle.loads(Path(__file__).with_name("messages.pickle").read_bytes())
    call = ToolCallPart(id="c", name="look", args={"q": 1})
    assert loaded == ChatMessage(
        id="a", role="assistant", content=["Hi", call], meta={"k": 1}, created_at=loaded.created_at
    )
    result = ToolResultPart(call_id="c", error=ToolFailure(message="No"))
    assert built == ChatMessage(
        id="t", role="tool", content=[result], ref=MessageRef(in_reply_to="a")
    )
