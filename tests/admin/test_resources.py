import base64
import json
from urllib.parse import quote

import attrs
import pytest

import memorylayer_client as ml
from memorylayer_client.admin import export_workspace, import_workspace
from memorylayer_client.admin._export.memories import originals
from memorylayer_client.keyvalue import RemoteMemory
from tests import samples
from tests.admin.helpers import left_out_by, memories_of, records_of
from tests.support import Via, get, ids, numbered, reply

pytestmark = pytest.mark.anyio

KINDS = ["prompt_note", "agent_specification", "skill", "memory"]
FILES = {"references/a b#?%é.md": "Ünï".encode(), "assets/logo": bytes(range(256)), "empty": b""}
MCP = {"name": "mail", "transport": "http", "url": "https://mail.example/mcp?key=secret-1"}
MCP["headers"] = {"authorization": "secret-2"}


@pytest.fixture
def editor(make):
    return make(ml.RefinementResourceEditor)


async def content_of(editor, kind):
    found = await editor.get(kind, "thing")
    return found.content, found.deleted


def files_of(raw, workspace):
    [skill] = get(raw, "/v1/skills", workspace_id=workspace)["skills"]
    params = {"workspace_id": workspace}
    lines = raw.get(f"/v1/skills/{skill['id']}/bundle", params=params).text.splitlines()
    files = [one for one in map(json.loads, lines) if one["type"] == "file"]
    return {one["path"]: base64.b64decode(one["content_b64"]) for one in files}


@pytest.mark.both_editions
async def test_memories_come_back_once_each_and_the_same_remember_finds_them(
    store, copy, make, path, workspace
):
    recaller, copied = make(ml.Recaller), make(ml.Recaller, workspace=f"{workspace}-copy")
    await recaller.remember("Likes tea", user_id="alice", tags=["a"], metadata={"source": "one"})
    await recaller.remember("Likes tea", user_id="alice", tags=["a"], metadata={"source": "two"})
    await recaller.remember("Likes tea", user_id="bob", type="episodic", pinned=True)
    shared = await recaller.remember("Tea is at five")
    await recaller.recall("tea", all_users=True)
    before = await memories_of(recaller)
    await export_workspace(store, path)

    assert (await import_workspace(copy, path)).counts == {"memory": 4}
    await copied.remember("Tea is at five")
    await recaller.forget(shared.id)
    assert (await import_workspace(store, path)).counts == {"memory": 1}
    for target, reader in ((copy, copied), (store, recaller)):
        assert (await import_workspace(target, path)).counts == {}
        assert await memories_of(reader) == before


@pytest.mark.parametrize("delete", ["remove_messages", "delete_thread"])
async def test_a_restored_memory_that_was_distilled_still_goes_with_its_text(
    store, copy, make, path, raw, workspace, delete
):
    await store.save_history("t", numbered(2))
    child = await store.create_thread(parent_id="t")
    await store.save_history(child.id, numbered(2))
    for name, text in (("t", "Lives in Oslo"), (child.id, "Owns a red bicycle")):
        origin = {"source": "chat_history", "thread_id": name, "message_range": [0, 1]}
        raw.post("/v1/memories", json={"content": text, "metadata": origin}).raise_for_status()
    await export_workspace(store, path)
    new_id = (await import_workspace(copy, path)).new_thread_ids[child.id]
    assert (await import_workspace(copy, path)).counts == {}
    await getattr(copy, delete)(new_id, *([["m2"]] if delete == "remove_messages" else []))
    left = make(ml.Recaller, workspace=f"{workspace}-copy").memories()
    assert [hit.content async for hit in left] == ["Lives in Oslo"]


async def test_the_old_text_of_an_edited_memory_does_not_come_back_beside_it(store, make, path):
    recaller = make(ml.Recaller)
    fact = await recaller.remember("Refunds take five days")
    await export_workspace(store, path)
    await recaller.update(fact.id, "Refunds take three days")
    assert f"{fact.id!r} has been edited" in await left_out_by(import_workspace(store, path))
    assert [hit.content async for hit in recaller.memories()] == ["Refunds take three days"]


async def test_only_a_piece_that_repeats_its_source_is_left_out_of_an_export(make):
    source = await make(ml.Recaller).remember("Likes tea.\nLives in Oslo.")
    pieces = [("cut", "tea. Lives", source.id), ("fact", "Norwegian", source.id), ("x", "tea", "?")]
    hits = [attrs.evolve(source, id=a, content=b, source_id=c) for a, b, c in pieces]
    assert ids(originals({hit.id: hit for hit in [source, *hits]})) == [source.id, "fact", "x"]


