import os
import signal

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.jobs import ROOT, finish, wait_for_output
from tests.strategies.test_same_answer import assert_same

SCRIPT = """
    strategy = td.get_strategy()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()))
    loader = strategy.distribute(torch.utils.data.DataLoader(torch.randn(20, 1), 4, shuffle=True))
    checkpointer = td.Checkpointer(sys.argv[1], model=model, optimizer=optimizer, loader=loader, every=3)
    checkpointer.restore()
    doomed = sys.argv[1] == "killed" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    with checkpointer.watch():
        for epoch in loader.epochs(3):
            for x in loader:
                optimizer.zero_grad()
                if doomed and (strategy.rank, checkpointer.steps) == (1, 8):
                    os.kill(os.getpid(), signal.SIGKILL)
                strategy.backward((model(x) - x).square().mean())
                optimizer.step()
                checkpointer.step()
"""


def test_a_killed_rank_under_torchrun_ends_in_the_undisturbed_weights(jobs):
    for folder in ("calm", "killed"):
        flags = "--nproc-per-node=2", "--max-restarts=1", f"--master-port={jobs.port()}"
        finish(jobs.torchrun(jobs.script(SCRIPT), *flags, arguments=[folder]))
    assert_same(td.load_weights(jobs.folder / "killed"), td.load_weights(jobs.folder / "calm"), 0)


def test_seeded_kills_and_signals(jobs):
    assert "bit-identical" in finish(jobs.start(ROOT / "scripts/kills.py", "--faults=5"), patience=280)


@pytest.mark.parametrize("last", [False, True], ids=["in the loop", "after its last step"])
def test_a_chosen_signal_to_one_rank_stops_all_at_one_step(tmp_path, last):
    def work(strategy):
        model = strategy.prepare(nn.Linear(1, 1))
        checkpointer = td.Checkpointer(tmp_path, model=model)
        with pytest.raises(SystemExit) as leaving, checkpointer.watch(signals=["USR1"]):
            for step in range(5):
                with td.utils.maybe_preemption_handler_scope(model):
                    checkpointer.step()
                if (strategy.rank, step) == (1, 4 if last else 2):
                    os.kill(os.getpid(), signal.SIGUSR1)
        handler = signal.getsignal(signal.SIGUSR1)
        return leaving.value.code, handler, [path.name for path in tmp_path.glob("0*")]

    assert pool.run(work) == [(75, signal.SIG_DFL, [f"000001-step-{4 + last}"])] * 2


def test_the_scope_is_the_watch_of_the_models_checkpointer(tmp_path):
    model, before = nn.Linear(1, 1), signal.getsignal(signal.SIGTERM)
    with td.utils.maybe_preemption_handler_scope(model):
        assert signal.getsignal(signal.SIGTERM) == before
    checkpointer = td.Checkpointer(tmp_path, model=model)
    with pytest.raises(SystemExit, match="75"), td.utils.maybe_preemption_handler_scope(model):
        signal.raise_signal(signal.SIGTERM)
        checkpointer.step()
    assert torch.equal(td.load_weights(tmp_path)["weight"], model.weight)


@pytest.mark.parametrize("bad", ["SIGKILL", "nothing", 0])
def test_a_signal_that_cannot_be_watched(tmp_path, bad):
    with (
        pytest.raises(ValueError, match=r"cannot be caught|not a signal"),
        td.Checkpointer(tmp_path).watch(bad),
    ):
        pass


def test_workers_of_a_plain_loader_survive_a_signal_to_the_whole_group(jobs):
    script = """
        checkpointer = td.Checkpointer("run")
        with checkpointer.watch():
            for step, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=2)):
                print("running" if step == 3 else "", end="")
                if os.path.exists("signalled") and step % 100 == 99:
                    checkpointer.step()
    """
    process = jobs.start(jobs.script(script))
    wait_for_output(process, "running")
    os.killpg(process.pid, signal.SIGTERM)
    (jobs.folder / "signalled").touch()
    assert "Error" not in finish(process, 75)
