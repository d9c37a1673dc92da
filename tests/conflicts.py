"""Another client whose conflicts make a SQLite server roll back what everyone has written."""

import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx


class Rival:
    """Creates a skill whose name is taken, in a workspace of its own."""

    def __init__(self, http):
        self.http, self.conflicts = http, 0
        self._create().raise_for_status()

    def _create(self):
        headers = {"Idempotency-Key": uuid.uuid4().hex, "If-None-Match": "*"}
        skill = {"name": "taken", "description": "Taken"}
        return self.http.post("/v1/skills", json=skill, headers=headers)

    def roll_back(self):
        """Make the server undo whatever it has not committed."""
        self.conflicts += self._create().status_code == 409


@contextlib.contextmanager
def rival(url):
    own = {"workspace_id": f"rival-{uuid.uuid4().hex[:12]}"}
    # Plain HTTP needs no certificate store, which is slow to load.
    with httpx.Client(base_url=url, params=own, timeout=60, verify=False) as http:
        yield Rival(http)


@contextlib.contextmanager
def conflicts(url):
    """Keep a rival's conflicts coming, one after another, for the length of the block."""
    stop = threading.Event()

    def keep_going():
        other.roll_back()
        while not stop.is_set():
            other.roll_back()

    with rival(url) as other, ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_going)
        try:
            yield other
        finally:
            stop.set()
            running.result()
    assert other.conflicts, "the rival met no conflict"
