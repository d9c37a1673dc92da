"""A whole turn on a long thread: load what the model needs, and store a question and its answer."""

import functools
import uuid
from collections.abc import Awaitable, Callable

from memorylayer_client import ChatMessage

from .clients import (
    OFFICIAL,
    OURS,
    OURS_ON_AIOHTTP,
    WINDOW,
    Ours,
    connected,
    history_turn,
    write_long_thread,
)
from .comparison import Entry, compare
from .options import Options
from .samples import TEXT, exchange
from .servers import Sqlite

MAX_TOKENS = 8000
# The official SDK cannot count tokens, so it is asked for as many messages as our mean context has.
CONTEXT_LENGTH = 32

Turn = Callable[[Ours, str], Awaitable[object]]


async def load_context(client: Ours, thread_id: str) -> list[ChatMessage]:
    context = await client.store.load_context(thread_id, max_tokens=MAX_TOKENS)
    assert abs(len(context) - CONTEXT_LENGTH) <= 4
    return context


async def context_turn(client: Ours, thread_id: str) -> None:
    context = await load_context(client, thread_id)
    await client.save(thread_id, context, [client.message(data) for data in exchange()])


async def reply_turn(client: Ours, thread_id: str) -> None:
    context = await load_context(client, thread_id)
    async with client.store.reply(thread_id, [*context, ChatMessage.user(TEXT)]) as reply:
        await reply.write(TEXT)


def on_a_new_store(turn: Turn) -> Turn:
    async def stateless_turn(client: Ours, thread_id: str) -> None:
        client.forget()
        await turn(client, thread_id)

    return stateless_turn


TABLES = {
    f"A turn with {WINDOW} messages": [
        Entry(OFFICIAL, OFFICIAL, history_turn),
        Entry(OURS, OURS, history_turn),
        Entry(OURS_ON_AIOHTTP, OURS_ON_AIOHTTP, history_turn),
        Entry(f"{OURS}, new Store", OURS, on_a_new_store(history_turn)),
    ],
    f"A turn with {MAX_TOKENS:,} tokens": [
        Entry(OFFICIAL, OFFICIAL, functools.partial(history_turn, count=CONTEXT_LENGTH)),
        Entry("`save_history`", OURS, context_turn),
        Entry("`reply`", OURS, reply_turn),
        Entry("`save_history`, new Store", OURS, on_a_new_store(context_turn)),
        Entry("`reply`, new Store", OURS, on_a_new_store(reply_turn)),
    ],
}


async def new_thread(url: str, client_name: str) -> str:
    """Each client writes its own thread, so the official SDK does not read our rows' marks."""
    thread_id = uuid.uuid4().hex
    async with connected(client_name, url) as client:
        await write_long_thread(client, thread_id)
    return thread_id


async def measure(options: Options) -> None:
    with Sqlite(options.server_python) as server:
        for title, entries in TABLES.items():
            threads = {entry: await new_thread(server.url, entry.client) for entry in entries}
            # After the warm-up, a context holds only what the entry's own kind of turn has stored.
            rounds, warm_up = options.scaled(40), options.scaled(20)
            await compare(title, server.url, threads, rounds=rounds, warm_up=warm_up)