@pytest.mark.both_editions
@pytest.mark.parametrize("kind", KINDS)
async def test_a_resource_comes_back_as_exported_after_a_delete_but_not_over_a_change(
    store, copy, editor, path, workspace, kind
):
    made = await editor.apply("create", samples.creation(kind))
    before = await content_of(editor, kind)
    await export_workspace(store, path)
    for counts in ([1], []):
        assert list((await import_workspace(copy, path)).counts.values()) == counts
        assert await content_of(editor.using(workspace=f"{workspace}-copy"), kind) == before

    for turn in range(2):
        edit = attrs.evolve(samples.change("replace", made), expected_etag=None)
        now = await editor.get(kind, "thing")
        made = await editor.apply(f"replace-{turn}", attrs.evolve(edit, expected_etag=now.etag))
        assert "'thing' has been changed since" in await left_out_by(import_workspace(store, path))
        assert (await editor.get(kind, "thing")).etag == made.after.etag
        await editor.apply(f"delete-{turn}", samples.change("delete", made))
        assert list((await import_workspace(store, path)).counts.values()) == [1]
        assert await content_of(editor, kind) == before


@pytest.mark.sqlite_only("only it can delete a workspace")
async def test_all_comes_back_each_time_that_the_workspace_is_deleted(store, editor, make, path):
    for kind in KINDS:
        await editor.apply(f"create-{kind}", samples.creation(kind))
    await make(ml.RefinementRecordStore).append("op", samples.refinement())
    await make(ml.WorkspaceViewPublisher).publish(samples.VIEW, samples.observation())
    await make(RemoteMemory).set("k", 1)
    await store.save_history("t", numbered(1))
    counts = (await export_workspace(store, path)).counts
    for _ in range(2):
        await store.delete_workspace()
        assert (await import_workspace(store, path)).counts == counts
        assert (await export_workspace(store, path.with_name("again"))).counts == counts


@pytest.mark.both_editions
async def test_a_skill_keeps_its_files_its_addenda_and_its_being_disabled(
    store, copy, make, path, raw, workspace
):
    body = {"name": "deploy", "description": "Deploys", "body": "Push"}
    skill = f"/v1/skills/{(skill_id := raw.post('/v1/skills', json=body).json()['skill']['id'])}"
    for name, content in FILES.items():
        encoded = base64.b64encode(content).decode() + "\n"
        raw.put(f"{skill}/files/{quote(name)}", json={"content_b64": encoded}).raise_for_status()
    about = {"skill_id": skill_id, "status": "accepted"}
    addendum = {"content": "Never on Fridays", "subtype": "skill_addendum", "metadata": about}
    raw.post("/v1/memories", json=addendum).raise_for_status()
    assert (await export_workspace(store, path)).counts == {"skill": 1, "memory": 1}
    for _ in range(2):
        await import_workspace(copy, path)
        [loaded] = (await make(ml.CatalogProvider, workspace=f"{workspace}-copy").load()).skills
        assert loaded.body == "Push\n\n## Learned Addenda\n\n- Never on Fridays"
        assert files_of(raw, f"{workspace}-copy") == FILES

    raw.put(skill, json={"enabled": False}).raise_for_status()
    await export_workspace(store, path)
    await import_workspace(store.using(workspace=f"{workspace}-off"), path)
    [off] = get(raw, "/v1/skills", workspace_id=f"{workspace}-off")["skills"]
    assert off["enabled"] is False

    # Another client's delete leaves no claim that leads to the skill.
    raw.delete(f"{skill}/files/empty").raise_for_status()
    raw.delete(skill).raise_for_status()
    await import_workspace(store, path)
    assert files_of(raw, workspace) == FILES
    raw.put(f"{skill}/files/empty", json={"content_b64": "eA=="}).raise_for_status()
    assert "file 'empty' of skill 'deploy'" in await left_out_by(import_workspace(store, path))


@pytest.mark.both_editions
async def test_restored_records_refer_to_each_other_and_their_edit_can_be_rolled_back(
    store, copy, editor, make, path, workspace
):
    records, there = make(ml.RefinementRecordStore), {"workspace": f"{workspace}-copy"}
    made = await editor.apply("create", samples.creation("prompt_note"))
    changed = await editor.apply("replace", samples.change("replace", made))
    proposal = (await records.append("propose", samples.refinement())).record
    applied = {"phase": "application", "outcome": "applied", "edits": [changed.edit]}
    await records.append("apply", samples.refinement("r2", parent_record_id=proposal.id, **applied))
    await export_workspace(store, path)
    for _ in range(2):
        await import_workspace(copy, path)
    application, proposal = await records.using(**there).query().collect()
    assert application.parent_record_id == proposal.id
    [edit] = application.edits
    undo = ml.Mutation(edit=edit, before=edit.before, after=edit.after, replayed=False)
    undone = await editor.using(**there).apply("undo", undo.reverse("Worse"))
    assert undone.after.content["content"] == "one"


