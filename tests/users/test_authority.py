"""An authority that does not reach the server as a user is an error, and finding out is cheap."""

import contextlib

import attrs
import pytest

import memorylayer_client as ml
from memorylayer_client import AuthenticationError, Authority, HttpTransport, Store, TransportError
from memorylayer_client.keyvalue import RemoteMemory
from memorylayer_client.testing import FaultyTransport
from tests.memory.helpers import known_to_proxy
from tests.support import ONCE, Via, gather, is_about_the_caller, numbered, reply

pytestmark = pytest.mark.anyio

ALICE, BOB = (Authority(grant_id="grant", subject_id=name) for name in ("alice", "bob"))
CALLS = {
    "load": (Store, lambda store: store.load_history("t")),
    "save": (Store, lambda store: store.save_history("t", numbered(1))),
    "list": (Store, lambda store: store.list_threads().collect()),
    "delete": (Store, lambda store: store.delete_thread("t")),
    "follow": (Store, lambda store: anext(store.follow("t"))),
    "ping": (Store, lambda store: store.ping()),
    "recall": (ml.Recaller, lambda recaller: recaller.recall("address")),
    "remember": (ml.Recaller, lambda recaller: recaller.remember("I live here")),
    "named value": (RemoteMemory, lambda memory: memory.set("key", 1)),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_server_without_users_is_asked_nothing_else(userless_server, call):
    kind, act = CALLS[call]
    async with HttpTransport(userless_server.url) as transport:
        recorder = FaultyTransport(transport)
        for _ in range(2):
            with pytest.raises(AuthenticationError, match="ignores the authority"):
                await act(kind(recorder, workspace="w", authority=ALICE))
    assert all(map(is_about_the_caller, recorder.requests))


@pytest.mark.both_editions
async def test_so_is_one_behind_a_transport_that_drops_the_authority(transport, new_store):
    careless = Via(lambda request: transport.send(attrs.evolve(request, authority=None)))
    await new_store(careless).save_history("t", numbered(1))
    with pytest.raises(AuthenticationError, match="ignores the authority"):
        await new_store(careless, authority=ALICE).load_history("t")


async def test_a_proxy_that_runs_requests_as_its_caller_shows_by_that_callers_threads(
    transport, new_store, workspace
):
    as_the_worker = known_to_proxy(transport, f"worker-{workspace}")
    await new_store(as_the_worker, ownership="user").create_thread()
    with pytest.raises(TransportError, match="does not pass the authority on"):
        await new_store(as_the_worker, authority=ALICE).load_history("t")


@pytest.mark.both_editions
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("ownership", ["workspace", "user"])
async def test_behind_such_a_proxy_no_user_reads_what_another_has_saved(
    transport, new_store, workspace, ownership, verify
):
    def new_process():
        as_the_worker = known_to_proxy(transport, f"worker-{workspace}")
        return new_store(as_the_worker, ownership=ownership, verify=verify)

    store = new_process()
    assert await store.using(authority=BOB).load_history("t") == []
    with contextlib.suppress(TransportError):
        await store.using(authority=ALICE).save_history("t", numbered(1))
    for reader in (store, store, new_process()):
        with pytest.raises(TransportError, match="does not pass the authority on"):
            await reader.using(authority=BOB).load_history("t")


@pytest.mark.both_editions
async def test_a_transports_clients_and_users_share_its_three_checks(
    transport, new_store, workspace
):
    recorder = FaultyTransport(transport)
    users = [Authority(grant_id="grant", subject_id=f"{workspace}-{n}") for n in range(10)]
    stores = [new_store(recorder, authority=user) for user in users]
    await gather(*[store.load_history("t") for store in stores])
    assert sum(map(is_about_the_caller, recorder.requests)) == 2
    for store in stores[:3]:
        await store.append_messages("t", [ml.ChatMessage.user("Hello")])
    assert sum(map(is_about_the_caller, recorder.requests)) == 3


async def test_a_transport_that_takes_no_weak_reference_is_checked_too(userless_server):
    class Slotted:
        __slots__ = ()

        async def send(self, request):
            return await transport.send(request)

    async with HttpTransport(userless_server.url) as transport:
        with pytest.raises(AuthenticationError, match="ignores the authority"):
            await Store(Slotted(), workspace="w", authority=ALICE).ping()


async def test_a_proxys_refusal_is_not_taken_to_mean_that_there_is_no_user(transport, new_store):
    async def send(request):
        return refusals.pop() if refusals else await hers.send(request)

    hers, refusals = known_to_proxy(transport, "alice"), [reply(401, {"detail": "expired"})]
    store = new_store(Via(send), retry=ONCE)
    with pytest.raises(AuthenticationError, match="expired"):
        await store.save_history("t", numbered(1))
    await store.save_history("t", numbered(1))
    assert [thread.user_id for thread in await store.list_threads().collect()] == ["alice"]
