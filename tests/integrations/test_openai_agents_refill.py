"""The SDK's compaction of a subclass or a wrapper, which it would clear and refill."""

import asyncio

import pytest
from agents import RunConfig, Runner, UserError
from agents.extensions.memory import EncryptedSession

from memorylayer_client import ChatMessage, TransportError
from memorylayer_client.integrations.openai_agents import MemoryLayerSession
from tests.integrations.comparison import transcript
from tests.integrations.test_openai_agents import COMPACTED, SUMMARY, agent_that, compacting
from tests.support import ONCE, Meter, Via, is_append

pytestmark = pytest.mark.anyio

SAID = [{"role": "user", "content": "One"}, {"role": "user", "content": "Two"}]


class Subclass(MemoryLayerSession):
    async def add_items(self, items):
        await super().add_items(items)

    async def clear_session(self):
        await super().clear_session()


class Shielding(MemoryLayerSession):
    async def add_items(self, items):
        await asyncio.shield(super().add_items(items))

    async def clear_session(self):
        await asyncio.shield(super().clear_session())


class Wrapper:
    """Passes on only the public methods."""

    def __init__(self, store, session_id):
        self.session_id, self.session_settings = session_id, None
        self.inner = MemoryLayerSession(store, session_id)

    async def get_items(self, limit=None):
        return await self.inner.get_items(limit)

    async def add_items(self, items):
        await self.inner.add_items(items)

    async def pop_item(self):
        return await self.inner.pop_item()

    async def clear_session(self):
        await asyncio.shield(self.inner.clear_session())


@pytest.fixture(params=[Subclass, Shielding])
def session_on(request):
    return lambda store: request.param(store, "t")


def encrypted(session):
    return EncryptedSession("t", session, "key")


async def said(store):
    return [message.text for message in await store.load_history("t") if message.content]


async def test_nothing_is_erased_and_the_next_turn_is_stored_as_usual(store, session_on):
    session, config = session_on(store), RunConfig(tracing_disabled=True)
    wrapped = compacting(session)
    await Runner.run(agent_that("Yes."), "Sure?", session=wrapped, run_config=config)
    assert await session.get_items() == COMPACTED
    await wrapped.add_items(SAID)
    assert await session.get_items() == [*COMPACTED, *SAID]
    assert await said(store) == ["Sure?", "Yes.", "One", "Two"]


async def test_what_another_writer_adds_during_a_compaction_stays_in_the_thread(store, session_on):
    def meanwhile():
        return store.append_messages("t", [ChatMessage.user("Also")])

    wrapped, config = compacting(session_on(store), meanwhile), RunConfig(tracing_disabled=True)
    await Runner.run(agent_that("Yes."), "Sure?", session=wrapped, run_config=config)
    await wrapped.add_items(SAID)
    assert await said(store) == ["Sure?", "Yes.", "Also", "One", "Two"]


@pytest.mark.parametrize("budget", [None, 10])
@pytest.mark.parametrize("wrapper", ["plain", "encrypted"])
async def test_a_compaction_through_a_wrapper_is_refused_and_a_users_clear_is_not(
    store, wrapper, budget
):
    session = Wrapper(store, "t") if wrapper == "plain" else encrypted(Subclass(store, "t"))
    wrapped = compacting(session, max_rollback_items=budget)
    await session.add_items(SAID)
    for _ in range(2):
        with pytest.raises(UserError, match="the MemoryLayerSession itself"):
            await wrapped.run_compaction({"force": True})
    assert await session.get_items() == SAID
    await wrapped.clear_session()
    assert await store.load_history("t") == []


async def test_a_refused_compaction_is_not_rolled_back_over_anothers_message(store):
    class Overtaken(Wrapper):
        async def clear_session(self):
            await store.append_messages("t", [ChatMessage.user("Also")])
            await super().clear_session()

    session = Overtaken(store, "t")
    await session.add_items(SAID)
    with pytest.raises(UserError):
        await compacting(session).run_compaction({"force": True})
    assert await said(store) == ["One", "Two", "Also"]


async def test_encryption_around_the_compaction_works(store):
    session = encrypted(compacting(MemoryLayerSession(store, "t")))
    await session.add_items(SAID)
    await session.run_compaction({"force": True})
    assert await session.get_items() == COMPACTED
    assert len(await store.load_history("t")) == len(SAID) + 1


