"""The campaign's workers that change conversations, and what their threads must hold in the end.

An editor follows a seeded script. Racers take turns on one thread with exclusive saves.
"""

import asyncio
import contextlib
import json
import logging
import random
import sys
from collections.abc import Iterator

from memorylayer_client import (
    ChatMessage,
    FollowReset,
    HttpTransport,
    MemoryLayerError,
    MessageAdded,
    StaleHistoryError,
    Store,
)

from ..servers import WORKSPACE

SHARED_THREAD, RACE_THREAD = "t0", "race"

Texts = dict[str, str]


def script(name: str, thread_id: str, steps: int) -> Iterator[tuple[str, Texts, Texts]]:
    """Yield each step's kind, with the editor's messages before and after it."""
    chance, after = random.Random(name), {}
    odds = {"save": 8, "update": 4, "update list": 2, "replace": 4, "remove": 1.5}
    if thread_id != SHARED_THREAD:
        odds |= {"exclusive": 4, "clear": 0.5}
    for step in range(steps):
        before = after
        [kind] = chance.choices(list(odds), list(odds.values())) if before else ["save"]
        new = {f"{name}-{step}{half}": "new" for half in "ab"}
        picked = chance.choice(list(before) or [""])
        after = {
            "save": before | new,
            "exclusive": before | new,
            "update": before | {picked: f"edit {step}"},
            "update list": before | {picked: f"edit {step}"} | new,
            "replace": dict(list(before.items())[:-2]) | new,
            "remove": {key: text for key, text in before.items() if key != picked},
            "clear": {},
        }[kind]
        yield kind, before, after


async def take_step(store: Store, thread_id: str, kind: str, before: Texts, after: Texts) -> None:
    messages = [ChatMessage.user(text, id=key) for key, text in after.items()]
    changed = [message for message in messages if before.get(message.id) != message.text]
    gone = [key for key in before if key not in after]
    if kind == "update":
        await store.update_message(thread_id, *changed)
    elif kind == "replace":
        await store.replace_messages(thread_id, gone, changed)
    elif kind == "remove":
        await store.remove_messages(thread_id, gone)
    elif kind == "clear":
        await store.delete_history(thread_id)
    else:
        options = {"update": kind == "update list", "exclusive": kind == "exclusive"}
        await store.save_history(thread_id, messages, **options)


async def edit(store: Store, thread_id: str, name: str, first: int, steps: int) -> None:
    chance = random.Random(f"{name}/{first}")
    for step, (kind, before, after) in list(enumerate(script(name, thread_id, steps)))[first:]:
        while True:
            patience = chance.uniform(0, 0.05) if chance.random() < 0.05 else None
            try:
                await asyncio.wait_for(take_step(store, thread_id, kind, before, after), patience)
                break
            except StaleHistoryError:
                raise
            except (MemoryLayerError, TimeoutError):
                await asyncio.sleep(0.05)
        print(step, flush=True)


async def race(store: Store, name: str, first: int, steps: int) -> None:
    """Each turn's text is the name of the last turn that its writer saw."""
    for step in range(first, steps):
        while True:
            with contextlib.suppress(MemoryLayerError):
                said = [m for m in await store.load_history(RACE_THREAD) if m.role == "user"]
                # An attempt that failed may be stored, whole or torn by a rollback. It is repeated.
                own = [m for m in said if m.id[:-1] == f"{name}-{step}"]
                last = own[0].text if own else said[-1].id[:-1] if said else ""
                turn = [ChatMessage.user(last, id=f"{name}-{step}{half}") for half in "ab"]
                said = said[: said.index(own[0])] if own else said
                await store.save_history(RACE_THREAD, said + turn, exclusive=not own)
                if step % 10 == 9:
                    await store.compact(RACE_THREAD, "A summary", through=f"{name}-{step}b")
                break
        print(step, flush=True)


async def watch(store: Store, thread_id: str) -> None:
    async for event in store.follow(thread_id):
        if isinstance(event, MessageAdded):
            print(json.dumps([event.message.id, event.message.text]), flush=True)
        elif isinstance(event, FollowReset):
            print(json.dumps("reset"), flush=True)
        else:
            print(json.dumps([event.message_id, None]), flush=True)


async def audit(
    url: str, editors: dict[str, str], racers: list[str], steps: int, watched: dict[str, Texts]
) -> dict[str, int]:
    wrong = brought_back = 0
    async with HttpTransport(url) as transport:
        store = Store(transport, workspace=WORKSPACE, window=None)
        for name, thread_id in editors.items():
            *_, (_, _, expected) = script(name, thread_id, steps)
            loaded = {m.id: m.text for m in await store.load_history(thread_id)}
            own = [(key, text) for key, text in loaded.items() if key.startswith(name)]
            wrong += own != list(expected.items())
            brought_back += sum(key not in expected for key, _ in own)
            wrong += watched[thread_id] != loaded
        said = [m for m in await store.load_history(RACE_THREAD) if m.role == "user"]
    turns = zip(["", *(m.id[:-1] for m in said[1::2])], said[::2], said[1::2], strict=False)
    in_turn = sum(a.text == last and a.id[:-1] == b.id[:-1] for last, a, b in turns)
    return {
        "Brought back after a removal or a clear": brought_back,
        "Edited threads, or their followers, that ended wrong": wrong,
        "Exclusive turns lost or out of turn": len(racers) * steps - in_turn,
    }


async def main(
    url: str, thread_id: str, name: str = "", first: str = "0", steps: str = "0"
) -> None:
    logging.disable(logging.WARNING)
    async with HttpTransport(url) as transport:
        if not name:
            await watch(Store(transport, workspace=WORKSPACE, window=None), thread_id)
        elif thread_id == RACE_THREAD:
            await race(Store(transport, workspace=WORKSPACE), name, int(first), int(steps))
        else:
            await edit(
                Store(transport, workspace=WORKSPACE), thread_id, name, int(first), int(steps)
            )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
