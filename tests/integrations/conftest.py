import pytest

from memorylayer_client import ChatMessage, ToolCallPart
from memorylayer_client.testing import FaultyTransport
from tests.support import Via, is_write


@pytest.fixture
def lossy(transport):
    """Loses the reply to every other write."""
    return FaultyTransport(transport, script=["lose_reply", None] * 100, when=is_write)


@pytest.fixture
def overtaken(transport):
    """Makes a transport on which a change gets to the server just ahead of one of its requests."""

    def build(change, when=is_write):
        async def send(request):
            if pending and when(request):
                await pending.pop()()
            return await transport.send(request)

        pending = [change]
        return Via(send)

    return build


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
