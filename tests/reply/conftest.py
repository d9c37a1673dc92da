"""As for followers, the real server under a virtual clock, by which drafts also expire."""

import pytest

from tests.follow.conftest import anyio_backend as anyio_backend
from tests.follow.conftest import transport as transport
from tests.reply.support import expiring_by_the_loops_clock


@pytest.fixture(autouse=True)
def _expiry():
    with expiring_by_the_loops_clock():
        yield
