"""Running async calls for a framework's synchronous methods."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_NAME = "memorylayer-sync"
# By process id, since a fork copies the loop but not the thread that runs it.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def block_on(call: Coroutine[Any, Any, T]) -> T:
    """Return the call's result, from any thread, even one whose own loop is running.

    All calls share one background loop, so they also share the transport's connections.
    """
    future = asyncio.run_coroutine_threadsafe(call, _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # In case the wait was interrupted.


def is_blocking_call() -> bool:
    """Whether the running code was started by `block_on`."""
    return threading.current_thread().name == _NAME


def _background_loop() -> asyncio.AbstractEventLoop:
    if (process := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:
            threading.Thread(target=loop.run_forever, name=_NAME, daemon=True).start()
        else:
            loop.close()
    return _loops[process]
