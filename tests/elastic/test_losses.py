"""Ranks die at chosen moments, and the others end at the plain loop's weights."""

import pytest

import torchdist as td
from tests.elastic.runs import Run, as_local_rank
from tests.gpu.marks import NCCL, gpus
from tests.jobs import finish
from tests.strategies.test_same_answer import assert_same

KILL = "SIGKILL"
TRANSPORTS = [{}, {"transport": "gloo"}, pytest.param(NCCL, marks=gpus(4))]


@pytest.mark.parametrize("options", TRANSPORTS, ids=["shm", "gloo", "nccl"])
@pytest.mark.parametrize(
    ("faults", "calls"),
    [
        ([["2", 3, "loader"], ["0", 9, "update"], ["1", 18, "evaluation"]], [[3, 2], [2, 10], [1, 18]]),
        ([["0", 0, "forward"], ["3", 9, "backward"], ["1", 16, "after step"]], [[3, 0], [2, 8], [1, 16]]),
    ],
    ids=["loader, update, evaluation", "forward, backward, save"],
)
def test_any_rank_may_die_at_any_moment(jobs, options, faults, calls):
    run = Run(jobs, 4, faults=[[*each, KILL] for each in faults], options=options)
    (survivor,) = set("0123") - {each[0] for each in faults}
    assert run.survive(survivor) == [[4, 0], *calls], run.output()
    assert "newest checkpoint" not in run.output()
    assert f"lost rank 0 (pid {run[faults[2][0]].pid} on " in run[survivor].output()
    assert [each.name[7:] for each in sorted(run.folder.glob("run/*"))] == ["step-8", "step-16", "step-24"]


@pytest.mark.parametrize("loader", ["own generator", "drawing sampler", "workers", "stream"])
def test_the_chiefs_sampler_outlives_it(jobs, loader):
    faults = [["3", 1, "forward", KILL], ["0", 9, "update", KILL], ["1", 17, "update", KILL]]
    assert Run(jobs, 4, faults=faults, loader=loader).survive(2) == [[4, 0], [3, 0], [2, 10], [1, 18]]


@pytest.mark.parametrize("point", ["meeting", "connecting", "default group", "resuming"])
@pytest.mark.parametrize("second", "02")
def test_a_rank_may_die_while_the_group_re_forms(jobs, point, second):
    run = Run(jobs, 4, faults=[["1", 5, "forward", KILL], [second, 1, point, KILL]])
    assert run.survive(*set("023") - {second}) == [[4, 0], [2, 4]]


def test_with_no_whole_step_left_it_goes_back_to_a_checkpoint_and_says_so(jobs):
    faults = [["2", 3, "update", KILL], ["0", 11, "update", KILL]]
    run = Run(jobs, 3, faults=faults, **{"reduces late": True})
    assert run.survive(1) == [[3, 0], [2, 0], [1, 8]]
    assert (
        "the newest checkpoint, since no survivor held a whole step. That repeats 3 steps" in run[1].output()
    )


@pytest.mark.parametrize(
    "plan",
    [
        {"prepare": {"shard_update": True}},
        {"table": {"mode": "distributed"}},
        {"table": {"mode": "localized:2"}, "prepare": {"shard_update": True}},
        pytest.param({"table": {}, "prepare": {"shard_update": True}, "options": NCCL}, marks=gpus(3)),
    ],
    ids=str,
)
def test_sharded_state_goes_back_to_a_checkpoint_in_the_same_processes(jobs, plan):
    faults = [
        ["all", 10, "forward", "await a joiner"],
        ["0", 17, "before update", KILL],
        ["2", 21, "update", KILL],
    ]
    run = Run(jobs, 3, faults=[["1", 3, "forward", KILL], *faults], **plan, every=14, joiner={"faults": []})
    run.join("joiner", **as_local_rank(1))
    calls = run.survive("joiner")
    assert calls == [[3, 12], [2, 14], [1, 14]], run.output()
    assert "is spread over the ranks" in run["joiner"].output()


def test_a_stream_is_not_read_again_after_a_loss_at_its_short_last_batch(jobs):
    run = Run(jobs, 2, faults=[["0", 12, "evaluation", KILL]], loader="stream")
    assert run.survive(1) == [[2, 0], [1, 12]]


