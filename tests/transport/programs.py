"""Programs with a module-level transport and Store, each run in a process of its own.

Usage: programs.py PROGRAM TRANSPORT URL WORKSPACE
"""

import asyncio
import contextlib
import gc
import os
import socket
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx

from memorylayer_client import ChatMessage, HttpTransport, Retry, Store, TransportError

program, kind, url, workspace = sys.argv[1:]
if kind == "aiohttp":
    from memorylayer_client.aiohttp import AiohttpTransport

    transport = AiohttpTransport(url)
else:
    transport = HttpTransport(url)
store = Store(transport, workspace=workspace, retry=Retry(attempts=1))


def connections():
    """The local ports of this process's TCP sockets."""
    ports = set()
    for descriptor in range(3, 256):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as sock:
                    if sock.family == socket.AF_INET:
                        ports.add(sock.getsockname()[1])
    return ports


async def turn(thread_id, number, using=store):
    message = ChatMessage.user(f"{thread_id} {number}", id=f"m{number}")
    await using.append_messages(thread_id, [message])
    texts = [message.text for message in await using.load_history(thread_id)]
    assert texts == [f"{thread_id} {n}" for n in range(number + 1)], texts


def fork(work, *args):
    if pid := os.fork():
        return pid
    work(*args)
    gc.collect()
    sys.exit()  # Unlike os._exit, this runs every finaliser.


def succeeded(*pids):
    return all(os.waitpid(pid, 0)[1] == 0 for pid in pids)


def successive_loops():
    for number in range(6):
        asyncio.run(turn("t", number))
        assert not connections()


def asyncio_and_trio_by_turns():
    for number in range(4):
        anyio.run(turn, "t", number, backend=("asyncio", "trio")[number % 2])
        assert not connections()


def loops_closed_by_hand():
    for number in range(6):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(turn("t", number))
        assert len(connections()) <= 1
    asyncio.run(transport.aclose())
    assert not connections()


def a_loop_that_stays_open():
    loop = asyncio.new_event_loop()
    loop.run_until_complete(turn("t", 0))
    first = connections()
    loop.run_until_complete(turn("t", 1))
    assert connections() == first
    # As the Agents SDK's run_sync does after each run.
    loop.run_until_complete(loop.shutdown_asyncgens())
    assert not connections()
    loop.run_until_complete(turn("t", 2))


def threads():
    def converse(thread_id):
        for number in range(1, 6):
            asyncio.run(turn(thread_id, number))

    for thread_id in "abcd":
        asyncio.run(turn(thread_id, 0))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, "abcd"))
    assert not connections()


def threads_on_one_conversation():
    async def append(name):
        for number in range(5):
            message = ChatMessage.user("text", id=f"{name}{number}")
            await store.append_messages("t", [message])

    asyncio.run(store.ensure_workspace())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: asyncio.run(append(name)), "abcd"))
    stored = [message.id for message in asyncio.run(store.load_history("t"))]
    assert sorted(stored, key=lambda id: id[0]) == [f"{x}{n}" for x in "abcd" for n in range(5)]


def forks():
    def worker(thread_id):
        assert not connections()
        for number in range(1, 6):
            asyncio.run(turn(thread_id, number))

    # The parent has a warm connection on this thread's loop, and one on another thread's.
    here, there = asyncio.new_event_loop(), asyncio.new_event_loop()
    threading.Thread(target=there.run_forever, daemon=True).start()
    for thread_id in "abcdp":
        here.run_until_complete(turn(thread_id, 0))
    asyncio.run_coroutine_threadsafe(turn("q", 0), there).result()
    assert len(connections()) == 2
    workers = [fork(worker, thread_id) for thread_id in "abcd"]
    for number in range(1, 7):
        assert number < 6 or succeeded(*workers)
        here.run_until_complete(turn("p", number))
        asyncio.run_coroutine_threadsafe(turn("q", number), there).result()


def a_callers_client():
    def on(client):
        return Store(HttpTransport(url, client=client), workspace=workspace)

    def refused(store):
        try:
            asyncio.run(turn("never", 0, store))
        except TransportError as error:
            assert (error.maybe_delivered, error.permanent) == (False, True)
            assert "another event loop or in another process" in str(error)
        else:
            raise AssertionError("it was sent")

    used, used_directly, unused = (httpx.AsyncClient(verify=False) for _ in range(3))
    stores = [on(client) for client in (used, used_directly, unused)]
    loop = asyncio.new_event_loop()
    loop.run_until_complete(turn("t", 0, stores[0]))
    loop.run_until_complete(used_directly.get(url))
    refused(stores[0])
    refused(on(used))
    assert succeeded(
        fork(refused, stores[0]),
        fork(refused, stores[1]),
        fork(lambda: asyncio.run(turn("child", 0, stores[2]))),
    )
    loop.run_until_complete(turn("t", 1, stores[0]))
    assert asyncio.run(store.load_history("never")) == []


gc.disable()  # A socket that only the collector would close counts as leaked.
globals()[program]()
