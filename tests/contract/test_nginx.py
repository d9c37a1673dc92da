import contextlib
import itertools
import re

import attrs
import pytest

import memorylayer_client as ml
from memorylayer_client.testing import TransportCheckError, check_transport
from tests.support import ONCE, Via, numbered

pytestmark = pytest.mark.anyio

ALICE = ml.Authority(grant_id="grant-for-alice", subject_id="alice")


async def test_the_rate_limit_is_waited_out(nginx, workspace, caplog):
    options = {"api_key": "token-of-alice", "headers": {"Host": "localhost"}}
    async with ml.HttpTransport(f"{nginx}/limited", **options) as transport:
        store, sent = ml.Store(transport, workspace=workspace), numbered(2)
        await store.save_history("t", sent)
        assert await store.load_history("t") == sent
        assert float(re.search(r"answered 429\); retrying in (\S+) s", caplog.text)[1]) >= 1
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


@pytest.mark.parametrize(
    ("caller", "change"),
    [
        ("worker", {"grant_id": "expired"}),
        ("worker", {"subject_id": "bob"}),
        ("worker", {"subject_id": "Alice"}),
        ("worker", {"subject_type": "agent"}),
        ("bob", {}),
    ],
)
async def test_a_grant_that_the_proxy_does_not_accept_is_refused(nginx, workspace, caller, change):
    async with ml.HttpTransport(f"{nginx}/memory", api_key=f"token-of-{caller}") as transport:
        store = ml.Store(transport, workspace=workspace, authority=attrs.evolve(ALICE, **change))
        with pytest.raises(ml.PermissionDeniedError):
            await store.save_history("t", numbered(1))
        assert await store.using(authority=None).load_history("t") == []


async def test_a_callers_own_identity_headers_do_not_reach_the_server(nginx, workspace):
    headers = {
        "X-Auth-User-ID": "alice",
        "X-Auth-Authority-Mode": "on_behalf_of",
        "X-Auth-Subject-Type": "user",
        "X-Auth-Subject-ID": "alice",
        # If this one arrived, the server would answer 403.
        "X-Auth-Workspace-Scope": "elsewhere",
    }
    url = f"{nginx}/memory"
    async with (
        ml.HttpTransport(url, api_key="token-of-worker", headers=headers) as worker,
        ml.HttpTransport(url, api_key="token-of-bob", headers=headers) as bob,
    ):
        thread = await ml.Store(worker, workspace=workspace, authority=ALICE).create_thread()
        assert await ml.Store(bob, workspace=workspace).get_thread(thread.id) is None


async def test_the_check_fails_a_transport_that_drops_the_authority(nginx, workspace):
    async with ml.HttpTransport(f"{nginx}/memory", api_key="token-of-worker") as transport:
        assert "authority" in await check_transport(transport, workspace=workspace, authority=ALICE)
        careless = Via(lambda request: transport.send(attrs.evolve(request, authority=None)))
        with pytest.raises(TransportCheckError, match="'alice' ran as 'worker'") as caught:
            await check_transport(careless, workspace=workspace, authority=ALICE)
    assert list(caught.value.failures) == ["authority"]


async def test_an_expired_token_ends_neither_a_save_nor_a_follower(nginx, workspace):
    async def expired_every_other_time():
        return next(tokens)

    tokens, sent = itertools.cycle(["expired", "token-of-bob"]), numbered(2)
    async with ml.HttpTransport(f"{nginx}/memory", api_key=expired_every_other_time) as transport:
        store = ml.Store(transport, workspace=workspace, retry=ONCE)
        await store.save_history("t", sent)
        async with contextlib.aclosing(store.follow("t")) as events:
            assert [(await anext(events)).message for _ in sent] == sent


@pytest.mark.parametrize("key", ['"token-of-bob"', "'token-of-bob'"])
async def test_a_key_in_quotes_is_named_as_the_cause(nginx, workspace, key):
    async with ml.HttpTransport(f"{nginx}/memory", api_key=key) as transport:
        with pytest.raises(ml.AuthenticationError, match="quotes") as caught:
            await ml.Store(transport, workspace=workspace).load_history("t")
    assert "token-of" not in str(caught.value)
