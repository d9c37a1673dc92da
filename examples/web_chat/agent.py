"""The agent. It knows the page only through their threads, and any number of it can run at once."""

import sys
from collections import defaultdict, deque

import anyio

from memorylayer_client import (
    ChatMessage,
    Reply,
    StaleHistoryError,
    Store,
    ThreadUpdated,
    ToolCallPart,
    ToolResultPart,
)

MAX_TOKENS = 100_000


async def respond(reply: Reply, question: ChatMessage) -> None:
    """A script, where a model would go. It counts words aloud, and then checks with a tool."""
    words = question.text.split()
    await reply.write("Let me count:")
    for number, word in enumerate(words, 1):
        await anyio.sleep(0.4)
        await reply.write(f" {word} ({number})")
    call = ToolCallPart(id=f"call-{reply.id}", name="count_words", args={"text": question.text})
    result = ToolResultPart(call_id=call.id, output={"words": len(words)})
    total = f"That was {len(words)} word{'s' * (len(words) != 1)}."
    await reply.finish([ChatMessage.assistant(reply.text, call, result, total, id=reply.id)])


def next_question(context: list[ChatMessage]) -> ChatMessage | None:
    """Questions are answered in order, each by one message."""
    waiting: deque[ChatMessage] = deque()
    for message in context:
        if message.role == "user" and message.text:  # A rating has no text.
            waiting.append(message)
        elif message.role == "assistant" and waiting:
            waiting.popleft()
    return waiting[0] if waiting else None


async def regenerate(store: Store, thread_id: str, answer_id: str) -> None:
    context = await store.load_context(thread_id, max_tokens=MAX_TOKENS)
    ids = [message.id for message in context]
    before = context[: ids.index(answer_id)] if answer_id in ids else []
    if (question := next_question(before)) is None:
        raise StaleHistoryError(thread_id, "it has no such answer")
    async with store.reply(thread_id, before, replacing=[answer_id]) as reply:
        await respond(reply, question)


async def attend(store: Store, thread_id: str, turn: anyio.Lock) -> None:
    async with turn:
        while True:
            try:
                context = await store.load_context(thread_id, max_tokens=MAX_TOKENS)
                if (question := next_question(context)) is None:
                    return
                async with store.reply(thread_id, context) as reply:
                    await respond(reply, question)
            except StaleHistoryError:
                await anyio.sleep(0.1)  # The thread has moved on, or another reply has the turn.
            except Exception as error:  # The store's or the model's. Other threads go on.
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
