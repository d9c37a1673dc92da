"""Memories and skills, whose writes a rollback can tear apart."""

import anyio
import pytest

import memorylayer_client as ml
from tests.conflicts import rival
from tests.core.rollbacks.steps import HEAD_LOST, TEARS, tears, uncommitted, undone
from tests.memory.helpers import tables_holding
from tests.samples import change, creation
from tests.support import ONCE, Meter, Via, ids

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only("only SQLite shares a connection")]
each_tear = pytest.mark.parametrize("tear", TEARS)
each_kind = pytest.mark.parametrize("kind", ["memory", "skill"])


@pytest.fixture
def recaller(make):
    return make(ml.Recaller)


@pytest.fixture
def editor(make):
    return make(ml.RefinementResourceEditor)


@pytest.fixture
def live(committed, workspace):
    query = "SELECT id, content FROM memories WHERE workspace_id = ? AND deleted_at IS NULL"
    return lambda: committed(query, workspace)


@pytest.fixture
def holding(committed):
    """Gives the tables that hold a word, apart from the stems in the search index."""
    return lambda word: tables_holding(committed, word) - {"memories_fts_data", "memories_fts_idx"}


@pytest.fixture
async def half_updated(recaller, raw, interfering):
    """A memory whose update by another client left a revision, and not the new text."""
    stored = await recaller.remember("tea", tags=["drink"], pinned=True)
    with interfering(HEAD_LOST):
        raw.put(f"/v1/memories/{stored.id}", json={"content": "cocoa"}).raise_for_status()
    assert raw.put(f"/v1/memories/{stored.id}", json={"content": "milk"}).status_code == 500
    return stored


@pytest.fixture
def one_at_a_time(transport):
    """A transport whose requests never overlap on the server."""

    async def send(request):
        async with turn:
            return await transport.send(request)

    turn = anyio.Lock()
    return Via(send)


@each_tear
async def test_a_torn_remember_stores_the_memory_once(recaller, interfering, live, tear):
    with interfering(tears("memory")[tear]):
        stored = await recaller.remember("tea")
    assert live() == [(stored.id, "tea")]
    assert (await recaller.remember("tea")).id == stored.id
    await recaller.update(stored.id, "coffee")
    assert live() == [(stored.id, "coffee")]


@each_tear
@pytest.mark.parametrize("has_key", [True, False])
async def test_a_torn_update_changes_the_memory_once(
    recaller, raw, interfering, live, committed, tear, has_key
):
    if has_key:
        stored = await recaller.remember("tea")
    else:
        plain = raw.post("/v1/memories", json={"content": "tea", "type": "semantic"})
        stored = await recaller.get(plain.json()["memory"]["id"])
    [(before,)] = committed(revision := "SELECT revision FROM memories WHERE id = ?", stored.id)
    with interfering(tears("memory")[tear]):
        updated = await recaller.update(stored.id, "coffee", expected_etag=stored.etag)
    assert live() == [(stored.id, "coffee")]
    assert committed(revision, stored.id) == [(before + 1,)]
    await recaller.update(stored.id, "water", expected_etag=updated.etag)
    assert live() == [(stored.id, "water")]


@each_tear
async def test_a_torn_forget_and_a_torn_restore_take_effect(recaller, interfering, live, tear):
    stored = await recaller.remember("tea")
    with interfering(tears("memory")[tear]):
        assert await recaller.forget(stored.id, erase=False)
    assert live() == []
    with interfering(tears("memory")[tear]):
        await recaller.remember("tea")
    assert live() == [(stored.id, "tea")]


# The first delete of the row is the one that a link makes fail.
ROW, ENTRY = "DELETE FROM memories WHERE", "DELETE FROM memories_fts"


@pytest.mark.parametrize(
    "steps",
    [
        [(ROW, "roll back")],
        [(ROW, "wait"), ("COMMIT", "roll back")],
        [(ROW, "wait"), (ROW, "roll back")],
        [(ROW, "wait"), *undone(ROW)],
        [(ROW, "wait"), (ROW, "wait"), (ENTRY, "roll back")],
        [(ROW, "wait"), (ROW, "wait"), (ENTRY, "commit"), ("COMMIT", "roll back")],
        undone("INSERT INTO memory_associations"),
    ],
)
async def test_no_rollback_keeps_the_text_of_a_forgotten_memory(
    recaller, interfering, holding, live, workspace, steps
):
    stored = await recaller.remember(text := f"tea{workspace}")
    with interfering(steps):
        assert await recaller.forget(stored.id)
    assert (holding(text), live()) == (set(), [])


@each_tear
@pytest.mark.parametrize("write", [1, 2])
async def test_a_torn_remember_leaves_no_text_where_forget_cannot_reach(
    recaller, interfering, holding, live, workspace, tear, write
):
    earlier = [("INSERT INTO memory_operations", "wait")] * (write - 1)
    with interfering([*earlier, *tears("memory")[tear]]):
        stored = await recaller.remember(text := f"tea{workspace}")
    assert live() == [(stored.id, text)]
    assert await recaller.forget(stored.id)
    assert holding(text) == set()


