"""Workspaces on a server that creates none by itself."""

import pytest

import memorylayer_client as ml
from memorylayer_client.keyvalue import RemoteMemory
from tests.samples import VIEW, binding, creation, observation, refinement
from tests.support import ONCE, Meter, gather, get, numbered

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("postgresql")]

ALICE = ml.Authority(grant_id="grant", subject_id="alice")
FIRST_WRITES = {
    "save": lambda make: make(ml.Store).save_history("t", numbered(2)),
    "thread": lambda make: make(ml.Store).create_thread("Title"),
    "remember": lambda make: make(ml.Recaller).remember("Tea is at five"),
    "note": lambda make: make(ml.RefinementResourceEditor).apply("op", creation("prompt_note")),
    "skill": lambda make: make(ml.RefinementResourceEditor).apply("op", creation("skill")),
    "record": lambda make: make(ml.RefinementRecordStore).append("op", refinement()),
    "view": lambda make: make(ml.WorkspaceViewPublisher).publish(VIEW, observation()),
}


def exists(raw, workspace):
    return raw.get(f"/v1/workspaces/{workspace}").status_code == 200


def scoped(server, *workspaces):
    """A transport whose grants cover only these workspaces."""
    return ml.HttpTransport(server.url, headers={"X-Aether-Workspace-Scope": ",".join(workspaces)})


@pytest.mark.parametrize("write", FIRST_WRITES)
async def test_a_first_write_creates_its_workspace_without_a_retry(make, raw, workspace, write):
    await FIRST_WRITES[write](lambda kind: make(kind, retry=ONCE))
    assert exists(raw, workspace)


async def test_a_first_write_creates_a_companion_and_the_users_home(server, make, workspace):
    await make(RemoteMemory).set("key", 1)
    assert await make(RemoteMemory).get("key") == 1
    async with ml.HttpTransport(server.url) as transport:
        own = make(ml.Store, transport, authority=ALICE, ownership="user")
        await own.save_history(workspace, sent := numbered(2))
        assert await own.load_history(workspace) == sent


async def test_racing_first_writes_are_all_stored(new_store):
    await gather(*(new_store().save_history(f"t{n}", numbered(1)) for n in range(8)))
    assert len(await new_store().list_threads().collect()) == 8


async def test_a_workspace_that_exists_keeps_its_name_settings_and_tags(store, raw, workspace):
    wanted = {"id": workspace, "name": "Support", "settings": {"a": 1}, "tags": ["live"]}
    raw.post("/v1/workspaces", json=wanted, params={"workspace_id": ""}).raise_for_status()
    await store.ensure_workspace()
    await store.save_history("t", numbered(1))
    assert wanted.items() <= get(raw, f"/v1/workspaces/{workspace}")["workspace"].items()


async def test_reads_and_deletes_find_a_missing_workspace_empty_and_leave_it_missing(
    make, raw, workspace
):
    store, recaller = make(ml.Store, retry=ONCE), make(ml.Recaller, retry=ONCE)
    assert await store.load_history("t") == []
    assert await store.get_thread("t") is None
    assert await store.list_threads().collect() == []
    assert await recaller.recall("tea") == await recaller.memories().collect() == []
    assert not await recaller.forget("mem_1", erase=True)
    assert (await make(ml.CatalogProvider).load()).skills == ()
    assert await make(RemoteMemory).get("key") is None
    await store.delete_history("t")
    await store.delete_thread("t")
    await store.delete_workspace()
    assert not exists(raw, workspace)
    assert not exists(raw, f"{workspace}.named-memory")


async def test_a_grant_that_may_not_create_the_workspace_is_told_so_at_once(
    server, make, workspace
):
    async with scoped(server, workspace) as transport:
        meter = Meter(transport)
        with pytest.raises(ml.NotFoundError, match=f"'{workspace}' does not exist.*_default"):
            await make(ml.Store, meter, authority=ALICE).save_history("t", numbered(1))
        assert len(meter.requests) < 15


async def test_a_scoped_grant_works_on_the_routes_under_workspaces(server, make, workspace):
    names = workspace, f"{workspace}.named-memory"
    for name in names:
        await make(ml.Store, workspace=name).ensure_workspace()
    async with scoped(server, *names) as transport:
        await make(ml.Store, transport, authority=ALICE).ensure_workspace()
        memory = make(RemoteMemory, transport, authority=ALICE)
        await memory.set("key", 1)
        assert await memory.get("key") == 1
        publisher = make(ml.WorkspaceViewPublisher, transport, authority=ALICE)
        await publisher.publish(VIEW, observation())
        bound = binding(workspace)
        await publisher.authorize_binding(bound, requester=bound.tool_host_id)
        with pytest.raises(ml.PermissionDeniedError, match="scope"):
            await make(ml.Recaller, transport, authority=ALICE, workspace="other").recall("tea")


async def test_a_scoped_grant_creates_a_workspace_where_writes_do(_sqlite_server, make, workspace):
    async with scoped(_sqlite_server, workspace) as transport:
        meter = Meter(transport)
        await make(ml.Store, meter, authority=ALICE).ensure_workspace()
        assert (await transport.send(meter.requests[0])).status == 200
