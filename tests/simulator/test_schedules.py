import os
import subprocess
import sys

import pytest

from memorylayer_client import SaveResult, Store, TransportError
from tests.simulator.replies import ReplySchedule
from tests.simulator.schedule import EDITIONS, Schedule

# Each of these once showed a fault.
SEEDS = {
    "sqlite": [
        15,
        151,
        837,
        969,
        1149,
        1855,
        2664,
        4487,
        6189,
        9172,
        11231,
        14725,
        15433,
        15912,
        16419,
        17825,
        19469,
        21048,
    ],
    "postgresql": [
        0,
        23,
        83,
        215,
        843,
        1407,
        1424,
        1884,
        2248,
        2403,
        3388,
        3410,
        4334,
        5579,
        7409,
        9724,
        12617,
        13537,
        14469,
        15340,
        16538,
        16850,
        17336,
        17444,
        18405,
        19558,
        19560,
        19714,
        19851,
    ],
}


@pytest.mark.parametrize("seeds", [range(40), range(40, 80), None])
@pytest.mark.parametrize("model", EDITIONS)
def test_schedules_keep_every_promise(model, seeds):
    for seed in seeds or SEEDS[model]:
        schedule = Schedule(seed, model)
        problems = schedule.run()
        assert not problems, schedule.report(problems)


@pytest.mark.parametrize("model", EDITIONS)
def test_replies_keep_every_promise(model):
    for seed in range(25):
        schedule = ReplySchedule(seed, model)
        problems = schedule.run()
        assert not problems, schedule.report(problems)


def test_a_seed_replays_exactly_in_another_process():
    def trace(hash_seed):
        command = [sys.executable, "-m", "tests.simulator", "--seed", "33"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    first = trace("1")
    assert first.count("CALLS") > 10
    assert trace("2") == first


def test_the_checks_notice_a_writer_that_takes_a_failure_for_success(monkeypatch):
    async def careless(self, *args, **options):
        try:
            return await save(self, *args, **options)
        except TransportError:
            return SaveResult()

    save = Store.save_history
    monkeypatch.setattr(Store, "save_history", careless)
    assert any("lost" in problem for seed in range(200) for problem in Schedule(seed).run())
