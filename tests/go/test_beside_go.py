"""A Go worker and a Python one share threads, the catalog, edits, records and views."""

from datetime import UTC, datetime, timedelta

import attrs
import pytest
import scitrera_messaging_spec as spec

import memorylayer_client as ml
from tests import samples
from tests.go.worker import KINDS, GoWorker, reverse
from tests.samples import change, creation, refinement
from tests.support import Scripted, Via, get, ids, numbered

pytestmark = pytest.mark.anyio
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def go(raw, workspace):
    return GoWorker(raw, workspace)


@pytest.fixture
def editor(make):
    return make(ml.RefinementResourceEditor)


@pytest.fixture
def records(make):
    return make(ml.RefinementRecordStore)


def said_in_go(message_id):
    return spec.ChatMessage(id=message_id, role="user", content=[spec.TextPart(text=message_id)])


def go_edit(kind, action, previous=None, text="one"):
    edit = {"action": action, "resource_kind": kind, "resource_key": "thing", "reason": "Why"}
    if previous:
        after = previous["after"]
        edit |= {"resource_id": after["resource_id"], "expected_etag": after["etag"]}
    if action in ("create", "replace"):
        edit["content"] = content = samples.content(kind, text)
        if kind == "memory":
            content["refinement_metadata"] = content.pop("metadata")
        if (kind, action) == ("skill", "replace"):
            content["enabled"] = True
    return edit


def go_record(key, edits, **fields):
    step = attrs.asdict(refinement(key, **fields))
    restores = any(edit["action"] == "restore" for edit in edits)
    return step | {"edits": edits, "schema_version": 1 + restores}


APPLIED = {"phase": "application", "outcome": "applied"}


async def test_each_side_continues_the_others_thread_without_repeating_it(go, store):
    thread_id = go.create_thread()
    go.save(thread_id, [said_in_go("g1")])
    history = await store.load_history(thread_id)
    assert (await store.save_history(thread_id, history + numbered(2))).appended == ("m1", "m2")
    go.save(thread_id, [*go.load(thread_id), said_in_go("g2")])
    assert ids(go.load(thread_id)) == ids(await store.load_history(thread_id))
    assert [one.content[0].text for one in go.load(thread_id)] == ["g1", "text 1", "text 2", "g2"]


async def test_each_side_sees_what_the_other_removed(go, store):
    await store.save_history("t", numbered(3))
    await store.remove_messages("t", ["m2"])
    assert ids(go.load("t")) == ["m1", "m3"]
    go.clear("t")
    assert await store.load_history("t") == []


def shown_in_go(go, thread_id):
    """Each message's role, and its text or the kind of its control part."""
    parts = [(one.role, part) for one in go.load(thread_id) for part in one.content]
    return [(role, part.kind if part.type == "control" else part.text) for role, part in parts]


@pytest.mark.both_editions
async def test_go_sees_one_control_message_after_our_clear_and_what_it_sends_then_stays(
    go, store, new_store
):
    thread_id = go.create_thread()
    go.save(thread_id, [said_in_go("g1")])
    await store.append_messages(thread_id, numbered(2))
    await store.delete_history(thread_id)
    tombstone = ("system", "memorylayer_client.cleared")
    assert shown_in_go(go, thread_id) == [tombstone]

    go.save(thread_id, [*go.load(thread_id), said_in_go("g2")])
    assert shown_in_go(go, thread_id) == [tombstone, ("user", "g2")]
    for reader in store, new_store():
        assert ids(await reader.load_history(thread_id)) == ["g2"]
    await store.append_messages(thread_id, numbered(1, "new"))
    assert shown_in_go(go, thread_id) == [("user", "g2"), ("user", "text 1")]
    assert ids(await new_store().load_history(thread_id)) == ["g2", "new1"]


@pytest.mark.both_editions
async def test_a_message_that_go_sends_while_our_clear_tidies_stays(go, new_store, transport):
    async def send(request):
        if request.method == "DELETE" and pending:
            go.save("t", [pending.pop()])
        return await transport.send(request)

    pending = [said_in_go("g1")]
    await new_store().append_messages("t", numbered(3))
    await new_store(Via(send)).delete_history("t")
    assert ids(await new_store().load_history("t")) == ["g1"]
    assert shown_in_go(go, "t") == [("system", "memorylayer_client.cleared"), ("user", "g1")]


