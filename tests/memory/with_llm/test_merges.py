"""The server overwrites a memory with any similar text that is written without a key."""

import pytest

from memorylayer_client import ChatMessage, RefinementResourceEditor, Store
from tests.memory.helpers import texts, until
from tests.samples import creation
from tests.support import ids

pytestmark = pytest.mark.anyio

# On the default embedder, two of the first are 93% alike, and two of the second 97%.
MARKED = "My home address is flat {} in the tall house on Elm Street in Springfield"
UNMARKED = MARKED + " and the porter at the front desk takes the parcels for the flat"
each_merge = pytest.mark.parametrize("address", [MARKED, UNMARKED], ids=["marked", "unmarked"])


@pytest.fixture
def stored_text(sql):
    return lambda memory_id: sql("SELECT content FROM memories WHERE id = ?", memory_id)[0][0]


@each_merge
@pytest.mark.parametrize("just_recalled", [False, True])
@pytest.mark.parametrize("release", ["this", "0.2"])
@pytest.mark.parametrize("owner", ["alice", None])
async def test_a_remembered_text_outlasts_another_users_plain_writes(
    acting_for, recaller, stored_by_0_2, stored_plainly, address, just_recalled, release, owner
):
    client, hers = acting_for(owner) if owner else recaller, address.format(12)
    memory_id = stored_by_0_2(hers, owner) if release == "0.2" else (await client.remember(hers)).id
    for number in (47, 48):
        if just_recalled:
            await client.recall("home address")
        assert stored_plainly(address.format(number), user_id="bob", tags=["bob"]) == memory_id
    for query in ("home address", "12", ""):
        assert await texts(client, query) == [hers]
    [listed] = await client.memories().collect()
    assert (listed.content, listed.tags, listed) == (hers, (), await client.get(memory_id))
    assert await client.recall("home address", tags=["bob"]) == []
    again = await client.remember(hers)
    assert (again.id, again.content, again.tags) == (memory_id, hers, ())


async def test_a_remembered_text_outlasts_a_chat_that_is_distilled(acting_for, make, stored_text):
    alice = acting_for("alice")
    hers = await alice.remember(MARKED.format(12))
    said = [ChatMessage.user(MARKED.format(47), id=f"m{n}") for n in range(10)]
    await make(Store).save_history("chat", said)
    await until(lambda: stored_text(hers.id) == MARKED.format(47))
    assert await texts(alice, "home address") == [hers.content]


@each_merge
@pytest.mark.parametrize("has_key", [True, False])
async def test_the_owners_own_edits_hold_before_and_after_a_merge(
    acting_for, stored_plainly, stored_text, address, has_key
):
    alice, first = acting_for("alice"), address.format(12)
    hers = (await alice.remember(first)).id if has_key else stored_plainly(first, user_id="alice")
    await alice.update(hers, address.format(13))
    for wanted, following in [(13, 47), (47, 14)]:
        stored_plainly(address.format(wanted + 34), user_id="bob", tags=["bob"])
        assert stored_text(hers) == address.format(wanted + 34)
        assert (await alice.get(hers)).content == address.format(wanted)
        updated = await alice.update(hers, address.format(following))
        assert (updated.content, updated.tags) == (address.format(following), ())
    assert await texts(alice, "home address") == [address.format(14)]


async def test_another_clients_redaction_is_no_merge(acting_for, raw):
    hers = await acting_for("alice").remember(MARKED.format(12))
    raw.put(f"/v1/memories/{hers.id}", json={"content": "[redacted]"}).raise_for_status()
    assert await texts(acting_for("alice"), "") == ["[redacted]"]


@each_merge
async def test_a_users_fact_that_is_merged_into_a_shared_memory_is_not_shown_there(
    acting_for, recaller, stored_plainly, stored_text, sql, address
):
    shared = stored_plainly(fact := f"Fact: {address.format(1)}.")
    edit = creation("memory", content=f"{address.format(12)}. I work nights.")
    hers = (await acting_for("alice", RefinementResourceEditor).apply("op", edit)).after.resource_id
    await until(lambda: sql("SELECT 1 FROM memories WHERE id = ? AND status = 'archived'", hers))
    assert "12" in stored_text(shared)
    assert await texts(recaller, "home address") == [fact]


async def test_what_a_user_remembers_is_neither_split_nor_shown_to_the_llm(
    acting_for, recaller, stored_plainly, stored_text, llm, sql, workspace
):
    shared = stored_plainly(f"Fact: {MARKED.format(1)}.")
    hers = await acting_for("alice").remember(f"{MARKED.format(12)}. " + "I work nights. " * 50)
    summary = "SELECT abstract FROM memories WHERE id = ? AND abstract IS NOT NULL"
    await until(lambda: sql(summary, hers.id))
    assert "nights" not in repr([sql(summary, hers.id), llm.prompts])
    assert ids(await recaller.memories(all_users=True).collect()) == [hers.id, shared]
    assert "12" not in stored_text(shared)
