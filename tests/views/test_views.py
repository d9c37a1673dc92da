import contextlib
import uuid
from datetime import UTC, datetime, timedelta

import attrs
import pytest

from memorylayer_client import (
    BindingError,
    StaleObservationError,
    WorkspaceBindingValidator,
    WorkspaceViewPublisher,
)
from memorylayer_client.testing import FaultyTransport
from tests.samples import HOST, VIEW, binding, observation
from tests.support import Scripted, gather, is_write

pytestmark = pytest.mark.anyio

SEEN = f"/observations/{HOST}"


@pytest.fixture
def publisher(make):
    return make(WorkspaceViewPublisher)


@pytest.fixture
def stored(raw, workspace):
    """Reads or changes the view, or what lies under it, as another client."""

    def call(suffix="", method="GET", **body):
        path = f"/v1/workspaces/{workspace}/views/main{suffix}"
        headers = {}
        if method != "GET":
            headers = {"Idempotency-Key": uuid.uuid4().hex, "If-Match": call(suffix)["etag"]}
        reply = raw.request(method, path, json=body or None, headers=headers).raise_for_status()
        return next(iter(reply.json().values()))

    return call


async def test_the_view_is_written_only_when_it_changes_and_keeps_its_metadata(publisher, stored):
    await publisher.publish(VIEW, observation(1))
    await publisher.publish(VIEW, observation(2))
    assert (stored()["revision"], stored(SEEN)["sequence"]) == (1, 2)
    stored("", "PUT", kind="directory", metadata={"owner": "ops"})
    await publisher.publish(VIEW, observation(3))
    assert (stored()["kind"], stored()["metadata"]) == ("git_worktree", {"owner": "ops"})


async def test_lost_replies_and_repeats_have_one_effect(make, forgetful, stored):
    publisher = make(WorkspaceViewPublisher, forgetful)
    for view, seen in [
        (VIEW, observation(1)),
        (attrs.evolve(VIEW, kind="checkout"), observation(2)),
    ]:
        await publisher.publish(view, seen)
        await publisher.publish(view, seen)
    assert (stored()["revision"], stored(SEEN)["resource_revision"]) == (2, 2)


@pytest.mark.parametrize("deleted", [[""], [SEEN], [SEEN, ""]])
async def test_what_was_deleted_is_restored(make, publisher, forgetful, stored, deleted):
    await publisher.publish(VIEW, observation(1))
    for suffix in deleted:
        stored(suffix, "DELETE")
    await make(WorkspaceViewPublisher, forgetful).publish(VIEW, observation(2))
    assert stored(SEEN)["sequence"] == 2


async def test_a_stale_sequence_is_refused_even_from_a_former_generation(publisher, stored):
    await publisher.publish(VIEW, observation(5))
    for sequence in (4, 5):
        with pytest.raises(StaleObservationError, match="does not follow 5"):
            await publisher.publish(VIEW, observation(sequence))
    await publisher.publish(VIEW, observation(0, generation="boot-2"))
    with pytest.raises(StaleObservationError):
        await publisher.publish(VIEW, observation(5))
    assert stored(SEEN)["generation"] == "boot-2"


async def test_a_late_observation_is_refused_however_many_have_followed_it(
    publisher, stored, monkeypatch
):
    monkeypatch.setattr("memorylayer_client._resources.views.publisher.MAX_PAGE", 2)
    await publisher.publish(VIEW, late := observation(5))
    for sequence in range(4):
        await publisher.publish(VIEW, observation(sequence, generation="boot-2"))
    with pytest.raises(StaleObservationError):
        await publisher.publish(VIEW, late)
    assert stored(SEEN)["generation"] == "boot-2"


async def test_racing_publishers_end_at_the_highest_sequence(publisher, stored):
    async def publish(sequence):
        with contextlib.suppress(StaleObservationError):
            await publisher.publish(VIEW, observation(sequence))

    same = observation(1, observer_id="other")
    await gather(*map(publish, range(8)), *[publisher.publish(VIEW, same) for _ in range(4)])
    assert (stored()["revision"], stored(SEEN)["sequence"]) == (1, 7)
    assert stored("/observations/other")["resource_revision"] == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"observer_id": "a/b"}, "observer_id"),
        ({"generation": " "}, "blank"),
        ({"execution_site": None}, "both"),
        ({"observed_at": datetime(2020, 1, 1)}, "time zone"),
        ({"expires_at": datetime(2020, 1, 1, tzinfo=UTC)}, "later"),
    ],
)
async def test_a_bad_observation_is_refused_before_any_request(make, fields, cause):
    with pytest.raises(ValueError, match=cause):
        await make(WorkspaceViewPublisher, Scripted()).publish(VIEW, observation(**fields))


async def test_the_exact_binding_is_valid_and_only_its_host_may_ask(
    make, publisher, transport, workspace
):
    await publisher.publish(VIEW, observation())
    exact, recorder = (
        binding(workspace, revision="abc", relative_directory="a/../b"),
        FaultyTransport(transport),
    )
    await make(WorkspaceBindingValidator, recorder).validate(exact)
    assert not any(map(is_write, recorder.requests))
    await publisher.authorize_binding(exact, requester=HOST)
    for requester in ("", "someone-else"):
        with pytest.raises(BindingError, match="requester"):
            await publisher.authorize_binding(exact, requester=requester)


YESTERDAY = datetime.now(UTC) - timedelta(days=1)


@pytest.mark.parametrize(
    ("check", "claimed", "published"),
    [
        ("schema", {"schema_version": "2.0"}, {}),
        ("workspace", {"workspace_id": "other"}, {}),
        ("view", {"view_id": "other"}, {}),
        ("view", {"view_id": ".."}, {}),
        ("observer", {}, {"observer_id": "a-bystander"}),
        ("host", {}, {"tool_host_id": "other"}),
        ("host", {}, {"tool_host_id": None, "execution_site": None}),
        ("site", {"execution_site": "worker"}, {}),
        ("root", {"root_ref": "other"}, {}),
        ("root", {"root_ref": None}, {"root_ref": None}),
        ("revision", {"revision": "def"}, {}),
        ("revision", {"revision": "abc"}, {"vcs": None}),
        ("expiry", {}, {"observed_at": YESTERDAY, "expires_at": YESTERDAY + timedelta(hours=1)}),
        *[("directory", {"relative_directory": d}, {}) for d in ("a/../..", "/etc", "a\\b", "C:x")],
    ],
)
async def test_a_refused_binding_names_the_check(
    make, publisher, workspace, check, claimed, published
):
    await publisher.publish(VIEW, observation(**published))
    with pytest.raises(BindingError) as caught:
        await make(WorkspaceBindingValidator).validate(attrs.evolve(binding(workspace), **claimed))
    assert caught.value.check == check


async def test_a_missing_workspace_or_deleted_view_fails_closed(make, publisher, stored, workspace):
    validator = make(WorkspaceBindingValidator)
    with pytest.raises(BindingError, match="no view"):
        await validator.validate(binding(workspace))
    await publisher.publish(VIEW, observation())
    stored("", "DELETE")
    with pytest.raises(BindingError, match="no view"):
        await validator.validate(binding(workspace))