@pytest.mark.both_editions
async def test_go_sees_a_control_message_after_our_removal_only_if_no_message_is_left(go, store):
    thread_id = go.create_thread()
    go.save(thread_id, [said_in_go(name) for name in ("g1", "g2", "g3")])
    await store.remove_messages(thread_id, ["g3"])
    assert shown_in_go(go, thread_id) == [("user", "g1"), ("user", "g2")]
    await store.remove_messages(thread_id, ["g1", "g2"])
    assert shown_in_go(go, thread_id) == [("system", "memorylayer_client.removed")]
    go.save(thread_id, [*go.load(thread_id), said_in_go("g4")])
    assert ids(await store.load_history(thread_id)) == ["g4"]


@pytest.mark.parametrize(("cleared", "left"), [(False, ["g1"]), (True, ["g1", "g2"])])
async def test_a_stale_list_from_go_undoes_a_clear_but_not_a_removal(go, store, cleared, left):
    thread_id, stale = go.create_thread(), [said_in_go("g1"), said_in_go("g2")]
    go.save(thread_id, stale)
    await (store.delete_history(thread_id) if cleared else store.remove_messages(thread_id, ["g2"]))
    go.save(thread_id, stale)
    assert ids(await store.load_history(thread_id)) == left


async def test_go_sees_each_updated_or_replaced_message_once_at_the_end(go, store):
    thread_id = go.create_thread()
    go.save(thread_id, [said_in_go(name) for name in ("g1", "g2", "g3")])
    await store.update_message(thread_id, ml.ChatMessage.user("edited", id="g1"))
    await store.replace_messages(thread_id, ["g3"], numbered(1))
    go.save(thread_id, [*go.load(thread_id), said_in_go("g4")])
    assert [one.content[0].text for one in go.load(thread_id)] == ["g2", "edited", "text 1", "g4"]
    assert ids(await store.load_history(thread_id)) == ["g1", "g2", "m1", "g4"]


async def test_a_touch_titles_the_thread_that_go_left_untitled(go, store):
    theirs, ours = go.create_thread(), await store.create_thread("Ours")
    await store.touch_thread(theirs, "Where is my parcel?")
    assert go.titles() == {theirs: "Where is my parcel?", ours.id: "Ours"}


async def test_a_thread_that_go_calls_user_owned_stays_in_its_workspace(go, store):
    assert await store.get_thread(go.create_thread(ownership="user"))


async def test_both_load_the_same_catalog(go, make, editor, workspace):
    tools = "Read, Grep Read"
    skill = (await editor.apply("op", creation("skill", workspace, allowed_tools=tools))).after
    go.call(
        "POST", "mcp-servers", {"name": "m", "transport": "stdio", "command": "c", "args": ["a"]}
    )
    before = await make(ml.CatalogProvider).load()
    for status in ("accepted", "proposed"):
        metadata = {"skill_id": skill.resource_id, "status": status}
        body = {"content": status, "subtype": "skill_addendum", "metadata": metadata}
        go.call("POST", "memories", body)
    catalog = await make(ml.CatalogProvider).load()
    assert {one.name: (one.body, one.allowed_tools) for one in catalog.skills} == go.skills()
    assert go.skills()[workspace] == ("one\n\n## Learned Addenda\n\n- accepted", ("Read", "Grep"))
    assert {one.name: (one.command, *one.args) for one in catalog.mcp_servers} == go.commands()
    assert catalog.revision != before.revision


async def test_both_load_the_notes_and_specifications_that_either_wrote(go, make, editor):
    for kind in ("prompt_note", "agent_specification"):
        go.apply("theirs", go_edit(kind, "create", text="theirs"))
        await editor.apply("ours", creation(kind, "ours"))
    notes = await make(ml.PromptNoteProvider).load()
    subagents = await make(ml.AgentSpecificationProvider).load()
    wanted = {"ours": "one", "thing": "theirs"}
    assert {one.key: one.content for one in notes} == go.notes() == wanted
    assert {one.key: one.instructions for one in subagents} == go.specifications() == wanted


async def test_both_recall_the_same_memories_with_their_subtypes(go, make):
    go.call("POST", "memories", {"content": "Likes green tea", "subtype": "preference"})
    await make(ml.Recaller).remember("The tea is in the top drawer. Boil the water first.")
    ours = [(hit.content, hit.subtype) for hit in await make(ml.Recaller).recall("green tea")]
    assert ours == go.recall("green tea")
    assert [subtype for _, subtype in ours] == ["preference", None]


@each_kind
async def test_go_retries_and_rolls_back_each_of_our_edits(go, editor, records, kind):
    done = None
    for action in ("create", "replace", "delete", "restore"):
        done = await editor.apply(action, change(action, done) if done else creation(kind))
        await records.append(action, refinement(action, edits=[done.edit], **APPLIED))
        [recorded] = go.records()[0]["edits"]
        again, replayed = go.apply(action, recorded)
        assert replayed
        assert again["after"]["content"] == done.after.content

        undone, _ = go.apply(f"undo-{action}", reverse(recorded))
        assert undone["after"]["content"] == (done.before or done.after).content
        assert undone["after"]["deleted"] == (action in ("create", "restore"))
        redone, _ = go.apply(f"redo-{action}", reverse(undone))
        done = attrs.evolve(done, after=attrs.evolve(done.after, etag=redone["after"]["etag"]))


