"""An assistant that uses every client, moved to an empty server in the middle of its work."""

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import memorylayer_client as ml
from memorylayer_client.admin import export_workspace, import_workspace
from memorylayer_client.formats import to_openai
from memorylayer_client.integrations.langgraph import MemoryLayerSaver
from memorylayer_client.keyvalue import RemoteMemory
from tests import samples
from tests.admin.helpers import authority, left_out_by
from tests.postgresql.stand_in import running_stand_in
from tests.support import local_server, numbered, texts

pytestmark = pytest.mark.anyio

RUN = {"configurable": {"thread_id": "ticket"}}


class App:
    def __init__(self, transport, workspace, user):
        self.transport, self.workspace, self.user = transport, workspace, user
        self.store = self.users(ml.Store)

    def shared(self, kind, **options):
        return kind(self.transport, workspace=self.workspace, **options)

    def users(self, kind, **options):
        return self.shared(kind, authority=authority(self.user), **options)

    def graph(self):
        builder = StateGraph(str).add_node("pay", lambda bill: f"{bill}: {interrupt('Pay?')}")
        return builder.add_edge(START, "pay").compile(checkpointer=self.users(MemoryLayerSaver))

    async def work(self):
        editor = self.shared(ml.RefinementResourceEditor)
        for kind in ("prompt_note", "agent_specification", "skill", "memory"):
            done = await editor.apply(kind, samples.creation(kind))
        applied = samples.refinement(phase="application", outcome="applied", edits=[done.edit])
        await self.shared(ml.RefinementRecordStore).append("record", applied)
        own_skill = samples.creation("skill", "refunds", description="Pays back", body="Ask first")
        await self.users(ml.RefinementResourceEditor).apply("own-skill", own_skill)
        await self.shared(ml.WorkspaceViewPublisher).publish(samples.VIEW, samples.observation())
        await self.users(RemoteMemory).for_session("ticket").set("plan", ["look", "refund"])
        await self.users(ml.Recaller).remember("Her order went to Oslo")
        await self.shared(ml.Recaller).remember("An order ships in five days")
        await self.users(ml.Store, ownership="user").save_history("diary", numbered(1, text="mine"))

        await self.store.save_history("ticket", [ml.ChatMessage.system("Be kind"), *numbered(3)])
        await self.store.compact("ticket", "She wants a refund", through="m2")
        child = await self.store.create_thread("Research", parent_id="ticket")
        await self.store.save_history(child.id, numbered(1, text="found"))
        part = ml.SubagentPart(id="s", name="scout", thread_id=child.id, summary="Lost")
        await self.store.append_messages("ticket", [ml.ChatMessage.assistant("Looked", part)])
        await self.graph().ainvoke("refund", RUN)

    async def request(self):
        """All that the model is told on the next turn."""
        context = await self.store.load_context("ticket")
        await self.users(ml.WorkspaceBindingValidator).validate(samples.binding(self.workspace))
        hits = await self.users(ml.Recaller).recall("order", include_shared=True)
        agents = await self.users(ml.AgentSpecificationProvider).load()
        skills = (await self.users(ml.CatalogProvider).load()).skills
        return {
            "notes": [note.content for note in await self.users(ml.PromptNoteProvider).load()],
            "agents": [(one.key, one.full_description, one.instructions) for one in agents],
            "skills": [(one.name, one.description, one.body) for one in skills],
            "lessons": [one.summary async for one in self.users(ml.RefinementRecordStore).query()],
            "memories": sorted(hit.content for hit in hits),
            "plan": await self.users(RemoteMemory).for_session("ticket").get("plan"),
            "diary": texts(await self.users(ml.Store, ownership="user").load_history("diary")),
            "research": texts(await self.store.load_history(context[-1].content[1].thread_id)),
            "messages": to_openai(context),
        }


@pytest.fixture
def empty_server(edition):
    with local_server() if edition == "sqlite" else running_stand_in() as started:
        yield started


@pytest.mark.both_editions
async def test_the_app_gives_its_model_the_same_request_and_resumes_its_graph(
    door, empty_server, workspace, alice, path
):
    app = App(door, workspace, alice)
    await app.work()
    request = await app.request()
    assert all(request.values())
    await export_workspace(app.shared(ml.Store), path, grant_id="grant")

    async with ml.HttpTransport(empty_server.url) as transport:
        moved = App(transport, workspace, alice)
        await import_workspace(moved.shared(ml.Store), path, grant_id="grant")
        assert await moved.request() == request
        assert (await moved.graph().aget_state(RUN)).interrupts[0].value == "Pay?"
        assert await moved.graph().ainvoke(Command(resume="paid"), RUN) == "refund: paid"


async def test_checkpoints_come_back_after_a_delete_and_leave_a_run_that_went_on_alone(
    door, workspace, alice, path
):
    app = App(door, workspace, alice)
    await app.graph().ainvoke("refund", RUN)
    await export_workspace(app.store, path)
    await app.users(MemoryLayerSaver).adelete_thread("ticket")
    await import_workspace(app.store, path)
    assert await app.graph().ainvoke(Command(resume="paid"), RUN) == "refund: paid"
    assert (await import_workspace(app.store, path)).counts == {}

    await app.users(MemoryLayerSaver).aprune(["ticket"])
    [log] = (
        await (logs := app.store.using(workspace=f"{workspace}.checkpoints"))
        .list_threads()
        .collect()
    )
    assert "it has gone on" in await left_out_by(import_workspace(app.store, path))
    assert await logs.get_thread(log.id) == log
    assert (await app.graph().aget_state(RUN)).values == "refund: paid"
