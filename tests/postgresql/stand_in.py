"""A stand-in for the server's PostgreSQL edition: two real servers on one real PostgreSQL.

The storage plug-in in `plugin/` gives them that edition's behaviour, and test_stand_in.py lists it.
Threads, messages and workspaces are in PostgreSQL. All else is in the first replica's SQLite.
"""

import contextlib
import json
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from tests.postgresql.balancer import Balancer
from tests.postgresql.cluster import run_sql, running_cluster
from tests.support import SERVER_PYTHON, local_server

HERE = Path(__file__).parent


@attrs.define
class StandIn:
    url: str
    """Spreads requests over both replicas, and takes a request's authority for its user."""
    replicas: list
    """The two servers."""
    _folder: Path
    _database_url: str = attrs.field(repr=False)
    _python: str | None

    @property
    def database(self):
        """The SQLite file that holds the memories and resources."""
        return self._folder / "0" / "memorylayer.db"

    def sql(self, statements):
        return run_sql(self._database_url, statements)

    def skewed(self, seconds):
        """Within the block, the second replica's clock is that far ahead."""
        return self._setting("skew", seconds)

    def slowed(self, seconds):
        """Within the block, the second replica stores a batch that long after taking its time.

        A change to a memory or a skill waits as long for its lock.
        """
        return self._setting("delay", seconds)

    def is_holding_a_batch(self):
        """Whether a slowed replica has taken a batch's time, and not yet stored it."""
        return bool(
            self.sql("""SELECT 1 FROM pg_stat_activity
                WHERE state = 'idle in transaction' AND query LIKE 'SELECT row_id, message_count%'
                AND now() - state_change > '0.1 s'""")
        )

    def rate_limited(self, requests=100):
        """Within the block, requests past that many in a minute are answered 429."""
        self.start_a_new_minute()
        return self._setting("rate_limit", requests)

    def start_a_new_minute(self):
        """Forget the requests counted so far, for a test on a virtual clock."""
        self.sql("DELETE FROM request_counts")

    def crash(self, number):
        """Kill a replica, and return once it runs again."""
        dead = self.replicas[number]
        port = _port(dead)
        os.kill(dead.pid, signal.SIGKILL)
        dead.__exit__()
        self.replicas[number] = _replica(
            number, self._folder, self._database_url, self._python, port
        ).__enter__()

    @contextlib.contextmanager
    def _setting(self, name, value):
        path, draft = self._folder / "settings.json", self._folder / "settings.draft"
        before = json.loads(path.read_text())
        draft.write_text(json.dumps({**before, name: value}))
        draft.replace(path)
        try:
            yield
        finally:
            draft.write_text(json.dumps(before))
            draft.replace(path)


@contextlib.contextmanager
def running_stand_in(python=SERVER_PYTHON):
    """`python` is an interpreter that has the server and asyncpg, by default this one."""
    with contextlib.ExitStack() as stack:
        database_url = stack.enter_context(running_cluster())
        run_sql(database_url, (HERE / "schema.sql").read_text())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="replicas")))
        (folder / "settings.json").write_text("{}")
        _announce_plugin(folder)

        replicas = [_replica(number, folder, database_url, python) for number in (0, 1)]
        stack.callback(lambda: [replica.__exit__() for replica in replicas])
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda replica: replica.__enter__(), replicas))
        ports = [_port(replica) for replica in replicas]
        url = stack.enter_context(Balancer(ports).serving())
        yield StandIn(url, replicas, folder, database_url, python)


def _announce_plugin(folder):
    """The server finds plug-ins by entry point, which takes only these files on its path."""
    package = folder / "stand_in-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[memorylayer_server.plugin_packages]\nstand-in = tests.postgresql.plugin\n"
    )


def _replica(number, folder, database_url, python, port=0):
    env = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(HERE.parent.parent)]),
        "MEMORYLAYER_STORAGE_BACKEND": "stand-in",
        "MEMORYLAYER_MEMORY_SERVICE": "stand-in",
        "MEMORYLAYER_RATE_LIMIT_SERVICE": "stand-in",
        "MEMORYLAYER_WORKSPACE_IMPLICIT_CREATE": "false",
        "MEMORYLAYER_CACHE_SERVICE": "noop",
        "STAND_IN_DATABASE": database_url,
        "STAND_IN_REPLICA": str(number),
        "STAND_IN_SETTINGS": str(folder / "settings.json"),
    }
    return local_server(folder / str(number), python=python, port=port, users=True, env=env)


def _port(server):
    return int(server.url.rpartition(":")[2])
