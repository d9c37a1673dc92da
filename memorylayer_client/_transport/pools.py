"""One pool of connections for each event loop of each process.

A connection works only on the loop that opened it, and one that two processes share gives each
the other's replies. So a transport keeps its pool in a thread-local, and starts another whenever
the thread's loop or process is not the one that the pool was made for. A pool is closed:

- by its loop, which finalises async generators as it shuts down (`asyncio.run`, `trio.run`);
- socket by socket, if its loop was closed without that step;
- in a forked child, by giving up the inherited descriptors without a word to the server.
"""

import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any, Protocol

import anyio

from .protocol import Request, Response

# The server closes idle connections after 5 s, and reuse at that moment loses the request.
KEEP_ALIVE = 3.0


class Connections(Protocol):
    """What an HTTP library does for one event loop."""

    async def exchange(self, request: Request, headers: dict[str, str]) -> Response: ...

    def sockets(self) -> list[Any]: ...

    async def aclose(self) -> None: ...


def here() -> tuple[int, object]:
    """Return a value that identifies the running process and event loop."""
    token = anyio.lowlevel.current_token()
    return os.getpid(), getattr(token, "native_token", token)  # anyio 4.10 does not wrap it.


class Pool:
    """Lends its connections to `size` requests at a time, for an `async with` block."""

    def __init__(self, connections: Connections, size: int) -> None:
        self.connections = connections
        self._owner = here()
        self.retired = False
        self._slots = anyio.Semaphore(size, fast_acquire=True)
        self._borrowers = 0
        _every_pool[id(self)] = self

    def is_on_this_loop(self) -> bool:
        return self._owner == here()

    async def __aenter__(self) -> Connections:
        self._borrowers += 1
        try:
            await self._slots.acquire()
        except BaseException:
            await self._leave()
            raise
        return self.connections

    async def __aexit__(self, *exc_info: object) -> None:
        self._slots.release()
        await self._leave()

    async def _leave(self) -> None:
        self._borrowers -= 1
        if self.retired:
            await self.retire()

    async def retire(self) -> None:
        """Close the connections, now or when the last request has finished."""
        self.retired = True
        if not self._borrowers and self.is_on_this_loop():
            with anyio.CancelScope(shield=True):
                await self.connections.aclose()

    def abandon(self, _finaliser: object) -> None:
        """Close the sockets if their loop is gone. A loop that is open may still be using them."""
        _, loop = self._owner
        if hasattr(loop, "is_closed") and loop.is_closed():
            for sock in self.connections.sockets():
                # asyncio hands out its sockets in a wrapper that cannot close them.
                getattr(sock, "_sock", sock).close()


async def _retire_with_loop(pool: Pool) -> AsyncGenerator[None, None]:
    """Once started, this generator is closed by its event loop as that shuts down."""
    try:
        yield
    finally:
        await pool.retire()


class Pools:
    """Gives each event loop its own pool."""

    def __init__(self, connect: Callable[[], Connections], size: int) -> None:
        self._connect = connect
        self._size = size
        self._thread = threading.local()

    async def current(self) -> Pool:
        pool: Pool | None = getattr(self._thread, "pool", None)
        if pool is None or pool.retired or not pool.is_on_this_loop():
            pool = Pool(self._connect(), self._size)
            finaliser = _retire_with_loop(pool)
            # The loop's own finaliser would close sockets that the collector has closed already.
            hooks = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(hooks.firstiter, pool.abandon)
            try:
                await anext(finaliser)
            finally:
                sys.set_asyncgen_hooks(*hooks)
            self._thread.pool, self._thread.finaliser = pool, finaliser
        return pool

    async def aclose(self) -> None:
        """Close the running loop's pool. Each of the others closes with its loop."""
        if pool := getattr(self._thread, "pool", None):
            await pool.retire()
            vars(self._thread).clear()


_every_pool: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_inherited: list[Pool] = []


def _before_fork() -> None:
    # A child drops the other threads' locals, and with them their pools, before it runs any hook.
    _inherited.extend(filter(None, [pool() for pool in _every_pool.valuerefs()]))


def _give_up_inherited_sockets() -> None:
    # The descriptors stay open, on nothing, so that their owners can still close them harmlessly.
    with open(os.devnull, "rb") as nothing:
        while _inherited:
            for sock in _inherited.pop().connections.sockets():
                os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)
    _every_pool.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_inherited.clear,
        after_in_child=_give_up_inherited_sockets,
    )