async def test_a_half_updated_memory_is_mended_by_the_next_update(recaller, half_updated, live):
    for text in ("coffee", "water"):
        assert (await recaller.update(half_updated.id, text)).id == half_updated.id
        assert live() == [(half_updated.id, text)]


async def test_a_half_updated_memory_can_be_erased_and_remembered_anew(
    recaller, half_updated, live
):
    assert await recaller.forget(half_updated.id, erase=True)
    anew = await recaller.remember("tea", tags=["drink"])
    await recaller.update(anew.id, "coffee")
    assert live() == [(anew.id, "coffee")]


async def test_a_memory_that_cannot_be_mended_in_place_is_stored_anew(
    make, one_at_a_time, half_updated, live
):
    recaller = make(ml.Recaller, one_at_a_time, retry=ml.Retry(attempts=2))
    anew = await recaller.update(half_updated.id, "coffee")
    assert (anew.tags, anew.pinned) == (("drink",), True)
    assert live() == [(anew.id, "coffee")]


async def test_a_memory_that_cannot_be_mended_in_place_can_be_forgotten(
    make, one_at_a_time, half_updated, live
):
    assert await make(ml.Recaller, one_at_a_time, retry=ONCE).forget(half_updated.id, erase=False)
    assert live() == []


async def test_a_skill_that_cannot_be_mended_says_so_and_a_repeat_finishes_it(
    make, editor, one_at_a_time, interfering
):
    edit = change("replace", await editor.apply("create", creation("skill")))
    with (
        interfering(tears("skill")["head lost"]),
        pytest.raises(ml.ServerError, match=r"half written.* same call again"),
    ):
        await make(type(editor), one_at_a_time, retry=ONCE).apply("replace", edit)
    assert (await editor.apply("replace", edit)).after.content["body"] == "two"
    assert [skill.body for skill in (await make(ml.CatalogProvider).load()).skills] == ["two"]


@each_tear
@each_kind
async def test_torn_edits_take_effect_once(editor, interfering, committed, workspace, kind, tear):
    table = {"memory": "memories", "skill": "skills"}[kind]
    edit = creation(kind)
    for revision, following in enumerate(["replace", "delete", "restore", "replace"], 1):
        with interfering(tears(kind)[tear]):
            done = await editor.apply(f"op{revision}", edit)
        heads = committed(f"SELECT revision, etag FROM {table} WHERE workspace_id = ?", workspace)
        assert heads == [(revision, done.after.etag)]
        # Without its revision, nothing on the server says which operation made the head.
        if tear != "only the head kept" and (tear, revision) != ("only the key lost", 1):
            again = await editor.apply(f"op{revision}", edit)
            assert (again.replayed, again.after) == (True, done.after)
        edit = change(following, done)


@each_tear
@each_kind
async def test_a_create_that_gave_up_can_be_repeated(make, editor, interfering, kind, tear):
    with interfering(tears(kind)[tear]):
        try:
            made = await make(type(editor), retry=ONCE).apply("op", creation(kind))
        except ml.ServerError as error:
            assert error.status is None
            assert "rolled the write back" in error.detail and "same call again" in error.detail
            made = await editor.apply("op", creation(kind))
    assert (await editor.apply("next", change("replace", made))).before == made.after


@pytest.mark.parametrize("tear", ["only the key kept", "all lost"])
@each_kind
async def test_an_edit_that_is_undone_and_overtaken_is_stale(
    make, editor, transport, interfering, kind, tear
):
    async def send(request):
        response = await transport.send(request)
        if request.headers.get("idempotency-key") == "ours" and not theirs:
            theirs.append(await editor.apply("theirs", change("replace", made, "theirs")))
        return response

    made, theirs = await editor.apply("create", creation(kind)), []
    with interfering(tears(kind)[tear]):
        for _ in range(2):
            with pytest.raises(ml.PreconditionFailedError):
                await make(type(editor), Via(send)).apply("ours", change("replace", made, "ours"))


async def test_what_another_call_has_not_committed_is_no_proof(
    make, recaller, server, transport, interfering, live
):
    async def cut_off(request):
        response = await transport.send(request)
        if request.method != "GET" and request.path.startswith("/v1/memories"):
            raise ml.TransportError("the reply was lost", permanent=True)
        return response

    async def check(call, expected):
        with (
            interfering(uncommitted("INSERT INTO memory_operations")),
            pytest.raises(ml.TransportError),
        ):
            await call(make(ml.Recaller, Via(cut_off)))
        await call(recaller)
        other.roll_back()
        assert [text for _, text in live()] == expected

    with rival(server.url) as other:
        await check(lambda client: client.remember("tea"), ["tea"])
        [memory_id] = ids(await recaller.memories().collect())
        await check(lambda client: client.update(memory_id, "coffee"), ["coffee"])
        await check(lambda client: client.forget(memory_id, erase=False), [])


async def test_a_new_memory_costs_a_few_requests(make, transport):
    recaller = make(ml.Recaller, meter := Meter(transport))
    await recaller.remember("tea")
    meter.reset()
    await recaller.remember("coffee")
    assert len(meter.requests) <= 5
