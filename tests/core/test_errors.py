import pickle
import time
from email.utils import formatdate

import anyio
import pytest
import trio.testing

import memorylayer_client as ml
from memorylayer_client import HttpTransport, Retry, Store, TransportError
from tests.support import ONCE, QUICK, Scripted, numbered, reply

pytestmark = pytest.mark.anyio

EMPTY = reply(200, {"messages": [], "total_count": 0})


def load(transport, retry=ONCE):
    return Store(transport, workspace="w", retry=retry).load_history("t")


@pytest.fixture
def sleeps(monkeypatch):
    async def sleep(seconds):
        slept.append(seconds)

    slept = []
    monkeypatch.setattr(anyio, "sleep", sleep)
    return slept


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (307, ml.APIError),
        (400, ml.InvalidRequestError),
        (401, ml.AuthenticationError),
        (403, ml.PermissionDeniedError),
        (404, ml.NotFoundError),
        (409, ml.ConflictError),
        (412, ml.PreconditionFailedError),
        (413, ml.PayloadTooLargeError),
        (422, ml.InvalidRequestError),
        (501, ml.ServerError),
    ],
)
async def test_a_refusal_has_its_own_type_and_is_not_retried(status, kind):
    transport = Scripted(reply(status, {"detail": "no"}))
    with pytest.raises(kind) as caught:
        await load(transport, QUICK)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), str(error)) == (kind, str(caught.value))
    assert (error.status, error.method, error.path) == (status, "GET", "/v1/threads/t/messages")
    assert len(transport.requests) == 1


@pytest.mark.parametrize(
    ("response", "kind", "excerpt"),
    [
        (reply(502, b"<h1>Bad Gateway</h1>" + b"x" * 9000), ml.ServerError, "502.*Bad Gateway"),
        (reply(200, b"<h1>Welcome</h1>"), ml.DecodeError, "200.*Welcome"),
        (reply(200, b""), ml.DecodeError, "200"),
        (reply(200, {"hello": "world"}), ml.DecodeError, "200.*hello"),
        (reply(200, {"messages": [None], "total_count": 1}), ml.DecodeError, "200"),
        (reply(404, b"<h1>No such page</h1>"), ml.UnknownRouteError, "404.*No such page"),
    ],
)
async def test_a_foreign_reply_is_a_typed_error_with_an_excerpt(response, kind, excerpt):
    with pytest.raises(kind, match=excerpt) as caught:
        await load(Scripted(response))
    assert caught.value.status == response.status
    assert len(str(caught.value)) < 450


async def test_a_wrong_base_url_is_never_an_empty_history(server):
    async with HttpTransport(f"{server.url}/v1") as transport:
        store = Store(transport, workspace="w")
        for method in (store.load_history, store.get_thread, store.delete_thread):
            with pytest.raises(ml.UnknownRouteError, match="base URL"):
                await method("t")


async def test_a_validation_error_does_not_echo_the_input(store):
    with pytest.raises(ml.InvalidRequestError, match="title") as caught:
        await store.create_thread(["confidential"])
    assert "confidential" not in str(caught.value)


async def test_a_server_that_fails_every_read_is_not_blamed_on_a_row():
    with pytest.raises(ml.ServerError):
        await load(Scripted(reply(500, {"detail": "Failed to get messages"})))


async def test_a_record_that_a_rollback_garbled_is_read_again():
    garbled = reply(400, {"detail": "2 validation errors for Workspace\ncreated_at"})
    assert await load(Scripted(garbled, EMPTY), QUICK) == []


async def test_waits_double_up_to_their_cap_and_the_last_error_surfaces(sleeps, caplog):
    transport = Scripted(reply(503, {"detail": "confidential"}))
    with pytest.raises(ml.ServerError):
        await load(transport, Retry(attempts=5, initial_delay=1, max_delay=4))
    assert len(transport.requests) == 5
    assert all(cap / 2 <= wait <= cap for wait, cap in zip(sleeps, [1, 2, 4, 4], strict=True))
    assert [record.name for record in caplog.records] == ["memorylayer_client"] * 4
    assert "503" in caplog.text
    assert "confidential" not in caplog.text


@pytest.mark.parametrize(
    ("limited", "wait"),
    [
        (reply(429, b"<html>", {"Retry-After": "7"}), 8),
        (reply(429, {"detail": "Rate limit exceeded", "retry_after": 3}), 4),
        (reply(429, {"detail": "Rate limit exceeded", "retry_after": 59}), 60),
        (reply(429, {"detail": "Rate limit exceeded", "retry_after": 0}), 0),
        (reply(429, b"", {"Retry-After": formatdate(0, usegmt=True)}), 0),
        (reply(429, b"", {"Retry-After": "soon"}), 0),
    ],
)
async def test_a_429s_delay_is_kept_to_with_the_second_that_was_rounded_off(sleeps, limited, wait):
    assert await load(Scripted(limited, EMPTY), Retry(initial_delay=0)) == []
    assert sleeps == [wait]


@pytest.fixture
def far_from_utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


async def test_a_date_that_names_no_zone_is_in_gmt(far_from_utc):
    in_an_hour = time.asctime(time.gmtime(time.time() + 3600))
    with pytest.raises(ml.RateLimitError) as caught:
        await load(Scripted(reply(429, b"", {"Retry-After": in_an_hour})))
    assert 3000 < caught.value.retry_after <= 3600


def test_waits_and_the_time_limit_follow_the_event_loops_clock():
    async def give_up():
        with pytest.raises(TransportError):
            await load(Scripted(TransportError("lost")), Retry(attempts=10**6, total_time=60))
        return trio.current_time()

    assert 55 <= trio.run(give_up, clock=trio.testing.MockClock(autojump_threshold=0)) <= 60


@pytest.mark.parametrize("retry", [None, 3, False])
def test_a_retry_that_is_no_policy_is_refused_on_construction(retry):
    with pytest.raises(ValueError, match=r"Retry\(attempts=1\)"):
        Store(Scripted(), workspace="w", retry=retry)


@pytest.mark.parametrize("retry", [Retry(max_retry_after=5), Retry(total_time=5)])
async def test_a_delay_past_either_cap_ends_the_call_at_once(sleeps, retry):
    with pytest.raises(ml.RateLimitError) as caught:
        await load(Scripted(reply(429, b"", {"Retry-After": "10"})), retry)
    assert (caught.value.retry_after, sleeps) == (10, [])


async def test_an_append_that_was_not_delivered_is_sent_again_without_a_read():
    empty = reply(200, {"messages": [], "total_count": 0})
    transport = Scripted(empty, TransportError("down", maybe_delivered=False))
    with pytest.raises(TransportError):
        await Store(transport, workspace="w", retry=QUICK).append_messages("t", numbered(1))
    assert [request.method for request in transport.requests[1:]] == ["POST"] * QUICK.attempts


async def test_a_save_and_its_read_back_do_not_multiply_their_attempts():
    transport = Scripted(TransportError("lost"))
    with pytest.raises(TransportError):
        await Store(transport, workspace="w", retry=QUICK).append_messages("t", numbered(1))
    assert len(transport.requests) == QUICK.attempts


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_cancelling_a_wait_between_attempts_is_not_wrapped():
    with pytest.raises(TimeoutError), anyio.fail_after(0.05):
        await load(Scripted(TransportError("lost")), Retry(initial_delay=30, max_delay=30))


@pytest.mark.parametrize("workspace", ["", "a/b", ".hidden", "é", "x" * 129, None])
def test_a_bad_workspace_is_refused_on_construction(workspace):
    with pytest.raises(ValueError, match="workspace"):
        Store(Scripted(), workspace=workspace)
