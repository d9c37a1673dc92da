import pytest

from memorylayer_client import HttpTransport, Store
from tests.admin.helpers import authority
from tests.support import QUICK


@pytest.fixture
def path(tmp_path):
    return tmp_path / "backup.jsonl"


@pytest.fixture
def copy(store, workspace):
    """A Store for another workspace, which does not exist yet."""
    return store.using(workspace=f"{workspace}-copy")


@pytest.fixture
async def door(server, anyio_backend):
    """A transport to a server with users."""
    async with HttpTransport(server.url) as opened:
        yield opened


@pytest.fixture
def alice(workspace):
    """A user of this test alone, since own threads are the same in every workspace."""
    return f"alice-{workspace}"


@pytest.fixture
def bob(workspace):
    return f"bob-{workspace}"


@pytest.fixture
def as_user(door, workspace):
    """Makes a client of any class for a user, or for None."""

    def build(user, kind=Store, **options):
        defaults = {"workspace": workspace, "authority": authority(user), "retry": QUICK}
        return kind(door, **defaults | options)

    return build
