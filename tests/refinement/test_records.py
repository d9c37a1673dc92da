import attrs
import pytest

from memorylayer_client import ConflictError, Evidence, RefinementRecordStore
from memorylayer_client._resources.refinement.rules import record_body
from tests.samples import creation, refinement
from tests.support import Scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def records(make):
    return make(RefinementRecordStore)


@pytest.mark.parametrize("operation", ["op-1", "日本 語\n" * 100])
async def test_an_operation_stores_its_record_once(records, operation):
    first, again = [await records.append(operation, refinement()) for _ in range(2)]
    assert (first.replayed, again.replayed) == (False, True)
    assert await records.get(first.record.id) == again.record == first.record
    assert first.record.edits == refinement().edits
    assert await records.using(workspace="other").get(first.record.id) is None
    for clash in [(operation, refinement("r2")), ("another", refinement())]:
        with pytest.raises(ConflictError):
            await records.append(*clash)


async def test_a_lost_reply_leaves_one_record(make, records, forgetful):
    result = await make(RefinementRecordStore, forgetful).append("op", refinement())
    assert await records.query().collect() == [result.record]


async def test_every_filter_narrows_a_query(records):
    async def keys(**filters):
        return [record.key async for record in records.query(page_size=2, **filters)]

    restore = attrs.evolve(creation("skill"), action="restore")
    await records.append("1", refinement("a", summary="Fewer EMOJI & more"))
    await records.append("2", refinement("b", phase="decision", outcome="rejected", scope="user"))
    await records.append("3", refinement("c", refinement_id="other", edits=[restore]))
    assert await keys() == await keys(phases=["proposal", "decision"]) == ["c", "b", "a"]
    assert await keys(outcomes=["rejected"]) == await keys(scopes=["user"]) == ["b"]
    assert await keys(resource_kinds=["skill"]) == await keys(refinement_id="other") == ["c"]
    assert await keys(search="emoji &", phases=["proposal"]) == ["a"]
    with pytest.raises(ValueError, match="phases"):
        records.query(phases=["draft"])


async def test_a_query_carries_on_through_empty_pages(records):
    await records.append("first", refinement("first", refinement_id="needle"))
    for n in range(1001):
        await records.append(f"op{n}", refinement(f"r{n}"))
    pager = records.query(refinement_id="needle")
    assert (await pager.page()).items == ()
    assert [record.key for record in await pager.collect()] == ["first"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"key": "a:b"}, "key"),
        ({"outcome": "applied"}, "outcome of a proposal"),
        ({"summary": " "}, "summary"),
        ({"summary": None}, "summary"),
        ({"evidence": []}, "evidence"),
        ({"evidence": [Evidence(kind="hunch", reference="r", description="d")]}, r"\[0\].kind"),
        ({"edits": []}, "edits"),
        ({"phase": "rollback", "outcome": "rolled_back"}, "rollback_of_record_id"),
    ],
)
async def test_a_bad_record_is_refused_before_it_is_sent(make, fields, cause):
    with pytest.raises(ValueError, match=cause):
        await make(RefinementRecordStore, Scripted()).append("op", refinement(**fields))


async def test_whatever_the_server_accepted_can_be_read(records, raw):
    body = record_body(refinement())
    body["edits"][0] |= {"reason": " ", "resource_key": "not: a key"}
    headers = {"Idempotency-Key": "op", "If-None-Match": "*"}
    raw.post("/v1/refinement-records", json=body, headers=headers).raise_for_status()
    [record] = await records.query().collect()
    assert record.edits[0].resource_key == "not: a key"
