"""What it takes for a `store.reply` block to hold a `yield`, as a streaming HTTP response does.

A generator is suspended at each `yield`, and any task may then resume it, close it or drop it. A
task group or cancel scope that is open at that moment would belong to the generator's reader: it
would cancel the reader's own work, and fail when another task left it. So the block opens no task
group, and with `in_generator` it opens no cancel scope either. Python tells a context manager
nothing of a `yield` in its block, so the caller has to say so.
"""

import asyncio
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Coroutine, Iterator
from types import TracebackType
from typing import Any

import sniffio


def start_detached(run: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Start a task that belongs to no task group, and return it for the caller to hold."""
    if sniffio.current_async_library() == "asyncio":
        return asyncio.create_task(run())
    import trio

    return trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())


@contextlib.contextmanager
def if_this_task_is_cancelled(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` if the present task ends by cancellation while the block is still open.

    Starlette cancels a response's task when the browser leaves, and does not close its generator.
    The garbage collector does, but perhaps much later. On trio, which has no such callback, that
    is all there is.
    """

    def on_done(task: "asyncio.Task[Any]") -> None:
        if task.cancelled():
            callback()

    if sniffio.current_async_library() != "asyncio" or not (task := asyncio.current_task()):
        yield
        return
    task.add_done_callback(on_done)
    # The task may refer to the generator, and a cycle would keep a dropped one from being closed.
    watched = weakref.ref(task)
    del task
    try:
        yield
    finally:
        if task := watched():
            task.remove_done_callback(on_done)


class _Stopped(BaseException):
    """Unwinds a stopped block. As with a cancellation, `except Exception` lets it pass."""


class CooperativeScope:
    """A stand-in for a cancel scope, which ends its block only at `raise_if_cancelled`."""

    def __init__(self) -> None:
        self._is_open = self._is_cancelled = False

    def __enter__(self) -> None:
        self._is_open = True

    def cancel(self) -> None:
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._is_open and self._is_cancelled:
            raise _Stopped(self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._is_open = False
        if not isinstance(error, BaseExceptionGroup):
            return self._has_raised(error)
        ours, others = error.split(lambda one: self._has_raised(one))  # It takes no method.
        if ours and others:
            raise others from None
        return others is None

    def _has_raised(self, error: BaseException | None) -> bool:
        return isinstance(error, _Stopped) and error.args[0] is self
