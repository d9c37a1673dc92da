"""The processes that save turns and follow them. Each prints a line for every step it completes."""

import asyncio
import contextlib
import logging
import random
import sys

from memorylayer_client import HttpTransport, MessageAdded, MessageRemoved, Store

from ..clients import OFFICIAL, OURS, Client, Official, connected
from ..servers import WORKSPACE

CANCELLED_TURNS = 0.02


async def write(client: Client, thread_id: str, name: str, first_turn: int, turns: int) -> None:
    """Save each turn until it is acknowledged, as a careful caller would."""
    chance = random.Random(f"{name}/{first_turn}")
    messages = [
        client.message(
            {"id": f"{name}-{n}", "role": "user", "content": [{"type": "text", "text": "hi"}]}
        )
        for n in range(2 * turns)
    ]
    for turn in range(first_turn, turns):
        history, new = messages[: 2 * turn], messages[2 * turn : 2 * turn + 2]
        while True:
            patience = chance.uniform(0, 0.02) if chance.random() < CANCELLED_TURNS else None
            try:
                await asyncio.wait_for(client.save(thread_id, history, new), patience)
                break
            except Exception:
                await asyncio.sleep(0.05)
        print(turn, flush=True)


async def follow_ours(url: str, thread_id: str) -> None:
    async with HttpTransport(url) as transport:
        async for event in Store(transport, workspace=WORKSPACE, window=None).follow(thread_id):
            if isinstance(event, MessageAdded):
                print(event.message.id, flush=True)
            elif isinstance(event, MessageRemoved):  # It moves behind one that was rolled back.
                print(f"-{event.message_id}", flush=True)


async def follow_official(client: Official, thread_id: str) -> None:
    """The SDK has no follower. This is the obvious one: ask for what follows the last index."""
    last = None
    while True:
        with contextlib.suppress(Exception):
            for row in await client.sdk.get_messages(thread_id, after_index=last, limit=1000):
                print(row.metadata["scitrera"]["message_id"], flush=True)
                last = row.message_index
        await asyncio.sleep(0.1)


async def main(sdk: str, url: str, thread_id: str, *writer: str) -> None:
    logging.disable(logging.WARNING)
    if sdk == "ours" and not writer:
        await follow_ours(url, thread_id)
        return
    async with connected(OURS if sdk == "ours" else OFFICIAL, url) as client:
        if writer:
            name, first_turn, turns = writer
            await write(client, thread_id, name, int(first_turn), int(turns))
        else:
            await follow_official(client, thread_id)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