@each_kind
async def test_we_retry_and_roll_back_each_of_gos_edits(go, editor, records, kind):
    done = None
    for action in ("create", "replace", "delete", "restore"):
        done, _ = go.apply(action, go_edit(kind, action, done, text=action))
        stored = go.append(action, go_record(action, [done], **APPLIED))["record"]
        [recorded] = (await records.get(stored["id"])).edits
        again = await editor.apply(action, recorded)
        assert again.replayed
        assert again.after.content == done["after"]["content"]

        theirs = ml.Mutation(
            edit=recorded, before=recorded.before, after=recorded.after, replayed=False
        )
        undone = await editor.apply(f"undo-{action}", theirs.reverse("Worse"))
        assert undone.after.content == (done["before"] or done["after"])["content"]
        assert undone.after.deleted == (action in ("create", "restore"))
        redone = await editor.apply(f"redo-{action}", undone.reverse("Better"))
        done = {"after": attrs.asdict(redone.after)}


@each_kind
async def test_go_carries_out_our_proposal_as_we_would(go, editor, records, kind):
    replace = change("replace", await editor.apply("create", creation(kind)))
    await records.append("op", refinement(edits=[replace]))
    done, _ = go.apply("replace", go.records()[0]["edits"][0])
    ours = await editor.apply("replace", replace)
    assert (ours.replayed, ours.after.content) == (True, done["after"]["content"])


@pytest.mark.parametrize("fields", [["metadata"], ["metadata", "refinement_metadata"]])
async def test_we_retry_gos_create_of_a_memory_with_its_own_metadata(go, editor, fields):
    content = {"content": "text", "type": "semantic"} | {name: {name: 1} for name in fields}
    edit = go_edit("memory", "create") | {"content": content}
    go.apply("op", edit)
    assert (await editor.apply("op", ml.Edit(**edit))).replayed


async def test_each_side_retries_the_others_record(go, records):
    edits = [go_edit("memory", "create")]
    await records.append("ours", refinement("ours", edits=[creation("memory")]))
    assert go.append("ours", go_record("ours", edits))["replayed"]
    go.append("theirs", go_record("theirs", edits))
    assert (
        await records.append("theirs", refinement("theirs", edits=[ml.Edit(**edits[0])]))
    ).replayed
    assert ids(await records.query().collect()) == [record["id"] for record in go.records()]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"edits": [creation("prompt_note", "my key")]}, r"edits\[0\].resource_key"),
        ({"edits": [attrs.evolve(creation("skill"), reason=" ")]}, "reason"),
        ({"task_ref": ml.ExternalReference(system=" ", id="1")}, "task_ref.system"),
        ({"phase": "rollback", "outcome": "failed", "rollback_of_record_id": " "}, "rollback_of"),
        ({"metadata": {"n": 10**400}}, "too large"),
    ],
)
async def test_a_record_that_would_fail_gos_queries_is_not_sent(make, fields, cause):
    with pytest.raises(ValueError, match=cause):
        await make(ml.RefinementRecordStore, Scripted()).append("op", refinement(**fields))


async def test_each_side_validates_and_takes_over_the_others_view(go, make, raw, workspace):
    view = {"view_id": "main", "kind": "git_worktree", "capabilities": ["read", "write"]}
    seen = {
        "generation": "go-1",
        "sequence": 1,
        "tool_host_id": samples.HOST,
        "execution_site": "client",
        "root_ref": "root-1",
        "vcs": {"kind": "git", "head_revision": "from-go", "dirty": False, "detached": False},
        "expires_at": (datetime.now(UTC) + timedelta(minutes=5)).isoformat(),
    }
    gos, ours = [samples.binding(workspace, revision=head) for head in ("from-go", "abc")]
    validator = make(ml.WorkspaceBindingValidator)
    go.publish(view, samples.HOST, seen)
    await validator.validate(gos)

    await make(ml.WorkspaceViewPublisher).publish(samples.VIEW, samples.observation())
    assert [go.accepts(gos), go.accepts(ours)] == [False, True]
    assert get(raw, f"/v1/workspaces/{workspace}/views/main")["view"]["revision"] == 1

    go.publish(view, samples.HOST, seen | {"generation": "go-2"})
    with pytest.raises(ml.BindingError, match="revision"):
        await validator.validate(ours)
