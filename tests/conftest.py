import functools
import gc
import uuid

import attrs
import httpx
import pytest
from hypothesis import settings

from memorylayer_client import HttpTransport, Store, TransportError
from tests.support import QUICK, Via, running_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise each full collection walks all that the frameworks have imported.
    gc.freeze()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with running_server(data_dir=folder) as started:
        started.database = folder / "memorylayer.db"
        yield started


@pytest.fixture(scope="session")
def users_server():
    """A server that takes a request's authority for its user."""
    with running_server(users=True) as started:
        yield started


@pytest.fixture
def workspace():
    return f"w{uuid.uuid4().hex[:12]}"


@pytest.fixture
async def transport(server, anyio_backend):
    async with HttpTransport(server.url) as opened:
        yield opened


@pytest.fixture
def new_store(make):
    """Makes Stores that share nothing but the server."""
    return functools.partial(make, Store)


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def raw(server, workspace):
    """Another client, which uses none of this package."""
    with httpx.Client(base_url=server.url, params={"workspace_id": workspace}, timeout=60) as other:
        yield other


@pytest.fixture
def make(transport, workspace):
    """Makes a client of any class."""

    def build(kind, via=None, **options):
        return kind(via or transport, **{"workspace": workspace, "retry": QUICK, **options})

    return build


@pytest.fixture
def forgetful(transport):
    """Loses the first reply to every distinct write."""

    async def send(request):
        response = await transport.send(request)
        if request.method != "GET" and (key := repr(attrs.astuple(request))) not in seen:
            seen.add(key)
            raise TransportError("the reply was lost")
        return response

    seen = set()
    return Via(send)
