"""What is known of whom the server sees behind a transport, so that it is asked only once."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable

import anyio

from .._transport.pools import here


class Sightings:
    """Whether a transport's requests reach the server as a user, with an authority and without."""

    def __init__(self) -> None:
        self._has_user: dict[bool, bool] = {}
        self._asking: tuple[object, anyio.Lock] | None = None

    async def has_user(self, with_authority: bool, ask: Callable[[], Awaitable[bool]]) -> bool:
        """Concurrent calls on one event loop share a single `ask`."""
        if with_authority not in self._has_user:
            loop, asking = here(), self._asking
            if asking is None or asking[0] != loop:
                asking = self._asking = loop, anyio.Lock(fast_acquire=True)
            async with asking[1]:
                if with_authority not in self._has_user:
                    self._has_user[with_authority] = await ask()
        return self._has_user[with_authority]


_by_transport: dict[int, Sightings] = {}


def _sightings_of(transport: object) -> Sightings:
    if (found := _by_transport.get(id(transport))) is None:
        found = Sightings()
        # A transport with `__slots__` takes no weak reference, so each client asks for itself.
        with contextlib.suppress(TypeError):
            weakref.finalize(transport, _by_transport.pop, id(transport), None)
            _by_transport[id(transport)] = found
    return found


class Caller:
    """Shared by a client and its copies. `user_id` is who a proxy makes of it with no authority."""

    def __init__(self, transport: object) -> None:
        self.sightings = _sightings_of(transport)
        self.user_id: str | None = None
