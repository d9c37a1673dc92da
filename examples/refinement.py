"""A change to a prompt note is proposed, applied and rolled back, with a record of each step."""

import anyio
import attrs

from memorylayer_client import (
    Edit,
    Evidence,
    HttpTransport,
    PromptNoteProvider,
    Refinement,
    RefinementRecordStore,
    RefinementResourceEditor,
    Transport,
)
from memorylayer_client.local import LocalServer


async def refine(transport: Transport) -> None:
    records = RefinementRecordStore(transport, workspace="helpdesk")
    editor = RefinementResourceEditor(transport, workspace="helpdesk")
    notes = PromptNoteProvider(transport, workspace="helpdesk")

    first = Edit(
        action="create",
        resource_kind="prompt_note",
        resource_key="tone",
        content={"title": "Tone", "content": "Be thorough."},
        reason="Set-up",
    )
    note = (await editor.apply("set-up", first)).after
    edit = attrs.evolve(
        first,
        action="replace",
        resource_id=note.resource_id,
        expected_etag=note.etag,
        content={"title": "Tone", "content": "Be brief."},
        reason="Replies are too long",
    )
    step = Refinement(
        key="brevity/proposal",
        refinement_id="brevity",
        phase="proposal",
        outcome="proposed",
        trigger="user_feedback",
        summary="Shorten replies",
        rationale="Three users asked for less text.",
        expected_outcome="Fewer complaints",
        evidence=[Evidence(kind="message", reference="ticket-7", description="Too long")],
        edits=[edit],
    )
    # With fixed operation ids, a worker that crashes part-way can simply run this again.
    await records.append(step.key, step)

    applied = await editor.apply("brevity/apply", edit)
    step = attrs.evolve(
        step,
        key="brevity/application",
        phase="application",
        outcome="applied",
        edits=[applied.edit],
    )
    application = (await records.append(step.key, step)).record
    print("Applied:    ", (await notes.load())[0].content)

    undone = await editor.apply("brevity/undo", applied.reverse("Replies became curt"))
    step = attrs.evolve(
        step,
        key="brevity/rollback",
        phase="rollback",
        outcome="rolled_back",
        edits=[undone.edit],
        rollback_of_record_id=application.id,
    )
    await records.append(step.key, step)
    print("Rolled back:", (await notes.load())[0].content)
    print("Log:", [record.outcome async for record in records.query(refinement_id="brevity")])


async def main() -> None:
    async with LocalServer() as server, HttpTransport(server.url) as transport:
        await refine(transport)


if __name__ == "__main__":
    anyio.run(main)
