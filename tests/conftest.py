import functools
import gc
import uuid
import zlib

import attrs
import pytest
from hypothesis import settings

from memorylayer_client import Authority, HttpTransport, Store, TransportError
from tests.memory.helpers import known_to_proxy
from tests.postgresql import cluster
from tests.postgresql.stand_in import running_stand_in
from tests.support import QUICK, Via, create_workspace, local_server, plain_client

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Besides those marked `both_editions`, one test in six of these folders runs on both by default.
SAMPLED_FOLDERS = ("transcript", "follow", "reply", "integrations", "cli")


def pytest_addoption(parser):
    parser.addoption(
        "--edition",
        choices=["sqlite", "postgresql"],
        help="run on this edition of the server alone; postgresql is the stand-in in tests/",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "both_editions: runs on SQLite and on the stand-in")
    config.addinivalue_line("markers", "sqlite_only(reason): never runs on the stand-in")
    # By default the collector runs every 700 allocations, which is several times in each request.
    gc.set_threshold(50_000)


def pytest_generate_tests(metafunc):
    if "edition" not in metafunc.fixturenames:
        return
    test, chosen = metafunc.definition, metafunc.config.getoption("edition")
    if "postgresql" in metafunc.fixturenames:
        editions = ["postgresql"]
    elif chosen:
        editions = [chosen]
    elif runs_on_both_editions(test):
        editions = ["sqlite", "postgresql"]
    else:
        editions = ["sqlite"]
    if editions != ["sqlite"]:
        metafunc.parametrize("edition", editions, indirect=True)


def runs_on_both_editions(test):
    if test.get_closest_marker("sqlite_only"):
        return False
    # Going by the name, a test's lot does not change when others are added.
    is_sampled = (
        test.path.parent.name in SAMPLED_FOLDERS and zlib.crc32(test.name.encode()) % 6 == 0
    )
    return is_sampled or test.get_closest_marker("both_editions") is not None


def pytest_collection_modifyitems(config, items):
    for test in filter(is_on_the_stand_in, items):
        if marker := test.get_closest_marker("sqlite_only"):
            [reason] = [*marker.args, *marker.kwargs.values()]
            test.add_marker(pytest.mark.skip(reason=f"SQLite only: {reason}"))
        elif config.getoption("edition") == "sqlite":
            test.add_marker(pytest.mark.skip(reason="PostgreSQL only"))


def is_on_the_stand_in(test):
    return hasattr(test, "callspec") and test.callspec.params.get("edition") == "postgresql"


def pytest_collection_finish():
    # Otherwise each full collection walks all that the frameworks have imported.
    gc.freeze()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def edition(request):
    """Where this test runs: "sqlite" or "postgresql"."""
    return getattr(request, "param", "sqlite")


# These three do not depend on `edition`, so each starts once at most.
@pytest.fixture(scope="session")
def _sqlite_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with local_server(data_dir=folder) as started:
        started.database = folder / "memorylayer.db"
        yield started


@pytest.fixture(scope="session")
def userless_server():
    """SQLite in the server's own default mode, which ignores every authority."""
    with local_server(users=False) as started:
        yield started


@pytest.fixture(scope="session")
def _stand_in():
    if not cluster.find_programs():
        pytest.skip(cluster.MISSING)
    with running_stand_in() as started:
        # The edition has no such index, so each read would scan the rows of every earlier test.
        # It gives a thread's rows in the table's order, as that scan does, so ties sort the same.
        started.sql("CREATE INDEX ON messages (thread)")
        yield started


@pytest.fixture(scope="session")
def postgresql(edition, _stand_in):
    """The stand-in for the PostgreSQL edition. A test that asks for it runs only there."""
    return _stand_in


@pytest.fixture(scope="session")
def server(request, edition):
    return request.getfixturevalue("_sqlite_server" if edition == "sqlite" else "_stand_in")


@pytest.fixture
def workspace(request):
    """A new workspace. On the stand-in, where a write creates none, it exists already."""
    name = f"w{uuid.uuid4().hex[:12]}"
    if is_on_the_stand_in(request.node):
        create_workspace(request.getfixturevalue("_stand_in").url, name)
    return name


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
    with plain_client(server.url, workspace) as other:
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


@pytest.fixture(params=["client", "proxy"])
def user_client(request, make, transport):
    """Makes a user's client. Either it knows who they are, or only the server does."""

    def build(name, kind=Store, **options):
        if request.param == "proxy":
            return make(kind, known_to_proxy(transport, name), **options)
        return make(kind, authority=Authority(grant_id="grant", subject_id=name), **options)

    return build
