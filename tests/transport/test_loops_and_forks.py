import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(params=["httpx", "aiohttp"])
def run(request, server, workspace):
    def run(program, *options):
        script = Path(__file__).with_name("programs.py")
        command = [sys.executable, *options, script, program, request.param, server.url, workspace]
        result = subprocess.run(command, capture_output=True, text=True, timeout=180)
        assert (result.returncode, result.stderr) == (0, "")

    return run


def test_successive_loops_all_succeed_and_leave_no_socket(run):
    run("successive_loops", "-Wdefault::ResourceWarning")


@pytest.mark.parametrize("run", ["httpx"], indirect=True)
def test_asyncio_and_trio_take_turns(run):
    run("asyncio_and_trio_by_turns", "-Wdefault::ResourceWarning")


def test_loops_that_are_closed_by_hand_do_not_pile_up_sockets(run):
    run("loops_closed_by_hand")


def test_a_loop_that_stays_open_keeps_its_connection_and_exits_quietly(run):
    run("a_loop_that_stays_open")


def test_threads_run_their_own_loops_at_once(run):
    run("threads", "-Wdefault::ResourceWarning")


def test_threads_append_to_one_conversation_at_once(run):
    run("threads_on_one_conversation")


def test_forked_workers_get_their_own_transcripts_and_the_parent_goes_on(run):
    run("forks", "-Wignore::DeprecationWarning")


@pytest.mark.parametrize("run", ["httpx"], indirect=True)
def test_a_callers_client_is_refused_on_another_loop_or_in_another_process(run):
    run("a_callers_client")
