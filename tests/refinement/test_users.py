"""Editors, catalogs and records act for their own user, however the server learns who that is."""

import anyio
import attrs
import pytest

import memorylayer_client as ml
from tests.memory.helpers import known_to_proxy
from tests.samples import change, creation, refinement
from tests.support import Via, get, ids, reply

pytestmark = pytest.mark.anyio
each_owned_kind = pytest.mark.parametrize("kind", ["memory", "skill"])
Editor = ml.RefinementResourceEditor


@pytest.fixture(params=["client", "proxy"])
def client(request, make, transport):
    """Makes a client for a user, or for None."""

    def build(user, kind):
        if user and request.param == "proxy":
            return make(kind, known_to_proxy(transport, user))
        return make(kind, authority=user and ml.Authority(grant_id="grant", subject_id=user))

    return build


async def bodies(catalog):
    return [skill.body for skill in (await catalog.load()).skills]


@each_owned_kind
async def test_one_key_and_one_operation_id_serve_every_user(client, kind):
    users, made = [None, "alice", "bob", "carol"], {}
    for user in users:
        editor = client(user, Editor)
        assert await editor.get(kind, "thing") is None
        created = await editor.apply("create", creation(kind))
        made[user] = await editor.apply("replace", edit := change("replace", created, f"of {user}"))
        assert await editor.apply("replace", edit) == attrs.evolve(made[user], replayed=True)
    for user in users:
        assert await client(user, Editor).get(kind, "thing") == made[user].after
    if kind == "skill":
        seen = [await bodies(client(user, ml.CatalogProvider)) for user in [*users, "dave"]]
        assert seen == [[f"of {user}"] for user in [*users, None]]


@each_owned_kind
async def test_an_editor_changes_nothing_that_is_shared_or_anothers(client, kind):
    shared = await client(None, Editor).apply("op", creation(kind, "shared"))
    hers = await client("alice", Editor).apply("op", creation(kind, "private"))
    for user, made, error in [
        ("bob", shared, ml.PermissionDeniedError),
        ("bob", hers, ml.NotFoundError),
        (None, hers, ml.NotFoundError),
    ]:
        for action in ("replace", "delete", "restore"):
            with pytest.raises(error) as caught:
                edit = attrs.evolve(change(action, made), resource_key="guess")
                await client(user, Editor).apply(action, edit)
            assert "private" not in str(caught.value)
    assert await client(None, Editor).get(kind, "shared") == shared.after
    assert await client("alice", Editor).get(kind, "private") == hers.after


async def test_a_programs_skills_are_shared(client):
    await client("sv::deploy::1", Editor).apply("op", creation("skill"))
    assert await bodies(client("bob", ml.CatalogProvider)) == ["one"]


async def test_a_create_that_gave_a_users_skill_no_owner_is_replayed(client, raw):
    editor, edit = client("alice", Editor), creation("skill")
    body = edit.content | {"name": "thing", "workspace_id": raw.params["workspace_id"]}
    as_alice = {"x-aether-authority-mode": "on_behalf_of", "x-aether-subject-type": "user"}
    as_alice |= {"x-aether-subject-id": "alice", "idempotency-key": "op", "if-none-match": "*"}
    old = raw.post("/v1/skills", json=body, headers=as_alice).json()["skill"]
    again = await editor.apply("op", edit)
    assert (again.replayed, again.after.resource_id) == (True, old["id"])


async def test_a_users_addendum_to_a_shared_skill_is_theirs_alone(client, raw):
    made = await client(None, Editor).apply("op", creation("skill"))
    metadata = {"skill_id": made.after.resource_id, "status": "accepted"}
    for user, text in [(None, "For all \n\nof you"), ("alice", "Her secret")]:
        addendum = {"content": text, "subtype": "skill_addendum", "metadata": metadata}
        raw.post("/v1/memories", json=addendum | {"user_id": user}).raise_for_status()
    [whole] = get(raw, "/v1/skills", include_addenda=True)["skills"]
    assert await bodies(client("alice", ml.CatalogProvider)) == [whole["body"]]
    for user in (None, "bob"):
        shared = whole["body"].removesuffix("\n- Her secret")
        assert await bodies(client(user, ml.CatalogProvider)) == [shared] != [whole["body"]]


