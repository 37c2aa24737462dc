"""Freezes and network splits: one side goes on, and the other changes nothing."""

import itertools
import random
import signal

import pytest

from tests.elastic.runs import SECRET, Run
from tests.jobs import ROOT, finish, wait_for, wait_for_output
from torchdist.collectives.membership.views import History, Member, View

IMPATIENT = {**SECRET, "TORCHDIST_SILENCE_LIMIT": 4}


def saved(run):
    return {path: path.read_bytes() for path in run.folder.glob("run/*/*")}


@pytest.mark.parametrize(("victim", "options"), [("0", {}), ("1", {"transport": "gloo"})])
def test_a_frozen_rank_that_wakes_up_exits_and_changes_nothing(jobs, victim, options):
    faults = [[victim, 7, "update", "SIGSTOP"], ["2", 20, "forward", "go on"]]
    run = Run(jobs, 3, faults=faults, options=options, variables=IMPATIENT)
    wait_for_output(run[2], "acting")
    wait_for(lambda: list(run.folder.glob("run/*-step-16/manifest.json")), run.output)
    before = saved(run)
    run[victim].send_signal(signal.SIGCONT)
    assert "have declared this process lost" in finish(run[victim], 1)
    assert saved(run) == before
    run.release()
    assert run.survive(*set("012") - {victim}) == [[3, 0], [2, 8]]


def test_a_rank_that_wakes_up_after_the_job_has_ended_does_not_train_alone(jobs):
    run = Run(jobs, 3, faults=[["0", 7, "update", "SIGSTOP"]], variables=IMPATIENT)
    run.survive(1, 2)
    before = saved(run)
    run[0].send_signal(signal.SIGCONT)
    assert "reaches only 1 of the job's 3 ranks" in finish(run[0], 1)
    assert saved(run) == before


def test_a_rank_that_is_stuck_in_its_own_code_is_left_behind(jobs):
    faults = [["1", 5, "forward", "never"]]
    run = Run(jobs, 3, faults=faults, options={"timeout": 8}, variables=IMPATIENT)
    assert run.survive(0, 2) == [[3, 0], [2, 4]]
    run.release("never")
    assert "have declared this process lost" in finish(run[1], 1)


@pytest.mark.parametrize(
    ("places", "winners"),
    [([1, 1, 0, 0, 2], "234"), ([1, 1, 0, 0], "01")],
    ids=["most ranks, without the chief", "a tie"],
)
def test_after_a_split_only_one_side_goes_on(jobs, hosts, places, winners):
    faults = [["all", 9, "forward", "go on"]]
    run = Run(jobs, len(places), hosts=(hosts, places), faults=faults, variables=IMPATIENT)
    for process in run.processes.values():
        wait_for_output(process, "acting")
    with hosts.outage():
        run.release()
        for name in set(run.processes) - set(winners):
            assert "beyond a network split, so it stops" in finish(run[name], 1), run.output()
        assert run.survive(*winners) == [[len(places), 0], [len(winners), 8]]


def test_a_rank_on_another_host_joins_and_outlives_the_first_host(jobs, hosts):
    faults = [["0", 8, "forward", "await a joiner"], ["all", 15, "update", "SIGKILL"]]
    run = Run(jobs, 2, hosts=(hosts, [0, 0]), faults=faults, every=4, joiner={"faults": []})
    run.join("joiner", host=2)
    assert run.survive("joiner")[-1] == [1, 16]


def test_two_sides_never_both_have_a_quorum():
    draw = random.Random(0)
    members = [Member(rank, str(rank), "", 0, "", "", 0) for rank in range(7)]

    def some(among):
        return tuple(sorted(draw.sample(among, draw.randint(1, len(among)))))

    allowed = 0
    for _ in range(300):
        formed = View(1, some(members))
        history = History(formed, tuple(View(2 + term, some(members)) for term in range(draw.randint(0, 2))))
        dead = {each for each in members if draw.random() < 0.3}
        alive = [each for each in members if each not in dead]
        for sides in itertools.product((0, 1), repeat=len(alive)):
            verdicts = [
                history.allows(
                    {each for each, where in zip(alive, sides, strict=True) if where == side},
                    {each for each in dead if draw.random() < 0.5},  # each side knows of some of the deaths
                )
                for side in (0, 1)
            ]
            assert not all(verdicts), (history, dead, sides)
            allowed += any(verdicts)
    assert allowed > 1000


def test_seeded_faults_of_every_kind(jobs, hosts):
    output = finish(jobs.start(ROOT / "scripts/losses.py", "--faults=8", "--epochs=60"), patience=280)
    assert "After 8 faults every survivor is within 1e-9" in output
