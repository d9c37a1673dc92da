"""Serving all the calls that are waiting with one round of requests."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import attrs

Item = TypeVar("Item")
Result = TypeVar("Result")


@attrs.define(eq=False)
class _Waiter(Generic[Item, Result]):
    item: Item
    results: list[Result] = attrs.Factory(list)
    error: Exception | None = None


class Coalescer(Generic[Item, Result]):
    """Serves the calls of one event loop in batches. The first caller in line does the work."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting: dict[_Waiter[Item, Result], None] = {}

    async def join(self, item: Item, serve: Callable[[list[Item]], Awaitable[Result]]) -> Result:
        """Return or raise what `serve` does, in a round that has this item and begins after now.

        If the caller who is serving is cancelled, the next one serves the rest again.
        """
        waiter = _Waiter[Item, Result](item)
        self._waiting[waiter] = None
        try:
            async with self._turn:
                if waiter in self._waiting:
                    await self._serve_all(serve)
        finally:
            self._waiting.pop(waiter, None)
        if waiter.error:
            raise waiter.error
        return waiter.results[0]

    async def _serve_all(self, serve: Callable[[list[Item]], Awaitable[Result]]) -> None:
        served, results, failure = list(self._waiting), [], None
        try:
            results.append(await serve([waiter.item for waiter in served]))
        except Exception as error:
            failure = error
        for waiter in served:
            waiter.results, waiter.error = results, failure
            self._waiting.pop(waiter, None)
