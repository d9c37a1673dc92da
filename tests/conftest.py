import uuid

import httpx
import pytest
from hypothesis import settings

from memorylayer_client import HttpTransport, Store
from tests.support import QUICK, running_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def server():
    with running_server() as started:
        yield started


@pytest.fixture
def workspace():
    return f"w{uuid.uuid4().hex[:12]}"


@pytest.fixture
async def transport(server, anyio_backend):
    async with HttpTransport(server.url) as opened:
        yield opened


@pytest.fixture
def new_store(transport, workspace):
    """Makes Stores that share nothing but the server."""

    def make(via=None, **options):
        return Store(via or transport, **{"workspace": workspace, "retry": QUICK, **options})

    return make


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def raw(server, workspace):
    """Another client, which uses none of this package."""
    with httpx.Client(base_url=server.url, params={"workspace_id": workspace}, timeout=60) as other:
        yield other
