"""An application may save the very same message objects for each of its users."""

import pytest

from memorylayer_client import ChatMessage, StaleHistoryError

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
