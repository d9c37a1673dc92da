"""The real server under a virtual clock: waits take no time, and a request takes none of it."""

import pytest
import trio.testing

from memorylayer_client import HttpTransport
from tests.follow.support import blocking


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


@pytest.fixture
async def transport(server, anyio_backend):
    if isinstance(anyio_backend, tuple):
        with blocking(server.url) as opened:
            yield opened
    else:
        async with HttpTransport(server.url) as opened:
            yield opened
