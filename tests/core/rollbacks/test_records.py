"""Named values, notes, specifications, refinement records and views: one statement each."""

import pytest

import memorylayer_client as ml
from memorylayer_client.keyvalue import RemoteMemory
from tests.conflicts import rival
from tests.core.rollbacks.steps import uncommitted, undone
from tests.samples import VIEW, binding, change, creation, observation, refinement
from tests.support import Meter

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only("only SQLite shares a connection")]

INSERT, UPDATE = "INSERT INTO versioned_resource_heads", "UPDATE versioned_resource_heads"


async def test_named_values_are_written_once(make, interfering):
    memory = make(RemoteMemory)
    with interfering([*undone(INSERT), (INSERT, "wait"), *undone(INSERT)]):
        assert await memory.create("runs", 1)
    with interfering(undone(UPDATE) * 2):
        assert await memory.update("runs", lambda runs: runs + 1) == 2
    assert await memory.get("runs") == 2
    with interfering(undone(UPDATE)):
        await memory.set("runs", 7)
    assert await memory.get("runs") == 7
    with interfering(undone(UPDATE)):
        assert await memory.delete("runs")
    assert await memory.list() == []


async def test_a_value_that_is_always_undone_raises_within_the_policy(make, interfering):
    memory = make(RemoteMemory, retry=ml.Retry(attempts=2))
    await memory.set("runs", 1)
    with (
        interfering(undone(UPDATE) * 5),
        pytest.raises(ml.ServerError, match="rolled the write back") as caught,
    ):
        await memory.set("runs", 2)
    assert (type(caught.value), caught.value.status) == (ml.ServerError, None)
    assert await memory.get("runs") == 1


async def test_setting_a_value_that_is_there_uncommitted_keeps_it(make, server, interfering):
    memory = make(RemoteMemory)
    await memory.set("colour", "red")
    with rival(server.url) as other:
        with interfering(uncommitted(UPDATE)):
            await make(RemoteMemory).set("colour", "blue")
        await memory.set("colour", "blue")
        other.roll_back()
    assert await memory.get("colour") == "blue"


async def test_a_replay_of_what_is_uncommitted_keeps_it(make, server, interfering):
    records = make(ml.RefinementRecordStore)
    with rival(server.url) as other:
        with interfering(uncommitted(INSERT)):
            await records.append("op", refinement())
        stored = await records.append("op", refinement())
        other.roll_back()
    assert await records.query().collect() == [stored.record]


@pytest.mark.parametrize("kind", ["prompt_note", "agent_specification"])
async def test_edits_take_effect_once(make, interfering, committed, workspace, kind):
    editor, edit = make(ml.RefinementResourceEditor), creation(kind)
    query = "SELECT revision, etag FROM versioned_resource_heads WHERE workspace_id = ?"
    for revision, following in enumerate(["replace", "delete", "restore", "replace"], 1):
        with interfering(undone(INSERT if revision == 1 else UPDATE)):
            done = await editor.apply(f"op{revision}", edit)
        assert committed(query, workspace) == [(revision, done.after.etag)]
        edit = change(following, done)


async def test_a_record_is_stored_once(make, interfering):
    records = make(ml.RefinementRecordStore)
    with interfering(undone(INSERT)):
        stored = await records.append("op", refinement())
    assert await records.query().collect() == [stored.record]


async def test_an_observation_is_published(make, interfering, workspace):
    publisher = make(ml.WorkspaceViewPublisher)
    with interfering(undone(INSERT)):
        await publisher.publish(VIEW, observation())
    with interfering(undone(UPDATE)):
        await publisher.publish(VIEW, observation(2, root_ref="root-2"))
    validator = make(ml.WorkspaceBindingValidator)
    await validator.validate(binding(workspace, root_ref="root-2"))
    with pytest.raises(ml.BindingError):
        await validator.validate(binding(workspace, root_ref="root-1"))


async def test_confirming_a_named_value_costs_no_request(make, transport):
    memory = make(RemoteMemory, meter := Meter(transport))
    await memory.set("runs", 1)
    meter.reset()
    await memory.set("runs", 2)
    assert len(meter.requests) <= 2
