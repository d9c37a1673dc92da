import attrs
import pytest
from scitrera_aether_client import AsyncServiceClient
from scitrera_aether_client.proto import aether_pb2
from scitrera_aether_client.proxy import ProxyError

from memorylayer_client import (
    Authority,
    PayloadTooLargeError,
    Recaller,
    Request,
    Store,
    TransportError,
    aether,
)
from memorylayer_client.aether import AetherTransport
from memorylayer_client.keyvalue import RemoteMemory
from tests.support import QUICK, Via, is_append, numbered

pytestmark = pytest.mark.anyio

PING = Request("GET", "/v1/workspaces")
KINDS = dict(aether_pb2.ProxyError.Kind.items())


async def verdict(transport, request=PING):
    with pytest.raises(TransportError) as caught:
        await transport.send(request)
    return caught.value.maybe_delivered, caught.value.permanent


async def test_real_failures_say_whether_the_request_may_have_run(aether_client):
    transport = AetherTransport(aether_client)
    forged = Request("GET", "/v1/workspaces", authority=Authority(grant_id="x", subject_id="alice"))
    assert await verdict(transport, forged) == (False, True)
    assert await verdict(transport, Request("GET", "/health")) == (False, True)
    assert await verdict(AetherTransport(aether_client, target="sv::nobody")) == (True, False)
    assert await verdict(AetherTransport(aether_client, timeout=1e-6)) == (True, False)


@pytest.mark.parametrize(
    ("name", "kind"), [kind for kind in KINDS.items() if "LARGE" not in kind[0]]
)
async def test_every_kind_of_gateway_error_is_mapped(aether_client, monkeypatch, name, kind):
    async def fail(*args, **options):
        raise ProxyError("no", kind=kind)

    monkeypatch.setattr(aether, "proxy_http_async", fail)
    refused = name in ("ACL_DENIED", "DECODE_FAILED")
    assert await verdict(AetherTransport(aether_client)) == (not refused, refused)


async def test_a_batch_that_is_too_large_is_halved(aether_client, workspace, monkeypatch):
    async def limited(client, target, method, path, headers, body, **options):
        if len(body) > 10_000:
            raise ProxyError("no", kind=KINDS["PAYLOAD_TOO_LARGE"])
        return await unlimited(client, target, method, path, headers, body, **options)

    unlimited = aether.proxy_http_async
    monkeypatch.setattr(aether, "proxy_http_async", limited)
    store = Store(AetherTransport(aether_client), workspace=workspace)
    await store.save_history("t", sent := numbered(20, text="x" * 1000))
    assert await store.load_history("t") == sent
    with pytest.raises(PayloadTooLargeError, match="Aether") as caught:
        await store.append_messages("t", numbered(1, "large", "x" * 10_000))
    assert caught.value.status is None


def shedding(client, chunk, when):
    """A transport on which the relay drops one chunk of the first call that passes `when`."""

    async def send(request):
        if when(request) and not transport.failures:
            request = attrs.evolve(request, headers={**request.headers, "x-shed": chunk})
        try:
            return await AetherTransport(client).send(request)
        except TransportError as error:
            transport.failures.append(error.maybe_delivered)
            raise

    transport = Via(send)
    transport.failures = []
    return transport


@pytest.mark.parametrize("letter", ["x", "日"])
@pytest.mark.parametrize("chunk", ["request 0", "reply 0"])
async def test_a_message_that_loses_a_chunk_on_its_way_is_stored_once(
    aether_client, workspace, chunk, letter
):
    transport = shedding(aether_client, chunk, is_append)
    store = Store(transport, workspace=workspace, retry=QUICK)
    await store.save_history(
        "t", sent := numbered(1, text=letter * (500_000 // len(letter.encode())))
    )
    assert transport.failures == [chunk.startswith("reply")]
    assert await store.load_history("t") == sent


async def test_what_could_lose_a_chunk_from_its_middle_is_not_sent(aether_client, workspace):
    def on_a_busy_gateway(kind):
        transport = shedding(aether_client, "request 1", lambda sent: len(sent.body) > 2**19)
        return kind(transport, workspace=workspace, retry=QUICK)

    store, recaller, memory = map(on_a_busy_gateway, (Store, Recaller, RemoteMemory))
    await memory.set("key", "old")
    for write in (
        lambda: store.append_messages("t", numbered(1, text="x" * 600_000)),
        lambda: recaller.remember("x" * 600_000),
        lambda: memory.set("key", "é" * 100_000),
    ):
        with pytest.raises(PayloadTooLargeError, match="over HTTP") as caught:
            await write()
        assert caught.value.status is None
    assert await store.load_history("t") == await recaller.recall("") == []
    assert await memory.get("key") == "old"


async def test_a_reply_with_a_gap_inside_one_text_is_read_again(aether_client, workspace):
    sent = numbered(2, text="x" * 500_000)
    await Store(AetherTransport(aether_client), workspace=workspace).save_history("t", sent)
    transport = shedding(aether_client, "reply 2", lambda request: request.method == "GET")
    assert await Store(transport, workspace=workspace, retry=QUICK).load_history("t") == sent
    assert transport.failures == [True]


async def test_a_broken_reply_with_no_length_counts_as_perhaps_delivered(
    aether_client, monkeypatch
):
    async def cut(*args, **options):
        headers = {"Content-Type": "application/json"}
        return aether_pb2.ProxyHttpResponse(status_code=200, headers=headers, body=b'{"a": [')

    monkeypatch.setattr(aether, "proxy_http_async", cut)
    assert await verdict(AetherTransport(aether_client)) == (True, False)


async def test_the_envelope_names_the_workspace(aether_client, workspace, monkeypatch):
    async def record(*args, **options):
        named.add(options["app_workspace"])
        return await forward(*args, **options)

    named, forward = set(), aether.proxy_http_async
    monkeypatch.setattr(aether, "proxy_http_async", record)
    store = Store(AetherTransport(aether_client), workspace=workspace)
    await store.ensure_workspace()
    await store.save_history("t", numbered(1))
    assert named == {workspace}


async def test_without_a_connection_a_request_fails_as_not_delivered(aether_client):
    await aether_client.close()
    for client in (aether_client, AsyncServiceClient("tests", "never-connected")):
        maybe_delivered, _ = await verdict(AetherTransport(client, timeout=3600))
        assert not maybe_delivered


@pytest.mark.parametrize("name", ["a b", "a#b", "a?b", "50%", "日本"])
async def test_an_id_that_would_name_another_thread_is_refused(aether_client, workspace, name):
    store = Store(AetherTransport(aether_client), workspace=workspace)
    with pytest.raises(ValueError, match="Aether"):
        await store.append_messages(name, numbered(1))
    assert await store.list_threads().collect() == []
