"""Keeps each of pytest's workers on one core, together with the programs that it starts.

A test and its server take turns, and so do the server's threads, a dozen times in each request.
Waking one of them on another core costs far more than switching to it on the same one.
"""

import contextlib
import os

# Only Linux has these calls.
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def keep_to_one_core(worker, workers):
    """Pin the worker of that number, unless the workers could not fill the cores evenly."""
    if _CORES and workers % len(_CORES) == 0:
        with contextlib.suppress(PermissionError):
            os.sched_setaffinity(0, {_CORES[worker % len(_CORES)]})
            # A woken thread then waits its turn, instead of cutting in to find the GIL held.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def every_core():
    """Threads and processes that start within the block can run at the very same time."""
    if not _CORES:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _CORES)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
