"""The model behind an unreliable network on trio's virtual clock, or behind a perfect one."""

import random

import attrs
import trio

from memorylayer_client import TransportError
from tests.simulator.model import new_model

TICK = 0.0002  # One statement.
LATEST = 0.06  # How late a request can land.


@attrs.define(eq=False)
class Exchange:
    """One request. `doubtful` says that its sender never learned the outcome."""

    request: object
    sender: str
    call: object
    answered: trio.Event = attrs.Factory(trio.Event)
    reply: object = None
    began: float = 0.0  # When the server took it up.
    ended: float = 0.0
    doubtful: bool = True


class Network:
    """`odds` maps drop, unanswered, late, 500 and rollback to their chances.

    Only SQLite rolls back, and only PostgreSQL has a second replica, `skew` seconds ahead.
    """

    def __init__(self, clock, chance, odds, log, edition="sqlite", skew=0.0):
        self.clock, self.chance, self.odds, self.log = clock, chance, odds, log
        self.model = new_model(edition, trio.current_time, chance, skew)
        self.exchanges, self.calls = [], {}
        self._waiting, self._active, self._wake = [], [], trio.Event()

    def transport(self, sender):
        return _Transport(self, sender)

    async def send(self, request, sender):
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.model.route(request)[0] == "own_threads":  # It is asked once, and changes nothing.
            return finish(self.model.serve(request))
        faults = [name for name in ("drop", "unanswered", "late", "500") if self._happens(name)]
        fault = faults[0] if faults else ""
        exchange = Exchange(request, sender, self.calls.get(trio.lowlevel.current_task()))
        self.log(sender, "sends", request.method, request.target, fault, request.body)
        if fault not in ("drop", "500"):
            delay = self.chance.uniform(0, LATEST if fault == "late" else 4 * TICK)
            self.exchanges.append(exchange)
            self._waiting.append((trio.current_time() + delay, exchange))
            self._wake.set()
        if fault in ("", "unanswered"):
            await exchange.answered.wait()
        else:
            await trio.sleep(TICK)
        if fault == "500":
            return self.model.failure(request)
        if fault:
            raise TransportError(f"simulated fault: {fault}")
        exchange.doubtful = False
        return exchange.reply

    def _happens(self, name):
        return self.chance.random() < self.odds.get(name, 0)

    async def run(self):
        """Give each request in the server one statement a tick, in the order that they came."""
        while True:
            now = trio.current_time()
            due = [exchange for time, exchange in self._waiting if time <= now]
            self._waiting = [entry for entry in self._waiting if entry[0] > now]
            for exchange in due:
                exchange.began = now
                self._active.append((exchange, self.model.serve(exchange.request)))
            if not self._active:
                self._wake = trio.Event()
                with trio.move_on_at(min((t for t, _ in self._waiting), default=float("inf"))):
                    await self._wake.wait()
                continue
            self._active = [entry for entry in self._active if self._step(*entry)]
            self.clock.jump(TICK)
            await trio.lowlevel.checkpoint()

    def _step(self, exchange, statements):
        if self._happens("rollback"):
            self.log("server", "rolls back")
            self.model.roll_back()
        try:
            next(statements)
        except StopIteration as end:
            exchange.reply, exchange.ended = end.value, trio.current_time()
            self.log(exchange.sender, "is answered", end.value.status, end.value.body)
            exchange.answered.set()
            return False
        return True

    async def settle(self):
        """End the faults, let every request land, and undo whatever is still uncommitted."""
        rolls_back, self.odds = self.odds.get("rollback"), {}
        await trio.sleep(LATEST + 200 * TICK)
        for exchange in [one for one, _ in self._active if one.request.method != "GET"]:
            await exchange.answered.wait()
        self.model.roll_back() if rolls_back else self.model.commit()


@attrs.frozen
class _Transport:
    network: Network
    sender: str

    async def send(self, request):
        return await self.network.send(request, self.sender)


class DirectTransport:
    """Serves each request whole and at once, with no faults, on any event loop or none.

    The server's clock moves `pace` seconds a request. With a larger `skew`, PostgreSQL stores
    some batches behind ones that were acknowledged before them.
    """

    def __init__(self, edition="sqlite", *, seed=0, skew=0.0, pace=0.01):
        self.time, self.pace = 0.0, pace
        self.model = new_model(edition, lambda: self.time, random.Random(seed), skew)

    def answer(self, request):
        self.time += self.pace
        return finish(self.model.serve(request))

    async def send(self, request):
        return self.answer(request)


def finish(statements):
    """Run the rest of a request with nothing in between, and return its reply."""
    try:
        while True:
            next(statements)
    except StopIteration as end:
        return end.value