async def with_alices_addendum(make, raw, text):
    """Create a shared skill, and return the id of an addendum to it that is Alice's own."""
    made = await make(Editor).apply("op", creation("skill"))
    metadata = {"skill_id": made.after.resource_id, "status": "accepted"}
    body = {"content": text, "subtype": "skill_addendum", "metadata": metadata, "user_id": "alice"}
    return raw.post("/v1/memories", json=body).json()["memory"]["id"]


async def test_an_addendum_that_is_deleted_during_a_load_reaches_nobody_else(make, transport, raw):
    async def send(request):
        if request.path == "/v1/memories":
            raw.delete(f"/v1/memories/{addendum_id}").raise_for_status()
        return await transport.send(request)

    addendum_id = await with_alices_addendum(make, raw, "Her secret")
    assert await bodies(make(ml.CatalogProvider, Via(send))) == ["one"]


async def test_an_addendum_does_not_show_what_the_server_merged_into_it(make, client, raw):
    address = "My home address is the old red house at number twelve in "
    addendum_id = await with_alices_addendum(make, raw, address + "Leeds")
    with anyio.fail_after(60):  # A merge fails while the server is still writing its summary.
        while not get(raw, "/v1/memories")["memories"][0]["abstract"]:
            await anyio.sleep(0.01)
    his = raw.post("/v1/memories", json={"content": address + "York", "user_id": "bob"}).json()
    assert his["memory"]["id"] == addendum_id
    [body] = await bodies(client("alice", ml.CatalogProvider))
    assert body.endswith(f"- {address}Leeds")


async def test_a_user_who_may_only_read_gets_their_own_skills(make, transport, workspace):
    async def read_only(request):
        if (request.method, request.path) == ("POST", "/v1/threads"):
            return reply(403, {"detail": "Access denied"})
        return await proxy.send(request)

    proxy = known_to_proxy(transport, workspace)
    for user in ("bob", workspace):
        await make(Editor, known_to_proxy(transport, user)).apply(
            "op", creation("skill", body=user)
        )
    assert await bodies(make(ml.CatalogProvider, Via(read_only))) == [workspace]


async def test_a_record_of_what_is_a_users_own_is_shown_to_them_alone(client):
    shared = await client(None, Editor).apply("op", creation("skill"))
    hers = await client("alice", Editor).apply("op", creation("memory"))
    steps = [
        refinement("note"),
        refinement("shared", edits=[change("replace", shared)]),
        refinement("applied", edits=[hers.edit], metadata={"a": 1}),
        refinement("proposed", edits=[creation("skill")]),
        refinement("scoped", scope="user"),
    ]
    alice = client("alice", ml.RefinementRecordStore)
    stored = [(await alice.append(step.key, step)).record for step in steps]
    assert [(await alice.append(step.key, step)).record for step in steps] == stored
    assert stored[2].metadata == {"a": 1}
    for user, visible in [("alice", stored), ("bob", stored[:2]), (None, stored[:2])]:
        records = client(user, ml.RefinementRecordStore)
        assert ids(await records.query(page_size=2).collect()) == ids(visible)[::-1]
        assert [one for one in stored if await records.get(one.id)] == visible


async def test_an_editor_does_not_show_what_the_server_merged_into_a_memory(client, raw):
    address = "My home address is the old red house at number twelve in "
    editor = client("alice", Editor)
    made = await editor.apply("op", creation("memory", content=address + "Leeds"))
    his = raw.post("/v1/memories", json={"content": address + "York", "user_id": "bob"}).json()
    assert his["memory"]["id"] == made.after.resource_id
    found = await editor.get("memory", "thing")
    deleted = await editor.apply("delete", change("delete", attrs.evolve(made, after=found)))
    assert found.content == deleted.before.content == deleted.after.content == made.after.content