async def test_a_clear_after_a_read_erases(store):
    session = MemoryLayerSession(store, "t")
    for limit in (None, 50):
        await session.add_items(SAID)
        await session.get_items(limit)
        await session.clear_session()
        assert await said(store) == []


@pytest.mark.parametrize("clears_first", [False, True])
async def test_a_failed_clear_neither_deletes_nor_doubles(store, clears_first):
    class FailsOnce(MemoryLayerSession):
        has_failed = False

        async def clear_session(self):
            if clears_first or self.has_failed:
                await super().clear_session()
            if not self.has_failed:
                self.has_failed = True
                await store.append_messages("t", [ChatMessage.user("Also")])
                raise OSError

    session = FailsOnce(store, "t")
    await session.add_items(SAID)
    with pytest.raises(OSError):
        await compacting(session).run_compaction({"force": True})
    assert await session.get_items() == [*SAID, {"role": "user", "content": "Also"}]
    assert await said(store) == ["One", "Two", "Also"]


@pytest.mark.parametrize("lands", [False, True])
async def test_a_failed_refill_deletes_nothing(store, new_store, transport, session_on, lands):
    async def send(request):
        if not is_append(request):
            return await transport.send(request)
        if lands:
            await transport.send(request)
        raise TransportError("down", permanent=True)

    await session_on(store).add_items(SAID)
    meter = Meter(Via(send))
    with pytest.raises(TransportError):
        await compacting(session_on(new_store(meter, retry=ONCE))).run_compaction({"force": True})
    assert await session_on(store).get_items() == (COMPACTED if lands else SAID)
    assert await said(store) == ["One", "Two"]
    assert not [request for request in meter.requests if request.method == "DELETE"]


async def test_a_cancelled_refill_finishes_first(store, new_store, transport, session_on):
    async def send(request):
        if is_append(request):
            task.cancel()
        return await transport.send(request)

    await session_on(store).add_items(SAID)
    session = session_on(new_store(Via(send)))
    task = asyncio.create_task(compacting(session).run_compaction({"force": True}))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await session.get_items() == COMPACTED
    assert await said(store) == ["One", "Two"]


async def test_a_compaction_to_nothing_empties_the_session_and_not_the_thread(store, session_on):
    session = session_on(store)
    await session.add_items(SAID[:1])
    await compacting(session, output=[]).run_compaction({"force": True})
    assert await session.get_items() == []
    await session.add_items(SAID[1:])
    assert await session_on(store).get_items() == SAID[1:]
    assert await said(store) == ["One", "Two"]


@pytest.mark.parametrize("through_the_sdk", [False, True])
async def test_a_users_clear_after_a_compaction_erases(store, session_on, through_the_sdk):
    session = session_on(store)
    wrapped = compacting(session)
    await session.add_items(SAID)
    await wrapped.run_compaction({"force": True})
    await (wrapped if through_the_sdk else session).clear_session()
    assert await transcript(store) == []


async def test_a_subclass_that_adds_item_by_item_stores_no_message_twice(store):
    class OneByOne(MemoryLayerSession):
        async def add_items(self, items):
            for item in items:
                await super().add_items([item])

    session = OneByOne(store, "t")
    await session.add_items(SAID)
    await compacting(session, output=[SUMMARY, *SAID]).run_compaction({"force": True})
    assert await session.get_items() == [SUMMARY, *SAID]
    assert await said(store) == ["One", "Two"]


async def test_a_clear_from_inside_the_models_compaction_call_erases(store):
    session = MemoryLayerSession(store, "t")
    wrapped, config = compacting(session, session.clear_session), RunConfig(tracing_disabled=True)
    await Runner.run(agent_that("Yes."), "Sure?", session=wrapped, run_config=config)
    assert await transcript(store) == []


async def test_the_loser_of_two_compactions_does_not_fall_back_to_clearing(
    store, new_store, transport
):
    async def send(request):
        if is_append(request):
            await compacting(MemoryLayerSession(store, "t")).run_compaction({"force": True})
        return await transport.send(request)

    await MemoryLayerSession(store, "t").add_items(SAID)
    loser = MemoryLayerSession(new_store(Via(send)), "t")
    await compacting(loser).run_compaction({"force": True})
    assert await loser.get_items() == COMPACTED
    assert await said(store) == ["One", "Two"]
