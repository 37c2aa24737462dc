"""Ranks join and leave a live job, which still ends at the plain loop's weights."""

import pytest

from tests.elastic.runs import Run, as_local_rank
from tests.gpu.marks import NCCL, gpus
from tests.jobs import finish, wait_for_output

AWAIT = "await a joiner"


@pytest.mark.parametrize(
    "options", [{}, {"transport": "gloo"}, pytest.param(NCCL, marks=gpus(3))], ids=["shm", "gloo", "nccl"]
)
def test_a_joiner_takes_the_state_from_a_peer_and_can_finish_alone(jobs, options):
    faults = [["0", 8, "forward", AWAIT], ["0", 15, "update", "SIGKILL"], ["1", 19, "update", "SIGKILL"]]
    run = Run(jobs, 2, faults=faults, options=options, every=None)
    run.join("joiner", **as_local_rank(2))
    assert run.survive("joiner") == [[3, 10], [2, 16], [1, 20]]
    assert "newest checkpoint" not in run.output()


@pytest.mark.parametrize("loader", ["drawing sampler", "workers", "stream"])
def test_a_job_of_one_rank_grows(jobs, loader):
    run = Run(jobs, 1, faults=[["0", 8, "forward", AWAIT]], loader=loader, every=None)
    run.join("joiner")
    assert run.survive("0", "joiner") == [[1, 0], [2, 10]]


@pytest.mark.parametrize("victim", ["joiner", "0"])
def test_a_death_during_the_handover_loses_nothing(jobs, victim):
    faults = [["0", 8, "forward", AWAIT], [victim, 0, "handing over", "SIGKILL"]]
    run = Run(jobs, 2, faults=faults, every=None)
    run.join("joiner")
    assert run.survive("1", *{"joiner", "0"} - {victim}) == [[2, 0], [2, 10]]


def test_signalled_ranks_leave_at_a_steps_end_with_nothing_repeated(jobs):
    faults = [["0", 4, "forward", "SIGTERM"], ["2", 13, "backward", "SIGTERM"]]
    run = Run(jobs, 3, faults=faults, every=None)
    assert run.survive(1) == [[3, 0], [2, 6], [1, 14]]
    assert "left the job at step 6" in finish(run[0], 75)
    assert "left the job at step 14" in finish(run[2], 75)


def test_a_rank_that_leaves_with_a_shard_has_it_saved_first(jobs):
    run = Run(jobs, 3, faults=[["1", 4, "forward", "SIGTERM"]], every=None, prepare={"shard_update": True})
    assert run.survive(0, 2) == [[3, 0], [2, 6]]


def test_if_too_few_would_stay_all_save_and_exit(jobs):
    run = Run(jobs, 2, 2, faults=[["1", 4, "forward", "SIGTERM"]])
    assert "signalled, so saved step 6" in finish(run[0], 75)
    finish(run[1], 75)


def test_joiners_that_do_not_belong_are_refused_and_the_job_goes_on(jobs):
    plans = {"wider": {"width": 11}, "other rows": {"data": 5}, "newer": {"release": "99.0"}}
    run = Run(jobs, 2, faults=[["1", 3, "forward", "go on"]], **plans)
    wait_for_output(run[1], "acting")
    refusals = {
        run.join("wider"): "model.first.weight is float64[11, 6] here but float64[9, 6] in the job",
        run.join("other rows"): "loader 0's dataset has other rows than the job's",
        run.join("newer"): "it has torchdist 99.0",
        run.join("stranger", TORCHDIST_TOKEN="another job's"): "The job has refused this process",
        run.join("no token", TORCHDIST_TOKEN=""): "Joining a job needs its secret",
    }
    for process, words in refusals.items():
        assert words in finish(process, 1)
    run.release()
    assert run.survive(0, 1) == [[2, 0]]
    assert "No job that takes joiners is running in" in finish(run.join("late", TORCHDIST_TIMEOUT=1), 1)


def test_a_joiner_whose_job_ends_first_exits_with_0(jobs):
    run = Run(jobs, 2, faults=[["0", 24, "evaluation", AWAIT]])
    assert "The job has ended before this process could join it" in finish(run.join("joiner"))
    assert run.survive(0, 1) == [[2, 0]]
