"""One timer for all the requests on an asyncio loop. Nearly all end long before it is due."""

import asyncio
import contextvars
import math


class Watchdog:
    """Expires `asyncio.timeout(None)` blocks, which are cheap as they set no timer."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._next_check = math.inf

    def watch(self, block: asyncio.Timeout, deadline: float) -> None:
        """Set or move the block's deadline, a time on the loop's clock."""
        self._deadlines[block] = deadline
        if deadline < self._next_check:
            self._next_check = deadline
            # The timer outlives the request, and must not keep its context variables alive.
            self.loop.call_at(deadline, self._check, deadline, context=contextvars.Context())

    def forget(self, block: asyncio.Timeout) -> None:
        self._deadlines.pop(block, None)

    def _check(self, now: float) -> None:
        if now != self._next_check:
            return  # An earlier check has taken over.
        waiting, self._deadlines, self._next_check = self._deadlines, {}, math.inf
        for block, deadline in sorted(waiting.items(), key=lambda item: item[1]):
            if deadline > now:
                self.watch(block, deadline)
            elif block.when() is None:
                block.reschedule(deadline)
