"""Holds what we send against the running server's own description of what it takes."""

import functools
import io
import json
import re
from pathlib import Path

import attrs
import pytest

import memorylayer_client as ml
from memorylayer_client._erasure.contents import erase_contents
from memorylayer_client._erasure.user import erase_user
from memorylayer_client._resources.refinement.kinds import KINDS
from memorylayer_client.admin import export_workspace, import_workspace
from memorylayer_client.keyvalue import RemoteMemory
from tests import samples
from tests.support import Via, get, numbered

pytestmark = pytest.mark.anyio

BOB = ml.Authority(grant_id="grant", subject_id="bob")


async def use_everything(make, workspace, raw):
    store = make(ml.Store)
    await store.refresh()
    thread = await store.create_thread("Title", metadata={"a": 1})
    await store.create_thread(parent_id=thread.id)
    await store.save_history(thread.id, numbered(3))
    await make(ml.Store, verify=True).append_messages(thread.id, numbered(1, "n"))
    await store.remove_messages(thread.id, ["m1"])
    await store.touch_thread(thread.id)
    await store.rename_thread(thread.id, "New")
    for method in (
        store.load_history,
        store.archive_thread,
        store.restore_thread,
        store.delete_thread,
    ):
        await method(thread.id)

    recaller = make(ml.Recaller)
    memory = await recaller.remember("text", tags=["a"], user_id="alice")
    for query in ("text", ""):
        await recaller.recall(query, tags=["a"], types=["semantic"], min_relevance=0)
    await recaller.update(memory.id, "other text", user_id="alice")
    await recaller.memories().collect()
    await recaller.forget(memory.id)
    await recaller.forget(memory.id, erase=True)

    editor = make(ml.RefinementResourceEditor)
    for name, kind in KINDS.items():
        choices = {"permission_mode": "ask", "source_mode": "server", "enabled": True}
        choices["schema_version"] = 1
        every = {field: choices.get(field, of_type()) for field, of_type in kind.optional.items()}
        first = step = await editor.apply(f"create-{name}", samples.creation(name, **every))
        for action in ("replace", "delete", "restore"):
            step = await editor.apply(f"{action}-{name}", samples.change(action, step))
        undo = (await editor.apply(f"replace-{name}", samples.change("replace", first))).reverse(
            "x"
        )
        await editor.apply(f"undo-{name}", attrs.evolve(undo, expected_etag=step.after.etag))

    records, reference = make(ml.RefinementRecordStore), ml.ExternalReference(system="s", id="1")
    stored = await records.append("op", samples.refinement(edits=[step.edit], task_ref=reference))
    await records.get(stored.record.id)
    await records.append("op2", samples.refinement("r2"))
    filters = {"phases": ["proposal"], "outcomes": ["proposed"], "scopes": ["workspace"]}
    filters |= {"resource_kinds": list(KINDS), "refinement_id": "tone", "search": "brief"}
    await records.query(page_size=1, **filters).collect()

    publisher, view = make(ml.WorkspaceViewPublisher), f"/v1/workspaces/{workspace}/views/main"
    await publisher.publish(samples.VIEW, samples.observation(1))
    seen = f"{view}/observations/{samples.HOST}"
    for path, envelope in [(seen, "observation"), (view, "view")]:
        raw.delete(
            path, headers={"Idempotency-Key": path, "If-Match": get(raw, path)[envelope]["etag"]}
        )
    await publisher.publish(attrs.evolve(samples.VIEW, kind="checkout"), samples.observation(2))
    await publisher.authorize_binding(samples.binding(workspace), requester=samples.HOST)

    await make(RemoteMemory).set("k", 1)
    await make(RemoteMemory).list()
    raw.post("/v1/skills", json={"name": "own", "description": "d", "user_id": "alice"})
    raw.post(
        "/v1/mcp-servers",
        json={"name": "own", "transport": "stdio", "command": "c", "user_id": "alice"},
    )
    for kind in (ml.CatalogProvider, ml.PromptNoteProvider, ml.AgentSpecificationProvider):
        await make(kind).load()
    user = Via(lambda request: store._api.transport.send(attrs.evolve(request, authority=BOB)))
    await erase_user(make(ml.Store, via=user))
    skill = get(raw, "/v1/skills")["skills"][0]["id"]
    raw.put(f"/v1/skills/{skill}/files/a.txt", json={"content_b64": "eA=="})
    await export_workspace(store, backup := io.StringIO(), secrets=True, grant_id="grant")
    copy = store.using(workspace=f"{workspace}-copy")
    await import_workspace(copy, io.StringIO(backup.getvalue()), grant_id="grant")
    await erase_contents(store._api)
    await store.delete_workspace()


def unknown_fields(value, schema, document, path=""):
    while "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        yield from unknown_fields(value, schema["anyOf"][0], document, path)
    elif isinstance(value, list) and "items" in schema:
        for item in value:
            yield from unknown_fields(item, schema["items"], document, path)
    elif isinstance(value, dict) and "properties" in schema:
        for name, item in value.items():
            if name in schema["properties"]:
                yield from unknown_fields(
                    item, schema["properties"][name], document, f"{path}{name}."
                )
            else:
                yield path + name


def shape(route):
    return re.sub(r"\{\w+\}", "{}", route)


@pytest.mark.sqlite_only("only it can delete a workspace")
async def test_every_route_parameter_and_body_field_is_in_the_servers_document(
    make, transport, workspace, raw
):
    async def send(request):
        requests.append(request)
        return await transport.send(request)

    requests, document = [], get(raw, "/openapi.json")
    await use_everything(functools.partial(make, via=Via(send)), workspace, raw)
    operations = {shape(route): methods for route, methods in document["paths"].items()}
    for request in requests:
        operation = operations[shape(request.route)][request.method.lower()]
        # The server reads the workspace from any query, whether or not a route lists it.
        known = {"workspace_id", *(one["name"] for one in operation.get("parameters", ()))}
        assert {name for name, _ in request.query} <= known, request.route
        if request.body:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            assert list(unknown_fields(json.loads(request.body), schema, document)) == [], (
                request.route
            )

    source = "".join(path.read_text() for path in Path(ml.__file__).parent.rglob("*.py"))
    written = {shape(route) for route in re.findall(r'(?<!f)"(/v1/[^"]*)"', source)}
    assert written <= {shape(request.route) for request in requests}
