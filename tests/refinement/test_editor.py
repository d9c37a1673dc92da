import runpy
from pathlib import Path

import attrs
import pytest

from memorylayer_client import (
    ConflictError,
    NotFoundError,
    PreconditionFailedError,
    RefinementResourceEditor,
)
from memorylayer_client._resources.refinement.kinds import KINDS
from tests.samples import change, content, creation
from tests.support import Scripted, Via, get

pytestmark = pytest.mark.anyio
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def editor(make):
    return make(RefinementResourceEditor)


async def whole_life(editor, kind):
    steps = [await editor.apply("create", creation(kind))]
    for action in ("replace", "delete", "restore"):
        steps.append(await editor.apply(action, change(action, steps[-1])))
    return steps


@each_kind
@pytest.mark.parametrize("replies_lost", [False, True])
async def test_each_action_has_one_effect_and_both_snapshots(
    make, forgetful, raw, kind, replies_lost
):
    steps = await whole_life(
        make(RefinementResourceEditor, forgetful if replies_lost else None), kind
    )
    assert [step.replayed for step in steps] == [replies_lost] * 4
    assert [step.before for step in steps] == [None] + [step.after for step in steps[:3]]
    assert [step.after.deleted for step in steps] == [False, False, True, False]
    assert [step.after.metadata for step in steps] == [{"source": "one"}] + [{"source": "two"}] * 3
    assert "two" in steps[1].after.content.values()
    history = get(raw, f"{KINDS[kind].route}/{steps[0].after.resource_id}/revisions")["revisions"]
    assert [state["action"] for state in history] == ["restore", "delete", "replace", "create"]


@each_kind
async def test_a_replay_gives_the_snapshots_of_its_own_time(editor, kind):
    steps = await whole_life(editor, kind)
    await editor.apply("finally", change("delete", steps[-1]))
    assert await whole_life(editor, kind) == [attrs.evolve(step, replayed=True) for step in steps]


@each_kind
async def test_each_edit_can_be_reversed(editor, kind):
    created = await editor.apply("create", creation(kind))
    replaced = await editor.apply("replace", change("replace", created))
    undone = await editor.apply("undo", replaced.reverse("Worse"))
    assert attrs.evolve(undone.after, etag=None) == attrs.evolve(created.after, etag=None)
    deleted = await editor.apply("delete", change("delete", undone))
    assert not (await editor.apply("undelete", deleted.reverse("Needed"))).after.deleted
    assert created.reverse("Not needed").action == "delete"


@each_kind
async def test_an_edit_for_another_revision_key_or_id_changes_nothing(editor, kind):
    created = await editor.apply("create", creation(kind))
    current = await editor.apply("replace", change("replace", created))
    edit = change("delete", current)
    for wrong, error in [
        (change("replace", created, "three"), PreconditionFailedError),
        (attrs.evolve(edit, resource_key="other"), ConflictError),
        (attrs.evolve(edit, resource_id="missing"), NotFoundError),
    ]:
        with pytest.raises(error):
            await editor.apply("wrong", wrong)
    assert (await editor.apply("delete", edit)).before == current.after


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (creation("prompt_note", colour="red"), "unknown field 'colour'"),
        (creation("prompt_note", enabled="no"), "enabled must be a bool"),
        (creation("prompt_note", schema_version=2**63), "schema_version"),
        (creation("prompt_note", metadata={"n": 10**400}), "too large"),
        (creation("agent_specification", instructions="語" * 22_000), "over 65536 bytes"),
        (creation("agent_specification", schema_version=2), "every load"),
        (creation("prompt_note", "my key"), "resource_key"),
        (creation("memory", type=None), "lacks"),
        (creation("memory", "a:b"), "resource_key"),
        (creation("skill", "Upper"), "skill name"),
        (creation("skill", enabled=False), "enabled"),
        (attrs.evolve(creation("skill"), action="delete"), "expected_etag"),
        (attrs.evolve(creation("skill"), resource_kind="tool"), "resource_kind"),
    ],
)
async def test_a_bad_edit_is_refused_before_any_request(make, edit, cause):
    with pytest.raises(ValueError, match=cause):
        await make(RefinementResourceEditor, Scripted()).apply("op", edit)


@pytest.mark.parametrize("kind", ["memory", "skill"])
async def test_the_id_of_a_create_serves_one_later_edit(editor, kind):
    created = await editor.apply("job", creation(kind))
    replaced = await editor.apply("job", change("replace", created))
    assert (replaced.replayed, replaced.before) == (False, created.after)
    with pytest.raises(ConflictError, match="already used"):
        await editor.apply("job", change("replace", replaced, "three"))
    await editor.apply("delete", change("delete", replaced))
    again = await editor.apply("job", change("replace", created))
    assert again == attrs.evolve(replaced, replayed=True)


@each_kind
async def test_get_gives_the_latest_revision_even_a_deleted_one(editor, kind):
    await editor.apply("other", creation(kind, "other"))
    assert await editor.get(kind, "thing") is None
    step = await editor.apply("create", creation(kind))
    for action in ("replace", "delete", "restore"):
        assert await editor.get(kind, "thing") == step.after
        step = await editor.apply(action, change(action, step))


@pytest.mark.parametrize(("kind", "key"), [("tool", "thing"), ("skill", "my key"), ("skill", None)])
async def test_a_bad_get_is_refused_before_any_request(make, kind, key):
    with pytest.raises(ValueError, match=r"kind|key"):
        await make(RefinementResourceEditor, Scripted()).get(kind, key)


@pytest.mark.both_editions
@pytest.mark.parametrize("kind", ["skill", "prompt_note"])
@pytest.mark.parametrize("made_by", ["the script", "another client"])
async def test_the_deploy_recipe_publishes_again_and_again_and_meets_no_conflict(
    make, transport, raw, kind, made_by
):
    async def send(request):
        response = await transport.send(request)
        assert response.status != 409, "that is when SQLite rolls back"
        return response

    async def publish(text):
        await names["publish"](editor, kind, "thing", content(kind, text))
        found = await editor.get(kind, "thing")
        assert (found.deleted, found.content["enabled"]) == (False, True)
        assert text in found.content.values()
        return f"{KINDS[kind].route}/{found.resource_id}", {"if-match": found.etag}

    names = runpy.run_path(Path(__file__).parents[2] / "examples" / "recipes" / "publish.py")
    editor = make(RefinementResourceEditor, Via(send))
    if made_by == "another client":
        body = content(kind) | {KINDS[kind].key_field: "thing"}
        headers = {"idempotency-key": "theirs", "if-none-match": "*"}
        raw.post(KINDS[kind].route, json=body, headers=headers).raise_for_status()
    for text in ("one", "one", "two", "one"):
        path, headers = await publish(text)
    disabled = content(kind) | {"enabled": False}
    raw.put(path, json=disabled, headers=headers | {"idempotency-key": "off"}).raise_for_status()
    for number in "12":
        path, headers = await publish("one")
        raw.delete(path, headers=headers | {"idempotency-key": number}).raise_for_status()
    assert (await publish("three"))[0] == path
