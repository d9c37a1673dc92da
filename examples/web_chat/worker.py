"""The agent, in a process of its own. It knows the page only through the threads they share."""

import sys
from datetime import datetime

import anyio

from memorylayer_client import ChatMessage, HttpTransport, Store, ToolCallPart


def answer(question: ChatMessage) -> list[ChatMessage]:
    """A scripted agent. Its ids come from the question's, so a restart never answers twice."""
    words = len(question.text.split())
    call = ToolCallPart(id=f"{question.id}.call", name="count_words", args={"text": question.text})
    return [
        ChatMessage.assistant("Let me count.", call, id=f"{question.id}.1"),
        ChatMessage.tool(call.id, {"words": words}, name=call.name, id=f"{question.id}.2"),
        ChatMessage.assistant(f"That was {words} word{'s' * (words != 1)}.", id=f"{question.id}.3"),
    ]


async def serve(store: Store) -> None:
    handled: dict[str, datetime] = {}
    while True:
        async for thread in store.list_threads():
            if handled.get(thread.id) == thread.updated_at:
                continue
            handled[thread.id] = thread.updated_at
            history = await store.load_history(thread.id)
            known = {message.id for message in history}
            for question in [message for message in history if message.role == "user"]:
                for message in answer(question):
                    if message.id not in known:
                        await store.append_messages(thread.id, [message])
                        await anyio.sleep(0.3)
        await anyio.sleep(0.25)


async def main() -> None:
    async with HttpTransport.from_env() as transport, anyio.create_task_group() as tasks:
        tasks.start_soon(serve, Store(transport, workspace="web-chat"))
        # The app holds our standard input, so this returns when it has gone.
        await anyio.to_thread.run_sync(sys.stdin.read, abandon_on_cancel=True)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    anyio.run(main)
