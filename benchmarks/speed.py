"""Runs the benchmarks on real servers, and prints the tables of docs/performance.md."""

import argparse
import asyncio
import importlib
import os
import platform
import sys
import time

from .options import Options

# Each is a module with a `measure` function. They are in the order of the page.
PARTS = ["turns", "worst_turn", "throughput", "cold_load", "checkpoints", "following", "replies"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiply the size of the run, as 0.1 for a trial"
    )
    parser.add_argument("--server-python", help="an interpreter that has the server and asyncpg")
    arguments = parser.parse_args()
    options = Options(arguments.server_python, arguments.scale)
    print(f"Python {platform.python_version()} on {os.cpu_count()} cores\n", flush=True)
    for part in arguments.only:
        started = time.monotonic()
        # A part is imported late, so that the ones before it run without its libraries loaded.
        asyncio.run(importlib.import_module(f"benchmarks.{part}").measure(options))
        print(f"{part} took {time.monotonic() - started:.0f} s.\n", file=sys.stderr)


if __name__ == "__main__":
    main()
