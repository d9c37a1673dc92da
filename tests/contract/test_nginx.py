import pytest

import memorylayer_client as ml
from tests.support import ONCE, numbered

pytestmark = pytest.mark.anyio


async def test_the_rate_limit_is_waited_out(nginx, workspace, caplog):
    async with ml.HttpTransport(f"{nginx}/limited", api_key="token-of-alice") as transport:
        store, sent = ml.Store(transport, workspace=workspace), numbered(2)
        await store.save_history("t", sent)
        assert await store.load_history("t") == sent
        assert "answered 429); retrying in 1.00 s" in caplog.text
        with pytest.raises(ml.RateLimitError) as caught:
            for _ in range(50):
                await ml.Store(transport, workspace=workspace, retry=ONCE).load_history("t")
    assert caught.value.retry_after == 1


async def test_a_message_over_the_body_limit_and_a_wrong_token_are_typed_errors(nginx, workspace):
    async with ml.HttpTransport(f"{nginx}/memory", api_key="token-of-bob") as transport:
        with pytest.raises(ml.PayloadTooLargeError):
            await ml.Store(transport, workspace=workspace).save_history(
                "t", numbered(1, text="x" * 2**20)
            )
    async with ml.HttpTransport(f"{nginx}/memory", api_key="wrong") as transport:
        with pytest.raises(ml.AuthenticationError):
            await ml.Store(transport, workspace=workspace).load_history("t")
