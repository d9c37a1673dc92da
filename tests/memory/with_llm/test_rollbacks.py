"""No call may make the server roll its database back, which erases other clients' writes.

The server notes each rollback, and the `rollbacks` fixture fails any test here that leaves one.
"""

import contextlib
import os
import random
import uuid
from datetime import timedelta

import attrs
import pytest

import memorylayer_client as ml
from memorylayer_client._resources.refinement.kinds import KINDS
from memorylayer_client._resources.views import claims
from memorylayer_client.keyvalue import RemoteMemory
from tests import samples
from tests.samples import change, creation
from tests.support import ONCE, Via, gather, reply

pytestmark = pytest.mark.anyio
keyed_kinds = pytest.mark.parametrize("kind", ["memory", "skill"])


@pytest.fixture
def editor(make):
    return make(ml.RefinementResourceEditor)


@pytest.fixture
def create_raw(raw):
    """Creates the resource as another kind of client would, without looking first."""

    def create(kind):
        body = KINDS[kind].body(creation(kind)) | {KINDS[kind].key_field: "thing"}
        headers = {"Idempotency-Key": uuid.uuid4().hex, "If-None-Match": "*"}
        return raw.post(KINDS[kind].route, json=body, headers=headers).json().get(kind)

    return create


async def try_creating(editor, kind, operation):
    with contextlib.suppress(ml.ConflictError):
        return await editor.apply(operation, creation(kind))


@keyed_kinds
async def test_the_watch_sees_another_clients_duplicate_create(create_raw, rollbacks, kind):
    assert [bool(create_raw(kind)) for _ in range(2)] == [True, False]
    assert f"mutate_{kind}" in rollbacks()


@keyed_kinds
@pytest.mark.parametrize("holder", ["racer", "ours", "ours, deleted", "theirs", "theirs, deleted"])
async def test_a_duplicate_create_is_a_conflict(editor, create_raw, kind, holder):
    if holder.startswith("ours"):
        made = (await editor.apply("first", creation(kind))).after
        target = {"resource_id": made.resource_id, "expected_etag": made.etag}
    elif holder != "racer":
        made = create_raw(kind)
        target = {"resource_id": made["id"], "expected_etag": made["etag"]}
    if holder.endswith("deleted"):
        await editor.apply("delete", attrs.evolve(creation(kind), action="delete", **target))
    results = await gather(*[try_creating(editor, kind, f"op{n}") for n in range(5)])
    assert sum(result is not None for result in results) == (holder == "racer")


@pytest.mark.parametrize("fate", ["archived", "forgotten"])
async def test_a_key_that_an_unlisted_memory_holds_is_a_conflict(
    editor, recaller, create_raw, decay, fate
):
    theirs = await recaller.get(create_raw("memory")["id"])
    decay(theirs) if fate == "archived" else await recaller.forget(theirs.id, erase=False)
    assert await try_creating(editor, "memory", "op") is None
    await recaller.forget(theirs.id, erase=True)
    assert await try_creating(editor, "memory", "op")


async def test_a_key_that_users_hold_can_be_created_with_no_user(editor, acting_for):
    for user in ("alice", "bob"):
        hers = acting_for(user, ml.RefinementResourceEditor)
        done = [await hers.apply("op", creation("memory")) for _ in range(2)]
        assert [mutation.replayed for mutation in done] == [False, True]
    made = await editor.apply("nobody", creation("memory"))
    await editor.apply("delete", change("delete", made))
    await acting_for("carol", ml.RefinementResourceEditor).apply("carol", creation("memory"))
    for other in (editor, acting_for("ag::planner", ml.RefinementResourceEditor)):
        assert await try_creating(other, "memory", "again") is None


async def test_a_refused_create_leaves_the_key_free(editor):
    with pytest.raises(ml.InvalidRequestError):
        await editor.apply("bad", creation("skill", description=" "))
    assert await try_creating(editor, "skill", "good")


async def test_an_abandoned_create_holds_the_key_only_for_a_while(
    make, editor, transport, monkeypatch
):
    async def send(request):
        if request.headers.get("idempotency-key") == "abandoned":
            raise ml.TransportError("no reply")
        return await transport.send(request)

    with pytest.raises(ml.TransportError):
        await make(type(editor), Via(send), retry=ONCE).apply("abandoned", creation("skill"))
    assert await try_creating(editor, "skill", "soon") is None
    monkeypatch.setattr(claims, "_LEASE", timedelta(0))
    assert await try_creating(editor, "skill", "later")


async def test_a_caller_who_may_not_use_views_can_still_create(make, transport):
    async def send(request):
        is_denied = "/views" in request.path
        return reply(403, {"detail": "denied"}) if is_denied else await transport.send(request)

    editor = make(ml.RefinementResourceEditor, Via(send))
    made = [await try_creating(editor, "skill", operation) for operation in ("one", "two")]
    assert [bool(mutation) for mutation in made] == [True, False]


