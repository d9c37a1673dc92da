import pytest

from memorylayer_client import ChatMessage, ToolCallPart
from memorylayer_client.testing import FaultyTransport
from tests.support import is_write


@pytest.fixture
def lossy(transport):
    """Loses the reply to every other write."""
    return FaultyTransport(transport, script=["lose_reply", None] * 100, when=is_write)


@pytest.fixture
def frontend_messages():
    """What another program might write into the thread."""
    return [
        ChatMessage.user("From the web"),
        ChatMessage.assistant(
            "Checking", ToolCallPart(id="w1", name="weather", args={"city": "Rome"})
        ),
        ChatMessage.tool("w1", {"sky": "clear"}, name="weather"),
        ChatMessage.from_dict(
            {"id": "f", "role": "user", "content": [{"type": "feedback", "sentiment": 1}]}
        ),
    ]


@pytest.fixture
def shown(store):
    """A thread as a frontend would display it."""

    async def show(thread_id):
        parts = [(m.role, part) for m in await store.load_history(thread_id) for part in m.content]
        return [(role, getattr(p, "text", p.type)) for role, p in parts if p.type != "dynamic"]

    return show


@pytest.fixture
def two_turns():
    return [
        ("user", "Weather?"),
        ("assistant", "tool_call"),
        ("tool", "tool_result"),
        ("assistant", "Sunny."),
        ("user", "Weather?"),
        ("assistant", "Sunny."),
    ]
