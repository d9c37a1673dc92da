"""A transport that fails on purpose."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable
from typing import Literal

import anyio

from .._errors import TransportError
from .._transport.protocol import Request, Response, Transport

Fault = Literal["drop", "lose_reply", "delay"]
"""A way for `FaultyTransport` to fail."""


class FaultyTransport:
    """Wraps a transport, and makes a share of its requests fail with an unknown outcome.

    `drop` never sends the request. `lose_reply` sends it and discards the reply. `delay` fails at
    once and sends it after `delay_by` later requests. Each is a probability, drawn from `seed`,
    for the requests that pass `when`. `script` decides the first such requests instead.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        drop: float = 0.0,
        lose_reply: float = 0.0,
        delay: float = 0.0,
        delay_by: int = 2,
        script: list[Fault | None] | None = None,
        when: Callable[[Request], bool] | None = None,
        seed: int = 0,
    ) -> None:
        if min(drop, lose_reply, delay) < 0 or drop + lose_reply + delay > 1:
            raise ValueError("drop, lose_reply and delay must be at least 0, and at most 1 in all")
        self._transport = transport
        self._odds: dict[Fault | None, float] = {
            "drop": drop,
            "lose_reply": lose_reply,
            "delay": delay,
            None: 1 - (drop + lose_reply + delay),
        }
        self._script = list(script or ())
        if unknown := set(self._script) - self._odds.keys():
            raise ValueError(f"script holds {unknown}; it may hold {list(self._odds)}")
        self._delay_by = delay_by
        self._when = when
        self._random = random.Random(seed)
        self._delayed: list[tuple[int, Request]] = []
        self.requests: list[Request] = []
        """Every request that this transport was given, in order."""
        self.faults: Counter[Fault] = Counter()
        """How many times it has caused each fault."""

    async def send(self, request: Request) -> Response:
        """Return the wrapped transport's reply, unless this request is chosen to fail."""
        self.requests.append(request)
        fault = self._choose(request)
        await self._deliver(before=len(self.requests))
        if fault is None:
            return await self._transport.send(request)
        self.faults[fault] += 1
        if fault == "lose_reply":
            await self._transport.send(request)
        elif fault == "delay":
            self._delayed.append((len(self.requests) + self._delay_by, request))
        await anyio.lowlevel.checkpoint()
        raise TransportError(f"injected fault: {fault}")

    async def flush(self) -> None:
        """Deliver the delayed requests now."""
        await self._deliver(before=float("inf"))

    def _choose(self, request: Request) -> Fault | None:
        if self._when is not None and not self._when(request):
            return None
        if self._script:
            return self._script.pop(0)
        return self._random.choices(list(self._odds), list(self._odds.values()))[0]

    async def _deliver(self, *, before: float) -> None:
        while self._delayed and self._delayed[0][0] < before:
            with contextlib.suppress(TransportError):
                await self._transport.send(self._delayed.pop(0)[1])
