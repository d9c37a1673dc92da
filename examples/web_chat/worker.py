"""The agent, in a process of its own. It knows the page only through the threads they share."""

import contextlib
import sys
from collections import Counter, defaultdict

import anyio

from memorylayer_client import (
    ChatMessage,
    HttpTransport,
    MemoryLayerError,
    StaleHistoryError,
    Store,
    ThreadUpdated,
    ToolCallPart,
)


async def next_reply(history: list[ChatMessage]) -> ChatMessage | None:
    """A scripted agent, where a model would go. It answers each question in three messages."""
    replies = Counter(str(message.meta.get("answers")) for message in history)
    questions = (m for m in history if m.role == "user" and m.text)  # A rating has no text.
    question = next((m for m in questions if replies[m.id] < 3), None)
    if question is None:
        return None
    await anyio.sleep(0.3)
    words, meta = len(question.text.split()), {"answers": question.id}
    call = ToolCallPart(id=f"call-{question.id}", name="count_words", args={"text": question.text})
    return [
        ChatMessage.assistant("Let me count.", call, meta=meta),
        ChatMessage.tool(call.id, {"words": words}, name=call.name, meta=meta),
        ChatMessage.assistant(f"That was {words} word{'s' * (words != 1)}.", meta=meta),
    ][replies[question.id]]


async def answer(store: Store, thread_id: str) -> None:
    while reply := await next_reply(history := await store.load_history(thread_id)):
        # If the thread was cleared, edited or added to meanwhile, this stores nothing.
        with contextlib.suppress(StaleHistoryError):
            await store.save_history(thread_id, [*history, reply], exclusive=True)


async def attend(store: Store, thread_id: str, turn: anyio.Lock) -> None:
    async with turn:
        while True:
            try:
                return await answer(store, thread_id)
            except MemoryLayerError as error:
                print(f"thread {thread_id}: {error}; will try again", file=sys.stderr)
                await anyio.sleep(5)


async def serve(store: Store) -> None:
    """Give each thread tasks of its own, so that a busy one holds up no other."""
    turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
    async with anyio.create_task_group() as tasks:
        async for event in store.follow_threads(max_interval=0.25):
            if not isinstance(event, ThreadUpdated):
                turns.pop(event.thread_id, None)
            elif not (turn := turns[event.thread.id]).statistics().tasks_waiting:
                tasks.start_soon(attend, store, event.thread.id, turn)


async def main() -> None:
    async with HttpTransport.from_env() as transport, anyio.create_task_group() as tasks:
        tasks.start_soon(serve, Store(transport, workspace="web-chat"))
        # The app holds our standard input, so this returns when it has gone.
        await anyio.to_thread.run_sync(sys.stdin.read, abandon_on_cancel=True)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    anyio.run(main)