def test_a_rank_that_waits_in_the_default_group_is_freed(jobs):
    faults = [["3", 5, "forward", KILL], ["all", 5, "forward", "use the default group"]]
    assert Run(jobs, 4, faults=faults).survive(0, 1, 2) == [[4, 0], [3, 4]]


def test_below_min_replicas_the_survivors_save_and_exit_with_75(jobs):
    run = Run(jobs, 3, 3, faults=[["0", 11, "forward", KILL]])
    finish(run[2], 75)
    assert "only 2 ranks are left, and min_replicas is 3. Saved step 10" in finish(run[1], 75)
    assert Run(jobs, 2, 2).survive(0, 1) == [[2, 10]]


def test_if_the_larger_slices_do_not_fit_it_saves_and_says_why(jobs):
    run = Run(jobs, 3, faults=[["2", 3, "forward", KILL], ["1", 5, "forward", "exhaust memory"]])
    finish(run[1], 75)
    assert "the larger slices do not fit in memory" in finish(run[0], 75)
    assert list(run.folder.glob("run/*-step-4"))


@pytest.mark.parametrize("action", ["raise", "exhaust memory"])
def test_an_exception_in_the_loop_fails_the_job_and_is_not_retried(jobs, action):
    run = Run(jobs, 3, faults=[["0", 5, "backward", action]])
    words = "KeyError" if action == "raise" else "OutOfMemoryError"
    assert all(words in finish(run[rank], 1).splitlines()[-1] for rank in range(3))
    assert run.output().count("from step") == 3


def test_without_min_replicas_a_survivor_saves_the_last_step(jobs):
    for victim, steps, point, resumes_at in (
        ("0", 5, "update", 6),
        ("2", 11, "forward", 10),
        (None, 0, "", 0),
    ):
        run = Run(jobs, 3, None, faults=[[victim, steps, point, KILL]])
        for rank in {"0", "1", "2"} - {victim} if victim else ():
            assert "PeerLostError" in finish(run[rank], 1)
        assert not victim or run.output().count(f"lost a rank, so saved step {resumes_at} ") == 1, (
            run.output()
        )
    assert run.survive(0, 1, 2) == [[3, 10]]


RESCUED = """
    strategy = td.get_strategy(device=os.environ["DEVICE"])
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()))
    loader = strategy.distribute(torch.utils.data.DataLoader(torch.randn(20, 1), 4, shuffle=True))
    folder, victim, own = os.environ["PLAN"].split()
    counts = {"rank": strategy.rank * int(own)}
    checkpointer = td.Checkpointer(
        folder, model=model, optimizer=optimizer, loader=loader, counts=counts, every=5
    )

    def train():
        for epoch in loader.epochs(2):
            for x in loader:
                optimizer.zero_grad()
                loss = (model(x) - x).square().mean()
                if (str(strategy.rank), checkpointer.steps) == (victim, 7):
                    checkpointer._archive._saving.join()
                    os.kill(os.getpid(), signal.SIGKILL)
                strategy.backward(loss)
                optimizer.step()
                checkpointer.step()

    checkpointer.run(train)
"""


def rescued(jobs, device, folder, victim=None, own=0):
    gpus = {"CUDA_VISIBLE_DEVICES": "0,1"} if device == "cuda" else {}
    ranks = jobs.ranks(RESCUED, **gpus, DEVICE=device, PLAN=f"{folder} {victim} {own}")
    return "".join(
        finish(each, 0 if victim is None else -9 if n == victim else 1) for n, each in enumerate(ranks)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpus(2))])
def test_a_survivors_save_has_every_ranks_generators(jobs, device):
    rescued(jobs, device, "calm")
    output = rescued(jobs, device, "killed", victim=0)
    assert "so saved step 7 " in output and "Random draws" not in output
    rescued(jobs, device, "killed")
    assert_same(*(td.load_weights(jobs.folder / each) for each in ("killed", "calm")), 0)


def test_a_survivor_does_not_pass_its_own_state_off_as_everyones(jobs):
    assert "since counts differs between ranks" in rescued(jobs, "cpu", "run", victim=1, own=1)
    assert [each.name for each in (jobs.folder / "run").glob("0*")] == ["000001-step-5"]