def nested(depth):
    return {"in": nested(depth - 1)} if depth else {}


SEED = int(os.environ.get("SEED", "1"))
NUMBERS = [0, 1, 2, 2**63 - 1, 2**63, 10**300, 10**4000]
# A field that takes a number has a turn for each of those.
FIELDS = [
    (name, field, of_type)
    for name, kind in KINDS.items()
    for field, of_type in {**kind.required, **kind.optional, "metadata": dict}.items()
    for _ in range(len(NUMBERS) if of_type is int else 1)
]


class Arguments(random.Random):
    """Draws arguments from the edges of what JSON, SQLite and the server take."""

    def text(self):
        odd = [" ", "\x00", "a\x00b", "a\ud800", "'); --", "語" * 22_000, "One. Two."]
        return self.choice(odd) if self.random() < 0.4 else f"text {self.randrange(4)}"

    def number(self):
        return NUMBERS[self.turn % len(NUMBERS)]

    def texts(self):
        return [self.text() for _ in range(self.randrange(3))]

    def mapping(self):
        # The server reads meaning into some of these names.
        name = self.choice(["aliases", "entities", "knowledge_work", "speaker", "\x00", ""])
        deep = nested(self.choice([200, 230, 237]))
        return {name: self.choice([self.text(), self.number(), self.texts(), None, deep])}

    def flag(self):
        return self.random() < 0.5

    def edit(self):
        kind, field, of_type = FIELDS[self.turn % len(FIELDS)]
        draw = {str: self.text, int: self.number, bool: self.flag, list: self.texts}
        return creation(kind, f"n{self.turn}", **{field: draw.get(of_type, self.mapping)()})


async def create_each_field_and_then_its_key_again(make, draw):
    edit = draw.edit()
    await make(ml.RefinementResourceEditor).apply(f"first-{draw.turn}", edit)
    with contextlib.suppress(ml.ConflictError):
        await make(ml.RefinementResourceEditor).apply(f"second-{draw.turn}", edit)


async def change_each_field(make, draw):
    editor, kind = make(ml.RefinementResourceEditor), draw.edit().resource_kind
    done = await editor.apply(f"create-{draw.turn}", creation(kind, f"n{draw.turn}"))
    for action in ("replace", *draw.choices(["replace", "delete", "restore"], k=2)):
        content = draw.edit().content if action == "replace" else None
        edit = attrs.evolve(change(action, done), content=content)
        done = await editor.apply(f"{draw.text()} {draw.turn} {action}", edit)


async def remember_and_forget(make, draw):
    recaller, text = make(ml.Recaller), draw.text()
    options = {"tags": draw.texts(), "metadata": draw.mapping(), "pinned": draw.flag()}
    for _ in range(2):
        stored = await recaller.remember(text, **options)
        if draw.flag():
            await recaller.update(stored.id, draw.text())
        await recaller.forget(stored.id, erase=draw.flag())


async def record(make, draw):
    snapshot = ml.ResourceSnapshot(resource_key="one", schema_version=draw.number())
    edit = attrs.evolve(draw.edit(), before=snapshot)
    step = samples.refinement(f"n{draw.randrange(9)}", edits=[edit], metadata=draw.mapping())
    await make(ml.RefinementRecordStore).append(draw.text(), step)


async def publish(make, draw):
    view = attrs.evolve(samples.VIEW, view_id=draw.text(), display_name=draw.text())
    seen = samples.observation(draw.number(), generation=draw.text(), metadata=draw.mapping())
    await make(ml.WorkspaceViewPublisher).publish(view, seen)


async def set_a_value(make, draw):
    await make(RemoteMemory).set(draw.text(), draw.mapping())


@pytest.mark.parametrize(
    ("write", "turns"),
    [
        (create_each_field_and_then_its_key_again, len(FIELDS)),
        (change_each_field, len(FIELDS)),
        (remember_and_forget, 8),
        (record, 25),
        (publish, 25),
        (set_a_value, 10),
    ],
)
async def test_no_keyed_write_makes_the_server_roll_back(make, rollbacks, write, turns):
    def client(kind):
        user = draw.choice([None, None, "alice", "ag::planner"])
        return make(kind, authority=user and ml.Authority(grant_id="g", subject_id=user))

    draw, accepted = Arguments(SEED), 0
    for draw.turn in range(turns):
        with contextlib.suppress(
            ValueError, ml.InvalidRequestError, ml.ConflictError, ml.NotFoundError
        ):
            await write(client, draw)
            accepted += 1
        assert rollbacks() == "", f"at turn {draw.turn}"
    assert accepted


async def test_deleting_a_workspace_that_is_not_there_rolls_nothing_back(make, rollbacks):
    await make(ml.Store).delete_workspace()
    assert rollbacks() == ""
