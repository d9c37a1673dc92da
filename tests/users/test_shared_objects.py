"""An application may save the very same message objects for each of its users."""

import pytest

from memorylayer_client import ChatMessage, StaleHistoryError, Store
from memorylayer_client.testing import FaultyTransport
from tests.memory.helpers import known_to_proxy

pytestmark = pytest.mark.anyio


async def test_a_list_that_was_saved_for_one_user_is_new_for_another(store, user_client):
    chat = [ChatMessage.user("Hello"), ChatMessage.assistant("Welcome")]
    for one in (user_client("alice"), user_client("bob"), store):
        await one.save_history("main", chat)
        assert await one.load_history("main") == chat


async def test_another_store_of_the_same_user_does_not_undo_a_clear(user_client):
    chat = [ChatMessage.user("Hello"), ChatMessage.assistant("Welcome")]
    await user_client("alice").save_history("main", chat)
    await user_client("alice").delete_history("main")
    with pytest.raises(StaleHistoryError):
        await user_client("alice").save_history("main", chat)
    assert await user_client("alice").load_history("main") == []


async def test_a_user_whom_only_a_proxy_knows_is_named_by_a_thread_that_they_have(
    make, transport, workspace
):
    meter = FaultyTransport(known_to_proxy(transport, f"ann-{workspace}"))
    for text in ("one", "two"):
        meter.requests.clear()
        await make(Store, meter, ownership="user").append_messages("t", [ChatMessage.user(text)])
    assert [one.path for one in meter.requests if one.method != "GET"] == ["/v1/threads/t/messages"]
