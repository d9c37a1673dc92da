import contextlib
import uuid

import pytest

import memorylayer_client as ml
from memorylayer_client.testing import FaultyTransport
from tests.samples import creation
from tests.support import ONCE, QUICK, gather, ids, is_append, numbered

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        ("door", "known_by"),
        [("nginx", "proxy"), ("aiohttp-nginx", "client"), ("aether", "client")],
    ),
]


@pytest.fixture
def proxy_url(request, known_by):
    return f"{request.getfixturevalue('nginx')}/memory" if known_by == "proxy" else None


@pytest.fixture
async def both(transport, proxy_url, workspace):
    """Makes a client for Alice and one for Bob, as copies of one where they can be."""

    def build(kind, wrap=lambda transport: transport, **options):
        options = {"workspace": workspace, "retry": QUICK, **options}
        if own:
            return [kind(wrap(one), **options) for one in own]
        shared = kind(wrap(transport), **options)
        return [
            shared.using(authority=ml.Authority(grant_id=f"grant-for-{user}", subject_id=user))
            for user in ("alice", "bob")
        ]

    async with contextlib.AsyncExitStack() as stack:
        own = [
            await stack.enter_async_context(ml.HttpTransport(proxy_url, api_key=f"token-of-{user}"))
            for user in ("alice", "bob")
            if proxy_url
        ]
        yield build


@pytest.mark.parametrize("ownership", ["workspace", "user"])
async def test_two_users_with_the_same_ids_each_keep_their_own_transcript(both, ownership):
    def unreliable(transport):
        return FaultyTransport(transport, drop=0.1, lose_reply=0.1, delay=0.1, when=is_append)

    async def converse(store, sent):
        for end in range(2, 31, 2):
            await store.save_history(thread, sent[:end])

    thread, said = uuid.uuid4().hex, [numbered(30, text="alice"), numbered(30, text="bob")]
    await gather(*map(converse, both(ml.Store, unreliable, ownership=ownership), said))
    alice, bob = both(ml.Store, ownership=ownership)
    assert [await alice.load_history(thread), await bob.load_history(thread)] == said
    assert (await bob.get_thread(thread)).user_id == "bob"
    await alice.delete_thread(thread)
    assert await bob.save_history(thread, said[1]) == ml.SaveResult()
    assert await bob.load_history(thread) == said[1]


async def test_the_second_user_needs_no_retries_and_then_one_write_and_its_check_a_turn(both):
    def record(transport):
        recorders.append(FaultyTransport(transport))
        return recorders[-1]

    recorders, sent = [], numbered(6)
    alice, bob = both(ml.Store, record, retry=ONCE)
    await alice.save_history("t", sent)
    assert (await bob.append_messages("t", sent[:2])).appended == ("m1", "m2")
    await bob.save_history("t", sent[:4])
    recorders[-1].requests.clear()
    assert (await bob.save_history("t", sent)).appended == ("m5", "m6")
    assert [request.method for request in recorders[-1].requests] == ["POST", "GET"]


async def test_a_users_home_is_the_same_from_every_workspace_and_theirs_alone(both):
    alice, bob = both(ml.Store, ownership="user")
    thread, sent = await alice.create_thread("Mine"), numbered(2)
    await alice.save_history(thread.id, sent)
    assert await alice.using(workspace="elsewhere").load_history(thread.id) == sent
    await bob.refresh()
    assert thread.id in ids(alice.threads)
    assert thread.id not in ids(bob.threads)
    assert await bob.load_history(thread.id) == []


@pytest.mark.parametrize("query", ["favourite drink", ""])
async def test_users_recall_and_forget_only_their_own_memories(both, query):
    alice, bob = both(ml.Recaller)
    hers = await alice.remember("My favourite drink is tea")
    assert await bob.recall(query) == []
    his = await bob.remember("My favourite drink is tea")
    assert not await bob.forget(hers.id)
    assert [ids(await user.recall(query)) for user in (alice, bob)] == [[hers.id], [his.id]]


async def test_each_user_has_their_own_memory_keys(both):
    editors = both(ml.RefinementResourceEditor)
    made = [await editor.apply("op", creation("memory")) for editor in editors]
    again = [await editor.apply("op", creation("memory")) for editor in editors]
    assert made[0].after.resource_id != made[1].after.resource_id
    assert [step.after for step in again] == [step.after for step in made]


async def test_a_users_mcp_server_is_in_their_catalog_only(both):
    alice, bob = both(ml.CatalogProvider)
    body = {"name": "mail", "transport": "stdio", "command": "mail", "env": {"KEY": "hers"}}
    await alice._api.call(alice._api.request("POST", "/v1/mcp-servers", body=body), dict)
    assert [server.env for server in (await alice.load()).mcp_servers] == [{"KEY": "hers"}]
    assert (await bob.load()).mcp_servers == ()
