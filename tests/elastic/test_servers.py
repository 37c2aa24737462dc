"""Synchronous parameter servers lose and regain workers. The last processes of each run are the servers."""

import signal

import pytest

import torchdist as td
from tests.elastic.runs import Run
from tests.gpu.marks import gpus
from tests.jobs import finish, wait_for_output

KILL = "SIGKILL"
SERVERS = {"name": "parameter_server", "num_ps": 1}


@pytest.mark.parametrize(
    "plan",
    [
        {"options": SERVERS},
        {"options": SERVERS | {"num_ps": 2}, "table": {}},
        pytest.param({"options": SERVERS | {"device": "cuda"}}, marks=gpus(3)),
    ],
    ids=["dense", "a table on two servers", "gpu"],
)
def test_workers_are_lost_and_one_joins(jobs, plan):
    servers = range(3, 3 + plan["options"]["num_ps"])
    faults = [["0", 11, "update", KILL], ["1", 12, "forward", "await a joiner"], ["2", 19, "backward", KILL]]
    run = Run(jobs, servers.stop, faults=faults, restores=True, **plan)
    run.join("new")
    assert run.survive(1, "new") == [[3, 0], [2, 8], [3, 14], [2, 16]]
    assert "the newest checkpoint" in run[1].output()
    for server in servers:
        finish(run[server])


def test_a_worker_that_was_left_behind_cannot_change_the_servers(jobs):
    faults = [["0", 11, "before update", "SIGSTOP"], ["1", 20, "forward", "go on"]]
    run = Run(jobs, 4, faults=faults, options=SERVERS, variables={"TORCHDIST_SILENCE_LIMIT": 2})
    wait_for_output(run[1], "acting: go on")
    run[0].send_signal(signal.SIGCONT)
    finish(run[0], 1)
    run.release()
    assert run.survive(1, 2) == [[3, 0], [2, 8]]


def test_a_lost_server_fails_the_job(jobs):
    run = Run(jobs, 3, faults=[["all", 11, "forward", "go on"]], options=SERVERS | {"timeout": 5})
    wait_for_output(run[0], "acting: go on")
    run[2].kill()
    run.release()
    assert all("outlasts workers, but not servers" in finish(run[each], 1) for each in (0, 1))


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "Central storage would be lost"), ({"consistency": "async"}, "outlive each other already")],
)
def test_what_cannot_lose_a_worker_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        td.get_strategy("parameter_server", min_replicas=1, **options)
