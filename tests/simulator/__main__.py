"""Runs any number of simulated schedules, or replays one with its trace."""

import argparse
import gc
import sys
import time
import traceback

from tests.simulator.replies import ReplySchedule
from tests.simulator.schedule import EDITIONS, Schedule

parser = argparse.ArgumentParser(prog="scripts/campaign simulate", description=__doc__)
parser.add_argument("schedules", type=int, nargs="?", default=1000)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--seed", type=int, help="replay this seed, and print its trace")
parser.add_argument("--edition", choices=EDITIONS, default="sqlite")
parser.add_argument("--replies", action="store_true", help="schedules of streaming replies")
options = parser.parse_args()

gc.freeze()
gc.set_threshold(50_000)
started, failed, calls, requests = time.monotonic(), 0, 0, 0
seeds = range(options.first, options.first + options.schedules)
for seed in seeds if options.seed is None else [options.seed]:
    schedule = (ReplySchedule if options.replies else Schedule)(seed, options.edition)
    problems = schedule.run()
    failed += bool(problems)
    calls, requests = calls + len(schedule.calls), requests + len(schedule.network.exchanges)
    if options.seed is not None:
        print(schedule.report(problems))
        if schedule.error:
            traceback.print_exception(schedule.error)
    elif problems:
        print(f"seed {seed}: {problems[0]:.200}", flush=True)
    if seed % 1000 == 999:
        print(f"up to seed {seed}: {failed} with a violation", file=sys.stderr)
seconds = time.monotonic() - started
print(f"{failed} schedules with a violation; {calls} calls, {requests} requests", file=sys.stderr)
print(f"{seconds:.0f} s", file=sys.stderr)
sys.exit(bool(failed))
