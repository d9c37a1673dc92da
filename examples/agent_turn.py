"""Everything that one turn of an agent needs: notes, catalog, recall and history."""

import anyio

from memorylayer_client import (
    CatalogProvider,
    ChatMessage,
    Edit,
    HttpTransport,
    PromptNoteProvider,
    Recaller,
    RefinementResourceEditor,
    Store,
    Transport,
)
from memorylayer_client.local import LocalServer

WORKSPACE = "helpdesk"


async def turn(transport: Transport, thread_id: str, question: str) -> None:
    store = Store(transport, workspace=WORKSPACE)
    notes = await PromptNoteProvider(transport, workspace=WORKSPACE).load()
    catalog = await CatalogProvider(transport, workspace=WORKSPACE).load()
    facts = await Recaller(transport, workspace=WORKSPACE).recall(question, limit=3)
    history = [*await store.load_history(thread_id), ChatMessage.user(question)]

    prompt = [note.content for note in notes if note.enabled]
    prompt += [f"Skill {skill.name}: {skill.description}" for skill in catalog.skills]
    prompt += [f"Known: {fact.content}" for fact in facts]
    print("System prompt:", *prompt, sep="\n  ")

    # A real agent gives the prompt and the history to its model here.
    answer = facts[0].content if facts else "I don't know."
    result = await store.save_history(thread_id, [*history, ChatMessage.assistant(answer)])
    thread = await store.touch_thread(thread_id, question)
    print(f"Answer: {answer}\nSaved {len(result.appended)} messages to {thread.title!r}.")


async def furnish(transport: Transport) -> None:
    editor = RefinementResourceEditor(transport, workspace=WORKSPACE)
    tone = {"title": "Tone", "content": "Answer in one sentence."}
    refunds = {"description": "Refund an order", "allowed_tools": "Read Bash(refund:*)"}
    for edit in (
        Edit(
            action="create",
            resource_kind="prompt_note",
            resource_key="tone",
            content=tone,
            reason="Set-up",
        ),
        Edit(
            action="create",
            resource_kind="skill",
            resource_key="refunds",
            content=refunds,
            reason="Set-up",
        ),
    ):
        await editor.apply(f"set-up/{edit.resource_key}", edit)
    await Recaller(transport, workspace=WORKSPACE).remember("Refunds take five working days.")


async def main() -> None:
    async with LocalServer() as server, HttpTransport(server.url) as transport:
        await furnish(transport)
        await turn(transport, "ticket-7", "How many days do refunds take?")


if __name__ == "__main__":
    anyio.run(main)