@pytest.mark.both_editions
async def test_a_view_and_its_observation_come_back_also_after_a_delete(
    store, copy, make, path, raw, workspace
):
    await make(ml.WorkspaceViewPublisher).publish(samples.VIEW, samples.observation())
    await export_workspace(store, path)
    view = f"/v1/workspaces/{workspace}/views/main"
    for route, envelope in [(f"{view}/observations/{samples.HOST}", "observation"), (view, "view")]:
        headers = {"Idempotency-Key": envelope, "If-Match": get(raw, route)[envelope]["etag"]}
        raw.delete(route, headers=headers).raise_for_status()
    for target, name in ((copy, f"{workspace}-copy"), (store, workspace)):
        for counts in ({"view": 1}, {}):
            assert (await import_workspace(target, path)).counts == counts
        await make(ml.WorkspaceBindingValidator, workspace=name).validate(samples.binding(name))


@pytest.mark.both_editions
async def test_named_values_come_back_unless_they_have_been_set_since(store, make, path):
    memory = make(RemoteMemory, name="prefs")
    values = {"": None, "é/\0": {"a": [1.5, False]}, "count": 1}
    for key, value in values.items():
        await memory.set(key, value)
    await memory.for_session("s").set("note", "Call back")
    await memory.set("gone", 1)
    await memory.delete("gone")
    assert (await export_workspace(store, path)).counts == {"named_value": 4}
    await memory.clear()
    await memory.for_session("s").clear()
    await memory.set("count", 2)
    assert "value 'count' of memory 'prefs'" in await left_out_by(import_workspace(store, path))
    assert await memory.search("") == values | {"count": 2}
    assert await memory.for_session("s").get("note") == "Call back"


@pytest.mark.both_editions
async def test_mcp_servers_are_named_and_written_only_when_secrets_are_asked_for(
    store, copy, make, path, raw, workspace
):
    raw.post("/v1/mcp-servers", json=MCP).raise_for_status()
    left_out = await left_out_by(export_workspace(store, path))
    assert "MCP servers 'mail' are left out" in left_out
    assert "secret-" not in path.read_text() + left_out
    await export_workspace(store, path, secrets=True)
    for counts in ({"mcp_server": 1}, {}):
        assert (await import_workspace(copy, path)).counts == counts
    [server] = (await make(ml.CatalogProvider, workspace=f"{workspace}-copy").load()).mcp_servers
    assert (server.url, dict(server.headers)) == (MCP["url"], MCP["headers"])


@pytest.mark.sqlite_only("the stand-in has only the chat tables of the other edition")
async def test_what_the_format_lacks_is_named_in_the_error_and_in_the_file(
    store, path, raw, workspace
):
    await store.save_history("t", numbered(1))
    made = {
        "sessions": raw.post("/v1/sessions", json={"workspace_id": workspace}),
        "contexts": raw.post(f"/v1/workspaces/{workspace}/contexts", json={"name": "sales"}),
        "data providers": raw.post(
            "/v1/data-providers", json={"name": "drive", "provider_type": "local"}
        ),
        "documents": raw.post("/v1/documents", files={"file": ("a.txt", b"Text", "text/plain")}),
    }
    left_out = await left_out_by(export_workspace(store, path))
    for label, response in made.items():
        assert response.is_success, response.text
        assert f"the {label} '" in left_out
    reasons = [one["reason"] for one in records_of(path) if one["kind"] == "omission"]
    assert "\n".join(reasons) == left_out


async def test_a_kind_that_the_caller_may_not_read_or_write_is_named_and_the_rest_goes_on(
    store, new_store, editor, transport, path, workspace
):
    async def send(request):
        is_denied = request.path.startswith("/v1/prompt-notes")
        return reply(403, {"detail": "No"}) if is_denied else await transport.send(request)

    for kind in ("prompt_note", "memory"):
        await editor.apply(kind, samples.creation(kind))
    limited = new_store(via=Via(send))
    assert "any prompt notes" in await left_out_by(export_workspace(limited, path))
    assert records_of(path)[-1]["counts"] == {"keyed_memory": 1}
    await export_workspace(store, path)
    there = {"workspace": f"{workspace}-copy"}
    left_out = await left_out_by(import_workspace(limited.using(**there), path))
    assert "prompt note 'thing' is refused" in left_out
    assert await editor.using(**there).get("memory", "thing")
