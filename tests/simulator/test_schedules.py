import os
import subprocess
import sys
from collections import Counter

import pytest

from memorylayer_client import SaveResult, Store, TransportError
from memorylayer_client._transcript import plan
from memorylayer_client._transcript.steps import Append, Done
from tests.simulator.schedule import Schedule


@pytest.mark.parametrize("first", range(0, 240, 40))
def test_schedules_keep_every_promise(first):
    for seed in range(first, first + 40):
        schedule = Schedule(seed)
        problems = schedule.run()
        assert not problems, schedule.report(problems)


def test_the_shortcut_for_an_ordinary_turn_agrees_with_the_rules(monkeypatch):
    def compare(now):
        if step := shortcut(now):
            taken[type(step), step == plan.step_by_the_rules(now)] += 1
        return step

    shortcut, taken = plan._ordinary_turn, Counter()
    monkeypatch.setattr(plan, "_ordinary_turn", compare)
    for seed in range(60):
        Schedule(seed, changing=seed % 2).run()
    assert taken.keys() == {(Append, True), (Done, True)}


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
