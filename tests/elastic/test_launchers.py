"""`torchdist run` replaces ranks and joins jobs. Under torchrun a restart repeats at most one step."""

import re
import traceback
from pathlib import Path

import pytest

from tests.elastic import loop
from tests.elastic.runs import SECRET, Run
from tests.jobs import finish, is_running, wait_for_output
from torchdist.collectives.membership import roster
from torchdist.strategies.launching import causes

AWAIT = "await a joiner"


def launch(run, *flags, **variables):
    return run.jobs.start("-m", "torchdist", "run", *flags, loop.__file__, run.folder, **variables)


def test_a_killed_chief_and_a_frozen_rank_are_replaced(jobs):
    faults = [["0", 3, "update", "SIGKILL"], ["1", 6, "forward", AWAIT]]
    faults += [["2", 13, "update", "SIGSTOP"], ["1", 16, "forward", AWAIT]]
    run = Run(jobs, 3, None, starts=False, faults=faults, every=None)
    output = finish(launch(run, "-n", 3, "--min-replicas", 2, TORCHDIST_SILENCE_LIMIT=6))
    assert run.calls("1") == [[3, 0], [2, 4], [3, 8], [2, 14], [3, 18]], output
    assert run.calls("0+")[0] == [3, 8] and run.calls("2+") == [[3, 18]]
    assert "Replacing it (2 of 10)" in output
    assert not any(is_running(pid) for pid in re.findall(r"pid (\d+)", output))


def test_ranks_that_keep_dying_end_the_job_with_the_first_cause(jobs):
    faults = [["1", 3, "update", "SIGABRT"], ["0", 6, "forward", AWAIT], ["1+", 9, "update", "SIGKILL"]]
    run = Run(jobs, 3, None, starts=False, faults=[*faults, ["2", 13, "update", "SIGKILL"]], every=None)
    output = finish(launch(run, "-n", 3, "--min-replicas", 2, "--max-restarts", 1), 75)
    assert re.search("the first loss: rank 1 .* SIGABRT", output), output
    assert "It is not replaced" in output and "Saved step 14" in output


def test_an_exception_fails_the_job_and_nothing_is_replaced(jobs):
    run = Run(jobs, 2, None, starts=False, faults=[["1", 3, "forward", "raise"]])
    output = finish(launch(run, "-n", 2, "--min-replicas", 1), 1)
    assert "the first failure: rank 1" in output and "the loop's own mistake" in output
    assert "Replacing" not in output


def test_a_second_command_joins_a_live_job(jobs):
    run = Run(jobs, 1, faults=[["0", 8, "forward", AWAIT]], every=None)
    wait_for_output(run[0], "acting")
    finish(launch(run, "--join", Path("run"), **SECRET))
    assert run.survive(0) == [[1, 0], [2, 10]] and run.calls("0+") == [[2, 10]]


def test_a_restart_by_torchrun_goes_on_from_the_last_step(jobs):
    run = Run(jobs, 3, None, starts=False, faults=[["0", 5, "update", "SIGKILL"]], every=None)
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "--max-restarts=1"
    output = finish(jobs.torchrun(loop.__file__, *flags, arguments=[run.folder]))
    assert [run.calls(rank) for rank in "012"] == [[[3, 6]]] * 3, output


def test_a_worker_of_synchronous_servers_is_replaced(jobs):
    faults = [["0", 11, "update", "SIGKILL"], ["1", 12, "forward", AWAIT]]
    run = Run(jobs, 2, None, starts=False, faults=faults)
    output = finish(launch(run, "-n", 2, "--ps", 1, "--min-replicas", 1))
    assert run.calls("1") == [[2, 0], [1, 8], [2, 14]] and run.calls("0+") == [[2, 14]], output


@pytest.mark.parametrize("echo", [roster.Failed, roster.Excluded, roster.Outvoted])
def test_a_rank_that_only_heard_of_the_failure_is_not_its_cause(echo):
    def failure(when, error):
        lines = ["Traceback (most recent call last):", *traceback.format_exception_only(error)]
        return causes.Failure("a rank", when, 1, [(when, line) for line in lines], when, False)

    assert causes.first([failure(1, echo("of rank 1")), failure(2, KeyError())]).pid == 2
